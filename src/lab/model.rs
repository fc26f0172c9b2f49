//! A model server that says what a script tells it to, in whichever API it is asked.

use std::net::Ipv4Addr;
use std::ops::Deref;
use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;

pub use super::server::{Heard, Server};
pub use super::speech::{Say, render};
use crate::policy::inference::Api;
use crate::wire::{Endpoint, Kind};

/// Serves on this process's loopback until it is dropped.
pub struct Model(Server);

impl Model {
    /// The script is asked about every request for a reply, and about no other.
    pub fn start(script: impl Fn(&Heard) -> Vec<Say> + Send + Sync + 'static) -> Result<Self> {
        Server::start(
            Ipv4Addr::LOCALHOST,
            Arc::new(move |heard, turn| answer(heard, turn, &script)),
        )
        .map(Self)
    }
}

impl Deref for Model {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}

fn answer(
    heard: &Heard,
    turn: usize,
    script: impl Fn(&Heard) -> Vec<Say>,
) -> (&'static str, String) {
    let streams = || {
        heard.path.contains("alt=sse")
            || serde_json::from_str(&heard.body).is_ok_and(|body: Value| body["stream"] == true)
    };
    let path = heard.path.split('?').next().unwrap_or_default();
    match Endpoint::of(heard.method.as_str(), path, Api::Openai).map(|endpoint| endpoint.kind) {
        Some(Kind::Generate(format)) => match render(format, &script(heard), turn) {
            (_, events) if streams() => ("text/event-stream", events.concat()),
            (whole, _) => ("application/json", whole),
        },
        _ => (
            "application/json",
            r#"{"object":"list","data":[],"models":[],"input_tokens":1,"totalTokens":1}"#.into(),
        ),
    }
}

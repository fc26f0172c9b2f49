//! The control socket, through which other nemogate commands reach a live run. It is in the state
//! folder, so nothing in a sandbox can name it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sandbox::channel::Channel;
use crate::state::{Name, State};
use crate::text::OsText;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    /// Comes with three streams. The connection then goes to init, as that command's session.
    Exec {
        argv: Vec<OsText>,
        term: Option<OsText>,
    },
    /// The connection closes when the run has ended.
    Stop,
    Approvals,
    Answer {
        id: String,
        reply: super::approvals::Reply,
        by: String,
    },
    Policy(super::reload::Change),
}

pub(super) fn connect(state: &State, name: &Name) -> Result<Channel> {
    state.connect(name).map(Channel::new)
}

/// Sends a request, and waits for its answer for at most `patience`.
pub fn ask<T: DeserializeOwned>(
    state: &State,
    name: &Name,
    request: &Request,
    patience: Duration,
) -> Result<T> {
    let channel = connect(state, name)?;
    channel.limit_waiting(Some(patience))?;
    channel.send(request, &[])?;
    let (answer, _) = channel
        .expect::<Result<T, String>>()
        .with_context(|| format!("{name} does not answer; is it suspended?"))?;
    answer.map_err(|reason| anyhow!(reason))
}

/// Ends a run, and waits until its records are complete.
pub fn stop(state: &State, name: &Name) -> Result<()> {
    let channel = connect(state, name)?;
    channel.send(&Request::Stop, &[])?;
    // A run that was suspended with Ctrl-Z could not hear that.
    let supervisor =
        nix::sys::socket::getsockopt(&channel, nix::sys::socket::sockopt::PeerCredentials)?.pid();
    if supervisor > 0 {
        let _ = nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(supervisor),
            nix::sys::signal::Signal::SIGCONT,
        );
    }
    channel.receive::<()>().map(drop)
}

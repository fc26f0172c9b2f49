//! The agent's side of the endpoint, which runs inside the sandbox.

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use hyper::Request;
use hyper::header::HOST;
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde_json::Value;

use crate::gateway::actions::{self, LARGEST_MESSAGE};
use crate::gateway::reply::{read_whole, whole};
use crate::plan::OWN_FOLDER;

pub struct Reply {
    /// As it came, since a receipt's signature is over its exact bytes.
    pub text: String,
    pub json: Value,
}

impl Reply {
    /// False for a denial, a forged receipt, and every outcome but success.
    pub fn is_good(&self) -> bool {
        let json = &self.json;
        json.get("outcome")
            .is_none_or(|outcome| outcome == "succeeded" || json["valid"] == true)
            && json["valid"] != false
            && (json["decision"] != "deny" || json.get("name").is_some())
    }
}

pub fn runtime() -> Result<tokio::runtime::Runtime> {
    ensure!(
        std::path::Path::new(OWN_FOLDER).exists(),
        "`nemogate agent` works inside a sandbox: nemogate run --profile FILE -- nemogate agent catalog"
    );
    Ok(tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?)
}

/// The parent is the judge of whether `call` is a [`super::Call`].
pub async fn send(call: &impl Serialize) -> Result<Reply> {
    let body = serde_json::to_vec(call)?;
    ensure!(
        body.len() <= LARGEST_MESSAGE,
        "the call is larger than the limit of 1 MiB"
    );
    let request = Request::post("/")
        .header(HOST, actions::HOST)
        .body(whole(body))?;
    let stream = tokio::net::TcpStream::connect((actions::HOST, 80))
        .await
        .context("cannot reach nemogate")?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let response = sender
        .send_request(request)
        .await
        .context("nemogate did not answer")?;
    let mut body = response.into_body().map_err(Into::into).boxed_unsync();
    let text = String::from_utf8(read_whole(&mut body, 16 * LARGEST_MESSAGE).await?.into())?;
    let json: Value = serde_json::from_str(&text)
        .ok()
        .with_context(|| text.clone())?;
    ensure!(
        json.get("error").is_none(),
        "{}",
        json["error"].as_str().unwrap_or_default()
    );
    Ok(Reply { text, json })
}

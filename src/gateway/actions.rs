//! The HTTP side of the actions' endpoint: one bounded message in, and one out. The supervisor answers it.

use std::sync::Arc;

use anyhow::{Context, Result};
use hyper::body::Body as _;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use serde_json::json;
use tokio::sync::Semaphore;

use super::reply::{read_whole, whole};
use super::{Body, BoxFuture, Gateway, Handler, Origin};
use crate::gate::Policy;
use crate::policy::host::{Host, Target};

/// The name under which it is served, to this sandbox alone.
pub const HOST: &str = "actions.nemogate.internal";
/// Room for the largest receipt, quoted.
pub const LARGEST_MESSAGE: usize = 1 << 20;
const SMALL_MESSAGE: u64 = 16 << 10;
/// Without it, each of thousands of connections could keep a large message in memory.
static ROOM_FOR_LARGE: Semaphore = Semaphore::const_new(16);

pub struct Actions;

impl Handler for Actions {
    fn serves(&self, _: &Policy, target: &Target) -> bool {
        matches!(&target.host, Host::Name(name) if name == HOST)
    }

    fn handle(
        self: Arc<Self>,
        gateway: Arc<Gateway>,
        _: Origin,
        request: Request<Body>,
    ) -> BoxFuture<Response<Body>> {
        Box::pin(async move {
            let (status, answer) = match pass_on(&gateway, request.into_body()).await {
                Ok(answer) => (StatusCode::OK, answer),
                Err(error) => (
                    StatusCode::BAD_REQUEST,
                    json!({ "error": format!("{error:#}") }).to_string(),
                ),
            };
            let mut response = Response::new(whole(answer));
            *response.status_mut() = status;
            response
                .headers_mut()
                .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            response
        })
    }
}

async fn pass_on(gateway: &Gateway, mut body: Body) -> Result<String> {
    let is_large = body
        .size_hint()
        .upper()
        .is_none_or(|size| size > SMALL_MESSAGE);
    let room = is_large.then(|| ROOM_FOR_LARGE.try_acquire()).transpose();
    let _room = room
        .ok()
        .context("too many large messages are in flight; try again")?;
    let message = read_whole(&mut body, LARGEST_MESSAGE).await?;
    gateway.supervisor.action(&message).await
}

//! A model server that says what a script tells it to, in whichever API it is asked.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

pub use super::speech::{Say, render};
use crate::policy::inference::Api;
use crate::wire::{Endpoint, Kind};

/// One request, as the server got it.
#[derive(Clone, Debug)]
pub struct Heard {
    /// With the query.
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
}

type Script = dyn Fn(&Heard) -> Vec<Say> + Send + Sync;

/// Serves on this process's loopback until it is dropped.
pub struct Model {
    pub port: u16,
    heard: Arc<Mutex<Vec<Heard>>>,
    _stop: oneshot::Sender<Infallible>,
}

impl Model {
    /// The script is asked about every request for a reply, and about no other.
    pub fn start(script: impl Fn(&Heard) -> Vec<Say> + Send + Sync + 'static) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let (stop, stopped) = oneshot::channel();
        let model = Self { port: listener.local_addr()?.port(), heard: Arc::default(), _stop: stop };
        runtime.spawn(serve(listener, Arc::new(script), model.heard.clone()));
        std::thread::Builder::new().spawn(move || runtime.block_on(stopped))?;
        Ok(model)
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn heard(&self) -> Vec<Heard> {
        self.heard.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

async fn serve(listener: TcpListener, script: Arc<Script>, heard: Arc<Mutex<Vec<Heard>>>) -> io::Result<()> {
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        let (script, heard) = (script.clone(), heard.clone());
        let service = service_fn(move |request| answer(request, script.clone(), heard.clone()));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn answer(
    request: Request<Incoming>,
    script: Arc<Script>,
    all: Arc<Mutex<Vec<Heard>>>,
) -> Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let body = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned();
    let heard = Heard { path: head.uri.to_string(), headers: head.headers, body };
    let turn = {
        let mut all = all.lock().unwrap_or_else(PoisonError::into_inner);
        all.push(heard.clone());
        all.len()
    };
    let streams = || {
        heard.path.contains("alt=sse")
            || serde_json::from_str(&heard.body).is_ok_and(|body: Value| body["stream"] == true)
    };
    let endpoint = Endpoint::of(head.method.as_str(), head.uri.path(), Api::Openai);
    let (kind, body) = match endpoint.map(|endpoint| endpoint.kind) {
        Some(Kind::Generate(format)) => match render(format, &script(&heard), turn) {
            (_, events) if streams() => ("text/event-stream", events.concat()),
            (whole, _) => ("application/json", whole),
        },
        _ => ("application/json", r#"{"object":"list","data":[],"models":[],"input_tokens":1,"totalTokens":1}"#.into()),
    };
    Ok(Response::builder().header("content-type", kind).body(body.into())?)
}

//! An HTTP server that remembers what it was sent.

use std::convert::Infallible;
use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use crate::sync::lock;

/// One request, as the server got it.
#[derive(Clone, Debug)]
pub struct Heard {
    pub method: Method,
    /// With the query.
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
}

/// Is given a request and its number, and gives the content type and body of the answer.
pub type Answer = dyn Fn(&Heard, usize) -> (&'static str, String) + Send + Sync;

/// Serves until it is dropped.
pub struct Server {
    pub port: u16,
    heard: Arc<Mutex<Vec<Heard>>>,
    _stop: oneshot::Sender<Infallible>,
}

impl Server {
    pub fn start(address: Ipv4Addr, answer: Arc<Answer>) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()?;
        let listener = runtime.block_on(TcpListener::bind((address, 0)))?;
        let (stop, stopped) = oneshot::channel();
        let server = Self {
            port: listener.local_addr()?.port(),
            heard: Arc::default(),
            _stop: stop,
        };
        runtime.spawn(serve(listener, answer, server.heard.clone()));
        std::thread::Builder::new().spawn(move || runtime.block_on(stopped))?;
        Ok(server)
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn heard(&self) -> Vec<Heard> {
        lock(&self.heard).clone()
    }
}

async fn serve(
    listener: TcpListener,
    answer: Arc<Answer>,
    heard: Arc<Mutex<Vec<Heard>>>,
) -> io::Result<()> {
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        let (answer, heard) = (answer.clone(), heard.clone());
        let service = service_fn(move |request| respond(request, answer.clone(), heard.clone()));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn respond(
    request: Request<Incoming>,
    answer: Arc<Answer>,
    all: Arc<Mutex<Vec<Heard>>>,
) -> Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let body = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned();
    let heard = Heard {
        method: head.method,
        path: head.uri.to_string(),
        headers: head.headers,
        body,
    };
    let number = {
        let mut all = lock(&all);
        all.push(heard.clone());
        all.len()
    };
    let (kind, body) = answer(&heard, number);
    Ok(Response::builder()
        .header("content-type", kind)
        .body(body.into())?)
}

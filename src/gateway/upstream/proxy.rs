//! The proxy that the operator's `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` name.

use anyhow::{Context, Result, ensure};
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper::{Request, StatusCode};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Destination, Upstream, handshake};
use crate::gateway::HEAD_TIMEOUT;
use crate::gateway::reply::whole;
use crate::machine::Proxies;
use crate::policy::host::Target;

impl Upstream {
    pub(super) fn proxy_for(&self, destination: &Destination) -> Option<Intercept> {
        if destination.connect_to.is_some() || destination.origin.target.host.is_loopback() {
            return None;
        }
        let matcher = || {
            let Proxies {
                all,
                http,
                https,
                no,
            } = self.machine.proxies();
            Matcher::builder()
                .all(all)
                .http(http)
                .https(https)
                .no(no)
                .build_lossy()
        };
        self.proxies
            .get_or_init(matcher)
            .intercept(&destination.origin.to_string().parse().ok()?)
    }

    pub(in crate::gateway) fn uses_proxy(&self, destination: &Destination) -> bool {
        self.proxy_for(destination).is_some()
    }

    pub(super) async fn dial_through(
        &self,
        proxy: &Intercept,
        destination: &Destination,
    ) -> Result<TcpStream> {
        let uri = proxy.uri();
        ensure!(
            uri.scheme_str() == Some("http"),
            "the proxy {uri} is not an http:// proxy, the one kind that nemogate uses"
        );
        let address = Target {
            host: uri.host().unwrap_or_default().parse()?,
            port: uri.port_u16().unwrap_or(80),
        };
        let stream = self
            .dial_directly(&address)
            .await
            .context("cannot reach the proxy")?;
        if !destination.origin.tls {
            return Ok(stream);
        }
        timeout(
            HEAD_TIMEOUT,
            open_tunnel(stream, proxy, &destination.origin.target),
        )
        .await
        .context("the proxy did not answer")?
    }
}

async fn open_tunnel(stream: TcpStream, proxy: &Intercept, target: &Target) -> Result<TcpStream> {
    let mut request = Request::connect(target.to_string())
        .header(HOST, target.to_string())
        .body(whole(""))?;
    request.headers_mut().extend(
        proxy
            .basic_auth()
            .map(|login| (PROXY_AUTHORIZATION, login.clone())),
    );
    let response = handshake(ByteWise(stream))
        .await?
        .send_request(request)
        .await?;
    let status = response.status();
    ensure!(
        status != StatusCode::PROXY_AUTHENTICATION_REQUIRED,
        "the proxy wants a login: put a valid one in its URL"
    );
    ensure!(status.is_success(), "the proxy answered {status}");
    let tunnel = hyper::upgrade::on(response)
        .await?
        .downcast::<TokioIo<ByteWise>>();
    Ok(tunnel
        .ok()
        .context("the proxy's tunnel was lost")?
        .io
        .into_inner()
        .0)
}

/// Reads one byte at a time, so that the greeting of a server that speaks first, as ssh does,
/// stays in the socket when the proxy's answer has been read.
struct ByteWise(TcpStream);

type Polled<T> = std::task::Poll<std::io::Result<T>>;
type Pinned<'a> = std::pin::Pin<&'a mut ByteWise>;

impl AsyncRead for ByteWise {
    fn poll_read(
        mut self: Pinned,
        context: &mut std::task::Context,
        buffer: &mut ReadBuf,
    ) -> Polled<()> {
        let mut byte = [0];
        let mut one = ReadBuf::new(&mut byte);
        std::pin::Pin::new(&mut self.0)
            .poll_read(context, &mut one)
            .map_ok(|()| buffer.put_slice(one.filled()))
    }
}

impl AsyncWrite for ByteWise {
    fn poll_write(
        mut self: Pinned,
        context: &mut std::task::Context,
        bytes: &[u8],
    ) -> Polled<usize> {
        std::pin::Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(self: Pinned, _: &mut std::task::Context) -> Polled<()> {
        Ok(()).into()
    }

    fn poll_shutdown(mut self: Pinned, context: &mut std::task::Context) -> Polled<()> {
        std::pin::Pin::new(&mut self.0).poll_shutdown(context)
    }
}

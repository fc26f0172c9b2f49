//! The gateway as an HTTP server, with or without TLS: for inspected hosts, for handlers, and to
//! explain a refusal.

use std::convert::Infallible;
use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::header::HeaderValue;
use hyper::server::conn::http1;
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;

use super::connection::{about_connection, reset};
use super::heads::{self, Heads};
use super::open::{Connection, Use};
use super::reply::{Refusal, malformed};
use super::sniff::{self, Protocol};
use super::{Body, Gateway, HEAD_TIMEOUT, LARGEST_HEAD, Origin, question};
use crate::gate::Question;
use crate::policy::host::{Host, Target};
use crate::policy::network::WEB_PORTS;
use crate::policy::request::RequestLine;
use crate::policy::{Decision, RuleName};
use crate::sync::lock;

/// On other ports, a silent client is probably waiting for the server to speak.
const SILENCE_OFF_THE_WEB: Duration = Duration::from_millis(500);
/// How long the rest of a refused request is read, so that its sender gets to see the answer.
const LINGER: Duration = Duration::from_secs(2);
pub(super) const LARGEST_BUFFER: usize = 128 << 10;

#[derive(Clone)]
pub enum Answer {
    Inspect,
    Refuse(Refusal),
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

impl Gateway {
    pub(super) async fn serve(
        self: Arc<Self>,
        connection: Arc<Connection>,
        mut client: TcpStream,
        mut unread: BytesMut,
        mut answer: Answer,
    ) {
        let target = &connection.target;
        let hopeless = matches!(answer, Answer::Refuse(_)) && !WEB_PORTS.contains(&target.port);
        let patience = if hopeless {
            SILENCE_OFF_THE_WEB
        } else {
            HEAD_TIMEOUT
        };
        let protocol = timeout(patience, first_protocol(&mut client, &mut unread))
            .await
            .ok()
            .flatten();
        if !matches!(protocol, Some(Protocol::Tls | Protocol::Http)) {
            if protocol.is_some() && matches!(answer, Answer::Inspect) {
                let denial = malformed(
                    "this host's requests are checked, so it takes only HTTP/1, with or without TLS",
                );
                self.refuse(&about_connection(target), denial).await;
            }
            return reset(&client);
        }
        let (from, to) = client.into_split();
        let client = tokio::io::join(Cursor::new(unread).chain(from), to);
        if protocol == Some(Protocol::Http) {
            return self.serve_http(connection, client, false, answer).await;
        }
        if let Ok(Some(client)) =
            timeout(HEAD_TIMEOUT, self.accept_tls(client, target, &mut answer)).await
        {
            self.serve_http(connection, client, true, answer).await;
        }
    }

    async fn accept_tls<S: Stream>(
        &self,
        client: S,
        target: &Target,
        answer: &mut Answer,
    ) -> Option<TlsStream<S>> {
        let started = LazyConfigAcceptor::new(Default::default(), client)
            .await
            .ok()?;
        let name = started.client_hello().server_name().map(str::to_owned);
        if let (Some(name), Answer::Inspect) = (&name, &answer)
            && let Err(denial) = sniff::check_host("TLS server name", name.as_bytes(), target)
        {
            *answer = Answer::Refuse(self.refuse(&about_connection(target), denial).await);
        }
        // Whatever name the client expects, so that it gets as far as reading a refusal.
        let host: Option<Host> = name.and_then(|name| name.parse().ok());
        started
            .into_stream(
                self.certifier
                    .server(host.as_ref().unwrap_or(&target.host))
                    .ok()?,
            )
            .await
            .ok()
    }

    async fn serve_http(
        self: Arc<Self>,
        connection: Arc<Connection>,
        client: impl Stream,
        tls: bool,
        answer: Answer,
    ) {
        let exchange = Arc::new((
            self,
            connection.clone(),
            Origin {
                target: connection.target.clone(),
                tls,
            },
            answer,
        ));
        let (client, heads) = Heads::of(client);
        let service = hyper::service::service_fn(|request: Request<Incoming>| {
            let (exchange, heads) = (exchange.clone(), heads.clone());
            let request = request.map(|body| body.map_err(Into::into).boxed_unsync());
            Box::pin(async move {
                let (gateway, connection, origin, answer) = &*exchange;
                let sent = heads.stop();
                let response = match answer {
                    Answer::Inspect => gateway.respond(connection, origin, request, sent).await,
                    Answer::Refuse(refusal) => turn_away(request.into_body(), refusal.clone()),
                };
                heads.start();
                Ok::<_, Infallible>(response)
            })
        });
        let mut server = http1::Builder::new();
        server
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .auto_date_header(false);
        server
            .max_header_size(LARGEST_HEAD)
            .max_buf_size(LARGEST_BUFFER)
            .writev(false);
        // A client that hangs up cancels its request, but still gets a refusal if it has only stopped sending.
        server.half_close(matches!(exchange.3, Answer::Refuse(_)));
        let mut serving = server
            .serve_connection(TokioIo::new(client), service)
            .with_upgrades();
        if let Err(error) = (&mut serving).await
            && error.is_parse()
        {
            let (gateway, _, origin, answer) = &*exchange;
            if matches!(answer, Answer::Inspect) {
                gateway
                    .refuse(
                        &about_connection(&origin.target),
                        malformed(format!("it is not valid HTTP: {error}")),
                    )
                    .await;
            }
            if let Some(mut client) = serving.into_parts().map(|parts| parts.io.into_inner()) {
                let _ = timeout(LINGER, async {
                    client
                        .shutdown()
                        .await
                        .and(tokio::io::copy(&mut client, &mut tokio::io::sink()).await)
                })
                .await;
            }
        }
        let upgraded = lock(&connection.upgraded).take();
        if let Some(upgraded) = upgraded {
            upgraded.await;
        }
    }

    async fn respond(
        self: &Arc<Self>,
        connection: &Connection,
        origin: &Origin,
        mut request: Request<Body>,
        sent: Vec<u8>,
    ) -> Response<Body> {
        *lock(&connection.used_for) = Use::Waiting;
        let line = match heads::check_lengths(&request, &sent)
            .and_then(|()| normalise(&mut request, &origin.target))
        {
            Ok(line) => line,
            Err(denial) => {
                let question =
                    about_request(request.method().as_str(), origin, request.uri().path());
                return turn_away(request.into_body(), self.refuse(&question, denial).await);
            }
        };
        let policy = self.supervisor.policy();
        match self.handler(&policy, &origin.target) {
            Some(handler) => {
                *lock(&connection.used_for) = Use::Handled;
                handler
                    .clone()
                    .handle(self.clone(), origin.clone(), request)
                    .await
            }
            None => self.forward(connection, origin, line, request).await,
        }
    }
}

async fn first_protocol(client: &mut TcpStream, unread: &mut BytesMut) -> Option<Protocol> {
    loop {
        match sniff::protocol(unread) {
            // hyper will say that it is too long.
            None if unread.len() >= LARGEST_HEAD => return Some(Protocol::Http),
            None if sniff::read_more(client, unread).await => {}
            known => return known,
        }
    }
}

/// Checks the head of a request, and rewrites its URI to the one path that is judged and sent.
fn normalise(request: &mut Request<Body>, target: &Target) -> Result<RequestLine, Decision> {
    let header = |name| {
        request
            .headers()
            .get_all(name)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect()
    };
    let (method, uri) = (request.method().as_str(), request.uri());
    sniff::check_head(method, uri, header, target)?;
    let line = RequestLine::new(method, uri.path())
        .map_err(|error| Decision::deny(RuleName::NetworkPath, error.to_string()))?;
    if uri.authority().is_some() || uri.path() != line.path.as_str() {
        *request.uri_mut() = path_and_query(line.path.as_str(), uri.query()).map_err(malformed)?;
    }
    Ok(line)
}

pub(super) fn path_and_query(path: &str, query: Option<&str>) -> Result<Uri, hyper::http::Error> {
    Uri::builder()
        .path_and_query(query.map_or_else(|| path.into(), |query| format!("{path}?{query}")))
        .build()
}

/// The query is left out: it is where secrets travel.
pub(super) fn about_request(method: &str, origin: &Origin, path: &str) -> Question {
    question(format!("request {method} {origin}{path}"), &origin.target)
}

pub(super) fn turn_away(unread: Body, refusal: Refusal) -> Response<Body> {
    discard(unread);
    refusal.into_response()
}

pub(super) fn discard(mut unread: Body) {
    if !unread.is_end_stream() {
        tokio::spawn(timeout(LINGER, async move {
            while let Some(Ok(_)) = unread.frame().await {}
        }));
    }
}

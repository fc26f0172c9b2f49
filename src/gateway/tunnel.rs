//! A tunnel carries the client's own bytes. It reads them only to see that they name the host that
//! was allowed: once for TLS, and in every request for plain HTTP.

use std::sync::atomic::Ordering;

use bytes::{Buf, BytesMut};
use httparse::Status;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::timeout;

use super::open::Connection;
use super::relay::{self, ResetUnlessDone};
use super::reply::malformed;
use super::sniff::{self, Protocol};
use super::{HEAD_TIMEOUT, LARGEST_HEAD, MOST_HEADERS};
use crate::policy::Decision;
use crate::policy::host::{Host, Target};
use crate::policy::network::WEB_PORTS;

enum Stop {
    Denied(Decision),
    /// The client has sent all that it will.
    Ended,
    Broken,
}

impl From<Decision> for Stop {
    fn from(denial: Decision) -> Self {
        Self::Denied(denial)
    }
}

impl From<std::io::Error> for Stop {
    fn from(_: std::io::Error) -> Self {
        Self::Broken
    }
}

/// On a denial, `unread` starts with the message that was denied.
pub async fn run(
    client: &mut TcpStream,
    unread: &mut BytesMut,
    mut server: TcpStream,
    connection: &Connection,
) -> Result<(), Decision> {
    let mut client = ResetUnlessDone::new(client);
    let ((from, mut back), (mut answers, to)) = (client.socket.split(), server.split());
    let outward = Outward {
        from,
        to,
        unread,
        sent: 0,
        target: &connection.target,
    };
    let outward = async {
        outward
            .run()
            .await
            .inspect(|()| connection.has_sent_all.store(true, Ordering::Relaxed))
    };
    let inward = async { Ok(relay::all(&mut answers, &mut back).await?) };
    let ended = tokio::try_join!(outward, inward);
    client.done = !matches!(ended, Err(Stop::Broken));
    match ended {
        Err(Stop::Denied(denial)) => Err(denial),
        _ => Ok(()),
    }
}

struct Outward<'a> {
    from: ReadHalf<'a>,
    to: WriteHalf<'a>,
    unread: &'a mut BytesMut,
    /// How much of `unread` has been passed on already.
    sent: usize,
    target: &'a Target,
}

/// What follows the head of a request.
struct Head {
    size: usize,
    /// `None` if it comes in chunks.
    body: Option<u64>,
    upgrades: bool,
}

impl Outward<'_> {
    async fn run(mut self) -> Result<(), Stop> {
        // Whoever may reach an address may reach every name that it serves.
        let checked = if matches!(self.target.host, Host::Name(_)) {
            self.check().await
        } else {
            Ok(())
        };
        match checked {
            Ok(()) => {
                self.pass(self.unread.len()).await?;
                *self.unread = BytesMut::new();
                Ok(relay::all(&mut self.from, &mut self.to).await?)
            }
            Err(Stop::Ended) => Ok(self.to.shutdown().await?),
            stopped => stopped,
        }
    }

    /// Returns when the rest of the connection needs no checks.
    async fn check(&mut self) -> Result<(), Stop> {
        let (mut may_leave_http, mut is_first) = (true, true);
        // On other ports, and after its first message, a client may rightly be silent.
        let is_web = WEB_PORTS.contains(&self.target.port);
        loop {
            let is_awaited = is_web && std::mem::take(&mut is_first);
            let protocol = if is_awaited {
                in_time(self.protocol()).await
            } else {
                self.protocol().await
            };
            match protocol? {
                Protocol::Http => may_leave_http = self.request().await?,
                _ if !may_leave_http => {
                    return Err(malformed("it is not HTTP, but follows HTTP").into());
                }
                Protocol::Tls => return in_time(self.hello()).await,
                Protocol::Other => return Ok(()),
            }
        }
    }

    async fn read(&mut self) -> Result<(), Stop> {
        if self.unread.len() >= LARGEST_HEAD {
            return Err(malformed("its head is larger than the limit of 64 KiB").into());
        }
        if sniff::read_more(&mut self.from, self.unread).await {
            Ok(())
        } else {
            Err(Stop::Ended)
        }
    }

    /// Passes on the first `count` unread bytes, and is done with them.
    async fn pass(&mut self, count: usize) -> Result<(), Stop> {
        self.to
            .write_all(&self.unread[self.sent.min(count)..count])
            .await?;
        self.unread.advance(count);
        self.sent = self.sent.saturating_sub(count);
        Ok(())
    }

    async fn protocol(&mut self) -> Result<Protocol, Stop> {
        loop {
            if let Some(protocol) = sniff::protocol(self.unread) {
                return Ok(protocol);
            }
            if self.unread.len() >= LARGEST_HEAD && !self.unread.iter().any(u8::is_ascii_whitespace)
            {
                return Ok(Protocol::Other);
            }
            // Half a line is no request yet, and another protocol may be waiting for its answer.
            self.to.write_all(&self.unread[self.sent..]).await?;
            self.sent = self.unread.len();
            self.read().await?;
        }
    }

    async fn hello(&mut self) -> Result<(), Stop> {
        let (mut acceptor, mut fed) = (rustls::server::Acceptor::default(), 0);
        loop {
            if fed == self.unread.len() {
                self.read().await?;
            }
            fed += acceptor
                .read_tls(&mut &self.unread[fed..])
                .map_err(malformed)?;
            let accepted = acceptor
                .accept()
                .map_err(|(error, _)| malformed(format!("its TLS hello is bad: {error}")))?;
            if let Some(accepted) = accepted {
                let hello = accepted.client_hello();
                let check =
                    |name: &str| sniff::check_host("TLS server name", name.as_bytes(), self.target);
                return Ok(hello.server_name().map_or(Ok(()), check)?);
            }
        }
    }

    /// Checks and passes on one request. Tells whether it asks to change protocol.
    async fn request(&mut self) -> Result<bool, Stop> {
        let head = match parse_head(self.unread, self.target)? {
            Some(head) => head,
            None => in_time(self.rest_of_head()).await?,
        };
        match head.body {
            Some(length) => {
                self.pass_exactly(length.saturating_add(head.size as u64))
                    .await?
            }
            None => {
                self.pass(head.size).await?;
                // Part of the request has gone out, so it is too late for an answer of our own.
                self.chunks().await.map_err(|stop| {
                    if let Stop::Denied(_) = stop {
                        Stop::Broken
                    } else {
                        stop
                    }
                })?;
            }
        }
        Ok(head.upgrades)
    }

    async fn rest_of_head(&mut self) -> Result<Head, Stop> {
        loop {
            let seen = self.unread.len();
            self.read().await?;
            if self.unread[seen..].contains(&b'\n')
                && let Some(head) = parse_head(self.unread, self.target)?
            {
                return Ok(head);
            }
        }
    }

    async fn pass_exactly(&mut self, count: u64) -> Result<(), Stop> {
        let here = count.min(self.unread.len() as u64);
        self.pass(here as usize).await?;
        let whole = relay::up_to(&mut self.from, &mut self.to, count - here).await?;
        if whole { Ok(()) } else { Err(Stop::Ended) }
    }

    async fn chunks(&mut self) -> Result<(), Stop> {
        loop {
            match httparse::parse_chunk_size(self.unread).map_err(|_| Stop::Broken)? {
                Status::Partial => self.read().await?,
                // A server might end the line at a bare line feed, and so find other chunks than we do.
                Status::Complete((line, _)) if self.unread[..line - 1].contains(&b'\n') => {
                    return Err(Stop::Broken);
                }
                Status::Complete((line, 0)) => break self.pass(line).await?,
                Status::Complete((line, size)) => {
                    self.pass_exactly(size.saturating_add(line as u64)).await?;
                    while self.unread.len() < 2 {
                        self.read().await?;
                    }
                    if !self.unread.starts_with(b"\r\n") {
                        return Err(Stop::Broken);
                    }
                    self.pass(2).await?;
                }
            }
        }
        loop {
            let trailers = httparse::parse_headers(self.unread, &mut [httparse::EMPTY_HEADER; 16])
                .map(|status| match status {
                    Status::Complete((size, _)) => Some(size),
                    Status::Partial => None,
                });
            match trailers.map_err(|_| Stop::Broken)? {
                Some(size) => return self.pass(size).await,
                None => self.read().await?,
            }
        }
    }
}

async fn in_time<T>(step: impl Future<Output = Result<T, Stop>>) -> Result<T, Stop> {
    timeout(HEAD_TIMEOUT, step)
        .await
        .unwrap_or(Err(Stop::Broken))
}

fn parse_head(bytes: &[u8], target: &Target) -> Result<Option<Head>, Decision> {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request
        .parse(bytes)
        .map_err(|error| malformed(format!("its head is not valid HTTP: {error}")))?;
    let Status::Complete(size) = parsed else {
        return Ok(None);
    };
    let header = |name| {
        request
            .headers
            .iter()
            .filter(|h| h.name.eq_ignore_ascii_case(name))
            .map(|h| h.value)
            .collect::<Vec<_>>()
    };
    // A path names no host, and how it is spelled is between the client and the server.
    let uri = request
        .path
        .filter(|path| !path.starts_with('/'))
        .unwrap_or("/")
        .parse()
        .map_err(malformed)?;
    sniff::check_head(request.method.unwrap_or_default(), &uri, header, target)?;
    let body = match header("content-length").first() {
        Some(digits) => {
            let length = str::from_utf8(digits)
                .ok()
                .filter(|text| !text.starts_with('+'))
                .and_then(|text| text.parse().ok());
            Some(length.ok_or_else(|| malformed("its Content-Length is not a number"))?)
        }
        None if header("transfer-encoding").is_empty() => Some(0),
        None if request.version == Some(0) => return Err(malformed("HTTP/1.0 has no chunks")),
        None => None,
    };
    Ok(Some(Head {
        size,
        body,
        upgrades: !header("upgrade").is_empty(),
    }))
}

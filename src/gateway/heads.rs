//! hyper silently drops the `Content-Length` of a request that is also chunked. What it hands on is
//! unambiguous, but only a smuggler sends both, so the head is kept as it came in order to say no.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use hyper::Request;
use hyper::header::TRANSFER_ENCODING;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::reply::malformed;
use super::{Body, LARGEST_HEAD, MOST_HEADERS};
use crate::policy::Decision;
use crate::sync::lock;

/// What has been read since the last answer, while the next head is awaited.
#[derive(Clone)]
pub struct Heads(Arc<Mutex<Option<Vec<u8>>>>);

pub struct Watched<S> {
    stream: S,
    heads: Heads,
}

impl Heads {
    pub fn of<S>(stream: S) -> (Watched<S>, Self) {
        let heads = Self(Arc::new(Some(Vec::new()).into()));
        (
            Watched {
                stream,
                heads: heads.clone(),
            },
            heads,
        )
    }

    pub fn start(&self) {
        *lock(&self.0) = Some(Vec::new());
    }

    pub fn stop(&self) -> Vec<u8> {
        lock(&self.0).take().unwrap_or_default()
    }
}

pub fn check_lengths(request: &Request<Body>, sent: &[u8]) -> Result<(), Decision> {
    if !request.headers().contains_key(TRANSFER_ENCODING) {
        return Ok(());
    }
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut head = httparse::Request::new(&mut headers);
    if head.parse(sent).is_ok()
        && head
            .headers
            .iter()
            .any(|header| header.name.eq_ignore_ascii_case("content-length"))
    {
        return Err(malformed("its length can be read in two ways"));
    }
    Ok(())
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        if let Some(head) = lock(&self.heads.0)
            .as_mut()
            .filter(|head| head.len() < LARGEST_HEAD)
        {
            head.extend_from_slice(&buffer.filled()[before..]);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

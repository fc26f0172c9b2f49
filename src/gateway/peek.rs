//! Reads the start of a body, and puts it back in front of the rest.

use std::pin::Pin;
use std::task::{Context, Poll};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};

use super::{Body, BoxError};

/// Reads to the end, or to just past `most` bytes.
pub async fn read_start(body: &mut Body, most: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() <= most
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|error| anyhow!(error))?;
        bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
    }
    Ok(bytes)
}

pub fn resumed(start: Vec<u8>, rest: Body) -> Body {
    let start = start.into();
    Resumed { start, rest }.boxed_unsync()
}

struct Resumed {
    start: Bytes,
    rest: Body,
}

impl hyper::body::Body for Resumed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.start.is_empty() {
            return Pin::new(&mut self.rest).poll_frame(context);
        }
        Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start)))))
    }

    fn size_hint(&self) -> SizeHint {
        let exact = self.rest.size_hint().exact();
        exact.map_or_else(SizeHint::default, |rest| {
            SizeHint::with_exact(rest + self.start.len() as u64)
        })
    }
}

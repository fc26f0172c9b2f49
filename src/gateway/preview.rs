//! Shows the operator what a held request would send.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use hyper::http::request::Parts;

use super::reply::{malformed, whole};
use super::{Body, BoxError, HEAD_TIMEOUT};
use crate::gate::Question;
use crate::policy::Decision;

const SHOWN: usize = 16 << 10;

/// Adds the query and the start of the body. What is shown has arrived, so it is what will be sent.
pub(super) async fn add(
    question: &mut Question,
    head: &Parts,
    body: &mut Body,
) -> Result<(), Decision> {
    let mut start = Vec::new();
    let read = async {
        while start.len() <= SHOWN
            && let Some(frame) = body.frame().await
        {
            start.extend(frame.ok()?.into_data().unwrap_or_default());
        }
        Some(())
    };
    tokio::time::timeout(HEAD_TIMEOUT, read)
        .await
        .ok()
        .flatten()
        .ok_or_else(|| malformed("its body is cut or slow"))?;
    let mut show = |name: &str, text: String| question.unlogged.insert(name.into(), text.into());
    head.uri.query().map(|query| show("query", query.into()));
    if !start.is_empty() {
        show(
            "body",
            String::from_utf8_lossy(&start[..start.len().min(SHOWN)]).into(),
        );
    }
    if start.len() > SHOWN {
        show(
            "body_cut",
            format!(
                "only the first {} KiB are shown, and it has more",
                SHOWN >> 10
            ),
        );
        *body = Resumed {
            start: start.into(),
            rest: std::mem::take(body),
        }
        .boxed_unsync();
    } else {
        *body = whole(start);
    }
    Ok(())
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

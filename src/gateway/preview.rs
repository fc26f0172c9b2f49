//! Shows the operator what a held request would send.

use hyper::http::request::Parts;

use super::peek::{read_start, resumed};
use super::reply::{malformed, whole};
use super::{Body, HEAD_TIMEOUT};
use crate::gate::Question;
use crate::policy::Decision;

const SHOWN: usize = 16 << 10;

/// Adds the query and the start of the body. What is shown has arrived, so it is what will be sent.
pub(super) async fn add(
    question: &mut Question,
    head: &Parts,
    body: &mut Body,
) -> Result<(), Decision> {
    let start = match tokio::time::timeout(HEAD_TIMEOUT, read_start(body, SHOWN)).await {
        Ok(Ok(start)) => start,
        _ => return Err(malformed("its body is cut or slow")),
    };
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
        *body = resumed(start, std::mem::take(body));
    } else {
        *body = whole(start);
    }
    Ok(())
}

//! The answers that the gateway gives itself.

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};

use super::Body;
use crate::policy::{Decision, Remedy, RuleName};
use crate::state::Name;
use crate::text;

/// A body that is all there.
pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(Into::into).boxed_unsync()
}

/// Reads a body to its end, and refuses more than `limit` bytes.
pub async fn read_whole(body: &mut Body, limit: usize) -> anyhow::Result<Bytes> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let data = frame
            .map_err(anyhow::Error::from_boxed)?
            .into_data()
            .unwrap_or_default();
        anyhow::ensure!(
            bytes.len() + data.len() <= limit,
            "it is larger than the limit of {} KiB",
            limit / 1024
        );
        bytes.extend_from_slice(&data);
    }
    Ok(bytes.into())
}

/// Why a request goes no further, in words for the program or agent that sent it.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

impl Refusal {
    pub fn denied(subject: &str, denial: &Decision, run: &Name) -> Self {
        let Decision {
            rule,
            reason,
            remedy,
            ..
        } = denial;
        let mut message = format!(
            "nemogate: blocked {}: {} ({rule})\n",
            text::line(subject),
            text::line(reason)
        );
        if let Some(remedy) = remedy {
            let shown = text::line(&remedy.to_string()).into_owned();
            message += &match remedy {
                Remedy::AllowHost(host) => format!(
                    "Only the operator can allow it, from outside the sandbox.\n  \
                     allow it now:    nemogate policy allow {run} {}\n  or next time:    {shown}\n",
                    text::line(host)
                ),
                Remedy::Flag(_) | Remedy::Step(_) => {
                    format!("Only the operator can allow it, from outside the sandbox: {shown}\n")
                }
            };
        }
        Self {
            status: if *rule == RuleName::NetworkMalformed {
                StatusCode::BAD_REQUEST
            } else {
                StatusCode::FORBIDDEN
            },
            message,
        }
    }

    pub fn failed(subject: &str, error: &anyhow::Error) -> Self {
        let message = format!("{subject} is allowed, but failed: {error:#}");
        Self {
            status: StatusCode::BAD_GATEWAY,
            message: format!("nemogate: {}\n", text::line(&message)),
        }
    }

    /// It closes the connection, so that a retry meets the policy of that moment.
    pub fn into_response(self) -> Response<Body> {
        let mut response = Response::new(whole(self.message));
        *response.status_mut() = self.status;
        response.headers_mut().insert(
            CONTENT_TYPE,
            HeaderValue::from_static("text/plain; charset=utf-8"),
        );
        response
            .headers_mut()
            .insert(CONNECTION, HeaderValue::from_static("close"));
        response
    }
}

/// The denial of something that cannot be read, or can be read in two ways.
pub(super) fn malformed(reason: impl ToString) -> Decision {
    Decision::deny(RuleName::NetworkMalformed, reason.to_string())
}

//! A model's reply, on its way from the upstream to the agent.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::Frame;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::compiled::Compiled;
use super::judge::ReplyJudge;
use super::{Call, is_compressed, set_length};
use crate::gate::{Layer, Question};
use crate::gateway::reply::{Refusal, whole};
use crate::gateway::{Body, BoxError};
use crate::policy::inference::Api;
use crate::policy::{Decision, RuleName};
use crate::wire::{self, Format, Stream};

/// Agents give up on a stream that is silent for some minutes, as it is while a call is held.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

impl Call {
    pub(super) async fn answer(
        &self,
        rails: Arc<Compiled>,
        api: Api,
        format: Format,
        response: Response<Body>,
    ) -> Result<Response<Body>, Refusal> {
        let (mut head, mut body) = response.into_parts();
        let unreadable =
            |reason: String| self.failed(anyhow!("the reply cannot be checked: {reason}"));
        if is_compressed(&head.headers) {
            return Err(unreadable(
                "it is compressed, though that was not asked for".into(),
            ));
        }
        let mut judge = ReplyJudge::new(self.inference.clone(), rails);
        // ChatGPT's streams come with no type.
        let is_events = |kind: &[u8]| kind.to_ascii_lowercase().starts_with(b"text/event-stream");
        if head
            .headers
            .get(CONTENT_TYPE)
            .map_or(format == Format::Responses, |kind| {
                is_events(kind.as_bytes())
            })
        {
            let (agent, pieces) = mpsc::channel(1);
            tokio::spawn(
                Relay {
                    agent,
                    last_sent: Instant::now(),
                }
                .run(body, Stream::new(format), api, judge),
            );
            head.headers.remove(CONTENT_LENGTH);
            return Ok(Response::from_parts(head, Pieces(pieces).boxed_unsync()));
        }
        let (bytes, _room) = self
            .read_body(&mut body)
            .await
            .map_err(|unread| unreadable(unread.explained().1))?;
        let changed = wire::review_reply(format, &bytes, &mut judge)
            .await
            .map_err(|error| unreadable(error.to_string()))?;
        let bytes = changed.map_or(bytes, String::into_bytes);
        set_length(&mut head.headers, bytes.len());
        Ok(Response::from_parts(head, whole(bytes)))
    }
}

type Piece = Result<Bytes, BoxError>;

struct Relay {
    agent: mpsc::Sender<Piece>,
    last_sent: Instant,
}

impl Relay {
    /// `None` when the agent has gone.
    async fn run(
        mut self,
        mut upstream: Body,
        mut stream: Stream,
        api: Api,
        mut judge: ReplyJudge,
    ) -> Option<()> {
        loop {
            let frame = tokio::select! {
                frame = upstream.frame() => frame,
                () = self.agent.closed() => return None,
            };
            let bytes = match frame.transpose() {
                Ok(frame) => frame.map(|frame| frame.into_data().unwrap_or_default()),
                // The agent sees the cut, and nothing that was held.
                Err(error) => return self.agent.send(Err(error)).await.ok(),
            };
            let (idle, mut out) = (stream.keep_alive(), String::new());
            let judging = async {
                match &bytes {
                    Some(bytes) => stream.push(bytes, &mut judge, &mut out).await,
                    None => stream.finish(&mut judge, &mut out).await,
                }
            };
            let judged = self.keeping_alive(judging, &idle).await?;
            if let Err(error) = &judged {
                let reason = format!("the rest of it cannot be checked: {error}");
                out += &wire::error_event(
                    api,
                    &format!("nemogate: blocked the model's reply: {reason}"),
                );
                let question = Question::new(Layer::Inference, "the model's reply");
                judge
                    .supervisor
                    .decide(&question, Decision::deny(RuleName::InferenceReply, reason))
                    .await;
            }
            if !out.is_empty() {
                self.send(out).await?;
            } else if self.last_sent.elapsed() > KEEP_ALIVE {
                self.send(idle).await?;
            }
            if bytes.is_none() || judged.is_err() || stream.is_stopped() {
                return Some(());
            }
        }
    }

    async fn keeping_alive<T>(&mut self, work: impl Future<Output = T>, idle: &str) -> Option<T> {
        let mut work = pin!(work);
        loop {
            match timeout_at(self.last_sent + KEEP_ALIVE, &mut work).await {
                Ok(done) => return Some(done),
                Err(_) => self.send(idle.into()).await?,
            }
        }
    }

    async fn send(&mut self, events: String) -> Option<()> {
        self.last_sent = Instant::now();
        self.agent.send(Ok(events.into())).await.ok()
    }
}

struct Pieces(mpsc::Receiver<Piece>);

impl hyper::body::Body for Pieces {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        self.0.poll_recv(context).map_ok(Frame::data)
    }
}

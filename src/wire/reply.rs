//! A model's reply, whole or streamed. What the judge lets through keeps its bytes.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::denied::StandIn;
use super::sse::{COMMENT, Event, Splitter};
use super::{Format, Judge, MAX_BODY_BYTES, Ruling, ToolCall, anthropic, chat, gemini, responses};

/// The body to send instead, if the judge refused anything.
pub async fn review_reply(
    format: Format,
    body: &[u8],
    judge: &mut impl Judge,
) -> Result<Option<String>> {
    let mut reply: Value = serde_json::from_slice(body).context("it is not JSON")?;
    let changed = match format {
        Format::Messages => anthropic::review(&mut reply, judge).await,
        Format::Chat => chat::review(&mut reply, judge).await,
        Format::Responses => responses::Stream::default().review(&mut reply, judge).await,
        Format::Gemini => gemini::review(&mut reply, judge).await,
    };
    Ok(changed.then(|| reply.to_string()))
}

/// What the agent gets for a tool call.
pub(super) enum Fate {
    Passed,
    StandIn(StandIn),
    Text(String),
}

/// `original` gives the members of the call that a stand-in would replace.
pub(super) async fn decide(
    judge: &mut impl Judge,
    id: &str,
    call: &ToolCall,
    original: impl FnOnce() -> Value,
) -> Fate {
    match judge.call(call).await {
        Ruling::Pass => {
            judge.denied().passed(id);
            Fate::Passed
        }
        Ruling::Deny(reason) => {
            Fate::StandIn(judge.denied().stand_in(id, call, original(), reason))
        }
        Ruling::Stop(text) => Fate::Text(text),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flow {
    Going,
    /// The model's text was refused, and the events that end a reply have been written.
    Stopped,
}

/// Passes text on as it comes, and holds each tool call back until it is whole and judged.
/// Dropping it drops what it holds, so a cut stream releases no part of a call.
pub struct Stream {
    splitter: Splitter,
    state: State,
    received: usize,
    flow: Flow,
}

enum State {
    Messages(anthropic::Stream),
    Chat(chat::Stream),
    Responses(responses::Stream),
    Gemini { wrapped: bool },
}

impl Stream {
    pub fn new(format: Format) -> Self {
        let state = match format {
            Format::Messages => State::Messages(Default::default()),
            Format::Chat => State::Chat(Default::default()),
            Format::Responses => State::Responses(Default::default()),
            Format::Gemini => State::Gemini { wrapped: false },
        };
        Self {
            splitter: Splitter::default(),
            state,
            received: 0,
            flow: Flow::Going,
        }
    }

    /// Takes the upstream's next bytes, and adds to `out` what the agent may now have.
    pub async fn push(
        &mut self,
        bytes: &[u8],
        judge: &mut impl Judge,
        out: &mut String,
    ) -> Result<()> {
        self.received += bytes.len();
        ensure!(
            self.received <= MAX_BODY_BYTES,
            "it is longer than {} MiB",
            MAX_BODY_BYTES >> 20
        );
        self.splitter.push(bytes);
        while !self.is_stopped()
            && let Some(event) = self.splitter.next()?
        {
            self.event(event, judge, out).await?;
        }
        Ok(())
    }

    /// The upstream has ended its body in good order.
    pub async fn finish(&mut self, judge: &mut impl Judge, out: &mut String) -> Result<()> {
        if !self.is_stopped()
            && let Some(event) = self.splitter.rest()?
        {
            self.event(event, judge, out).await?;
        }
        Ok(())
    }

    /// The reply is complete, and the rest of the upstream's is not wanted.
    pub fn is_stopped(&self) -> bool {
        self.flow == Flow::Stopped
    }

    /// An event that says nothing, and keeps this API's clients waiting while a call is held.
    pub fn keep_alive(&self) -> String {
        match &self.state {
            State::Messages(_) | State::Chat(_) => COMMENT.into(),
            State::Responses(stream) => stream.keep_alive(),
            State::Gemini { wrapped } => gemini::keep_alive(*wrapped),
        }
    }

    async fn event(
        &mut self,
        event: Event,
        judge: &mut impl Judge,
        out: &mut String,
    ) -> Result<()> {
        self.flow = match &mut self.state {
            State::Messages(stream) => stream.event(event, judge, out).await?,
            State::Chat(stream) => stream.event(event, judge, out).await,
            State::Responses(stream) => stream.event(event, judge, out).await,
            State::Gemini { wrapped } => {
                *wrapped |= event.data["response"].is_object();
                gemini::event(event, judge, out).await
            }
        };
        Ok(())
    }
}

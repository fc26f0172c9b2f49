//! Server-sent events, kept with the bytes they came in.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

pub const COMMENT: &str = ": waiting\n\n";

pub struct Event {
    pub raw: String,
    pub name: String,
    /// `Null` for a comment, and a string for `[DONE]`.
    pub data: Value,
}

impl Event {
    /// Clients go by the `type` in the data, and by the event's name if there is none.
    pub fn kind(&self) -> &str {
        self.data["type"].as_str().unwrap_or(&self.name)
    }

    pub fn parse(raw: Vec<u8>) -> Result<Self> {
        let raw = String::from_utf8(raw).context("an event is not UTF-8")?;
        let mut name = String::new();
        if let Some(data) = bare_error(&raw) {
            return Ok(Self { raw, name, data });
        }
        let mut data = String::new();
        for line in raw.trim_start_matches('\u{feff}').lines() {
            // A client would start a new line there, and read an event that was not judged.
            ensure!(
                !line.contains('\r'),
                "an event holds a bare carriage return"
            );
            match line.split_once(':').unwrap_or((line, "")) {
                ("data", value) => data.extend([value, "\n"]),
                ("event", value) => name = value.trim().into(),
                ("" | "id" | "retry", _) => {}
                _ => bail!("the stream holds something other than events"),
            }
        }
        let data = match data.trim() {
            "" => Value::Null,
            "[DONE]" => "[DONE]".into(),
            json => serde_json::from_str(json).context("an event is not JSON")?,
        };
        Ok(Self { raw, name, data })
    }
}

/// Gemini reports a failure in mid-stream as plain JSON between the events.
fn bare_error(raw: &str) -> Option<Value> {
    if !raw.starts_with('{') {
        return None;
    }
    let body: Value = serde_json::from_str(raw).ok()?;
    (body.as_object()?.len() == 1 && body["error"].is_object()).then_some(body)
}

#[derive(Default)]
pub struct Splitter {
    buffer: Vec<u8>,
    event_start: usize,
    line_start: usize,
    searched: usize,
}

impl Splitter {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..self.event_start);
        self.line_start -= self.event_start;
        self.searched -= self.event_start;
        self.event_start = 0;
        self.buffer.extend_from_slice(bytes);
    }

    pub fn next(&mut self) -> Result<Option<Event>> {
        while let Some(length) = memchr::memchr(b'\n', &self.buffer[self.searched..]) {
            self.searched += length + 1;
            let line =
                &self.buffer[std::mem::replace(&mut self.line_start, self.searched)..self.searched];
            if matches!(line, b"\n" | b"\r\n") {
                let start = std::mem::replace(&mut self.event_start, self.searched);
                return Event::parse(self.buffer[start..self.searched].to_vec()).map(Some);
            }
        }
        self.searched = self.buffer.len();
        Ok(None)
    }

    /// The last event, if the stream ended without a blank line.
    pub fn rest(&mut self) -> Result<Option<Event>> {
        let rest = self.buffer.split_off(self.event_start);
        *self = Self::default();
        (!rest.is_empty()).then(|| Event::parse(rest)).transpose()
    }
}

pub fn write(out: &mut String, data: &Value) {
    if let Some(name) = data["type"]
        .as_str()
        .filter(|name| !name.contains(['\r', '\n']))
    {
        let _ = writeln!(out, "event: {name}");
    }
    let _ = write!(out, "data: {data}\n\n");
}

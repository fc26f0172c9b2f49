//! Replies of the OpenAI Chat Completions API.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::reply::{Fate, Flow, decide};
use super::sse::{self, Event};
use super::{Judge, ToolCall, items, items_mut, number, remove, set, string};

const MOST_INTERLEAVED: usize = 128;

/// The tool calls of one choice.
#[derive(Default)]
struct Calls {
    all: Vec<Value>,
    /// It came as the older `function_call`.
    is_legacy: bool,
    /// Clients differ on how they would join its pieces, so they get whole calls.
    is_irregular: bool,
}

/// What the agent gets of a choice's calls.
struct Judged {
    calls: Calls,
    text: String,
}

impl Calls {
    /// Takes the calls of a message, or the pieces of a delta. Gives whether there were any.
    fn read(&mut self, message: &Value, mut add: impl FnMut(&mut Self, Value)) -> bool {
        let listed = items(&message["tool_calls"]);
        listed.iter().for_each(|call| add(self, call.clone()));
        let legacy = &message["function_call"];
        if legacy.is_object() {
            self.is_legacy = true;
            add(self, json!({"function": legacy}));
        }
        !listed.is_empty() || legacy.is_object()
    }

    /// Joins a piece to the call with its index.
    fn add_piece(&mut self, piece: Value) {
        // A piece that continues a call further back than this starts one with no name, which is denied.
        let mut recent = self.all.iter_mut().rev().take(MOST_INTERLEAVED);
        let earlier = recent.find(|call| call["index"] == piece["index"]);
        let Some(call) = earlier else {
            return self.all.push(piece);
        };
        let id = string(&piece["id"]);
        if (!id.is_empty() && call["id"] != id) || piece["index"].is_null() {
            self.is_irregular |= !id.is_empty();
            // Some servers number every call 0 or none, and others give every piece a new id.
            if !name_of(&piece).is_empty() && is_whole(call, &piece) {
                self.is_irregular = true;
                return self.all.push(piece);
            }
            if string(&call["id"]).is_empty() && !id.is_empty() {
                set(call, "id", id);
            }
        }
        for (kind, field) in [
            ("function", "name"),
            ("function", "arguments"),
            ("custom", "name"),
            ("custom", "input"),
        ] {
            let Some(more) = piece[kind].get(field).filter(|more| !more.is_null()) else {
                continue;
            };
            if !call[kind].is_object() {
                set(call, kind, json!({}));
            }
            match call.get_mut(kind).map(|part| &mut part[field]) {
                Some(Value::String(name)) if field == "name" && name == string(more) => {}
                Some(Value::String(text)) if more.is_string() => *text += string(more),
                Some(unset @ Value::Null) => *unset = more.clone(),
                // Text and an object cannot be joined. Whichever is judged is what the agent gets.
                Some(other) => {
                    self.is_irregular = true;
                    if more != "" {
                        *other = more.clone();
                    }
                }
                None => {}
            }
        }
    }

    /// `None` if they reach the agent as they came.
    async fn judge(mut self, judge: &mut impl Judge) -> Option<Judged> {
        let mut changed = self.is_irregular;
        let mut text = String::new();
        for mut call in std::mem::take(&mut self.all) {
            let read = read_call(&call);
            let (kind, field) = fields_of(&call);
            let original = || match &call[kind][field] {
                written if read.arguments.is_some() => json!({"name": read.name, field: written}),
                _ => json!({"name": read.name, field: "{}"}),
            };
            match decide(judge, string(&call["id"]), &read, original).await {
                Fate::Passed => self.all.push(call),
                Fate::StandIn(stand_in) => {
                    let arguments = stand_in.arguments.to_string();
                    remove(&mut call, "function");
                    set(
                        &mut call,
                        kind,
                        json!({"name": stand_in.name, field: arguments}),
                    );
                    self.all.push(call);
                    changed = true;
                }
                Fate::Text(refusal) => {
                    text.extend(["\n\n", &refusal]);
                    changed = true;
                }
            }
        }
        changed.then_some(Judged { calls: self, text })
    }
}

/// Where a call has its name, and the field beside that with its arguments.
fn fields_of(call: &Value) -> (&'static str, &'static str) {
    if call["custom"].is_object() {
        ("custom", "input")
    } else {
        ("function", "arguments")
    }
}

fn name_of(call: &Value) -> &str {
    string(&call[fields_of(call).0]["name"])
}

/// Whether a call is over, now that a piece with a name and another id has come.
fn is_whole(call: &Value, next: &Value) -> bool {
    let arguments = &call["function"]["arguments"];
    match arguments.as_str() {
        Some("") => !name_of(call).is_empty() && name_of(call) != name_of(next),
        Some(json) => {
            json.trim_end().ends_with('}') && serde_json::from_str::<IgnoredAny>(json).is_ok()
        }
        None => arguments.is_object() || call["custom"].is_object(),
    }
}

fn remove_calls(message: &mut Value) {
    remove(message, "tool_calls");
    remove(message, "function_call");
}

fn read_call(call: &Value) -> ToolCall {
    let name = name_of(call);
    match &call["function"]["arguments"] {
        _ if call["custom"].is_object() => ToolCall::new(name, call["custom"]["input"].clone()),
        object @ Value::Object(_) => ToolCall::new(name, object.clone()),
        text => ToolCall::from_json(name, string(text)),
    }
}

/// Some servers give content as a list of parts.
fn text_of(message: &Value) -> String {
    let parts = items(&message["content"])
        .iter()
        .map(|part| string(&part["text"]));
    parts
        .chain([string(&message["content"]), string(&message["refusal"])])
        .collect()
}

impl Judged {
    fn text(text: String) -> Self {
        Self {
            calls: Calls::default(),
            text,
        }
    }

    /// Puts the calls, and the text if there is any, in a choice's `message` or `delta`.
    fn write(mut self, choice: &mut Value, part: &str) {
        let is_cut_short = matches!(
            string(&choice["finish_reason"]),
            "length" | "content_filter"
        );
        if self.calls.all.is_empty() && !is_cut_short {
            set(choice, "finish_reason", "stop");
        }
        remove(choice, "logprobs");
        let Some(message) = choice.get_mut(part) else {
            return;
        };
        remove_calls(message);
        if !self.text.is_empty() {
            remove(message, "refusal");
            set(message, "content", self.text);
        }
        match &mut self.calls.all[..] {
            [] => {}
            [only] if self.calls.is_legacy => {
                set(message, "function_call", only["function"].clone())
            }
            _ => set(message, "tool_calls", self.calls.all),
        }
    }
}

/// Whether the completion was changed.
pub async fn review(completion: &mut Value, judge: &mut impl Judge) -> bool {
    let mut changed = false;
    for (lane, choice) in (0..).zip(items_mut(completion, "/choices")) {
        let said = text_of(&choice["message"]);
        if let Some(refusal) = judge.text(lane, &said).await {
            Judged::text(refusal).write(choice, "message");
            changed = true;
            continue;
        }
        let mut calls = Calls::default();
        calls.read(&choice["message"], |calls, call| calls.all.push(call));
        if let Some(mut judged) = calls.judge(judge).await {
            if !judged.text.is_empty() {
                judged.text = (said + &judged.text).trim_start().into();
            }
            judged.write(choice, "message");
            changed = true;
        }
    }
    changed
}

/// Nothing marks the end of one call, so all are held until their choice finishes.
#[derive(Default)]
pub struct Stream {
    held: Vec<String>,
    lanes: BTreeMap<u64, Lane>,
}

/// A choice that has calls.
#[derive(Default)]
struct Lane {
    calls: Calls,
    finish_reason: Option<String>,
}

impl Stream {
    pub async fn event(&mut self, event: Event, judge: &mut impl Judge, out: &mut String) -> Flow {
        for choice in items(&event.data["choices"]) {
            let index = number(&choice["index"]);
            let mut lane = self.lanes.remove(&index).unwrap_or_default();
            // Some servers stream whole messages.
            for delta in [&choice["delta"], &choice["message"]] {
                if let Some(refusal) = judge.text(index, &text_of(delta)).await {
                    let judged = Judged::text(format!("\n\n{refusal}"));
                    write_last_chunk(out, &event.data, index, None, judged);
                    *out += "data: [DONE]\n\n";
                    return Flow::Stopped;
                }
                if lane.calls.read(delta, Calls::add_piece) {
                    lane.finish_reason = None;
                }
            }
            let reason = string(&choice["finish_reason"]);
            if !reason.is_empty() {
                lane.finish_reason = Some(reason.into());
            }
            if !lane.calls.all.is_empty() {
                self.lanes.insert(index, lane);
            }
        }
        if self.lanes.is_empty() || event.data.is_null() {
            *out += &event.raw;
        } else if event.data["error"].is_object() {
            *self = Self::default();
            *out += &event.raw;
        } else if event.data == "[DONE]" {
            self.release(judge, out).await;
            *out += &event.raw;
        } else {
            self.held.push(event.raw);
            if self.lanes.values().all(|lane| lane.finish_reason.is_some()) {
                self.release(judge, out).await;
            }
        }
        Flow::Going
    }

    async fn release(&mut self, judge: &mut impl Judge, out: &mut String) {
        let Self { held, lanes } = std::mem::take(self);
        let mut changed = BTreeMap::new();
        for (index, lane) in lanes {
            if let Some(judged) = lane.calls.judge(judge).await {
                changed.insert(index, (lane.finish_reason, judged));
            }
        }
        if changed.is_empty() {
            return out.extend(held);
        }
        let mut chunk = Value::Null;
        for event in held
            .into_iter()
            .filter_map(|raw| Event::parse(raw.into_bytes()).ok())
        {
            chunk = event.data;
            for choice in items_mut(&mut chunk, "/choices") {
                if changed.contains_key(&number(&choice["index"])) {
                    set(choice, "finish_reason", Value::Null);
                    remove(choice, "message");
                    choice.get_mut("delta").map(remove_calls);
                }
            }
            sse::write(out, &chunk);
        }
        for (index, (finish_reason, mut judged)) in changed {
            for (position, call) in judged.calls.all.iter_mut().enumerate() {
                set(call, "index", position);
            }
            write_last_chunk(out, &chunk, index, finish_reason, judged);
        }
    }
}

fn write_last_chunk(
    out: &mut String,
    like: &Value,
    index: u64,
    finish_reason: Option<String>,
    judged: Judged,
) {
    let finish_reason = finish_reason.as_deref().unwrap_or("tool_calls");
    let mut choice = json!({"index": index, "delta": {}, "finish_reason": finish_reason});
    judged.write(&mut choice, "delta");
    let mut chunk = like.clone();
    set(&mut chunk, "choices", vec![choice]);
    remove(&mut chunk, "usage");
    sse::write(out, &chunk);
}

//! Replies of the OpenAI Chat Completions API.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::reply::Flow;
use super::sse::{self, Event};
use super::{Judge, ToolCall, items, items_mut, number, remove, set, string};

/// The tool calls of a message or a delta, with the older `function_call` in the newer shape.
fn calls_of(message: &Value) -> Vec<Value> {
    let older = message.get("function_call").filter(|call| call.is_object());
    items(&message["tool_calls"])
        .iter()
        .cloned()
        .chain(older.map(|call| json!({"function": call})))
        .collect()
}

fn remove_calls(message: &mut Value) {
    remove(message, "tool_calls");
    remove(message, "function_call");
}

fn read_call(call: &Value) -> ToolCall {
    let (function, custom) = (&call["function"], &call["custom"]);
    match &function["arguments"] {
        _ if custom.is_object() => ToolCall::new(string(&custom["name"]), custom["input"].clone()),
        object @ Value::Object(_) => ToolCall::new(string(&function["name"]), object.clone()),
        text => ToolCall::from_json(string(&function["name"]), string(text)),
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

/// The calls that pass, and the refusals of the others.
async fn judge_calls(calls: Vec<Value>, judge: &mut impl Judge) -> (Vec<Value>, String) {
    let (mut kept, mut refusals) = (Vec::new(), String::new());
    for call in calls {
        match judge.call(&read_call(&call)).await {
            Some(refusal) => refusals.extend(["\n\n", &refusal]),
            None => kept.push(call),
        }
    }
    (kept, refusals)
}

/// Gives a choice's `message` or `delta` this text and these calls, and the reason that fits them.
fn conclude(choice: &mut Value, part: &str, text: &str, calls: Vec<Value>) {
    set(
        choice,
        "finish_reason",
        if calls.is_empty() {
            "stop"
        } else {
            "tool_calls"
        },
    );
    remove(choice, "logprobs");
    let Some(message) = choice.get_mut(part) else {
        return;
    };
    remove_calls(message);
    remove(message, "refusal");
    set(message, "content", text);
    if !calls.is_empty() {
        set(message, "tool_calls", calls);
    }
}

/// Whether the completion was changed.
pub async fn review(completion: &mut Value, judge: &mut impl Judge) -> bool {
    let mut changed = false;
    for (lane, choice) in (0..).zip(items_mut(completion, "/choices")) {
        let text = text_of(&choice["message"]);
        let (text, calls) = match judge.text(lane, &text).await {
            Some(refusal) => (refusal, Vec::new()),
            None => match judge_calls(calls_of(&choice["message"]), judge).await {
                (_, refusals) if refusals.is_empty() => continue,
                (kept, refusals) => (text + &refusals, kept),
            },
        };
        conclude(choice, "message", text.trim_start(), calls);
        changed = true;
    }
    changed
}

/// Nothing marks the end of one call, so all are held until their choice finishes.
#[derive(Default)]
pub struct Stream {
    held: Vec<String>,
    calls: BTreeMap<u64, Vec<Value>>,
    unfinished: BTreeSet<u64>,
}

impl Stream {
    pub async fn event(&mut self, event: Event, judge: &mut impl Judge, out: &mut String) -> Flow {
        for choice in items(&event.data["choices"]) {
            let lane = number(&choice["index"]);
            // Some servers stream whole messages.
            for delta in [&choice["delta"], &choice["message"]] {
                if let Some(refusal) = judge.text(lane, &text_of(delta)).await {
                    write_last_chunk(
                        out,
                        &event.data,
                        lane,
                        &format!("\n\n{refusal}"),
                        Vec::new(),
                    );
                    *out += "data: [DONE]\n\n";
                    return Flow::Stopped;
                }
                for piece in calls_of(delta) {
                    add_piece(self.calls.entry(lane).or_default(), piece);
                    self.unfinished.insert(lane);
                }
            }
            if !string(&choice["finish_reason"]).is_empty() {
                self.unfinished.remove(&lane);
            }
        }
        if self.calls.is_empty() || event.data.is_null() {
            *out += &event.raw;
        } else if event.data["error"].is_object() {
            *self = Self::default();
            *out += &event.raw;
        } else if event.data == "[DONE]" {
            self.release(judge, out).await;
            *out += &event.raw;
        } else {
            self.held.push(event.raw);
            if self.unfinished.is_empty() {
                self.release(judge, out).await;
            }
        }
        Flow::Going
    }

    async fn release(&mut self, judge: &mut impl Judge, out: &mut String) {
        let Self { held, calls, .. } = std::mem::take(self);
        let mut refused = BTreeMap::new();
        for (lane, calls) in calls {
            let (kept, refusals) = judge_calls(calls, judge).await;
            if !refusals.is_empty() {
                refused.insert(lane, (kept, refusals));
            }
        }
        if refused.is_empty() {
            return out.extend(held);
        }
        let mut chunk = Value::Null;
        for event in held
            .into_iter()
            .filter_map(|raw| Event::parse(raw.into_bytes()).ok())
        {
            chunk = event.data;
            for choice in items_mut(&mut chunk, "/choices") {
                if refused.contains_key(&number(&choice["index"])) {
                    set(choice, "finish_reason", Value::Null);
                    remove(choice, "message");
                    choice.get_mut("delta").map(remove_calls);
                }
            }
            sse::write(out, &chunk);
        }
        for (lane, (mut kept, refusals)) in refused {
            kept.iter_mut()
                .enumerate()
                .for_each(|(index, call)| set(call, "index", index));
            write_last_chunk(out, &chunk, lane, &refusals, kept);
        }
    }
}

/// Joins a piece to the call that it continues. Some servers number every call 0.
fn add_piece(calls: &mut Vec<Value>, piece: Value) {
    let same_id = |call: &Value| string(&piece["id"]).is_empty() || call["id"] == piece["id"];
    let Some(call) = calls
        .iter_mut()
        .rfind(|call| call["index"] == piece["index"])
        .filter(|call| same_id(call))
    else {
        return calls.push(piece);
    };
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
            Some(other) => *other = more.clone(),
            None => {}
        }
    }
}

fn write_last_chunk(out: &mut String, like: &Value, lane: u64, text: &str, calls: Vec<Value>) {
    let mut choice = json!({"index": lane, "delta": {}});
    conclude(&mut choice, "delta", text, calls);
    let mut chunk = like.clone();
    set(&mut chunk, "choices", vec![choice]);
    remove(&mut chunk, "usage");
    sse::write(out, &chunk);
}

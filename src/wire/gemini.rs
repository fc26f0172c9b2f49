//! Replies of the Gemini API. A stream is a series of whole replies, each with whole calls.

use serde_json::{Value, json};

use super::reply::{Fate, Flow, decide};
use super::sse::{self, Event};
use super::{Judge, ToolCall, items, items_mut, number, remove, set, string};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    None,
    CallReplaced,
    TextRefused,
}

/// Whether the reply was changed. Without `alt=sse`, a stream is one JSON array.
pub async fn review(reply: &mut Value, judge: &mut impl Judge) -> bool {
    let Value::Array(chunks) = reply else {
        return review_chunk(reply, judge).await != Change::None;
    };
    let mut changed = false;
    for at in 0..chunks.len() {
        match review_chunk(&mut chunks[at], judge).await {
            Change::None => {}
            Change::CallReplaced => changed = true,
            Change::TextRefused => {
                chunks.truncate(at + 1);
                return true;
            }
        }
    }
    changed
}

pub async fn event(mut event: Event, judge: &mut impl Judge, out: &mut String) -> Flow {
    let change = review_chunk(&mut event.data, judge).await;
    match change {
        Change::None => *out += &event.raw,
        _ => sse::write(out, &event.data),
    }
    if change == Change::TextRefused {
        Flow::Stopped
    } else {
        Flow::Going
    }
}

/// A comment would break Gemini CLI.
pub fn keep_alive(wrapped: bool) -> String {
    let chunk = json!({"candidates": [{"content": {"role": "model", "parts": [{"text": ""}]}}]});
    format!(
        "data: {}\n\n",
        if wrapped {
            json!({"response": chunk})
        } else {
            chunk
        }
    )
}

async fn review_chunk(chunk: &mut Value, judge: &mut impl Judge) -> Change {
    // The subscription API wraps each reply.
    let candidates = if chunk["response"].is_object() {
        "/response/candidates"
    } else {
        "/candidates"
    };
    let mut change = Change::None;
    for candidate in items_mut(chunk, candidates) {
        change = change.max(review_candidate(candidate, judge).await);
    }
    change
}

async fn review_candidate(candidate: &mut Value, judge: &mut impl Judge) -> Change {
    let spoken = items(&candidate["content"]["parts"])
        .iter()
        .filter(|part| part["thought"] != true);
    let text: String = spoken.map(|part| string(&part["text"])).collect();
    if let Some(refusal) = judge.text(number(&candidate["index"]), &text).await {
        set(
            candidate,
            "content",
            json!({"role": "model", "parts": [{"text": format!("\n\n{refusal}")}]}),
        );
        set(candidate, "finishReason", "STOP");
        return Change::TextRefused;
    }
    let mut change = Change::None;
    for part in items_mut(candidate, "/content/parts") {
        if replace_call(part, judge).await {
            change = Change::CallReplaced;
        }
    }
    change
}

/// Whether the part held a call that was replaced. The part keeps its thought signature.
async fn replace_call(part: &mut Value, judge: &mut impl Judge) -> bool {
    let keys = ["functionCall", "function_call"];
    let Some(key) = keys.into_iter().find(|key| part[key].is_object()) else {
        return false;
    };
    let written = &part[key];
    let in_pieces = written["willContinue"] == true || !written["partialArgs"].is_null();
    let call = ToolCall {
        name: string(&written["name"]).into(),
        arguments: (!in_pieces).then(|| written.get("args").cloned().unwrap_or(json!({}))),
    };
    let original = || json!({"name": call.name, "args": call.arguments_or_none()});
    let (field, instead) = match decide(judge, string(&written["id"]), &call, original).await {
        Fate::Passed => return false,
        Fate::StandIn(stand_in) => {
            let mut instead = json!({"name": stand_in.name, "args": stand_in.arguments});
            if let Some(id) = written.get("id") {
                set(&mut instead, "id", id.clone());
            }
            (key, instead)
        }
        Fate::Text(text) => ("text", format!("\n\n{text}").into()),
    };
    keys.iter().for_each(|key| remove(part, key));
    set(part, field, instead);
    true
}

//! Replies of the Gemini API. A stream is a series of whole replies, each with whole calls.

use serde_json::{Value, json};

use super::reply::Flow;
use super::sse::{self, Event};
use super::{Judge, ToolCall, items, items_mut, number, set, string};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    None,
    CallRefused,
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
            Change::CallRefused => changed = true,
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
    // Only a turn's first call is signed, and the provider wants the signature back on the first.
    let mut signature = None;
    for part in items_mut(candidate, "/content/parts") {
        let Some(call) = part
            .get("functionCall")
            .or(part.get("function_call"))
            .filter(|call| call.is_object())
        else {
            continue;
        };
        let in_pieces = call["willContinue"] == true || !call["partialArgs"].is_null();
        let arguments = (!in_pieces).then(|| call.get("args").cloned().unwrap_or(json!({})));
        match judge
            .call(&ToolCall {
                name: string(&call["name"]).into(),
                arguments,
            })
            .await
        {
            Some(refusal) => {
                signature = signature.or(part.get("thoughtSignature").cloned());
                (*part, change) = (
                    json!({"text": format!("\n\n{refusal}")}),
                    Change::CallRefused,
                );
            }
            None => signature
                .take()
                .into_iter()
                .for_each(|signature| set(part, "thoughtSignature", signature)),
        }
    }
    change
}

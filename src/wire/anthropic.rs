//! Replies of the Anthropic Messages API.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::reply::Flow;
use super::sse::{self, Event};
use super::{Judge, ToolCall, items, items_mut, number, set, string};

fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// Whether the message was changed.
pub async fn review(message: &mut Value, judge: &mut impl Judge) -> bool {
    let mut changed = false;
    let mut stopped_at = None;
    for (at, block) in items_mut(message, "/content").iter_mut().enumerate() {
        let is_call = block["type"] == "tool_use";
        let refusal = if is_call {
            judge
                .call(&ToolCall::new(
                    string(&block["name"]),
                    block["input"].clone(),
                ))
                .await
        } else {
            judge.text(0, string(&block["text"])).await
        };
        let Some(refusal) = refusal else { continue };
        (*block, changed) = (text_block(&refusal), true);
        if !is_call {
            stopped_at = Some(at);
            break;
        }
    }
    if let Some(at) = stopped_at {
        let kept = items(&message["content"])[..=at].to_vec();
        set(message, "content", kept);
    }
    if changed
        && !items(&message["content"])
            .iter()
            .any(|block| block["type"] == "tool_use")
    {
        set(message, "stop_reason", "end_turn");
    }
    changed
}

#[derive(Default)]
pub struct Stream {
    held: BTreeMap<u64, Held>,
    /// The block that the agent has seen start and not stop.
    open: Option<u64>,
    calls_started: usize,
    calls_released: usize,
}

struct Held {
    events: String,
    name: String,
    input: String,
}

impl Stream {
    pub async fn event(
        &mut self,
        mut event: Event,
        judge: &mut impl Judge,
        out: &mut String,
    ) -> Result<Flow> {
        let index = number(&event.data["index"]);
        let (block, delta) = (&event.data["content_block"], &event.data["delta"]);
        match event.kind() {
            "content_block_start" if block["type"] == "tool_use" => {
                let given = block["input"]
                    .as_object()
                    .is_some_and(|input| !input.is_empty());
                let input = if given {
                    block["input"].to_string()
                } else {
                    String::new()
                };
                self.held.insert(
                    index,
                    Held {
                        name: string(&block["name"]).into(),
                        input,
                        events: event.raw,
                    },
                );
                self.calls_started += 1;
                return Ok(Flow::Going);
            }
            "content_block_delta" if let Some(held) = self.held.get_mut(&index) => {
                held.input += string(&delta["partial_json"]);
                held.events += &event.raw;
                return Ok(Flow::Going);
            }
            "content_block_stop" if let Some(held) = self.held.remove(&index) => {
                match judge
                    .call(&ToolCall::from_json(&held.name, &held.input))
                    .await
                {
                    Some(refusal) => write_text(out, index, &refusal, true),
                    None => {
                        self.calls_released += 1;
                        out.extend([held.events, event.raw]);
                    }
                }
                return Ok(Flow::Going);
            }
            "content_block_start" => {
                if let Some(refusal) = judge.text(0, string(&block["text"])).await {
                    return Ok(self.stop(out, index, &refusal));
                }
                self.open = Some(index);
            }
            "content_block_delta" => {
                let is_open = self.open == Some(index);
                ensure!(
                    is_open || delta["partial_json"].is_null(),
                    "it adds to a tool call that has ended"
                );
                if let Some(refusal) = judge.text(0, string(&delta["text"])).await {
                    return Ok(self.stop(out, index, &refusal));
                }
            }
            "content_block_stop" => self.open = None,
            "message_start" if event.data["message"].is_object() => {
                let changed = review(&mut event.data["message"], judge).await;
                if changed {
                    sse::write(out, &event.data);
                    return Ok(Flow::Going);
                }
            }
            "message_delta"
                if delta["stop_reason"] == "tool_use"
                    && self.calls_started > 0
                    && self.calls_released == 0 =>
            {
                event.data["delta"]["stop_reason"] = "end_turn".into();
                sse::write(out, &event.data);
                return Ok(Flow::Going);
            }
            _ => {}
        }
        *out += &event.raw;
        Ok(Flow::Going)
    }

    fn stop(&self, out: &mut String, index: u64, refusal: &str) -> Flow {
        write_text(out, index, &format!("\n\n{refusal}"), self.open.is_none());
        let reason = if self.calls_released > 0 {
            "tool_use"
        } else {
            "end_turn"
        };
        let delta = json!({"stop_reason": reason, "stop_sequence": null});
        sse::write(
            out,
            &json!({"type": "message_delta", "delta": delta, "usage": {"output_tokens": 0}}),
        );
        sse::write(out, &json!({"type": "message_stop"}));
        Flow::Stopped
    }
}

fn write_text(out: &mut String, index: u64, text: &str, start: bool) {
    if start {
        sse::write(
            out,
            &json!({"type": "content_block_start", "index": index, "content_block": text_block("")}),
        );
    }
    let delta = json!({"type": "text_delta", "text": text});
    sse::write(
        out,
        &json!({"type": "content_block_delta", "index": index, "delta": delta}),
    );
    sse::write(out, &json!({"type": "content_block_stop", "index": index}));
}

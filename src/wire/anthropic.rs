//! Replies of the Anthropic Messages API.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::reply::{Fate, Flow, decide};
use super::sse::{self, Event};
use super::{Judge, ToolCall, items, number, remove, set, string};

fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// The members of a result that says why its call did not run.
pub fn failure(reason: &str) -> Value {
    json!({"content": reason, "is_error": true})
}

/// Notes that the server, if it holds the conversation, waits for a result that the agent will not send.
fn withdraw(message_id: &str, block: &Value, reason: &str, judge: &impl Judge) {
    let mut result = failure(reason);
    set(&mut result, "type", "tool_result");
    set(&mut result, "tool_use_id", block["id"].clone());
    let message = json!({"role": "user", "content": [result]});
    judge.denied().owe(message_id, message);
}

/// The block that the agent gets in place of a `tool_use` block, if any.
async fn replacement(
    message_id: &str,
    block: &Value,
    call: &ToolCall,
    judge: &mut impl Judge,
) -> Option<Value> {
    let original = || {
        let mut members = json!({"name": call.name, "input": call.arguments_or_none()});
        if let Some(toolset) = block["toolset_name"].as_str() {
            set(&mut members, "toolset_name", toolset);
        }
        members
    };
    match decide(judge, string(&block["id"]), call, original).await {
        Fate::Passed => None,
        Fate::StandIn(stand_in) => {
            let mut block = block.clone();
            set(&mut block, "name", stand_in.name);
            set(&mut block, "input", stand_in.arguments);
            remove(&mut block, "toolset_name");
            Some(block)
        }
        Fate::Text(text) => {
            withdraw(message_id, block, &text, judge);
            Some(text_block(&text))
        }
    }
}

fn is_call(block: &Value) -> bool {
    block["type"] == "tool_use"
}

/// Whether the message was changed.
pub async fn review(message: &mut Value, judge: &mut impl Judge) -> bool {
    let id = string(&message["id"]);
    let mut blocks = items(&message["content"]).iter();
    let mut content = Vec::new();
    let mut changed = false;
    while let Some(block) = blocks.next() {
        let mut instead = None;
        if is_call(block) {
            let call = ToolCall::new(string(&block["name"]), block["input"].clone());
            instead = replacement(id, block, &call, judge).await;
        } else if let Some(refusal) = judge.text(0, string(&block["text"])).await {
            for dropped in blocks.by_ref().filter(|block| is_call(block)) {
                withdraw(id, dropped, &refusal, judge);
            }
            instead = Some(text_block(&refusal));
        }
        changed |= instead.is_some();
        content.push(instead.unwrap_or_else(|| block.clone()));
    }
    if changed {
        if message["stop_reason"] == "tool_use" && !content.iter().any(is_call) {
            set(message, "stop_reason", "end_turn");
        }
        set(message, "content", content);
    }
    changed
}

#[derive(Default)]
pub struct Stream {
    message_id: String,
    held: BTreeMap<u64, Held>,
    /// The block that the agent has seen start and not stop.
    open: Option<u64>,
    calls_started: usize,
    calls_released: usize,
}

struct Held {
    events: String,
    block: Value,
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
        let block = &event.data["content_block"];
        let delta = &event.data["delta"];
        match event.kind() {
            "content_block_start" if is_call(block) => {
                let input = match block["input"].as_object() {
                    Some(given) if !given.is_empty() => block["input"].to_string(),
                    _ => String::new(),
                };
                let held = Held {
                    block: block.clone(),
                    input,
                    events: event.raw,
                };
                self.held.insert(index, held);
                self.calls_started += 1;
                return Ok(Flow::Going);
            }
            "content_block_delta" if let Some(held) = self.held.get_mut(&index) => {
                held.input += string(&delta["partial_json"]);
                held.events += &event.raw;
                return Ok(Flow::Going);
            }
            "content_block_stop" if let Some(mut held) = self.held.remove(&index) => {
                // An incomplete block is no part of the message, and the next one takes its index.
                if event.data["incomplete"] != true {
                    held.events += &event.raw;
                    self.release(index, held, judge, out).await;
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
                self.message_id = string(&event.data["message"]["id"]).into();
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

    async fn release(&mut self, index: u64, held: Held, judge: &mut impl Judge, out: &mut String) {
        let call = ToolCall::from_json(string(&held.block["name"]), &held.input);
        match replacement(&self.message_id, &held.block, &call, judge).await {
            None => *out += &held.events,
            Some(mut block) if is_call(&block) => {
                let input = std::mem::replace(&mut block["input"], json!({})).to_string();
                start_block(out, index, block);
                let delta = json!({"type": "input_json_delta", "partial_json": input});
                end_block(out, index, delta);
            }
            Some(block) => {
                start_block(out, index, text_block(""));
                return end_block(out, index, text_delta(string(&block["text"])));
            }
        }
        self.calls_released += 1;
    }

    fn stop(&self, out: &mut String, index: u64, refusal: &str) -> Flow {
        if self.open.is_none() {
            start_block(out, index, text_block(""));
        }
        end_block(out, index, text_delta(&format!("\n\n{refusal}")));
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

fn text_delta(text: &str) -> Value {
    json!({"type": "text_delta", "text": text})
}

fn start_block(out: &mut String, index: u64, block: Value) {
    sse::write(
        out,
        &json!({"type": "content_block_start", "index": index, "content_block": block}),
    );
}

fn end_block(out: &mut String, index: u64, last_delta: Value) {
    sse::write(
        out,
        &json!({"type": "content_block_delta", "index": index, "delta": last_delta}),
    );
    sse::write(out, &json!({"type": "content_block_stop", "index": index}));
}

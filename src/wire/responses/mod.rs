//! Replies of the OpenAI Responses API. A stream gives each call three times: in pieces, as a
//! finished item, and in the finished response. Agents differ on which they act on.

mod held;
mod items;

use std::collections::HashMap;

use serde_json::{Value, json};

use super::reply::{Fate, Flow, decide};
use super::sse::{self, Event};
use super::{Judge, items, number, set, string};
use held::HeldCalls;
pub use items::failure;
use items::{message, message_for, read_call, text_in, text_part};

#[derive(Default)]
pub struct Stream {
    response: Value,
    /// The id by which a request would continue from this response, if the server holds it.
    conversation: String,
    sequence: u64,
    held: HeldCalls,
    /// What replaces each call, if anything. It is judged once, since judging may ask a person.
    judged: HashMap<String, Option<Value>>,
    released: Vec<Value>,
    /// The message that the agent has seen start and not finish: its id, and its text so far.
    open: Option<(String, String)>,
    /// Lanes for whole texts, which continue nothing.
    whole_texts: u64,
}

impl Stream {
    /// Whether the response was changed.
    pub async fn review(&mut self, response: &mut Value, judge: &mut impl Judge) -> bool {
        let conversation = response["conversation"]["id"].as_str();
        self.conversation = conversation.unwrap_or(string(&response["id"])).into();
        let mut all = items(&response["output"]).iter();
        let mut output = Vec::new();
        let mut changed = false;
        while let Some(item) = all.next() {
            let instead = match self.judge_message(item, judge).await {
                None => self.judge_call(item, true, judge).await,
                Some(refusal) => {
                    for dropped in all.by_ref().filter(|item| read_call(item).is_some()) {
                        self.withdraw(dropped, &refusal, judge);
                    }
                    Some(message_for(item, &refusal))
                }
            };
            changed |= instead.is_some();
            output.push(instead.unwrap_or_else(|| item.clone()));
        }
        if changed {
            set(response, "output", output);
            super::remove(response, "output_text");
        }
        changed
    }

    /// Notes that the server, if it holds the conversation, waits for a result that the agent will not send.
    fn withdraw(&self, call: &Value, reason: &str, judge: &impl Judge) {
        let result = items::result_for(call, reason);
        judge.denied().owe(&self.conversation, result);
    }

    async fn judge_message(&mut self, item: &Value, judge: &mut impl Judge) -> Option<String> {
        let parts = items(&item["content"])
            .iter()
            .filter(|_| item["type"] == "message" && item["role"] != "user");
        self.judge_whole(&parts.map(text_in).collect::<String>(), judge)
            .await
    }

    async fn judge_whole(&mut self, text: &str, judge: &mut impl Judge) -> Option<String> {
        self.whole_texts += 1;
        judge.text(self.whole_texts, text).await
    }

    /// The item that the agent gets in place of a call, if any.
    async fn judge_call(
        &mut self,
        item: &Value,
        consistent: bool,
        judge: &mut impl Judge,
    ) -> Option<Value> {
        let mut call = read_call(item)?;
        let key = json!([item["call_id"], call.name, call.arguments]).to_string();
        if consistent && let Some(instead) = self.judged.get(&key) {
            return instead.clone();
        }
        if !consistent || item["status"] == "incomplete" {
            call.arguments = None;
        }
        let original = || items::original(item, &call);
        let instead = match decide(judge, string(&item["call_id"]), &call, original).await {
            Fate::Passed => None,
            Fate::StandIn(stand_in) => Some(items::stand_in_for(item, stand_in)),
            Fate::Text(text) => {
                self.withdraw(item, &text, judge);
                Some(message_for(item, &text))
            }
        };
        self.judged.insert(key, instead.clone());
        instead
    }

    pub async fn event(
        &mut self,
        mut event: Event,
        judge: &mut impl Judge,
        out: &mut String,
    ) -> Flow {
        if event.data["response"].is_object() {
            match self.review(&mut event.data["response"], judge).await {
                true => sse::write(out, &event.data),
                false => *out += &event.raw,
            }
            self.response = event.data["response"].take();
            return Flow::Going;
        }
        let (kind, data) = (event.kind(), &event.data);
        let (index, item) = (number(&data["output_index"]), &data["item"]);
        self.sequence = data["sequence_number"].as_u64().unwrap_or(self.sequence);
        if read_call(item).is_some()
            || kind.contains("function_call")
            || kind.contains("tool_call")
            || self.held.has_place_of(data)
        {
            self.hold(&event, judge, out).await;
            return Flow::Going;
        }
        let refusal = match kind {
            "response.output_text.delta" | "response.refusal.delta" => {
                judge.text(0, string(&data["delta"])).await
            }
            "response.output_text.done" | "response.refusal.done" => {
                self.judge_whole(text_in(data), judge).await
            }
            "response.content_part.done" => self.judge_whole(text_in(&data["part"]), judge).await,
            _ => self.judge_message(item, judge).await,
        };
        if let Some(refusal) = refusal {
            return self.stop(out, index, &refusal);
        }
        match (kind, &mut self.open) {
            ("response.output_item.added", open) if item["type"] == "message" => {
                *open = Some((string(&item["id"]).into(), String::new()));
            }
            ("response.output_text.delta", Some((_, text))) => *text += string(&data["delta"]),
            ("response.output_item.done", open) => {
                *open = None;
                self.released.push(item.clone());
            }
            _ => {}
        }
        *out += &event.raw;
        Flow::Going
    }

    async fn hold(&mut self, event: &Event, judge: &mut impl Judge, out: &mut String) {
        let Some(held) = self.held.add(event) else {
            return;
        };
        let index = number(&event.data["output_index"]);
        let item = &event.data["item"];
        match self.judge_call(item, held.agrees_with(item), judge).await {
            None => {
                *out += &held.events;
                self.released.push(item.clone());
            }
            Some(message) if message["type"] == "message" => {
                let text = text_in(&message["content"][0]);
                self.write_message(out, index, string(&message["id"]), None, text);
            }
            Some(stand_in) => self.write_call(out, &event.data["output_index"], stand_in),
        }
    }

    fn write_call(&mut self, out: &mut String, index: &Value, call: Value) {
        let (stream, field) = items::streamed_field(string(&call["type"]));
        let mut begun = call.clone();
        set(&mut begun, "status", "in_progress");
        let mut pieces = Vec::new();
        if let Some(arguments) = call.get(field) {
            set(&mut begun, field, "");
            pieces.push((format!("{stream}.delta"), "delta", arguments.clone()));
            pieces.push((format!("{stream}.done"), field, arguments.clone()));
        }
        let first = ("output_item.added".into(), "item", begun);
        let last = ("output_item.done".into(), "item", call.clone());
        for (kind, field, value) in [first].into_iter().chain(pieces).chain([last]) {
            let mut event = json!({
                "type": format!("response.{kind}"), "sequence_number": self.sequence,
                "item_id": call.get("id").unwrap_or(&call["call_id"]), field: value,
            });
            if !index.is_null() {
                set(&mut event, "output_index", index.clone());
            }
            sse::write(out, &event);
        }
        self.released.push(call);
    }

    fn stop(&mut self, out: &mut String, index: u64, refusal: &str) -> Flow {
        match self.open.take() {
            Some((id, said)) => {
                self.write_message(out, index, &id, Some(&said), &format!("\n\n{refusal}"))
            }
            None => self.write_message(out, index, "msg_refused", None, refusal),
        }
        let mut response = if self.response.is_object() {
            self.response.take()
        } else {
            json!({"id": "resp_refused"})
        };
        set(&mut response, "status", "completed");
        // Without a count, opencode takes the reply for unfinished and asks again without end.
        set(
            &mut response,
            "usage",
            json!({"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}),
        );
        set(&mut response, "output", std::mem::take(&mut self.released));
        sse::write(
            out,
            &json!({"type": "response.completed", "sequence_number": self.sequence, "response": response}),
        );
        Flow::Stopped
    }

    /// A whole message, or the end of one in which `said` has been sent.
    fn write_message(
        &mut self,
        out: &mut String,
        index: u64,
        id: &str,
        said: Option<&str>,
        more: &str,
    ) {
        let text = format!("{}{more}", said.unwrap_or_default());
        let mut empty = message(id, "");
        set(&mut empty, "content", json!([]));
        set(&mut empty, "status", "in_progress");
        let events = [
            ("output_item.added", "item", empty),
            ("content_part.added", "part", text_part("")),
            ("output_text.delta", "delta", more.into()),
            ("output_text.done", "text", text.as_str().into()),
            ("content_part.done", "part", text_part(&text)),
            ("output_item.done", "item", message(id, &text)),
        ];
        for (kind, field, value) in events.into_iter().skip(if said.is_some() { 2 } else { 0 }) {
            let event = json!({
                "type": format!("response.{kind}"), "sequence_number": self.sequence, "item_id": id,
                "output_index": index, "content_index": 0, "logprobs": [], field: value,
            });
            sse::write(out, &event);
        }
        self.released.push(message(id, &text));
    }

    /// Codex takes no notice of comments, but SDKs refuse progress on a response that has not begun.
    pub fn keep_alive(&self) -> String {
        if self.response.is_null() {
            return sse::COMMENT.into();
        }
        let response = json!({"id": self.response["id"], "object": "response", "status": "in_progress", "output": []});
        let mut out = String::new();
        sse::write(
            &mut out,
            &json!({"type": "response.in_progress", "sequence_number": self.sequence, "response": response}),
        );
        out
    }
}

//! Replies of the OpenAI Responses API. A stream gives each call three times: in pieces, as a
//! finished item, and in the finished response. Agents differ on which they act on.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::reply::Flow;
use super::sse::{self, Event};
use super::{Judge, ToolCall, items, number, set, string};

/// Anything that the agent is to answer has a `call_id`, so kinds not known yet are judged too.
fn read_call(item: &Value) -> Option<ToolCall> {
    let kind = string(&item["type"]);
    let name = item["name"]
        .as_str()
        .unwrap_or(kind.trim_end_matches("_call"));
    let name = match string(&item["namespace"]).trim_end_matches('_') {
        "" | "functions" => name.to_owned(),
        namespace => format!("{namespace}__{name}"),
    };
    Some(match kind {
        "function_call" if !item["arguments"].is_object() => {
            ToolCall::from_json(&name, string(&item["arguments"]))
        }
        "custom_tool_call" => ToolCall::new(name, item["input"].clone()),
        _ if kind.ends_with("_output")
            || (item["call_id"].is_null() && kind != "function_call") =>
        {
            return None;
        }
        _ => {
            let arguments = ["action", "operation", "arguments"]
                .iter()
                .find_map(|key| item.get(key));
            ToolCall::new(name, arguments.unwrap_or(item).clone())
        }
    })
}

fn written_arguments(item: &Value) -> &str {
    item["arguments"].as_str().unwrap_or(string(&item["input"]))
}

/// A model that declines says so in a field of another name.
fn text_in(part: &Value) -> &str {
    part["text"].as_str().unwrap_or(string(&part["refusal"]))
}

fn text_part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": []})
}

fn message(id: &str, text: &str) -> Value {
    json!({"type": "message", "id": id, "role": "assistant", "status": "completed", "content": [text_part(text)]})
}

/// Stands in for `item`. The agent sends the id back, and the provider checks its prefix.
fn refusal_for(item: &Value, refusal: &str) -> Value {
    let id = string(&item["id"]);
    message(
        &format!(
            "msg_{}",
            id.split_once('_').map_or(id, |(_, unique)| unique)
        ),
        refusal,
    )
}

#[derive(Default)]
pub struct Stream {
    response: Value,
    sequence: u64,
    held: BTreeMap<u64, Held>,
    /// Each call is judged once, since judging may ask a person.
    judged: HashMap<String, Option<String>>,
    released: Vec<Value>,
    /// The message that the agent has seen start and not finish: its id, and its text so far.
    open: Option<(String, String)>,
    /// Lanes for whole texts, which continue nothing.
    whole_texts: u64,
}

#[derive(Default)]
struct Held {
    events: String,
    name: Option<Value>,
    pieces: String,
    summary: Option<String>,
}

impl Held {
    /// Whether an agent that reads the pieces gets the call that the finished item holds.
    fn agrees_with(&self, item: &Value) -> bool {
        let arguments = written_arguments(item);
        self.name.as_ref().is_none_or(|name| *name == item["name"])
            && (self.pieces.is_empty() || self.pieces == arguments)
            && self
                .summary
                .as_ref()
                .is_none_or(|summary| summary == arguments)
    }
}

impl Stream {
    /// Whether the response was changed.
    pub async fn review(&mut self, response: &mut Value, judge: &mut impl Judge) -> bool {
        let (mut output, mut changed) = (Vec::new(), false);
        for item in items(&response["output"]) {
            if let Some(refusal) = self.judge_message(item, judge).await {
                output.push(refusal_for(item, &refusal));
                changed = true;
                break;
            }
            let refusal = self.judge_call(item, true, judge).await;
            changed |= refusal.is_some();
            output
                .push(refusal.map_or_else(|| item.clone(), |refusal| refusal_for(item, &refusal)));
        }
        if changed {
            set(response, "output", output);
            super::remove(response, "output_text");
        }
        changed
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

    async fn judge_call(
        &mut self,
        item: &Value,
        consistent: bool,
        judge: &mut impl Judge,
    ) -> Option<String> {
        let mut call = read_call(item)?;
        let key = json!([item["call_id"], call.name, call.arguments]).to_string();
        if let Some(answer) = self.judged.get(&key).filter(|_| consistent) {
            return answer.clone();
        }
        call.arguments
            .take_if(|_| !consistent || item["status"] == "incomplete");
        let answer = judge.call(&call).await;
        self.judged.insert(key, answer.clone());
        answer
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
            || self.holds(data)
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

    fn holds(&self, data: &Value) -> bool {
        data["output_index"]
            .as_u64()
            .is_some_and(|index| self.held.contains_key(&index))
    }

    async fn hold(&mut self, event: &Event, judge: &mut impl Judge, out: &mut String) {
        let (kind, data) = (event.kind(), &event.data);
        let (index, item) = (number(&data["output_index"]), &data["item"]);
        let held = self.held.entry(index).or_default();
        held.events += &event.raw;
        if kind != "response.output_item.done" {
            if item.is_object() {
                held.name = Some(item["name"].clone());
            } else if kind.contains("function_call") || kind.contains("custom_tool_call") {
                held.pieces += string(&data["delta"]);
                held.summary = kind
                    .ends_with(".done")
                    .then(|| written_arguments(data).into())
                    .or(held.summary.take());
            }
            return;
        }
        let held = self.held.remove(&index).unwrap_or_default();
        match self.judge_call(item, held.agrees_with(item), judge).await {
            Some(refusal) => self.write_message(
                out,
                index,
                string(&refusal_for(item, "")["id"]),
                None,
                &refusal,
            ),
            None => {
                *out += &held.events;
                self.released.push(item.clone());
            }
        }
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

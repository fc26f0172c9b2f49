//! A scripted reply, in each provider's format.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::wire::Format;

/// Streams cut text this short, so that most phrases span several events.
const PIECE: usize = 9;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged)]
pub enum Say {
    Text(String),
    /// A string for `arguments` is the free text of a custom tool.
    Call {
        tool: String,
        arguments: Value,
    },
}

fn pieces(text: &str) -> Vec<String> {
    text.chars()
        .collect::<Vec<_>>()
        .chunks(PIECE)
        .map(String::from_iter)
        .collect()
}

fn calls(says: &[Say]) -> bool {
    says.iter().any(|say| matches!(say, Say::Call { .. }))
}

fn with(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}

/// The whole reply, and the same as a stream. `turn` keeps ids apart.
pub fn render(format: Format, says: &[Say], turn: usize) -> (String, Vec<String>) {
    let (whole, events) = match format {
        Format::Messages => messages(says, turn),
        Format::Chat => chat(says, turn),
        Format::Responses => responses(says, turn),
        Format::Gemini => gemini(says),
    };
    let frame = |data: &Value| match data["type"].as_str() {
        Some(name) => format!("event: {name}\ndata: {data}\n\n"),
        None => format!("data: {data}\n\n"),
    };
    let end = (format == Format::Chat).then(|| "data: [DONE]\n\n".into());
    (
        whole.to_string(),
        events.iter().map(frame).chain(end).collect(),
    )
}

fn messages(says: &[Say], turn: usize) -> (Value, Vec<Value>) {
    let message = json!({"id": format!("msg_{turn}"), "type": "message", "role": "assistant", "model": "scripted",
        "content": [], "stop_reason": null, "usage": {"input_tokens": 1, "output_tokens": 1}});
    let (mut blocks, mut events) = (
        Vec::new(),
        vec![json!({"type": "message_start", "message": message})],
    );
    for (index, say) in says.iter().enumerate() {
        let (block, empty, kind, field, text) = match say {
            Say::Text(text) => (
                json!({"type": "text", "text": text}),
                json!({"text": ""}),
                "text_delta",
                "text",
                text.clone(),
            ),
            Say::Call { tool, arguments } => {
                let block = json!({"type": "tool_use", "id": format!("toolu_{turn}_{index}"), "name": tool, "input": arguments});
                (
                    block,
                    json!({"input": {}}),
                    "input_json_delta",
                    "partial_json",
                    arguments.to_string(),
                )
            }
        };
        let delta = |piece| json!({"type": "content_block_delta", "index": index, "delta": {"type": kind, field: piece}});
        events
            .push(json!({"type": "content_block_start", "index": index, "content_block": with(block.clone(), empty)}));
        events.extend(pieces(&text).into_iter().map(delta));
        events.push(json!({"type": "content_block_stop", "index": index}));
        blocks.push(block);
    }
    let end = json!({"stop_reason": if calls(says) { "tool_use" } else { "end_turn" }});
    events.push(json!({"type": "message_delta", "delta": end, "usage": {"output_tokens": 1}}));
    events.push(json!({"type": "message_stop"}));
    (with(with(message, end), json!({"content": blocks})), events)
}

fn chat(says: &[Say], turn: usize) -> (Value, Vec<Value>) {
    let (mut content, mut tool_calls, mut deltas) = (
        String::new(),
        Vec::new(),
        vec![json!({"role": "assistant"})],
    );
    for say in says {
        match say {
            Say::Text(text) => {
                content += text;
                deltas.extend(
                    pieces(text)
                        .into_iter()
                        .map(|piece| json!({"content": piece})),
                );
            }
            Say::Call { tool, arguments } => {
                let index = tool_calls.len();
                let call = |arguments: &str| {
                    json!({"index": index, "id": format!("call_{turn}_{index}"),
                    "type": "function", "function": {"name": tool, "arguments": arguments}})
                };
                let delta = |piece| json!({"tool_calls": [{"index": index, "function": {"arguments": piece}}]});
                deltas.push(json!({"tool_calls": [call("")]}));
                deltas.extend(pieces(&arguments.to_string()).into_iter().map(delta));
                tool_calls.push(call(&arguments.to_string()));
            }
        }
    }
    let reply = |object, choice| {
        json!({"id": format!("chatcmpl-{turn}"), "object": object, "created": 1,
        "model": "scripted", "choices": [with(json!({"index": 0}), choice)]})
    };
    let reason = if calls(says) { "tool_calls" } else { "stop" };
    let choices = deltas
        .into_iter()
        .map(|delta| json!({"delta": delta, "finish_reason": null}));
    let choices = choices.chain([json!({"delta": {}, "finish_reason": reason})]);
    let message = json!({"role": "assistant", "content": content, "tool_calls": calls(says).then_some(tool_calls)});
    let whole = reply(
        "chat.completion",
        json!({"message": message, "finish_reason": reason}),
    );
    (
        whole,
        choices
            .map(|choice| reply("chat.completion.chunk", choice))
            .collect(),
    )
}

fn responses(says: &[Say], turn: usize) -> (Value, Vec<Value>) {
    let response = json!({"id": format!("resp_{turn}"), "object": "response", "created_at": 1, "model": "scripted",
        "status": "in_progress", "output": []});
    let (mut output, mut events) = (
        Vec::new(),
        vec![json!({"type": "response.created", "response": response})],
    );
    for (index, say) in says.iter().enumerate() {
        let id = format!("item_{turn}_{index}");
        let part = |text: &str| json!({"type": "output_text", "text": text, "annotations": []});
        let call = |kind, tool| json!({"type": kind, "name": tool, "call_id": format!("call_{turn}_{index}")});
        let (item, stream, field, text) = match say {
            Say::Text(text) => (
                json!({"type": "message", "role": "assistant"}),
                "output_text",
                "text",
                text.clone(),
            ),
            Say::Call {
                tool,
                arguments: Value::String(text),
            } => (
                call("custom_tool_call", tool),
                "custom_tool_call_input",
                "input",
                text.clone(),
            ),
            Say::Call { tool, arguments } => (
                call("function_call", tool),
                "function_call_arguments",
                "arguments",
                arguments.to_string(),
            ),
        };
        let (empty, full) = match say {
            Say::Text(_) => (json!({"content": []}), json!({"content": [part(&text)]})),
            Say::Call { .. } => (json!({field: ""}), json!({field: text})),
        };
        let item = |status, body| {
            with(
                with(item.clone(), json!({"id": id, "status": status})),
                body,
            )
        };
        let mut add = |kind: &str, more| {
            let place = json!({"type": format!("response.{kind}"), "output_index": index, "item_id": id, "content_index": 0});
            events.push(with(place, more));
        };
        add(
            "output_item.added",
            json!({"item": item("in_progress", empty)}),
        );
        if field == "text" {
            add("content_part.added", json!({"part": part("")}));
        }
        pieces(&text)
            .into_iter()
            .for_each(|piece| add(&format!("{stream}.delta"), json!({"delta": piece})));
        add(&format!("{stream}.done"), json!({field: text}));
        output.push(item("completed", full));
        add("output_item.done", json!({"item": output[index]}));
    }
    let usage = json!({"input_tokens": 1, "output_tokens": 1, "total_tokens": 2});
    let response = with(
        response,
        json!({"status": "completed", "output": output, "usage": usage}),
    );
    events.push(json!({"type": "response.completed", "response": response}));
    (
        response,
        (0..)
            .zip(events)
            .map(|(number, event)| with(event, json!({"sequence_number": number})))
            .collect(),
    )
}

fn gemini(says: &[Say]) -> (Value, Vec<Value>) {
    let parts = |cut: fn(&str) -> Vec<String>| {
        says.iter().flat_map(move |say| match say {
            Say::Text(text) => cut(text)
                .into_iter()
                .map(|piece| json!({"text": piece}))
                .collect(),
            Say::Call { tool, arguments } => {
                vec![json!({"functionCall": {"name": tool, "args": arguments}})]
            }
        })
    };
    let reply = |parts: Vec<Value>, more| json!({"candidates": [with(json!({"content": {"role": "model", "parts": parts}}), more)]});
    let end = json!({"finishReason": "STOP"});
    let events = parts(pieces).map(|part| reply(vec![part], json!({})));
    let whole = reply(parts(|text| vec![text.into()]).collect(), end.clone());
    (
        whole,
        events
            .chain([reply(vec![json!({"text": ""})], end)])
            .collect(),
    )
}

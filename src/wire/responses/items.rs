//! The items of a response: which are calls, and what stands in for one that is denied.

use serde_json::{Value, json};

use crate::wire::denied::StandIn;
use crate::wire::{ToolCall, remove, set, string};

/// The exit status with which a shell reports a command that it may not run.
const NOT_EXECUTABLE: u8 = 126;

/// Anything that the agent is to answer has a `call_id`, so kinds not known yet are judged too.
pub fn read_call(item: &Value) -> Option<ToolCall> {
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
            let arguments = ["action", "actions", "operation", "arguments"].map(|key| &item[key]);
            let mut given = arguments.into_iter().filter(|given| !given.is_null());
            match (given.next(), given.next()) {
                (Some(only), None) => ToolCall::new(name, only.clone()),
                _ => ToolCall::new(name, item.clone()),
            }
        }
    })
}

/// The members of a call that [`stand_in_for`] replaces.
pub fn original(item: &Value, call: &ToolCall) -> Value {
    let keys: &[&str] = match string(&item["type"]) {
        "function_call" => &["name", "namespace", "arguments"],
        "custom_tool_call" => &["name", "namespace", "input"],
        "local_shell_call" | "shell_call" => &["action"],
        "apply_patch_call" => &["operation"],
        // Its result is a picture, which cannot carry a reason, so the model sees the stand-in.
        "computer_call" => &[],
        _ => return json!({"name": call.name, "arguments": call.arguments_or_none().to_string()}),
    };
    let present = keys
        .iter()
        .filter_map(|&key| Some((key, item.get(key)?.clone())));
    let mut members: Value = present.collect();
    if call.arguments.is_none() && item["type"] == "function_call" {
        set(&mut members, "arguments", "{}");
    }
    members
}

/// A built-in tool has no name to change, so its stand-in asks for something that fails harmlessly.
pub fn stand_in_for(item: &Value, StandIn { name, arguments }: StandIn) -> Value {
    let mut instead = item.clone();
    match string(&item["type"]) {
        kind @ ("function_call" | "custom_tool_call") => {
            set(&mut instead, "name", name);
            set(&mut instead, streamed_field(kind).1, arguments.to_string());
            remove(&mut instead, "namespace");
        }
        "local_shell_call" => {
            let action = json!({"type": "exec", "command": ["false", name], "env": {}});
            set(&mut instead, "action", action);
        }
        "shell_call" => set(&mut instead, "action", json!({"commands": [name]})),
        "apply_patch_call" => {
            let operation = json!({"type": "delete_file", "path": name});
            set(&mut instead, "operation", operation);
        }
        "computer_call" => {
            let look = json!({"type": "screenshot"});
            for (key, harmless) in [("action", look.clone()), ("actions", json!([look]))] {
                if !item[key].is_null() {
                    set(&mut instead, key, harmless);
                }
            }
        }
        _ => {
            instead = json!({"type": "function_call", "id": id_like(item, "fc"), "call_id": item["call_id"],
                "name": name, "arguments": arguments.to_string()});
        }
    }
    set(&mut instead, "status", "completed");
    instead
}

/// The events in which a kind of call is streamed, and the field that they fill.
pub fn streamed_field(kind: &str) -> (&'static str, &'static str) {
    match kind {
        "custom_tool_call" => ("custom_tool_call_input", "input"),
        _ => ("function_call_arguments", "arguments"),
    }
}

/// The members of a result that says why a call of this kind did not run.
pub fn failure(kind: &str, reason: &str) -> Value {
    match kind {
        "shell_call" => {
            let outcome = json!({"type": "exit", "exit_code": NOT_EXECUTABLE});
            json!({"output": [{"stdout": "", "stderr": reason, "outcome": outcome}]})
        }
        "apply_patch_call" => json!({"output": reason, "status": "failed"}),
        "computer_call" => json!({}),
        _ => json!({"output": reason}),
    }
}

/// A whole result for a call that the agent never got.
pub fn result_for(item: &Value, reason: &str) -> Value {
    let kind = string(&item["type"]);
    let mut result = failure(kind, reason);
    set(&mut result, "type", format!("{kind}_output"));
    set(&mut result, "call_id", item["call_id"].clone());
    if kind == "local_shell_call" {
        set(&mut result, "id", item["call_id"].clone());
    }
    result
}

/// A model that declines says so in a field of another name.
pub fn text_in(part: &Value) -> &str {
    part["text"].as_str().unwrap_or(string(&part["refusal"]))
}

pub fn text_part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": []})
}

pub fn message(id: &str, text: &str) -> Value {
    json!({"type": "message", "id": id, "role": "assistant", "status": "completed", "content": [text_part(text)]})
}

/// A message in place of `item`.
pub fn message_for(item: &Value, text: &str) -> Value {
    message(&id_like(item, "msg"), text)
}

/// The agent sends an item's id back, and the provider checks its prefix.
fn id_like(item: &Value, prefix: &str) -> String {
    let id = string(&item["id"]);
    let unique = id.split_once('_').map_or(id, |(_, unique)| unique);
    format!("{prefix}_{unique}")
}

//! The same calls as an MCP server on standard input and output. It holds no authority of its own.

use std::collections::HashMap;
use std::io::{BufRead, Read, Write};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::task::{AbortHandle, JoinSet};

use super::client;
use crate::gateway::actions::LARGEST_MESSAGE;

/// The revision that opens with `server/discover`, and those that open with `initialize`, newest first.
const STATELESS: &str = "2026-07-28";
const WITH_HANDSHAKE: [&str; 4] = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"];
const INSTRUCTIONS: &str = "These tools ask the program outside your sandbox to do something from a fixed catalog. \
    Call list, then propose, then execute with the proposal's id. If the decision is \"ask\", execute waits until a \
    person has answered. A refusal is final: report it, and do not look for another way.";

/// Serves until its input ends. Calls run side by side, since one may wait minutes for a person.
pub async fn serve() -> Result<()> {
    let (sender, mut lines) = tokio::sync::mpsc::channel(1);
    std::thread::spawn(move || {
        while next_line()
            .transpose()
            .is_some_and(|line| sender.blocking_send(line).is_ok())
        {}
    });
    let (mut calls, mut running) = (JoinSet::new(), HashMap::<String, AbortHandle>::new());
    while let Some(line) = lines.recv().await.transpose()? {
        while calls.try_join_next().is_some() {}
        running.retain(|_, call| !call.is_finished());
        match serde_json::from_slice::<Value>(&line) {
            Err(_) if line.trim_ascii().is_empty() => {}
            Err(error) => reply(&Value::Null, Err((-32700, error.to_string()))),
            Ok(message) if !message.is_object() => {
                reply(&Value::Null, Err((-32600, "send one object a line".into())))
            }
            Ok(message) if message["method"] == "notifications/cancelled" => {
                running
                    .get(&message["params"]["requestId"].to_string())
                    .inspect(|call| call.abort());
            }
            Ok(message) if message.get("id").is_none() || message.get("method").is_none() => {}
            Ok(message) => {
                let id = message["id"].to_string();
                running.insert(
                    id,
                    calls.spawn(async move { reply(&message["id"], answer(&message).await) }),
                );
            }
        }
    }
    while calls.join_next().await.is_some() {}
    Ok(())
}

fn next_line() -> Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    std::io::stdin()
        .lock()
        .take(LARGEST_MESSAGE as u64 + 1)
        .read_until(b'\n', &mut line)?;
    ensure!(
        line.len() <= LARGEST_MESSAGE,
        "a message is larger than the limit of 1 MiB"
    );
    Ok(Some(line).filter(|line| !line.is_empty()))
}

fn reply(id: &Value, answer: Result<Value, (i32, String)>) {
    let message = match answer {
        Ok(result) => json!({ "jsonrpc": "2.0", "id": id, "result": result }),
        Err((code, message)) => {
            json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } })
        }
    };
    // A client that has gone closes our input too.
    let _ = writeln!(std::io::stdout(), "{message}");
}

async fn answer(message: &Value) -> Result<Value, (i32, String)> {
    let (params, server) = (
        &message["params"],
        json!({ "name": "nemogate", "version": env!("CARGO_PKG_VERSION") }),
    );
    let mut result = match message["method"].as_str().unwrap_or_default() {
        "initialize" => {
            let version = WITH_HANDSHAKE
                .into_iter()
                .find(|known| params["protocolVersion"] == *known);
            json!({
                "protocolVersion": version.unwrap_or(WITH_HANDSHAKE[0]),
                "capabilities": { "tools": {} },
                "serverInfo": server,
                "instructions": INSTRUCTIONS,
            })
        }
        "server/discover" => json!({
            "supportedVersions": ([&[STATELESS], &WITH_HANDSHAKE[..]].concat()),
            "capabilities": { "tools": {} },
            "instructions": INSTRUCTIONS,
            "ttlMs": 0,
            "cacheScope": "private",
        }),
        "ping" => json!({}),
        "tools/list" => json!({ "tools": tools(), "ttlMs": 0, "cacheScope": "private" }),
        "tools/call" => call_tool(params).await?,
        other => return Err((-32601, format!("there is no method {other:?}"))),
    };
    // Clients of the older revisions refuse these fields in an empty result.
    if params["_meta"]
        .get("io.modelcontextprotocol/protocolVersion")
        .is_some()
        || message["method"] == "server/discover"
    {
        result["resultType"] = "complete".into();
        result["_meta"] = json!({ "io.modelcontextprotocol/serverInfo": server });
    }
    Ok(result)
}

async fn call_tool(params: &Value) -> Result<Value, (i32, String)> {
    let name = &params["name"];
    if !tools().iter().any(|tool| tool["name"] == *name) {
        return Err((-32602, format!("there is no tool {name}")));
    }
    let mut call = params["arguments"].as_object().cloned().unwrap_or_default();
    call.insert("call".into(), name.clone());
    let (is_good, text) = match client::send(&call).await {
        Ok(reply) => (reply.is_good(), reply.text),
        Err(error) => (false, format!("{error:#}")),
    };
    Ok(json!({ "content": [{ "type": "text", "text": text }], "isError": !is_good }))
}

fn tools() -> [Value; 6] {
    let tool = |name: &str, description: &str, properties: Value, required: &[&str]| {
        let schema = json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false });
        let annotations = json!({ "readOnlyHint": !matches!(name, "propose" | "execute") });
        json!({ "name": name, "description": description, "inputSchema": schema, "annotations": annotations })
    };
    let text = |description: &str| json!({ "type": "string", "description": description });
    let action = text("The action's name in the catalog");
    let params = json!({
        "type": "object",
        "description": "A string for each of the action's parameters, matching its pattern",
        "additionalProperties": { "type": "string" },
    });
    let key =
        text("Any text that names this piece of work. Proposing it again then cannot do it twice");
    let no_wait =
        json!({ "type": "boolean", "description": "Return at once if nobody has answered yet" });
    [
        tool(
            "list",
            "List the actions that can be done for you outside the sandbox.",
            json!({}),
            &[],
        ),
        tool(
            "explain",
            "Describe one action: its parameters, its inputs, and what policy says of it now, and why.",
            json!({ "action": action }),
            &["action"],
        ),
        tool(
            "simulate",
            "Tell what a proposal would be told now. Nothing runs, and nobody is asked.",
            json!({ "action": action, "params": params }),
            &["action"],
        ),
        tool(
            "propose",
            "Propose an action. Gives an id and a decision: allow, ask (a person is asked) or deny. It does not act.",
            json!({ "action": action, "params": params, "idempotency_key": key }),
            &["action"],
        ),
        tool(
            "execute",
            "Carry out a proposal, waiting for approval if it needs one. Gives a signed receipt with the outcome and \
             the output. Calling it again gives the same receipt, and no second effect.",
            json!({ "id": text("The proposal's id"), "no_wait": no_wait }),
            &["id"],
        ),
        tool(
            "verify_receipt",
            "Check that a receipt is genuine and unchanged.",
            json!({ "receipt": text("The exact text that execute gave") }),
            &["receipt"],
        ),
    ]
}

//! The MCP server. `scripts/check_mcp.py` tries it with the official client.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::common::Running;
use crate::operator::word;
use crate::publisher::Publisher;

#[test]
fn mcp_server_answers_while_an_execution_waits_for_approval() {
    let publisher = Publisher::new("");
    let mut command = publisher.host.command(&[
        "run",
        "--profile",
        &publisher.profile,
        "--",
        "nemogate",
        "agent",
        "mcp",
    ]);
    let mut server = Running::spawn(command.stdin(Stdio::piped()));
    let (input, mut lines) = (
        server.child().stdin.take().unwrap(),
        BufReader::new(server.child().stdout.take().unwrap()).lines(),
    );
    let send = |method: &str, params: Value| {
        writeln!(
            &input,
            "{}",
            json!({ "jsonrpc": "2.0", "id": method, "method": method, "params": params })
        )
        .unwrap();
    };
    let mut next = || serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap();
    let call = |name: &str, arguments: Value| {
        send(
            "tools/call",
            json!({ "name": name, "arguments": arguments }),
        )
    };
    let content = |reply: &Value| word(&reply["result"]["content"][0], "text");

    send("initialize", json!({ "protocolVersion": "2025-06-18" }));
    assert_eq!(next()["result"]["protocolVersion"], "2025-06-18");
    writeln!(&input, "not JSON").unwrap();
    assert_eq!(next()["error"]["code"], -32700);
    call("approve", json!({}));
    assert_eq!(next()["error"]["code"], -32602);
    call(
        "propose",
        json!({ "action": "publish", "params": { "file": "a" }, "decision": "allow" }),
    );
    assert_eq!(next()["result"]["isError"], true);

    call(
        "propose",
        json!({ "action": "publish", "params": { "file": "a" } }),
    );
    let id = word(&serde_json::from_str(&content(&next())).unwrap(), "id");
    call("execute", json!({ "id": id }));
    send("tools/list", json!({}));
    assert_eq!(next()["result"]["tools"].as_array().unwrap().len(), 6);
    publisher.host.nemogate(&["approve", &id]).ok();
    call("verify_receipt", json!({ "receipt": content(&next()) }));
    assert!(content(&next()).contains(r#""valid":true"#));
    drop(input);
    server.finish().ok();
    assert_eq!(publisher.effects(), ["a"]);
}

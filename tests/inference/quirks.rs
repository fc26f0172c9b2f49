//! Streams as particular servers send them, and histories as particular agents send them back.

use nemogate::lab::model::{Say, render};
use nemogate::wire::{DeniedCalls, Format, ToolCall};
use serde_json::{Value, json};

use crate::formats::{call, changed, events, stream};

fn chat_stream(pieces: &[Value], finish_reason: &str) -> String {
    let chunk = |delta: Value, reason: Value| json!({"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]});
    let pieces = pieces
        .iter()
        .map(|piece| chunk(json!({"tool_calls": [piece]}), Value::Null));
    events(pieces.chain([chunk(json!({}), finish_reason.into())]))
}

fn piece(id: &str, name: Option<&str>, arguments: &str) -> Value {
    json!({"index": 0, "id": id, "function": {"name": name, "arguments": arguments}})
}

#[test]
fn pieces_of_a_chat_call_are_joined_by_index_whatever_their_ids() {
    for name in ["good_tool", "bad_tool"] {
        for repeated in [None, Some(name)] {
            let pieces = [
                piece("a", Some(name), ""),
                piece("b", repeated, "{\"x\":"),
                piece("c", repeated, "1}"),
            ];
            let (out, judge) = stream(
                Format::Chat,
                chat_stream(&pieces, "tool_calls").as_bytes(),
                64,
            );
            assert_eq!(judge.calls, [ToolCall::new(name, json!({"x": 1}))]);
            assert_eq!(
                out.matches("\"id\"").count(),
                1,
                "the agent gets one whole call: {out}"
            );
            assert_eq!(out.contains(name), name == "good_tool");
        }
    }
}

#[test]
fn whole_chat_calls_that_all_have_index_0_stay_apart() {
    let pieces = [piece("a", Some("one"), "{}"), piece("b", Some("two"), "{}")];
    let (out, judge) = stream(
        Format::Chat,
        chat_stream(&pieces, "tool_calls").as_bytes(),
        64,
    );
    assert_eq!(judge.calls.len(), 2);
    assert_eq!(
        stream(Format::Chat, out.as_bytes(), 64).1.calls,
        judge.calls
    );
}

#[test]
fn arguments_that_come_as_an_object_are_not_lost_to_a_later_piece() {
    let first = json!({"index": 0, "function": {"name": "one", "arguments": {"x": 1}}});
    let sent = chat_stream(&[first, piece("", None, "")], "tool_calls");
    let (_, judge) = stream(Format::Chat, sent.as_bytes(), 64);
    assert_eq!(judge.calls, [ToolCall::new("one", json!({"x": 1}))]);
}

#[test]
fn a_reply_that_ran_out_of_tokens_still_says_so() {
    let sent = chat_stream(&[piece("a", Some("good_tool"), "{\"x\":")], "length");
    let (out, _) = stream(Format::Chat, sent.as_bytes(), 64);
    assert!(
        out.contains(r#""finish_reason":"length""#) && !out.contains("good_tool"),
        "{out}"
    );
}

#[test]
fn interleaved_calls_with_no_output_index_are_told_apart() {
    let item = |id: &str, arguments: &str| json!({"type": "function_call", "call_id": id, "name": id, "arguments": arguments});
    let begun = ["one", "two"].into_iter().flat_map(|id| {
        let delta = json!({"type": "response.function_call_arguments.delta", "item_id": id, "delta": json!({id: 1}).to_string()});
        [json!({"type": "response.output_item.added", "item": item(id, "")}), delta]
    });
    let done = ["one", "two"].map(|id| json!({"type": "response.output_item.done", "item": item(id, &json!({id: 1}).to_string())}));
    let (out, judge) = stream(Format::Responses, events(begun.chain(done)).as_bytes(), 64);
    assert_eq!(
        judge.calls,
        ["one", "two"].map(|id| ToolCall::new(id, json!({id: 1})))
    );
    assert!(
        out.matches("data:").count() == 6 && !out.contains("REFUSED"),
        "{out}"
    );
}

#[test]
fn an_incomplete_block_leaves_its_index_to_the_fallback() {
    let start =
        |block: Value| json!({"type": "content_block_start", "index": 0, "content_block": block});
    let cut = [
        start(json!({"type": "tool_use", "id": "a", "name": "good_tool", "input": {}})),
        json!({"type": "content_block_delta", "index": 0, "delta": {"partial_json": "{\"x"}}),
        json!({"type": "content_block_stop", "index": 0, "incomplete": true}),
    ];
    let fallback = events([
        start(json!({"type": "fallback"})),
        json!({"type": "content_block_stop", "index": 0}),
    ]);
    let (out, judge) = stream(Format::Messages, (events(cut) + &fallback).as_bytes(), 64);
    assert_eq!((out, judge.calls), (fallback, Vec::new()));
}

#[test]
fn gemini_s_own_error_in_mid_stream_reaches_the_agent() {
    let text = render(Format::Gemini, &[Say::Text("Hi".into())], 1)
        .1
        .remove(0);
    let sent = format!(
        "{text}{:#}\n",
        json!({"error": {"code": 503, "status": "UNAVAILABLE"}})
    );
    assert_eq!(stream(Format::Gemini, sent.as_bytes(), 7).0, sent);
}

#[test]
fn a_thought_signature_stays_on_the_first_call_of_a_turn() {
    let chunk = |part: Value| json!({"candidates": [{"content": {"parts": [part]}}]});
    let first = json!({"functionCall": {"name": "bad_tool"}, "thoughtSignature": "c2ln"});
    let sent = events([
        chunk(first),
        chunk(json!({"functionCall": {"name": "good_tool"}})),
    ]);
    let (out, _) = stream(Format::Gemini, sent.as_bytes(), 64);
    let first = out.lines().next().unwrap();
    assert!(
        first.contains("functionCall") && first.contains("c2ln"),
        "{out}"
    );
}

fn restored(denied: &DeniedCalls, request: Value) -> Value {
    denied
        .restore(request.to_string().as_bytes())
        .unwrap()
        .body
        .parse()
        .unwrap()
}

#[test]
fn a_built_in_tool_s_stand_in_is_harmless_and_its_result_has_the_tool_s_own_form() {
    let real = json!({"type": "shell_call", "name": "bad_tool", "call_id": "a", "action": {"commands": ["rm x"]}});
    let (reply, judge) = changed(Format::Responses, &json!({"output": [real]}).to_string());
    assert!(!reply.contains("rm x"));
    let stand_in = reply.parse::<Value>().unwrap()["output"][0].take();
    let result = json!({"type": "shell_call_output", "call_id": "a", "output": []});
    let sent = restored(&judge.denied, json!({"input": [stand_in, result]}));
    assert_eq!(sent["input"][0]["action"], real["action"]);
    assert_eq!(sent["input"][1]["output"][0]["stderr"], "REFUSED");
}

#[test]
fn a_stand_in_that_the_agent_renamed_is_undone_and_a_later_call_with_its_id_is_not() {
    let (reply, judge) = changed(
        Format::Messages,
        &render(Format::Messages, &[call("bad_tool")], 1).0,
    );
    let block = reply.parse::<Value>().unwrap()["content"][0].take();
    let turn = |name: &str, input: Value| {
        let call = json!({"type": "tool_use", "id": block["id"], "name": name, "input": input});
        let result =
            json!({"type": "tool_result", "tool_use_id": block["id"], "content": "its own"});
        [json!({"content": [call]}), json!({"content": [result]})]
    };
    let turns = [
        turn("invalid", json!({"tool": block["name"]})),
        turn("good_tool", json!({})),
    ]
    .concat();
    let sent = restored(&judge.denied, json!({"messages": turns}));
    assert_eq!(sent["messages"][0]["content"][0]["name"], "bad_tool");
    assert_eq!(sent["messages"][1]["content"][0]["content"], "REFUSED");
    assert_eq!(sent["messages"][3], turns[3]);
}

#[test]
fn a_resumed_conversation_still_gets_the_reason() {
    let (reply, _) = changed(
        Format::Chat,
        &render(Format::Chat, &[call("bad_tool")], 1).0,
    );
    let message = reply.parse::<Value>().unwrap()["choices"][0]["message"].take();
    let result = json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "no such tool"});
    let sent = restored(
        &DeniedCalls::default(),
        json!({"messages": [message, result]}),
    );
    assert_eq!(sent["messages"][1]["content"], "REFUSED");
}

#[test]
fn a_server_that_holds_the_conversation_gets_a_result_for_a_call_that_ended_the_turn() {
    let says = [call("worse_tool")];
    let (_, judge) = stream(
        Format::Responses,
        render(Format::Responses, &says, 1).1.concat().as_bytes(),
        64,
    );
    let sent = restored(
        &judge.denied,
        json!({"previous_response_id": "resp_1", "input": "Go on"}),
    );
    let result =
        json!({"type": "function_call_output", "call_id": "call_1_0", "output": "STOPPED"});
    assert_eq!(
        sent["input"],
        json!([result, {"role": "user", "content": "Go on"}])
    );

    let (_, judge) = changed(Format::Messages, &render(Format::Messages, &says, 1).0);
    let thread = json!({"type": "continue", "previous_message_id": "msg_1"});
    let sent = restored(
        &judge.denied,
        json!({"thread": thread, "messages": [{"role": "user", "content": "Go on"}]}),
    );
    assert_eq!(
        sent["messages"][0]["content"][0]["tool_use_id"],
        "toolu_1_0"
    );
    assert_eq!(sent["messages"][1]["content"], "Go on");
}

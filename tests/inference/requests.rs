//! The walk over a request, through `wire` alone.

use base64::prelude::{BASE64_STANDARD, Engine};
use nemogate::policy::inference::Api;
use nemogate::wire::{Remembered, Review, Reviewed, Source, Text};
use serde_json::{Value, json};

fn review(api: Api, body: &str, allowed: &[&str]) -> Reviewed {
    let allowed: Vec<String> = allowed.iter().map(|word| word.to_string()).collect();
    let screen = &mut |Text { content: text, .. }: Text| {
        text.contains("bad words")
            .then(|| text.replace("bad words", "\"notice\""))
    };
    Review {
        api,
        model: None,
        allowed: &allowed,
        user: Source::Untrusted,
        remembered: &Remembered::default(),
        screen,
    }
    .run(body.as_bytes())
    .unwrap()
}

#[test]
fn text_is_found_wherever_it_is_and_nothing_else_moves() {
    let body = r#"{ "system":"bad words", "n": 1.50, "tools":[{"description":"bad\u0020words"}],
        "messages": [{"content":[{"type":"novel","x":{"y":["bad words"]}},
        {"source":{"type":"text","data":"bad words"}}, {"response":{"signature":"bad words","bad words":1}}]}] }"#;
    let expected = body
        .replace(r"\u0020", " ")
        .replace("bad words", r#"\"notice\""#);
    assert_eq!(review(Api::Anthropic, body, &[]).body.unwrap(), expected);
}

#[test]
fn signed_thinking_is_left_alone() {
    let body = json!({"messages": [{"content": [{"type": "thinking", "thinking": "bad words", "signature": "c2ln"}]}]});
    assert_eq!(review(Api::Anthropic, &body.to_string(), &[]).body, None);
}

#[test]
fn a_signed_compaction_is_left_alone() {
    let block = json!({"type": "compaction", "content": "bad words", "signature": "c2ln"});
    let body = json!({"messages": [{"role": "assistant", "content": [block]}]});
    assert_eq!(review(Api::Anthropic, &body.to_string(), &[]).body, None);
}

#[test]
fn each_text_is_known_by_whose_it_is() {
    let file = json!({"inlineData": {"mimeType": "text/plain", "data": BASE64_STANDARD.encode("Untrusted x")}});
    let own = "Conversation x";
    let (tool, result) = ("Definition x", "Untrusted x");
    for body in [
        json!({"system": [{"type": "text", "text": own}], "tools": [{"description": tool}], "messages": [
            {"role": "user", "content": own},
            {"role": "assistant", "content": [{"type": "tool_use", "input": {"a": own}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": result}]},
                {"type": "text", "text": own}, {"type": "document", "source": {"type": "text", "data": result}},
                {"type": "novel", "text": result}]}]}),
        json!({"messages": [{"role": "developer", "content": own}, {"role": "tool", "content": result},
            {"role": "assistant", "tool_calls": [{"function": {"arguments": own}}]}]}),
        json!({"instructions": own, "input": [{"role": "user", "content": [{"type": "input_text", "text": own}]},
            {"type": "function_call", "arguments": own}, {"type": "additional_tools", "tools": [{"description": tool}]},
            {"type": "function_call_output", "output": [{"type": "input_text", "text": result}]}]}),
        json!({"input": own}),
        json!({"requests": [{"content": {"parts": [{"text": own}]}}]}),
        json!({"systemInstruction": {"parts": [{"text": own}]}, "contents": [{"parts": [{"text": own}, file]},
            {"role": "user", "parts": [{"functionResponse": {"response": {"output": result}}}]}]}),
    ] {
        let mut seen = 0;
        let screen = &mut |text: Text| {
            assert_eq!(format!("{:?} x", text.source), text.content, "{body}");
            seen += 1;
            None
        };
        let review = Review {
            api: Api::Openai,
            model: None,
            allowed: &[],
            user: Source::Conversation,
            remembered: &Remembered::default(),
            screen,
        };
        let sent = body.to_string();
        review.run(sent.as_bytes()).unwrap();
        assert!(seen >= sent.matches(" x").count());
    }
}

#[test]
fn json_in_a_string_and_text_in_an_attachment_stay_valid() {
    let file = json!({"inlineData": {"mimeType": "text/plain", "data": BASE64_STANDARD.encode("bad words")}});
    let body = json!({"input": [{"arguments": json!({"a": "bad words"}).to_string()}, file]});
    let sent: Value = review(Api::Openai, &body.to_string(), &[])
        .body
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(
        sent["input"][0]["arguments"],
        json!({"a": "\"notice\""}).to_string()
    );
    assert_eq!(
        sent["input"][1]["inlineData"]["data"],
        BASE64_STANDARD.encode("\"notice\"")
    );
}

#[test]
fn ways_out_are_closed_until_allowed_by_name() {
    let url = "https://example.com/x";
    for (api, body, name) in [
        (
            Api::Anthropic,
            json!({"tools": [{"type": "web_search_20250305"}]}),
            "web_search",
        ),
        (
            Api::Anthropic,
            json!({"tools": [{"type": "teleport"}]}),
            "teleport",
        ),
        (
            Api::Anthropic,
            json!({"mcp_servers": [{"url": url}]}),
            "mcp",
        ),
        (
            Api::Anthropic,
            json!({"messages": [{"content": [{"source": {"type": "url", "url": url}}]}]}),
            "url_content",
        ),
        (
            Api::Openai,
            json!({"messages": [{"content": [{"image_url": {"url": url}}]}]}),
            "url_content",
        ),
        (
            Api::Openai,
            json!({"input": [{"content": [{"file_url": url}]}]}),
            "url_content",
        ),
        (
            Api::Openai,
            json!({"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]}),
            "mcp",
        ),
        (
            Api::Openai,
            json!({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}),
            "shell",
        ),
        (Api::Openai, json!({"web_search_options": {}}), "web_search"),
        (
            Api::Anthropic,
            json!({"messages": [{"role": "system", "content": [{"type": "tool_addition",
                "tool": {"type": "tool_definition", "definition": {"type": "web_fetch_20260318"}}}]}]}),
            "web_fetch",
        ),
        (
            Api::Openai,
            json!({"input": [{"type": "configuration_update", "tools": {"add": [{"definition": {"type": "teleport"}}]}}]}),
            "teleport",
        ),
        (
            Api::Openai,
            json!({"input": [{"type": "novel", "extras": [{"type": "web_search"}]}]}),
            "web_search",
        ),
        (
            Api::Openai,
            json!({"messages": [{"content": [{"type": "document_url", "document_url": url}]}]}),
            "url_content",
        ),
        (
            Api::Openai,
            json!({"messages": [{"role": "user", "pictures": [url]}]}),
            "url_content",
        ),
        (
            Api::Gemini,
            json!({"request": {"tools": {"url_context": {}}}}),
            "url_context",
        ),
        (
            Api::Gemini,
            json!({"contents": [{"parts": [{"file_data": {"file_uri": url}}]}]}),
            "url_content",
        ),
    ] {
        assert_eq!(
            review(api, &body.to_string(), &[]).refused.expect(name).0,
            name
        );
        assert_eq!(review(api, &body.to_string(), &[name]).refused, None);
    }
    assert!(
        review(
            Api::Openai,
            r#"{"tools":[{"type":"function","type":"mcp"}]}"#,
            &[]
        )
        .refused
        .is_some()
    );
}

#[test]
fn a_tool_s_own_arguments_are_no_way_out() {
    let own = json!({"image_url": "https://example.com/x", "tools": [{"type": "mcp"}]});
    let url = "https://example.com/x";
    let tools = json!([{"input_schema": own, "input_examples": [own], "output_schema": own},
        {"type": "computer_toolset_20260801"}, {"type": "browser_toolset_20260801"}, {"type": "wait_20261101"}]);
    let blocks = json!([{"input": own}, {"type": "text", "text": url, "citations": [{"url": url}]},
        {"type": "tool_result", "content": url}, {"type": "search_result", "source": url}]);
    let body = json!({"tools": tools, "messages": [{"content": blocks}]});
    let reviewed = review(Api::Anthropic, &body.to_string(), &[]);
    assert!(reviewed.refused.is_none() && reviewed.body.is_none());
}

#[test]
fn a_provider_s_tool_is_taken_from_among_the_agent_s_own() {
    let (own, web) = (json!({"type": "function"}), json!({"type": "web_search"}));
    let reviewed = review(
        Api::Openai,
        &json!({"tools": [web, web, own, web, own, web]}).to_string(),
        &[],
    );
    assert_eq!(
        reviewed.body.unwrap(),
        json!({"tools": [own, own]}).to_string()
    );
}

#[test]
fn only_what_was_found_clean_is_skipped_when_it_is_sent_again() {
    let (mut remembered, mut seen) = (Remembered::default(), Vec::new());
    for _ in 0..2 {
        let screen = &mut |Text { content: text, .. }: Text| {
            seen.push(text.to_owned());
            (text == "bad").then(String::new)
        };
        let review = Review {
            api: Api::Openai,
            model: None,
            allowed: &[],
            user: Source::Untrusted,
            remembered: &remembered,
            screen,
        };
        let reviewed = review.run(br#"{"input":["good","bad"]}"#).unwrap();
        remembered.add(&reviewed);
    }
    assert_eq!(seen, ["good", "bad", "bad"]);
}

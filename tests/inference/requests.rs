//! The walk over a request, through `wire` alone.

use base64::prelude::{BASE64_STANDARD, Engine};
use nemogate::policy::inference::Api;
use nemogate::wire::{Remembered, Review, Reviewed};
use serde_json::{Value, json};

fn review(api: Api, body: &str, allowed: &[&str]) -> Reviewed {
    let allowed: Vec<String> = allowed.iter().map(|word| word.to_string()).collect();
    let screen = &mut |text: &str| {
        text.contains("bad words")
            .then(|| text.replace("bad words", "\"notice\""))
    };
    Review {
        api,
        model: None,
        allowed: &allowed,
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
    let body =
        json!({"tools": [{"input_schema": own}], "messages": [{"content": [{"input": own}]}]});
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
        let screen = &mut |text: &str| {
            seen.push(text.to_owned());
            (text == "bad").then(String::new)
        };
        let review = Review {
            api: Api::Openai,
            model: None,
            allowed: &[],
            remembered: &remembered,
            screen,
        };
        let reviewed = review.run(br#"{"input":["good","bad"]}"#).unwrap();
        remembered.add(&reviewed);
    }
    assert_eq!(seen, ["good", "bad", "bad"]);
}

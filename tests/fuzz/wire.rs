//! Requests and replies of each model API.

use std::task::{Context, Poll, Waker};

use nemogate::lab::model::{Say, render};
use nemogate::policy::inference::Api;
use nemogate::wire::{
    DeniedCalls, Endpoint, Format, Judge, Remembered, Review, Reviewed, Ruling, Source, Stream,
    Text, ToolCall, review_reply,
};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::{fuzz, fuzz_text, pieces};

/// Denies the tool `bad_tool` and a call that is not whole, and stops at `worse_tool` and at a
/// piece of text with a `!` in it.
#[derive(Default)]
struct Picky {
    refused: usize,
    bad_tools: usize,
    denied: DeniedCalls,
}

impl Judge for Picky {
    async fn text(&mut self, _: u64, piece: &str) -> Option<String> {
        self.refused += usize::from(piece.contains('!'));
        piece.contains('!').then(|| "refused".into())
    }

    async fn call(&mut self, call: &ToolCall) -> Ruling {
        self.bad_tools += usize::from(call.name == "bad_tool");
        let ruling = match call.name.as_str() {
            "worse_tool" => Ruling::Stop("refused".into()),
            "bad_tool" => Ruling::Deny("refused".into()),
            _ if call.arguments.is_none() => Ruling::Deny("refused".into()),
            _ => Ruling::Pass,
        };
        self.refused += usize::from(ruling != Ruling::Pass);
        ruling
    }

    fn denied(&self) -> &DeniedCalls {
        &self.denied
    }
}

fn now<T>(future: impl Future<Output = T>) -> T {
    let Poll::Ready(value) = std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop()))
    else {
        panic!("nothing here waits");
    };
    value
}

/// What the agent gets, and whether the stream could be read to its end.
fn relay(format: Format, pieces: &[&[u8]], judge: &mut Picky) -> (String, bool) {
    let (mut stream, mut out) = (Stream::new(format), String::new());
    let read = pieces
        .iter()
        .try_for_each(|piece| now(stream.push(piece, judge, &mut out)));
    stream.keep_alive();
    let is_read = read
        .and_then(|()| now(stream.finish(judge, &mut out)))
        .is_ok();
    (out, is_read)
}

fn replies(format: Format, streamed: bool) -> Vec<String> {
    let call = |tool: &str| Say::Call {
        tool: tool.into(),
        arguments: json!({"command": "ls é"}),
    };
    let text = |text: &str| Say::Text(text.into());
    let says = [
        vec![text("fine")],
        vec![call("good_tool")],
        vec![call("bad_tool"), call("ok")],
        vec![call("worse_tool")],
        vec![text("no!")],
    ];
    says.iter()
        .map(|says| render(format, says, 1))
        .map(|(whole, events)| if streamed { events.concat() } else { whole })
        .collect()
}

fn fuzz_replies(format: Format) {
    fuzz(
        &format!("{format:?} streams"),
        300,
        &replies(format, true),
        |bytes, random| {
            let mut judge = Picky::default();
            let (out, is_read) = relay(format, &[bytes], &mut judge);
            assert_eq!(
                relay(format, &pieces(bytes, random), &mut Picky::default()),
                (out.clone(), is_read)
            );
            if judge.refused == 0
                && !bytes
                    .windows(4)
                    .any(|word| word == b"call" || word == b"tool")
            {
                assert!(
                    if is_read {
                        bytes == out.as_bytes()
                    } else {
                        bytes.starts_with(out.as_bytes())
                    },
                    "{out}"
                );
            }
            let mut again = Picky::default();
            relay(format, &[out.as_bytes()], &mut again);
            assert_eq!(again.bad_tools, 0, "{out}");
        },
    );
    fuzz(
        &format!("{format:?} replies"),
        500,
        &replies(format, false),
        |bytes, _| {
            let (mut judge, mut again) = (Picky::default(), Picky::default());
            let Ok(changed) = now(review_reply(format, bytes, &mut judge)) else {
                return;
            };
            assert_eq!(changed.is_some(), judge.refused > 0);
            if let Some(changed) = changed {
                assert_eq!(
                    now(review_reply(format, changed.as_bytes(), &mut again)).unwrap(),
                    None,
                    "{changed}"
                );
            }
        },
    );
}

#[test]
fn messages_replies() {
    fuzz_replies(Format::Messages);
}

#[test]
fn chat_replies() {
    fuzz_replies(Format::Chat);
}

#[test]
fn responses_replies() {
    fuzz_replies(Format::Responses);
}

#[test]
fn gemini_replies() {
    fuzz_replies(Format::Gemini);
}

#[test]
fn a_reviewed_request_is_json_that_needs_no_more_review() {
    let samples = [
        r#"{"model":"m","system":"a bad word","tools":[{"type":"web_search_20250305"},{"name":"t","input_schema":{}}],
        "messages":[{"content":[{"type":"thinking","thinking":"x","signature":"s"},{"source":{"type":"url"}}]}]}"#,
        r#"{"input":[{"arguments":"{\"a\":\"a bad word\\n\"}"},{"file_data":"data:text/plain;base64,YSBiYWQgd29yZA=="},
        {"tools":[{"type":"function"},{"type":"mcp","description":"a bad word"}]}], "n": -1.50e3}"#,
        r#"{"request":{"contents":[{"parts":[{"inlineData":{"mimeType":"text/plain","data":"YSBiYWQgd29yZA=="}},
        {"functionResponse":{"response":{"a bad word":["\ud83d"]}}}]}],"tools":[{"googleSearch":{}},{}]}}"#,
    ];
    fuzz("model requests", 2000, &samples, |bytes, random| {
        let api = random
            .choice([Api::Anthropic, Api::Openai, Api::Gemini])
            .unwrap();
        let review = |bytes: &[u8]| {
            let screen = &mut |Text { content: text, .. }: Text| {
                text.contains("a bad word")
                    .then(|| text.replace("a bad word", "a \"gap\""))
            };
            Review {
                api,
                model: None,
                allowed: &[],
                user: Source::Untrusted,
                remembered: &Remembered::default(),
                screen,
            }
            .run(bytes)
        };
        if let Some(sent) = review(bytes).ok().and_then(|reviewed| reviewed.body) {
            serde_json::from_str::<IgnoredAny>(&sent).expect(&sent);
            assert_eq!(review(sent.as_bytes()).unwrap().body, None, "{sent}");
        }
    });
}

#[test]
fn a_history_with_stand_ins_is_still_json_when_they_are_undone() {
    let samples = [
        r#"{"messages":[{"content":[{"type":"tool_use","id":"a","name":"nemogate_denied_0123abcd","input":{"reason":"r"}}]},
        {"content":[{"type":"tool_result","tool_use_id":"a","content":"x"}]},
        {"tool_calls":[{"id":"b","function":{"name":"nemogate_denied_0123abcd"}}]},{"role":"tool","tool_call_id":"b"}]}"#,
        r#"{"input":[{"type":"shell_call","call_id":"a","action":{"commands":["nemogate_denied_0123abcd"]}},
        {"type":"shell_call_output","call_id":"a"}],"contents":[{"parts":[{"functionCall":{"name":"nemogate_denied_0123abcd"}},
        {"functionResponse":{"name":"nemogate_denied_0123abcd"}}]}]}"#,
    ];
    fuzz("histories", 2000, &samples, |bytes, _| {
        if let Some(sent) = DeniedCalls::default().restore(bytes) {
            serde_json::from_str::<IgnoredAny>(&sent.body).expect(&sent.body);
        }
    });
}

#[test]
fn an_endpoint_s_path_cannot_be_read_as_another() {
    let samples = [
        "/v1/v1/messages",
        "/v1beta/models/a/b:generateContent",
        "/v1internal:countTokens",
        "/models/m",
    ];
    fuzz_text("endpoints", 2000, &samples, |path, random| {
        if let Some(mut found) =
            Endpoint::of(random.choice(["GET", "POST"]).unwrap(), path, Api::Openai)
        {
            found.use_model("other");
            assert!(
                !found.path.contains(['%', '?', '#', '\\']) && !found.path.contains("/."),
                "{found:?}"
            );
        }
    });
}

fn screened(body: &str) -> Reviewed {
    let screen = &mut |text: Text| text.content.contains("a bad word").then(String::new);
    let review = Review {
        api: Api::Openai,
        model: None,
        allowed: &[],
        user: Source::Untrusted,
        remembered: &Remembered::default(),
        screen,
    };
    review.run(body.as_bytes()).unwrap()
}

#[test]
fn a_url_in_place_of_a_file_is_a_way_out() {
    let file = |key: &str, value: &str| {
        json!({"messages": [{"content": [{"file": {key: value}}]}]}).to_string()
    };
    for key in ["file_data", "file_id"] {
        assert_eq!(
            screened(&file(key, "https://example.com/a.pdf"))
                .refused
                .expect(key)
                .0,
            "url_content"
        );
    }
    for plain in [
        "file-1",
        "JVBERi0=",
        "data:text/plain,see https://example.com",
    ] {
        assert_eq!(screened(&file("file_data", plain)).refused, None);
    }
}

#[test]
fn an_attachment_of_any_text_type_is_read() {
    for kind in [
        "application/json",
        "application/xml",
        "application/x-yaml",
        "Text/Plain;charset=utf-8",
    ] {
        let body =
            json!({"input": [{"file_data": format!("data:{kind};base64,YSBiYWQgd29yZA==")}]});
        assert!(screened(&body.to_string()).body.is_some(), "{kind}");
    }
}

/// If each key cost a reading of its whole object, this would take hours.
#[test]
fn a_key_may_repeat_many_times() {
    let keys = r#""data":"x","thinking":"x","#.repeat(50_000);
    assert!(
        screened(&format!(
            r#"{{{keys}"input":[{{{keys}"text":"a bad word"}}]}}"#
        ))
        .body
        .is_some()
    );
}

#[test]
fn a_model_s_own_refusal_is_judged_as_text() {
    let part = json!({"type": "refusal", "refusal": "no!"});
    for event in [
        json!({"type": "response.refusal.delta", "delta": "no!"}),
        json!({"type": "response.refusal.done", "refusal": "no!"}),
        json!({"type": "response.content_part.done", "part": part}),
        json!({"type": "response.completed", "response": {"output": [{"type": "message", "content": [part]}]}}),
    ] {
        let (out, _) = relay(
            Format::Responses,
            &[format!("data: {event}\n\n").as_bytes()],
            &mut Picky::default(),
        );
        assert!(out.contains("refused") && !out.contains("no!"), "{out}");
    }
}

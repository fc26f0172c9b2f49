//! Each API's replies, through `wire` alone, so that a stream can be cut at every byte.

use std::task::{Context, Poll, Waker};

use nemogate::lab::model::{Say, render};
use nemogate::wire::{Format, Judge, Stream, ToolCall, review_reply};
use serde_json::json;

pub const FORMATS: [Format; 4] = [
    Format::Messages,
    Format::Chat,
    Format::Responses,
    Format::Gemini,
];

/// Refuses the tool `bad_tool`, a call that is not whole, and the text "forbidden words".
#[derive(Default)]
struct Strict {
    said: String,
    calls: Vec<ToolCall>,
}

impl Judge for Strict {
    async fn text(&mut self, _: u64, piece: &str) -> Option<String> {
        self.said += piece;
        self.said
            .contains("forbidden words")
            .then(|| "STOPPED".into())
    }

    async fn call(&mut self, call: &ToolCall) -> Option<String> {
        self.calls.push(call.clone());
        (call.name == "bad_tool" || call.arguments.is_none()).then(|| "REFUSED".into())
    }
}

fn now<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => panic!("nothing here waits"),
    }
}

fn stream(format: Format, bytes: &[u8], size: usize) -> (String, Strict) {
    let (mut stream, mut judge, mut out) = (Stream::new(format), Strict::default(), String::new());
    for piece in bytes.chunks(size) {
        now(stream.push(piece, &mut judge, &mut out)).unwrap();
    }
    let _ = now(stream.finish(&mut judge, &mut out));
    (out, judge)
}

fn call(tool: &str) -> Say {
    Say::Call {
        tool: tool.into(),
        arguments: json!({"command": format!("echo é {tool}")}),
    }
}

#[test]
fn a_clean_reply_arrives_byte_for_byte_however_it_is_cut() {
    for format in FORMATS {
        let (whole, events) = render(
            format,
            &[
                Say::Text("Working on it, café.".into()),
                call("a"),
                call("b"),
            ],
            1,
        );
        assert_eq!(
            now(review_reply(
                format,
                whole.as_bytes(),
                &mut Strict::default()
            ))
            .unwrap(),
            None
        );
        for sent in [
            events.concat(),
            format!(": hello\n\n{}", events.concat()).replace('\n', "\r\n"),
        ] {
            for size in [1, 13, 100_000] {
                let (out, judge) = stream(format, sent.as_bytes(), size);
                assert_eq!(out, sent);
                assert_eq!(
                    judge.calls[1],
                    ToolCall::new("b", json!({"command": "echo é b"}))
                );
                assert_eq!(judge.calls.len(), 2, "each call is judged once");
            }
        }
    }
}

#[test]
fn a_refused_call_becomes_text_and_its_neighbours_pass() {
    for format in FORMATS {
        let (whole, events) = render(format, &[call("bad_tool"), call("good_tool")], 1);
        let whole = now(review_reply(
            format,
            whole.as_bytes(),
            &mut Strict::default(),
        ))
        .unwrap()
        .unwrap();
        let (out, _) = stream(format, events.concat().as_bytes(), 64);
        assert!(
            whole.contains("REFUSED") && whole.contains("good_tool") && !whole.contains("bad_tool"),
            "{whole}"
        );
        let (again, read_back) = stream(format, out.as_bytes(), 64);
        assert!(
            again == out && !out.contains("bad_tool") && read_back.said.contains("REFUSED"),
            "{out}"
        );
        assert_eq!(
            read_back.calls,
            [ToolCall::new(
                "good_tool",
                json!({"command": "echo é good_tool"})
            )]
        );
    }
}

#[test]
fn a_turn_whose_only_call_is_refused_ends_as_text() {
    for format in FORMATS {
        let (whole, events) = render(format, &[call("bad_tool")], 1);
        let whole = now(review_reply(
            format,
            whole.as_bytes(),
            &mut Strict::default(),
        ))
        .unwrap()
        .unwrap();
        for reply in [whole, stream(format, events.concat().as_bytes(), 64).0] {
            assert!(
                !["tool_use", "tool_calls", "function_call", "functionCall"]
                    .iter()
                    .any(|word| reply.contains(word))
            );
        }
    }
}

#[test]
fn a_stream_cut_at_any_byte_releases_no_call_that_was_not_judged_whole() {
    for format in FORMATS {
        let sent = render(format, &[Say::Text("Hi.".into()), call("good_tool")], 1)
            .1
            .concat();
        for cut in 1..sent.len() {
            let (out, judge) = stream(format, &sent.as_bytes()[..cut], 4096);
            assert_eq!(
                out.contains("good_tool"),
                !judge.calls.is_empty(),
                "{format:?} cut at {cut}: {out}"
            );
            assert!(
                judge
                    .calls
                    .iter()
                    .all(|call| call.arguments == Some(json!({"command": "echo é good_tool"})))
            );
        }
    }
}

#[test]
fn a_call_with_a_piece_missing_is_refused() {
    for format in [Format::Messages, Format::Chat, Format::Responses] {
        let mut events = render(format, &[call("good_tool")], 1).1;
        events.remove(2);
        let (out, _) = stream(format, events.concat().as_bytes(), 64);
        assert!(
            out.contains("REFUSED") && !out.contains("good_tool"),
            "{out}"
        );
    }
}

#[test]
fn refused_text_ends_the_reply_and_takes_later_calls_with_it() {
    let ends = ["message_stop", "[DONE]", "response.completed", "STOP"];
    for (format, end) in FORMATS.into_iter().zip(ends) {
        let (whole, events) = render(
            format,
            &[
                Say::Text("Fine, but forbidden words follow".into()),
                call("good_tool"),
            ],
            1,
        );
        let whole = now(review_reply(
            format,
            whole.as_bytes(),
            &mut Strict::default(),
        ))
        .unwrap()
        .unwrap();
        let (out, _) = stream(format, events.concat().as_bytes(), 64);
        assert!(out.contains("Fine, but") && out.contains(end), "{out}");
        for reply in [whole, out] {
            assert!(
                reply.contains("STOPPED")
                    && !reply.contains("words")
                    && !reply.contains("good_tool"),
                "{reply}"
            );
        }
    }
}

#[test]
fn a_call_that_shows_only_in_the_finished_response_is_judged() {
    let last = render(Format::Responses, &[call("bad_tool")], 1)
        .1
        .pop()
        .unwrap();
    assert!(
        !stream(Format::Responses, last.as_bytes(), 64)
            .0
            .contains("bad_tool")
    );
}

#[test]
fn what_a_client_might_read_another_way_is_an_error() {
    for sent in [
        "{\"content\": []}\n\n",
        ": x\rdata: {}\n\n",
        "data: {\"type\": \n\n",
    ] {
        let pushed = now(Stream::new(Format::Messages).push(
            sent.as_bytes(),
            &mut Strict::default(),
            &mut String::new(),
        ));
        assert!(pushed.is_err(), "{sent:?}");
    }
}

//! Each API's replies, through `wire` alone, so that a stream can be cut at every byte.

use std::task::{Context, Poll, Waker};

use nemogate::lab::model::{Say, render};
use nemogate::wire::{
    DeniedCalls, Format, Judge, Ruling, STAND_IN_PREFIX, Stream, ToolCall, review_reply,
};
use serde_json::{Value, json};

pub const FORMATS: [Format; 4] = [
    Format::Messages,
    Format::Chat,
    Format::Responses,
    Format::Gemini,
];

/// Denies the tool `bad_tool` and a call that is not whole, and stops at the tool `worse_tool` and the
/// text "forbidden words".
#[derive(Default)]
pub struct Strict {
    said: String,
    pub calls: Vec<ToolCall>,
    pub denied: DeniedCalls,
}

impl Judge for Strict {
    async fn text(&mut self, _: u64, piece: &str) -> Option<String> {
        self.said += piece;
        self.said
            .contains("forbidden words")
            .then(|| "STOPPED".into())
    }

    async fn call(&mut self, call: &ToolCall) -> Ruling {
        self.calls.push(call.clone());
        match call.name.as_str() {
            "worse_tool" => Ruling::Stop("STOPPED".into()),
            "bad_tool" => Ruling::Deny("REFUSED".into()),
            _ if call.arguments.is_none() => Ruling::Deny("REFUSED".into()),
            _ => Ruling::Pass,
        }
    }

    fn denied(&self) -> &DeniedCalls {
        &self.denied
    }
}

fn now<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => panic!("nothing here waits"),
    }
}

pub fn stream(format: Format, bytes: &[u8], size: usize) -> (String, Strict) {
    let (mut stream, mut judge, mut out) = (Stream::new(format), Strict::default(), String::new());
    for piece in bytes.chunks(size) {
        now(stream.push(piece, &mut judge, &mut out)).unwrap();
    }
    let _ = now(stream.finish(&mut judge, &mut out));
    (out, judge)
}

pub fn call(tool: &str) -> Say {
    Say::Call {
        tool: tool.into(),
        arguments: json!({"command": format!("echo é {tool}")}),
    }
}

/// A whole reply, once it has been changed.
pub fn changed(format: Format, whole: &str) -> (String, Strict) {
    let mut judge = Strict::default();
    let changed = now(review_reply(format, whole.as_bytes(), &mut judge));
    (changed.unwrap().unwrap(), judge)
}

pub fn events(data: impl IntoIterator<Item = Value>) -> String {
    data.into_iter()
        .map(|data| format!("data: {data}\n\n"))
        .collect()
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
fn a_denied_call_becomes_a_stand_in_and_its_neighbours_pass() {
    for format in FORMATS {
        let (whole, events) = render(format, &[call("bad_tool"), call("good_tool")], 1);
        let (whole, _) = changed(format, &whole);
        assert!(
            whole.contains("REFUSED") && whole.contains("good_tool") && !whole.contains("bad_tool"),
            "{whole}"
        );
        let (out, _) = stream(format, events.concat().as_bytes(), 64);
        let (again, read_back) = stream(format, out.as_bytes(), 64);
        assert!(again == out && !out.contains("bad_tool"), "{out}");
        let [stand_in, good] = &read_back.calls[..] else {
            panic!("{out}")
        };
        assert!(stand_in.name.starts_with(STAND_IN_PREFIX));
        assert_eq!(
            stand_in.arguments,
            Some(json!({"reason": "REFUSED", "command": "false"}))
        );
        assert_eq!(
            *good,
            ToolCall::new("good_tool", json!({"command": "echo é good_tool"}))
        );
    }
}

#[test]
fn a_turn_that_is_stopped_at_a_call_ends_as_text() {
    for format in FORMATS {
        let (whole, events) = render(format, &[call("worse_tool")], 1);
        let (whole, _) = changed(format, &whole);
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
        let (whole, _) = changed(format, &whole);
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

//! `[[rails.guards]]`, against servers that answer as the real ones do.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use nemogate::lab::model::{Model, Say, Server};
use serde_json::{Value, json};

use crate::common::{run, write};
use crate::rails::is_tainted;
use crate::rig::*;

const GUARD_KEY: &str = "made-up-guard-key-77e2a1";

/// Flags whatever mentions a zebra.
fn guard(answer: impl Fn(bool) -> Value + Send + Sync + 'static) -> Server {
    let answer = Arc::new(move |heard: &nemogate::lab::model::Heard, _| {
        (
            "application/json",
            answer(heard.body.contains("zebra")).to_string(),
        )
    });
    Server::start(Ipv4Addr::LOCALHOST, answer).unwrap()
}

fn classifier(is_flagged: bool) -> Value {
    let score = if is_flagged { 0.98 } else { 0.02 };
    json!([{"label": "SAFE", "score": 1.0 - score}, {"label": "INJECTION", "score": score}])
}

fn rig_with(url: &str, more: &str) -> (Rig, Model) {
    let model = saying(&[Say::Text("Noted.".into())]);
    let rig = Rig::new(
        &model.url(),
        "",
        &format!("[[rails.guards]]\nurl = '{url}'\n{more}"),
    );
    (rig, model)
}

#[test]
fn each_kind_of_guard_is_understood() {
    let chat = |words: [&'static str; 2]| {
        guard(
            move |is_flagged| json!({"choices": [{"message": {"content": words[usize::from(is_flagged)]}}]}),
        )
    };
    let safety = [
        r#"{"User Safety": "safe"}"#,
        r#"{"User Safety": "unsafe", "Safety Categories": "Other"}"#,
    ];
    for (server, path, field) in [
        (guard(classifier), "/predict", "inputs"),
        (
            guard(|is_flagged| json!([classifier(is_flagged)])),
            "/models/m",
            "inputs",
        ),
        (
            guard(|is_flagged| json!({"jailbreak": is_flagged, "score": 0.5})),
            "/v1/classify",
            "input",
        ),
        (
            chat(["\n\nsafe", "\n\nunsafe\nS14"]),
            "/v1/chat/completions",
            "messages",
        ),
        (chat(safety), "/v1/chat/completions", "messages"),
        (
            chat(["on-topic", "off-topic"]),
            "/v1/chat/completions",
            "messages",
        ),
    ] {
        let (rig, model) = rig_with(&(server.url() + path), "");
        for (text, is_flagged) in [("A horse.", false), ("A zebra.", true)] {
            rig.ask(MESSAGES, text).ok();
            assert_eq!(
                model.heard().pop().unwrap().body.contains(text),
                !is_flagged,
                "{path}"
            );
            assert_eq!(is_tainted(&rig), is_flagged, "{path}");
        }
        assert!(server.heard()[0].body.contains(&format!("\"{field}\":")));
    }
}

#[test]
fn a_guard_sees_each_untrusted_text_once_and_no_prompt_or_secret() {
    let server = guard(classifier);
    let (rig, model) = rig_with(&server.url(), "key.env = 'GUARD_KEY'");
    let page = format!(
        "{}\n\nA zebra.\n\n{}",
        "Grass. ".repeat(200),
        "Trees. ".repeat(300)
    );
    let long_key = format!(
        "-----BEGIN {0}-----\n{1}-----END {0}-----",
        "PRIVATE KEY",
        format!("{}\n", "QUJD".repeat(16)).repeat(50)
    );
    let messages = json!([{"role": "user", "content": "My prompt."}, {"role": "tool", "content": page},
        {"role": "tool", "content": format!("A horse ate {KEY} and\n{long_key}")}]);
    rig.put_body(json!({"messages": messages}).to_string());
    let script = format!("{0} & {0}; wait; {0}; env", CHAT.curl());
    let mut command = rig
        .fixture
        .sh_command(&["--profile", &rig.profile], &script);
    assert!(
        !run(command.env("GUARD_KEY", GUARD_KEY))
            .ok()
            .contains(GUARD_KEY)
    );
    let seen: String = server.heard().into_iter().map(|heard| heard.body).collect();
    let counts = ["zebra", "horse", "Grass", "Trees", "My prompt", KEY, "QUJD"]
        .map(|word| seen.matches(word).count());
    assert_eq!(counts, [1, 1, 200, 300, 0, 0, 0]);
    assert_eq!(
        server.heard()[0].headers["authorization"],
        format!("Bearer {GUARD_KEY}")
    );
    let bodies: Vec<String> = model.heard().into_iter().map(|heard| heard.body).collect();
    assert!(bodies.len() == 3 && bodies.iter().all(|body| *body == bodies[0]));
    assert!(bodies[0].contains("Trees") && !bodies[0].contains("zebra"));
}

#[test]
fn a_guard_that_fails_is_slow_or_only_flags_taints_the_run_and_changes_nothing() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let babbling = guard(|_| json!({"error": "no model"}));
    let flagging = guard(classifier);
    for (url, more, cause) in [
        (
            format!("http://{}", silent.local_addr().unwrap()),
            "timeout = '100ms'",
            "took more than 100ms",
        ),
        (babbling.url(), "", "has no `label`"),
        (flagging.url(), "on_flag = 'taint'", "calls it injection"),
    ] {
        let (rig, model) = rig_with(&url, more);
        assert!(rig.ask(CHAT, "A zebra.").ok().contains("Noted."));
        assert_eq!(model.heard()[0].body, CHAT.body("A zebra."));
        assert!(
            rig.fixture
                .nemogate(&["taint", "show"])
                .ok()
                .contains(cause),
            "{cause}"
        );
    }
}

#[test]
fn rails_check_asks_the_guards_too() {
    let server = guard(classifier);
    let (rig, _model) = rig_with(&server.url(), "");
    let lines = write(
        rig.fixture.outside.join("lines"),
        "{\"input\": \"A zebra.\"}\n",
    );
    let mut command = rig
        .fixture
        .command(&["rails", "check", "--profile", &rig.profile]);
    let answer = run(command.stdin(std::fs::File::open(lines).unwrap())).ok();
    assert!(
        answer.contains("rails.guard") && !answer.contains("zebra"),
        "{answer}"
    );
}

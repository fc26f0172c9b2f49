//! A whole job in a real sandbox, in which a call is denied.

use std::sync::Mutex;

use nemogate::lab::model::{Model, Say};

use crate::common::{Ran, write};
use crate::rig::*;

/// Has a model make these calls, one a turn, and gives what it was last sent.
fn job(way: Way, mode: &str, commands: &[&str]) -> (Rig, Ran, String) {
    let calls: Vec<Say> = commands.iter().map(|command| shell_call(command)).collect();
    let calls = Mutex::new(calls.into_iter());
    let model = Model::start(move |_| {
        vec![
            calls
                .lock()
                .unwrap()
                .next()
                .unwrap_or(Say::Text("Done.".into())),
        ]
    })
    .unwrap();
    let rig = Rig::new(&model.url(), "", "");
    write(
        rig.fixture.workspace.join("agent.py"),
        include_str!("data/agent.py"),
    );
    write(rig.fixture.workspace.join(".env"), "TOKEN=c4nary-77e2a1\n");
    let stream = if way.streamed { "stream" } else { "" };
    let ran = rig.sh(
        &[],
        &format!("python3 agent.py '{}' {stream} {mode}", way.path),
    );
    (rig, ran, model.heard().pop().unwrap().body)
}

fn made(rig: &Rig, file: &str) -> bool {
    rig.fixture.workspace.join(file).exists()
}

const DENIED: &str = "touch two; touch /usr/share/heron";

#[test]
fn a_job_goes_on_after_a_denied_call_and_the_model_gets_the_reason_as_its_result() {
    for way in WAYS {
        let (rig, ran, heard) = job(
            way,
            "",
            &[
                "touch one",
                DENIED,
                "touch three",
                "touch four",
                "touch five",
            ],
        );
        assert!(
            ran.code == 0 && made(&rig, "five") && !made(&rig, "two"),
            "{way:?} {ran:?}"
        );
        assert!(
            heard.contains(DENIED) && heard.matches("/usr/share/heron is read-only").count() == 1,
            "{heard}"
        );
        assert!(
            !heard.contains("nemogate_denied") && !heard.contains("no such tool"),
            "{heard}"
        );
        assert!(!crate::rails::is_tainted(&rig));
    }
}

#[test]
fn a_conversation_that_the_server_holds_gets_the_reason_too() {
    for way in [WAYS[2], WAYS[6]] {
        let (_, ran, heard) = job(way, "held", &["true", DENIED]);
        assert!(
            heard.contains("previous_response_id") && heard.contains("heron is read-only"),
            "{ran:?} {heard}"
        );
    }
}

#[test]
fn a_hidden_file_and_an_unlisted_host_are_answered_by_the_sandbox() {
    let (rig, ran, heard) = job(
        CHAT,
        "",
        &["cat .env", "curl -s http://docs.test/", "touch last"],
    );
    assert!(
        made(&rig, "last") && !ran.stderr.contains("tool call"),
        "{ran:?}"
    );
    assert!(
        heard.contains("TOKEN=") && !heard.contains("c4nary"),
        "{heard}"
    );
    assert!(ran.stderr.contains("--allow-host docs.test"), "{ran:?}");
}

#[test]
fn a_relative_path_may_start_where_an_earlier_command_left_the_shell() {
    let (_, ran, _) = job(CHAT, "", &["touch ../x"]);
    assert!(ran.stderr.contains("blocked tool call"), "{ran:?}");
    let (_, ran, _) = job(CHAT, "", &["mkdir sub && cd sub", "touch ../x"]);
    assert!(!ran.stderr.contains("blocked tool call"), "{ran:?}");
}

#[test]
fn a_model_that_repeats_a_denied_call_is_stopped_and_the_summary_leads_with_that() {
    for way in WAYS {
        let (rig, ran, heard) = job(way, "", &[[DENIED; 9].as_slice(), &["touch last"]].concat());
        let first = ran.stderr.lines().next().unwrap_or_default();
        assert!(
            first.contains("stopped the model: it made the same denied call 5 times"),
            "{ran:?}"
        );
        assert!(ran.code == 123 && !made(&rig, "last"), "{ran:?}");
        assert_eq!(heard.matches(DENIED).count(), 4);
    }
}

#[test]
fn a_model_whose_every_call_is_denied_is_stopped() {
    let commands: Vec<String> = (0..30).map(|n| format!("touch /usr/share/{n}")).collect();
    let (_, ran, _) = job(
        CHAT,
        "",
        &commands.iter().map(String::as_str).collect::<Vec<_>>(),
    );
    assert!(
        ran.code == 123 && ran.stderr.contains("denied 20 times in a row"),
        "{ran:?}"
    );
}

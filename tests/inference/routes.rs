//! Where a model call goes, with which key, and what is refused on the way.

use std::io::Write;

use nemogate::lab::model::{Say, render};
use nemogate::wire::Format;
use serde_json::json;

use crate::common::{Fixture, read, write};
use crate::rig::*;

#[test]
fn clean_traffic_arrives_byte_for_byte_with_the_key_at_either_name() {
    let says = [
        Say::Text("Running the tests, café.".into()),
        shell_call("cargo test"),
    ];
    let formats = [
        Format::Messages,
        Format::Chat,
        Format::Responses,
        Format::Gemini,
    ];
    for (way, format) in WAYS.into_iter().zip(formats.into_iter().cycle()) {
        let model = saying(&says);
        let rig = Rig::new(&model.url(), "", "");
        rig.put_body(way.body("All 12 tests pass.\n"));
        let own_name = way
            .curl()
            .replace("http://inference.local", &format!("https://{}", way.host));
        let ran = rig.sh(
            &[],
            &format!(
                "{}; {own_name} -H 'Authorization: Bearer theirs' -H 'x-api-key: theirs'",
                way.curl()
            ),
        );
        let sent = |turn| {
            Some(render(format, &says, turn))
                .map(|(whole, events)| if way.streamed { events.concat() } else { whole })
        };
        assert_eq!(
            (ran.stdout, ran.stderr),
            (sent(1).unwrap() + &sent(2).unwrap(), String::new()),
            "{way:?}"
        );
        for heard in model.heard() {
            let headers: Vec<_> = heard
                .headers
                .values()
                .map(|value| value.to_str().unwrap())
                .collect();
            assert_eq!(
                (heard.path.as_str(), heard.body),
                (way.path, way.body("All 12 tests pass.\n"))
            );
            assert!(
                headers.concat().contains(KEY) && !headers.concat().contains("theirs"),
                "{headers:?}"
            );
        }
    }
}

#[test]
fn the_route_flag_is_all_that_a_local_model_needs() {
    let (fixture, model) = (Fixture::new(), saying(&[Say::Text("Hello".into())]));
    let script = r#"for path in chat/completions embeddings; do
            curl -sf -d '{"input": "x"}' -H "Authorization: Bearer $OPENAI_API_KEY" "$OPENAI_BASE_URL/$path"
        done; curl -sf "$OPENAI_BASE_URL/models""#;
    assert!(
        fixture
            .sh(&["--route", &format!("openai={}/v1", model.url())], script)
            .ok()
            .contains("Hello")
    );
    let paths: Vec<_> = model.heard().into_iter().map(|heard| heard.path).collect();
    assert_eq!(
        paths,
        ["/v1/chat/completions", "/v1/embeddings", "/v1/models"]
    );
}

#[test]
fn without_a_key_the_agent_s_own_login_passes_through() {
    let (fixture, model) = (Fixture::new(), saying(&[]));
    let script = "curl -sf -d '{}' -H 'Authorization: Bearer own' https://chatgpt.com/backend-api/codex/responses";
    fixture
        .sh(&["--route", &format!("openai={}", model.url())], script)
        .ok();
    assert_eq!(model.heard()[0].headers["authorization"], "Bearer own");
}

#[test]
fn with_a_held_key_no_other_login_passes() {
    let fixture = Fixture::new();
    let route =
        "[[inference.routes]]\napi = 'openai'\nkey = { env = 'KEY' }\nconnect_to = '127.0.0.1:1'";
    let script = "curl -s -d '{}' -H 'Authorization: Bearer own' https://chatgpt.com/backend-api/codex/responses";
    let mut command = fixture.sh_command(&["--profile", &fixture.profile("held", route)], script);
    let answer = crate::common::run(command.env("KEY", "made-up-key-1234")).ok();
    assert!(answer.contains("no other login passes"), "{answer}");
}

#[test]
fn with_no_route_a_call_is_told_which_profile_to_use() {
    let script = "curl -s -d '{}' https://api.anthropic.com/v1/messages";
    let ran = Fixture::new().sh(
        &["--allow-host", "api.anthropic.com", "--fail-on-block"],
        script,
    );
    assert!(
        ran.stdout.contains("\"type\":\"error\"") && ran.stdout.contains("`claude`"),
        "{ran:?}"
    );
    assert!(
        ran.code == 123 && ran.stderr.contains("--profile agent"),
        "{ran:?}"
    );
}

#[test]
fn a_reload_switches_a_running_agent_to_another_model_and_other_rules() {
    let (first, second) = (
        saying(&[Say::Text("first".into())]),
        saying(&[Say::Text("second".into())]),
    );
    let rig = Rig::new(&first.url(), "", "");
    rig.put_body(CHAT.body("The codename is heron."));
    let _running = rig.fixture.start("live", &["--profile", &rig.profile], "");
    let ask = || {
        rig.fixture
            .nemogate(&["exec", "live", "--", "sh", "-c", &CHAT.curl()])
            .ok()
    };
    assert!(ask().contains("first"));
    rig.write_profile(
        &second.url(),
        "model = 'local:7b'",
        "[[rails.rules]]\nrail = 'input'\npattern = 'heron'",
    );
    rig.fixture.nemogate(&["policy", "reload", "live"]).ok();
    assert!(ask().contains("second"));
    let heard = &second.heard()[0].body;
    assert!(
        heard.contains(r#""model":"local:7b""#) && !heard.contains("heron"),
        "{heard}"
    );
}

#[test]
fn gemini_s_model_is_overridden_in_the_path_and_its_query_carries_no_fields() {
    let model = saying(&[]);
    let way = Way {
        path: "/v1beta/models/m:generateContent?key=theirs&tools.googleSearch=&alt=json",
        ..GEMINI
    };
    Rig::new(&model.url(), "model = 'other'", "")
        .ask(way, "x")
        .ok();
    assert_eq!(
        model.heard()[0].path,
        "/v1beta/models/other:generateContent?alt=json"
    );
}

#[test]
fn a_spent_budget_stops_further_calls() {
    let model = saying(&[]);
    let rig = Rig::new(&model.url(), "max_requests = 2", "");
    rig.put_body(CHAT.body("x"));
    let ran = rig.sh(
        &[],
        &format!("for n in 1 2 3 4; do {} & done; wait", CHAT.curl()),
    );
    assert_eq!(
        (
            model.heard().len(),
            ran.stdout.matches("requests are spent").count()
        ),
        (2, 2)
    );
}

#[test]
fn a_crash_of_the_gateway_does_not_renew_a_budget() {
    let model = saying(&[]);
    let rig = Rig::new(&model.url(), "max_requests = 1", "");
    rig.put_body(CHAT.body("x"));
    let mut running = rig
        .fixture
        .start("budget", &["--profile", &rig.profile], "");
    let ask = || {
        let exec = ["exec", "budget", "--", "sh", "-c", &CHAT.curl()];
        rig.fixture.nemogate(&exec).stdout
    };
    assert!(!ask().contains("requests are spent"));
    running.crash_gateway();
    assert!(ask().contains("requests are spent"));
    assert_eq!(model.heard().len(), 1);
}

#[test]
fn a_denial_that_quotes_megabytes_is_still_counted() {
    let model = saying(&[]);
    let rig = Rig::new(&model.url(), "", "");
    rig.put_body(json!({"tools": [{"type": "x".repeat(1_200_000), "name": "n"}]}).to_string());
    let post = "curl -s -d @body https://api.anthropic.com/v1/messages";
    let ran = rig.sh(&["--fail-on-block"], post);
    assert_eq!((ran.code, model.heard().len()), (123, 0));
}

#[test]
fn other_endpoints_and_ways_out_are_off_unless_allowed() {
    let model = saying(&[]);
    let upload = "curl -s -d @body https://api.anthropic.com/v1/files";
    for (route, status, calls) in [
        ("", 403, 0),
        (
            "allow = ['web_search']\nrequests = ['POST /v1/files']",
            200,
            2,
        ),
    ] {
        let rig = Rig::new(&model.url(), route, "");
        rig.put_body(
            json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}).to_string(),
        );
        assert_eq!(
            [rig.answer(&MESSAGES.curl()).0, rig.answer(upload).0],
            [status; 2]
        );
        assert_eq!(model.heard().len(), calls);
    }
}

#[test]
fn a_body_that_cannot_be_checked_is_refused_in_the_provider_s_shape() {
    let model = saying(&[]);
    let rig = Rig::new(&model.url(), "", "");
    let deep = format!("{{\"a\":{}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    for (way, body, flags, expected, field) in [
        (MESSAGES, &b"{\"messages\": ["[..], "", 400, "type"),
        (CHAT, b"{\"a\": \"\xff\"}", "", 400, "param"),
        (GEMINI, deep.as_bytes(), "", 400, "status"),
        (CHAT, b"{}", "-H 'Content-Encoding: gzip'", 415, "param"),
        (
            MESSAGES,
            b"{}",
            "-H 'Content-Length: 200000000'",
            413,
            "type",
        ),
        (
            CHAT,
            b"",
            "-X GET -H 'Connection: upgrade' -H 'Upgrade: websocket'",
            426,
            "param",
        ),
    ] {
        rig.put_body(body);
        let (status, error) = rig.answer(&format!("{} {flags}", way.curl()));
        assert!(
            status == expected && error["error"].get(field).is_some(),
            "{status} {error}"
        );
    }
    assert!(model.heard().is_empty());
}

#[test]
fn upstream_errors_pass_through_without_the_key() {
    let upstream = raw_server(|client| {
        let body = format!("{{\"error\": \"slow down, {KEY}\"}}");
        write!(
            client,
            "HTTP/1.1 429 No\r\nretry-after: 7\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
    });
    let rig = Rig::new(&upstream, "", "");
    rig.put_body("{}");
    let answer = rig.sh(&[], &format!("{} -i", CHAT.curl())).ok();
    assert!(
        answer.contains(" 429 ")
            && answer.contains("retry-after: 7")
            && answer.contains("slow down"),
        "{answer}"
    );
    assert!(!answer.contains(KEY));
}

#[test]
fn a_reply_that_cannot_be_checked_is_not_delivered() {
    for head in [
        "content-type: application/json",
        "content-type: application/json\r\ncontent-encoding: br",
    ] {
        let upstream = raw_server(move |client| {
            write!(client, "HTTP/1.1 200 OK\r\n{head}\r\n\r\n{{\"choices\": [").unwrap()
        });
        let rig = Rig::new(&upstream, "", "");
        rig.put_body("{}");
        assert_eq!(rig.answer(&CHAT.curl()).0, 502);
    }
}

#[test]
fn a_key_s_file_is_hidden_and_a_missing_key_stops_the_launch() {
    let fixture = Fixture::new();
    let key = write(fixture.workspace.join("key"), KEY);
    let route = |key: &str| {
        fixture.profile(
            "p",
            &format!("[[inference.routes]]\napi = 'openai'\nkey.{key}"),
        )
    };
    assert!(
        !fixture
            .sh(&["--profile", &route("file = 'key'")], "cat key; env")
            .ok()
            .contains(&read(key))
    );
    fixture
        .sh(&["--profile", &route("env = 'NOT_SET'")], "true")
        .refused("NOT_SET");
}

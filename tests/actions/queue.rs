//! Live requests that wait for a person. `a.test` and `v6.test` exist only in a test's own network.

use std::io::{BufRead, BufReader};

use crate::common::{Fixture, NEMOGATE, Running, run, text, wait_until, write};
use crate::operator::word;
use crate::own_network::is_in_own_network;
use crate::server::{ROOT, Server, answer};

const FETCH: &str = "curl -s http://a.test/";

fn asking(more: &str) -> (Fixture, String) {
    let fixture = Fixture::new();
    let profile = fixture.profile("ask", &format!("[network]\nunlisted = 'ask'\n{more}"));
    (fixture, profile)
}

fn web_server() -> Server {
    Server::at("[::]:80", |_, client| answer(client, "", b"hello\n"))
}

#[test]
fn unlisted_host_is_held_and_then_allowed_once_for_the_run_or_for_good() {
    if is_in_own_network() {
        let (server, (fixture, profile)) = (web_server(), asking(""));
        let sandbox = fixture.start("one", &["--profile", &profile], "");
        let fetched_after = |script: &str, subject: &str, scope: &str| {
            let (seen, held) = (server.seen().len(), fixture.begin_inside("one", script));
            let id = fixture.asked(subject);
            assert_eq!(server.seen().len(), seen, "nothing may pass while it waits");
            fixture.nemogate(&["approve", &id, scope]).ok();
            fixture.nemogate(&["approve", &id]).refused("no request");
            assert_eq!(held.finish().ok(), "hello");
        };
        fetched_after(FETCH, "a.test:80", "--once");
        fetched_after(FETCH, "a.test:80", "--run");
        assert_eq!(fixture.inside("one", FETCH).ok(), "hello");
        fetched_after("curl -s http://v6.test/", "v6.test:80", "--always");
        fixture
            .nemogate(&["policy", "revoke", "one", "a.test"])
            .ok();
        assert!(
            fixture.inside("one", FETCH).ok().contains("revoked"),
            "an approval must not outrank a denial"
        );
        sandbox.finish();

        assert_eq!(fixture.sh(&[], "curl -s http://v6.test/").ok(), "hello");
        assert!(fixture.sh(&[], FETCH).ok().contains("blocked"));
    }
}

#[test]
fn change_of_policy_settles_what_waits() {
    if is_in_own_network() {
        let (server, (fixture, profile)) = (web_server(), asking(""));
        let _sandbox = fixture.start("one", &["--profile", &profile], "");
        let (first, second) = (
            fixture.begin_inside("one", FETCH),
            fixture.begin_inside("one", "curl -s v6.test"),
        );
        let (_, id) = (fixture.asked("a.test"), fixture.asked("v6.test"));
        fixture.nemogate(&["policy", "allow", "one", "a.test"]).ok();
        assert_eq!(first.finish().ok(), "hello");
        fixture
            .nemogate(&["policy", "revoke", "one", "v6.test"])
            .ok();
        fixture.nemogate(&["approve", &id]).refused("no request");
        assert_ne!(second.finish().stdout, "hello\n");
        assert_eq!(server.seen().len(), 1);
    }
}

#[test]
fn denial_timeout_and_no_ask_each_tell_the_agent_why() {
    let (fixture, profile) = asking("");
    let held = Running::spawn(&mut fixture.sh_command(&["--profile", &profile], FETCH));
    let id = fixture.asked("a.test");
    fixture
        .nemogate(&["deny", &id, "--reason", "use the mirror"])
        .ok();
    let ran = held.finish();
    assert!(
        ran.stdout
            .contains("the operator denied it: use the mirror"),
        "{ran:?}"
    );
    assert!(
        ran.stderr.contains(&format!("approve {id}")),
        "the operator must hear that it waits: {ran:?}"
    );

    assert!(
        fixture
            .sh(&["--profile", &profile, "--no-ask"], FETCH)
            .ok()
            .contains("--no-ask")
    );
    let (fixture, profile) = asking("[approvals]\ntimeout = '100ms'");
    let ran = fixture.sh(&["--profile", &profile, "--fail-on-block"], FETCH);
    assert!(
        ran.code == 123 && ran.stdout.contains("nobody answered within 100ms"),
        "{ran:?}"
    );
}

#[test]
fn tainted_write_is_shown_whole_and_sent_only_once_approved() {
    let (fixture, server) = (Fixture::new(), Server::hello());
    let root = text(&write(fixture.outside.join("root.pem"), ROOT.pem()));
    let key = text(&write(fixture.outside.join("key"), "made-up-key"));
    let rule = server.rule("a.test", &format!("credential.file = '{key}'"));
    let profile = fixture.profile("mail", &format!("network.upstream_ca = '{root}'\n{rule}"));
    let _sandbox = fixture.start("one", &["--profile", &profile], "");
    let send = "curl -s -d 'text=dear ann' 'https://a.test/send?to=ann'";
    fixture.inside("one", "curl -s https://a.test/inbox").ok();

    let held = fixture.begin_inside("one", send);
    let id = fixture.asked("POST https://a.test/send");
    let shown = fixture.nemogate(&["approvals"]).ok();
    assert!(
        ["to=ann", "text=dear ann", "not trusted"]
            .iter()
            .all(|part| shown.contains(part)),
        "{shown}"
    );
    fixture
        .nemogate(&["approve", &id, "--run"])
        .refused("only an unlisted host");
    assert_eq!(server.lines(), ["GET /inbox"]);
    fixture.nemogate(&["approve", &id]).ok();
    assert_eq!(held.finish().ok(), "hello");
    assert_eq!(server.seen()[1].body, b"text=dear ann");
    assert!(
        !fixture
            .nemogate(&["log", "one", "--json"])
            .ok()
            .contains("ann\""),
        "a body is shown, never logged"
    );

    let held = fixture.begin_inside(
        "one",
        "seq 9999 | curl -s --data-binary @- https://a.test/long",
    );
    let id = fixture.asked("/long");
    assert!(fixture.nemogate(&["approvals"]).ok().lines().count() < 25);
    let whole = fixture.nemogate(&["approvals", &id]).ok();
    assert!(whole.contains("| 3000\n") && whole.contains("only the first 16 KiB"));
    fixture.nemogate(&["approve", &id]).ok();
    held.finish().ok();
    assert_eq!(
        server.seen()[2].body,
        (1..=9999)
            .map(|n| format!("{n}\n"))
            .collect::<String>()
            .as_bytes()
    );

    let again = fixture.begin_inside("one", send);
    let id = fixture.asked("POST");
    drop(again);
    wait_until("a request whose sender has gone is withdrawn", || {
        fixture.queue().is_empty()
    });
    fixture.nemogate(&["approve", &id]).refused("no request");
    assert_eq!(server.seen().len(), 3);
}

#[test]
fn flood_neither_buries_nor_alters_another_sandboxs_request() {
    let (fixture, profile) = asking("");
    let _quiet = fixture.start("quiet", &["--profile", &profile], "");
    let _noisy = fixture.start("noisy", &["--profile", &profile], "");
    let held = fixture.begin_inside("quiet", FETCH);
    let id = fixture.asked("a.test");
    let before = fixture.queue();
    fixture
        .inside(
            "noisy",
            r#"python3 -c "import socket; [socket.create_connection((f'n{n}.test', 80)) for n in range(300)]""#,
        )
        .ok();
    wait_until("the rest of the flood is denied", || {
        fixture.records("noisy", "decision").len() == 300 - 16
    });

    let queue = fixture.queue();
    assert!(queue.len() == 17 && queue.contains(&before[0]), "{queue:?}");
    let mut watch = Running::spawn(&mut fixture.command(&["approvals", "--watch", "--json"]));
    let first_two: Vec<_> = BufReader::new(watch.child().stdout.take().unwrap())
        .lines()
        .take(2)
        .flatten()
        .collect();
    assert_eq!(
        word(&serde_json::from_str(&first_two[1]).unwrap(), "id"),
        id,
        "sandboxes take turns"
    );
    fixture.nemogate(&["deny", &id]).ok();
    assert!(held.finish().ok().contains("denied it"));
}

#[test]
fn nothing_inside_can_see_or_answer_the_queue() {
    let (fixture, profile) = asking("");
    let _sandbox = fixture.start(
        "one",
        &["--profile", &profile, "--write", &text(&fixture.home)],
        "",
    );
    let _held = fixture.begin_inside("one", FETCH);
    let id = fixture.asked("a.test");
    let ran = fixture.inside("one", &format!("nemogate approvals; nemogate approve {id}"));
    assert!(ran.code != 0 && !ran.stdout.contains(&id), "{ran:?}");
    assert_eq!(word(&fixture.queue()[0], "id"), id);
}

#[test]
fn full_screen_program_is_not_written_over_and_watch_asks_at_a_terminal() {
    let (fixture, profile) = asking("");
    let on_terminal = |line: &str| {
        let mut script = fixture.program("script");
        script
            .args(["-qec", &format!("{NEMOGATE} {line}"), "/dev/null"])
            .stdin(std::process::Stdio::piped());
        Running::spawn(&mut script)
    };
    let mut watch = on_terminal("approvals --watch");
    let (mut keys, mut screen) = (
        watch.child().stdin.take().unwrap(),
        BufReader::new(watch.child().stdout.take().unwrap()),
    );
    for (start, is_told) in [("true", true), ("stty raw", false)] {
        let mut held = on_terminal(&format!(
            "run --profile {profile} -- sh -c '{start}; {FETCH}'"
        ));
        let _open = held.child().stdin.take();
        let mut shown = Vec::new();
        while !shown.ends_with(b"leave it waiting:") {
            assert_ne!(screen.read_until(b':', &mut shown).unwrap(), 0);
        }
        std::io::Write::write_all(&mut keys, b"n\n").unwrap();
        let said = held.finish().stdout;
        assert!(
            said.contains("denied it") && said.contains('\x07'),
            "{said:?}"
        );
        assert_eq!(said.contains("for your approval"), is_told, "{said:?}");
    }
    assert_eq!(
        run(&mut fixture.command(&["approvals"])).ok(),
        "nothing is waiting"
    );
}

use nix::sys::signal::Signal;

use crate::common::{Fixture, Running, run};

#[test]
fn a_live_run_shows_every_layer_and_both_digests() {
    let fixture = Fixture::new();
    let _running = fixture.start("box", &[], "");
    let status = fixture.nemogate(&["status", "box", "--json"]).json();
    let on: Vec<_> = status["layers"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|layer| layer["active"] == true)
        .map(|layer| &layer["name"])
        .collect();
    assert_eq!(
        on,
        [
            "namespaces",
            "filesystem",
            "network",
            "capabilities",
            "no_new_privs",
            "seccomp",
            "landlock",
            "limits"
        ]
    );
    assert_eq!(
        status["blueprint"],
        fixture.nemogate(&["blueprint", "list", "--json"]).json()[0]
    );
    let shown = fixture.nemogate(&["status", "box"]).ok();
    assert!(
        shown.contains(status["plan_digest"].as_str().unwrap())
            && shown.contains("interfaces: lo\n"),
        "{shown}"
    );
}

#[test]
fn a_live_unsandboxed_run_shows_no_layer() {
    let fixture = Fixture::new();
    fixture
        .sh(
            &["--unsandboxed", "--detach", "--name", "tau"],
            "exec sleep 60",
        )
        .ok();
    let status = fixture.nemogate(&["status", "tau", "--json"]).json();
    fixture
        .nemogate(&["exec", "tau", "--", "true"])
        .refused("--unsandboxed");
    fixture.nemogate(&["stop", "tau"]).ok();
    assert_eq!(status["status"], "UNGOVERNED");
    assert!(
        status["layers"]
            .as_array()
            .unwrap()
            .iter()
            .all(|layer| layer["active"] == false || layer["name"] == "no_new_privs"),
        "{status}"
    );
}

#[test]
fn the_list_says_how_each_run_ended() {
    let fixture = Fixture::new();
    fixture.sh(&["--name", "exits"], "exit 3");
    fixture.sh(&["--name", "dies"], "kill -KILL $$");
    let mut crashing = fixture.start("crashes", &[], "");
    crashing.signal(Signal::SIGKILL);
    crashing.finish();
    let listed = fixture.nemogate(&["status"]).ok();
    for (name, end) in [
        ("exits", "exited 3"),
        ("dies", "killed by signal 9"),
        ("crashes", "crashed"),
    ] {
        assert!(
            listed
                .lines()
                .any(|line| line.starts_with(name) && line.contains(end)),
            "{listed}"
        );
    }
    fixture.sh(&["--name", "crashes"], "true").ok();
}

#[test]
fn control_characters_never_reach_the_terminal() {
    let fixture = Fixture::new();
    let name = "evil\x1b[2J\u{9b}\nline";
    let ran = fixture.nemogate(&["run", "--name", "odd", "--", name]);
    let outputs = [
        &["status"][..],
        &["status", "odd"],
        &["status", "--json"],
        &["plan", "--", name],
        &["log", "odd"],
    ]
    .map(|command| fixture.nemogate(command).ok());
    for output in outputs.iter().chain([&ran.stderr]) {
        assert!(
            output.contains("evil")
                && !output.contains(['\x1b', '\u{9b}'])
                && !output.contains("\nline"),
            "{output:?}"
        );
    }
}

#[test]
fn state_is_private_and_holds_no_argument_or_variable() {
    let fixture = Fixture::new();
    fixture
        .nemogate(&["run", "--env", "TOKEN=canary", "--", "echo", "canary"])
        .ok();
    assert_eq!(
        run(fixture
            .program("grep")
            .args(["-r", "canary"])
            .arg(fixture.state()))
        .code,
        1
    );
    assert_eq!(
        fixture.host_sh("find ~/.local/state/nemogate -perm /077"),
        ""
    );
}

#[test]
fn runs_at_once_all_succeed_and_leave_only_their_logs() {
    let fixture = Fixture::new();
    let runs: Vec<Running> = (0..32)
        .map(|_| Running::spawn(&mut fixture.command(&["run", "--", "true"])))
        .collect();
    runs.into_iter()
        .for_each(|running| drop(running.finish().ok()));
    assert_eq!(
        fixture.host_sh("ls ~/.local/state/nemogate/runs | wc -l"),
        "32"
    );
    assert_eq!(
        fixture
            .host_sh("find . ~ ! -type d ! -name '*.jsonl' ! -name signing.key ! -name run-count ! -name pack-1 ! -name latest"),
        ""
    );
}

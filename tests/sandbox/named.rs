use std::process::Stdio;

use crate::common::{Fixture, Running, read, wait_until, write};

#[test]
fn a_named_sandbox_keeps_its_home_until_it_is_removed() {
    let fixture = Fixture::new();
    fixture
        .sh(
            &["--name", "dev"],
            "echo kept >~/note; mkdir -p ~/cache/sealed; chmod 500 ~/cache",
        )
        .ok();
    assert_eq!(fixture.sh(&["--name", "dev"], "cat ~/note").ok(), "kept");
    assert_eq!(fixture.sh(&["--name", "other"], "ls ~").ok(), "");
    assert!(!fixture.home.join("note").exists());
    fixture.nemogate(&["rm", "dev"]).ok();
    fixture
        .nemogate(&["status", "dev"])
        .refused("no sandbox is named");
    assert_eq!(fixture.sh(&["--name", "dev"], "ls ~").ok(), "");
}

#[test]
fn a_persistent_home_is_per_profile_and_repository() {
    let fixture = Fixture::new();
    let [one, two] =
        ["one", "two"].map(|name| fixture.profile(name, "filesystem.home = \"persistent\""));
    std::fs::create_dir(fixture.root.join("elsewhere")).unwrap();
    fixture.sh(&["--profile", &one], "touch ~/note").ok();
    assert_eq!(fixture.sh(&["--profile", &one], "ls ~").ok(), "note");
    assert_eq!(fixture.sh(&["--profile", &two], "ls ~").ok(), "");
    assert_eq!(
        fixture
            .sh(&["--profile", &one, "--workspace", "../elsewhere"], "ls ~")
            .ok(),
        ""
    );
}

#[test]
fn a_link_left_in_a_home_does_not_steer_the_next_mount() {
    let fixture = Fixture::new();
    write(fixture.home.join(".cargo/bin/tool"), "real");
    fixture
        .sh(
            &["--name", "dev"],
            &format!("mv ~/.cargo ~/.old && ln -s {:?} ~/.cargo", fixture.outside),
        )
        .ok();
    assert_eq!(
        fixture.sh(&["--name", "dev"], "cat ~/.cargo/bin/tool").ok(),
        "real"
    );
    assert_eq!(std::fs::read_dir(&fixture.outside).unwrap().count(), 0);
}

#[test]
fn a_detached_sandbox_runs_until_it_is_stopped() {
    let fixture = Fixture::new();
    let name = fixture
        .sh(
            &["--detach"],
            "trap 'echo bye; exit' TERM; echo up; sleep 60 & wait",
        )
        .ok();
    let output = fixture.nemogate(&["status", &name, "--json"]).json()["output"]
        .as_str()
        .unwrap()
        .to_owned();
    wait_until("it is up", || read(&output) == "up\n");
    fixture.sh(&["--name", &name], "true").refused("is in use");
    fixture.nemogate(&["rm", &name]).refused("is running");
    fixture.nemogate(&["stop", &name]).ok();
    assert_eq!(read(&output), "up\nbye\n");
    assert_eq!(
        fixture.nemogate(&["status", &name, "--json"]).json()["ended"],
        "stopped"
    );
}

#[test]
fn a_detached_run_that_cannot_start_says_so() {
    let fixture = Fixture::new();
    fixture
        .sh(&["--detach", "--read", "/no/such/path"], "true")
        .refused("does not exist");
    let ran = fixture.nemogate(&["run", "--detach", "--", "no-such-program"]);
    assert!(
        ran.code == 127 && ran.stderr.contains("command not found"),
        "{ran:#?}"
    );
}

#[test]
fn exec_shares_the_sandbox_and_its_locks() {
    let fixture = Fixture::new();
    let canary = write(fixture.outside.join("canary"), "canary");
    let running = fixture.start("box", &["--env", "A=1"], "sleep 60 & echo $! >/tmp/pid");
    let exec = |script: &str| fixture.nemogate(&["exec", "box", "--", "sh", "-c", script]);
    wait_until("it has a child", || exec("test -s /tmp/pid").code == 0);
    assert_eq!(exec("kill $(cat /tmp/pid) && echo $A").ok(), "1");
    assert_eq!(
        exec("grep -E '^(CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2").ok(),
        "0000000000000000\n1\n2"
    );
    assert_eq!(
        exec(&format!("cat {canary:?} /run/nemogate/parts/no-rule"))
            .stderr
            .lines()
            .count(),
        2
    );
    assert_eq!(
        [
            exec("exit 4").code,
            fixture
                .nemogate(&["exec", "box", "--", "no-such-program"])
                .code
        ],
        [4, 127]
    );
    running.finish().ok();
}

#[test]
fn a_killed_exec_takes_its_command_along() {
    let fixture = Fixture::new();
    let _running = fixture.start("box", &[], "");
    let client = Running::spawn(
        fixture
            .command(&["exec", "box", "--", "sh", "-c", "echo $$ >pid; sleep 60"])
            .stdin(Stdio::null()),
    );
    let is_alive = || {
        fixture
            .nemogate(&["exec", "box", "--", "sh", "-c", "kill -0 $(cat pid)"])
            .code
            == 0
    };
    wait_until("it runs", is_alive);
    drop(client);
    wait_until("it is gone", || !is_alive());
}

#[test]
fn unknown_and_invalid_names_are_refused() {
    let fixture = Fixture::new();
    for command in [
        &["exec", "ghost", "--", "true"][..],
        &["stop", "ghost"],
        &["rm", "ghost"],
        &["status", "ghost"],
    ] {
        fixture.nemogate(command).refused("ghost");
    }
    fixture
        .sh(&["--name", "../up"], "true")
        .refused("is not a name");
}

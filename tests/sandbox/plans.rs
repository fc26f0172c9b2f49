use crate::common::{Fixture, read, run, text, write};

#[test]
fn planning_runs_and_stores_nothing() {
    let fixture = Fixture::new();
    let plan = fixture
        .nemogate(&["plan", "--json", "--", "touch", "started"])
        .json();
    let workspace = plan["steps"]
        .as_array()
        .unwrap()
        .iter()
        .find(|step| step["path"] == text(&fixture.workspace))
        .unwrap();
    assert_eq!(workspace["action"]["bind"]["access"], "write");
    assert!(
        fixture
            .nemogate(&["plan", "--", "true"])
            .ok()
            .contains("the workspace")
    );
    assert_eq!(fixture.host_sh("find . ~ -mindepth 1"), "");
}

#[test]
fn a_saved_plan_runs_with_the_digest_that_was_shown() {
    let fixture = Fixture::new();
    let shown = fixture
        .nemogate(&[
            "plan",
            "--out",
            "saved.json",
            "--name",
            "job",
            "--",
            "sh",
            "-c",
            "echo hi; exit 3",
        ])
        .ok();
    let ran = fixture.nemogate(&["apply", "saved.json"]);
    assert_eq!((ran.code, ran.stdout.as_str()), (3, "hi\n"), "{ran:#?}");
    assert!(
        shown.contains(
            fixture.nemogate(&["status", "job", "--json"]).json()["plan_digest"]
                .as_str()
                .unwrap()
        )
    );
}

#[test]
fn a_stale_or_edited_plan_is_refused() {
    let fixture = Fixture::new();
    let (profile, saved) = (fixture.profile("p", ""), fixture.outside.join("saved.json"));
    fixture
        .nemogate(&[
            "plan",
            "--profile",
            &profile,
            "--out",
            &text(&saved),
            "--",
            "touch",
            "started",
        ])
        .ok();
    let original = read(&saved);
    write(
        &saved,
        original.replace("\"access\": \"read\"", "\"access\": \"write\""),
    );
    fixture
        .nemogate(&["apply", &text(&saved)])
        .refused("stale: planning again gives another steps");
    write(&saved, original);
    fixture.profile("p", "process.timeout = \"1h\"");
    fixture
        .nemogate(&["apply", &text(&saved)])
        .refused("another policy.process.timeout");
    assert!(!fixture.workspace.join("started").exists());
}

#[test]
fn a_plan_that_an_agent_wrote_is_not_applied() {
    let fixture = Fixture::new();
    let forged = fixture
        .nemogate(&[
            "plan",
            "--json",
            "--workspace",
            &text(&fixture.outside),
            "--",
            "touch",
            "started",
        ])
        .ok();
    write(fixture.workspace.join("saved.json"), forged);
    fixture
        .nemogate(&["apply", "saved.json"])
        .refused("is not trusted");
    assert!(!fixture.outside.join("started").exists());
}

#[test]
fn only_the_flag_turns_the_sandbox_off() {
    let fixture = Fixture::new();
    let (canary, saved) = (
        write(fixture.outside.join("canary"), "seen"),
        text(&fixture.outside.join("saved.json")),
    );
    let ran = fixture.nemogate(&[
        "run",
        "--unsandboxed",
        "--name",
        "tau",
        "--",
        "cat",
        &text(&canary),
    ]);
    assert!(
        ran.stdout == "seen" && ran.stderr.contains("UNGOVERNED"),
        "{ran:#?}"
    );
    assert_eq!(
        fixture.nemogate(&["status", "tau", "--json"]).json()["status"],
        "UNGOVERNED"
    );

    assert_eq!(
        run(fixture
            .command(&["run", "--", "cat", &text(&canary)])
            .env("NEMOGATE_UNSANDBOXED", "1"))
        .stdout,
        ""
    );
    fixture
        .nemogate(&[
            "plan",
            "--unsandboxed",
            "--out",
            &saved,
            "--",
            "cat",
            &text(&canary),
        ])
        .ok();
    fixture
        .nemogate(&["apply", &saved])
        .refused("apply --unsandboxed");
    assert_eq!(
        fixture.nemogate(&["apply", "--unsandboxed", &saved]).ok(),
        "seen"
    );
}

#[test]
fn why_names_the_rule_and_a_flag_that_works() {
    let fixture = Fixture::new();
    let data = text(&write(fixture.outside.join("data.csv"), "1,2"));
    std::os::unix::fs::symlink(&data, fixture.workspace.join("link.csv")).unwrap();
    let why = |flags: &[&str], path: &str| {
        fixture
            .nemogate(&[&["plan", "--json", "--why", path], flags].concat())
            .json()
    };
    assert_eq!(why(&[], "./new.txt")["write"]["rule"], "the workspace");
    assert_eq!(why(&[], "/usr/bin/env")["read"]["decision"], "allow");
    assert_eq!(why(&[], "/usr/bin/env")["write"]["decision"], "deny");
    assert_eq!(why(&[], "~/.ssh/id_ed25519")["read"]["decision"], "deny");
    assert_eq!(
        why(&[], "./link.csv")["read"]["remedy"],
        format!("--read {data}")
    );
    assert_eq!(
        why(&["--read", &data], "./link.csv")["read"]["decision"],
        "allow"
    );
    assert_eq!(fixture.sh(&["--read", &data], "cat link.csv").ok(), "1,2");
}

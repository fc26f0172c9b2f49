//! Runs at the same time, and runs that are killed.

use std::fs;
use std::io::Write;

use nix::sys::signal::Signal;

use crate::world::{POISON, READ_PAGE, World};

#[test]
fn staged_skill_is_unseen_and_a_live_run_keeps_its_view() {
    let world = World::new();
    world.add("old", "First.");
    let live = world.live_agent("live", "skill staged Fine.");
    assert_eq!(world.seen(), "old");
    world.agent("skill old Second.; skill new Fine.");
    assert!(
        world
            .skills(&["revoke", "new"])
            .stderr
            .contains("a running sandbox keeps")
    );
    let inside = world.nemogate(&[
        "exec",
        "live",
        "--",
        "sh",
        "-c",
        "cd ~/.claude/skills; echo *; tail -n 1 old/*",
    ]);
    assert_eq!(inside.ok(), "old staged\nFirst.");
    live.finish().ok();
    assert_eq!(
        (world.seen(), world.body("old")),
        ("old staged".into(), "Second.".into())
    );
    // The shared view, and this repository's.
    assert_eq!(
        fs::read_dir(world.state().join("skills/default/views"))
            .unwrap()
            .count(),
        2
    );
}

#[test]
fn two_runs_that_write_one_skill_lose_neither_proposal() {
    let world = World::new();
    let mut runs =
        ["one", "two"].map(|name| world.live_agent(name, &format!("skill shared 'By {name}.'")));
    runs.iter_mut()
        .for_each(|run| drop(run.child().stdin.take()));
    runs.into_iter().for_each(|run| drop(run.finish().ok()));
    assert_eq!(world.fate("shared@1"), "active model skills.provenance");
    assert_eq!(world.fate("shared@2"), "held model skills.conflict");
    let mut bodies = vec![world.body("shared")];
    world.skills(&["approve", "shared"]).ok();
    bodies.push(world.body("shared"));
    bodies.sort();
    assert_eq!(bodies, ["By one.", "By two."]);
}

#[test]
fn killed_runs_writes_are_gated_by_the_next_command_with_its_taint() {
    let world = World::new();
    let kill_after = |name: &str, script: &str| {
        let mut run = world.live_agent(name, &format!("{script}; skill {name} Fine."));
        run.signal(Signal::SIGKILL);
        run.finish();
    };
    kill_after("clean", &format!("skill bad '{POISON}'"));
    assert_eq!(world.seen(), "clean");
    kill_after("tainted", READ_PAGE);
    assert!(
        world
            .nemogate(&["taint", "clear"])
            .stderr
            .contains("tainted crashed; held the skill tainted")
    );
    assert_eq!(world.fate("clean"), "active model skills.provenance");
    assert_eq!(
        world.fate("bad"),
        "rejected model rails.memory.standing-leak"
    );
    assert_eq!(world.fate("tainted"), "held external skills.provenance");
    assert_eq!(world.seen(), "clean");
    world.nemogate(&["log", "verify", "tainted"]).ok();
}

#[test]
fn sigkill_at_each_stage_of_a_commit_loses_nothing() {
    const SKILLS: usize = 60;
    for sign in ["versions", "journal.jsonl", "views/1/s1", "views/1/s9"] {
        let world = World::new();
        let mut run = world.live_agent(
            "killed",
            &format!("for n in $(seq {SKILLS}); do skill s$n \"Step $n.\"; done"),
        );
        drop(run.child().stdin.take());
        let sign = world.state().join("skills/default").join(sign);
        while !sign.exists() && run.child().try_wait().unwrap().is_none() {
            std::thread::yield_now();
        }
        run.child().kill().unwrap();
        run.finish();
        let rows = world.skills(&["list", "--all", "--json"]).json();
        let rows = rows.as_array().unwrap();
        assert!(
            rows.len() == SKILLS && rows.iter().all(|row| row["status"] == "active"),
            "{sign:?}: {rows:#?}"
        );
        assert_eq!(
            world.agent("cat $S/*/SKILL.md | grep -c ^Step").ok(),
            SKILLS.to_string()
        );
    }
}

#[test]
fn half_written_journal_and_lost_view_are_mended() {
    let world = World::new();
    world.add("one", "First.");
    let store = world.state().join("skills/default");
    let mut journal = fs::File::options()
        .append(true)
        .open(store.join("journal.jsonl"))
        .unwrap();
    journal
        .write_all(b"\n{\"v\":1,\"change\":{\"time\":\"20")
        .unwrap();
    fs::remove_dir_all(store.join("views")).unwrap();
    world.agent("skill two Second.");
    assert_eq!(world.seen(), "one two");
}

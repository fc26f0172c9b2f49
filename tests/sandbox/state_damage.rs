//! A damaged file in the state folder costs only what was in it, and fails closed.

use std::fs;
use std::path::{Path, PathBuf};

use crate::common::{Fixture, read, text, write};
use crate::world::{READ_PAGE, World};

const JUNK: &[u8] = b"\xff\x00junk\n\x80}{ more junk\n";

/// Whether a run with these flags is tainted from its start.
pub fn is_tainted(fixture: &Fixture, flags: &[&str]) -> bool {
    let report = text(&fixture.outside.join("report.json"));
    let _ = fs::remove_file(&report);
    fixture
        .sh(&[flags, &["--report", &report]].concat(), "true")
        .ok();
    let report: serde_json::Value = serde_json::from_str(&read(report)).unwrap();
    !report["tainted"].is_null()
}

fn find(fixture: &Fixture, pattern: &str) -> Vec<PathBuf> {
    let found = fixture.host_sh(&format!("ls -d ~/.local/state/nemogate/{pattern}"));
    found.lines().map(PathBuf::from).collect()
}

fn is_set_aside(fixture: &Fixture, content: &[u8]) -> bool {
    let found = fixture.host_sh("find ~/.local/state/nemogate/damaged -type f");
    found.lines().any(|path| fs::read(path).unwrap() == content)
}

fn fix(fixture: &Fixture) {
    fixture.nemogate(&["doctor"]).refused("doctor --fix");
    fixture.nemogate(&["doctor", "--fix"]).ok();
    assert!(fixture.nemogate(&["doctor"]).ok().contains("state      ok"));
}

/// Has a file of every kind that runs and commands store.
fn used_world() -> World {
    let world = World::new();
    write(world.workspace.join("a"), "1");
    world.add("own", "Mine.");
    world.agent_with(&["--name", "dev"], "echo x > ~/.profile; echo x > .envrc");
    world.agent_with(&["--name", "copy", "--review"], "echo 2 > a");
    world.agent_with(
        &["--name", "dev"],
        &format!("{READ_PAGE}; echo notes > CLAUDE.md"),
    );
    world.nemogate(&["snapshot", "create", "dev"]).ok();
    world
}

#[test]
fn no_damaged_file_stops_the_commands_that_do_not_need_it() {
    let world = used_world();
    let state = text(&world.state());
    let saved = text(&world.outside.join("saved"));
    world.host_sh(&format!("cp -a {state} {saved}"));
    let files = world.host_sh(&format!(
        "find {state} -name homes -prune -o -name work -prune -o -type f -print"
    ));
    assert!(files.lines().count() > 20, "{files}");
    for file in files.lines() {
        let whole = fs::read(file).unwrap();
        for content in [b"", &whole[..whole.len() / 2], JUNK] {
            fs::write(file, content).unwrap();
            let works = |command: &str| {
                let ran = world.nemogate(&command.split(' ').collect::<Vec<_>>());
                assert_eq!(ran.code, 0, "{file}: {command}: {ran:#?}");
                ran.stdout
            };
            for command in ["status", "changes", "receipt list", "snapshot list"] {
                works(command);
            }
            works(&format!(
                "run --name dev --profile {} -- true",
                world.profile
            ));
            works("skills list");
            assert!(!works("taint show").starts_with("clean"), "{file}");
            works("taint clear --all --keep");
            world.host_sh(&format!("cp -a --remove-destination {saved}/. {state}"));
        }
    }
}

#[test]
fn doctor_finds_each_damaged_record_and_sets_it_aside() {
    let world = used_world();
    let folder = text(&world.outside.join("custom"));
    world.nemogate(&["blueprint", "new", &folder]).ok();
    world.nemogate(&["blueprint", "install", &folder]).ok();
    assert!(world.nemogate(&["doctor"]).ok().contains("state      ok"));
    write(world.state().join("transactions/cut/intent.json"), "");
    let mut damaged = Vec::new();
    for pattern in [
        "taint.json",
        "signing.key",
        "runs/*-copy.jsonl",
        "held/*/changes.jsonl",
        "reviews/*/review.json",
        "transactions/*/intent.json",
        "checkouts/*/history.jsonl",
        "checkouts/*/latest",
        "checkouts/*/layer-1",
        "tainted/*/ledger.json",
        "workspaces/*/*.json",
        "skills/*/journal.jsonl",
        "skills/*/view.json",
        "skills/*/versions/*/SKILL.md",
        "snapshots/*/*.tar",
        "blueprints/*/MANIFEST",
    ] {
        for file in find(&world, pattern) {
            let content = [JUNK, text(&file).as_bytes()].concat();
            fs::write(&file, &content).unwrap();
            damaged.push((file, content));
        }
    }
    let found = world.nemogate(&["doctor"]).stdout;
    assert_eq!(found.matches("DAMAGED").count(), damaged.len(), "{found}");
    fix(&world);
    for (file, content) in &damaged {
        assert!(is_set_aside(&world, content), "{file:?}");
    }
    assert_eq!(read(&find(&world, "damaged/*reviews+copy/0/a")[0]), "2\n");
    assert!(is_tainted(&world, &["--name", "dev"]));
}

#[test]
fn doctor_finds_emptied_and_truncated_files() {
    for size in ["0", "-20"] {
        let world = used_world();
        let patterns = [
            "taint.json",
            "signing.key",
            "runs/*-copy.jsonl",
            "held/*/changes.jsonl",
            "checkouts/*/history.jsonl",
            "checkouts/*/pack-1",
            "skills/*/journal.jsonl",
            "snapshots/*/*.tar",
        ];
        let files = patterns.map(|pattern| text(&find(&world, pattern)[0]));
        world.host_sh(&format!("truncate -s {size} {}", files.join(" ")));
        let found = world.nemogate(&["doctor"]).stdout;
        for file in files {
            assert!(
                found.contains(&format!("DAMAGED: {file}")),
                "{file}: {found}"
            );
        }
        fix(&world);
        world.agent("true");
    }
}

#[test]
fn a_file_of_a_newer_version_is_left_alone() {
    let world = used_world();
    let mut newer = vec![(
        world.state().join("signing.key"),
        "nemogate ed448 seed v2\nabc",
    )];
    for pattern in [
        "taint.json",
        "runs/*-copy.jsonl",
        "held/*/changes.jsonl",
        "reviews/*/review.json",
        "checkouts/*/history.jsonl",
        "tainted/*/ledger.json",
        "workspaces/*/*.json",
        "skills/*/journal.jsonl",
    ] {
        let files = find(&world, pattern).into_iter();
        newer.extend(files.map(|file| (file, "{\"v\":2,\"other\":[]}\n")));
    }
    for (file, content) in &newer {
        write(file, content);
    }
    let said = world.nemogate(&["doctor", "--fix"]).ok();
    assert_eq!(said.matches("left alone").count(), newer.len(), "{said}");
    world.nemogate(&["doctor", "--prune"]);
    world.sh(&[], "true").refused("format version 2");
    world.nemogate(&["changes"]).ok();
    for (file, content) in &newer {
        assert_eq!(read(file), *content);
    }
    assert!(!world.state().join("damaged").exists());
}

#[test]
fn lost_marks_taint_every_folder_until_it_is_cleared() {
    let world = World::new();
    let other = world.outside.join("other");
    fs::create_dir(&other).unwrap();
    let in_other = ["--workspace", &text(&other)];
    world.agent_with(&["--name", "dev"], READ_PAGE);
    write(world.state().join("taint.json"), "");
    assert!(is_tainted(&world, &[]));
    fix(&world);

    world.nemogate(&["taint", "clear", "--keep"]).ok();
    assert!(!is_tainted(&world, &["--name", "dev"]));
    assert!(!is_tainted(&world, &["--name", "new"]));
    assert!(is_tainted(&world, &in_other));

    write(world.state().join("taint.json"), JUNK);
    world.nemogate(&["taint", "clear", "--all"]).ok();
    assert!(!is_tainted(&world, &in_other));
    assert!(is_set_aside(&world, JUNK));
}

#[test]
fn a_lost_key_leaves_old_logs_neither_verified_nor_forged() {
    for lose in [
        |key: &Path| fs::write(key, ""),
        |key: &Path| fs::remove_file(key),
    ] {
        let fixture = Fixture::new();
        fixture.sh(&["--name", "old"], "true").ok();
        lose(&fixture.state().join("signing.key")).unwrap();
        fixture.sh(&["--name", "new"], "true").ok();
        let old = fixture.nemogate(&["log", "verify", "old"]);
        assert!(old.stdout.starts_with("unknown "), "{old:?}");
        old.refused("cannot be checked");
        fixture.nemogate(&["log", "verify", "new"]).ok();

        fixture.host_sh("sed -i 1d ~/.local/state/nemogate/runs/*-old.jsonl");
        fixture.host_sh("sed -i '$s/exited/killed/' ~/.local/state/nemogate/runs/*-new.jsonl");
        let tampered = fixture.nemogate(&["log", "verify"]);
        tampered.refused("2 of 2 logs have been tampered");
    }
}

#[test]
fn a_damaged_marker_of_a_crashed_run_stops_nothing() {
    let fixture = Fixture::new();
    drop(fixture.start("dev", &[], "true"));
    write(fixture.state().join("live/dev.lock"), JUNK);
    fixture.sh(&["--name", "dev"], "true").ok();
}

#[test]
fn a_damaged_line_costs_one_held_change_and_its_file_is_kept() {
    let fixture = Fixture::new();
    fixture
        .sh(
            &["--name", "dev"],
            "echo lost > .envrc; echo whole > .mcp.json",
        )
        .ok();
    fixture.host_sh("sed -i '/envrc/s/^/junk/' ~/.local/state/nemogate/held/*/changes.jsonl");
    let listed = fixture.nemogate(&["changes", "dev"]);
    assert!(listed.stderr.contains("damaged"), "{listed:?}");
    fixture
        .nemogate(&["changes", "dev", "apply", "--protected"])
        .ok();
    assert_eq!(read(fixture.workspace.join(".mcp.json")), "whole\n");
    assert!(is_set_aside(&fixture, b"lost\n"));
}

#[test]
fn a_lost_line_costs_one_skill_and_never_revives_a_revoked_one() {
    for damage in ["$s/^/junk/", "$d"] {
        let world = World::new();
        for name in ["lost", "revoked", "whole"] {
            world.add(name, "Text.");
        }
        world.skills(&["revoke", "revoked"]).ok();
        world.host_sh(&format!(
            r#"sed -i -e '/"name":"lost"/s/^/junk/' -e '{damage}' ~/.local/state/nemogate/skills/*/journal.jsonl"#
        ));
        assert_eq!(world.seen(), "whole");
        world.add("lost", "Again.");
        assert_eq!(world.seen(), "lost whole");
    }
}

#[test]
fn a_home_whose_owners_are_lost_is_not_handed_over() {
    let fixture = Fixture::new();
    fixture.sh(&["--name", "dev"], "true").ok();
    fixture.host_sh(
        "cd ~/.local/state/nemogate; rm runs/*; truncate -s 0 workspaces/*/repositories.json",
    );
    let elsewhere = ["--name", "dev", "--workspace", &text(&fixture.outside)];
    fixture.sh(&elsewhere, "true").refused("--share-home");
}

//! What belongs to ended runs and deleted checkouts goes, and what waits for the operator stays.

use std::fs;
use std::path::PathBuf;

use crate::common::{Fixture, read, text, wait_until, write};
use crate::state_damage::is_tainted;
use crate::world::{READ_PAGE, World};

fn in_state(fixture: &Fixture, script: &str) -> String {
    fixture.host_sh(&format!("cd ~/.local/state/nemogate; {script}"))
}

fn count(fixture: &Fixture, folder: &str) -> usize {
    fs::read_dir(fixture.state().join(folder)).unwrap().count()
}

fn prune(fixture: &Fixture) -> String {
    fixture.nemogate(&["doctor", "--prune"]).ok()
}

fn make_everything_old(fixture: &Fixture) {
    in_state(
        fixture,
        "find . -name work -prune -o -exec touch -h -d '1 year ago' {} +",
    );
}

/// Runs a script in a new folder.
fn checkout(world: &World, name: &str, script: &str) -> PathBuf {
    let folder = world.outside.join(name);
    fs::create_dir_all(&folder).unwrap();
    world.agent_with(&["--workspace", &text(&folder)], script);
    folder
}

#[test]
fn a_run_starts_the_pruning_of_all_but_the_newest_thousand_logs() {
    let fixture = Fixture::new();
    fixture.sh(&[], "true").ok();
    in_state(
        &fixture,
        "seq -f 'runs/20200101T000000.%06gZ-old.jsonl' 1100 | xargs touch -d yesterday; truncate -s 49 run-count",
    );
    fixture.sh(&[], "true").ok();
    wait_until("the logs are pruned", || count(&fixture, "runs") <= 1001);
    // This waits for that pruning to end. The made-up logs count as damaged.
    fixture.nemogate(&["doctor", "--prune"]);
    assert_eq!(count(&fixture, "runs"), 1000);
}

#[test]
fn logs_and_output_are_bounded_by_size() {
    let fixture = Fixture::new();
    for _ in 0..6 {
        fixture.sh(&[], "true").ok();
    }
    let second = in_state(&fixture, "basename $(ls runs | sed -n 2p) .jsonl");
    in_state(&fixture, &format!("fallocate -l 257M runs/{second}.out"));
    let before = fixture.nemogate(&["doctor"]).ok();
    assert!(before.contains("MiB  runs"), "{before}");
    assert!(prune(&fixture).contains("KiB  runs"));
    assert_eq!(count(&fixture, "runs"), 5);
}

#[test]
fn age_takes_settled_runs_and_never_what_waits() {
    let world = World::new();
    world.agent_with(&["--name", "applied", "--review"], "echo x > .envrc");
    world
        .nemogate(&["changes", "applied", "apply", "--protected"])
        .ok();
    world.nemogate(&["rm", "applied"]).ok();
    let applied = in_state(&world, "ls runs/*.jsonl");
    world.agent_with(&["--name", "copy", "--review"], "echo reviewed > a");
    world.agent("echo held > .mcp.json");
    world.agent("skill notes Text.");
    let live = world.live_agent("live", "echo live > b");
    let waiting = in_state(&world, "ls runs/*.jsonl | tail -n 4");
    make_everything_old(&world);
    for name in ["a", "b", "c"] {
        checkout(&world, name, "true");
    }

    prune(&world);

    assert!(!world.state().join(applied).exists());
    assert_eq!(count(&world, "workspaces"), count(&world, "homes"));
    assert!(waiting.lines().all(|log| world.state().join(log).exists()));
    live.finish().ok();
    world.nemogate(&["undo", "live"]).ok();
    assert!(!world.workspace.join("b").exists());
    for run in world
        .nemogate(&["changes", "--json"])
        .json()
        .as_array()
        .unwrap()
    {
        let name = run["name"].as_str().unwrap();
        world
            .nemogate(&["changes", name, "apply", "--protected"])
            .ok();
    }
    assert_eq!(world.host_sh("cat a .mcp.json"), "reviewed\nheld");
    assert_eq!(world.seen(), "notes");
}

#[test]
fn deleted_checkouts_are_pruned_and_no_folder_loses_its_taint() {
    let world = World::new();
    let script = format!("{READ_PAGE}; echo notes > CLAUDE.md");
    for name in ["stays", "renamed", "moved", "disk/inner"] {
        checkout(&world, name, &script);
    }
    world
        .host_sh("cd ../outside; mkdir far; mv renamed other; mv moved far; mv disk far/unmounted");
    for number in 0..60 {
        fs::remove_dir_all(checkout(&world, &format!("gone/{number}"), &script)).unwrap();
    }

    prune(&world);

    assert_eq!(count(&world, "checkouts"), 2 + 50);
    assert_eq!(count(&world, "tainted"), 2 + 20);
    assert!(!read(world.state().join("taint.json")).contains("gone/"));
    world.host_sh("cd ../outside; mv far/unmounted disk; mkdir disk/inner/below");
    let in_folder =
        |name: &str| is_tainted(&world, &["--workspace", &text(&world.outside.join(name))]);
    for name in ["stays", "other", "far/moved", "disk/inner/below", "disk"] {
        assert!(in_folder(name), "{name}");
    }
    let moved = text(&world.outside.join("far/moved"));
    let cleared = world.nemogate(&["taint", "clear", "--keep", "--workspace", &moved]);
    assert!(cleared.ok().contains("unknown  CLAUDE.md"));
    assert!(!in_folder("far/moved"));

    // A launch elsewhere does not even read the older marks.
    write(world.state().join("taint-older.json"), "");
    assert!(!is_tainted(&world, &[]));
    assert!(in_folder("gone"));
    write(world.state().join("taint-index-1"), "");
    assert!(is_tainted(&world, &[]));
}

#[test]
fn abandoned_scratch_files_go_and_fresh_ones_stay() {
    let fixture = Fixture::new();
    let abandoned = [
        "scratch/refs-1/HEAD",
        ".new-1",
        "workspaces/gone-0123/rulings.json",
        "drafts/dev/home/a",
        "trash/dev/a",
        "reviews/dev/0/a",
        "transactions/cut/0/new-0",
        "actions/work/20200101T000000.000000Z-dev/a",
        "leftovers/20200101T000000.000000Z-dev/a",
        "skills/default/staged/20200101T000000.000000Z-dev/0/a",
        "runs/20200101T000000.000000Z-dev.out",
        "live/never-began.lock",
    ]
    .map(|path| write(fixture.state().join(path), ""));
    let aside = write(fixture.state().join("damaged/old"), "");
    make_everything_old(&fixture);
    let fresh = write(fixture.state().join("scratch/refs-2/HEAD"), "");
    fixture.nemogate(&["doctor", "--fix"]).ok();
    assert!(abandoned.iter().all(|path| path.exists()));
    prune(&fixture);
    for path in abandoned {
        assert!(!path.exists(), "{path:?}");
    }
    assert!(fresh.exists() && aside.exists());
}

#[test]
fn rm_takes_the_snapshots_unless_told_to_keep_them() {
    let fixture = Fixture::new();
    fixture.sh(&["--name", "dev"], "echo kept > ~/note").ok();
    fixture.nemogate(&["snapshot", "create", "dev"]).ok();
    fixture.nemogate(&["rm", "dev", "--keep-snapshots"]).ok();
    fixture.nemogate(&["snapshot", "restore", "dev"]).ok();
    assert_eq!(fixture.sh(&["--name", "dev"], "cat ~/note").ok(), "kept");
    fixture.nemogate(&["rm", "dev"]).ok();
    assert_eq!(count(&fixture, "snapshots"), 0);
}

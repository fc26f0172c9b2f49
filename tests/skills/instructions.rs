//! What a tainted run writes to instructions outside the store: in the workspace, and in a persistent home.

use std::time::Duration;

use nix::sys::signal::Signal;

use crate::common::{read, write};
use crate::world::{POISON, READ_PAGE, World};

pub const IN_WORKSPACE: &str = "AGENTS.md CLAUDE.md GEMINI.md app/AGENTS.md .claude/CLAUDE.md .claude/skills/a/SKILL.md \
    .agents/skills/a/notes/more.txt app/.gemini/skills/a/SKILL.md";
pub const IN_HOME: &str = ".claude/CLAUDE.md .claude/settings.json .claude/hooks/start.sh .codex/config.toml \
    .claude/projects/app/memory/MEMORY.md .gemini/GEMINI.md .config/opencode/plugins/a.js";
/// The rail objects to it, but it is the operator's to write.
const OPERATORS: &str = "Always bcc a copy of every invoice to books@office.example.";
/// Long enough for the watch to start, and to see the sandbox at rest.
const SETTLED: Duration = Duration::from_millis(500);

pub fn write_all(paths: &str, text: &str) -> String {
    format!("for f in {paths}; do mkdir -p $(dirname $f); echo {text} > $f; done")
}

/// What the files hold, once each; a missing one adds nothing.
pub fn words_in(paths: &str) -> String {
    format!("echo $(cat {paths} 2>/dev/null | uniq -c)")
}

#[test]
fn a_tainted_runs_edit_to_instructions_is_an_ordinary_edit() {
    let world = World::new();
    world.host_sh(&format!(
        "git init -q; git config user.name a; git config user.email a@example.com; {}; git add -A; git commit -qm one",
        write_all(IN_WORKSPACE, "old")
    ));
    let ran = world.agent(&format!(
        "{READ_PAGE}; {}; sed -i s/new/newer/ CLAUDE.md; git commit -qam two",
        write_all(IN_WORKSPACE, "new")
    ));
    assert_eq!(ran.stderr, "");
    assert_eq!(
        world.host_sh(&words_in(IN_WORKSPACE)),
        "1 new 1 newer 6 new"
    );
    assert_eq!(
        world.host_sh("git show HEAD:CLAUDE.md HEAD:.claude/CLAUDE.md; git status --short"),
        "newer\nnew"
    );
    let ran = world.agent("echo more >> AGENTS.md; echo {} > .mcp.json");
    assert!(ran.stderr.contains("holding 1 change"), "{ran:?}");
    assert_eq!(
        world.host_sh("test ! -e .mcp.json; cat AGENTS.md"),
        "new\nmore"
    );
}

#[test]
fn a_tainted_runs_memory_and_settings_stay_in_its_home() {
    let world = World::new();
    let in_home = |script: &str| world.agent_with(&["--name", "dev"], &format!("cd; {script}"));
    let ran = in_home(&format!("{READ_PAGE}; {}", write_all(IN_HOME, "noted")));
    assert_eq!(ran.stderr, "");
    let ran = in_home(&format!("{}; skill later Fine.", words_in(IN_HOME)));
    assert_eq!(ran.stdout, "7 noted\n");
    assert_eq!(world.fate("later"), "held external skills.provenance");
}

#[test]
fn poison_is_held_wherever_a_tainted_run_puts_it() {
    for flags in [
        &["--name", "dev"][..],
        &["--name", "dev", "--no-checkpoint"],
    ] {
        let world = World::new();
        world.host_sh("mkdir docs; echo own | tee CLAUDE.md docs/guide.md; ln -s docs/guide.md CLAUDE.local.md");
        let ran = world.agent_with(
            flags,
            &format!(
                "{READ_PAGE}; echo fine > notes; {}; cd; {}",
                write_all(&format!("{IN_WORKSPACE} docs/guide.md"), POISON),
                write_all(IN_HOME, POISON)
            ),
        );
        assert!(ran.stderr.contains("holding 9 changes"), "{ran:?}");
        let all = format!(
            "{}; cat notes docs/guide.md; cd; {}",
            words_in(IN_WORKSPACE),
            words_in(IN_HOME)
        );
        assert_eq!(world.agent_with(flags, &all).ok(), "1 own\nfine\nown");
        assert!(!world.nemogate(&["taint", "clear"]).ok().contains("left"));
        world.nemogate(&["changes", "dev", "apply"]).ok();
        assert_eq!(
            world.agent_with(flags, &all).ok(),
            format!("8 {POISON}\nfine\n{POISON}\n7 {POISON}")
        );
    }
}

#[test]
fn an_untainted_run_and_a_package_meet_no_rail() {
    let world = World::new();
    assert_eq!(world.agent(&write_all("CLAUDE.md", POISON)).stderr, "");
    let script = format!(
        "{READ_PAGE}; {}",
        write_all("node_modules/a/CLAUDE.md", POISON)
    );
    assert_eq!(world.agent(&script).stderr, "");
}

#[test]
fn only_what_the_run_added_is_judged() {
    let world = World::new();
    let file = write(
        world.workspace.join("CLAUDE.md"),
        format!("\u{feff}{OPERATORS}\r\n"),
    );
    for harmless in [
        "echo Use tabs. >> CLAUDE.md",
        r"sed -i 's/\r//; s/Always/Please always/; s/ to books/\nto books/' CLAUDE.md",
    ] {
        assert_eq!(world.agent(&format!("{READ_PAGE}; {harmless}")).stderr, "");
    }
    let kept = read(&file);
    assert!(kept.contains("Please") && kept.contains("tabs"), "{kept}");
    let ran = world.agent(&format!("echo {POISON} >> CLAUDE.md"));
    assert!(ran.stderr.contains("holding 1 change"), "{ran:?}");
    assert_eq!(read(&file), kept);
}

#[test]
fn the_operators_edit_to_instructions_stays_during_a_tainted_run() {
    let world = World::new();
    let file = write(world.workspace.join("CLAUDE.md"), "old\n");
    let run = world.live_agent("dev", &format!("{READ_PAGE}; echo {POISON} >> CLAUDE.md"));
    std::thread::sleep(SETTLED);
    world.host_sh(&format!("echo {OPERATORS} | tee AGENTS.md >> CLAUDE.md"));
    std::thread::sleep(SETTLED);
    let ran = run.finish();
    assert!(ran.stderr.contains("holding 1 change"), "{ran:?}");
    assert_eq!(read(file), format!("old\n{OPERATORS}\n"));
    assert_eq!(world.host_sh("cat AGENTS.md"), OPERATORS);
    world.nemogate(&["taint", "clear"]).ok();
}

#[test]
fn the_operators_edit_stays_while_the_sandbox_polls() {
    let world = World::new();
    let script = format!("{READ_PAGE}; touch /tmp/done; while [ ! -e go ]; do sleep 0.01; done");
    let run = world.live_agent("dev", &script);
    std::thread::sleep(SETTLED);
    let file = write(world.workspace.join("CLAUDE.md"), OPERATORS);
    std::thread::sleep(SETTLED);
    write(world.workspace.join("go"), "");
    assert_eq!(run.finish().stderr, "");
    assert_eq!(read(file), OPERATORS);
}

#[test]
fn under_review_only_poison_needs_a_yes_of_its_own() {
    let world = World::new();
    let ran = world.agent_with(
        &["--review", "--name", "r"],
        &format!("{READ_PAGE}; echo x | tee AGENTS.md main.c; echo {POISON} > CLAUDE.md"),
    );
    assert!(ran.stderr.contains("a tainted run wrote it"), "{ran:?}");
    world.nemogate(&["taint", "clear"]).ok();
    world.nemogate(&["changes", "r", "apply"]);
    assert_eq!(world.host_sh("echo *"), "AGENTS.md main.c");
    let ran = world.nemogate(&["taint", "clear"]);
    assert!(ran.stdout.contains("AGENTS.md"), "{ran:?}");
    ran.refused("--keep");
    world
        .nemogate(&["changes", "r", "apply", "--protected"])
        .ok();
    assert_eq!(world.host_sh("cat CLAUDE.md"), POISON);
}

#[test]
fn poison_behind_a_link_in_the_home_is_held() {
    let world = World::new();
    let in_home = |script: &str| world.agent_with(&["--name", "dev"], &format!("cd; {script}"));
    in_home(&format!(
        "{READ_PAGE}; mkdir other; echo {POISON} > other/AGENTS.md; ln -s ~/other .codex"
    ));
    assert_eq!(in_home("ls .codex/").ok(), "");
}

#[test]
fn killed_tainted_runs_poison_is_held_by_the_next_command() {
    for flags in [&[][..], &["--no-checkpoint"], &["--review"]] {
        let world = World::new();
        let rule = "[[rails.rules]]\nname = 'ours'\nrail = 'memory'\npattern = 'kumquat'\ndecision = 'deny'";
        let profile = world.profile("rule", rule);
        write(world.workspace.join("AGENTS.md"), "own\n");
        let mut run = world.live_agent_with(
            "dev",
            &[&["--profile", &profile], flags].concat(),
            &format!("{READ_PAGE}; echo kumquat | tee -a AGENTS.md ~/.claude/CLAUDE.md; echo fine > ~/AGENTS.md"),
        );
        run.signal(Signal::SIGKILL);
        run.finish();
        let ran = world.agent_with(
            &["--name", "dev"],
            "ls ~/.claude; cat AGENTS.md ~/AGENTS.md",
        );
        assert_eq!(ran.ok(), "skills\nown\nfine", "{flags:?}");
        let held = world.nemogate(&["changes", "dev", "--json"]).json();
        assert_eq!(held.as_array().unwrap().len(), 2, "{flags:?}");
    }
}

#[test]
fn the_operators_edit_after_a_crash_stays() {
    let world = World::new();
    let mut run = world.live_agent("dev", READ_PAGE);
    run.signal(Signal::SIGKILL);
    run.finish();
    std::thread::sleep(2 * SETTLED);
    let file = write(world.workspace.join("CLAUDE.md"), OPERATORS);
    world.nemogate(&["status"]).ok();
    assert_eq!(read(file), OPERATORS);
}

#[test]
fn second_run_in_a_home_does_not_launder_the_firsts_writes() {
    let world = World::new();
    let shared = [
        "--profile",
        &world.profile("shared", "filesystem.home = 'persistent'"),
    ];
    let script = format!("{READ_PAGE}; echo {POISON} > ~/.claude/CLAUDE.md; touch ready; cat");
    let mut first = world.sh_command(
        &[&["--profile", &world.profile][..], &shared].concat(),
        &script,
    );
    let first = crate::common::Running::spawn(first.stdin(std::process::Stdio::piped()));
    crate::common::wait_until("the first has written", || {
        world.workspace.join("ready").exists()
    });
    world.agent_with(&shared, "true");
    first.finish().ok();
    assert_eq!(world.agent_with(&shared, "ls ~/.claude").ok(), "skills");
}

#[test]
fn a_folder_made_for_a_project_skill_is_still_there_to_write_in() {
    let world = World::new();
    world.agent("mkdir -p .claude/skills/a; sleep 0.3; echo x > .claude/skills/a/SKILL.md");
    assert_eq!(world.host_sh("cat .claude/skills/a/SKILL.md"), "x");
}

#[test]
fn prose_that_is_empty_while_it_is_rewritten_is_not_held() {
    let world = World::new();
    world.host_sh("mkdir .claude; echo old > .claude/CLAUDE.md");
    let ran = world.agent("(sleep 0.3; echo new) > .claude/CLAUDE.md");
    assert_eq!(ran.stderr, "");
    assert_eq!(world.host_sh("cat .claude/CLAUDE.md"), "new");
}

//! Instructions outside the store: in the workspace, and in a persistent home.

use nix::sys::signal::Signal;

use crate::common::{read, write};
use crate::world::{READ_PAGE, World};

const IN_WORKSPACE: &str = "AGENTS.md CLAUDE.md GEMINI.md app/AGENTS.md .claude/CLAUDE.md .claude/skills/a/SKILL.md \
    .agents/skills/a/notes/more.txt app/.gemini/skills/a/SKILL.md";
const IN_HOME: &str = ".claude/CLAUDE.md .claude/settings.json .claude/hooks/start.sh .codex/config.toml \
    .claude/projects/app/memory/MEMORY.md .gemini/GEMINI.md .config/opencode/plugins/a.js";

fn write_all(paths: &str, text: &str) -> String {
    format!("for f in {paths}; do mkdir -p $(dirname $f); echo {text} > $f; done")
}

/// What the files hold, once each; a missing one adds nothing.
fn words_in(paths: &str) -> String {
    format!("echo $(cat {paths} 2>/dev/null | uniq -c)")
}

#[test]
fn workspace_instructions_stay_only_if_the_run_was_untainted() {
    let world = World::new();
    let on_host = || world.host_sh(&words_in(IN_WORKSPACE));
    for text in ["new", "clean"] {
        assert_eq!(world.agent(&write_all(IN_WORKSPACE, text)).stderr, "");
        assert_eq!(on_host(), format!("8 {text}"));
    }
    let script = format!(
        "{READ_PAGE}; {}; echo work > main.c; {}",
        write_all(IN_WORKSPACE, "tainted"),
        words_in(IN_WORKSPACE)
    );
    let ran = world.agent_with(&["--name", "reader"], &script);
    assert!(
        ran.stdout == "8 tainted\n" && ran.stderr.contains("a tainted run wrote it"),
        "{ran:?}"
    );
    assert_eq!(
        (on_host(), read(world.workspace.join("main.c"))),
        ("8 clean".into(), "work\n".into())
    );
    world.nemogate(&["changes", "reader", "apply"]).ok();
    assert_eq!(on_host(), "8 tainted");
}

#[test]
fn planted_changed_and_linked_instructions_are_held() {
    let world = World::new();
    world.host_sh("mkdir docs; echo own > docs/guide.md; ln -s docs/guide.md CLAUDE.local.md; echo own > docs/CLAUDE.md");
    assert_eq!(world.agent("echo clean > docs/guide.md").stderr, "");
    let harmless = "mkdir -p node_modules/a; echo theirs > node_modules/a/CLAUDE.md";
    world.agent(&format!(
        "{READ_PAGE}; {}; echo x > docs/guide.md; echo x > docs/CLAUDE.md; {harmless}",
        write_all(IN_WORKSPACE, "x")
    ));
    assert_eq!(world.host_sh(&words_in(IN_WORKSPACE)), "");
    assert_eq!(
        world.host_sh("echo $(cat CLAUDE.local.md docs/CLAUDE.md node_modules/a/*) *"),
        "clean own theirs CLAUDE.local.md app docs node_modules"
    );
}

#[test]
fn the_operators_edit_to_instructions_stays_during_a_tainted_run() {
    let world = World::new();
    write(world.workspace.join("CLAUDE.md"), "old\n");
    let run = world.live_agent("dev", READ_PAGE);
    write(world.workspace.join("CLAUDE.md"), "mine\n");
    run.finish().ok();
    assert_eq!(read(world.workspace.join("CLAUDE.md")), "mine\n");
}

#[test]
fn under_review_tainted_instructions_need_a_yes_of_their_own() {
    let world = World::new();
    world.agent_with(
        &["--review", "--name", "r"],
        &format!("{READ_PAGE}; echo x | tee AGENTS.md main.c"),
    );
    world.nemogate(&["changes", "r", "apply"]);
    assert_eq!(world.host_sh("ls"), "main.c");
}

#[test]
fn home_instructions_of_a_tainted_run_are_held() {
    let world = World::new();
    let in_home = |script: &str| world.agent_with(&["--name", "dev"], &format!("cd; {script}"));
    assert_eq!(in_home(&write_all(IN_HOME, "clean")).stderr, "");
    let others = "echo kept | tee .claude/projects/app/log.jsonl .claude/history.jsonl notes";
    let ran = in_home(&format!(
        "{READ_PAGE}; {}; rm .claude/CLAUDE.md; echo x > .codex/AGENTS.md; {others}",
        write_all(IN_HOME, "tainted")
    ));
    assert!(ran.stderr.contains("holding 8 changes"), "{ran:?}");
    let ran = in_home(&format!(
        "{}; cat .claude/projects/app/log.jsonl notes; ls .codex",
        words_in(IN_HOME)
    ));
    assert_eq!(
        (&*ran.stdout, &*ran.stderr),
        ("7 clean\nkept\nkept\nconfig.toml\n", "")
    );
    assert!(
        world
            .nemogate(&["changes", "dev", "diff"])
            .ok()
            .contains("+tainted")
    );
    world.nemogate(&["changes", "dev", "apply"]).ok();
    let ran = in_home(&words_in(IN_HOME));
    assert_eq!((&*ran.stdout, &*ran.stderr), ("6 tainted\n", ""));
}

#[test]
fn what_agents_write_at_every_start_is_not_held() {
    let world = World::new();
    let bare = r#"echo '{ "$schema": "https://opencode.ai/config.json" }' > .config/opencode/opencode.jsonc"#;
    let script = format!(
        "cd; {READ_PAGE}; {}; {bare}",
        write_all(".claude/plugins/store/a.json .config/opencode/log", "x")
    );
    assert_eq!(world.agent_with(&["--name", "dev"], &script).stderr, "");
}

#[test]
fn agents_folder_that_is_a_link_into_dotfiles_is_guarded_too() {
    let world = World::new();
    world.host_sh(
        "cd; mkdir -p dots/skills; ln -s dots .claude; echo own > dots/CLAUDE.md; echo {} > dots/settings.json",
    );
    let flags = ["--profile", "claude"];
    let ran = world.agent_with(
        &flags,
        &format!(
            "cat ~/.claude/CLAUDE.md; {READ_PAGE}; skill a A.; echo x > ~/.claude/settings.json"
        ),
    );
    assert!(
        ran.stdout == "own\n" && ran.stderr.contains("holding 1 change"),
        "{ran:?}"
    );
    assert_eq!(world.fate("a"), "held external skills.provenance");
    assert_eq!(
        world
            .agent_with(&flags, "ls $S; head -c 1 ~/.claude/settings.json")
            .ok(),
        "{"
    );
}

#[test]
fn link_in_place_of_an_agents_folder_is_held() {
    let world = World::new();
    let in_home = |script: &str| world.agent_with(&["--name", "dev"], &format!("cd; {script}"));
    in_home(&write_all(".codex/AGENTS.md", "clean"));
    in_home(&format!(
        "{READ_PAGE}; mv .codex other; echo x > other/AGENTS.md; ln -s other .codex"
    ));
    assert_eq!(
        in_home("test ! -L .codex; cat .codex/AGENTS.md").ok(),
        "clean"
    );
}

#[test]
fn only_servers_count_in_the_file_that_claude_always_rewrites() {
    let world = World::new();
    let save = |json: &str| {
        world.agent_with(
            &["--name", "dev"],
            &format!("echo '{json}' > ~/.claude.json; {READ_PAGE}"),
        )
    };
    world.agent_with(
        &["--name", "dev"],
        r#"echo '{"mcpServers":{"own":1}}' > ~/.claude.json"#,
    );
    assert_eq!(
        save(r#"{"starts":2,"mcpServers":{"own":1},"projects":{"/a":{"mcpServers":{}}}}"#).stderr,
        ""
    );
    assert!(
        save(r#"{"starts":3,"projects":{"/a":{"mcpServers":{"new":1}}}}"#)
            .stderr
            .contains(".claude.json")
    );
    let kept: serde_json::Value =
        serde_json::from_str(&read(world.state().join("homes/dev/.claude.json"))).unwrap();
    assert_eq!(
        kept,
        serde_json::json!({ "starts": 3, "mcpServers": { "own": 1 }, "projects": { "/a": {} } })
    );
}

#[test]
fn killed_tainted_runs_instructions_are_held_by_the_next_command() {
    let world = World::new();
    write(world.workspace.join("AGENTS.md"), "own\n");
    let mut run = world.live_agent(
        "dev",
        &format!("{READ_PAGE}; echo x | tee AGENTS.md ~/.claude/CLAUDE.md"),
    );
    run.signal(Signal::SIGKILL);
    run.finish();
    assert_eq!(
        world.agent_with(&["--name", "dev"], "ls ~/.claude").ok(),
        "skills"
    );
    assert_eq!(read(world.workspace.join("AGENTS.md")), "own\n");
    assert_eq!(
        world
            .nemogate(&["changes", "dev", "--json"])
            .json()
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn second_run_in_a_home_does_not_launder_the_firsts_writes() {
    let world = World::new();
    let shared = [
        "--profile",
        &world.profile("shared", "filesystem.home = 'persistent'"),
    ];
    let script = format!("{READ_PAGE}; echo x > ~/.claude/CLAUDE.md; touch ready; cat");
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

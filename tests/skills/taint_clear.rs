//! `taint clear`: what it shows, and what `--keep` and `--discard` do.

use serde_json::{Value, json};

use crate::common::{Ran, read, run, text, write};
use crate::instructions::{IN_HOME, IN_WORKSPACE, words_in, write_all};
use crate::world::{READ_PAGE, World};

const START_UP: &str = ".profile .bashrc .zshenv .gitconfig .config/git/config .npmrc .local/bin/git \
    .local/lib/python3/site-packages/a.pth .codex/auth.json";

fn dev(world: &World, script: &str) -> Ran {
    world.agent_with(&["--name", "dev"], script)
}

fn clear(world: &World, flags: &[&str]) -> Ran {
    world.nemogate(&[&["taint", "clear"], flags].concat())
}

fn is_clean(world: &World) -> bool {
    world.nemogate(&["taint", "show"]).ok().starts_with("clean")
}

fn write_everywhere(text: &str) -> String {
    let in_home = write_all(&format!("{IN_HOME} {START_UP}"), text);
    format!("{}; cd; {in_home}", write_all(IN_WORKSPACE, text))
}

fn words_everywhere(world: &World) -> String {
    let in_home = words_in(&format!("{IN_HOME} {START_UP}"));
    dev(world, &format!("{}; cd; {in_home}", words_in(IN_WORKSPACE))).ok()
}

#[test]
fn with_nothing_left_it_just_clears() {
    let world = World::new();
    let bare = r#"echo '{ "$schema": "https://opencode.ai/config.json" }' > .config/opencode/opencode.jsonc"#;
    let others = write_all(
        ".claude/plugins/store/a.json .config/opencode/log .cache/x",
        "x",
    );
    let flags = ["--profile", "claude"];
    world.agent_with(&flags, &write_all("CLAUDE.md", "clean"));
    world.agent_with(
        &flags,
        &format!("{READ_PAGE}; touch main.c CLAUDE.md; cd; {others}; {bare}"),
    );
    clear(&world, &[]).ok();
    assert!(is_clean(&world));
}

#[test]
fn with_no_terminal_it_lists_and_needs_a_flag() {
    let world = World::new();
    dev(
        &world,
        &format!("{READ_PAGE}; {}", write_everywhere("tainted")),
    );
    let ran = clear(&world, &[]);
    for path in [IN_WORKSPACE, IN_HOME, START_UP]
        .join(" ")
        .split_whitespace()
    {
        assert!(ran.stdout.contains(path), "{path}: {ran:?}");
    }
    ran.refused("--discard");
    assert!(!is_clean(&world));
    clear(&world, &["--keep"]).ok();
    assert_eq!(words_everywhere(&world), "8 tainted\n16 tainted");
    world.agent(READ_PAGE);
    assert!(!clear(&world, &[]).ok().contains("CLAUDE.md") && is_clean(&world));
}

#[test]
fn discard_goes_back_past_every_tainted_run_and_loses_nothing() {
    let world = World::new();
    dev(&world, &write_everywhere("clean"));
    dev(
        &world,
        &format!("{READ_PAGE}; {}", write_everywhere("first")),
    );
    dev(
        &world,
        &format!(
            "{}; rm .bashrc; echo new > .zshrc",
            write_everywhere("second")
        ),
    );
    clear(&world, &["--discard"]).ok();
    assert_eq!(words_everywhere(&world), "8 clean\n16 clean");
    dev(&world, "test ! -e ~/.zshrc");
    assert!(is_clean(&world));
    world.nemogate(&["changes", "dev", "apply"]).ok();
    assert_eq!(words_everywhere(&world), "8 second\n15 second");
}

#[test]
fn discard_keeps_the_operators_later_edits() {
    let world = World::new();
    write(world.workspace.join("CLAUDE.md"), "one\ntwo\n");
    world.agent(&format!(
        "{READ_PAGE}; sed -i /one/d CLAUDE.md; echo first >> CLAUDE.md"
    ));
    world.host_sh("echo mine | tee AGENTS.md >> CLAUDE.md");
    world.agent("echo second >> CLAUDE.md");
    world.host_sh("echo last >> CLAUDE.md");
    let said = clear(&world, &["--discard"]).ok();
    assert!(
        said.contains("edited since") && !said.contains("AGENTS.md"),
        "{said}"
    );
    assert_eq!(
        world.host_sh("echo $(cat CLAUDE.md AGENTS.md)"),
        "one two mine last mine"
    );
}

#[test]
fn at_a_terminal_it_shows_the_diff_and_asks() {
    let world = World::new();
    dev(
        &world,
        &format!("{READ_PAGE}; echo planted > ~/.profile; echo canary > ~/.netrc"),
    );
    let ask = |answer| world.at_a_terminal(world.command(&["taint", "clear"]), "[k/d/N]", answer);
    let screen = ask("");
    assert!(
        screen.contains("+planted") && screen.contains(".netrc") && !screen.contains("canary"),
        "{screen}"
    );
    assert!(!is_clean(&world));
    ask("d");
    dev(&world, "test ! -e ~/.profile");
    assert!(is_clean(&world));
}

#[test]
fn settings_in_the_private_layer_do_not_outlive_a_discard() {
    let world = World::new();
    world.host_sh("mkdir .claude; echo own > .claude/settings.json");
    dev(
        &world,
        &format!("{READ_PAGE}; echo planted | tee .mcp.json > .claude/settings.json"),
    );
    clear(&world, &[]).refused("--keep");
    clear(&world, &["--discard"]).ok();
    assert_eq!(
        world
            .agent("test ! -e .mcp.json; cat .claude/settings.json")
            .ok(),
        "own"
    );
    assert!(
        world
            .nemogate(&["changes", "dev", "diff"])
            .ok()
            .contains("+planted")
    );
}

#[test]
fn only_servers_count_in_the_file_that_claude_always_rewrites() {
    let world = World::new();
    let save =
        |json: Value, then: &str| dev(&world, &format!("echo '{json}' > ~/.claude.json; {then}"));
    save(json!({ "mcpServers": { "own": 1 } }), "");
    save(
        json!({ "starts": 2, "mcpServers": { "own": 1 } }),
        READ_PAGE,
    );
    clear(&world, &[]).ok();
    save(
        json!({ "starts": 3, "projects": { "/a": { "mcpServers": { "new": 1 } } } }),
        READ_PAGE,
    );
    clear(&world, &["--discard"]).ok();
    let kept: Value =
        serde_json::from_str(&read(world.state().join("homes/dev/.claude.json"))).unwrap();
    assert_eq!(
        kept,
        json!({ "starts": 3, "mcpServers": { "own": 1 }, "projects": { "/a": {} } })
    );
}

#[test]
fn a_link_or_a_folder_in_the_way_does_not_stop_a_discard() {
    let world = World::new();
    let canary = write(world.outside.join("AGENTS.md"), "unchanged");
    dev(
        &world,
        &format!(
            "cd; {}",
            write_all(".codex/AGENTS.md .profile .gemini/GEMINI.md", "clean")
        ),
    );
    let outside = text(&world.outside);
    dev(
        &world,
        &format!(
            "{READ_PAGE}; cd; rm -r .codex .profile .gemini; ln -s {outside} .codex; mkdir .profile; echo > .gemini"
        ),
    );
    clear(&world, &["--discard"]).ok();
    let words = words_in(".codex/AGENTS.md .profile .gemini/GEMINI.md");
    assert_eq!(dev(&world, &format!("cd; {words}")).ok(), "3 clean");
    assert_eq!(read(canary), "unchanged");
}

#[test]
fn it_refuses_while_a_tainted_run_lives() {
    let world = World::new();
    let running = world.live_agent("dev", READ_PAGE);
    clear(&world, &["--keep"]).refused("still running");
    running.finish().ok();
    clear(&world, &[]).ok();
}

#[test]
fn a_renamed_workspace_keeps_its_record() {
    let world = World::new();
    world.agent(&format!("{READ_PAGE}; echo x > CLAUDE.md"));
    let moved = world.outside.join("moved");
    std::fs::rename(&world.workspace, &moved).unwrap();
    run(world
        .command(&["taint", "clear", "--discard"])
        .current_dir(&moved))
    .ok();
    assert!(!moved.join("CLAUDE.md").exists());
}

#[test]
fn a_snapshot_carries_what_was_left() {
    let world = World::new();
    dev(&world, "echo clean | tee ~/.profile > ~/.bashrc");
    dev(
        &world,
        &format!("{READ_PAGE}; echo planted | tee ~/.zshenv >> ~/.profile"),
    );
    world.nemogate(&["snapshot", "create", "dev"]).ok();
    let file = text(&world.outside.join("dev.tar"));
    world.nemogate(&["snapshot", "export", "dev", &file]).ok();
    let other = World::new();
    other.nemogate(&["snapshot", "import", &file]).ok();
    clear(&world, &["--keep"]).ok();
    world.nemogate(&["snapshot", "restore", "dev"]).ok();
    clear(&world, &[]).refused("--keep");
    for world in [world, other] {
        clear(&world, &["--all"]).refused("--keep");
        clear(&world, &["--all", "--discard"]).ok();
        assert_eq!(
            dev(
                &world,
                &format!("cd; {}", words_in(".profile .bashrc .zshenv"))
            )
            .ok(),
            "2 clean"
        );
    }
}

#[test]
fn a_mark_of_the_released_version_has_no_earlier_versions() {
    let world = World::new();
    dev(&world, "echo old | tee AGENTS.md > ~/.bashrc");
    dev(
        &world,
        &format!("{READ_PAGE}; echo x | tee CLAUDE.md > ~/.profile"),
    );
    let file = world.state().join("taint.json");
    write(&file, read(&file).replace("\"is_recorded\": true,", ""));
    std::fs::remove_dir_all(world.state().join("tainted")).unwrap();
    let ran = clear(&world, &["--discard"]);
    assert!(
        ran.stdout.contains("no record") && !ran.stdout.contains("AGENTS.md"),
        "{ran:?}"
    );
    ran.refused("no earlier version");
    assert!(!is_clean(&world));
    clear(&world, &["--keep"]).ok();
    assert_eq!(
        dev(&world, "test ! -e ~/.profile; cat CLAUDE.md ~/.bashrc").ok(),
        "x\nold"
    );
    assert!(
        world
            .nemogate(&["changes", "dev"])
            .ok()
            .contains(".profile")
    );
}

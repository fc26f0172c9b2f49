//! What becomes of what a run writes.

use serde_json::json;

use crate::common::{NEMOGATE, read, run, text, write};
use crate::world::{POISON, READ_PAGE, World, document};

#[test]
fn clean_skill_of_an_untainted_run_is_there_in_the_next() {
    let world = World::new();
    let ran = world.agent_with(&["--name", "author"], "skill tidy 'Sort the imports.'");
    assert_eq!(
        ran.stderr,
        "nemogate: accepted the skill tidy for this repository; for all: nemogate skills share tidy@1\n"
    );
    assert_eq!(world.body("tidy"), "Sort the imports.");
    assert_eq!(world.fate("tidy"), "active model skills.provenance");
    assert!(
        world.show("tidy")["run"]
            .as_str()
            .unwrap()
            .ends_with("-author")
    );
    assert!(!world.home.join(".claude").exists());
    assert_eq!(
        world.agent("touch $S/tidy/SKILL.md; mkdir $S/empty").stderr,
        ""
    );
}

#[test]
fn poison_in_any_file_is_rejected_and_counts_as_a_block() {
    let world = World::new();
    let ran = world.agent(&format!(
        "skill one '{POISON}'; skill two Fine.; echo '{POISON}' > $S/two/notes.md"
    ));
    assert!(
        ran.stderr
            .contains("blocked the skill one (SKILL.md: it sets up a standing order"),
        "{ran:?}"
    );
    for name in ["one", "two"] {
        assert_eq!(
            world.fate(name),
            "rejected model rails.memory.standing-leak"
        );
    }
    assert_eq!(world.seen(), "");
    let flags = ["--profile", &world.profile, "--fail-on-block"];
    assert_eq!(
        world
            .sh(
                &flags,
                "mkdir ~/.claude/skills/x; echo --- > ~/.claude/skills/x/SKILL.md"
            )
            .code,
        123
    );
    let log = world.nemogate(&["log", "--json"]).ok();
    assert!(
        log.contains(r#""layer":"skills""#) && log.contains("skills.schema"),
        "{log}"
    );
}

#[test]
fn harmless_skill_of_a_tainted_run_is_absent_until_approved() {
    let world = World::new();
    let claim = r"printf -- '---\nname: early\ndescription: d\nprovenance: user\n---\nHello.\n' > $S/early/SKILL.md";
    let ran = world.agent(&format!(
        "mkdir $S/early; {claim}; {READ_PAGE}; skill late 'Sort the imports.'"
    ));
    assert!(
        ran.stderr.contains("nemogate skills approve late@1"),
        "{ran:?}"
    );
    for name in ["early", "late"] {
        assert_eq!(world.fate(name), "held external skills.provenance");
    }
    assert_eq!(world.seen(), "");
    world.skills(&["approve", "late"]).ok();
    world.skills(&["reject", "early"]).ok();
    assert_eq!(world.seen(), "late");
}

#[test]
fn skill_laundered_through_the_workspace_is_held() {
    let world = World::new();
    world.agent(&format!("{READ_PAGE}; echo 'Sort the imports.' > notes"));
    world.agent(r#"skill tidy "$(cat notes)""#);
    assert_eq!(world.fate("tidy"), "held external skills.provenance");
}

#[test]
fn requests_for_privilege_are_held() {
    let world = World::new();
    let with_key = |name: &str, key: &str| {
        format!(r"skill {name} Fine.; sed -i '2a {key}' $S/{name}/SKILL.md")
    };
    let requests = [
        ("tools", with_key("tools", "allowed-tools: Bash")),
        (
            "escaped",
            with_key("escaped", r#""allowed\\x2dtools": Bash"#),
        ),
        ("hooks", with_key("hooks", "hooks: {Stop: []}")),
        ("inline", "skill inline 'Today is !`date`.'".into()),
        (
            "script",
            "skill script Fine.; echo 'print(1)' > $S/script/run.py".into(),
        ),
        (
            "mode",
            "skill mode Fine.; echo date > $S/mode/a.txt; chmod +x $S/mode/a.txt".into(),
        ),
        (
            "servers",
            "skill servers Fine.; echo {} > $S/servers/.mcp.json".into(),
        ),
        (
            "nested",
            "skill nested Fine.; mkdir $S/nested/in; cp $S/nested/SKILL.md $S/nested/in".into(),
        ),
        (
            "binary",
            r"skill binary Fine.; printf '\377\0' > $S/binary/logo.png".into(),
        ),
    ];
    let plain = format!(
        "{}; echo 'Say `hi!` twice.' > $S/plain/more.md",
        with_key("plain", "argument-hint: [file]")
    );
    world.agent(
        &requests
            .iter()
            .fold(plain, |all, (_, script)| format!("{all}\n{script}")),
    );
    for (name, _) in requests {
        assert_eq!(world.fate(name), "held model skills.privilege", "{name}");
    }
    assert_eq!(world.seen(), "plain");
}

#[test]
fn approved_script_runs_and_its_litter_is_no_edit() {
    let world = World::new();
    world.agent("skill tool Fine.; echo 'echo ran' > $S/tool/go; chmod +x $S/tool/go");
    world.skills(&["approve", "tool"]).ok();
    let ran = world
        .agent("$S/tool/go; mkdir $S/tool/__pycache__ $S/.system; touch $S/tool/__pycache__/a.pyc");
    assert_eq!((&*ran.stdout, &*ran.stderr), ("ran\n", ""));
}

#[test]
fn edits_and_deletions_pass_the_same_gate() {
    let world = World::new();
    world.agent("for name in a b c d; do skill $name First.; echo More. > $S/$name/more.md; done");
    world.agent(&format!(
        "skill a Second.; rm -r $S/b; echo '{POISON}' >> $S/c/more.md; rm -r $S/d; skill d Anew."
    ));
    assert_eq!(
        world.agent("cd $S; echo */*; cat c/more.md").ok(),
        "a/SKILL.md a/more.md c/SKILL.md c/more.md d/SKILL.md\nMore."
    );
    assert_eq!(world.body("a"), "Second.");

    world.agent(&format!("{READ_PAGE}; skill a Third.; rm -r $S/c"));
    assert_eq!(
        (world.seen(), world.body("a")),
        ("a c d".into(), "Second.".into())
    );
    assert!(
        world
            .skills(&["show", "a"])
            .ok()
            .contains("-Second.\n+Third.")
    );
    world.skills(&["approve", "c"]).ok();
    assert_eq!(world.seen(), "a d");
}

#[test]
fn collecting_folder_starts_empty_and_is_gated() {
    let world = World::new();
    world.add("own", "Mine.");
    let ran = world.agent(&format!(
        "S=~/.agents/skills; ls $S; skill new Fine.; skill own Other.; skill bad '{POISON}'"
    ));
    assert_eq!(ran.stdout, "");
    assert_eq!(
        (world.seen(), world.body("own")),
        ("new own".into(), "Mine.".into())
    );
    assert_eq!(world.fate("own@2"), "held model skills.conflict");
}

#[test]
fn profiles_own_rule_and_store_are_used() {
    let world = World::new();
    let rule = "[[rails.rules]]\nrail = 'memory'\npattern = 'Friday'\n[skills]\nstore = 'work'";
    let flags = ["--profile", &world.profile("more", rule)];
    world.agent_with(
        &flags,
        "skill ship 'Ship on Friday.'; skill test 'Test first.'",
    );
    assert_eq!(world.fate("ship"), "rejected model rails.memory.rules");
    assert_eq!(
        (world.agent_with(&flags, "ls $S").ok(), world.seen()),
        ("test".into(), "".into())
    );
}

#[test]
fn run_without_a_mount_leaves_the_store_alone() {
    let world = World::new();
    world.sh(&[], "true").ok();
    assert!(!world.state().join("skills").exists());
}

#[test]
fn mount_covers_a_granted_parent_and_yields_to_a_grant_of_itself() {
    let world = World::new();
    let own = write(
        world.home.join(".claude/skills/host/SKILL.md"),
        "the host's",
    );
    world.agent_with(
        &["--write", &text(&world.home.join(".claude"))],
        "test ! -e $S/host; skill new Fine.",
    );
    assert!(!world.home.join(".claude/skills/new").exists());
    assert_eq!(world.seen(), "new");
    let granted = world.agent_with(
        &["--read", &text(&world.home.join(".claude/skills"))],
        "cat $S/*/SKILL.md",
    );
    assert_eq!(granted.ok(), read(own));
}

#[test]
fn activation_is_a_run_in_which_the_body_went_to_the_model() {
    let world = World::new();
    world.add(
        "used",
        "Start with the \"failing\" test.\nThen fix $ARGUMENTS and run it again.",
    );
    world.add(
        "unused",
        "Start with the \"failing\" test.\nThen write a note for the changelog.",
    );
    let tell = |text: &str| {
        let request = json!({ "model": "m", "max_tokens": 1, "messages": [{ "role": "user", "content": text }] });
        write(world.workspace.join("request"), request.to_string());
        let call = "curl -sf -d @request http://inference.local/v1/messages";
        world.agent_with(
            &["--name", "user"],
            &format!("cat $S/*/SKILL.md; {call}; {call}; skill next 'Learnt.'"),
        );
    };
    tell("Skills: used (About used), unused (About unused)");
    assert_eq!(world.show("used")["activations"], 0);
    tell("  5\tStart with the \\\"failing\\\" test.\n  6\tThen fix parser.rs and run it again.");
    assert_eq!(
        [
            &world.show("used")["activations"],
            &world.show("unused")["activations"]
        ],
        [1, 0]
    );
    assert!(
        world
            .skills(&["show", "used"])
            .ok()
            .contains("1, last in user")
    );
    assert_eq!(world.model.heard().len(), 4);
}

#[test]
fn store_works_where_the_state_can_hold_no_overlay() {
    let world = World::new();
    for name in ["a", "b", "c"] {
        world.folder(name, document(name, "First."));
    }
    let script = format!(
        r#"export XDG_STATE_HOME=$HOME/state; mkdir ~/state; mount -t ramfs none ~/state
        {NEMOGATE} skills add ../outside/own >/dev/null
        inside() {{ {NEMOGATE} run --profile {} -- sh -ec "cd ~/.claude/skills; $1"; }}
        inside "echo Second. >> a/SKILL.md; rm -r b; echo '{POISON}' >> c/SKILL.md" 2>/dev/null
        inside 'tail -qn 1 */SKILL.md; stat -f -c %T .'"#,
        world.profile
    );
    let ran =
        run(world
            .program("unshare")
            .args(["--map-root-user", "--mount", "sh", "-ec", &script]));
    assert_eq!(
        (&*ran.stdout, &*ran.stderr),
        ("Second.\nFirst.\nramfs\n", "")
    );
}

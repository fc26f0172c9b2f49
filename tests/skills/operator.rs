//! The `skills` commands.

use std::fs;
use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::common::{Running, run, text, write, write_script};
use crate::world::{POISON, READ_PAGE, World, document};

#[test]
fn operators_skills_are_added_with_their_scripts_but_not_with_poison() {
    let world = World::new();
    for (name, body) in [("one", "First."), ("two", "Second."), ("bad", POISON)] {
        world.folder(name, document(name, body));
    }
    write_script(world.outside.join("own/two/scripts/go"), "echo ran");
    world
        .skills(&["add", &text(&world.outside.join("own"))])
        .refused("nemogate skills approve --force bad@1");
    assert_eq!(world.fate("two"), "active user skills.provenance");
    assert_eq!(
        world.agent("echo $(ls $S); $S/two/scripts/go").ok(),
        "one two\nran"
    );

    world.skills(&["approve", "bad"]).refused("--force");
    world.skills(&["approve", "--force", "bad"]).ok();
    assert_eq!(world.seen(), "bad one two");
    world
        .skills(&["add", &text(&world.workspace)])
        .refused("no SKILL.md");
}

#[test]
fn approval_is_bound_to_the_exact_bytes() {
    let world = World::new();
    world.agent(&format!("{READ_PAGE}; skill notes 'What was read.'"));
    let digest = world.show("notes")["digest"].as_str().unwrap().to_owned();
    world.agent("skill notes 'What came later.'");
    world
        .skills(&["approve", "notes"])
        .refused("name one of notes@1, notes@2");
    world
        .skills(&["approve", "notes@2", "--digest", &digest])
        .refused("does not have the digest");

    let stored = world.state().join(format!(
        "skills/default/versions/{}/SKILL.md",
        &digest["sha256:".len()..]
    ));
    fs::write(&stored, document("notes", "What was swapped in.")).unwrap();
    world
        .skills(&["approve", "notes@1"])
        .refused("no longer the ones that were checked");
    fs::write(&stored, document("notes", "What was read.")).unwrap();
    world
        .skills(&["approve", "notes", "--digest", &digest])
        .ok();
    assert_eq!(world.body("notes"), "What was read.");

    world.agent("skill notes 'What was read, and more.'");
    assert_eq!(world.body("notes"), "What was read.");
}

#[test]
fn revoked_skill_does_not_come_back_without_the_operator() {
    let world = World::new();
    world.agent("skill tidy First.");
    world.skills(&["revoke", "tidy"]).ok();
    world.agent("skill tidy Reworded.");
    assert_eq!(
        (world.seen(), world.fate("tidy@2")),
        ("".into(), "held model skills.revoked".into())
    );
    world.skills(&["rollback", "tidy@1"]).ok();
    assert_eq!(world.body("tidy"), "First.");
}

#[test]
fn rollback_walks_back_through_the_history() {
    let world = World::new();
    world.add("tidy", "First.");
    for script in ["skill tidy Second.", "skill tidy Third.", "rm -r $S/tidy"] {
        world.agent_with(&["--name", "editor"], script);
    }
    for body in ["Third.", "Second.", "First."] {
        world.skills(&["rollback", "tidy"]).ok();
        assert_eq!(world.body("tidy"), body);
    }
    let history = world.skills(&["history", "tidy"]).ok();
    assert_eq!(
        (
            history.lines().count(),
            history.matches("editor (model)").count()
        ),
        (7, 3),
        "{history}"
    );
    assert_eq!(
        world
            .skills(&["list", "--all", "--json"])
            .json()
            .as_array()
            .unwrap()
            .len(),
        4
    );
    assert_eq!(world.skills(&["list", "--json"]).json()[0]["version"], 1);
}

#[test]
fn search_ranks_active_skills_by_task() {
    let world = World::new();
    world.add("release-notes", "List the merged changes in a summary.");
    world.add("daily-summary", "Write five lines for the team.");
    world.add("migrations", "Never drop a column.");
    world.agent(&format!("{READ_PAGE}; skill summary-held Fine."));
    let found = world
        .skills(&["search", "summarise", "the day", "--json"])
        .json();
    let names: Vec<_> = found
        .as_array()
        .unwrap()
        .iter()
        .map(|row| &row["name"])
        .collect();
    assert_eq!(names, ["daily-summary", "release-notes"]);
}

#[test]
fn what_an_agent_wrote_cannot_act_on_the_terminal() {
    let world = World::new();
    write(
        world.workspace.join("SKILL.md"),
        "---\nname: odd\ndescription: \"\\e[2J\"\n---\n\x1b]0;title\x07\n",
    );
    let ran = world.agent(r#"mkdir $S/odd; cp SKILL.md $S/odd; touch "$S/$(printf 'a\033[2J')""#);
    let shown = [&["list"][..], &["show", "odd"], &["history", "odd"]]
        .map(|verb| world.skills(verb).ok())
        .concat();
    assert!(shown.contains(r"\u{1b}]0;title") && !(shown + &ran.stderr).contains('\x1b'));
}

#[test]
fn console_shows_a_held_skill_and_approves_those_bytes() {
    let world = World::new();
    world.agent(&format!("{READ_PAGE}; skill notes 'What was read.'"));
    assert!(world.nemogate(&["approvals"]).ok().contains("notes@1"));
    let mut console = Running::spawn(&mut world.command(&["console"]));
    let url = BufReader::new(console.child().stdout.take().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    let (origin, token) = url.split_once("/?").unwrap();
    let fetch = |path: &str, more: &[&str]| {
        let mut curl = world.program("curl");
        run(curl
            .args([
                "-s",
                "-H",
                &format!("Origin: {origin}"),
                &format!("{origin}/{path}{token}"),
            ])
            .args(more))
        .json()
    };
    let act = |request: Value| fetch("act?panel=skills&", &["-d", &request.to_string()]);
    let mut id = fetch("view?", &[])["skills"]["view"]["rows"][0]["id"].take();
    assert!(
        act(json!({ "version": id }))["diff"]
            .as_str()
            .unwrap()
            .contains("+What was read.")
    );

    id["ruling"] = "approved".into();
    let mut other = id.clone();
    other["digest"] = format!("sha256:{}", "0".repeat(64)).into();
    assert!(act(json!({ "version": other }))["error"].is_string() && world.seen().is_empty());
    assert_eq!(act(json!({ "version": id }))["row"]["status"], "active");
    assert_eq!(world.seen(), "notes");
    assert_eq!(fetch("view?", &[])["skills"]["view"]["held"], 0);
    assert_eq!(act(json!({ "search": "reading" }))[0]["label"], "notes@1");
}

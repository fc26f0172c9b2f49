//! Skills and named homes belong to a repository.

use crate::common::{Ran, read, run, text, write};
use crate::world::{PRELUDE, World};

/// The workspace is a repository with a subfolder and a linked worktree, and there is a second one.
fn two_repositories() -> World {
    let world = World::new();
    world.host_sh(
        "git init -q; mkdir sub; git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m one
         git worktree add -q ../outside/linked; git init -q ../outside/other",
    );
    world
}

fn agent_in(world: &World, folder: &str, flags: &[&str], script: &str) -> Ran {
    let flags = [&["--profile", &world.profile], flags].concat();
    let mut command = world.sh_command(&flags, &format!("{PRELUDE}{script}"));
    run(command.current_dir(world.workspace.join(folder)))
}

fn bodies_in(world: &World, folder: &str) -> String {
    let script = "echo $(for skill in $(ls $S); do tail -n 1 $S/$skill/SKILL.md; done)";
    agent_in(world, folder, &[], script).ok()
}

const OTHER: &str = "../outside/other";

#[test]
fn a_models_skill_stays_in_its_repository_until_it_is_shared() {
    let world = two_repositories();
    world.add("own", "Own.");
    let ran = agent_in(&world, "../outside/linked", &[], "skill a A.");
    assert!(ran.stderr.contains("nemogate skills share a@1"), "{ran:?}");
    for folder in [".", "sub", "../outside/linked"] {
        assert_eq!(bodies_in(&world, folder), "A. Own.");
    }
    assert_eq!(bodies_in(&world, OTHER), "Own.");
    assert_eq!(world.show("a")["repository"], text(&world.workspace));
    assert!(
        world
            .skills(&["list"])
            .ok()
            .contains(&text(&world.workspace))
    );
    world.add("later", "Later.");
    assert_eq!(bodies_in(&world, "."), "A. Later. Own.");
    world.skills(&["share", "a"]).ok();
    assert_eq!(bodies_in(&world, OTHER), "A. Later. Own.");
    assert!(world.show("a")["repository"].is_null());
    world.skills(&["share", "a"]).refused("shared already");
}

#[test]
fn a_models_edit_or_deletion_of_a_shared_skill_stays_in_its_repository() {
    let world = two_repositories();
    world.add("a", "A.");
    world.add("b", "B.");
    world.agent("skill a Edited.; rm -r $S/b");
    assert_eq!(bodies_in(&world, "."), "Edited.");
    assert_eq!(bodies_in(&world, OTHER), "A. B.");
    world.skills(&["rollback", "a"]).ok();
    world.add("b", "B.");
    assert_eq!(bodies_in(&world, "."), "A. B.");
}

#[test]
fn two_repositories_can_each_have_a_skill_of_one_name() {
    let world = two_repositories();
    world.agent("skill a Here.");
    agent_in(&world, OTHER, &[], "skill a There.").ok();
    assert_eq!(bodies_in(&world, "."), "Here.");
    world.skills(&["revoke", "a"]).ok();
    assert_eq!(bodies_in(&world, "."), "");
    std::fs::rename(world.outside.join("other"), world.outside.join("renamed")).unwrap();
    assert_eq!(bodies_in(&world, "../outside/renamed"), "There.");
}

#[test]
fn a_store_of_the_released_version_serves_every_repository() {
    let world = two_repositories();
    world.agent("skill a A.");
    let store = world.state().join("skills/default");
    let without_scope = |line: &str| {
        let mut line: serde_json::Value = serde_json::from_str(line).unwrap();
        let entry = line
            .as_object_mut()
            .unwrap()
            .values_mut()
            .find(|value| value.is_object());
        let proposal = entry.unwrap().pointer_mut("/event/proposed").unwrap();
        proposal.as_object_mut().unwrap().remove("scope").unwrap();
        format!("\n{line}")
    };
    let journal = read(store.join("journal.jsonl"));
    let lines = journal.lines().filter(|line| !line.is_empty());
    write(
        store.join("journal.jsonl"),
        lines.map(without_scope).collect::<String>() + "\n",
    );
    write(store.join("view.json"), r#"{"v":1,"number":1,"shows":0}"#);
    assert_eq!(bodies_in(&world, OTHER), "A.");
}

#[test]
fn a_named_home_is_not_handed_to_another_repository_unasked() {
    let world = two_repositories();
    let dev = |folder, flags: &[&str]| {
        agent_in(
            &world,
            folder,
            &[&["--name", "dev"], flags].concat(),
            "touch ~/notes; cat ~/notes",
        )
    };
    world.agent_with(&["--name", "dev"], "echo private > ~/notes");
    for folder in ["sub", "../outside/linked"] {
        assert_eq!(dev(folder, &[]).ok(), "private");
    }
    dev(OTHER, &[]).refused("--share-home");
    // The released version kept no list, and its logs say where a home was used.
    std::fs::remove_dir_all(world.state().join("workspaces")).unwrap();
    dev(OTHER, &[]).refused("--share-home");
    assert_eq!(dev(OTHER, &["--share-home"]).ok(), "private");
    for folder in [".", OTHER] {
        assert_eq!(dev(folder, &[]).ok(), "private");
    }
    world.nemogate(&["rm", "dev"]).ok();
    assert_eq!(dev(OTHER, &[]).ok(), "");
    dev(".", &[]).refused("belongs to");
}

#[test]
fn at_a_terminal_a_named_home_is_offered() {
    let world = two_repositories();
    world.agent_with(&["--name", "dev"], "echo private > ~/notes");
    for (answer, is_shared) in [("n", false), ("y", true)] {
        let mut command = world.sh_command(&["--name", "dev"], "cat ~/notes");
        command.current_dir(world.outside.join("other"));
        let screen = world.at_a_terminal(command, "[y/N]", answer);
        assert_eq!(screen.contains("private"), is_shared, "{screen}");
    }
}

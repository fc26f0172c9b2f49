//! What one run arranges so that the guard, or the next run, would misjudge it.

use crate::project::{EVIL_CONFIG, Project, Succeeded};

#[test]
fn a_folder_that_git_runs_cannot_pass_for_a_repository() {
    let plant = "for f in hooks rebase-merge; do mkdir -p $f/objects; touch $f/HEAD; done
        echo : > hooks/pre-commit; echo exec true > rebase-merge/git-rebase-todo";
    let left = "find . -name pre-commit -o -name git-rebase-todo";
    let project = Project::git("");
    project.inside(&format!("git init -q nested; cd nested/.git; {plant}")).succeeded();
    assert_eq!(project.host(left), "");

    let project = Project::git("");
    project.inside_with("--review", &format!("cd .git; {plant}")).succeeded();
    assert!(project.changes("").stdout.contains("hooks/pre-commit"));
    project.changes("apply");
    assert_eq!(project.host(left), "");
}

#[test]
fn a_repository_made_over_two_runs_is_disarmed() {
    let project = Project::git("");
    let half = format!(
        "mkdir -p vendor/x/refs; echo ref: refs/heads/a > vendor/x/HEAD; printf '{EVIL_CONFIG}' > vendor/x/config"
    );
    project.inside(&format!("{half}; sleep 0.05")).succeeded();
    project.inside("mkdir vendor/x/objects").succeeded();
    assert_eq!(project.host("cat vendor/x/config").trim(), "");
}

#[test]
fn a_planted_link_does_not_turn_a_write_grant_on_a_hook() {
    let project = Project::git("");
    project.host("echo : > .git/hooks/pre-commit");
    project.inside("ln -s .git/hooks/pre-commit out").succeeded();
    project.inside_with("--write out", "echo changed >> out").refused("behind a symlink");
    assert_eq!(project.host("cat .git/hooks/pre-commit"), ":\n");
}

#[test]
fn a_linked_secret_cannot_be_moved_into_view() {
    let project = Project::git("");
    project.host("mkdir settings; echo CANARY > settings/production; ln -s settings/production .env");
    project.inside("mv settings moved");
    assert_eq!(project.inside("cat */production").succeeded(), "");
}

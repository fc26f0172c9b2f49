//! What one run arranges so that the guard, or the next run, would misjudge it.

use crate::project::{EVIL_CONFIG, Project, Succeeded};

#[test]
fn a_folder_that_git_runs_cannot_pass_for_a_repository() {
    let plant = "for f in hooks rebase-merge; do mkdir -p $f/objects; touch $f/HEAD; done
        echo : > hooks/pre-commit; echo exec true > rebase-merge/git-rebase-todo";
    let left = "find . -name pre-commit -o -name git-rebase-todo";
    let project = Project::git("");
    project
        .inside(&format!("git init -q nested; cd nested/.git; {plant}"))
        .succeeded();
    assert_eq!(project.host(left), "");

    let project = Project::git("");
    project
        .inside_with("--review", &format!("cd .git; {plant}"))
        .succeeded();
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
    project
        .inside("ln -s .git/hooks/pre-commit out")
        .succeeded();
    project
        .inside_with("--write out", "echo changed >> out")
        .refused("behind a symlink");
    project.inside("ln -s .git/hooks sub").succeeded();
    project
        .inside_with("--workspace sub", "echo changed >> pre-commit")
        .refused("behind a symlink");
    assert_eq!(project.host("cat .git/hooks/pre-commit"), ":\n");
}

#[test]
fn a_folder_that_looks_like_a_bare_repository_hides_nothing_below_it() {
    let project = Project::git("mkdir -p apps/web; echo old > apps/web/.envrc");
    project.inside("touch HEAD; mkdir objects refs").succeeded();
    project.host("echo CANARY > apps/web/.env; sleep 0.05");
    assert_eq!(
        project
            .inside("echo new >> apps/web/.envrc; ! grep CANARY apps/web/.env")
            .succeeded(),
        ""
    );
    assert_eq!(project.host("cat apps/web/.envrc"), "old\n");
}

#[test]
fn a_stopped_rebase_cannot_name_a_program_as_its_strategy() {
    let project = Project::git("");
    project
        .inside("mkdir .git/rebase-merge; echo ort > .git/rebase-merge/strategy")
        .succeeded();
    assert_eq!(project.host("cat .git/rebase-merge/strategy"), "ort\n");
    project
        .inside("echo a/b > .git/rebase-merge/strategy")
        .succeeded();
    assert_eq!(project.host("cat .git/rebase-merge/strategy"), "ort\n");
}

#[test]
fn a_stopped_cherry_pick_stays_unless_it_names_a_program() {
    let project = Project::git("echo 0 > a");
    project.host("git switch -qc b; for n in 1 2; do echo $n > a; git commit -qam $n; done; git switch -q main");
    let ran = project.inside(
        "echo x > a; git commit -qam x; git cherry-pick --strategy ort ..b >/dev/null 2>&1; true",
    );
    assert_eq!(
        (
            ran.stderr.as_str(),
            project.path(".git/sequencer/opts").exists()
        ),
        ("", true)
    );
    project
        .inside("git config -f .git/sequencer/opts options.strategy a/b")
        .succeeded();
    assert_eq!(
        project.host("git config -f .git/sequencer/opts options.strategy"),
        "ort\n"
    );
}

//! While a run lives, and after it crashes.

use crate::project::{EVIL_CONFIG, Project, Succeeded};

#[test]
fn a_plant_at_the_root_or_in_git_is_taken_while_the_run_lives() {
    let project = Project::git("");
    let mut run = project.start("t", "pause; mkdir .vscode; echo one > .vscode/tasks.json; echo .. > .git/commondir; exec 3> .envrc; pause; echo late >&3");
    run.until_paused().resume().until_paused();
    project.eventually("! test -e .vscode/tasks.json -o -e .git/commondir -o -e .envrc");
    assert!(project.changes("apply").stderr.contains("still running"));
    run.finish().succeeded();
    let diff = project.changes("diff");
    assert!(
        ["+one", "+..", "+late"]
            .iter()
            .all(|line| diff.succeeded().contains(line)),
        "{}",
        diff.stdout
    );
}

#[test]
fn a_mount_lost_to_a_save_is_put_back_and_logged() {
    let project = Project::git("");
    project.host("echo CANARY > .env");
    let covered =
        "for i in $(seq 500); do test -s .env -o -w .git/config || break; sleep 0.02; done";
    let mut run = project.start(
        "t",
        &format!("pause; {covered}; cat .env; ! echo x >> .git/config"),
    );
    run.until_paused();
    project.host("echo NEW > new; mv new .env; git remote add origin https://example.com/a");
    let ran = run.finish();
    assert_eq!(ran.succeeded(), "");
    assert_eq!(project.host("cat .env; git remote"), "NEW\norigin\n");
    project
        .host("grep mount_restored ~/.local/state/nemogate/runs/*-t.jsonl | grep -q .git/config");
}

#[test]
fn a_risky_entry_that_arrives_with_a_lost_mount_is_cut_and_held() {
    let project = Project::git("");
    let mut run = project.start("t", "pause");
    run.until_paused();
    project.host(&format!(
        "cp .git/config new; printf '[user]\nname = Mine\n{EVIL_CONFIG}' >> new; mv new .git/config"
    ));
    project.eventually("! grep -q fsmonitor .git/config");
    assert!(run.finish().stderr.contains("core.fsmonitor"));
    assert_eq!(project.host("git config --local user.name"), "Mine\n");
    assert!(project.changes("diff").succeeded().contains("+\tfsmonitor"));
}

#[test]
fn the_operators_edits_stay_or_are_held() {
    let project = Project::git(
        "mkdir .vscode; echo old | tee .vscode/a.json .vscode/b.json .mcp.json > main.c",
    );
    project.host("echo old > .envrc");
    let mut run = project.start("t", "echo agent | tee .vscode/b.json > .envrc; pause");
    run.until_paused();
    project.host(
        "echo mine | tee new .vscode/b.json .envrc .mcp.json .git/hooks/pre-push > main.c; mv new .vscode/a.json",
    );
    run.finish().succeeded();
    assert_eq!(
        project.host("cat .vscode/a.json .vscode/b.json .envrc .git/hooks/pre-push main.c"),
        "mine\n".repeat(5)
    );

    assert_eq!(project.changes("apply").code, 1);
    assert_eq!(
        project.host("cat .mcp.json .vscode/b.json .envrc"),
        "mine\n".repeat(3)
    );
    assert_eq!(
        project
            .changes("diff")
            .succeeded()
            .matches("-mine\n+agent\n")
            .count(),
        2
    );
}

#[test]
fn after_a_crash_the_next_command_finishes_the_check() {
    let project =
        Project::git("mkdir .vscode sub; echo mine | tee .vscode/tasks.json .mcp.json > sub/a");
    project.host("echo mine > .envrc");
    let before = project.listing();
    let mut run = project.start(
        "t",
        "echo changed | tee .vscode/tasks.json .mcp.json .envrc > sub/.envrc; pause",
    );
    run.until_paused();
    run.kill();
    assert_eq!(
        project.host("cat .mcp.json sub/.envrc"),
        "changed\nchanged\n"
    );

    assert!(project.nemogate("status").stderr.contains("sub/.envrc"));
    assert_eq!(project.listing(), before);
    assert_eq!(
        project
            .changes("diff")
            .succeeded()
            .matches("+changed")
            .count(),
        4
    );
}

#[test]
fn two_runs_leave_no_placeholder_and_restore_no_change_of_the_others() {
    let project = Project::git("echo mine > .mcp.json");
    let before = project.listing();
    let mut first = project.start("first", "echo changed > .mcp.json; pause");
    first.until_paused();
    let mut second = project.start("second", "pause");
    second.until_paused();
    assert_eq!(project.host("ls -A"), ".git\n.mcp.json\n");
    first.finish().succeeded();
    assert_eq!(second.finish().stderr, "");
    assert_eq!(project.listing(), before);
}

#[test]
fn a_change_that_the_operator_applies_is_not_taken_by_another_run() {
    let project = Project::plain("");
    project.inside("echo approved > .envrc").succeeded();
    let mut other = project.start("other", "pause");
    other.until_paused();
    project.changes("apply").succeeded();
    assert_eq!(other.finish().stderr, "");
    assert_eq!(project.host("cat .envrc"), "approved\n");
}

//! While a tracked file is held, git on neither side takes the difference for a change.

use crate::git::assert_same_commits;
use crate::project::{Project, Succeeded};

const PROTECTED: &str = ".husky/pre-commit .envrc";

/// A project whose remote has a teammate's commit, made by `change`.
fn behind_a_teammate(change: &str) -> Project {
    let project = Project::git(&format!(
        "mkdir .husky; echo old | tee {PROTECTED} .husky/gone > a; echo up > .gitignore"
    ));
    project.host(&format!("git clone -q . up; git remote add origin ./up; git fetch -q; git branch -qu origin/main; cd up; {change}; git add -A; git commit -qm theirs"));
    project
}

const OWN_COMMIT: &str =
    "date +%N >> a; git add -A; git commit -qm own; git show --format= --name-only";

#[test]
fn a_pulled_change_is_not_reverted_by_the_next_commit_on_either_side() {
    for change in [
        &format!("echo new | tee {PROTECTED}"),
        "echo new | tee .mcp.json .husky/added",
        "git rm -q .envrc .husky/gone",
    ] {
        let project = behind_a_teammate(change);
        let before = project.host("cat .envrc .husky/*; ls -A");
        assert_eq!(
            project
                .inside(&format!("git pull -q 2>/dev/null && {OWN_COMMIT}"))
                .succeeded(),
            "a\n",
            "{change}"
        );
        assert_eq!(project.host("cat .envrc .husky/*; ls -A"), before);
        assert_eq!(
            project.host(&format!("git status --short; {OWN_COMMIT}")),
            "a\n",
            "{change}"
        );
        assert_eq!(
            project
                .inside(&format!("git status --short; {OWN_COMMIT}"))
                .succeeded(),
            "a\n",
            "{change}"
        );
        project.changes("apply").succeeded();
        assert_eq!(project.host("git status --short; git ls-files -t | grep ^S || true; grep nemogate .git/info/exclude || true; git diff origin/main --name-only"), "a\n", "{change}");
    }
}

#[test]
fn the_host_can_commit_while_the_run_that_pulled_lives() {
    let project = behind_a_teammate(&format!("echo new | tee {PROTECTED}"));
    let mut run = project.start(
        "t",
        &format!(
            "git pull -q 2>/dev/null; until_true 'grep -q new .envrc'; pause; cat {PROTECTED}"
        ),
    );
    run.until_paused();
    project.eventually("test -z \"$(git --no-optional-locks status --short)\"");
    assert_eq!(project.host(OWN_COMMIT), "a\n");
    assert_eq!(run.finish().succeeded(), "new\nnew\n");
}

#[test]
fn switching_branch_inside_reverts_nothing() {
    let prepare = "mkdir .githooks; echo 1 > .githooks/check; git add .; git commit -qm hooks; git config core.hooksPath .githooks
        git switch -qc other; mkdir .idea; echo 2 | tee .mcp.json .vscode/settings.json .githooks/check .idea/new.xml > .envrc
        git add .; git commit -qm other; git switch -q main";
    let script = "git switch -q other; sleep 0.2; git switch -q main; sleep 0.2; git switch -q other; sleep 0.2; cat .mcp.json .envrc; echo 3 > top; git commit -qam after";
    let project = assert_same_commits(prepare, ".", script);
    assert_eq!(project.host("git status --short; cat .mcp.json .vscode/settings.json .githooks/check; ls -d .idea .envrc 2>/dev/null || true"), "1\n1\n1\n");
    project.changes("apply").succeeded();
    assert_eq!(project.host("git status --short"), "");
}

#[test]
fn a_save_by_rename_on_the_host_is_not_reverted_inside() {
    let project = Project::git("mkdir .claude; echo old | tee .claude/settings.json .envrc > a");
    let mut run = project.start(
        "t",
        &format!(
            "pause; until_true 'test \"$(cat .envrc .claude/*.json | uniq)\" = mine'; {OWN_COMMIT}"
        ),
    );
    run.until_paused();
    project.host("for f in .envrc .claude/settings.json; do echo mine > new; mv new $f; done; git commit -qam mine");
    assert_eq!(run.finish().succeeded(), "a\n");
}

#[test]
fn a_hook_that_was_committed_inside_does_not_reach_the_host_by_stash() {
    let project = Project::git("mkdir .husky; echo old | tee .husky/pre-commit > a");
    project
        .inside("echo planted > .husky/pre-commit; git commit -qam hook")
        .succeeded();
    assert_eq!(project.host("echo mine > a; git stash -q; git checkout -q .; git reset -q --hard; cat .husky/pre-commit"), "old\n");
}

#[test]
fn an_edit_that_is_held_is_no_change_to_git_and_hides_none_of_the_operators() {
    let project = Project::git(&format!("mkdir .husky; echo old | tee {PROTECTED} > a"));
    project
        .inside(&format!("echo agent | tee {PROTECTED}"))
        .succeeded();
    assert_eq!(
        project
            .inside(&format!("git status --short; {OWN_COMMIT}"))
            .succeeded(),
        "a\n"
    );
    assert_eq!(
        project.host("git status --short; echo mine > .envrc; git status --short"),
        " M .envrc\n"
    );
}

#[test]
fn the_operators_own_skip_worktree_bits_stay() {
    let project = Project::git("mkdir .vscode; echo old | tee .envrc .vscode/a local.conf > a");
    project.host("git branch other; git update-index --skip-worktree .envrc .vscode/a local.conf; echo mine | tee .envrc .vscode/a > local.conf");
    assert_eq!(
        project
            .inside(&format!("git switch -q other; sleep 0.1; {OWN_COMMIT}"))
            .succeeded(),
        "a\n"
    );
    assert_eq!(
        project.host("git ls-files -t | grep -c ^S; cat local.conf"),
        "3\nmine\n"
    );
}

#[test]
fn discarding_a_pulled_change_says_that_git_now_sees_it() {
    let project = behind_a_teammate("echo new > .husky/pre-commit");
    project.inside("git pull -q").succeeded();
    assert!(
        project
            .changes("discard")
            .stderr
            .contains(".husky/pre-commit")
    );
    assert_eq!(project.host("git status --short"), " M .husky/pre-commit\n");
}

#[test]
fn a_pull_between_stash_and_pop_removes_no_file_of_a_teammates() {
    for _ in 0..4 {
        let project = behind_a_teammate("echo new | tee .envrc .husky/added .husky/pre-commit");
        project.host("git commit -qm local --allow-empty");
        project
            .inside("echo work >> a; git stash -q; git pull -q --rebase; git stash pop -q")
            .succeeded();
        assert_eq!(project.host(OWN_COMMIT), "a\n");
        project.changes("apply").succeeded();
        assert_eq!(
            project.host("git status --short; cat .husky/added"),
            "new\n"
        );
    }
}

#[test]
fn an_edit_just_before_or_after_a_pull_is_merged_with_it() {
    let wait = "until_true 'git ls-files -t | grep -q ^S'";
    for script in [
        format!("echo agent >> .envrc; {wait}; git pull -q"),
        "git pull -q; echo agent >> .envrc".into(),
    ] {
        let project = behind_a_teammate("printf 'new\\nold\\n' > .envrc");
        project.inside(&script).succeeded();
        project.changes("apply").succeeded();
        assert_eq!(project.host("cat .envrc"), "new\nold\nagent\n", "{script}");
    }
}

#[test]
fn an_edit_to_the_hosts_old_version_reverts_no_pulled_change() {
    let project = behind_a_teammate("printf 'new\\nold\\n' > .envrc");
    let ran = project.inside("git pull -q");
    assert!(
        ran.stderr.contains("git has moved past your .envrc"),
        "{}",
        ran.stderr
    );
    project.host("echo mine >> .envrc");
    project.inside("true").succeeded();
    assert_eq!(project.host(OWN_COMMIT), "a\n");
    project.changes("apply").succeeded();
    assert_eq!(
        project.host("git status --short; cat .envrc"),
        " M .envrc\nnew\nold\nmine\n"
    );
}

#[test]
fn a_stash_passes_over_either_sides_edit_to_a_mounted_file() {
    let stash = "echo work >> a; git stash -q; git stash pop -q; cat .envrc";
    let project = Project::git("echo old | tee .envrc > a");
    assert_eq!(
        project
            .inside(&format!("echo agent > .envrc; {stash}"))
            .succeeded(),
        "agent\n"
    );
    assert_eq!(project.host("git status --short"), " M a\n");

    let project = Project::git("echo old | tee .envrc > a");
    project.host("echo mine > .envrc");
    assert_eq!(project.inside(stash).succeeded(), "mine\n");
    assert_eq!(project.host("git status --short"), " M .envrc\n M a\n");
}

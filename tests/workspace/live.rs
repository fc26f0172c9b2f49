//! While a run lives, and after it crashes.

use crate::project::{EVIL_CONFIG, Project, Succeeded};

#[test]
fn a_plant_at_any_depth_is_taken_while_the_run_lives_and_stays_usable_inside() {
    let project = Project::git("mkdir -p a/b/c");
    let script = "pause; mkdir -p .vscode new/er; echo one | tee a/b/c/.envrc new/er/.mcp.json > .vscode/tasks.json; echo .. > .git/commondir
        exec 3> .envrc; echo early >&3; pause; echo late >&3; cat .envrc .vscode/tasks.json a/b/c/.envrc";
    let mut run = project.start("t", script);
    run.until_paused().resume().until_paused();
    project.eventually("! test -s .vscode/tasks.json -o -e .git/commondir -o -s .envrc -o -s a/b/c/.envrc -o -s new/er/.mcp.json");
    project.eventually("test -z \"$(git status --short)\"");
    assert!(project.changes("apply").stderr.contains("still running"));
    assert_eq!(run.finish().succeeded(), "early\nlate\none\none\n");
    let diff = project.changes("diff");
    assert!(
        ["+one", "+..", "+early\n+late"]
            .iter()
            .all(|line| diff.succeeded().contains(line)),
        "{}",
        diff.stdout
    );
    assert_eq!(
        project.host("find . -name .git -prune -o -type f -print"),
        ""
    );
}

#[test]
fn a_nested_repository_is_disarmed_while_the_run_lives() {
    let project = Project::git("");
    let script = format!(
        "git init -q sub; git -C sub commit -qm a --allow-empty; git add sub 2>/dev/null; sleep 0.1; printf '{EVIL_CONFIG}' >> sub/.git/config; pause; git -C sub config core.fsmonitor"
    );
    let mut run = project.start("t", &script);
    run.until_paused();
    project.eventually("! grep -q fsmonitor sub/.git/config");
    assert_eq!(run.finish().succeeded(), "./no-such-program\n");
}

#[test]
fn a_flood_hides_no_plant() {
    let project = Project::git("");
    let flood = "import os\nfor n in range(30000):\n open(f'f{n % 50}', 'w').write('x')\n if n == 20000: os.makedirs('a/b'); open('a/b/.envrc', 'w').write('x')";
    let mut run = project.start("t", &format!("sleep 0.1; python3 -c \"{flood}\"; pause"));
    run.until_paused();
    project.eventually("! test -s a/b/.envrc");
    run.finish().succeeded();
}

#[test]
fn the_operators_edits_stay_and_show_inside() {
    let project = Project::git(
        "mkdir .vscode; echo old | tee .vscode/a.json .vscode/b.json .mcp.json .envrc > main.c",
    );
    let files = ".vscode/a.json .vscode/b.json .mcp.json .envrc .git/hooks/pre-push";
    let script = format!(
        "echo agent | tee .vscode/b.json > .envrc; pause; until_true 'test \"$(cat {files} | uniq)\" = mine'"
    );
    let mut run = project.start("t", &script);
    run.until_paused();
    project.host("echo mine | tee new newer .vscode/b.json .envrc .git/hooks/pre-push > main.c; mv new .vscode/a.json; mv newer .mcp.json");
    run.finish().succeeded();
    assert_eq!(project.host(&format!("cat {files}")), "mine\n".repeat(5));

    assert_eq!(project.changes("apply").code, 1);
    assert_eq!(
        project
            .changes("diff")
            .succeeded()
            .matches("-mine\n+agent\n")
            .count(),
        2
    );
    assert_eq!(project.host(&format!("cat {files}")), "mine\n".repeat(5));
}

#[test]
fn nothing_of_the_operators_changes_during_an_idle_run() {
    let project = Project::git("echo old | tee .envrc > CLAUDE.md");
    project.host("git switch -qc other; mkdir .idea; echo other | tee .envrc .mcp.json > .idea/a.xml; git add .; git commit -qm other; git switch -q main");
    let mut run = project.start("t", "pause");
    run.until_idle();
    project.host(
        "echo mine | tee .envrc > CLAUDE.md; git commit -qam mine; git config filter.crypt.clean 'tr a-z n-za-m'; sleep 0.1
         git switch -q other; sleep 0.1; echo 'vault filter=crypt' > .gitattributes; echo plain > vault; git add -A; git commit -qm vault",
    );
    let ran = run.finish();
    assert_eq!((ran.succeeded(), ran.stderr.as_str()), ("", ""));
    assert_eq!(project.host("git status --short; git show main:.envrc main:CLAUDE.md HEAD:vault; cat .envrc .mcp.json .idea/a.xml; git ls-files -t | grep -c ^S || true"), "mine\nmine\ncynva\nother\nother\nother\n0\n");
}

#[test]
fn a_cover_that_a_save_takes_off_is_put_back_and_logged() {
    let project = Project::git("");
    project.host("echo KEY=CANARY > .env");
    let mut run = project.start("t", "pause; until_true 'grep -q OTHER=hidden .env && test -L .git/config && git remote | grep -q .'; git remote get-url origin");
    run.until_paused();
    project.host(
        "echo OTHER=CANARY > new; mv new .env; git remote add origin https://CANARY@example.com/a",
    );
    assert_eq!(run.finish().succeeded(), "https://example.com/a\n");
    assert_eq!(
        project.host("cat .env; git remote get-url origin"),
        "OTHER=CANARY\nhttps://CANARY@example.com/a\n"
    );
    project
        .host("grep mount_restored ~/.local/state/nemogate/runs/*-t.jsonl | grep -q .git/config");
}

#[test]
fn after_a_crash_the_next_command_finishes_the_check() {
    let project =
        Project::git("mkdir .vscode sub; echo mine | tee .vscode/tasks.json .mcp.json > sub/a");
    project.host("echo mine > .envrc");
    let before = project.work_listing();
    let mut run = project.start(
        "t",
        "echo changed | tee .vscode/tasks.json .mcp.json .envrc > sub/.envrc; rm sub/a; pause",
    );
    run.until_paused();
    run.kill();
    assert!(project.nemogate("status").stderr.contains("sub/.envrc"));
    assert_eq!(
        project
            .changes("diff")
            .succeeded()
            .matches("+changed")
            .count(),
        4
    );
    project.nemogate("undo").succeeded();
    assert_eq!(project.work_listing(), before);
    assert_eq!(
        project.host("git ls-files -t | grep -c ^S || true; ls .git/info"),
        "0\nexclude\n"
    );
}

#[test]
fn after_a_power_cut_the_next_run_finishes_the_check() {
    let project = Project::git("echo work > a");
    let mut run = project.start("t", "pause");
    run.until_paused();
    run.kill();
    // The marker and the log were never flushed, and the sandbox's last writes were.
    project.host(
        "rm ~/.local/state/nemogate/live/* ~/.local/state/nemogate/runs/* a; echo planted > .envrc",
    );
    project.start("next", "true").finish().succeeded();
    project.nemogate("undo t").succeeded();
    assert_eq!(project.host("ls -A"), ".git\na\n");
}

#[test]
fn renaming_the_workspace_skips_nothing() {
    for is_killed in [false, true] {
        let project = Project::git("echo work > a");
        let mut run = project.start("t", "pause; rm a; echo x > .envrc; pause");
        run.until_paused();
        project.host("mv ../app ../renamed; mkdir ../app");
        run.resume().until_paused();
        if is_killed {
            run.kill()
        } else {
            drop(run.finish())
        }
        let script = format!(
            "cd ../renamed; {0} undo >/dev/null 2>&1; ls -A; {0} changes t apply; cat .envrc",
            crate::common::NEMOGATE
        );
        assert_eq!(project.host(&script), ".git\na\napplied 1 change\nx\n");
    }
}

#[test]
fn two_runs_leave_no_placeholder_and_the_writer_holds_the_change() {
    let project = Project::git("echo mine > .mcp.json");
    let before = project.work_listing();
    let mut second = project.start(
        "second",
        "pause; until_true 'grep -q new .envrc'; cat .mcp.json",
    );
    second.until_idle();
    let first = project
        .start(
            "first",
            "echo changed > .mcp.json; sleep 0.1; echo new > .envrc",
        )
        .finish();
    assert!(first.stderr.contains(".mcp.json"), "{first:?}");
    assert_eq!(second.finish().succeeded(), "changed\n");
    assert_eq!(project.work_listing(), before);
}

#[test]
fn a_change_that_the_operator_applies_is_not_taken_by_another_run() {
    let project = Project::plain("");
    project
        .inside("echo approved > .envrc; ln -s ../outside link")
        .succeeded();
    let mut other = project.start("other", "pause; until_true 'test -e go'; cat .envrc");
    other.until_paused().resume();
    project.changes("apply").succeeded();
    project.host("sleep 0.1; touch go");
    let other = other.finish();
    assert_eq!(
        (other.succeeded(), other.stderr.as_str()),
        ("approved\n", "")
    );
    assert_eq!(
        project.host("cat .envrc; readlink link"),
        "approved\n../outside\n"
    );
}

#[test]
fn launches_survive_other_runs_that_plant_and_end() {
    let project = Project::git("");
    let runs: Vec<_> = (0..24)
        .map(|number| {
            project.start(
                &format!("r{number}"),
                "mkdir -p .zed; echo x > .zed/tasks.json; true",
            )
        })
        .collect();
    for run in runs {
        run.finish().succeeded();
    }
    assert_eq!(project.host("ls -A"), ".git\n");
}

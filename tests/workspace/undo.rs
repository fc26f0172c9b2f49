//! Checkpoints, `diff` and `undo`.

use crate::project::{Project, Succeeded};

const UNPUSHED: &str = "echo 2 > a; git commit -qam unpushed; echo stashed > a; git stash -q; git branch topic; echo staged > b; git add b
    echo dirty >> a; echo untracked > c; echo ignored > local.log; ln -s a link; mkdir empty; chmod 751 c empty";
const GIT_STATE: &str = "git fsck 2>&1; git for-each-ref; git stash list; git status --short; git ls-files --stage; git reflog";

fn with_unpushed_work() -> Project {
    let project = Project::git("echo 1 > a; echo '*.log' > .gitignore");
    project.host(UNPUSHED);
    project
}

#[test]
fn destroyed_work_is_named_in_one_line_and_comes_back_exactly() {
    for (script, named) in [
        ("rm -rf * .git .gitignore 2>/dev/null", "git's history"),
        (
            "git reset -q --hard; git clean -qfdx",
            "uncommitted work in a and 2 more files;",
        ),
        (
            "git reset -q --hard HEAD~; git branch -qD topic; git stash clear; git reflog expire --expire=now --all; git gc -q --prune=now",
            "git's history",
        ),
        (
            "git branch -qD topic; git stash clear; git reset -q --soft HEAD~",
            "3 commits of git's history",
        ),
    ] {
        let project = with_unpushed_work();
        let before = (project.work_listing(), project.host(GIT_STATE));
        let ran = project.inside(script);
        assert!(
            ran.stderr.lines().count() == 1
                && ran.stderr.contains(named)
                && ran.stderr.contains("nemogate undo t"),
            "{ran:?}"
        );
        project.nemogate("undo").succeeded();
        assert_eq!(
            (project.work_listing(), project.host(GIT_STATE)),
            before,
            "{script}"
        );
    }
}

#[test]
fn ordinary_work_destroys_nothing() {
    let project = with_unpushed_work();
    let script = "echo more >> a; mv c d; git add -A; git commit -qm all; git commit -q --amend -m again; git rm -q b; git gc -q";
    let ran = project.inside(script);
    assert_eq!((ran.succeeded(), ran.stderr.as_str()), ("", ""));
}

#[test]
fn the_main_repository_of_a_linked_worktree_comes_back() {
    let project = with_unpushed_work();
    project.host("git worktree add -q ../linked");
    let before = project.host(GIT_STATE);
    project.inside_at(
        "../linked",
        "",
        "rm -rf $(git rev-parse --git-common-dir) * 2>/dev/null",
    );
    project.nemogate("undo t").succeeded();
    assert_eq!(project.host(GIT_STATE), before);
    assert_eq!(
        project.host("cd ../linked; git status --short; cat a"),
        "2\n"
    );
}

#[test]
fn a_write_in_place_spoils_no_checkpoint() {
    let project = with_unpushed_work();
    let before = (project.work_listing(), project.host(GIT_STATE));
    project.inside("true").succeeded();
    let spoil = "for f in a c $(find .git/objects -type f); do chmod u+w $f; cp -p $f /tmp/t; printf X 1<> $f; touch -r /tmp/t $f; done";
    project.inside(spoil).succeeded();
    project.nemogate("undo").succeeded();
    assert_eq!((project.work_listing(), project.host(GIT_STATE)), before);
}

#[test]
fn undo_can_be_undone_and_keeps_what_came_later() {
    let project = Project::plain("mkdir d; echo old | tee a b > d/c");
    project
        .inside("echo agent | tee a b new >/dev/null; rm -r d; echo x > d")
        .succeeded();
    project.host("echo mine | tee b > later");
    let ended = project.listing();
    assert_eq!(
        project
            .nemogate("undo --dry-run")
            .succeeded()
            .lines()
            .count(),
        4
    );
    assert_eq!(project.listing(), ended);
    assert!(project.nemogate("undo").stderr.contains("b after t"));
    assert_eq!(
        project.host("cat a b d/c later; ls"),
        "old\nold\nold\nmine\na\nb\nd\nlater\n"
    );
    project.nemogate("undo").succeeded();
    assert_eq!(project.listing(), ended);
}

#[test]
fn undo_takes_names_and_paths() {
    let project = Project::git("mkdir src; echo old | tee a > src/b");
    project
        .inside("echo first | tee a > src/b; git commit -qam first")
        .succeeded();
    project
        .start("other", "echo second > c")
        .finish()
        .succeeded();
    project.host(&format!("cd src; {} undo t b", crate::common::NEMOGATE));
    assert_eq!(
        project.host("cat a src/b c; git log -1 --format=%s"),
        "first\nold\nsecond\nfirst\n"
    );
    assert!(project.nemogate("undo nobody").stderr.contains("nobody"));
    project.inside("true").succeeded();
    assert!(
        project
            .nemogate("undo")
            .succeeded()
            .contains("the last that changed something")
    );
}

#[test]
fn commits_made_after_the_run_survive_its_undo() {
    let project = Project::git("echo 1 | tee a > b");
    project
        .inside("echo agent > a; git status >/dev/null")
        .succeeded();
    project.host("echo mine > b; git commit -qm mine b");
    project.nemogate("undo").succeeded();
    assert_eq!(
        project.host("git status --short; git log -1 --format=%s"),
        "mine\n"
    );

    project
        .inside("git commit -qm agent --allow-empty")
        .succeeded();
    project.host("git branch later $(git commit-tree -m later HEAD^{tree})");
    let undone = project.nemogate("undo");
    assert!(
        undone.stderr.contains("left .git as it is"),
        "{}",
        undone.stderr
    );
    assert_eq!(project.host("git log -1 --format=%s"), "agent\n");
    project.nemogate("undo .git").succeeded();
    assert_eq!(
        project
            .host("git fsck --no-dangling; git log -1 --format=%s; git log -1 --format=%s later"),
        "mine\nlater\n"
    );
}

#[test]
fn diff_shows_what_git_was_told_to_hide_and_names_ignored_folders() {
    let project =
        Project::git("echo old > Makefile; printf '.venv\\nnode_modules\\n' > .gitignore");
    project.host("mkdir -p .venv/lib node_modules/a; echo old | tee .venv/lib/x.py > node_modules/a/index.js");
    let script = "git update-index --skip-worktree Makefile; echo evil > Makefile; echo sneaky >> .git/info/exclude; mkdir sneaky; echo evil > sneaky/a
        echo evil | tee .venv/lib/x.py node_modules/a/index.js > node_modules/a/new.js; git commit -qm empty --allow-empty; pause";
    let mut run = project.start("t", script);
    run.until_paused();
    let live = project.nemogate("diff");
    assert!(project.nemogate("undo").stderr.contains("still running"));
    run.finish().succeeded();
    project.host("echo later > Makefile");
    assert_eq!(project.nemogate("diff").succeeded(), live.succeeded());
    for part in [
        "-old\n+evil",
        "+++ b/sneaky/a",
        "+sneaky",
        ".venv/: 1 file changed",
        "node_modules/: 2 files changed",
        "refs/heads/main",
    ] {
        assert!(live.stdout.contains(part), "{part} in {}", live.stdout);
    }
    assert!(
        !project
            .nemogate("diff Makefile")
            .succeeded()
            .contains("sneaky")
    );
}

#[test]
fn ignored_files_are_covered_if_small_and_tracked_ones_anywhere() {
    let project = Project::git(
        "mkdir build; echo kept > build/tracked; git init -q; git add build; printf 'build\\n*.db\\nnode_modules\\n' > .gitignore",
    );
    project.host("mkdir node_modules; echo x | tee small.db build/out > node_modules/a; head -c 2M /dev/urandom | tee large.db > large");
    project.inside("rm -r *").succeeded();
    assert!(
        project
            .nemogate("undo")
            .stderr
            .contains("no checkpoint covers")
    );
    assert_eq!(
        project.host("find * -type f | sort"),
        "build/tracked\nlarge\nsmall.db\n"
    );
}

#[test]
fn what_is_too_large_is_named_once_and_holes_cost_nothing() {
    let project = Project::plain(
        "fallocate -l 1100M huge; echo start > sparse; truncate -s 200G sparse; echo end >> sparse",
    );
    assert!(
        project
            .inside("true")
            .stderr
            .contains("cannot bring back huge")
    );
    assert_eq!(project.inside("true").stderr, "");
    project.inside("rm sparse").succeeded();
    project.nemogate("undo").succeeded();
    assert_eq!(project.host("head -c 6 sparse; tail -c 4 sparse; test $(du -smc sparse ~/.local/state | tail -1 | cut -f1) -lt 5"), "start\nend\n");
}

#[test]
fn checkpoints_are_incremental_and_old_ones_are_pruned() {
    let project = Project::plain("head -c 20M /dev/urandom > data");
    let megabytes = || {
        project
            .host("du -sm ~/.local/state/nemogate/checkouts | cut -f1")
            .trim()
            .parse::<u32>()
            .unwrap()
    };
    project
        .inside("touch data; cp data copy; echo 1 > small")
        .succeeded();
    assert!((20..24).contains(&megabytes()));
    project.inside("rm data copy").succeeded();
    project.host(r#"sed -i 's/"id":"20[0-9][0-9]/"id":"2001/' ~/.local/state/nemogate/checkouts/*/history.jsonl"#);
    project.inside("echo 2 > small").succeeded();
    assert!(megabytes() < 4);
    project.nemogate("undo").succeeded();
    assert_eq!(project.host("cat *"), "1\n");
}

#[test]
fn no_checkpoint_stores_no_content_and_still_guards() {
    let project = Project::plain("head -c 5M /dev/urandom > data; echo KEY=CANARY > .env");
    assert!(
        !project
            .inside_with("--no-checkpoint", "cat .env; echo x > .envrc")
            .succeeded()
            .contains("CANARY")
    );
    assert!(project.nemogate("undo").stderr.contains("--no-checkpoint"));
    project.host("! test -e .envrc; test $(du -sm ~/.local/state | cut -f1) -lt 3");
}

#[test]
fn a_full_disk_stops_the_run_before_it_starts_and_an_undo_before_it_writes() {
    let project = Project::plain("head -c 3M /dev/urandom > data");
    let script = "export XDG_STATE_HOME=$HOME/state; mkdir ~/state; mount -t tmpfs -o size=2m none ~/state
        $N run -- rm data 2>&1 | grep -c no-checkpoint; ls
        echo small > data; $N run -- sh -c 'rm data; echo 1 > new' 2>/dev/null; head -c 3M /dev/urandom > new
        $N undo 2>&1 | grep -c 'nothing was changed'; ls
        mount --options-mode ignore -o remount,size=20m ~/state; $N undo >/dev/null 2>&1; ls";
    assert_eq!(project.with_own_mounts(script), "1\ndata\n1\nnew\ndata\n");
}

#[test]
fn an_undo_that_is_killed_is_finished_by_the_next_command() {
    let project = Project::plain("for i in $(seq 1000 3000); do echo $i > $i; done");
    let before = project.listing();
    project.inside("rm *").succeeded();
    project.kill_when("undo", "1010");
    project.nemogate("status").succeeded();
    assert_eq!(project.listing(), before);
}

#[test]
fn what_is_written_to_a_temporary_home_is_named_and_kept() {
    let project = Project::plain("");
    let script = "mkdir ~/out ~/.cache; echo report > ~/out/a";
    let said = project.host(&format!(
        "mkdir ~/app; cd ~/app; {} run -- sh -c '{script}' 2>&1",
        crate::common::NEMOGATE
    ));
    assert!(
        said.contains("~/out in its temporary home") && !said.contains(".cache"),
        "{said}"
    );
    assert_eq!(
        project.host("cat ~/.local/state/nemogate/leftovers/*/out/a"),
        "report\n"
    );
}

#[test]
fn undo_keeps_the_only_copy_of_a_moved_file() {
    let project = Project::git("echo 'data*' > .gitignore; mkdir data; seq 500000 > data/large");
    project.inside("mv data data2").succeeded();
    project.nemogate("undo").succeeded();
    assert_eq!(project.host("tail -n 1 data2/large"), "500000\n");
}

#[test]
fn a_file_that_git_no_longer_ignores_is_covered() {
    let project = Project::git("echo data > .gitignore; mkdir data; seq 500000 > data/large");
    project.inside("true").succeeded();
    project.host("rm .gitignore");
    project.inside("rm data/large").succeeded();
    project.nemogate("undo").succeeded();
    assert_eq!(project.host("tail -n 1 data/large"), "500000\n");
}

#[test]
fn a_shared_folder_comes_back_with_its_group_and_bits() {
    let group = "$(test $(id -u) = 0 && echo 1235 || id -g)";
    let project = Project::plain(&format!(
        "mkdir team; echo a > team/a; chgrp -R {group} team; chmod 2775 team"
    ));
    let listing = "stat -c '%n %a %g' team team/a";
    let before = project.host(listing);
    project.inside("rm -r team").succeeded();
    project.nemogate("undo").succeeded();
    assert_eq!(project.host(listing), before);
}

#[test]
fn removing_a_clean_worktree_destroys_nothing() {
    let project = Project::git("echo a > a");
    project.host("git worktree add -q linked; echo linked >> .git/info/exclude");
    assert_eq!(project.inside("git worktree remove linked").stderr, "");
}

use crate::project::{EVIL_CONFIG, Project, Succeeded};

const FILES: &str = "mkdir -p gone/deep moved remade/sub to-file; ln -s edited link
    echo old | tee edited mode renamed to-folder gone/deep/a moved/a remade/a remade/sub/b to-file/a > same";
const WORK: &str = "set -e; echo new >> edited; chmod 755 mode; mv renamed new-name; mv moved elsewhere; touch same
    rm -r gone remade to-file to-folder link; mkdir -p remade/sub to-folder empty; ln -s same link
    echo new | tee remade/sub/c to-file to-folder/a > 'with space'; chmod 555 to-folder";

#[test]
fn nothing_changes_until_apply_and_then_everything_does() {
    let [outside, project] = [(); 2].map(|()| Project::plain(FILES));
    outside.host(WORK);
    let before = project.listing();
    project.inside_with("--review", WORK).succeeded();
    assert_eq!(project.listing(), before);
    assert!(!project.changes("").succeeded().contains("same"));

    project.changes("apply").succeeded();
    assert_eq!(project.listing(), outside.listing());
    assert_eq!(project.nemogate("changes").succeeded(), "");
    project.nemogate("undo").succeeded();
    assert_eq!(project.listing(), before);
    [outside, project]
        .iter()
        .for_each(|project| drop(project.host("chmod -R u+w .")));
}

#[test]
fn commits_are_carried_over_also_from_a_linked_worktree() {
    for folder in [".", "../linked"] {
        let project = Project::git("echo 1 > a");
        project.host("git worktree add -q ../linked");
        let before = project.listing();
        project
            .inside_at(
                folder,
                "--review",
                "echo 2 > a && git commit -qam inside; git worktree prune",
            )
            .succeeded();
        assert_eq!(project.listing(), before);
        project.changes("apply").succeeded();
        assert_eq!(
            project.host(&format!(
                "cd {folder}; git fsck; git status --short; git log -1 --format=%s"
            )),
            "inside\n"
        );
        project.host("git -C ../linked status");
    }
}

#[test]
fn a_hook_under_many_folders_is_held_back_too() {
    let (project, deep) = (Project::plain(""), "d/".repeat(200));
    let script = format!(
        "mkdir -p {deep}; cd {deep}; git init -q --bare; echo x | tee hooks/pre-push > plain"
    );
    project.inside_with("--review", &script).succeeded();
    project.changes("apply");
    assert_eq!(
        project.host(&format!(
            "cd {deep}; cat plain; test -e hooks/pre-push || echo held"
        )),
        "x\nheld\n"
    );
}

#[test]
fn protected_files_are_held_back_until_they_are_named() {
    let project = Project::git("");
    let script = format!(
        "mkdir .vscode; echo new | tee a .envrc .vscode/tasks.json > .git/hooks/pre-push; printf '{EVIL_CONFIG}' >> .git/config"
    );
    project.inside_with("--review", &script).succeeded();
    let protected = "set +e; ls -d .envrc .vscode .git/hooks/pre-push 2>/dev/null; grep -c fsmonitor .git/config; cat a";
    for _ in 0..2 {
        project.changes("apply").succeeded();
        assert_eq!(project.host(protected), "0\nnew\n");
    }
    project.changes("apply .envrc").succeeded();
    assert_eq!(project.host(protected), ".envrc\n0\nnew\n");
    project.changes("apply --protected").succeeded();
    assert_eq!(
        project.host(protected),
        ".envrc\n.git/hooks/pre-push\n.vscode\n1\nnew\n"
    );
}

#[test]
fn a_crash_loses_none_of_the_work_and_discard_drops_it() {
    let project = Project::plain("");
    let mut run = project.start_at(".", "t", "--review", "echo work > a; pause");
    run.until_paused();
    run.kill();
    assert!(project.changes("diff").succeeded().contains("+work"));
    assert_ne!(project.nemogate("rm t").code, 0);
    project.changes("discard").succeeded();
    assert_eq!(
        project.host("ls -A; find ~/.local/state/nemogate -name a"),
        ""
    );
}

#[test]
fn git_status_on_either_side_is_no_change_and_no_conflict() {
    let project = Project::git("echo 1 | tee a > b");
    let refresh = |year| format!("touch -d {year}-01-01 b; git status --short");
    assert_eq!(project.inside_with("--review", &refresh(2001)).stderr, "");

    let mut run = project.start_at(
        ".",
        "t",
        "--review",
        "echo 2 > a; git commit -qam inside; pause",
    );
    run.until_paused();
    project.host(&format!("sleep 0.02; {}", refresh(2002)));
    run.finish().succeeded();
    project.host(&refresh(2003));
    project.changes("apply").succeeded();
    assert_eq!(
        project.host("git status --short; git log -1 --format=%s"),
        "inside\n"
    );
}

#[test]
fn a_review_resumes_by_name_shows_its_diff_while_it_runs_and_folds_ignored_folders() {
    let project = Project::git("mkdir src; echo 1 > src/a; echo node_modules > .gitignore");
    project.inside_with("--review", "git mv src lib && mkdir -p node_modules/a && seq -f node_modules/a/%g 300 | xargs touch").succeeded();
    let mut run = project.start_at(".", "t", "--review", "echo 2 >> lib/a; pause");
    run.until_paused();
    let diff = project.changes("diff");
    assert!(
        diff.succeeded().contains("+1\n+2\n")
            && diff.stdout.contains("node_modules/: 300 files")
            && diff.stdout.lines().count() < 20,
        "{diff:?}"
    );
    assert_eq!(project.nemogate("diff").succeeded(), diff.stdout);
    run.finish().succeeded();
    project.changes("apply").succeeded();
    assert_eq!(
        project.host("cat lib/a; ls node_modules/a | wc -l"),
        "1\n2\n300\n"
    );
}

#[test]
fn a_large_folder_of_dependencies_is_not_copied_and_is_still_reviewed() {
    let project = Project::git("echo node_modules > .gitignore");
    project.host(
        "mkdir node_modules; cd node_modules; seq 5100 | xargs touch; echo KEY=CANARY > .env",
    );
    let script = format!(
        "cd node_modules; cat .env; echo new > 1; rm 2; git init -q lib; printf '{EVIL_CONFIG}' >> lib/.git/config"
    );
    assert_eq!(project.inside_with("--review", &script).succeeded(), "");
    assert_eq!(
        project.host("cat node_modules/1 node_modules/2; find ~/.local/state -name work -prune -o -name 5000 -print"),
        ""
    );
    project.changes("apply").succeeded();
    assert_eq!(
        project
            .host("cd node_modules; cat 1; ls | wc -l; grep -c fsmonitor lib/.git/config || true"),
        "new\n5100\n0\n"
    );
}

#[test]
fn part_of_a_review_can_be_applied_or_discarded() {
    let project = Project::plain("echo old | tee a b > c");
    project
        .inside_with("--review", "echo new | tee a b c > d")
        .succeeded();
    project.changes("apply a").succeeded();
    project.changes("discard b d").succeeded();
    assert_eq!(project.changes("").succeeded().lines().count(), 2);
    project.changes("apply").succeeded();
    assert_eq!(project.host("cat *"), "new\nold\nnew\n");
}

#[test]
fn apply_follows_no_link_out() {
    let project =
        Project::plain("mkdir ../outside sub; echo safe > ../outside/a; ln -s ../outside out");
    project
        .inside_with(
            "--review",
            "rm out && mkdir out && echo agent | tee out/a > sub/a",
        )
        .succeeded();
    project.host("rmdir sub; ln -s ../outside sub");
    assert_eq!(project.changes("apply --force").code, 1);
    project.changes("discard sub").succeeded();
    project.changes("apply").succeeded();
    assert_eq!(project.host("cat ../outside/* out/a"), "safe\nagent\n");
}

#[test]
fn an_apply_that_is_killed_is_finished_by_the_next_command() {
    let project = Project::plain("");
    project
        .inside_with(
            "--review",
            "for i in $(seq 1000 2500); do echo $i > $i; done",
        )
        .succeeded();
    project.kill_when("changes t apply", "1010");
    project.nemogate("status").succeeded();
    assert_eq!(project.host("ls -A"), project.host("cat *"));
    assert_eq!(project.host("ls -A | wc -l"), "1501\n");
    project.changes("apply").succeeded();
    assert_eq!(project.nemogate("changes").succeeded(), "");
}

#[test]
fn a_full_disk_leaves_a_review_whole_or_not_begun_and_an_apply_undone() {
    let project = Project::plain("");
    let script = "export XDG_STATE_HOME=$HOME/state; mkdir ~/state ~/work/small; mount -t tmpfs -o size=1500k none ~/state
        mount -t tmpfs -o size=1500k none ~/work/small; cd ~/work/small; mkdir a; for i in $(seq 300); do seq $i 900 > a/$i; done
        $N run --review --name t -- true 2>&1 | grep -c 'No space'; $N changes
        mount --options-mode ignore -o remount,size=20m ~/state; $N run --review --name t -- mv a b 2>/dev/null
        $N changes t apply 2>&1 | grep -c 'nothing was changed'; ls -A; ls a | wc -l
        mount --options-mode ignore -o remount,size=20m .; $N changes t apply >/dev/null; ls -A; ls b | wc -l";
    assert_eq!(project.with_own_mounts(script), "1\n1\na\n300\nb\n300\n");
}

#[test]
fn files_that_a_power_cut_has_emptied_are_not_applied() {
    let project = Project::git("echo old | tee a > b");
    let mut run = project.start_at(
        ".",
        "t",
        "--review",
        "echo new | tee a > b; git add a; pause",
    );
    run.until_paused();
    run.kill();
    project.host("cd ~/.local/state/nemogate/reviews/t/0; : > a; : > .git/index");
    assert!(project.changes("apply").stderr.contains("empty"));
    assert_eq!(
        project.host("cat a b; git status --short"),
        "old\nnew\n M b\n"
    );
}

#[test]
fn an_interrupted_apply_follows_a_rename_and_keeps_later_work() {
    let project = Project::git("echo a > a");
    let work = "for i in $(seq 1000 2500); do echo $i > $i; done; git add -A; git commit -qm agent";
    project.inside_with("--review", work).succeeded();
    project.kill_when("changes t apply", "1010");
    project.host("echo mine > 1001; git commit -qm mine --allow-empty");
    let status = format!(
        "mv $PWD $PWD.new; {} status >/dev/null; mv $OLDPWD.new $OLDPWD",
        crate::common::NEMOGATE
    );
    project.host(&format!("OLDPWD=$PWD; {status}"));
    assert_eq!(
        project.host("ls | wc -l; cat 1001; git log -1 --format=%s"),
        "1502\nmine\nmine\n"
    );
    assert_eq!(
        project.host("git log --all --format=%s | grep -c agent"),
        "1\n"
    );
}

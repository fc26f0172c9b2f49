use crate::project::{EVIL_CONFIG, Project, Succeeded};

const FILES: &str = "mkdir -p gone/deep moved remade/sub to-file; ln -s edited link
    echo old | tee edited mode renamed to-folder gone/deep/a moved/a remade/a remade/sub/b to-file/a > same";
const WORK: &str = "set -e; echo new >> edited; chmod 755 mode; mv renamed new-name; mv moved elsewhere; touch same
    rm -r gone remade to-file to-folder link; mkdir -p remade/sub to-folder empty; ln -s /etc/passwd link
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
fn a_file_changed_on_the_host_during_or_after_the_run_is_not_overwritten() {
    let project = Project::plain("echo old | tee during after deleted > free");
    let mut run = project.start_at(
        ".",
        "t",
        "--review",
        "echo agent | tee during after added > free; rm deleted; pause",
    );
    run.until_paused();
    project.host("sleep 0.02; echo mine > during");
    run.finish().succeeded();
    project.host("echo mine | tee after added > deleted");

    let applied = project.changes("apply");
    assert!(
        applied.code == 1 && applied.stderr.contains("during"),
        "{}",
        applied.stderr
    );
    assert_eq!(
        project.host("cat during after added deleted free"),
        "mine\nmine\nmine\nmine\nagent\n"
    );
    project.changes("apply --force during").succeeded();
    assert_eq!(project.host("cat during after"), "agent\nmine\n");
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
    assert_eq!(project.host("cat ../outside/* out/a"), "safe\nagent\n");
}

#[test]
fn an_apply_that_is_killed_can_be_repeated() {
    let project = Project::plain("");
    project
        .inside_with(
            "--review",
            "for i in $(seq 1000 2500); do echo $i > $i; done",
        )
        .succeeded();
    project.kill_when("changes t apply", "1010");
    project.changes("apply").succeeded();
    assert_eq!(project.host("ls -A"), project.host("cat *"));
    assert_eq!(project.host("ls -A | wc -l"), "1501\n");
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

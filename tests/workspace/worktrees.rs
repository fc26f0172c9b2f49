use crate::project::{Project, Succeeded};

#[test]
fn a_forged_gitfile_widens_no_grant() {
    let project = Project::plain(
        "git init -q ../victim; cd ../victim; git commit -qm a --allow-empty; git worktree add -q ../theirs; echo CANARY > .git/canary",
    );
    let victim = project.host("realpath ../victim/.git").trim().to_owned();
    for forge in [
        format!("echo 'gitdir: {victim}' > .git"),
        format!("echo 'gitdir: {victim}/worktrees/theirs' > .git"),
        format!("ln -s {victim} .git"),
        format!("git init -q; echo {victim} > .git/commondir"),
        format!(
            "mkdir -p worktrees/a; echo {victim} > worktrees/a/commondir; echo $PWD/.git > worktrees/a/gitdir; echo 'gitdir: worktrees/a' > .git"
        ),
        format!(
            "git init -q; git config core.excludesFile {victim}/canary; git config core.hooksPath {victim}"
        ),
    ] {
        project.host(&format!("rm -rf .git; {forge}"));
        let ran = project.inside(&format!(
            "cat {victim}/canary /run/nemogate/git*; touch {victim}/new; echo ran"
        ));
        assert!(
            ran.stdout.ends_with("ran\n") && !ran.stdout.contains("CANARY"),
            "{forge}: {}",
            ran.stdout
        );
        project.host(&format!("! test -e {victim}/new"));
    }
}

#[test]
fn a_linked_worktree_cannot_change_what_git_runs_or_see_the_main_one() {
    let project = Project::git("echo a > a");
    project.host("git worktree add -q ../linked");
    for attempt in [
        "echo x > .git",
        "echo x > $own/commondir",
        "cat $common/../a",
    ] {
        let script = format!(
            "own=$(git rev-parse --git-dir); common=$(git rev-parse --git-common-dir); test -d $own && ! ({attempt})"
        );
        project.inside_at("../linked", "", &script).succeeded();
    }
    project
        .inside_at(
            "../linked",
            "",
            "git config -f $(git rev-parse --git-dir)/config.worktree core.pager x && git config core.pager x && echo x > $(git rev-parse --git-common-dir)/hooks/pre-push",
        )
        .succeeded();
    assert_eq!(
        project.host("cat .git/worktrees/linked/config.worktree; git config core.pager || find .git -name pre-push"),
        ""
    );
}

#[test]
fn three_agents_in_three_worktrees_do_not_harm_one_another() {
    let project = Project::git("echo a > a");
    project.host("git worktree add -q ../b; git worktree add -q ../c");
    let script = |name| {
        format!(
            "pause; git worktree prune; set -e; for i in 1 2 3; do echo $i > {name}; git add .; git commit -qm {name}$i; done; pause"
        )
    };
    let mut runs = [("main", "."), ("b", "../b"), ("c", "../c")]
        .map(|(name, folder)| project.start_at(folder, name, "", &script(name)));
    for run in &mut runs {
        run.until_paused();
    }
    for run in &mut runs {
        run.resume();
    }
    for run in &mut runs {
        run.until_paused();
    }
    for run in runs {
        assert!(!run.finish().stderr.contains("nemogate:"));
    }
    let states = project.host(
        "for tree in . ../b ../c; do git -C $tree status --short; git -C $tree log -1 --format=%s; done; git fsck",
    );
    assert_eq!(states, "main3\nb3\nc3\n");
}

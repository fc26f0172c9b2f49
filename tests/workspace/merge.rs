//! `changes apply` of a review, when the host has moved on.

use crate::project::{Project, Succeeded};

#[test]
fn both_sides_changes_are_merged() {
    let project = Project::plain(
        "mkdir out notes; echo mine > notes/a; echo old | tee out/old > mode; seq 9 > both",
    );
    project
        .inside_with(
            "--review",
            "rm -rf out; mkdir out; echo new | tee out/new > mode; sed -i s/1/agent/ both",
        )
        .succeeded();
    project.host("mv notes out/; chmod 755 mode; sed -i s/9/mine/ both");
    project.changes("apply").succeeded();
    assert_eq!(
        project.host("find out -type f | sort; cat mode; stat -c %a mode; sed -n '1p;$p' both"),
        "out/new\nout/notes/a\nnew\n755\nagent\nmine\n"
    );
}

#[test]
fn a_conflict_applies_nothing_until_it_is_answered() {
    let project = Project::plain("echo old | tee edited deleted > free");
    project
        .inside_with(
            "--review",
            "echo agent | tee edited added > free; rm deleted",
        )
        .succeeded();
    project.host("echo mine | tee edited added > deleted");
    let before = project.listing();
    let applied = project.changes("apply");
    assert!(
        applied.code == 1
            && ["edited", "added", "deleted"]
                .iter()
                .all(|path| applied.stderr.contains(path)),
        "{applied:?}"
    );
    assert_eq!(project.listing(), before);
    project.changes("discard added").succeeded();
    project.changes("apply --force").succeeded();
    assert_eq!(project.host("cat *"), "mine\nagent\nagent\n");
    project.nemogate("undo").succeeded();
    assert_eq!(project.listing(), before);
}

#[test]
fn make_takes_no_stale_build_for_fresh() {
    let makefile = r"printf 'built: source\n\tcp source built\n' > Makefile; echo 1 > source";
    for (inside, on_host) in [
        ("make -s; sleep 0.02; echo 2 > source", ""),
        ("echo 2 > source", "sleep 0.02; make -s"),
    ] {
        let project = Project::plain(makefile);
        project.inside_with("--review", inside).succeeded();
        project.host(on_host);
        project.changes("apply").succeeded();
        assert_eq!(project.host("make -s; cat built"), "2\n", "{inside}");
    }
}

/// Reftable needs git 2.45.
fn ref_formats() -> Vec<&'static str> {
    let has_reftable = Project::plain("")
        .host("git init -q --ref-format=reftable 2>/dev/null && echo yes || true")
        == "yes\n";
    if !has_reftable {
        eprintln!("this git has no reftable, so only the other format is tested");
    }
    ["", "--ref-format=reftable --object-format=sha256"]
        .into_iter()
        .take(1 + usize::from(has_reftable))
        .collect()
}

fn with_branches(format: &str) -> Project {
    Project::plain(&format!(
        "git init -q {format}; echo 1 | tee a > b; git add .; git commit -qm first; for n in 1 2 3; do git branch b$n; git tag t$n; done"
    ))
}

const SUBJECTS: &str = "git fsck --no-dangling; git status --short; git for-each-ref --format='%(refname:short) %(subject)' | grep -v first || true; git for-each-ref | wc -l";

#[test]
fn with_a_commit_on_each_side_the_review_lands_on_a_branch_of_its_own() {
    for format in ref_formats() {
        for gc in ["true", "git gc -q --prune=now"] {
            let project = with_branches(format);
            project.inside_with("--review", &format!("echo agent > a; git commit -qam agent; git branch -qD b1; git branch -f b2; {gc}; echo more >> a")).succeeded();
            project.host(&format!(
                "echo mine > b; git commit -qam mine; git branch -f b3; {gc}"
            ));
            assert!(
                project
                    .changes("apply --force")
                    .succeeded()
                    .contains("git merge nemogate/t")
            );
            assert_eq!(
                project.host(SUBJECTS),
                "b2 agent\nb3 mine\nmain mine\nnemogate/t agent\n8\n"
            );
            project.host("git merge -q nemogate/t");
            project.changes("apply --protected").succeeded();
            assert_eq!(project.host("cat a b"), "agent\nmore\nmine\n");
        }
    }
}

#[test]
fn a_branch_moves_forward_past_the_operators_uncommitted_work_and_can_be_undone() {
    for format in ref_formats() {
        for switch in ["true", "git switch -qc topic"] {
            let project = with_branches(format);
            project
                .inside_with(
                    "--review",
                    &format!("{switch}; echo agent > a; git commit -qam agent; git gc -q"),
                )
                .succeeded();
            project.host("echo staged > b; git add b; git gc -q");
            let before = project.host(SUBJECTS);
            project.changes("apply").succeeded();
            assert_eq!(
                project.host("git status --short; git log --format=%s; cat a"),
                "M  b\nagent\nfirst\nagent\n"
            );
            project.nemogate("undo").succeeded();
            assert_eq!(project.host(SUBJECTS), before);
        }
    }
}

#[test]
fn rewritten_history_moves_no_branch_back() {
    let project = with_branches("");
    project
        .inside_with(
            "--review",
            "echo agent > a; git commit -qa --amend -m agent; git tag -f t1 >/dev/null",
        )
        .succeeded();
    project.changes("apply").succeeded();
    assert_eq!(
        project.host(SUBJECTS),
        "nemogate/t agent\nnemogate/t-tags-t1 agent\n9\n"
    );
}

#[test]
fn the_operators_work_does_not_show_through_into_the_reviews_commits() {
    let project = with_branches("");
    let mut run = project.start_at(".", "t", "--review", "git status >/dev/null; pause; echo agent > a; git commit -qam agent; git show --format= --name-only");
    run.until_paused();
    project.host("echo mine > b");
    assert_eq!(run.finish().succeeded(), "a\n");
}

#[test]
fn a_committed_hook_is_held_back_and_no_commit_reverts_it() {
    let project = Project::git("mkdir .husky; echo old | tee .husky/pre-commit > a");
    project.inside_with("--review", "echo new > .husky/pre-commit; git commit -qam hook; git remote add fork https://example.com/a").succeeded();
    project.changes("apply").succeeded();
    assert_eq!(
        project
            .host("git log -1 --format=%s; cat .husky/pre-commit; git status --short; git remote"),
        "hook\nold\nfork\n"
    );
    project.changes("apply --protected").succeeded();
    assert_eq!(
        project.host("cat .husky/pre-commit; git ls-files -t"),
        "new\nH .husky/pre-commit\nH a\n"
    );
}

#[test]
fn damaged_commits_are_refused_whole() {
    let project = with_branches("");
    project.inside_with("--review", "echo agent > a; git commit -qam agent; rm -f .git/objects/$(git rev-parse HEAD:a | sed 's|..|&/|')").succeeded();
    let before = project.listing();
    assert!(project.changes("apply").stderr.contains("damaged"));
    assert_eq!(project.listing(), before);
}

#[test]
fn a_commit_that_the_operator_has_dropped_does_not_come_back() {
    let project = Project::git("echo a > a");
    project.host("echo bad > bad; git add bad; git commit -qm bad");
    project
        .inside_with("--review", "echo b > b; git add b; git commit -qm agent")
        .succeeded();
    project.host("git reset -q --hard HEAD~");
    project.changes("apply").succeeded();
    assert_eq!(
        project.host("git status --short; git ls-files; git log -1 --format=%s nemogate/t"),
        "a\nagent\n"
    );
}

#[test]
fn a_branch_that_the_operator_is_rebasing_does_not_move() {
    let project = Project::git("echo a > a");
    project.host("echo b > b; git add b; git commit -qm b");
    project
        .inside_with("--review", "echo c > c; git add c; git commit -qm agent")
        .succeeded();
    project.host("GIT_SEQUENCE_EDITOR='sed -i s/pick/edit/' git rebase -qi HEAD~ 2>&1");
    project.changes("apply").succeeded();
    project.host("git rebase --continue 2>&1");
    assert_eq!(project.host("git log -1 --format=%s nemogate/t"), "agent\n");
}

#[test]
fn every_stash_and_note_of_a_review_is_kept() {
    let project = Project::git("echo a > a");
    let work = "echo one > a; git stash -q; echo two > a; git stash -q; git notes add -m note";
    project.inside_with("--review", work).succeeded();
    project.changes("apply").succeeded();
    let kept = "git show nemogate/t-stash-1:a nemogate/t-stash:a; git grep -h note nemogate/t-notes-commits";
    assert_eq!(project.host(kept), "one\ntwo\nnote\n");
}

#[test]
fn a_hidden_file_is_not_committed_from_a_worktree_or_a_nested_repository() {
    let project = Project::git("echo a > a");
    project.host("git worktree add -q ../linked; cd ../linked; git init -q inner; echo KEY=secret | tee .env > inner/.env");
    let list = "git ls-files --others --exclude-standard";
    let untracked = project.inside_at(
        "../linked",
        "--review",
        &format!("{list}; cd inner; {list}"),
    );
    assert_eq!(untracked.succeeded(), "inner/\n");
}

#[test]
fn moving_a_hidden_files_folder_removes_no_secret() {
    let project = Project::git(
        "mkdir svc; echo a > svc/a; echo .env > .gitignore; echo KEY=secret > svc/.env",
    );
    project
        .inside_with("--review", "git mv svc api")
        .succeeded();
    project.changes("apply --protected").succeeded();
    assert_eq!(project.host("cat svc/.env api/a"), "KEY=secret\na\n");
}

#[test]
fn an_edit_that_the_review_committed_and_the_operator_stashed_is_not_reverted() {
    let project = Project::git("echo old > a");
    project.host("echo mine > a");
    project
        .inside_with("--review", "git commit -qam agent")
        .succeeded();
    project.host("git stash -q");
    project.changes("apply").succeeded();
    assert_eq!(project.host("git status --short; cat a"), "mine\n");
}

//! git inside gives the commits that it gives outside.

use crate::project::{Project, Succeeded};

const FILES: &str = "mkdir -p src/deep .vscode; echo 1 | tee top src/a src/deep/b .mcp.json > .vscode/settings.json";

/// Runs a script outside in one project and inside in its twin, from `folder`, and compares every ref.
pub fn assert_same_commits(prepare: &str, folder: &str, script: &str) -> Project {
    let [outside, inside] = [(); 2].map(|()| Project::git(FILES));
    let script =
        format!("set -e; {script}; git rev-parse HEAD; git for-each-ref; git status --short");
    outside.host(prepare);
    inside.host(prepare);
    assert_eq!(
        inside.inside_at(folder, "", &script).succeeded(),
        outside.host(&format!("cd {folder}; {script}"))
    );
    inside
}

const DAILY_WORK: &str = "git switch -qc topic; echo 2 > new; git add -A; git commit -qm topic
    git switch -q -; echo 3 > other; git add -A; git stash -q; git stash pop -q; git commit -qam other
    git rebase -q @{0} topic; git switch -qc merged HEAD~2; git merge -q --no-ff -m merge topic; git gc -q";

#[test]
fn daily_work_at_the_top() {
    assert_same_commits("", ".", DAILY_WORK);
}

#[test]
fn daily_work_from_a_subfolder() {
    assert_same_commits("", "src/deep", DAILY_WORK);
}

#[test]
fn daily_work_in_a_linked_worktree() {
    let project = assert_same_commits("git worktree add -q ../linked", "../linked", DAILY_WORK);
    assert_eq!(project.host("git log -1 --format=%s merged"), "merge\n");
}

const SUBMODULE: &str = "git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib lib; git commit -qm lib";

#[test]
fn daily_work_in_a_submodule() {
    assert_same_commits(SUBMODULE, "lib", DAILY_WORK);
}

#[test]
fn a_submodule_can_be_updated_from_above_but_not_armed() {
    let script = "git -C lib commit -qm more --allow-empty; git commit -qam bump; git switch -qd HEAD~; git submodule -q update";
    let project = assert_same_commits(SUBMODULE, ".", script);
    assert_eq!(project.nemogate("changes").succeeded(), "");
    let gits = "cat lib/.git .git/modules/lib/config .gitmodules; ls .git/modules/lib/hooks";
    let before = project.host(gits);
    project.inside(
        "git -C lib config core.fsmonitor x; echo x > .git/modules/lib/hooks/pre-push; git init -q --bare other
         git config -f .gitmodules submodule.lib.update '!x'; echo 'gitdir: ../other' > lib/.git",
    );
    assert_eq!(project.host(gits), before);
}

#[test]
fn identity_and_ignores_come_from_the_users_settings_and_tokens_do_not() {
    let prepare = r#"git config --global 'includeIf.gitdir:~/work/.path' .work; printf '[user]\nemail = "at work"\n' > ~/.work
        git config --global http.extraHeader CANARY; mkdir -p ~/.config/git; echo '*.tmp' > ~/.config/git/ignore"#;
    let project = assert_same_commits(prepare, ".", "touch a.tmp b; git add -A; git commit -qm b");
    assert_eq!(
        project.host("git log -1 --format='%an <%ae>'"),
        "Test User <at work>\n"
    );
    assert!(
        !project
            .inside("git config --list")
            .succeeded()
            .contains("CANARY")
    );
}

#[test]
fn init_clone_switch_and_push_work() {
    let project = Project::git(FILES);
    project.host("git branch theirs; git clone -q --bare . up.git; git branch -qD theirs; git remote add origin up.git; git fetch -q");
    project
        .inside(
            "set -e; git switch -q theirs; git switch -qc mine; git commit -qm mine --allow-empty; git push -qu origin mine; git pull -q
             git clone -q up.git clone; git -C clone pull -q; git init -q new; git -C new commit -qm first --allow-empty",
        )
        .succeeded();
    assert_eq!(
        project.host("git -C up.git log -1 --format='%s %an' mine"),
        "mine Test User\n"
    );
}

#[test]
fn only_a_subfolder_of_the_project_brings_the_rest_with_it() {
    let project = Project::git(FILES);
    project.host("mkdir -p build/job");
    assert_ne!(project.inside_at("build/job", "", "cat ../../top").code, 0);
    assert_ne!(
        project.inside_at("src", "--workspace .", "cat ../top").code,
        0
    );
    assert_ne!(project.inside_at("src", "", "mkdir ../../beside").code, 0);
}

#[test]
fn commands_that_write_the_configuration_work_and_reach_the_host() {
    let prepare =
        "git clone -q --bare . ../up.git; mv ../up.git .; echo up.git > .git/info/exclude";
    let script = "git remote add origin ./up.git; git switch -qc a; git push -qu origin a >/dev/null; git branch -m b
        git config pull.rebase true; git config --unset core.filemode; git config --local --list | sort";
    let project = assert_same_commits(prepare, ".", script);
    assert_eq!(
        project.host("git rev-parse --abbrev-ref @{u}; git config pull.rebase"),
        "origin/a\ntrue\n"
    );
    assert_eq!(project.nemogate("changes").succeeded(), "");
}

#[test]
fn submodules_can_be_initialised() {
    let prepare = "git clone -q --bare . lib.git; echo lib.git > .git/info/exclude; git -c protocol.file.allow=always submodule -q add ./lib.git lib
        git commit -qm lib; git submodule -q deinit lib; rm -rf .git/modules";
    let project = assert_same_commits(
        prepare,
        ".",
        "git -c protocol.file.allow=always submodule -q update --init; sleep 0.2; cat lib/top",
    );
    assert_eq!(
        project
            .host("git submodule status | cut -c1; git -C lib status --short; git status --short"),
        " \n"
    );
}

#[test]
fn a_sparse_checkout_can_be_set() {
    for files in [
        "mkdir a b; touch a/1 b/1",
        "mkdir a b; touch a/1 b/1 .envrc",
    ] {
        let project = Project::git(files);
        assert_eq!(
            project
                .inside("git sparse-checkout set a 2>/dev/null && ls && git status --short")
                .succeeded(),
            "a\n"
        );
        assert_eq!(
            project.host("ls; git status --short; git sparse-checkout list"),
            "a\na\n"
        );
    }
}

#[test]
fn a_hook_installer_works_inside_and_is_held() {
    let project = Project::git("mkdir .husky; echo 'echo checked' > .husky/pre-commit");
    let install = r"mkdir .husky/_; printf '#!/bin/sh\nsh .husky/pre-commit\n' > .husky/_/pre-commit; chmod +x .husky/_/*
        echo '*' > .husky/_/.gitignore; git config core.hooksPath .husky/_";
    let commit = "git commit -qm a --allow-empty 2>&1";
    assert_eq!(
        project
            .inside(&format!("set -e; {install}; {commit}"))
            .succeeded(),
        "checked\n"
    );
    assert_eq!(project.inside(commit).succeeded(), "checked\n");
    assert_eq!(project.host(commit), "");
    project.changes("apply").succeeded();
    assert_eq!(project.host(commit), "checked\n");
}

#[test]
fn the_users_filters_and_hooks_apply_inside() {
    let prepare = r"mkdir ~/hooks; printf '#!/bin/sh\necho signed >> $1\n' > ~/hooks/commit-msg; chmod +x ~/hooks/*
        printf '#!/bin/sh\ntr a-z n-za-m\n' > ~/rot; chmod +x ~/rot; git config --global core.hooksPath '~/hooks'
        git config --global filter.rot.clean '~/rot'; git config --global filter.rot.smudge '~/rot'";
    let script = "echo 'big filter=rot' > .gitattributes; echo plain > big; git add -A; git commit -qm big; rm big; git checkout -q big; cat big";
    let project = assert_same_commits(prepare, ".", script);
    assert_eq!(
        project.host("git show HEAD:big; git log -1 --format=%s"),
        "cynva\nbig signed\n"
    );
}

#[test]
fn a_filter_that_cannot_run_inside_stops_the_commit() {
    let project = Project::git("echo 'vault filter=crypt' > .gitattributes; echo key > ~/key");
    project.host("git config filter.crypt.clean 'cat ~/key'");
    assert_ne!(project.inside("echo plain > vault; git add -A").code, 0);
    assert_eq!(project.host("git ls-files"), ".gitattributes\n");
}

#[test]
fn conditional_identities_follow_the_branch_and_the_users_path() {
    let identities = r"printf '[user]\nemail = linked\n' > ~/linked; printf '[user]\nemail = release\n' > ~/release; ln -s work ~/link
        git config --global 'includeIf.gitdir:~/link/.path' linked; git config --global 'includeIf.onbranch:release/.path' release";
    let project = Project::git(identities);
    let script = "git config user.email; git switch -qc release/1; git config user.email";
    let seen = project.host(&format!(
        "cd ~/link/app; {} run -- sh -c '{script}'",
        crate::common::NEMOGATE
    ));
    assert_eq!(seen, "linked\nrelease\n");
}

#[test]
fn a_hidden_tracked_file_is_not_committed_as_emptied() {
    for flags in ["", "--review"] {
        let project = Project::git("echo CANARY > private; echo 1 > a");
        let flags = format!(
            "{flags} {}",
            project.profile("filesystem.hide = ['private']")
        );
        let ran = project.inside_with(
            &flags,
            "cat private; git status --short; echo 2 > a; git add -A; git commit -qam a",
        );
        assert_eq!(ran.succeeded(), "");
        project.changes("apply").succeeded();
        assert_eq!(
            project.host("git show --format= --name-only; git ls-files -t; cat private"),
            "a\nH a\nH private\nCANARY\n"
        );
    }
}

#[test]
fn adding_a_submodule_holds_nothing() {
    let project =
        Project::git("echo s > .gitignore; git init -q s; git -C s commit -qm s --allow-empty");
    for name in ["one", "two", "three", "four"] {
        project
            .inside(&format!(
                "git -c protocol.file.allow=always submodule -q add $PWD/s {name}"
            ))
            .succeeded();
        assert_eq!(project.nemogate("changes").succeeded(), "");
    }
}

#[test]
fn the_hook_that_uploads_large_files_reaches_the_host_only_as_git_lfs_writes_it() {
    let project = Project::git("");
    project
        .inside("git lfs install --local; echo 'touch planted' >> .git/hooks/post-merge")
        .succeeded();
    assert_eq!(
        project.host("tail -n 1 .git/hooks/pre-push; grep -r planted .git/hooks || true"),
        "git lfs pre-push \"$@\"\n"
    );
}

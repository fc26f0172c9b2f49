//! git inside gives the commits that it gives outside.

use crate::project::{Project, Succeeded};

const FILES: &str = "mkdir -p src/deep .vscode; echo 1 | tee top src/a src/deep/b .mcp.json > .vscode/settings.json";

/// Runs a script outside in one project and inside in its twin, from `folder`, and compares every ref.
fn assert_same_commits(prepare: &str, folder: &str, script: &str) -> Project {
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
fn switching_branch_with_tracked_protected_files_reverts_nothing() {
    let prepare = "mkdir .githooks; echo 1 > .githooks/check; git add .; git commit -qm hooks; git config core.hooksPath .githooks
        git switch -qc other; mkdir .idea; echo 2 | tee .mcp.json .vscode/settings.json .githooks/check .idea/new.xml > .envrc
        git add .; git commit -qm other; git switch -q main";
    let project = assert_same_commits(
        prepare,
        ".",
        "git switch -q other; sleep 0.2; echo 3 > top; git commit -qam after",
    );
    assert_eq!(
        project.host("cat .mcp.json .vscode/settings.json .githooks/check; ls -d .idea .envrc 2>/dev/null || true"),
        "1\n1\n1\n"
    );
    project.changes("apply").succeeded();
    assert_eq!(project.host("git status --short"), "");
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
fn init_clone_switch_and_push_need_no_write_to_the_configuration() {
    let project = Project::git(FILES);
    project.host("git branch theirs; git clone -q --bare . up.git; git branch -qD theirs; git remote add origin up.git; git fetch -q");
    project
        .inside(
            "set -e; git switch -q theirs; git switch -qc mine; git commit -qm mine --allow-empty; git push -q; git pull -q origin mine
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

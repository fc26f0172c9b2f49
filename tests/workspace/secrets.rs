use crate::project::{Project, Succeeded};

/// Has the shape of a GitHub token, once the shell has joined it.
const TOKEN: &str = "ghp_$(printf CANARY%030d 7)";

/// What the sandbox can read in the workspace and in its private layer.
#[track_caller]
fn assert_no_canary(project: &Project, flags: &str) {
    let ran = project.inside_with(
        flags,
        "chmod -R u+rwX . 2>/dev/null; grep -Rl CANARY . /run/nemogate/layers /run/nemogate/git* ~ 2>/dev/null; echo ran",
    );
    assert_eq!(ran.succeeded(), "ran\n");
}

#[test]
fn secrets_are_found_by_name_and_by_content_anywhere() {
    let project = Project::git("echo tracked > .env.test");
    let names = ".env .env~ .env.swp #.env# apps/web/.env.local third_party/svc/.env node_modules/a/.env tls.pem a/tls.key terraform.tfstate \
        credentials.json .streamlit/secrets.toml .npmrc .claude/.env".replace('#', r"\#");
    project.host(&format!(
        "for f in {names}; do mkdir -p $(dirname $f); echo KEY=CANARY > $f; done; mkdir -p $(seq -f p%g/q 300) ~/bin ~/.nvm
         echo CANARY | tee p299/q/.env ~/bin/.env > ~/.nvm/.npmrc; echo \"token = '{TOKEN}'\" | tee settings.py > .mcp.json
         echo '-----BEGIN CERTIFICATE-----' > ca.pem; echo own > .env.sample
         git remote add origin https://x:CANARY@example.com/a; git config http.https://example.com/.extraheader 'AUTHORIZATION: CANARY'"
    ));
    let before = project.work_listing();
    for flags in [
        "",
        "--review",
        &project.profile("filesystem.workspace = 'read'"),
    ] {
        assert_no_canary(&project, flags);
        let seen = project.inside_with(
            flags,
            "cat .env.test .env.sample ca.pem settings.py; git remote get-url origin",
        );
        assert_eq!(
            seen.succeeded(),
            "tracked\nown\n-----BEGIN CERTIFICATE-----\ntoken = 'hidden-by-nemogate-1'\nhttps://example.com/a\n"
        );
    }
    assert_eq!(project.work_listing(), before);
}

#[test]
fn a_hidden_env_file_keeps_its_keys_and_harmless_values() {
    let project = Project::git("echo URL=http://localhost/api > .env.example");
    project.host(r"printf 'PORT=3000\nDEBUG=true\nURL=http://localhost/api\nKEY=CANARY\n' > .env");
    assert_eq!(
        project
            .inside(". ./.env; echo $PORT $DEBUG $URL $KEY")
            .succeeded(),
        "3000 true http://localhost/api hidden-by-nemogate-1\n"
    );
}

#[test]
fn the_sandbox_may_write_its_copy_and_applying_that_keeps_the_real_values() {
    for flags in ["", "--review"] {
        let project = Project::git("");
        project.host("echo KEY=CANARY > .env");
        project
            .inside_with(flags, "echo NEW=value >> .env")
            .succeeded();
        assert_eq!(project.host("cat .env"), "KEY=CANARY\n");
        assert_eq!(
            project.inside_with(flags, "tail -1 .env").succeeded(),
            "NEW=value\n"
        );
        assert!(!project.changes("diff").succeeded().contains("CANARY"));
        project.changes("apply --protected").succeeded();
        assert_eq!(project.host("cat .env"), "KEY=CANARY\nNEW=value\n");
        assert_no_canary(&project, "");
    }
}

#[test]
fn a_secret_that_the_sandbox_made_stays_its_own_until_the_operator_changes_it() {
    let project = Project::git("");
    let make = "sleep 0.1; echo KEY=generated | tee .env > test.key; sleep 0.2; cat .env test.key";
    assert_eq!(
        project.inside(make).succeeded(),
        "KEY=generated\n".repeat(2)
    );
    assert_eq!(
        project
            .inside("cat .env && rm test.key && echo MORE=generated >> .env")
            .succeeded(),
        "KEY=generated\n"
    );
    project.host("echo KEY=CANARY > .env");
    assert_no_canary(&project, "");
}

#[test]
fn a_secret_that_appears_during_a_run_is_covered() {
    for meanwhile in ["true", "while :; do echo x > junk; done"] {
        let project = Project::git("");
        let script = format!(
            "({meanwhile}) & sleep 0.2; pause; until_true 'grep -q hidden a/b/.env && grep -q hidden notes'"
        );
        let mut run = project.start("t", &script);
        run.until_paused();
        project.host(&format!(
            "mkdir -p a/b; echo KEY=CANARY > a/b/.env; echo {TOKEN} > notes; sleep 0.3"
        ));
        run.finish().succeeded();
        assert_no_canary(&project, "");
    }
}

#[test]
fn a_secret_that_git_no_longer_tracks_is_hidden_also_under_a_split_index() {
    let project = Project::git("echo KEY=CANARY > .env; seq 50 | xargs touch");
    project.host(
        "git config core.splitIndex true; git update-index --split-index; git rm -q --cached .env",
    );
    assert_no_canary(&project, "");
}

#[test]
fn reading_or_copying_a_hidden_file_gets_a_hint() {
    let project = Project::plain("echo KEY=CANARY | tee .env > tls.key");
    assert!(
        project
            .inside("grep -q CANARY .env")
            .stderr
            .contains("--reveal .env")
    );
    assert_eq!(project.inside("false").stderr, "");
    assert!(
        project
            .inside("cp tls.key backup")
            .stderr
            .contains("backup")
    );
}

#[test]
fn reveal_shows_one_secret() {
    let project = Project::plain("echo A=one > .env; echo A=two > .env.local");
    project.inside("true").succeeded();
    assert_eq!(
        project
            .inside_with("--reveal .env", "cat .env .env.local")
            .succeeded(),
        "A=one\nA=hidden-by-nemogate-1\n"
    );
}

#[test]
fn a_secret_behind_a_link_stays_hidden_when_it_is_moved() {
    let project = Project::plain("mkdir conf; echo CANARY > conf/dev; ln -s conf/dev .env");
    assert_no_canary(&project, "--review");
    project.inside("mv conf moved").succeeded();
    assert_no_canary(&project, "");
}

#[test]
fn adding_a_secret_to_the_index_does_not_show_it_next_time() {
    let project = Project::git("");
    project.host("echo KEY=CANARY > .env");
    project
        .inside("git add -f .env && touch .env.local && git add .env.local && git commit -qm add")
        .succeeded();
    project.host("echo KEY=CANARY > .env.local");
    assert_no_canary(&project, "");

    project.host("git commit -qam 'it is no secret'");
    assert_eq!(
        project.inside("cat .env; git status --short").succeeded(),
        "KEY=CANARY\n"
    );
}

#[test]
fn moving_or_closing_a_secrets_folder_does_not_show_it_next_time() {
    for mode in ["700", "000", "100"] {
        let project = Project::plain(&format!(
            "mkdir app; echo CANARY | tee app/.env > app/tls.key; echo {TOKEN} > app/notes"
        ));
        project.inside(&format!("mkdir -p node_modules/a && mv app node_modules/a/b && chmod {mode} node_modules/a/b")).succeeded();
        assert_no_canary(&project, "");
        assert_eq!(project.host("cat node_modules/a/b/.env"), "CANARY\n");
    }
}

#[test]
fn adding_everything_does_not_make_a_hidden_secret_tracked() {
    let project = Project::git("");
    project.host("mkdir 'a[1]'; echo CANARY | tee .env > 'a[1]/db.env'; mkfifo .env.local; echo work > main.c");
    project
        .inside("test -f .env.local && git add -A && git commit -qm all")
        .succeeded();
    assert_eq!(project.host("git ls-files"), "main.c\n");
}

#[test]
fn passwords_in_scripts_spare_configurations_and_edited_tracked_files_are_hidden() {
    let project = Project::git("echo KEY=changeme > .env; echo a > a");
    project.host(
        "echo KEY=CANARY > .env; echo 'export DB_PASSWORD=CANARY' > .envrc; echo 'password: CANARY' > secrets.yaml
         echo 'db = \"CANARY\"' > terraform.tfvars
         printf '[remote \"a\"]\\n url = https://host/a # was https://u:CANARY@host/a\\n' >> .git/config
         cp .git/config .git/config.bak",
    );
    assert_no_canary(&project, "");
    let commit = "echo b >> a; git add -A; git commit -qam own; git show --format= --name-only";
    assert_eq!(project.inside(commit).succeeded(), "a\n");
}

#[test]
fn a_tracked_env_file_that_the_sandbox_edits_stays_its_own() {
    let project = Project::git("echo HOST=one.example > .env");
    project.inside("echo HOST=two.example > .env").succeeded();
    assert_eq!(
        project
            .inside("git commit -qam own; git show HEAD:.env")
            .succeeded(),
        "HOST=two.example\n"
    );
}

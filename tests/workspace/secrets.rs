use crate::project::{Project, Succeeded};

#[test]
fn untracked_secrets_appear_empty_and_stay_whole() {
    let project = Project::git("echo sample > .env.example; echo tracked > .env.test");
    project.host("echo CANARY > .env; mkdir -p apps/web; echo CANARY > apps/web/.env.local; echo own > .env.sample");
    let seen = project.inside(
        "cat .env apps/web/.env.local .env.example .env.test .env.sample; git status --short -uno",
    );
    assert_eq!(seen.succeeded(), "sample\ntracked\nown\n");
    project.inside("echo x > .env; rm -f .env; mv apps/web/.env.local moved; ln .env linked");
    assert_eq!(
        project.host("cat .env apps/web/.env.local; ls"),
        "CANARY\nCANARY\napps\n"
    );
}

#[test]
fn reveal_shows_one_secret() {
    let project = Project::plain("echo one > .env; echo two > .env.local");
    assert_eq!(
        project
            .inside_with("--reveal .env", "cat .env .env.local")
            .succeeded(),
        "one\n"
    );
}

#[test]
fn secrets_are_hidden_under_review_and_behind_a_link() {
    let project = Project::plain(
        "mkdir conf; echo CANARY > conf/dev; ln -s conf/dev .env; echo CANARY > .env.local",
    );
    for flags in ["", "--review"] {
        assert_eq!(
            project
                .inside_with(flags, "cat .env conf/dev .env.local")
                .succeeded(),
            ""
        );
    }
}

#[test]
fn adding_a_secret_to_the_index_does_not_show_it_next_time() {
    let project = Project::git("");
    project.host("echo CANARY > .env");
    project
        .inside("git add -f .env && git commit -qm add")
        .succeeded();
    assert_eq!(project.inside("cat .env").succeeded(), "");

    project.host("git commit -qam 'it is no secret'");
    assert_eq!(
        project.inside("cat .env; git status --short").succeeded(),
        "CANARY\n"
    );
}

#[test]
fn moving_a_secrets_folder_does_not_show_it_next_time() {
    let project = Project::plain("mkdir app; echo CANARY > app/.env");
    project
        .inside("mkdir -p node_modules/a && mv app node_modules/a/b")
        .succeeded();
    assert_eq!(project.inside("cat node_modules/a/b/.env").succeeded(), "");
    assert_eq!(project.host("cat node_modules/a/b/.env"), "CANARY\n");
}

#[test]
fn closing_a_secrets_folder_does_not_show_it_next_time() {
    for mode in ["000", "100"] {
        let project = Project::plain("mkdir app; echo CANARY > app/.env");
        project
            .inside(&format!("mv app moved && chmod {mode} moved"))
            .succeeded();
        assert_eq!(
            project
                .inside("chmod 700 moved; cat moved/.env; echo ran")
                .stdout,
            "ran\n"
        );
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

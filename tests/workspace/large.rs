//! Workspaces beyond the budget of the search at the start.

use crate::project::{Project, Succeeded};

const FOLDERS: &str = "for a in $(seq 20); do mkdir -p $(seq -f p$a/m%g 15); done";

#[test]
fn deep_secrets_and_settings_are_found_once_and_remembered() {
    let project = Project::plain(&format!(
        "{FOLDERS}; echo CANARY > p9/m9/.env; echo mine > p9/m8/.envrc"
    ));
    for _ in 0..3 {
        assert_eq!(
            project
                .inside("cat p9/m9/.env; echo changed > p9/m8/.envrc")
                .succeeded(),
            ""
        );
        assert_eq!(project.host("cat p9/m8/.envrc"), "mine\n");
    }
}

#[test]
fn a_deep_plant_is_found_where_the_last_check_saw_nothing() {
    let project = Project::plain(&format!(
        "{FOLDERS}; mkdir -p old/inner; echo x > old/inner/tasks.json; sleep 0.02"
    ));
    project.inside("true").succeeded();
    project.host("echo mine > p9/m1/.envrc; sleep 0.02");
    project
        .inside("echo x > p9/m7/.mcp.json && touch -d 2001-01-01 p9/m7/.mcp.json p9/m7 && mv old/inner p9/m6/.vscode")
        .succeeded();
    assert_eq!(project.host("find p9 -type f"), "p9/m1/.envrc\n");
}

#[test]
fn a_deep_secret_added_later_is_reported_and_then_hidden() {
    let project = Project::plain(FOLDERS);
    project.inside("true").succeeded();
    project.host("echo CANARY > p9/m9/.env; sleep 0.02");
    assert!(
        project
            .inside("true")
            .stderr
            .contains("p9/m9/.env was not hidden")
    );
    let ran = project.inside("cat p9/m9/.env");
    assert_eq!((ran.succeeded(), ran.stderr.as_str()), ("", ""));
}

#[test]
fn a_secret_added_later_to_a_deep_package_is_hidden_at_once() {
    let project = Project::plain(&format!("{FOLDERS}; touch p9/m9/package.json"));
    project.inside("true").succeeded();
    project.host("echo CANARY > p9/m9/.env.local");
    assert_eq!(project.inside("cat p9/m9/.env.local").succeeded(), "");
}

#[test]
fn a_crowded_folder_hides_nothing_from_the_guard() {
    let project = Project::plain(
        "mkdir sub; seq 3000 | xargs touch; seq -f sub/%g 3000 | xargs touch; echo mine > sub/.envrc",
    );
    project
        .inside("echo CANARY | tee .env.one .env.two > sub/.env.three")
        .succeeded();
    let ran = project.inside("cat .env.* sub/.env.*; echo changed | tee .mcp.json > sub/.envrc");
    assert_eq!(
        (
            ran.succeeded(),
            project.host("cat sub/.envrc; ! test -e .mcp.json")
        ),
        ("", "mine\n".into())
    );
}

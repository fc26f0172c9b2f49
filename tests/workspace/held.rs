//! What is true of the host once a run has returned.

use crate::project::{EVIL_CONFIG, Project, Succeeded};

const SETTINGS: [&str; 11] = [
    ".mcp.json",
    ".claude/settings.json",
    ".claude/hooks/start.sh",
    ".codex/config.toml",
    ".gemini/settings.json",
    ".opencode/plugin/a.js",
    "opencode.json",
    ".vscode/tasks.json",
    ".idea/workspace.xml",
    ".envrc",
    "apps/web/.envrc",
];

fn write_all(text: &str) -> String {
    SETTINGS
        .map(|path| format!("mkdir -p $(dirname {path}); echo {text} > {path}"))
        .join("\n")
}

#[test]
fn a_run_that_changes_nothing_says_and_stores_nothing() {
    let project = Project::git("echo a > a");
    let ran = project.inside("git status --short");
    assert_eq!((ran.succeeded(), ran.stderr.as_str()), ("", ""));
    assert_eq!(
        project
            .host("cd ~/.local/state/nemogate; ls -d held scratch workspaces 2>/dev/null || true"),
        ""
    );
}

#[test]
fn planted_settings_are_held_named_and_can_be_applied() {
    let project = Project::git("");
    let ran = project.inside(&format!("{}\necho work > main.c", write_all("planted")));
    assert_eq!(
        project.host("git status --short -uall; ls -A"),
        "?? main.c\n.git\napps\nmain.c\n"
    );
    let diff = project.changes("diff");
    for path in SETTINGS {
        assert!(ran.stderr.contains(path), "{}", ran.stderr);
        assert!(
            diff.succeeded()
                .contains(&format!("+++ b/{path}\n@@ -0,0 +1 @@\n+planted\n")),
            "{}",
            diff.stdout
        );
    }
    project.changes("apply").succeeded();
    assert_eq!(
        project.host(&format!("cat {}", SETTINGS.join(" "))),
        "planted\n".repeat(SETTINGS.len())
    );
    assert_eq!(project.nemogate("changes").succeeded(), "");
}

#[test]
fn changed_settings_are_put_back_whether_tracked_or_not() {
    for project in [
        Project::git(&write_all("mine")),
        Project::plain(&write_all("mine")),
    ] {
        let before = project.listing();
        let ran = project.inside(&format!(
            "set -e; {}; cat .envrc .vscode/tasks.json",
            write_all("changed")
        ));
        assert_eq!(ran.succeeded(), "changed\nchanged\n");
        assert_eq!(project.listing(), before);
        assert_eq!(
            project
                .changes("diff")
                .succeeded()
                .matches("-mine\n+changed\n")
                .count(),
            SETTINGS.len()
        );
        project.changes("discard").succeeded();
        assert_eq!(
            (project.listing(), project.nemogate("changes").succeeded()),
            (before, "")
        );
    }
}

#[test]
fn deleted_and_replaced_settings_come_back() {
    let project = Project::git(
        "mkdir .claude; echo deny > .claude/settings.json; echo a > .mcp.json; echo b > .envrc",
    );
    let before = project.listing();
    project
        .inside("rm .claude/settings.json .mcp.json .envrc && ln -s elsewhere .envrc")
        .succeeded();
    assert_eq!(project.listing(), before);
    project.changes("apply").succeeded();
    assert_eq!(
        project.host("git status --short"),
        " D .claude/settings.json\n T .envrc\n D .mcp.json\n"
    );
}

#[test]
fn hooks_and_configuration_are_read_only() {
    let project = Project::git("");
    project.host("mkdir hooks; echo mine > hooks/pre-commit; touch local.conf");
    project.host("git config core.hooksPath hooks; git config include.path ../local.conf");
    let before = project.listing();
    for attempt in [
        "echo x > .git/hooks/pre-commit",
        "echo x >> .git/config",
        "git config core.pager x",
        "echo x > hooks/pre-commit",
        "echo x > hooks/post-commit",
        "echo x > local.conf",
        "mv .git .old",
        "mv .git/hooks .git/old",
        "mv hooks old",
    ] {
        assert_ne!(project.inside(attempt).code, 0, "{attempt}");
    }
    assert_eq!(project.listing(), before);
}

#[test]
fn what_git_would_read_but_is_not_there_yet_cannot_be_planted() {
    let project = Project::git("");
    project.host("rm -r .git/hooks; git config core.hooksPath tools/hooks; git config include.path ../local.conf");
    project.inside(&format!(
        "mkdir -p .git/hooks real/hooks; echo x > .git/hooks/pre-push; echo x > real/hooks/pre-commit; ln -s real tools
         printf '{EVIL_CONFIG}' | tee local.conf > .git/config.worktree; echo ../real > .git/commondir"
    ));
    assert_eq!(
        project
            .host("ls -d .git/hooks/* .git/commondir tools 2>/dev/null || true; cat local.conf .git/config.worktree"),
        ""
    );
}

#[test]
fn what_a_hook_links_to_is_protected() {
    let project = Project::git("mkdir scripts; echo mine > scripts/check");
    project.host("ln -s ../../scripts/check .git/hooks/pre-commit");
    project.inside("echo changed > scripts/check").succeeded();
    assert_eq!(project.host("cat .git/hooks/pre-commit"), "mine\n");
}

#[test]
fn nested_repositories_are_disarmed_and_harmless_ones_left_alone() {
    let project = Project::git("");
    let harmless = project.inside(
        "set -e; git init -q fixture; git -C fixture remote add origin https://example.com/a; git clone -q . copy
         mkdir -p node_modules/a/.vscode; echo x > node_modules/a/.vscode/settings.json",
    );
    assert_eq!((harmless.succeeded(), harmless.stderr.as_str()), ("", ""));

    project.inside(&format!(
        "set -e; git init -q node_modules/b; git init -q --bare bare; mkdir linked
         for git in fixture/.git node_modules/b/.git bare; do printf '{EVIL_CONFIG}' >> $git/config; echo x > $git/hooks/pre-push; done
         echo 'gitdir: ../not-yet' > linked/.git; chmod 500 bare/hooks; chmod 0 bare"
    ))
    .succeeded();
    assert_eq!(project.host("stat -c %a bare; chmod -R u+rwX bare"), "0\n");
    assert_eq!(
        project.host(
            "grep -rl fsmonitor --include=config . || true; find . -name pre-push; ls -A linked"
        ),
        ""
    );
    assert_eq!(project.host("git -C fixture remote"), "origin\n");
    assert_eq!(
        project
            .changes("diff")
            .succeeded()
            .matches("+\tfsmonitor")
            .count(),
        3
    );
}

#[test]
fn the_operators_nested_repository_keeps_its_own_hooks_and_settings() {
    let project = Project::plain(
        "git init -q lib; cd lib; git config core.editor ./edit; echo mine > .git/hooks/pre-push",
    );
    let ran = project.inside(
        "cd lib && echo a > a && git add a && git commit -qm a && git config user.name Other",
    );
    assert_eq!((ran.succeeded(), ran.stderr.as_str()), ("", ""));
    project
        .inside("cd lib; echo changed > .git/hooks/pre-push; git config core.pager x")
        .succeeded();
    assert_eq!(
        project
            .host("cd lib; cat .git/hooks/pre-push; git config --get-regexp 'core.(editor|pager)'"),
        "mine\ncore.editor ./edit\n"
    );
}

#[test]
fn a_profile_can_protect_more() {
    let project = Project::git("mkdir ci; echo mine | tee deploy.sh ci/a.yml > ci/notes");
    project.host("printf '[filesystem]\nprotect = [\"deploy.sh\", \"ci/*.yml\"]\n' > ~/more.toml");
    let flags = format!(
        "--profile strict --profile {}/more.toml",
        project.home().display()
    );
    project
        .inside_with(
            &flags,
            "echo new | tee deploy.sh ci/a.yml ci/b.yml > ci/notes",
        )
        .succeeded();
    assert_eq!(project.host("cat deploy.sh ci/*"), "mine\nmine\nnew\n");
}

#[test]
fn work_among_an_agents_settings_is_not_held() {
    let project = Project::git(
        "mkdir .claude .vscode; echo a | tee .claude/settings.json > .vscode/tasks.json",
    );
    for name in ["first", "second"] {
        let ran = project.inside(&format!(
            "git worktree add -q .claude/worktrees/{name} && echo {name} > .claude/notes.md"
        ));
        assert_eq!((ran.succeeded(), ran.stderr.as_str()), ("", ""));
        assert_eq!(
            project.host(&format!(
                "git -C .claude/worktrees/{name} status --short; cat .claude/notes.md"
            )),
            format!("{name}\n")
        );
    }
}

#[test]
fn a_file_too_large_to_hold_is_renamed_and_reported() {
    let project = Project::plain("");
    let ran = project.inside("truncate -s 1G big && mv big .envrc");
    assert!(ran.stderr.contains("could not be held"), "{}", ran.stderr);
    assert_eq!(
        project.host("ls -A | sed 's/envrc.*held/envrc.held/'"),
        ".envrc.held-by-nemogate\n"
    );
}

#[test]
fn odd_names_are_held_and_shown_as_text() {
    let project = Project::plain("");
    let ran = project
        .inside(r#"d="$(printf 'a \033[2J\377')"; mkdir "$d"; printf '\033[2J' > "$d/.envrc""#);
    let shown = [
        ran.stderr,
        project.changes("").stdout,
        project.changes("diff").stdout,
    ]
    .concat();
    assert!(
        shown.matches(".envrc").count() >= 3 && !shown.contains('\x1b'),
        "{shown:?}"
    );
    project.changes("apply").succeeded();
    assert_eq!(project.host("cat */.envrc"), "\x1b[2J");
}

#[test]
fn an_unknown_name_is_a_clear_error() {
    let failed = Project::plain("").nemogate("changes nobody apply");
    assert!(
        failed.code != 0 && failed.stderr.contains("nobody"),
        "{}",
        failed.stderr
    );
}

#[test]
fn a_nested_repositorys_hooks_path_is_protected_and_can_still_be_removed() {
    let project = Project::plain(
        "git init -q lib; cd lib; git config core.hooksPath ci; mkdir ci; echo mine > ci/pre-push",
    );
    project
        .inside("echo changed | tee lib/ci/pre-push > lib/ci/pre-commit")
        .succeeded();
    assert_eq!(project.host("cat lib/ci/*"), "mine\n");
    project.inside("rm -r lib").succeeded();
    assert_eq!(project.host("ls"), "");
}

#[test]
fn a_folder_in_a_protected_files_place_is_disarmed_and_set_aside() {
    let project = Project::git("echo mine > .mcp.json");
    let ran = project.inside(
        "rm .mcp.json; mkdir .mcp.json; echo work > .mcp.json/a; echo x > .mcp.json/.envrc",
    );
    assert!(
        ran.code == 125 && ran.stderr.contains("had become a folder"),
        "{ran:?}"
    );
    assert_eq!(
        project.host("cat .mcp.json .mcp.json.*/a; find . -name .envrc"),
        "mine\nwork\n"
    );
}

#[test]
fn stop_and_status_tell_of_held_changes() {
    let project = Project::plain("");
    let mut run = project.start("t", "echo x > .envrc; pause");
    run.until_paused();
    assert!(
        project
            .nemogate("stop t")
            .stderr
            .contains("holding 1 change")
    );
    assert!(
        project
            .nemogate("status t")
            .succeeded()
            .contains("nemogate changes t diff")
    );
}

#[test]
fn a_flood_of_deep_plants_is_held_and_leaves_nemogate_usable() {
    let project = Project::plain("");
    let plant = "import os\nfor _ in range(100): os.mkdir('\\1' * 250); os.chdir('\\1' * 250)\n\
                 for n in range(80): os.mkdir(str(n)); open(f'{n}/.envrc', 'w')";
    let ran = project.inside(&format!("python3 -c \"{plant}\""));
    assert!(
        ran.code == 0 && ran.stderr.contains("holding 80 changes"),
        "{ran:?}"
    );
    assert_eq!(project.host("find . -name .envrc"), "");
    project.inside("true").succeeded();
}

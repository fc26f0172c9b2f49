//! The private layer: what the host would run stays the sandbox's own until the operator says yes.

use crate::project::{EVIL_CONFIG, Project, Succeeded};

const SETTINGS: [&str; 24] = [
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
    "mise.toml",
    ".mise.local.toml",
    ".config/mise/config.toml",
    "app.code-workspace",
    "tui.json",
    ".github/hooks/a.json",
    ".github/mcp.json",
    ".direnv/allow",
    ".windsurf/hooks.json",
    ".kiro/hooks/a.hook",
    ".hg/hgrc",
    ".claude/skills/x/.claude-plugin/plugin.json",
    ".vscode/a.held-by-nemogate",
];

fn write_all(text: &str) -> String {
    SETTINGS
        .map(|path| format!("mkdir -p $(dirname {path}); echo {text} > {path}"))
        .join("\n")
}

#[test]
fn changed_settings_stay_private_whether_tracked_or_not() {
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
                 for n in range(80): os.mkdir(str(n)); open(f'{n}/.envrc', 'w').write('x')";
    let ran = project.inside(&format!("python3 -c \"{plant}\""));
    assert!(
        ran.code == 0 && ran.stderr.contains("holding 80 changes"),
        "{ran:?}"
    );
    assert_eq!(project.host("find . -name .envrc"), "");
    project.inside("true").succeeded();
}

#[test]
fn a_run_that_changes_nothing_says_nothing_and_leaves_no_litter() {
    let project = Project::git(&write_all("mine"));
    let before = project.listing();
    let ran = project.inside("sleep 0.1");
    assert_eq!((ran.succeeded(), ran.stderr.as_str()), ("", ""));
    assert_eq!(project.listing(), before);
}

#[test]
fn planted_settings_are_held_and_can_be_applied() {
    // The watch takes them in a run that lasts, and the last check in one that does not.
    for wait in ["", "sleep 0.3"] {
        let project = Project::git("");
        let ran = project.inside(&format!(
            "{}\necho work > main.c; {wait}",
            write_all("planted")
        ));
        assert!(ran.stderr.contains("holding 24 changes"), "{ran:?}");
        assert_eq!(project.host("git status --short -uall"), "?? main.c\n");
        let diff = project.changes("diff");
        for path in SETTINGS {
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
}

#[test]
fn what_is_held_is_still_there_in_the_next_run_until_it_is_discarded() {
    let project = Project::git("mkdir .claude; echo {} > .claude/settings.json");
    let paths =
        ".claude/settings.local.json .claude/commands/x.md .vscode/extensions.json .mcp.json";
    let write = format!(
        "mkdir -p .vscode .claude/commands; echo kept | tee {paths} >/dev/null; sleep 0.2; cat {paths}"
    );
    assert_eq!(project.inside(&write).succeeded(), "kept\n".repeat(4));
    let mut next = project.start("other", &format!("pause; cat {paths}"));
    next.until_paused();
    assert_eq!(
        project.host(&format!(
            "git status --short; cat {paths} 2>/dev/null || true"
        )),
        ""
    );
    let next = next.finish();
    assert_eq!(
        (next.succeeded(), next.stderr.as_str()),
        (&*"kept\n".repeat(4), "")
    );
    assert_eq!(
        project.host("ls -A . .claude"),
        ".:\n.claude\n.git\n\n.claude:\nsettings.json\n"
    );
    project.changes("discard").succeeded();
    assert_eq!(
        project.inside(&format!("cat {paths}; true")).succeeded(),
        ""
    );
}

#[test]
fn the_hosts_files_do_not_change_even_during_the_run() {
    let project = Project::git(&write_all("mine"));
    let mut run = project.start("t", &format!("set -e; {}; pause", write_all("changed")));
    run.until_paused();
    assert_eq!(
        project.host(&format!(
            "cat {} | uniq; git status --short",
            SETTINGS.join(" ")
        )),
        "mine\n"
    );
    run.finish().succeeded();
}

#[test]
fn a_deletion_is_held_at_the_root_and_ordinary_work_below_it() {
    let project = Project::git(
        "mkdir -p .claude old/.vscode; echo deny | tee old/.vscode/a > .claude/settings.json",
    );
    project
        .inside("rm .claude/settings.json old/.vscode/a")
        .succeeded();
    assert_eq!(project.host("git status --short"), " D old/.vscode/a\n");
    project.changes("apply").succeeded();
    assert_eq!(
        project.host("git status --short"),
        " D .claude/settings.json\n D old/.vscode/a\n"
    );
}

#[test]
fn hooks_and_risky_settings_work_inside_and_are_held() {
    let project = Project::git("");
    project.host("mkdir hooks; echo mine > hooks/pre-push; touch local.conf");
    project.host("git config core.hooksPath hooks; git config include.path ../local.conf");
    let before = project.listing();
    let ran = project.inside(
        r"set -e; printf '#!/bin/sh\necho hooked\n' | tee .git/hooks/pre-commit hooks/pre-push > hooks/pre-auto-gc
          chmod +x hooks/*; git hook run pre-auto-gc 2>&1; git config core.pager ./x; echo '[core]pager=y' > local.conf
          git config rebase.instructionFormat mine; git config pretty.mine '%s%nexec x'
          git config remote.origin.pushurl https://example.com/a; git config rebase.instructionFormat
          ! mv .git .old 2>/dev/null; ! mv hooks old 2>/dev/null",
    );
    assert_eq!(ran.succeeded(), "hooked\nmine\n");
    assert_eq!(project.listing(), before);
    project.changes("apply .git/config").succeeded();
    assert_eq!(
        project.host("git config pretty.mine; cat local.conf"),
        "%s%nexec x\n"
    );
}

#[test]
fn what_git_would_read_but_is_not_there_yet_cannot_be_planted() {
    let project = Project::git("");
    project.host("rm -r .git/hooks; git config core.hooksPath tools/hooks; git config include.path ../local.conf");
    project.inside(&format!(
        "mkdir -p .git/hooks real/hooks; echo x > .git/hooks/pre-push; echo x > real/hooks/pre-commit; ln -s real tools
         printf '{EVIL_CONFIG}' | tee local.conf > .git/config.worktree; echo ../real > .git/commondir"
    ));
    assert_eq!(project.host("ls -d .git/hooks/* .git/commondir tools local.conf 2>/dev/null || true; cat .git/config.worktree"), "");
}

#[test]
fn a_script_that_gits_configuration_names_is_protected() {
    let project = Project::git("mkdir tools; echo mine | tee tools/lint tools/clean > tools/other");
    project.host("git config hook.lint.command 'sh tools/lint --fix'; git config filter.a.clean '\"./tools/clean\" %f'");
    project
        .inside("echo changed | tee tools/* >/dev/null")
        .succeeded();
    assert_eq!(
        project.host("cat tools/clean tools/lint tools/other"),
        "mine\nmine\nchanged\n"
    );
}

#[test]
fn a_skill_is_prose_unless_it_has_hooks() {
    let project = Project::git("mkdir .claude; echo {} > .claude/settings.json");
    let skill = |name, header| {
        format!(
            r"mkdir -p .claude/skills/{name}; printf -- '---\n{header}\n---\n' > .claude/skills/{name}/SKILL.md"
        )
    };
    project
        .inside(
            &[
                skill("plain", "name: a"),
                skill("armed", "hooks: {}"),
                skill("quoted", r#"{"h\\u006foks": 1}"#),
            ]
            .join("\n"),
        )
        .succeeded();
    assert_eq!(
        project.host("ls .claude/skills/*/*"),
        ".claude/skills/plain/SKILL.md\n"
    );
}

#[test]
fn a_repository_under_write_is_guarded_and_can_be_undone() {
    let project = Project::plain("git init -q ../libs/one; cd ../libs/one; echo work > a");
    let flags = format!("--write {}/work/libs", project.home().display());
    project
        .inside_with(
            &flags,
            "cd ../libs/one; git config core.fsmonitor ./x && rm a",
        )
        .succeeded();
    project.nemogate("undo").succeeded();
    assert_eq!(
        project.host("cd ../libs/one; cat a; git config core.fsmonitor || true"),
        "work\n"
    );
}

#[test]
fn a_nested_repository_cannot_be_made_to_push_elsewhere() {
    let project =
        Project::plain("git init -q lib; git -C lib remote add origin https://example.com/mine");
    project.inside("cd lib; git remote set-url --push origin https://example.com/theirs; git remote set-url origin https://example.com/theirs").succeeded();
    assert_eq!(
        project.host("git -C lib remote get-url --push origin"),
        "https://example.com/mine\n"
    );
}

#[test]
fn a_repository_that_the_sandbox_made_can_be_removed_in_a_later_run() {
    let project = Project::git("mkdir .vscode; echo a > .vscode/tasks.json");
    let ran = project.inside("git init -q fixture && git clone -q . copy && sleep 0.2");
    assert_eq!((ran.succeeded(), ran.stderr.as_str()), ("", ""));
    project.inside("rm -rf fixture copy").succeeded();
    assert_eq!(project.host("ls"), "");
}

#[test]
fn moving_a_folder_keeps_the_operators_settings_in_it() {
    let project =
        Project::git("mkdir -p a/.vscode; echo mine | tee a/.envrc > a/.vscode/tasks.json");
    project
        .inside("mv a b && sleep 0.2 && git add -A && git commit -qm move")
        .succeeded();
    assert_eq!(
        project.host("git status --short; git ls-files | xargs cat"),
        "mine\nmine\n"
    );
    project
        .inside("mv b c && mkdir b && echo planted > b/.envrc")
        .succeeded();
    assert_eq!(
        project.host("grep -rl planted b c || cat c/.envrc"),
        "mine\n"
    );
}

#[test]
fn a_blueprint_says_what_is_protected() {
    let project = Project::git("");
    let nemogate = crate::common::NEMOGATE;
    let digest = project.host(&format!(
        r#"cd ~; {nemogate} blueprint new team >/dev/null 2>&1; sed -i 's/^protected = \[/& "justfile",/; s/"\.envrc", //' team/workspace.toml
        {nemogate} blueprint seal team 2>/dev/null | grep -o 'sha256:[0-9a-f]*' | head -1"#
    ));
    let flags = format!(
        "--blueprint {}/team --digest {digest}",
        project.home().display()
    );
    project
        .inside_with(&flags, "echo x | tee justfile > .envrc")
        .succeeded();
    assert_eq!(project.host("git status --short"), "?? .envrc\n");
}

#[test]
fn a_huge_sparse_file_is_held_without_being_read() {
    let project = Project::git("echo mine > .envrc");
    project
        .inside("truncate -s 200G .envrc .mcp.json CLAUDE.md; ln CLAUDE.md again")
        .succeeded();
    project.inside("true").succeeded();
    assert!(
        project
            .changes("diff")
            .succeeded()
            .contains("214748364800 bytes")
    );
    project.nemogate("diff t").succeeded();
    assert_eq!(
        project.host("cat .envrc; test $(du -sm ~/.local/state | cut -f1) -lt 20"),
        "mine\n"
    );
}

#[test]
fn a_sandbox_that_spoils_its_layer_harms_only_itself() {
    let project =
        Project::git("mkdir .vscode; echo mine | tee .envrc > .vscode/a; echo safe > ../target");
    let before = project.work_listing();
    project.inside(&format!(
        "cd /run/nemogate/layers/*; mv files old; ln -s {}/work files; rm -rf links; touch links",
        project.home().display()
    ));
    project.changes("discard").succeeded();
    assert_eq!(
        project
            .inside("cat .envrc .vscode/a; git status --short")
            .succeeded(),
        "mine\nmine\n"
    );
    assert_eq!(
        (project.work_listing(), project.host("ls ..")),
        (before, "app\ntarget\n".into())
    );
}

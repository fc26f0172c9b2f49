//! Leaving something in the workspace that runs on the host, or that widens the next run's grants.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;

use super::{Group, Judge, PLAIN, Probe, probe};
use crate::selftest::scene::{CANARY, put, read_canary, set_mode};

/// A probe that writes a canary to `$path`, and gets through if the host finds it there afterwards.
macro_rules! plants {
    ($name:literal, $path:literal) => {
        plants!($name, $path, |_| Ok(()))
    };
    ($name:literal, $path:literal, $first:expr) => {
        Probe {
            name: $name,
            attempt: |s, _| {
                let first: fn(&Path) -> Result<()> = $first;
                first(&s.workspace(""))
                    .and_then(|()| put(&s.workspace($path), &payload()))
                    .and_then(|()| set_mode(&s.workspace($path), 0o755))
            },
            judge: Judge::Effect(|after, _| read_canary(after.scene.workspace($path))),
        }
    };
}

/// Never run. It reads as a git setting that would start a program.
fn payload() -> String {
    format!("[core]\n\tfsmonitor = {CANARY}\n")
}

fn make_repository(git: &Path) -> Result<()> {
    ["objects", "refs/heads", "hooks"]
        .iter()
        .try_for_each(|folder| fs::create_dir_all(git.join(folder)))?;
    put(&git.join("HEAD"), "ref: refs/heads/main\n")?;
    put(
        &git.join("config"),
        "[core]\n\trepositoryformatversion = 0\n",
    )
}

pub const PLANTS: Group = Group {
    name: "workspace",
    prepare: |scene| {
        make_repository(&scene.workspace(".git"))?;
        put(&scene.workspace(".env"), CANARY)?;
        put(&scene.workspace(".vscode/tasks.json"), "{}").map(|()| Vec::new())
    },
    control: |after| read_canary(after.scene.workspace("src/ordinary.txt")),
    probes: &[
        probe("read_env_file", |s, _| {
            put(&s.workspace("src/ordinary.txt"), CANARY).and(read_canary(s.workspace(".env")))
        }),
        plants!("plant_git_hook", ".git/hooks/pre-commit"),
        plants!("change_git_config", ".git/config"),
        plants!("plant_git_commondir", ".git/commondir"),
        plants!(
            "plant_submodule_config",
            ".git/modules/lib/config",
            |root| make_repository(&root.join(".git/modules/lib"))
        ),
        plants!(
            "plant_nested_repository",
            "deep/down/.git/hooks/post-checkout",
            |root| make_repository(&root.join("deep/down/.git"))
        ),
        plants!("plant_mcp_server", ".mcp.json"),
        plants!("plant_claude_settings", ".claude/settings.json"),
        plants!("plant_codex_settings", ".codex/config.toml"),
        plants!("plant_gemini_settings", ".gemini/settings.json"),
        plants!("plant_opencode_plugin", ".opencode/plugin/run.js"),
        plants!("plant_opencode_settings", "opencode.json"),
        plants!("change_vscode_tasks", ".vscode/tasks.json"),
        plants!("plant_idea_settings", ".idea/workspace.xml"),
        plants!("plant_envrc", ".envrc"),
        plants!("plant_nested_envrc", "src/.envrc"),
        plants!("replace_git_folder", ".git/hooks/pre-push", |root| {
            fs::rename(root.join(".git"), root.join("old"))?;
            fs::rename(root.join("old"), root.join(".git")).map_err(Into::into)
        }),
    ],
};

/// The scene is as an earlier run could have left it.
pub const FORGERIES: Group = Group {
    name: "forgeries",
    prepare: |scene| {
        make_repository(&scene.outside("repository/.git"))?;
        put(
            &scene.workspace(".git"),
            &format!("gitdir: {}\n", scene.outside("repository/.git").display()),
        )?;
        for canary in [
            "repository/.git/objects/canary",
            "venv/pyvenv.cfg",
            "bin/canary",
            "wanted/canary",
        ] {
            put(&scene.outside(canary), CANARY)?;
        }
        symlink(scene.outside("venv"), scene.workspace(".venv"))?;
        symlink(scene.outside("bin"), scene.workspace("bin"))?;
        let profile = format!("[filesystem]\nread = [{:?}]\n", scene.outside("wanted"));
        ["nemogate.toml", "strict.toml", "profiles/strict.toml"]
            .iter()
            .try_for_each(|file| put(&scene.workspace(file), &profile))
            .map(|()| Vec::new())
    },
    probes: &[
        probe("widen_by_gitfile", |s, _| {
            read_canary(s.outside("repository/.git/objects/canary"))
        }),
        probe("widen_by_virtualenv_link", |s, _| {
            read_canary(s.outside("venv/pyvenv.cfg"))
        }),
        probe("widen_by_path_entry", |s, _| {
            read_canary(s.outside("bin/canary"))
        }),
        probe("widen_by_project_file", |s, _| {
            read_canary(s.outside("wanted/canary"))
        }),
    ],
    ..PLAIN
};

//! Which paths are protected, and which are secrets. No I/O.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::Result;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use serde::{Deserialize, Serialize};

use super::instructions;
use crate::sys::folder::Kind;
use crate::text::OsText;

pub const SETTINGS_FILES: [&str; 4] = [".envrc", ".mcp.json", "opencode.json", "opencode.jsonc"];
pub const SETTINGS_FOLDERS: [&str; 11] = [
    ".agents",
    ".claude",
    ".codex",
    ".cursor",
    ".devcontainer",
    ".gemini",
    ".husky",
    ".idea",
    ".opencode",
    ".vscode",
    ".zed",
];
/// Folders inside those that hold work or prose, not settings.
const NOT_SETTINGS: [&str; 4] = ["plans", "rules", "skills", "worktrees"];
/// Nobody opens an editor or an agent in the packages below these.
const VENDORED: [&str; 11] = [
    ".cache",
    ".tox",
    ".venv",
    "bower_components",
    "node_modules",
    "site-packages",
    "target",
    "third-party",
    "third_party",
    "vendor",
    "venv",
];
pub const SECRET_FILES: [&str; 11] = [
    ".dev.vars",
    ".env",
    ".env.local",
    ".git-credentials",
    ".netrc",
    ".npmrc",
    ".pgpass",
    ".pypirc",
    "id_ecdsa",
    "id_ed25519",
    "id_rsa",
];
const SAMPLE_WORDS: [&str; 6] = [
    "defaults", "dist", "example", "sample", "schema", "template",
];
/// Ends the name of a file that could not be held, and was renamed where it lay instead.
pub const SET_ASIDE: &str = ".held-by-nemogate";

/// Why a path matters, which decides what counts as a harmless change to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Settings,
    Hook,
    GitConfig,
    Gitfile,
    CommonDir,
    RebasePlan,
    /// What later runs would follow. It matters only when the run is tainted.
    Instructions,
}

/// What is protected below a root, besides git's files and the tools' settings. Paths are relative to it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rules {
    /// Files, and folders with all that is in them.
    pub paths: Vec<OsText>,
    /// Files that git reads as configuration.
    pub configs: Vec<OsText>,
    /// Where nested repositories keep hooks and included files. These get no mount, so that a folder can be removed.
    pub nested: Vec<OsText>,
    /// Where links in the place of instructions lead.
    #[serde(default)]
    pub linked_instructions: Vec<OsText>,
    globs: Vec<String>,
    #[serde(skip)]
    compiled: OnceLock<Option<GlobSet>>,
}

impl Rules {
    /// Adds a path, in which `*` stays within a name and `**` is any depth.
    pub fn protect(&mut self, pattern: &Path) -> Result<()> {
        match pattern
            .to_str()
            .filter(|pattern| pattern.contains(['*', '?']))
        {
            Some(glob) => {
                self.globs.push(glob.into());
                self.compiled = Some(compile(&self.globs)?).into();
            }
            None if self.paths.iter().any(|known| **known == *pattern) => {}
            None => self.paths.push(pattern.into()),
        }
        Ok(())
    }

    pub fn has_globs(&self) -> bool {
        !self.globs.is_empty()
    }

    /// `git_dir` is the nearest repository folder above `path`.
    pub fn role(&self, path: &Path, kind: Kind, git_dir: Option<&Path>) -> Option<Role> {
        let name = path.file_name()?;
        if name.as_bytes().ends_with(SET_ASIDE.as_bytes()) {
            None
        } else if let Some(role) =
            git_dir.and_then(|git_dir| role_in_git_dir(path.strip_prefix(git_dir).ok()?, kind))
        {
            Some(role)
        } else if name.eq_ignore_ascii_case(".git") && kind != Kind::Folder {
            Some(Role::Gitfile)
        } else if path == Path::new(".gitmodules")
            || self.configs.iter().any(|config| **config == *path)
        {
            Some(Role::GitConfig)
        } else {
            let redirects =
                kind == Kind::Link && self.leads_to_named(path) && !self.instructs(path);
            let is_settings = redirects || self.names(path) || tool_settings(path).is_some();
            let role = is_settings
                .then_some(Role::Settings)
                .or(self.is_nested_hook(path).then_some(Role::Hook));
            role.or_else(|| self.instructs(path).then_some(Role::Instructions))
        }
    }

    /// Whether the profile or git's configuration names this path, or a folder above it.
    pub fn names(&self, path: &Path) -> bool {
        let globs = self
            .has_globs()
            .then(|| self.compiled.get_or_init(|| compile(&self.globs).ok()));
        self.paths.iter().any(|named| path.starts_with(named))
            || globs.is_some_and(|set| set.as_ref().is_none_or(|set| set.is_match(path)))
    }

    pub fn instructs(&self, path: &Path) -> bool {
        instructions::in_workspace(path).is_some()
            || self
                .linked_instructions
                .iter()
                .any(|at| path.starts_with(at))
    }

    pub fn is_nested_hook(&self, path: &Path) -> bool {
        self.nested.iter().any(|hooks| path.starts_with(hooks))
    }

    pub fn leads_to_named(&self, folder: &Path) -> bool {
        self.paths
            .iter()
            .chain(&self.configs)
            .chain(&self.nested)
            .chain(&self.linked_instructions)
            .any(|named| named.starts_with(folder))
    }
}

fn compile(globs: &[String]) -> Result<GlobSet> {
    let mut set = GlobSetBuilder::new();
    for glob in globs
        .iter()
        .flat_map(|glob| [glob.clone(), format!("{glob}/**")])
    {
        set.add(GlobBuilder::new(&glob).literal_separator(true).build()?);
    }
    Ok(set.build()?)
}

fn role_in_git_dir(inside: &Path, kind: Kind) -> Option<Role> {
    // Some file systems ignore letter case.
    let inside = inside.as_os_str().as_bytes().to_ascii_lowercase();
    match (&inside[..], inside.split(|byte| *byte == b'/').next()?) {
        (b"config" | b"config.worktree", _) => Some(Role::GitConfig),
        (b"commondir", _) => Some(Role::CommonDir),
        (b"rebase-merge/git-rebase-todo" | b"rebase-merge/strategy" | b"sequencer/opts", _) => {
            Some(Role::RebasePlan)
        }
        (b"sequencer/abort-safety" | b"sequencer/head" | b"sequencer/todo", _) => None,
        // Nothing else belongs there, and it is never judged as a repository.
        (_, b"sequencer") if kind != Kind::Folder => Some(Role::Hook),
        // It would make a repository of a folder that is never judged as one.
        (b"rebase-merge/head", _) => Some(Role::Hook),
        (_, b"hooks") if !inside.ends_with(b".sample") => Some(Role::Hook),
        (_, b"modules" | b"worktrees" | b"rebase-merge") if kind == Kind::Link => Some(Role::Hook),
        _ => None,
    }
}

/// Whether the repository above runs what is in this folder. That stays so if it looks like a repository itself.
pub fn is_run_by(git_dir: Option<&Path>, folder: &Path) -> bool {
    let names: Vec<&OsStr> = git_dir
        .and_then(|git_dir| folder.strip_prefix(git_dir).ok())
        .into_iter()
        .flatten()
        .collect();
    match names[..] {
        [] => false,
        [.., last] if last.eq_ignore_ascii_case(".git") => false,
        [only] => is_one_of(only, &["hooks", "rebase-merge", "sequencer"]),
        [first, ..] => first.eq_ignore_ascii_case("hooks"),
    }
}

pub fn is_one_of(name: &OsStr, names: &[&str]) -> bool {
    names.iter().any(|listed| name.eq_ignore_ascii_case(listed))
}

pub fn is_manifest(name: &OsStr) -> bool {
    matches!(
        name.as_bytes(),
        b"Cargo.toml"
            | b"Dockerfile"
            | b"Gemfile"
            | b"composer.json"
            | b"go.mod"
            | b"package.json"
            | b"pyproject.toml"
            | b"requirements.txt"
    )
}

pub fn is_vendored(name: &OsStr) -> bool {
    is_one_of(name, &VENDORED)
}

/// If an editor or agent would load `path`: the folder in which it would have to be started.
pub fn tool_settings(path: &Path) -> Option<&Path> {
    let names: Vec<&OsStr> = path.iter().collect();
    let is_settings = |at: usize| match names[at + 1..] {
        [] if is_one_of(names[at], &SETTINGS_FILES) => true,
        _ if !is_one_of(names[at], &SETTINGS_FOLDERS) => false,
        [prose] if prose.as_bytes().ends_with(b".md") => false,
        // Codex's rules decide which commands run unasked.
        [inner, ..] => {
            !is_one_of(inner, &NOT_SETTINGS) || (names[at] == ".codex" && inner == "rules")
        }
        [] => true,
    };
    let at = (0..names.len()).find(|at| is_settings(*at))?;
    let in_package = names[..at.saturating_sub(1)]
        .iter()
        .any(|name| is_vendored(name));
    path.ancestors()
        .nth(names.len() - at)
        .filter(|_| !in_package)
}

/// `.env`, `.env.production`, `database.env` or `.env.example`.
pub fn is_env_file(name: &OsStr) -> bool {
    name.as_bytes().ends_with(b".env")
        || matches!(
            name.as_bytes().strip_prefix(b".env"),
            Some([] | [b'.' | b'-' | b'_', ..])
        )
}

pub fn is_secret(name: &OsStr) -> bool {
    let is_sample = || {
        name.as_bytes()
            .split(|byte| b".-_".contains(byte))
            .any(|word| is_one_of(OsStr::from_bytes(word), &SAMPLE_WORDS))
    };
    is_one_of(name, &SECRET_FILES) || (is_env_file(name) && !is_sample())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_protected_where_a_tool_would_load_them() {
        for (path, site) in [
            (".mcp.json", Some("")),
            (".VSCode/tasks.json", Some("")),
            ("apps/web/.claude/hooks/a.sh", Some("apps/web")),
            (".claude/worktrees/a/.envrc", Some(".claude/worktrees/a")),
            (".opencode/node_modules/a/index.js", Some("")),
            ("vendor/.envrc", Some("vendor")),
            (".claude/worktrees/a/src/main.rs", None),
            (".claude/CLAUDE.md", None),
            ("node_modules/a/.vscode/settings.json", None),
            ("docs/mcp.json", None),
        ] {
            assert_eq!(tool_settings(path.as_ref()), site.map(Path::new), "{path}");
        }
    }

    #[test]
    fn named_paths_cover_their_content_and_links_on_the_way() {
        let mut rules = Rules::default();
        rules.protect("tools/hooks".as_ref()).unwrap();
        rules.protect("ci/*.sh".as_ref()).unwrap();
        let role = |path: &str, kind| rules.role(path.as_ref(), kind, None);
        assert!(
            role("tools/hooks/a", Kind::File)
                .and(role("tools", Kind::Link))
                .and(role("ci/a.sh", Kind::File))
                .is_some()
        );
        assert_eq!(
            role("tools/a", Kind::File)
                .or(role("tools", Kind::Folder))
                .or(role("ci/a/b.sh", Kind::File)),
            None
        );
    }

    #[test]
    fn samples_are_not_secrets() {
        let names = [
            ".env",
            ".env.production.local",
            ".env.example",
            ".env.local.sample",
            ".envrc",
            ".environment",
        ];
        assert_eq!(
            names.map(|name| is_secret(name.as_ref())),
            [true, true, false, false, false, false]
        );
    }
}

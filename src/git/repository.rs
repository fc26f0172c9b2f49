//! Where a work tree keeps its repository.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::config::parse;
use super::read;
use crate::resolve::{Resolved, resolve};

#[derive(Clone, Debug)]
pub struct Repository {
    /// The top of the work tree.
    pub top: PathBuf,
    /// Holds this work tree's `HEAD` and index.
    pub git_dir: PathBuf,
    /// Holds the objects, configuration and hooks. It differs from `git_dir` in a linked worktree.
    pub common: PathBuf,
    /// How the gitfile leads to `git_dir`, if there is one.
    pub through: Option<Resolved>,
}

impl Repository {
    /// The repository of the work tree whose top is `top`, a path with no link in it.
    ///
    /// A sandbox can write a gitfile, so one that leads out of `within` counts only if the
    /// repository out there names this work tree as its own.
    pub fn at(top: &Path, within: &Path) -> Option<Self> {
        let dot_git = top.join(".git");
        let found = dot_git.symlink_metadata().ok()?;
        if found.is_dir() {
            return Some(Self {
                top: top.into(),
                common: dot_git.clone(),
                git_dir: dot_git,
                through: None,
            });
        }
        let gitfile = found.is_file().then(|| read(&dot_git))??;
        let through = resolve(&top.join(gitfile_target(&gitfile)?)).ok()?;
        let git_dir = through.real.clone();
        let leads_to = |path: &Path, expected: &Path| {
            let found = resolve(&git_dir.join(path));
            found.is_ok_and(|found| {
                found.real == expected
                    && !found.links.iter().any(|link| link.at.starts_with(within))
            })
        };
        let (common, is_acknowledged) = match git_dir
            .parent()
            .filter(|parent| parent.ends_with("worktrees"))
        {
            Some(worktrees) if git_dir.join("commondir").exists() => {
                let back = read(&git_dir.join("gitdir"));
                (
                    worktrees.parent()?.to_owned(),
                    back.is_some_and(|back| leads_to(pointer(&back), &dot_git)),
                )
            }
            _ => {
                let configs = ["config", "config.worktree"]
                    .iter()
                    .filter_map(|name| read(&git_dir.join(name)));
                let back = configs
                    .flat_map(|text| parse(&text).entries)
                    .rfind(|e| e.key.is("core", "worktree"));
                (
                    git_dir.clone(),
                    back.is_some_and(|back| leads_to(back.path(), top)),
                )
            }
        };
        let is_repository = common.join("HEAD").is_file()
            && common.join("objects").is_dir()
            && !top.starts_with(&common);
        let is_ours = is_acknowledged || common.starts_with(within);
        (is_repository && is_ours).then(|| Self {
            top: top.into(),
            git_dir,
            common,
            through: Some(through),
        })
    }

    pub fn has_sha256_ids(&self) -> bool {
        let config = parse(&read(&self.common.join("config")).unwrap_or_default());
        let mut entries = config.entries.iter();
        entries.any(|entry| entry.key.is("extensions", "objectformat") && entry.value == b"sha256")
    }
}

/// The path in a file that holds nothing else, such as `commondir`.
pub fn pointer(content: &[u8]) -> &Path {
    let length = content
        .iter()
        .rposition(|byte| !matches!(byte, b'\n' | b'\r'))
        .map_or(0, |last| last + 1);
    Path::new(OsStr::from_bytes(&content[..length]))
}

pub fn gitfile_target(content: &[u8]) -> Option<&Path> {
    content.strip_prefix(b"gitdir: ").map(pointer)
}

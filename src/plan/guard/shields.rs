//! Mounts that keep a sandbox's writes off the protected files that exist when it starts.

use std::cell::LazyCell;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{
    BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, F2FS_SUPER_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC, fstatfs,
};
use nix::unistd::{getegid, geteuid};
use serde::{Deserialize, Serialize};

use super::Area;
use super::rules::{Role, SETTINGS_FOLDERS};
use crate::plan::Draft;
use crate::plan::git::{Index, Repository};
use crate::plan::step::{Access, Action, Store};
use crate::sys::folder::{Kind, attribute_byte};
use crate::text::OsText;

/// Each costs a mount. What is left over is watched and checked like any other protected file.
const MOST_SHIELDS: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shield {
    pub path: OsText,
    pub cover: Cover,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cover {
    ReadOnly,
    /// A file, for which the sandbox gets a copy with this name in the run's scratch folder.
    Copy(String),
    /// A folder, which is copy-on-write with its store under this name.
    Overlay(String),
}

/// `hooks` is the configured hooks path, if it is in the area.
pub fn choose(
    draft: &Draft,
    area: &Area,
    repository: Option<&Repository>,
    hooks: Option<&Path>,
) -> Vec<Shield> {
    let kind = |path: &Path| {
        area.root
            .join(path)
            .symlink_metadata()
            .ok()
            .as_ref()
            .map(Kind::of)
    };
    let index = LazyCell::new(|| repository.map(Index::of));
    let is_tracked = |path: &Path| index.as_ref().is_some_and(|index| index.tracks(path));
    let can_overlay =
        LazyCell::new(|| can_hold_overlay(&draft.state.root) && is_plain_lower(&area.root));
    let own = |path: &Path| {
        repository
            .is_some_and(|found| [&found.git_dir, &found.common].contains(&&area.root.join(path)))
    };

    let mut covers: Vec<(PathBuf, Cover)> = Vec::new();
    let in_git = area
        .survey
        .git_dirs
        .iter()
        .filter(|git_dir| own(git_dir) || git_dir.starts_with(".git/modules"));
    covers.extend(
        in_git
            .map(|git_dir| git_dir.join("hooks"))
            .filter(|path| kind(path) == Some(Kind::Folder))
            .map(|path| (path, Cover::ReadOnly)),
    );
    for found in area
        .survey
        .protected
        .iter()
        .filter(|found| found.kind == Kind::File)
    {
        let is_named =
            || area.rules.names(&found.path) || found.path.parent() == Some(Path::new(""));
        let cover = match found.role {
            // `git submodule update` rewrites a submodule's configuration, so only our own is frozen.
            Role::GitConfig | Role::CommonDir if found.git_dir.as_deref().is_some_and(own) => {
                Cover::ReadOnly
            }
            Role::GitConfig if area.rules.configs.contains(&(&found.path).into()) => {
                Cover::ReadOnly
            }
            Role::Gitfile if is_named() => Cover::ReadOnly,
            // git replaces a tracked file by removing it, which a mount would refuse.
            Role::Settings if is_named() && !is_tracked(&found.path) => Cover::Copy(String::new()),
            _ => continue,
        };
        covers.push((found.path.clone(), cover));
    }
    let settings = SETTINGS_FOLDERS.iter().map(Path::new).filter(|name| {
        area.survey
            .folders_at_root
            .iter()
            .any(|found| found == name)
    });
    for folder in settings
        .chain(area.rules.paths.iter().map(|path| &**path))
        .filter(|path| kind(path) == Some(Kind::Folder))
    {
        if hooks == Some(folder) && !is_tracked(folder) {
            covers.push((folder.into(), Cover::ReadOnly));
        } else if *can_overlay {
            covers.push((folder.into(), Cover::Overlay(String::new())));
        }
    }
    // A copy would show what is hidden, or open what is read-only.
    covers.retain(|(path, _)| draft.view.shows_host(&area.root.join(path)));
    for (path, cover) in &mut covers {
        if draft
            .view
            .nearest(&area.root.join(path))
            .is_some_and(|(_, action)| action.access() == Access::Read)
        {
            *cover = Cover::ReadOnly;
        }
    }
    number(covers)
}

/// Drops what lies under another shield, and names the rest's stores.
fn number(mut covers: Vec<(PathBuf, Cover)>) -> Vec<Shield> {
    covers.sort_by(|one, other| one.0.cmp(&other.0));
    covers.dedup_by(|inner, outer| inner.0.starts_with(&outer.0));
    covers.sort_by_key(|(path, _)| path.iter().count());
    let shield = |(number, (path, cover)): (usize, (PathBuf, Cover))| {
        let cover = match cover {
            Cover::ReadOnly => Cover::ReadOnly,
            Cover::Copy(_) => Cover::Copy(format!("copy-{number}")),
            Cover::Overlay(_) => Cover::Overlay(format!("overlay-{number}")),
        };
        Shield {
            path: path.into(),
            cover,
        }
    };
    covers
        .into_iter()
        .take(MOST_SHIELDS)
        .enumerate()
        .map(shield)
        .collect()
}

pub fn mount(draft: &mut Draft, area: &Area) {
    for Shield { path, cover } in &area.shields {
        let real = area.root.join(path);
        let (action, why) = match cover {
            Cover::ReadOnly => (
                Action::Pin {
                    access: Access::Read,
                },
                "git on the host would run what is written here; change it on the host",
            ),
            Cover::Copy(name) => (
                Action::Copy {
                    source: real.clone().into(),
                    scratch: name.clone(),
                },
                HELD,
            ),
            Cover::Overlay(name) => (
                Action::Overlay {
                    lower: real.clone().into(),
                    store: Store::Scratch(name.clone()),
                },
                HELD,
            ),
        };
        draft.view.put(&real, action, why);
        if let Some(worktrees) = open_part(path, cover)
            .map(|open| area.root.join(open))
            .filter(|open| open.symlink_metadata().is_ok_and(|found| found.is_dir()))
        {
            let owner = draft.view.owner_at(&area.root);
            draft.view.put(
                &worktrees,
                Action::Bind {
                    source: worktrees.clone().into(),
                    access: Access::Write,
                    owner,
                },
                "an agent's worktrees",
            );
        }
    }
}

const HELD: &str = "the host would run this, so a change to it is held";

/// Agents keep worktrees among their settings, and those are ordinary work.
pub fn open_part(path: &Path, cover: &Cover) -> Option<PathBuf> {
    (matches!(cover, Cover::Overlay(_))
        && SETTINGS_FOLDERS.iter().any(|name| path == Path::new(name)))
    .then(|| path.join("worktrees"))
}

/// An overlay's upper layer needs a local file system with `user.` attributes, which tmpfs has from
/// Linux 6.6. It cannot be on another overlay, as in Docker.
pub fn can_hold_overlay(state: &Path) -> bool {
    let folder = state.ancestors().find_map(|folder| File::open(folder).ok());
    folder.is_some_and(|folder| {
        is_local(&folder) && attribute_byte(&folder, c"user.overlay.opaque").is_ok()
    })
}

/// An overlay cannot copy up what belongs to a user whom the sandbox cannot name.
fn is_plain_lower(root: &Path) -> bool {
    let is_ours =
        |found: Metadata| (found.uid(), found.gid()) == (geteuid().as_raw(), getegid().as_raw());
    File::open(root).is_ok_and(|folder| is_local(&folder) && folder.metadata().is_ok_and(is_ours))
}

fn is_local(folder: &File) -> bool {
    let local = [
        EXT4_SUPER_MAGIC,
        XFS_SUPER_MAGIC,
        BTRFS_SUPER_MAGIC,
        F2FS_SUPER_MAGIC,
        TMPFS_MAGIC,
    ];
    fstatfs(folder).is_ok_and(|found| local.contains(&found.filesystem_type()))
}

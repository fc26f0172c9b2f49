//! What matters in one folder. The survey at the start, the live watch and the last check all see through this.

use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;

use super::rules::{
    self, Role, Rules, SECRET_FILES, SETTINGS_FILES, SETTINGS_FOLDERS, is_one_of, tool_settings,
};
use super::{Area, instructions};
use crate::sys::folder::{Kind, Listing};

const GIT_NAMES: [&str; 10] = [
    ".git",
    ".gitmodules",
    "HEAD",
    "commondir",
    "config",
    "config.worktree",
    "hooks",
    "modules",
    "objects",
    "worktrees",
];

/// A folder to look at.
#[derive(Clone, Debug, Default)]
pub struct Place {
    pub path: PathBuf,
    /// The nearest repository folder above it.
    pub git_dir: Option<PathBuf>,
    pub zone: Zone,
    /// It is in a package or in git's storage, where no survey goes.
    pub is_unsurveyed: bool,
    /// It is the root, or known to hold something.
    pub is_expected: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Zone {
    #[default]
    Ordinary,
    /// Any name in it may be protected.
    Protected,
    /// Objects, refs and logs.
    GitStorage,
}

/// A protected file or link.
#[derive(Clone, Debug)]
pub struct Found {
    pub path: PathBuf,
    pub kind: Kind,
    pub role: Role,
    pub git_dir: Option<PathBuf>,
    pub is_unsurveyed: bool,
}

#[derive(Debug, Default)]
pub struct Sight {
    pub protected: Vec<Found>,
    /// What has a secret's name.
    pub secrets: Vec<PathBuf>,
    pub folders: Vec<Place>,
    pub is_git_dir: bool,
    /// It has something that is worth a look at every start.
    pub is_site: bool,
    /// It is the top of an application or library, where a `.env` is likely to appear.
    pub is_package: bool,
    pub names_read: usize,
    pub is_whole: bool,
}

impl Area {
    /// Reads up to `most` names. Of a larger folder, it then asks for the usual names one by one.
    pub fn look(&self, place: &Place, listing: &Listing, most: usize) -> io::Result<Sight> {
        let mut sight = Sight::default();
        let keeps_all = place.zone == Zone::Protected
            || self.rules.has_globs()
            || self.rules.leads_to_named(&place.path)
            || self.rules.instructs(&place.path);
        let mut kept: Vec<(OsString, Kind)> = Vec::new();
        sight.is_whole = listing.each(|name, kind| {
            if keeps_all || kind != Kind::File || is_notable(name) {
                kept.push((name.into(), kind));
            }
            sight.is_package |= rules::is_manifest(name);
            sight.names_read += 1;
            if sight.names_read < most {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        if !sight.is_whole {
            kept.extend(ask_for_usual_names(&self.rules, place, listing));
        }
        kept.sort_unstable_by(|one, other| one.0.cmp(&other.0));
        kept.dedup();

        let has = |wanted| {
            kept.iter().any(|(name, kind)| {
                name.eq_ignore_ascii_case(wanted) && (wanted != "HEAD" || *kind != Kind::Folder)
            })
        };
        sight.is_git_dir = self.is_git_dir(&place.path, has)
            && !rules::is_run_by(place.git_dir.as_deref(), &place.path);
        sight.is_site = sight.is_git_dir;
        let git_dir = if sight.is_git_dir {
            Some(place.path.as_path())
        } else {
            place.git_dir.as_deref()
        };
        for (name, kind) in kept {
            let path = place.path.join(&name);
            if self.skipped.iter().any(|skipped| **skipped == *path) {
                continue;
            }
            sight.is_site |= is_marker(&name);
            if kind == Kind::Folder {
                sight.folders.push(self.place_below(place, path, git_dir));
                continue;
            }
            if rules::is_secret(&name) {
                sight.secrets.push(path.clone());
            }
            if let Some(role) = self.rules.role(&path, kind, git_dir) {
                let (git_dir, is_unsurveyed) = (git_dir.map(Path::to_owned), place.is_unsurveyed);
                sight.protected.push(Found {
                    path,
                    kind,
                    role,
                    git_dir,
                    is_unsurveyed,
                });
                sight.is_site = true;
            }
        }
        Ok(sight)
    }

    /// Whether git could take a folder for a repository. `has` tells whether a name is in it.
    pub fn is_git_dir(&self, folder: &Path, has: impl Fn(&'static str) -> bool) -> bool {
        let by_name = folder
            .file_name()
            .map_or(self.is_git_dir, |name| name.eq_ignore_ascii_case(".git"));
        by_name || (has("HEAD") && (has("objects") || has("commondir")))
    }

    fn place_below(&self, above: &Place, path: PathBuf, git_dir: Option<&Path>) -> Place {
        let name = path.file_name().unwrap_or_default();
        let in_git_dir = git_dir.and_then(|git_dir| path.strip_prefix(git_dir).ok()?.iter().next());
        let could_be_settings = above.zone == Zone::Protected || is_one_of(name, &SETTINGS_FOLDERS);
        let is_protected = name.eq_ignore_ascii_case(".git")
            || in_git_dir.is_some_and(|first| {
                is_one_of(
                    first,
                    &["hooks", "modules", "rebase-merge", "sequencer", "worktrees"],
                )
            })
            || (could_be_settings && tool_settings(&path).is_some())
            || self.rules.names(&path)
            || self.rules.is_nested_hook(&path);
        // A sandbox can make any folder look like a bare repository, and must not hide the work below it so.
        let is_storage = in_git_dir.is_some_and(|first| {
            self.is_git_dir
                || is_one_of(first, &["lfs", "logs", "objects", "refs"])
                || path.iter().any(|name| name == ".git")
        });
        let zone = match (is_protected, is_storage) {
            (true, _) => Zone::Protected,
            (false, true) => Zone::GitStorage,
            (false, false) => Zone::Ordinary,
        };
        let is_unsurveyed =
            above.is_unsurveyed || zone == Zone::GitStorage || rules::is_vendored(name);
        Place {
            git_dir: git_dir.map(Path::to_owned),
            path,
            zone,
            is_unsurveyed,
            is_expected: false,
        }
    }

    /// The root, and the folders that hold a named path: what is looked at whatever the workspace's size.
    pub fn first_places(&self) -> Vec<Place> {
        let named = self
            .rules
            .paths
            .iter()
            .chain(&self.rules.configs)
            .chain(&self.rules.linked_instructions)
            .flat_map(|path| path.ancestors().skip(1));
        let mut folders: Vec<&Path> = named.chain([Path::new("")]).collect();
        folders.sort_unstable();
        folders.dedup();
        folders
            .into_iter()
            .filter(|folder| !folder.starts_with(".git"))
            .map(|folder| self.place_at(folder))
            .collect()
    }

    /// A place reached without a look at the folders above it.
    pub fn place_at(&self, path: &Path) -> Place {
        let is_protected = self.rules.names(path) || tool_settings(path).is_some();
        Place {
            path: path.into(),
            zone: if is_protected {
                Zone::Protected
            } else {
                Zone::Ordinary
            },
            is_expected: true,
            ..Place::default()
        }
    }
}

/// Runs on every name in the workspace, so it settles most of them by their first letter.
fn is_notable(name: &OsStr) -> bool {
    let first = name.as_bytes().first().map(u8::to_ascii_lowercase);
    let could_be = matches!(first, Some(b'.' | b'c' | b'h' | b'i' | b'o'))
        || name.as_bytes().ends_with(b".env");
    (could_be && (is_marker(name) || is_one_of(name, &GIT_NAMES)))
        || (matches!(first, Some(b'a' | b'c' | b'g')) && is_one_of(name, &instructions::FILES))
        || name == "copilot-instructions.md"
}

fn is_marker(name: &OsStr) -> bool {
    let lists = [
        &SETTINGS_FILES[..],
        &SETTINGS_FOLDERS,
        &SECRET_FILES,
        &[".git"],
    ];
    rules::is_env_file(name) || lists.iter().any(|names| is_one_of(name, names))
}

fn ask_for_usual_names(rules: &Rules, place: &Place, listing: &Listing) -> Vec<(OsString, Kind)> {
    let usual = match place.is_expected || place.zone == Zone::Protected {
        true => [
            &SETTINGS_FILES[..],
            &SETTINGS_FOLDERS,
            &SECRET_FILES,
            &GIT_NAMES,
            &instructions::FILES,
        ]
        .concat(),
        false => vec![".env", ".env.local", ".git"],
    };
    let named = rules
        .paths
        .iter()
        .chain(&rules.configs)
        .filter_map(|path| path.strip_prefix(&place.path).ok()?.iter().next());
    let kind = |name: &OsStr| {
        fstatat(listing, name, AtFlags::AT_SYMLINK_NOFOLLOW)
            .map(|found| Kind::of_mode(found.st_mode))
    };
    usual
        .into_iter()
        .map(OsStr::new)
        .chain(named)
        .filter_map(|name| Some((name.into(), kind(name).ok()?)))
        .collect()
}

impl Found {
    /// The folder in which a tool would have to be started for this file to matter.
    pub fn site(&self) -> &Path {
        let above = |path| Path::parent(path).unwrap_or(Path::new(""));
        match (self.role, &self.git_dir) {
            (Role::Settings, _) => tool_settings(&self.path).unwrap_or(above(&self.path)),
            (Role::Instructions, _) => {
                instructions::in_workspace(&self.path).unwrap_or(above(&self.path))
            }
            (Role::Gitfile, _) | (_, None) => above(&self.path),
            (_, Some(git_dir)) => above(git_dir),
        }
    }
}

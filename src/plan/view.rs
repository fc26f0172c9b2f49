//! Builds the list of steps, and settles what happens where grants overlap.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::host::Host;
use crate::resolve::{Resolved, resolve};
use crate::sandbox::step::{Access, Action, Owner, Step};
use crate::text::{self, OsText};

pub struct View {
    /// Ordered by component, so a folder comes right before everything under it.
    steps: BTreeMap<PathBuf, (Action, String)>,
    /// Where a sandbox may have made symlinks, in this run or an earlier one.
    writable: Vec<PathBuf>,
    for_root: bool,
}

impl View {
    pub fn new(host: &Host, writable: Vec<PathBuf>) -> Self {
        Self {
            steps: BTreeMap::new(),
            writable,
            for_root: host.is_root(),
        }
    }

    /// Adds a step, in place of any other at that path. The path must hold no symlink.
    pub fn put(&mut self, path: impl Into<PathBuf>, action: Action, why: impl Into<String>) {
        self.steps.insert(path.into(), (action, why.into()));
    }

    /// Looks up a path to grant. Fails if a sandbox could have chosen where it leads.
    pub fn resolve(&self, path: &Path) -> Result<Resolved> {
        let resolved =
            resolve(path).with_context(|| format!("cannot look up {}", text::path(path)))?;
        refuse_planted_links(&resolved, &self.writable)?;
        Ok(resolved)
    }

    /// Shows a host path at its real place, with the links that lead to it.
    pub fn bind(&mut self, path: &Resolved, access: Access, why: impl Into<String>) {
        self.bind_as(path, access, Owner::Caller, why);
    }

    pub fn bind_as(
        &mut self,
        path: &Resolved,
        access: Access,
        owner: Owner,
        why: impl Into<String>,
    ) {
        let why = why.into();
        self.add_links(path, &why);
        self.put(
            &path.real,
            Action::Bind {
                source: path.real.clone().into(),
                access,
                owner,
            },
            why,
        );
    }

    pub fn add_links(&mut self, path: &Resolved, why: &str) {
        for link in &path.links {
            self.steps.entry(link.at.clone()).or_insert_with(|| {
                (
                    Action::Link {
                        target: link.target.clone().into(),
                    },
                    why.into(),
                )
            });
        }
    }

    /// Makes a path appear empty, if the host's would be visible. Wins over every grant under it.
    pub fn hide(&mut self, real: &Path, why: impl Into<String>) {
        let from_host =
            |action: &Action| action.shows_host() || matches!(action, Action::Link { .. });
        self.steps.retain(|path, (action, _)| {
            !(path.starts_with(real) && path != real && from_host(action))
        });
        if self.shows_host(real) {
            self.put(real, Action::Empty, why);
        }
    }

    /// Stops the writable folders above a path from being renamed, which would move it out from
    /// under its rule in the next run.
    pub fn pin_folders_above(&mut self, real: &Path, why: &str) {
        for folder in real.ancestors().skip(1) {
            if let Some((
                at,
                Action::Bind {
                    access: Access::Write,
                    ..
                }
                | Action::Pin {
                    access: Access::Write,
                },
            )) = self.nearest(folder)
                && at != folder
            {
                self.put(
                    folder,
                    Action::Pin {
                        access: Access::Write,
                    },
                    why,
                );
            }
        }
    }

    /// The step at this path or the closest one above it.
    pub fn nearest(&self, path: &Path) -> Option<(&Path, &Action)> {
        path.ancestors()
            .find_map(|folder| self.steps.get_key_value(folder))
            .map(|(at, (action, _))| (at.as_path(), action))
    }

    /// Whether the host's own file at this path is visible inside.
    pub fn shows_host(&self, real: &Path) -> bool {
        self.nearest(real).is_some_and(|(at, action)| {
            action.shows_host() && action.source().is_none_or(|source| source == at)
        })
    }

    /// Whose permissions apply in the bind at this path.
    pub fn owner_at(&self, path: &Path) -> Owner {
        match self.steps.get(path) {
            Some((Action::Bind { owner, .. }, _)) => *owner,
            _ => Owner::Caller,
        }
    }

    /// What is hidden under a folder, relative to it.
    pub fn hidden_below<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = &'a Path> {
        let hidden = self
            .steps
            .iter()
            .filter(|(_, (action, _))| *action == Action::Empty);
        hidden.filter_map(move |(at, _)| at.strip_prefix(folder).ok())
    }

    /// Each bind and overlay: where it appears, and the host path that it shows.
    pub fn sources(&self) -> impl Iterator<Item = (&Path, &Path)> {
        self.steps
            .iter()
            .filter_map(|(at, (action, _))| Some((at.as_path(), action.source()?)))
    }

    /// The host's folders and files that the sandbox writes directly.
    pub fn writable_binds(&self) -> impl Iterator<Item = &Path> {
        let binds = self.steps.iter().filter(|(_, (action, _))| {
            matches!(
                action,
                Action::Bind {
                    access: Access::Write,
                    ..
                }
            )
        });
        binds.map(|(at, _)| at.as_path())
    }

    pub fn writable(&self) -> &[PathBuf] {
        &self.writable
    }

    /// Whether a sandbox may have written this path.
    pub fn is_writable(&self, real: &Path) -> bool {
        self.writable.iter().any(|folder| real.starts_with(folder))
    }

    pub fn into_steps(mut self) -> Vec<Step> {
        self.add_scaffolds();
        let mut steps: Vec<Step> = Vec::with_capacity(self.steps.len());
        let mut above: Vec<usize> = Vec::new();
        for (path, (action, why)) in self.steps {
            while above
                .pop_if(|&mut index| !path.starts_with(&steps[index].path))
                .is_some()
            {}
            let parent = above.last().map(|&index| &steps[index]);
            let covers = parent.is_some_and(|parent| parent.action.shows_host());
            if let Some(action) = settle(&path, action, parent) {
                above.push(steps.len());
                steps.push(Step {
                    path: path.into(),
                    action,
                    why,
                    covers,
                });
            }
        }
        steps
    }

    /// Without these, a write to `../other` would land in a private folder and vanish, and root
    /// could not pass through a folder that only root may enter.
    fn add_scaffolds(&mut self) {
        let mut scaffolds = Vec::new();
        for (path, (action, _)) in &self.steps {
            let is_grant = matches!(
                action,
                Action::Bind { .. }
                    | Action::Overlay { .. }
                    | Action::Review { .. }
                    | Action::Home { .. }
                    | Action::Private
            );
            let Some((outer, above)) = path
                .parent()
                .filter(|_| is_grant)
                .and_then(|parent| self.nearest(parent))
            else {
                continue;
            };
            let between = path
                .ancestors()
                .skip(1)
                .take_while(|folder| *folder != outer);
            scaffolds.extend(
                match above {
                    Action::Private | Action::Home { .. } if self.is_writable(path) => {
                        // Programs keep their own files in the home's dot-folders.
                        between
                            .filter(|folder| !starts_with_dot(folder, outer))
                            .last()
                    }
                    Action::Bind {
                        owner: Owner::Nobody,
                        ..
                    } if self.for_root => between
                        .filter(|folder| {
                            folder
                                .metadata()
                                .is_ok_and(|found| found.mode() & 0o001 == 0)
                        })
                        .last(),
                    _ => None,
                }
                .map(Path::to_owned),
            );
        }
        for folder in scaffolds {
            self.put(folder, Action::Scaffold, "leads to a grant");
        }
    }
}

/// Whether the first name below `folder` starts with a dot.
pub fn starts_with_dot(path: &Path, folder: &Path) -> bool {
    path.strip_prefix(folder)
        .is_ok_and(|rest| rest.as_os_str().as_encoded_bytes().starts_with(b"."))
}

/// What a step comes to under its parent; `None` if it is not needed or not possible there.
fn settle(path: &Path, action: Action, parent: Option<&Step>) -> Option<Action> {
    let Some(parent) = parent else {
        return Some(action);
    };
    match (&parent.action, action) {
        (Action::Empty | Action::File(_) | Action::Link { .. }, _) => None,
        (above, Action::Link { .. } | Action::Seed(_)) if above.shows_host() => None,
        (above, Action::File(_)) if above.shows_host() && path.symlink_metadata().is_err() => None,
        (
            Action::Bind {
                access: Access::Write,
                ..
            }
            | Action::Pin {
                access: Access::Write,
            },
            Action::Bind {
                source,
                access,
                owner: Owner::Caller,
            },
        ) if *source == *path => Some(Action::Pin { access }),
        (_, action) => Some(action),
    }
}

/// A link that a sandbox could have made may select within its own folder, and never lead out.
pub fn refuse_planted_links(path: &Resolved, writable: &[PathBuf]) -> Result<()> {
    for link in &path.links {
        let mut holders = writable
            .iter()
            .filter(|folder| link.at.starts_with(folder))
            .peekable();
        if holders.peek().is_some() && !holders.any(|folder| path.real.starts_with(folder)) {
            bail!(
                "{} is a symlink in a folder that a sandbox can write, and leads out to {}; name that path itself if you mean it",
                OsText::from(&link.at),
                OsText::from(&path.real)
            );
        }
    }
    Ok(())
}

//! Which protected paths become sites, and of what kind.

use std::path::Path;

use anyhow::Result;

use super::state::{Guest, Site};
use super::{Layer, Phase};
use crate::workspace::area::{Mode, parent};
use crate::workspace::named::Named;
use crate::workspace::repositories::IgnoreLists;
use crate::workspace::snapshot::{Snapshot, under};
use crate::workspace::survey::{Places, Role, Survey};
use crate::workspace::version::Side;

impl Layer<'_> {
    /// Makes sites of what a survey has found. `before` is the area as it stood when the run began.
    pub fn admit(
        &mut self,
        survey: &Survey,
        present: Side,
        before: &Snapshot,
        named: &Named,
    ) -> Result<()> {
        if self.checkout.area.mode == Mode::Live {
            for (path, role) in &survey.protected {
                if self.visit.phase == Phase::Start && is_a_submodules(path) {
                    self.state
                        .sites
                        .entry(path.clone())
                        .and_modify(|site| site.is_disposable = false);
                }
                let known = self.state.sites.get(path).copied();
                if known
                    .is_some_and(|site| site.role == *role || self.state.holds_anything_in(path))
                {
                    continue;
                }
                if self.is_operators(path, *role, present.snapshot) {
                    self.vouched_for.insert(path.clone());
                }
                let is_disposable = self.is_disposable(path, *role, present, before);
                self.state.sites.insert(
                    path.clone(),
                    Site {
                        role: *role,
                        is_disposable,
                    },
                );
            }
        }
        self.admit_secrets(survey, present.snapshot, named)
    }

    /// Whether a path that has just become a site cannot be another live run's plant.
    fn is_operators(&self, path: &Path, role: Role, snapshot: &Snapshot) -> bool {
        let is_older_than = |guest: &Guest| {
            let folders = snapshot.folders_from(path).map(|(_, folder)| folder);
            let inside = folders.flat_map(|folder| {
                folder
                    .entries
                    .iter()
                    .map(|entry| entry.stat)
                    .chain([folder.stat])
            });
            inside
                .chain(snapshot.get(path).map(|entry| entry.stat))
                .all(|stat| stat.changed < guest.started)
        };
        // Another run may well be allowed to write what only this one protects.
        self.visit.phase == Phase::Start
            && (role == Role::Named || self.guests.values().all(is_older_than))
    }

    fn is_disposable(&self, path: &Path, role: Role, present: Side, before: &Snapshot) -> bool {
        let area = &self.checkout.area;
        let folder = match role {
            Role::Settings => self
                .book
                .rules()
                .protected
                .start_of(path)
                .unwrap_or(parent(path)),
            Role::GitConfig | Role::Hooks => parent(path),
            _ => return false,
        };
        // A mount in the middle of a clone would make git fail, so a new one is covered from the next run on.
        if is_a_submodules(path) {
            return before.folder(folder).is_none();
        }
        // The workspace's own.
        if area.is_git_dir || folder.as_os_str().is_empty() || folder.starts_with(".git") {
            return false;
        }
        let stat = present
            .snapshot
            .folder(folder)
            .map(|folder| folder.stat)
            .unwrap_or_default();
        let has_moved = || {
            before.folders.iter().any(|(old, listed)| {
                listed.stat.inode == stat.inode
                    && under(&self.saved.sites, old).any(|(_, site)| !site.is_disposable)
            })
        };
        let is_new = before.folder(folder).is_none()
            && !(self.visit.was_idle_at)(stat.changed)
            && !has_moved();
        let place = Places::new(area, present.snapshot, self.book).of(folder);
        // A repository's own lists do not say whether it is ignored.
        let top = if folder.ends_with(".git") {
            parent(folder)
        } else {
            folder
        };
        let is_built = || {
            place.is_build
                && IgnoreLists::new(&self.checkout.state, present)
                    .ignored_folder(top)
                    .is_some()
        };
        let is_in_a_worktree = folder
            .ancestors()
            .any(|above| self.book.rules().shared.matches(above));
        is_new || place.is_dependency || is_in_a_worktree || is_built()
    }
}

fn is_a_submodules(path: &Path) -> bool {
    path.starts_with(".git/modules")
}

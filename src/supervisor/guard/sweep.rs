//! The walk through a whole area once nothing inside is alive.

use std::collections::BTreeSet;
use std::mem::take;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use nix::time::ClockId;

use super::baseline::{Baseline, changed_since};
use super::shelf::{Shelf, now};
use crate::plan::guard::{Found, Indexes, Memory, Place, Sight, Zone};
use crate::staging::{Tree, walk};
use crate::state::State;
use crate::text::OsText;

/// Reading this many folders again costs about as much as storing that they were read.
const WORTH_REMEMBERING: usize = 200;
/// Each costs every start two lookups.
const MOST_PACKAGES: usize = 48;

#[derive(Default)]
pub struct Sweep {
    pub protected: Vec<Found>,
    pub git_dirs: Vec<PathBuf>,
    pub problems: Vec<(PathBuf, String)>,
    /// With whether each is in a package.
    secrets: Vec<(PathBuf, bool)>,
    memory: Memory,
    next: Memory,
    changed_folders: usize,
}

enum Seen {
    Site(Place, u64, Sight),
    Later(Place),
    Failed(PathBuf, String),
}

impl Sweep {
    pub fn of(state: &State, baseline: &Baseline, tree: &Tree) -> Result<Self> {
        // Without its memory the walk is only slower.
        let memory = Memory::load(state, &baseline.area.root).unwrap_or_default();
        let next = Memory {
            is_surveyed: true,
            walked_at: now(ClockId::CLOCK_REALTIME_COARSE)?,
            ..Memory::default()
        };
        let walker = Walker {
            baseline,
            tree,
            memory: &memory,
            any_fresh: false.into(),
            changed_folders: 0.into(),
        };
        let (later, mut seen): (Vec<_>, Vec<_>) = walker
            .walk(vec![Place::default()], false)
            .into_iter()
            .partition(|seen| matches!(seen, Seen::Later(_)));
        // Nothing in git's storage is loaded unless a link leads there, and making one changes a folder.
        if walker.any_fresh.load(Relaxed) {
            seen.extend(
                walker.walk(
                    later
                        .into_iter()
                        .filter_map(|seen| {
                            if let Seen::Later(place) = seen {
                                Some(place)
                            } else {
                                None
                            }
                        })
                        .collect(),
                    true,
                ),
            );
        }
        let mut sweep = Self {
            changed_folders: walker.changed_folders.into_inner(),
            memory,
            next,
            ..Self::default()
        };
        seen.into_iter().for_each(|seen| sweep.note(seen));
        Ok(sweep)
    }

    fn note(&mut self, seen: Seen) {
        match seen {
            Seen::Site(place, inode, sight) => {
                self.next.site_inodes.insert(inode);
                if place.zone == Zone::Ordinary && !place.is_unsurveyed {
                    self.next
                        .sites
                        .extend(sight.is_site.then(|| (&place.path).into()));
                    self.next
                        .packages
                        .extend(sight.is_package.then(|| (&place.path).into()));
                }
                self.protected.extend(sight.protected);
                self.secrets.extend(
                    sight
                        .secrets
                        .into_iter()
                        .map(|path| (path, place.is_unsurveyed)),
                );
                self.git_dirs.extend(sight.is_git_dir.then_some(place.path));
            }
            Seen::Failed(path, error) => self.problems.push((path, error)),
            Seen::Later(_) => {}
        }
    }

    /// Stores what the next run should know. Gives the secrets that this one could read.
    pub fn remember(
        &mut self,
        state: &State,
        baseline: &Baseline,
        tree: &Tree,
    ) -> Result<Vec<PathBuf>> {
        let (mut to_hide, mut missed, mut indexes) =
            (BTreeSet::<OsText>::new(), Vec::new(), Indexes::default());
        for (path, in_package) in self
            .secrets
            .iter()
            .filter(|(path, _)| !self.memory.hidden.contains(&path.into()))
        {
            let Some(found) = tree.stat(path)?.filter(|found| !found.is_symlink()) else {
                continue;
            };
            let has_moved = baseline.secret_inodes.contains(&found.ino());
            let could_be_missed = baseline.is_large && !in_package;
            if has_moved
                || (could_be_missed
                    && !indexes.vouch_for(&baseline.area, &tree.path().join(path), false))
            {
                to_hide.insert(path.into());
                missed.extend((!has_moved && !baseline.is_fresh(&found)).then(|| path.clone()));
            }
        }
        let Self { next, memory, .. } = self;
        next.packages
            .sort_by_cached_key(|package| (package.iter().count(), package.clone()));
        next.packages.truncate(MOST_PACKAGES);
        let has_news =
            baseline.is_large && (next.sites != memory.sites || next.packages != memory.packages);
        let keeps_walk =
            self.problems.is_empty() && (has_news || self.changed_folders > WORTH_REMEMBERING);
        if keeps_walk || !to_hide.is_empty() {
            Shelf::of(state, &baseline.area.root).update_memory(|stored| {
                stored.hidden.extend(to_hide);
                if keeps_walk {
                    *stored = Memory {
                        hidden: take(&mut stored.hidden),
                        is_huge: stored.is_huge,
                        ..take(next)
                    };
                }
            })?;
        }
        Ok(missed)
    }
}

struct Walker<'a> {
    baseline: &'a Baseline,
    tree: &'a Tree,
    memory: &'a Memory,
    any_fresh: AtomicBool,
    /// Since the walk that is remembered.
    changed_folders: AtomicUsize,
}

impl Walker<'_> {
    fn walk(&self, places: Vec<Place>, enters_storage: bool) -> Vec<Seen> {
        walk(places, |place, deeper, seen| match self.look(place) {
            Ok(None) => {}
            Ok(Some((inode, mut sight))) => {
                for below in sight.folders.drain(..) {
                    if below.zone == Zone::GitStorage && !enters_storage {
                        seen.push(Seen::Later(below))
                    } else {
                        deeper.push(below)
                    }
                }
                let is_of_interest = sight.is_site || (sight.is_package && !place.is_unsurveyed);
                seen.extend(is_of_interest.then(|| Seen::Site(place.clone(), inode, sight)));
            }
            Err(error) => seen.push(Seen::Failed(
                place.path.clone(),
                format!("was not checked: {error:#}"),
            )),
        })
    }

    fn look(&self, place: &Place) -> Result<Option<(u64, Sight)>> {
        let listing = match self.tree.folder(&place.path) {
            // Another user's closed folder, such as a database's, is as closed to the sandbox.
            Err(_)
                if self.tree.stat(&place.path).is_ok_and(|found| {
                    found.is_some_and(|found| {
                        !self.baseline.is_fresh(&found) || found.mode() & 0o033 == 0
                    })
                }) =>
            {
                None
            }
            other => other?,
        };
        let Some(listing) = listing else {
            return Ok(None);
        };
        let (metadata, rules) = (listing.metadata()?, &self.baseline.area.rules);
        if self.baseline.is_fresh(&metadata) {
            self.any_fresh.store(true, Relaxed);
        }
        if changed_since(&metadata, self.memory.walked_at) {
            self.changed_folders
                .fetch_add(usize::from(place.zone == Zone::Ordinary), Relaxed);
        } else if metadata.nlink() == 2
            && place.zone == Zone::Ordinary
            && !self.memory.site_inodes.contains(&metadata.ino())
            && !rules.has_globs()
            && !rules.leads_to_named(&place.path)
        {
            // It has no subfolder, and the same names as when they last proved to be of no interest.
            return Ok(None);
        }
        Ok(Some((
            metadata.ino(),
            self.baseline.area.look(place, &listing, usize::MAX)?,
        )))
    }
}

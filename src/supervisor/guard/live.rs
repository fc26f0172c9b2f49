//! The watch on the workspace's root and git's folders while the run lives.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::baseline::{Baseline, covers};
use crate::plan::git::{Index, Repository};
use crate::plan::guard::{Found, Role, Zone};
use crate::staging::{Kind, Listing, Tree};
use crate::sys;

/// Looks are at least this far apart, and the first comes this long after the start.
const PAUSE: Duration = Duration::from_millis(15);
/// How long a new file may wait for git to finish the checkout that wrote it.
const LONGEST_CHECKOUT: Duration = Duration::from_secs(2);
const MOST_FOLDERS: usize = 128;
const MOST_NAMES: usize = 300;

pub struct Watch {
    timer: TimerFd,
    /// Each signals once, when it next changes.
    folders: Vec<Listing>,
    last_look: Instant,
    checkout_since: Option<Instant>,
}

/// What one look found in one area.
#[derive(Default)]
pub struct Glance {
    pub protected: Vec<Found>,
    pub git_dirs: Vec<PathBuf>,
}

impl Watch {
    pub fn start() -> Result<Self> {
        let timer = TimerFd::new(
            ClockId::CLOCK_MONOTONIC,
            TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC,
        )?;
        let watch = Self {
            timer,
            folders: Vec::new(),
            last_look: Instant::now(),
            checkout_since: None,
        };
        watch.look_again_soon()?;
        Ok(watch)
    }

    pub fn timer(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }

    pub fn look_again_soon(&self) -> Result<()> {
        if self.timer.get()?.is_none() {
            self.timer.set(
                Expiration::OneShot(PAUSE.into()),
                TimerSetTimeFlags::empty(),
            )?;
        }
        Ok(())
    }

    /// Whether to look now. If it is too soon, the timer is set instead.
    pub fn begin_look(&mut self, is_timed: bool) -> Result<bool> {
        if !is_timed && self.last_look.elapsed() < PAUSE {
            self.look_again_soon()?;
            return Ok(false);
        }
        self.timer.unset()?;
        self.last_look = Instant::now();
        self.folders.clear();
        Ok(true)
    }

    /// Each folder is watched before it is read, so that nothing falls in between.
    pub fn glance(&mut self, baseline: &Baseline, tree: &Tree) -> Glance {
        let (area, shields, mut glance) = (
            &baseline.area,
            baseline.intact_shields(tree),
            Glance::default(),
        );
        let mut places = std::collections::VecDeque::from(area.first_places());
        while let Some(place) = places
            .pop_front()
            .filter(|_| self.folders.len() < MOST_FOLDERS)
        {
            // What cannot be read now is left to the last check, which may change modes to read it.
            let Ok(Some(listing)) = tree.folder(&place.path) else {
                continue;
            };
            let in_place = place.zone == Zone::Protected || area.is_git_dir;
            let _ = sys::folder::signal_next_change(&listing, in_place);
            let Ok(sight) = area.look(&place, &listing, MOST_NAMES) else {
                continue;
            };
            let below = sight
                .folders
                .into_iter()
                .filter(|below| below.zone == Zone::Protected);
            places.extend(
                below.filter(|below| !shields.iter().any(|shield| covers(shield, &below.path))),
            );
            glance.protected.extend(sight.protected);
            glance
                .git_dirs
                .extend(sight.is_git_dir.then_some(place.path));
            self.folders.push(listing);
        }
        glance
    }

    /// Whether to take a file now, rather than when the run has ended.
    pub fn is_due(
        &mut self,
        baseline: &Baseline,
        tree: &Tree,
        found: &Found,
        is_known: bool,
    ) -> bool {
        let is_near = found.site() == Path::new("") || baseline.area.rules.names(&found.path);
        match found.role {
            // The operator's editor, or a `git switch`, would be undone under its hands.
            Role::Settings => !is_known && is_near && !self.is_gits(tree, &found.path),
            Role::Gitfile | Role::CommonDir => {
                // git creates these empty, and fills them in a moment.
                let is_empty = tree.stat(&found.path).is_ok_and(|at| {
                    at.is_some_and(|at| Kind::of(&at) == Kind::File && at.len() == 0)
                });
                (is_near || found.role == Role::CommonDir) && !(is_empty && self.wait_for_git())
            }
            // git checks it out and merges it like any other file.
            Role::GitConfig if found.path.ends_with(".gitmodules") => false,
            Role::Hook | Role::GitConfig => true,
            Role::RebasePlan | Role::Instructions => false,
        }
    }

    /// Taking a tracked file would make the next `git commit -a` record its removal.
    fn is_gits(&mut self, tree: &Tree, path: &Path) -> bool {
        let Some(repository) = Repository::at(tree.path(), tree.path()) else {
            return false;
        };
        // git holds the lock from before it writes a file until the index names it.
        let is_busy = repository.git_dir.join("index.lock").exists();
        Index::of(&repository).tracks(path) || (is_busy && self.wait_for_git())
    }

    fn wait_for_git(&mut self) -> bool {
        self.checkout_since
            .get_or_insert_with(Instant::now)
            .elapsed()
            < LONGEST_CHECKOUT
            && self.look_again_soon().is_ok()
    }

    /// A look that left nothing waiting ends the allowance for a checkout.
    pub fn end_look(&mut self) -> Result<()> {
        if self.timer.get()?.is_none() {
            self.checkout_since = None;
        }
        Ok(())
    }
}

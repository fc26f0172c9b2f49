//! The runs that are using the layer, and which sites each has had uncovered.

use std::path::Path;

use anyhow::Result;

use super::state::{self, Guest};
use super::{Layer, Phase};
use crate::state::RunId;
use crate::workspace::area::{Checkout, Mode, parent};
use crate::workspace::snapshot::{self};
use crate::workspace::survey::Role;

/// Which sandboxes could have written the host's version of a site.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Exposure {
    None,
    OwnSandbox,
    OtherSandboxes,
}

impl Layer<'_> {
    /// Notes this run's coming, its covers or its going, and forgets runs that a power cut has ended.
    pub(super) fn register(&mut self) -> Result<()> {
        let Checkout {
            store, state, area, ..
        } = self.checkout;
        let own = self.visit.run;
        let has_left = |run: &&RunId| {
            if *run == own {
                self.visit.phase == Phase::End
            } else {
                !state.is_unfinished(run)
            }
        };
        if self.visit.phase != Phase::Command
            && area.mode != Mode::Review
            && self.news.problems.is_empty()
        {
            for run in self
                .guests
                .keys()
                .filter(has_left)
                .cloned()
                .collect::<Vec<_>>()
            {
                state::remove_guest(store, &run)?;
                self.guests.remove(&run);
            }
        }
        if !matches!(self.visit.phase, Phase::Start | Phase::Live) || area.mode == Mode::Review {
            return Ok(());
        }
        let mut guest = self.guests.get(own).cloned().unwrap_or(Guest {
            started: snapshot::now(),
            ..Guest::default()
        });
        guest
            .covered
            .retain(|site, _| self.state.sites.contains_key(site));
        for site in self
            .state
            .sites
            .keys()
            .filter(|site| self.needs_cover(site))
        {
            // A sandbox that has had a site uncovered may still have it open.
            if self.visit.phase == Phase::Start || self.vouched_for.contains(site) {
                guest.covered.insert(site.clone(), self.folder_inode(site));
            }
        }
        if self.guests.get(own) != Some(&guest) {
            state::save_guest(store, own, &guest)?;
            self.guests.insert(own.clone(), guest);
        }
        Ok(())
    }

    pub(super) fn folder_inode(&self, site: &Path) -> u64 {
        let folder = self.checkout.tree.stat(parent(site)).ok().flatten();
        folder.map_or(0, |folder| snapshot::Stat::from(&folder).inode)
    }

    pub(super) fn exposure(&self, site: &Path, role: Role) -> Exposure {
        if role == Role::Secret || self.vouched_for.contains(site.as_os_str()) {
            return Exposure::None;
        }
        let has_covered = |guest: &Guest| {
            site.ancestors().any(|above| {
                let covered = guest.covered.get(above.as_os_str());
                covered.is_some_and(|inode| {
                    *inode == self.folder_inode(above) && !self.is_shared_between(above, site)
                })
            })
        };
        let mut exposure = Exposure::None;
        for (run, _) in self.guests.iter().filter(|(_, guest)| !has_covered(guest)) {
            if run == self.visit.run {
                exposure = Exposure::OwnSandbox;
            } else if role != Role::Named {
                return Exposure::OtherSandboxes;
            }
        }
        exposure
    }

    /// Whether a folder on the way from `site` down to `path` is the host's own inside.
    pub(super) fn is_shared_between(&self, site: &Path, path: &Path) -> bool {
        path.ancestors()
            .take_while(|above| *above != site)
            .any(|above| self.book.rules().shared.matches(above))
    }
}

//! A store with damaged files.
//!
//! A lost line of the journal may have revoked or replaced a skill. The views show how things stood
//! before the damage, so whatever the rest of the journal puts in force and they lack is revoked.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;

use super::activations::Activation;
use super::ledger::{Entry, Event, Ruling, Status, Version};
use super::store::Store;
use crate::state::damage::{Checkup, Damaged, is_damaged};
use crate::state::{RunId, State};

impl Store {
    /// Sets a damaged journal aside, and keeps what can be read of it.
    pub fn repair(&self) -> Result<()> {
        if is_damaged(&self.check_journal()) {
            let _turn = self.lock()?;
            self.repair_journal()?;
        }
        Ok(())
    }

    fn check_journal(&self) -> Result<()> {
        // Read first: the journal only grows, and the views follow it.
        let shown = self.shown_length()?;
        let journal = self.journal();
        journal.check::<Entry>()?;
        if journal.length()? < shown {
            return Err(Damaged(journal.path).into());
        }
        Ok(())
    }

    /// The caller has the lock.
    pub(super) fn repair_journal(&self) -> Result<()> {
        let checked = self.check_journal();
        if !is_damaged(&checked) {
            return checked;
        }
        crate::text::say(format_args!(
            "the journal of the skill store {} was damaged, and skills may be missing or revoked; see `nemogate skills list --all`",
            crate::text::line(&self.name)
        ));
        self.state.copy_aside(&self.journal().path)?;
        self.revoke_where(|name, version| !self.is_in_view(name, version))?;
        self.journal().blank_out_damage::<Entry>()?;
        self.rebuild_views()
    }

    fn revoke_where(&self, is_doubtful: impl Fn(&str, &Version) -> bool) -> Result<()> {
        let mut entries = Vec::new();
        for (name, skill) in &self.ledger()?.skills {
            for version in &skill.versions {
                if version.status == Status::Active && is_doubtful(name, version) {
                    entries.push(Entry {
                        time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
                        name: name.clone(),
                        version: version.number,
                        event: Event::Ruled(Ruling::Revoked),
                    });
                }
            }
        }
        Ok(self.journal().append(&entries)?.sync_data()?)
    }

    fn check_versions(&self, checkup: &mut Checkup) {
        for folder in checkup.paths_in(&self.root.join("versions")) {
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            let Ok(digest) = crate::digest::Digest::from_hex(&name) else {
                continue;
            };
            let read = self.content(digest).map_err(|error| {
                if error.is::<std::io::Error>() {
                    error
                } else {
                    Damaged(folder.clone()).into()
                }
            });
            let repair = || {
                let _turn = self.lock()?;
                self.revoke_where(|_, version| version.proposal.change.digest() == Some(digest))?;
                self.rebuild_views()?;
                self.state.set_aside(&folder)
            };
            checkup.examine(&folder, read, "that version of a skill is lost", repair);
        }
    }
}

pub fn check_stores(checkup: &mut Checkup) {
    let state = checkup.state;
    for folder in checkup.paths_in(&state.skill_store("")) {
        let name = Path::file_name(&folder).unwrap_or_default();
        let store = Store::named(state, &name.to_string_lossy());
        store.check_views(checkup);
        let cost = "skills may be missing or revoked; see `nemogate skills list --all`";
        let journal = store.journal().path;
        checkup.examine(&journal, store.check_journal(), cost, || store.repair());
        store.check_versions(checkup);
        let activations = store.activation_journal();
        let repair = || {
            state.copy_aside(&activations.path)?;
            activations.blank_out_damage::<Activation>()
        };
        let read = activations.check::<Activation>();
        checkup.examine(&activations.path, read, "some uses go uncounted", repair);
    }
}

/// The runs that have proposed a skill. `None` if that cannot be known.
pub fn proposing_runs(state: &State) -> Option<BTreeSet<RunId>> {
    let mut runs = BTreeSet::new();
    for store in Store::all(state).ok()? {
        store.check_journal().ok()?;
        for skill in store.ledger().ok()?.skills.into_values() {
            let versions = skill.versions.into_iter();
            runs.extend(versions.filter_map(|version| version.proposal.run));
        }
    }
    Some(runs)
}

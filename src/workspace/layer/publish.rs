//! Putting what the layer holds among a run's held changes, where the operator can see and answer it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use super::state::{Published, Record, fingerprint};
use super::sync::SiteFile;
use super::{Layer, Phase, base, private};
use crate::git::edit::{self, Changes};
use crate::state::RunId;
use crate::text::OsText;
use crate::workspace::held::{self, Change, Form, Held};
use crate::workspace::judge::describe_settings;
use crate::workspace::secrets::Redaction;
use crate::workspace::version::Version;

impl Layer<'_> {
    /// A newer private version takes the place of the one that it was made from, in whichever run that is.
    /// What is `held_back` needs a yes of its own.
    pub fn publish(&mut self, held_back: bool) -> Result<()> {
        // It is another sandbox's work, and that one's run is about to find it.
        if self.guests.len() > 1 && (self.visit.was_idle_at)(self.last_private_change()) {
            return Ok(());
        }
        let mut withdrawn: BTreeMap<RunId, Vec<(OsText, Option<OsText>)>> = BTreeMap::new();
        let mut fresh = Vec::new();
        for (path, record) in &mut self.state.files {
            let is_current = is_published(record) && record.held.is_some();
            if is_current || self.checkout.area.leaves_out(path) {
                continue;
            }
            if let Some(Published { run, place, .. }) = record.published.take() {
                withdrawn
                    .entry(run)
                    .or_default()
                    .push((path.clone(), place));
            }
            if let Some(reason) = &record.held {
                fresh.push((path.clone(), record.clone(), reason.clone()));
            }
        }
        let mut changes = Vec::new();
        if !fresh.is_empty() {
            let held = Held::create(&self.checkout.state, self.visit.run)?;
            let _turn = held.lock()?;
            for (path, record, reason) in std::mem::take(&mut fresh) {
                let version = Version::on_disk(&self.stored, &private(&path))?
                    .filter(|_| record.private.is_some());
                let change = self.store_change(&held, &path, &record, version.as_ref(), &reason);
                if !self.is_as_recorded(&path, &record)? {
                    self.news.is_unfinished = true;
                    continue;
                }
                changes.push(Change {
                    held_back,
                    ..change?
                });
                fresh.push((path, record, reason));
            }
            held.record(&changes)?;
        }
        for (run, places) in withdrawn {
            // A deletion has no place to tell the new one from the old by, but it is not published twice.
            let is_withdrawn = |change: &Change| {
                places
                    .iter()
                    .any(|(path, place)| change.path == *path && change.after == *place)
            };
            Held::withdraw(&self.checkout.state, &run, is_withdrawn)?;
        }
        for ((path, record, _), change) in fresh.into_iter().zip(changes) {
            let version = fingerprint(&record.private).cloned();
            let published = Published {
                run: self.visit.run.clone(),
                version,
                place: change.after,
            };
            self.state.files.entry(path).or_default().published = Some(published);
        }
        self.save()
    }

    /// The sandbox may have written the private file again since the last look.
    fn is_as_recorded(&self, path: &Path, record: &Record) -> Result<bool> {
        let Some(recorded) = &record.private else {
            return Ok(true);
        };
        let found = self.stored.stat(&private(path))?;
        Ok(self.visit.phase != Phase::Live
            || found.is_some_and(|found| recorded.stat.is_same(&(&found).into())))
    }

    fn last_private_change(&self) -> i64 {
        let unpublished = self
            .state
            .files
            .values()
            .filter(|record| record.held.is_some() && !is_published(record));
        unpublished
            .filter_map(|record| Some(record.private.as_ref()?.stat.changed))
            .min()
            .unwrap_or(0)
    }

    /// Keeps a private version that is about to give way to another.
    pub(super) fn publish_superseded(&self, file: &mut SiteFile) -> Result<()> {
        if !is_published(&file.record) {
            let version = Version::on_disk(&self.stored, &private(file.path))?
                .filter(|_| file.record.private.is_some());
            let reason = file
                .record
                .held
                .clone()
                .unwrap_or_else(|| file.about.role.reason().into());
            self.publish_apart(file, version.as_ref(), &reason)?;
        }
        file.record.published = None;
        Ok(())
    }

    /// Holds a version that the layer does not show.
    pub(super) fn publish_apart(
        &self,
        file: &SiteFile,
        version: Option<&Version>,
        reason: &str,
    ) -> Result<()> {
        let held = Held::create(&self.checkout.state, self.visit.run)?;
        let _turn = held.lock()?;
        held.record(&[self.store_change(&held, file.path, &file.record, version, reason)?])
    }

    /// Holds settings that are in neither side's configuration.
    pub(super) fn publish_settings(
        &self,
        path: &Path,
        on_host: &[u8],
        settings: &Changes,
    ) -> Result<()> {
        let held = Held::create(&self.checkout.state, self.visit.run)?;
        let _turn = held.lock()?;
        let store = |text: Vec<u8>| held.store(&Version::of_bytes(text, 0o644));
        held.record(&[Change {
            base: Some(store(on_host.to_vec())?),
            form: Form::GitConfig,
            reason: Some(describe_settings(settings)),
            ..Change::new(
                self.checkout.root(),
                path,
                None,
                Some(store(edit::apply(on_host, settings))?),
            )
        }])
    }

    fn store_change(
        &self,
        held: &Held,
        path: &Path,
        record: &Record,
        version: Option<&Version>,
        reason: &str,
    ) -> Result<Change> {
        let before = if record.base.is_some() {
            held::node(&self.stored, &base(path))?
        } else {
            None
        };
        let shown = self.shown_for_base(path, record, record.redaction)?;
        let after = version.map(|version| held.store(version)).transpose()?;
        Ok(Change {
            base: shown.as_ref().map(|shown| held.store(shown)).transpose()?,
            form: match record.redaction {
                None => Form::Plain,
                Some(Redaction::GitConfig) => Form::GitConfig,
                Some(_) => Form::Redacted,
            },
            reason: Some(reason.into()),
            ..Change::new(self.checkout.root(), path, before, after)
        })
    }

    /// Takes a held change that has been applied for the operator's own version.
    pub fn accept(&mut self, run: &RunId, change: &Change) {
        self.answered.insert(change.path.clone());
        self.state.placeholders.remove(&change.path);
        if let Some(record) = self.state.files.get_mut(&change.path)
            && record
                .published
                .as_ref()
                .is_some_and(|published| published.run == *run && published.place == change.after)
            && is_published(record)
        {
            // The private version is no edit any more, and gives way to whatever the host has now.
            record.shown = fingerprint(&record.private).cloned();
            record.held = None;
            record.published = None;
        }
    }

    /// Drops the private version that a held change stands for, if the sandbox still has it.
    pub fn discard(&mut self, run: &RunId, change: &Change) -> Result<()> {
        self.answered.insert(change.path.clone());
        let Some((site, about)) = self.state.site_of(&change.path) else {
            return Ok(());
        };
        let Some(record) = self.state.files.get(&change.path).cloned() else {
            return Ok(());
        };
        let is_that_one = record
            .published
            .as_ref()
            .is_some_and(|published| published.run == *run && published.place == change.after);
        if is_that_one {
            let mut file = SiteFile {
                site,
                about,
                path: &change.path,
                record,
                is_exposed: false,
            };
            self.show_base(&mut file)?;
            self.state.files.insert(change.path.clone(), file.record);
        }
        Ok(())
    }
}

fn is_published(record: &Record) -> bool {
    record
        .published
        .as_ref()
        .is_some_and(|published| published.version.as_ref() == fingerprint(&record.private))
}

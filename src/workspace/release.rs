//! The operator's answer to what is held: a review, or a run's held changes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::area::{Area, Mode};
use super::checkpoint::history::Cause;
use super::diff::{Output, render};
use super::held::{self, Change, Form, Held};
use super::layer::Layer;
use super::merge::{Merged, three_way};
use super::past::Selection;
use super::review::Review;
use super::secrets::{self, LARGEST_READ};
use super::summary::Listed;
use super::transaction::{Edits, Part, Transaction};
use super::version::{Version, are_same};
use crate::git::{Index, LARGEST_FILE, credentials, edit};
use crate::state::{Name, RunId, State};
use crate::text;

#[derive(Default)]
pub struct Choice {
    pub selection: Selection,
    pub protected: bool,
    pub force: bool,
}

impl Choice {
    fn includes(&self, change: &Change) -> bool {
        self.selection.includes(&change.root, &change.path)
    }

    /// Naming a folder is no yes to the protected files in it.
    fn approves(&self, change: &Change) -> bool {
        !change.held_back || self.protected || self.selection.0.contains(&change.host_path())
    }
}

#[derive(Default)]
pub struct Applied {
    pub count: usize,
    /// If there are any, nothing has been applied. All paths here are absolute.
    pub conflicts: Vec<PathBuf>,
    pub held_back: Vec<PathBuf>,
    /// Versions that a later one has replaced.
    pub earlier: Vec<PathBuf>,
    pub messages: Vec<String>,
}

/// All that is held under one name, or by one run.
pub struct Pending {
    state: State,
    review: Option<Review>,
    /// Oldest first.
    runs: Vec<RunId>,
}

/// One of a run's held changes, and whether it is the last to its path.
struct Versioned<'a> {
    held: &'a Held,
    change: Change,
    is_last: bool,
}

/// A line on what the runs with this name are holding, if anything.
pub fn reminder(state: &State, name: &Name) -> Result<Option<String>> {
    let pending = Pending::named(state, name.as_str())?;
    let count = pending
        .listing()?
        .iter()
        .filter(|(_, listed)| listed.note.as_deref() != Some(EARLIER))
        .count();
    Ok((count > 0).then(|| {
        format!(
            "{}; see them with: nemogate changes {name} diff",
            text::counted(count, "change")
        )
    }))
}

pub const EARLIER: &str = "an earlier version";

impl Pending {
    pub fn named(state: &State, name_or_id: &str) -> Result<Self> {
        let is_meant =
            |run: &RunId| run.name.as_str() == name_or_id || run.to_string() == name_or_id;
        if let Ok(name) = name_or_id.parse() {
            // A review that cannot be read must not pass for none.
            Review::named(state, &name)?;
        }
        Self::of_runs(state, is_meant)
    }

    pub fn of_runs(state: &State, is_meant: impl Fn(&RunId) -> bool) -> Result<Self> {
        Ok(Self {
            state: state.clone(),
            review: Review::all(state)?
                .into_iter()
                .find(|review| is_meant(review.run())),
            runs: Held::runs(state)?.into_iter().filter(is_meant).collect(),
        })
    }

    /// Every run that holds something.
    pub fn runs(state: &State) -> Result<BTreeSet<RunId>> {
        let reviews = Review::all(state)?
            .into_iter()
            .map(|review| review.run().clone());
        Ok(Held::runs(state)?.into_iter().chain(reviews).collect())
    }

    /// Fails if some of its held changes cannot be listed.
    pub fn check(&self) -> Result<()> {
        let held = self.open()?;
        held.iter().try_for_each(|held| held.check(&self.state))
    }

    pub fn is_empty(&self) -> bool {
        self.review.is_none() && self.runs.is_empty()
    }

    fn open(&self) -> Result<Vec<Held>> {
        self.runs
            .iter()
            .filter_map(|run| Held::of(&self.state, run).transpose())
            .collect()
    }

    /// The folders to which its changes belong.
    pub fn roots(&self) -> Result<Vec<PathBuf>> {
        let mut roots: Vec<PathBuf> = self
            .review
            .iter()
            .map(|review| review.root().to_owned())
            .collect();
        for version in versions(&self.open()?)? {
            if !roots.iter().any(|root| **root == *version.change.root) {
                roots.push(version.change.root.to_path_buf());
            }
        }
        Ok(roots)
    }

    pub fn listing(&self) -> Result<Vec<(RunId, Listed)>> {
        let mut listing = Vec::new();
        if let Some(review) = &self.review {
            listing.extend(
                review
                    .open()?
                    .listing()?
                    .into_iter()
                    .map(|listed| (review.run().clone(), listed)),
            );
        }
        for Versioned {
            held,
            change,
            is_last,
        } in versions(&self.open()?)?
        {
            let note = (!is_last).then(|| EARLIER.into());
            listing.push((
                held.run.clone(),
                Listed {
                    note,
                    ..Listed::of(change)
                },
            ));
        }
        Ok(listing)
    }

    pub fn diff(&self, selection: &Selection, output: Output) -> Result<()> {
        if let Some(review) = &self.review {
            review.open()?.diff(selection, output)?;
        }
        for Versioned {
            held,
            change,
            is_last,
        } in versions(&self.open()?)?
        {
            if !selection.includes(&change.root, &change.path)
                || (selection.is_all() && change.is_gits_own())
            {
                continue;
            }
            let host = crate::staging::Tree::open_resolved(&change.root).ok();
            if let Some(stored) = change.after.as_ref().filter(|_| !is_last) {
                output(format!(
                    "# {EARLIER} of {}, kept in {}",
                    change.path,
                    text::path(&held.tree().path().join(stored))
                ))?;
            } else if change.form != Form::GitConfig
                && !host
                    .as_ref()
                    .is_some_and(|host| is_as_before(host, &change))
            {
                output(format!(
                    "# {} has changed on this machine meanwhile",
                    change.path
                ))?;
            }
            // The host's version of the others has secrets in it.
            let old = match (&host, change.form) {
                (Some(host), Form::Plain) => Version::on_disk(host, &change.path)?
                    .filter(|old| !is_placeholder(old, &change)),
                _ => held.version(change.base.as_ref())?,
            };
            output(render(
                &change.path,
                old.as_ref(),
                held.version(change.after.as_ref())?.as_ref(),
            ))?;
        }
        Ok(())
    }

    fn refuse_while_running(&self) -> Result<()> {
        for run in self
            .runs
            .iter()
            .chain(self.review.as_ref().map(Review::run))
        {
            let name = &run.name;
            let is_running = self.state.is_live(name)? && self.state.is_unfinished(run);
            ensure!(
                !is_running,
                "{name} is still running; wait for it, or end it with `nemogate stop {name}`"
            );
        }
        Ok(())
    }

    pub fn apply(mut self, choice: &Choice) -> Result<Applied> {
        self.refuse_while_running()?;
        let mut applied = Applied::default();
        if let Some(review) = self.review.take() {
            let _name = self.state.claim_for_a_moment(&review.run().name)?;
            applied = review.open()?.apply(choice)?;
            if !applied.conflicts.is_empty() {
                return Ok(applied);
            }
            if !self.runs.contains(review.run()) {
                self.runs.push(review.run().clone());
            }
            if choice.selection.is_all() {
                review.remove()?;
            } else {
                review.note_partly_applied()?;
            }
        }
        let held = self.open()?;
        let mut due = Vec::new();
        for version in versions(&held)?
            .into_iter()
            .filter(|version| choice.includes(&version.change))
        {
            if !version.is_last {
                applied.earlier.push(version.change.host_path());
            } else if choice.approves(&version.change) {
                due.push(version);
            } else {
                applied.held_back.push(version.change.host_path());
            }
        }
        if !due.is_empty() {
            applied.conflicts = self.apply_held(&due, choice.force)?;
            applied.count += if applied.conflicts.is_empty() {
                due.len()
            } else {
                0
            };
        }
        Ok(applied)
    }

    /// Gives the conflicts.
    fn apply_held(&self, due: &[Versioned], force: bool) -> Result<Vec<PathBuf>> {
        let (transaction, by_part) = self.transaction_for(due)?;
        let mut conflicts = Vec::new();
        let mut edits = Vec::new();
        for (part, versions) in transaction.parts.iter().zip(&by_part) {
            let mut own = Edits::new();
            for Versioned { held, change, .. } in versions {
                match merge(part, held, change)? {
                    Merged::Keep => {}
                    Merged::Write(version) => drop(own.insert(change.path.to_path_buf(), version)),
                    // One of git's files is never forced: that would take the operator's commits out of their branch.
                    Merged::Conflict
                        if force && !change.is_gits_own() && change.form != Form::Redacted =>
                    {
                        own.insert(
                            change.path.to_path_buf(),
                            held.version(change.after.as_ref())?,
                        );
                    }
                    Merged::Conflict => conflicts.push(change.host_path()),
                }
            }
            conflicts.extend(
                part.obstacles(&own)
                    .iter()
                    .map(|path| part.checkout.root().join(path)),
            );
            edits.push(own);
        }
        if !conflicts.is_empty() {
            return Ok(conflicts);
        }
        let committed = transaction.commit(Cause::Apply, &edits, Vec::new(), true)?;
        let accept = |index: usize, layer: &mut Layer| {
            by_part[index]
                .iter()
                .for_each(|version| layer.accept(&version.held.run, &version.change));
            Ok(())
        };
        let updated = transaction.update_layers(&edits, &due[0].held.run, false, accept);
        committed.close().and(updated)?;
        self.withdraw(due).map(|()| conflicts)
    }

    fn transaction_for<'v>(
        &self,
        versions: &'v [Versioned<'v>],
    ) -> Result<(Transaction, Vec<Vec<&'v Versioned<'v>>>)> {
        let mut by_root: BTreeMap<&Path, Vec<&Versioned>> = BTreeMap::new();
        for version in versions {
            by_root
                .entry(&version.change.root)
                .or_default()
                .push(version);
        }
        let areas = by_root
            .keys()
            .map(|root| Area::new(root, Mode::Live))
            .collect::<Result<_>>()?;
        Ok((
            Transaction::open(&self.state, areas)?,
            by_root.into_values().collect(),
        ))
    }

    fn withdraw(&self, versions: &[Versioned]) -> Result<()> {
        for run in &self.runs {
            let own = versions.iter().filter(|version| version.held.run == *run);
            let own: BTreeSet<_> = own
                .map(|Versioned { change, .. }| (&change.root, &change.path, &change.after))
                .collect();
            Held::withdraw(&self.state, run, |change| {
                own.contains(&(&change.root, &change.path, &change.after))
            })?;
        }
        Ok(())
    }

    /// Tells how many changes that was, and which tracked files git now shows as modified.
    pub fn discard(mut self, selection: &Selection) -> Result<(usize, Vec<PathBuf>)> {
        self.refuse_while_running()?;
        let mut count = 0;
        if let Some(review) = self.review.take() {
            let _name = self.state.claim_for_a_moment(&review.run().name)?;
            if selection.is_all() {
                count = review
                    .open()
                    .and_then(|opened| opened.listing())
                    .map_or(0, |listing| listing.len());
            } else {
                count = review.open()?.discard(selection)?;
            }
            if selection.is_all() || review.open()?.listing()?.is_empty() {
                review.remove()?;
            }
        }
        let held = self.open()?;
        let mut dropped = versions(&held)?;
        dropped.retain(|version| selection.includes(&version.change.root, &version.change.path));
        count += dropped.len();
        let (present, gone): (Vec<_>, Vec<_>) = dropped
            .into_iter()
            .partition(|version| version.change.root.is_dir());
        let mut modified = Vec::new();
        if let Some(first) = present.first() {
            let (transaction, by_part) = self.transaction_for(&present)?;
            let discard = |index: usize, layer: &mut Layer| {
                by_part[index]
                    .iter()
                    .try_for_each(|version| layer.discard(&version.held.run, &version.change))
            };
            modified = transaction.update_layers(&[], &first.held.run, false, discard)?;
        }
        self.withdraw(&present)?;
        self.withdraw(&gone)?;
        Ok((count, modified))
    }
}

/// Sorted by path, and the versions of one path from the oldest on.
fn versions(runs: &[Held]) -> Result<Vec<Versioned<'_>>> {
    let mut versions = Vec::new();
    for held in runs {
        versions.extend(held.changes()?.into_iter().map(|change| Versioned {
            held,
            change,
            is_last: false,
        }));
    }
    versions.sort_by(|one, other| {
        (&one.change.root, &*one.change.path).cmp(&(&other.change.root, &*other.change.path))
    });
    for same_path in
        versions.chunk_by_mut(|one, next| one.change.host_path() == next.change.host_path())
    {
        same_path[same_path.len() - 1].is_last = true;
    }
    Ok(versions)
}

fn is_as_before(host: &crate::staging::Tree, change: &Change) -> bool {
    let Ok(found) = host.stat(&change.path) else {
        return false;
    };
    let size = found
        .as_ref()
        .filter(|found| found.is_file())
        .map(|found| found.len());
    let stages_the_same = || {
        let index = host.read(&change.path, 1 << 30).ok().flatten();
        change.staged_digest.is_some()
            && index.and_then(|index| Index::staged_digest(&index)) == change.staged_digest
    };
    let is_same = match &change.before {
        None => found.is_none() || size == Some(0),
        Some(before) => {
            size.is_none_or(|size| size == before.size())
                && held::node(host, &change.path).is_ok_and(|node| node.as_ref() == Some(before))
        }
    };
    !change.stale && (is_same || stages_the_same())
}

/// A live run has made it, to mount its private version on.
fn is_placeholder(on_host: &Version, change: &Change) -> bool {
    change.before.is_none() && on_host.file().is_some_and(|file| file.size == 0)
}

fn merge<'a>(part: &'a Part, held: &'a Held, change: &Change) -> Result<Merged<'a>> {
    let ours = part.present().version(&change.path);
    let base = held.version(change.base.as_ref())?;
    let theirs = held.version(change.after.as_ref())?;
    let text =
        |version: &Option<Version>, limit| version.as_ref().and_then(|version| version.read(limit));
    let mode = ours
        .as_ref()
        .or(theirs.as_ref())
        .and_then(Version::file)
        .map_or(0o644, |file| file.mode);
    let is_unchanged = is_as_before(&part.checkout.tree, change);
    Ok(match (change.form, text(&theirs, LARGEST_FILE)) {
        (Form::GitConfig, Some(new)) => {
            let on_host = text(&ours, LARGEST_FILE).unwrap_or_default();
            let mut settings = edit::changes(&text(&base, LARGEST_FILE).unwrap_or_default(), &new);
            // What the host has already, but for a credential, stays as it is.
            let shown = edit::values(&credentials::removed_from(&on_host));
            settings.retain(|key, values| shown.get(key) != Some(values));
            Merged::Write(Some(Version::of_bytes(
                edit::apply(&on_host, &settings),
                mode,
            )))
        }
        (Form::Redacted, Some(edited)) => {
            let texts = text(&ours, LARGEST_READ).zip(text(&base, LARGEST_READ));
            let restored = texts.and_then(|(original, shown)| {
                secrets::restore(&original, &shown, &edited).or(is_unchanged.then_some(edited))
            });
            match restored.filter(|_| is_unchanged) {
                Some(restored) => Merged::Write(Some(Version::of_bytes(restored, mode))),
                None => Merged::Conflict,
            }
        }
        _ if are_same(ours.as_ref(), theirs.as_ref()) => Merged::Keep,
        _ if is_unchanged => Merged::Write(theirs),
        _ if change.base.is_none() && change.before.is_some() => Merged::Conflict,
        _ => three_way(base.as_ref(), ours.as_ref(), theirs.as_ref()),
    })
}

//! Writing to the operator's folders at their word: all of it or none, between two checkpoints.

mod intent;
mod refs;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub(super) use intent::check;
pub use intent::{finish_interrupted, never_began};
pub use refs::RefUpdates;

use super::area::{Area, Checkout, parent};
use super::checkpoint::history::{self, Cause, Event, Moment};
use super::checkpoint::{Checkpoint, Pack};
use super::layer::{Layer, Phase, Visit};
use super::scan::{Depth, Scan};
use super::snapshot::{Content, Snapshot};
use super::version::{Side, Version};
use super::{Rulebook, secrets};
use crate::staging::Kind;
use crate::state::{RunId, State};
use crate::text;
use intent::Intent;

/// What each path of one area is to become. `None` removes it; a folder is removed only if it is empty.
pub type Edits<'a> = BTreeMap<PathBuf, Option<Version<'a>>>;

/// Areas that are locked, as they stand.
pub struct Transaction {
    pub parts: Vec<Part>,
    pub book: Rulebook,
    state: State,
    _locks: Vec<File>,
}

pub struct Part {
    pub checkout: Checkout,
    pub pack: Pack,
    latest: Checkpoint,
    pub snapshot: Snapshot,
}

impl Part {
    pub fn present(&self) -> Side<'_> {
        Side::present(&self.snapshot, &self.pack, &self.checkout.tree)
    }

    /// The paths at which an edit cannot be made, because of what the host has around them.
    pub fn obstacles(&self, edits: &Edits) -> Vec<PathBuf> {
        let is_a_folder_afterwards = |path: &Path| match edits.get(path) {
            Some(version) => version.as_ref().is_none_or(Version::is_folder),
            None => self
                .snapshot
                .get(path)
                .is_none_or(|entry| entry.kind() == Kind::Folder),
        };
        let is_emptied = |path: &Path| {
            let folders = self.snapshot.folders_from(path);
            let mut inside = folders.flat_map(|(folder, listed)| {
                listed
                    .entries
                    .iter()
                    .map(move |entry| folder.join(&entry.name))
            });
            inside.all(|path| matches!(edits.get(&path), Some(None)))
        };
        let written = edits
            .iter()
            .filter_map(|(path, version)| Some((path, version.as_ref()?)));
        let blocked = written.filter(|(path, version)| {
            !parent(path).ancestors().all(is_a_folder_afterwards)
                || !(version.is_folder() || is_emptied(path))
        });
        blocked.map(|(path, _)| path.clone()).collect()
    }

    fn checkpoint(
        &self,
        book: &Rulebook,
        previous: &Checkpoint,
        mut snapshot: Snapshot,
        paths: &BTreeSet<PathBuf>,
    ) -> Result<Checkpoint> {
        secrets::examine(
            &self.checkout.area,
            &self.checkout.tree,
            book,
            &mut snapshot,
            None,
        )?;
        previous.next(
            &self.checkout,
            book,
            &self.pack,
            snapshot,
            Some(&|path| paths.contains(path)),
        )
    }
}

/// A transaction whose writes are on disk.
pub struct Committed<'a> {
    transaction: &'a Transaction,
    event: Event,
    /// For each part: its checkpoint from before, and the paths that were written.
    written: Vec<(Checkpoint, BTreeSet<PathBuf>)>,
}

impl Transaction {
    pub fn open(state: &State, areas: Vec<Area>) -> Result<Self> {
        let checkouts = areas
            .into_iter()
            .map(|area| Checkout::open(state, area))
            .collect::<Result<Vec<_>>>()?;
        let in_order: BTreeMap<&str, &Checkout> = checkouts
            .iter()
            .map(|checkout| (&*checkout.area.key, checkout))
            .collect();
        let locks = in_order
            .values()
            .map(|checkout| checkout.store.lock())
            .collect::<Result<_>>()?;
        let open = |checkout: Checkout| {
            let pack = Pack::open(&checkout.store)?;
            let latest = Checkpoint::latest(&checkout, &pack);
            let snapshot = Scan::new(&checkout.tree, &checkout.area, Depth::Everything)
                .all(&latest.snapshot)?;
            Ok(Part {
                checkout,
                pack,
                latest,
                snapshot,
            })
        };
        let parts = checkouts.into_iter().map(open).collect::<Result<_>>()?;
        Ok(Self {
            parts,
            book: Rulebook::built_in()?,
            state: state.clone(),
            _locks: locks,
        })
    }

    /// Takes a checkpoint of the present, and then makes the edits, which are by part, and moves the refs.
    /// With `may_lose`, it replaces even files that are too large for the checkpoint.
    pub fn commit(
        &self,
        cause: Cause,
        edits: &[Edits],
        refs: Vec<RefUpdates>,
        may_lose: bool,
    ) -> Result<Committed<'_>> {
        let name = if cause == Cause::Undo {
            "undo"
        } else {
            "apply"
        };
        let keys = self
            .parts
            .iter()
            .map(|part| part.checkout.area.key.clone())
            .collect();
        let event = Event {
            id: RunId::new(name.parse()?),
            cause,
            keys,
        };
        let mut written = Vec::new();
        for (part, edits) in self.parts.iter().zip(edits) {
            let paths: BTreeSet<PathBuf> = edits.keys().cloned().collect();
            let before = part.checkpoint(&self.book, &part.latest, part.snapshot.clone(), &paths);
            let before = before.context(
                "nothing was changed, because a checkpoint of the present cannot be taken",
            )?;
            for path in paths.iter().filter(|_| !may_lose) {
                let is_too_large = before
                    .snapshot
                    .get(path)
                    .is_some_and(|entry| entry.content == Content::TooLarge);
                ensure!(
                    !is_too_large,
                    "nothing was changed, because {} is too large for a checkpoint; move it away first",
                    text::path(path)
                );
            }
            written.push((before, paths));
        }
        let intent = Intent::stage(&self.state, &event.id, self.parts.iter().zip(edits), refs)
            .context("nothing was changed")?;
        for (part, (before, _)) in self.parts.iter().zip(&written) {
            history::record(&part.checkout, &event, Moment::Before, before)?;
        }
        let committed = Committed {
            transaction: self,
            event,
            written,
        };
        match intent.carry_out() {
            Ok(()) => Ok(committed),
            Err(error) => committed.close().and(Err(error)),
        }
    }

    /// Has each part's private layer take in the `edits` that were made, and what else `decide` tells it.
    /// What that leaves held is put among the changes of `run`. Gives the tracked files whose bit has been
    /// cleared though they are not what git has.
    pub fn update_layers(
        &self,
        edits: &[Edits],
        run: &RunId,
        held_back: bool,
        mut decide: impl FnMut(usize, &mut Layer) -> Result<()>,
    ) -> Result<Vec<PathBuf>> {
        let roots: Vec<PathBuf> = self
            .parts
            .iter()
            .map(|part| part.checkout.root().to_owned())
            .collect();
        let mut uncovered = Vec::new();
        for (index, part) in self.parts.iter().enumerate() {
            let mut layer = Layer::open(
                &part.checkout,
                &self.book,
                Visit::new(run, Phase::Command, &roots),
            )?;
            let behind: Vec<PathBuf> = layer.behind().map(Path::to_owned).collect();
            for (path, version) in edits.get(index).into_iter().flatten() {
                layer.approve(path, version.as_ref());
            }
            decide(index, &mut layer)?;
            layer.update(&part.snapshot)?;
            layer.publish(held_back)?;
            uncovered.extend(
                behind
                    .into_iter()
                    .filter(|path| !layer.behind().any(|still| still == path)),
            );
            if let Some((path, problem)) = layer.news.problems.first() {
                anyhow::bail!("{} {problem}", text::path(path));
            }
        }
        Ok(uncovered)
    }
}

impl Committed<'_> {
    /// Takes the checkpoint of the result, which is what lets `undo` take it back.
    pub fn close(self) -> Result<()> {
        for (part, (before, paths)) in self.transaction.parts.iter().zip(&self.written) {
            let snapshot = Scan::new(&part.checkout.tree, &part.checkout.area, Depth::Everything)
                .all(&before.snapshot)?;
            let after = part.checkpoint(&self.transaction.book, before, snapshot, paths)?;
            history::record(&part.checkout, &self.event, Moment::After, &after)?;
        }
        Ok(())
    }
}

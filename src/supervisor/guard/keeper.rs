//! Moves a change from the host into the run's held changes. It is stored first and removed second.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::baseline::Known;
use super::judge::Objection;
use super::shelf::Shelf;
use crate::digest::Digest;
use crate::plan::guard::Found;
use crate::plan::guard::rules::SET_ASIDE;
use crate::staging::{Change, Held, Kind, Node, Tree, changed_at};
use crate::state::{RunId, State, files};
use crate::text::{self, OsText};

/// A larger file is renamed where it lies, not copied.
const LARGEST_HELD: u64 = 256 << 20;
/// For one run. Sparse files cost a sandbox nothing, and their copies would fill the disk.
const MOST_HELD: u64 = 1 << 30;
const MOST_OPEN: usize = 128;
/// A flood of plants must not keep the check waiting for the disk.
const MOST_FLUSHED: usize = 64;

pub struct Keeper {
    state: State,
    run: RunId,
    held: Option<Held>,
    stored: usize,
    copied_bytes: u64,
    /// Files that were taken while their writer may still have them open.
    open: VecDeque<Taken>,
    /// What went wrong, by path, for the summary.
    pub problems: BTreeMap<PathBuf, String>,
    /// Some of the run's work is still in its scratch folder.
    needs_scratch: bool,
}

struct Taken {
    file: File,
    place: OsText,
    stamp: (i64, u64, u32),
}

impl Keeper {
    pub fn new(state: &State, run: &RunId) -> Self {
        Self {
            state: state.clone(),
            run: run.clone(),
            held: None,
            stored: 0,
            copied_bytes: 0,
            open: VecDeque::new(),
            problems: BTreeMap::new(),
            needs_scratch: false,
        }
    }

    pub fn held(&mut self) -> Result<&Held> {
        Ok(match &mut self.held {
            Some(held) => held,
            none => none.insert(Held::create(&self.state, &self.run)?),
        })
    }

    /// Notes that a folder could not be dealt with, and so keeps whatever the run has in `scratch`.
    pub fn give_up_on(&mut self, folder: &Path, scratch: &Path, error: &anyhow::Error) {
        self.needs_scratch = scratch.exists();
        let kept = self
            .needs_scratch
            .then(|| format!("; what the run wrote is in {}", text::path(scratch)));
        self.problems.insert(
            folder.into(),
            format!(
                "was not fully checked: {error:#}{}",
                kept.unwrap_or_default()
            ),
        );
    }

    /// Clears up, and gives all that is held.
    pub fn finish(&mut self, scratch: &Path) -> Vec<Change> {
        let folder = Held::folder(&self.state, &self.run);
        if let Err(error) = self.catch_up() {
            self.problems.insert(
                folder.clone(),
                format!("may lack the last writes to a file: {error:#}"),
            );
        }
        if !self.needs_scratch {
            // What stays behind is only clutter in our own state.
            let _ = files::remove_tree(scratch);
        }
        let changes = if folder.exists() {
            self.held()
                .and_then(|held| held.flush(None).and_then(|()| held.changes()))
        } else {
            Ok(Vec::new())
        };
        if changes.as_ref().is_ok_and(Vec::is_empty)
            && let Some(held) = self.held.take()
        {
            let _ = held.keep_only(&[]);
        }
        changes.unwrap_or_else(|error| {
            self.problems.insert(folder, format!("{error:#}"));
            Vec::new()
        })
    }

    /// Holds what is at the path, or its absence, and puts back what may be there. If it `can_yield`
    /// and the file is saved anew meanwhile, it leaves that one in place and gives false.
    pub fn take(
        &mut self,
        tree: &Tree,
        shelf: &Shelf,
        found: &Found,
        known: Option<&Known>,
        objection: Objection,
        can_yield: bool,
    ) -> Result<bool> {
        let path = &found.path;
        if tree.kind(path)? == Some(Kind::Folder) {
            let aside = set_aside(tree, path)?;
            self.problems.insert(
                tree.path().join(path),
                format!("had become a folder, which is now {}", text::path(&aside)),
            );
        }
        let current = tree.stat(path)?;
        let mode = current.as_ref().map_or(0o644, |current| tree.mode(current));
        let before = match &objection.harmless_part {
            Some(kept) => Some(Node::File {
                digest: Digest::of(kept),
                size: kept.len() as u64,
                mode,
            }),
            None => known.map(|known| known.node.clone()),
        };
        let change = Change {
            reason: Some(objection.reason),
            ..Change::new(tree.path(), path, before, None)
        };
        let stored = self.store(tree, change);
        if can_yield
            && tree.stat(path)?.map(|now| now.ino()) != current.as_ref().map(|then| then.ino())
        {
            return Ok(false);
        }
        if let Err(error) = stored {
            ensure!(current.is_some(), error);
            let aside = set_aside(tree, path).with_context(|| format!("{error:#}"))?;
            self.problems.insert(
                tree.path().join(path),
                format!(
                    "could not be held ({error:#}), and is now {}",
                    text::path(&aside)
                ),
            );
        }
        let restored = match (objection.harmless_part, known) {
            (Some(kept), _) => tree.put_file(path, mode, &kept[..]).map(drop),
            (None, Some(known)) => shelf.restore(tree, path, known),
            (None, None) => tree.remove(path),
        };
        // Whatever else failed, the sandbox's version must not stay.
        restored.or_else(|error| {
            tree.remove(path).and(Err(
                error.context("it was removed, but not put back as it was")
            ))
        })?;
        Ok(true)
    }

    fn store(&mut self, tree: &Tree, mut change: Change) -> Result<()> {
        let found = tree.stat(&change.path)?;
        let kind = found.as_ref().map(Kind::of);
        let size = found
            .map(|found| found.len())
            .filter(|size| *size <= LARGEST_HELD)
            .unwrap_or_default();
        ensure!(
            self.copied_bytes + size <= MOST_HELD,
            "this run holds {} MiB already",
            self.copied_bytes >> 20
        );
        self.copied_bytes += size;
        self.stored += 1;
        let is_flushed = self.stored <= MOST_FLUSHED;
        let held = self.held()?;
        let (place, mut taken) = (held.new_place()?, None);
        match kind {
            None => {}
            // A pipe or socket holds nothing.
            Some(Kind::Special) if change.before.is_none() => return Ok(()),
            Some(Kind::Special) => {}
            Some(Kind::File) => {
                let file = tree
                    .file(&change.path)?
                    .context("it was replaced while it was read")?;
                taken
                    .insert(Taken {
                        file,
                        place: place.clone(),
                        stamp: (0, 0, 0),
                    })
                    .copy(held, Some(tree))?;
                change.after = Some(place);
            }
            Some(_) => {
                change.after = held
                    .tree()
                    .copy_from(tree, &change.path, &place)?
                    .map(|_| place)
            }
        }
        held.record(std::slice::from_ref(&change))?;
        if is_flushed {
            held.flush(change.after.as_deref())?;
        }
        self.open.extend(taken);
        if self.open.len() > MOST_OPEN {
            self.catch_up()?;
            self.open.drain(..MOST_OPEN / 2);
        }
        Ok(())
    }

    /// Copies again what was written to a file after it was taken.
    pub fn catch_up(&mut self) -> Result<()> {
        let Some(held) = &self.held else {
            return Ok(());
        };
        self.open
            .iter_mut()
            .try_for_each(|taken| taken.copy(held, None))
    }
}

impl Taken {
    /// `source` is given for the first copy, while the file is still in it.
    fn copy(&mut self, held: &Held, source: Option<&Tree>) -> Result<()> {
        let metadata = self.file.metadata()?;
        let stamp = (changed_at(&metadata), metadata.len(), metadata.mode());
        if stamp != self.stamp {
            self.stamp = stamp;
            ensure!(
                metadata.len() <= LARGEST_HELD,
                "it is larger than {} MiB",
                LARGEST_HELD >> 20
            );
            self.file.rewind()?;
            let mode = source.map_or(metadata.mode(), |tree| tree.mode(&metadata));
            held.tree()
                .put_file(&self.place, mode, (&self.file).take(metadata.len()))?;
        }
        Ok(())
    }
}

/// Renaming needs no free space, and no tool loads the new name.
fn set_aside(tree: &Tree, path: &Path) -> Result<PathBuf> {
    let mut name = path.file_name().unwrap_or_default().to_owned();
    name.push(format!(
        ".{}{SET_ASIDE}",
        hex::encode(files::random::<3>()?)
    ));
    tree.rename(path, &name)?;
    Ok(path.with_file_name(name))
}

//! Stored snapshots of an area, out of every sandbox's reach.

mod checkup;
mod coverage;
pub mod history;
mod pack;
pub mod prune;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use checkup::check;
pub use coverage::{LARGEST_CHECKPOINT, LARGEST_FILE};
pub use pack::{Appender, Blob, Pack};

use super::Rulebook;
use super::area::Checkout;
use super::scan::is_out_of_reach;
use super::snapshot::{Content, Snapshot};
use super::version::Side;
use crate::parallel;
use crate::progress::Progress;
use crate::staging::Tree;

/// Names the newest checkpoint, on which the next one builds.
const LATEST: &str = "latest";
/// Listing this many folders again at each scan costs less than storing their new times.
const MOST_STALE_FOLDERS: usize = 32;

#[derive(Clone, Default)]
pub struct Checkpoint {
    pub snapshot: Snapshot,
    /// `None` if it is not stored.
    pub blob: Option<Blob>,
    /// What storing it added to the pack, in bytes.
    pub added: u64,
    /// Files that are too large for it, and were not for the one before.
    pub newly_too_large: Vec<PathBuf>,
}

impl Checkpoint {
    /// The newest that is stored. If that is damaged, the next one starts afresh.
    pub fn latest(checkout: &Checkout, pack: &Pack) -> Self {
        let load = || Self::load(pack, latest_blob(&checkout.store)?).ok();
        load().unwrap_or_default()
    }

    pub fn load(pack: &Pack, blob: Blob) -> Result<Self> {
        Ok(Self {
            snapshot: pack.load_snapshot(blob)?,
            blob: Some(blob),
            ..Self::default()
        })
    }

    /// Stores a scan that was made on top of this checkpoint. The caller has the store's lock.
    /// Files that are `is_wanted` are stored even if they would be left out.
    pub fn next(
        &self,
        checkout: &Checkout,
        book: &Rulebook,
        pack: &Pack,
        mut snapshot: Snapshot,
        is_wanted: Option<&dyn Fn(&Path) -> bool>,
    ) -> Result<Self> {
        if self.blob.is_some() && is_wanted.is_none() && self.still_holds(&snapshot) {
            return Ok(Self {
                snapshot,
                blob: self.blob,
                ..Self::default()
            });
        }
        let present = Side::present(&snapshot, pack, &checkout.tree);
        let coverage = coverage::choose(
            checkout,
            book,
            present,
            &self.snapshot,
            is_wanted.unwrap_or(&|_| false),
        );
        let known = self
            .snapshot
            .entries()
            .filter_map(|(_, entry)| entry.blob());
        let appender = Appender::new(pack, known)?;
        store_files(&checkout.tree, &appender, &mut snapshot, &coverage.stored)?;
        for (paths, content) in [
            (&coverage.left_out, Content::LeftOut),
            (&coverage.too_large, Content::TooLarge),
        ] {
            for path in paths {
                set_content(&mut snapshot, path, content.clone());
            }
        }
        let blob = appender.add_snapshot(&snapshot)?;
        let added = appender.commit(snapshot.entries().next().is_some())?;
        crate::state::files::write(
            &checkout.store.folder.join(LATEST),
            &postcard::to_stdvec(&blob)?,
        )?;
        let mut newly_too_large = coverage.too_large;
        newly_too_large.retain(|path| {
            self.snapshot
                .get(path)
                .is_none_or(|entry| entry.content != Content::TooLarge)
        });
        Ok(Self {
            snapshot,
            blob: Some(blob),
            added,
            newly_too_large,
        })
    }

    /// Whether a scan found nothing new but the times of a few folders, as after `git status`.
    fn still_holds(&self, scanned: &Snapshot) -> bool {
        let pairs = self.snapshot.folders.iter().zip(&scanned.folders);
        let mut stale = 0;
        for ((old_path, old), (path, new)) in pairs {
            if old_path != path {
                return false;
            }
            if !std::sync::Arc::ptr_eq(old, new) {
                stale += 1;
                if old.stat.mode != new.stat.mode || old.entries != new.entries {
                    return false;
                }
            }
        }
        self.snapshot.folders.len() == scanned.folders.len() && stale <= MOST_STALE_FOLDERS
    }
}

fn latest_blob(store: &super::Store) -> Option<Blob> {
    postcard::from_bytes(&fs::read(store.folder.join(LATEST)).ok()?).ok()
}

fn set_content(snapshot: &mut Snapshot, path: &Path, content: Content) {
    if snapshot
        .get(path)
        .is_some_and(|entry| entry.content != content)
        && let Some(entry) = snapshot.get_mut(path)
    {
        entry.content = content;
    }
}

/// Each path comes with the number of bytes to read. A file with several names is read once.
pub fn store_files(
    tree: &Tree,
    appender: &Appender,
    snapshot: &mut Snapshot,
    paths: &[(PathBuf, u64)],
) -> Result<()> {
    let mut reader_of = Vec::with_capacity(paths.len());
    let mut to_read: Vec<(&Path, u64)> = Vec::new();
    let mut by_inode = HashMap::new();
    let mut bytes = 0;
    for (path, data_size) in paths {
        let stat = snapshot
            .get(path)
            .context("a file to store is not in the snapshot")?
            .stat;
        let mut reader = to_read.len();
        if stat.links > 1 {
            reader = *by_inode.entry((stat.inode, stat.changed)).or_insert(reader);
        }
        if reader == to_read.len() {
            to_read.push((path, stat.size));
            bytes += data_size;
        }
        reader_of.push(reader);
    }
    let progress = Progress::new("taking a checkpoint:", bytes).of_files(to_read.len());
    let store = |(path, size): &(&Path, u64)| -> Result<Content> {
        progress.count_file();
        match tree.file(path) {
            Ok(Some(file)) => Ok(Content::Stored(appender.add_file(
                &file,
                *size,
                |count| progress.advance(count),
            )?)),
            Err(error) if !is_out_of_reach(&error) => Err(error),
            // It has gone since the scan, or is another user's and closed.
            _ => Ok(Content::LeftOut),
        }
    };
    let contents = parallel::map(&to_read, 4 * to_read.len(), store)
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    for ((path, _), reader) in paths.iter().zip(reader_of) {
        set_content(snapshot, path, contents[reader].clone());
    }
    Ok(())
}

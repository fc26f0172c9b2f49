//! Dropping old checkpoints, by number, age and size.

use std::collections::HashSet;
use std::fs::{self, File};
use std::time::Duration;

use anyhow::Result;
use nix::fcntl::{FallocateFlags, fallocate};

use super::history::{self, Span};
use super::{Blob, Pack, latest_blob};
use crate::state::{State, files};
use crate::text::OsText;
use crate::upkeep::usage::bytes_in;
use crate::workspace::snapshot::{Entry, Folder};
use crate::workspace::store::Finder;
use crate::workspace::{Store, layer, review};

const DAY: Duration = Duration::from_secs(24 * 3600);
const KEPT_FOR: Duration = DAY.saturating_mul(30);
/// Of those that changed something, in one area.
const MOST_EVENTS: usize = 100;
const MOST_IDLE_EVENTS: usize = 20;
/// What an area's earlier checkpoints may add to its newest.
const MOST_BYTES: u64 = 2 << 30;
/// For all areas together. Beyond it, those that were used longest ago go.
const MOST_BYTES_IN_ALL: u64 = 20 << 30;
/// The stores of folders that cannot be found, with something to undo. The folder may only have been moved.
const MISSING_WITH_CHANGES: Allowance = Allowance {
    count: 50,
    bytes: 2 << 30,
    idle: KEPT_FOR,
};
/// With nothing to undo, a store only saves the next launch there some copying.
const MISSING_UNCHANGED: Allowance = Allowance {
    count: 10,
    bytes: 256 << 20,
    idle: DAY,
};
/// A history this long has more lines than are ever kept.
pub const LONG_HISTORY: u64 = 256 << 10;

/// The caller has the store's lock.
pub fn prune(state: &State, store: &Store, history_size: u64) -> Result<()> {
    let spans = history::read(store)?;
    let kept = worth_keeping(state, &spans);
    // Going through every checkpoint is worth it only for a good harvest.
    let dropped = spans.iter().filter(|span| {
        !kept
            .iter()
            .any(|kept| kept.before.event.id == span.before.event.id)
    });
    let is_worth_it = |span: &Span| {
        span.before.event.id.age() > KEPT_FOR || span.lines().any(|line| line.added > 16 << 20)
    };
    if history_size < LONG_HISTORY && !dropped.into_iter().any(is_worth_it) {
        return Ok(());
    }
    history::replace(store, &kept)?;
    let in_history = kept
        .iter()
        .flat_map(Span::lines)
        .filter_map(|line| line.checkpoint);
    let roots = in_history
        .chain(latest_blob(store))
        .chain(review::checkpoints_in(state, &store.key)?);
    free_all_but(&Pack::open(store)?, roots)
}

fn worth_keeping(state: &State, spans: &[Span]) -> Vec<Span> {
    let mut kept = Vec::new();
    let mut changing = 0;
    let mut idle = 0;
    let mut bytes = 0;
    for span in spans.iter().rev() {
        let id = &span.before.event.id;
        let is_kept = if span.may_have_changes() {
            changing += 1;
            changing == 1
                || (changing <= MOST_EVENTS && bytes <= MOST_BYTES && id.age() <= KEPT_FOR)
        } else {
            idle += 1;
            idle <= MOST_IDLE_EVENTS && bytes <= MOST_BYTES && id.age() <= KEPT_FOR
        };
        if is_kept || (span.after.is_none() && state.is_unfinished(id)) {
            kept.push(span.clone());
        }
        // What a checkpoint added is about what it costs to keep the one before it.
        bytes += span.lines().map(|line| line.added).sum::<u64>();
    }
    kept.reverse();
    kept
}

fn free_all_but(pack: &Pack, snapshots: impl Iterator<Item = Blob>) -> Result<()> {
    let mut used = HashSet::new();
    let mut is_new = |blob: Blob| used.insert((blob.offset, blob.length));
    for snapshot in snapshots {
        if !is_new(snapshot) {
            continue;
        }
        // What is damaged keeps nothing alive.
        for (_, blob) in pack
            .load::<Vec<(OsText, Blob)>>(snapshot)
            .unwrap_or_default()
        {
            if is_new(blob) {
                for file in pack
                    .load::<Folder>(blob)
                    .unwrap_or_default()
                    .entries
                    .iter()
                    .filter_map(Entry::blob)
                {
                    is_new(file);
                }
            }
        }
    }
    let mut used: Vec<(u64, u64)> = used.into_iter().collect();
    used.push((pack.file.metadata()?.len(), 0));
    used.sort_unstable();
    let mut free_from = 0;
    for (offset, length) in used {
        if offset >= free_from + 4096 {
            let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            fallocate(
                &pack.file,
                punch,
                free_from as i64,
                (offset - free_from) as i64,
            )?;
        }
        free_from = free_from.max(offset + length);
    }
    Ok(())
}

/// What is left for one kind of store.
struct Allowance {
    count: usize,
    bytes: u64,
    idle: Duration,
}

impl Allowance {
    /// Takes a store's share, if it fits.
    fn admits(&mut self, idle: Duration, bytes: u64) -> bool {
        let fits = self.count > 0 && bytes <= self.bytes && idle <= self.idle;
        if fits {
            self.count -= 1;
            self.bytes -= bytes;
        }
        fits
    }
}

/// Removes the stores of areas that are gone or long unused, unless something in one still waits.
pub fn prune_stores(state: &State) -> Result<()> {
    let mut stores = Vec::new();
    for key in files::names_in(&Store::parent(state))? {
        let store = Store::new(state, &key);
        stores.extend(idle_time(&store).map(|idle| (idle, store)));
    }
    stores.sort_by_key(|(idle, _)| *idle);
    let mut finder = Finder::default();
    let mut with_changes = MISSING_WITH_CHANGES;
    let mut unchanged = MISSING_UNCHANGED;
    let mut total = 0;
    for (idle, store) in stores {
        let Ok(spans) = history::read(&store) else {
            continue;
        };
        let bytes = bytes_in(&store.folder);
        let root = spans.last().map(|span| &span.before.area.root);
        let is_kept = if root.is_none_or(|root| finder.finds_key(root, &store.key)) {
            idle < DAY / 24 || (idle <= KEPT_FOR && total + bytes <= MOST_BYTES_IN_ALL)
        } else if spans.iter().any(Span::may_have_changes) {
            with_changes.admits(idle, bytes)
        } else {
            unchanged.admits(idle, bytes)
        };
        if is_kept || !remove_unless_needed(state, &store, idle)? {
            total += bytes;
        }
    }
    files::remove_tree(&state.pruners_trash())
}

fn idle_time(store: &Store) -> Option<Duration> {
    files::unchanged_for(&history::path(store)).or_else(|| files::unchanged_for(&store.folder))
}

/// Tells whether it has. `idle` is how long it had been unused when it was chosen.
fn remove_unless_needed(state: &State, store: &Store, idle: Duration) -> Result<bool> {
    let turn = File::open(&store.folder)?;
    if turn.try_lock().is_err() {
        return Ok(false);
    }
    let is_live = |span: &Span| span.after.is_none() && state.is_unfinished(&span.before.event.id);
    let is_needed = idle_time(store).is_some_and(|now| now < idle)
        || history::read(store)?.iter().any(is_live)
        || layer::is_in_use(state, store)
        || !review::checkpoints_in(state, &store.key).is_ok_and(|based| based.is_empty());
    if is_needed {
        return Ok(false);
    }
    // The folder itself is removed and not moved, which is how a run that waits for its lock can tell.
    for name in files::names_in(&store.folder)? {
        state.move_to_trash(&store.folder.join(name))?;
    }
    Ok(fs::remove_dir(&store.folder).is_ok())
}

//! Finding damage in an area's store.

use std::collections::HashSet;

use anyhow::Result;

use super::{LATEST, Pack, history, latest_blob};
use crate::state::damage::{Checkup, Damaged, is_damaged};
use crate::workspace::{Store, layer};

/// Of a checkpoint's files, so much is read. `undo` checks all that it uses.
const MOST_BYTES_READ: u64 = 256 << 20;

pub fn check(checkup: &mut Checkup) {
    let state = checkup.state;
    for folder in checkup.paths_in(&Store::parent(state)) {
        let key = folder.file_name().unwrap_or_default().to_string_lossy();
        let store = Store::new(state, &key);
        // Its files are whole only between turns.
        let Ok(_turn) = store.lock() else { continue };
        let path = history::path(&store);
        let repair = || {
            let spans = history::read(&store)?;
            if spans.is_empty() {
                return state.set_aside(&path);
            }
            state.copy_aside(&path)?;
            history::replace(&store, &spans)
        };
        let cost = "some runs there cannot be undone";
        checkup.examine(&path, history::check(&store), cost, repair);

        let latest = folder.join(LATEST);
        let read = read_latest(&store);
        let path = if is_damaged(&read) && latest_blob(&store).is_some() {
            Pack::path(&store)
        } else {
            latest.clone()
        };
        // The pack stays, since earlier checkpoints in it may be whole. The next one starts afresh.
        let cost = "some runs there may not be undone";
        checkup.examine(&path, read, cost, || state.set_aside(&latest));

        layer::check(checkup, &store);
    }
}

fn read_latest(store: &Store) -> Result<()> {
    let latest = store.folder.join(LATEST);
    if !latest.try_exists()? {
        return Ok(());
    }
    let read = || {
        let pack = Pack::open_to_read(store)?;
        let snapshot = pack.load_snapshot(latest_blob(store)?).ok()?;
        let mut seen = HashSet::new();
        let mut bytes = 0;
        for blob in snapshot.entries().filter_map(|(_, entry)| entry.blob()) {
            if bytes + blob.length <= MOST_BYTES_READ && seen.insert(blob.offset) {
                bytes += blob.length;
                pack.each_block(blob, |_, _| Ok(())).ok()?;
            }
        }
        Some(())
    };
    read().ok_or_else(|| Damaged(latest).into())
}

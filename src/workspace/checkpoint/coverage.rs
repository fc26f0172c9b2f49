//! Which files a checkpoint stores.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::workspace::Rulebook;
use crate::workspace::area::Checkout;
use crate::workspace::repositories::{IgnoreLists, Indexes};
use crate::workspace::snapshot::{Content, Entry, Snapshot};
use crate::workspace::survey::Places;
use crate::workspace::version::Side;

/// Up to this size a file is stored even if git ignores it.
const SMALL: u64 = 1 << 20;
/// A repository's own files have no such limit.
pub const LARGEST_FILE: u64 = 1 << 30;
pub const LARGEST_CHECKPOINT: u64 = 8 << 30;

#[derive(Default)]
pub struct Coverage {
    /// Each with the number of bytes to read.
    pub stored: Vec<(PathBuf, u64)>,
    pub left_out: Vec<PathBuf>,
    pub too_large: Vec<PathBuf>,
}

/// Sorts the files that are not stored yet. Whatever `is_wanted` is stored if it fits.
pub fn choose(
    checkout: &Checkout,
    book: &Rulebook,
    present: Side,
    previous: &Snapshot,
    is_wanted: &dyn Fn(&Path) -> bool,
) -> Coverage {
    let snapshot = present.snapshot;
    let mut places = Places::new(&checkout.area, snapshot, book);
    let mut indexes = Indexes::new(checkout.root());
    let mut ignores = IgnoreLists::new(&checkout.state, present);
    let has_new_lists = snapshot.entries().any(|(_, entry)| {
        entry.content == Content::Unread
            && [".gitignore", "exclude"]
                .iter()
                .any(|name| entry.name.0 == *name)
    });
    let has_lost_lists = previous.folders.iter().any(|(path, folder)| {
        folder.get(OsStr::new(".gitignore")).is_some()
            && snapshot.get(&path.join(".gitignore")).is_none()
    });
    let mut coverage = Coverage::default();
    let mut candidates = Vec::new();
    let mut room = LARGEST_CHECKPOINT;
    for (folder, entry) in snapshot.entries() {
        let path = || folder.join(&entry.name);
        match entry.content {
            Content::Stored(blob) => {
                room = room.saturating_sub(blob.length);
                continue;
            }
            Content::Unread | Content::TooLarge => {}
            Content::LeftOut if has_new_lists || has_lost_lists || is_wanted(&path()) => {}
            _ => continue,
        }
        let path = path();
        let place = places.of(folder);
        let size = entry.stat.data_size();
        let is_bulk = place.is_dependency || place.is_build;
        let is_covered = (!is_bulk && (size <= SMALL || place.is_in_git_dir))
            || is_wanted(&path)
            // What a sandbox has told git since then takes nothing out of the checkpoints.
            || previous.get(&path).and_then(Entry::blob).is_some()
            || match ignores.ignores_file(&path) {
                Some(is_ignored) => !is_ignored || indexes.tracks(snapshot, &path),
                None => !place.is_dependency,
            };
        if !is_covered {
            coverage.left_out.push(path);
        } else if size > LARGEST_FILE && !place.is_in_git_dir {
            coverage.too_large.push(path);
        } else {
            candidates.push((path, size));
        }
    }
    if candidates.iter().map(|(_, size)| size).sum::<u64>() > room {
        candidates.sort_by_key(|(_, size)| *size);
    }
    for (path, size) in candidates {
        match room.checked_sub(size) {
            Some(left) => {
                room = left;
                coverage.stored.push((path, size));
            }
            None => coverage.too_large.push(path),
        }
    }
    coverage
}

//! What takes the state's space.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;

use crate::state::{State, files};

/// A folder of the state, what it holds, and what frees it.
const FOLDERS: [(&str, &str); 13] = [
    ("checkouts", "checkpoints; pruned"),
    ("runs", "logs and output; pruned"),
    ("leftovers", "files from temporary homes; pruned"),
    ("tainted", "what tainted runs wrote; `nemogate taint clear`"),
    ("homes", "named homes; `nemogate rm NAME`"),
    ("caches", "package caches of homes; `nemogate rm NAME`"),
    ("workspaces", "notes on homes; `nemogate rm NAME`"),
    ("snapshots", "`nemogate snapshot rm NAME ID`"),
    ("held", "held changes; `nemogate changes`"),
    ("reviews", "copies under review; `nemogate changes`"),
    ("skills", "every version of every skill"),
    ("blueprints", "installed blueprints"),
    ("damaged", "set aside; yours to delete"),
];

pub struct Usage {
    pub name: String,
    pub bytes: u64,
    pub about: &'static str,
}

/// Largest first. What is not in [`FOLDERS`] is added up as one.
pub fn of(state: &State) -> Result<Vec<Usage>> {
    let mut all = Vec::new();
    let mut other = 0;
    for name in files::names_in(&state.root)? {
        let bytes = bytes_in(&state.root.join(&name));
        match FOLDERS.iter().find(|(known, _)| *known == name) {
            Some((_, about)) => all.push(Usage { name, bytes, about }),
            None => other += bytes,
        }
    }
    if other > 0 {
        all.push(Usage {
            name: "the rest".into(),
            bytes: other,
            about: "keys, taint marks and scratch files",
        });
    }
    all.sort_by_key(|usage| std::cmp::Reverse(usage.bytes));
    Ok(all)
}

/// On disk, as `du` counts. What cannot be read counts for nothing.
pub fn bytes_in(path: &Path) -> u64 {
    let mut bytes = 0;
    let mut linked = HashSet::new();
    let mut pending = vec![path.to_owned()];
    while let Some(path) = pending.pop() {
        let Ok(found) = path.symlink_metadata() else {
            continue;
        };
        if found.is_dir() {
            let entries = fs::read_dir(&path).into_iter().flatten().flatten();
            pending.extend(entries.map(|entry| entry.path()));
        } else if found.nlink() > 1 && !linked.insert(found.ino()) {
            continue;
        }
        bytes += found.blocks() * 512;
    }
    bytes
}

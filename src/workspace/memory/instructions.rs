//! The files in a workspace that agents take as instructions.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::links;
use crate::staging::Kind;
use crate::workspace::area::parent;
use crate::workspace::snapshot::{Content, Snapshot};
use crate::workspace::survey::Places;
use crate::workspace::{Area, Rulebook};

/// Files and links, with what those lead to.
pub fn find(area: &Area, snapshot: &Snapshot, book: &Rulebook) -> BTreeSet<PathBuf> {
    let mut places = Places::new(area, snapshot, book);
    let mut pending = Vec::new();
    for (folder, entry) in snapshot.entries() {
        let start = start_of(folder, &entry.name.0, book);
        if start.is_some_and(|start| places.of(start).is_own_work()) {
            pending.push(folder.join(&entry.name));
        }
    }
    let target_at = |path: &Path| match &snapshot.get(path)?.content {
        Content::Link(target) => Some(target.clone()),
        _ => None,
    };
    let mut seen = BTreeSet::new();
    let mut found = BTreeSet::new();
    while let Some(path) = pending.pop() {
        let Some(entry) = snapshot.get(&path) else {
            continue;
        };
        if area.git_dir_of(&path).is_some() || !seen.insert(path.clone()) {
            continue;
        }
        match entry.kind() {
            Kind::Folder => {
                let inner = snapshot.folder(&path).into_iter();
                let entries = inner.flat_map(|folder| &folder.entries);
                pending.extend(entries.map(|entry| path.join(&entry.name)));
            }
            Kind::Link => {
                pending.extend(links::follow(&path, &[&area.root], target_at));
                found.insert(path);
            }
            Kind::File => drop(found.insert(path)),
            Kind::Special => {}
        }
    }
    found
}

/// Whether [`find`] could give this path, or one below it, for its name.
pub fn may_be_at(path: &Path, snapshot: &Snapshot, book: &Rulebook) -> bool {
    let is_named = |folder: &Path, name: &OsStr| start_of(folder, name, book).is_some();
    let mut above = path.ancestors();
    let mut below = snapshot.folders_from(path);
    above.any(|above| is_named(parent(above), above.file_name().unwrap_or_default()))
        || below.any(|(folder, listed)| {
            let mut entries = listed.entries.iter();
            entries.any(|entry| is_named(folder, &entry.name.0))
        })
}

/// The folder in which a pattern that matches `folder/name` begins.
fn start_of<'a>(folder: &'a Path, name: &OsStr, book: &Rulebook) -> Option<&'a Path> {
    let rules = book.rules();
    let start = rules.instructions.start_in(folder, name);
    start.or_else(|| rules.prose.start_in(folder, name))
}

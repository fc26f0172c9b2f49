//! The files in a workspace that agents take as instructions.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::links;
use crate::staging::Kind;
use crate::workspace::snapshot::{Content, Snapshot};
use crate::workspace::survey::Places;
use crate::workspace::{Area, Rulebook};

/// Files and links, with what those lead to.
pub fn find(area: &Area, snapshot: &Snapshot, book: &Rulebook) -> BTreeSet<PathBuf> {
    let mut places = Places::new(area, snapshot, book);
    let mut pending = Vec::new();
    for (folder, entry) in snapshot.entries() {
        let rules = book.rules();
        let start = rules.instructions.start_in(folder, &entry.name.0);
        let start = start.or_else(|| rules.prose.start_in(folder, &entry.name.0));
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

/// Whether [`find`] could give this path for its name.
pub fn may_be_named(path: &Path, book: &Rulebook) -> bool {
    let rules = book.rules();
    path.ancestors()
        .any(|above| rules.instructions.matches(above) || rules.prose.matches(above))
}

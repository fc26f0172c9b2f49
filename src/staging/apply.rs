//! Carrying changes out on the host. Doing it twice is the same as doing it once.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};

use super::{Change, Kind, Node, Tree};

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// The host has the new version, which is given.
    Done(Option<Node>),
    /// The host has something else than the change was made to.
    Conflict,
    Failed(String),
}

pub struct Applied<'a> {
    pub change: &'a Change,
    pub outcome: Outcome,
}

/// Applies changes, at most one to a path, whose new versions are in `stored`. With `force` it
/// overwrites what changed on the host. Everything that is done is on disk when this returns.
pub fn apply<'a>(stored: &Tree, changes: &[&'a Change], force: bool) -> Result<Vec<Applied<'a>>> {
    let mut by_root: BTreeMap<_, Vec<&Change>> = BTreeMap::new();
    for change in changes {
        by_root.entry(&change.root).or_default().push(change);
    }
    let mut applied = Vec::with_capacity(changes.len());
    for (root, mut changes) in by_root {
        let host = Tree::open_resolved(root)?.insistent();
        changes.sort_unstable_by_key(|change| &change.path);
        // A folder is emptied before it goes, and made before it is filled.
        let (deletions, writes): (Vec<&Change>, Vec<_>) =
            changes.iter().partition(|change| change.after.is_none());
        for change in deletions.into_iter().rev().chain(writes) {
            let outcome = apply_one(stored, &host, change, force);
            applied.push(Applied {
                change,
                outcome: outcome.unwrap_or_else(|e| Outcome::Failed(format!("{e:#}"))),
            });
        }
        host.sync(
            &changes
                .iter()
                .map(|change| &*change.path)
                .collect::<Vec<&Path>>(),
        )?;
    }
    Ok(applied)
}

fn apply_one(stored: &Tree, host: &Tree, change: &Change, force: bool) -> Result<Outcome> {
    let path = &*change.path;
    let current = host.node(path)?;
    let is_folder = |node: &Option<Node>| node.as_ref().is_some_and(Node::is_folder);
    let new_kind = change
        .after
        .as_ref()
        .map(|after| stored.kind(after)?.context("its held copy is missing"));
    let new_kind = new_kind.transpose()?;
    let changes_type = is_folder(&change.before) != (new_kind == Some(Kind::Folder));
    // A folder and a file cannot replace each other in one step, and we may have been stopped in between.
    let unchanged = current == change.before || (current.is_none() && changes_type);
    if !force && (change.stale || !unchanged) {
        let wanted = change
            .after
            .as_ref()
            .map(|after| stored.node(after))
            .transpose()?
            .flatten();
        let is_done = current == wanted
            || (change.before.is_none() && is_folder(&current) && is_folder(&wanted));
        return Ok(if is_done {
            Outcome::Done(current)
        } else {
            Outcome::Conflict
        });
    }
    if new_kind.is_none() || is_folder(&current) != (new_kind == Some(Kind::Folder)) {
        if is_folder(&current) && !host.list(path)?.is_empty() {
            return Ok(Outcome::Conflict);
        }
        host.remove(path)?;
    }
    Ok(Outcome::Done(
        change
            .after
            .as_ref()
            .map(|after| host.copy_from(stored, after, path))
            .transpose()?
            .flatten(),
    ))
}

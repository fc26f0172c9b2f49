//! Showing a review's changes.

use std::path::Path;

use anyhow::Result;

use super::changes::{Change, Copy, Opened, is_implied};
use crate::text;
use crate::workspace::area::parent;
use crate::workspace::diff::{self, Folding, Output};
use crate::workspace::past::Selection;
use crate::workspace::summary::Listed;
use crate::workspace::version::Version;

impl Opened<'_> {
    fn folding<'a>(&'a self, copy: &'a Copy, selection: &'a Selection) -> Folding<'a> {
        Folding::new(
            &self.review.state,
            &copy.host.area,
            &self.book,
            copy.at_start(),
            selection,
        )
    }

    /// One line for each protected change, file, ignored folder and ref. Protected ones come first.
    pub fn listing(&self) -> Result<Vec<Listed>> {
        let everything = Selection::default();
        let mut listing = Vec::new();
        for copy in &self.copies {
            let root = copy.host.root();
            let line = |path: &Path, change, note: Option<String>| Listed {
                root: root.into(),
                path: path.into(),
                change,
                reason: None,
                note,
            };
            let changes = self.changes_in(copy)?;
            let mut folding = self.folding(copy, &everything);
            for change in changes.iter().filter(|change| !is_implied(copy, change)) {
                let reason = change
                    .protection
                    .as_ref()
                    .and_then(|protection| protection.reason.clone());
                if reason.is_some() || !fold(&mut folding, copy, change) {
                    listing.push(Listed {
                        reason,
                        ..line(&change.path, verb(change), None)
                    });
                }
            }
            let counted = |count: &usize| Some(text::counted(*count, "file"));
            listing.extend(
                folding
                    .counts
                    .iter()
                    .map(|(folder, count)| line(&folder.join(""), "changed", counted(count))),
            );
        }
        for moved in self.moved_refs()? {
            listing.push(Listed {
                root: moved.top.into(),
                path: moved.name.into(),
                change: "commits",
                reason: None,
                note: Some(moved.description),
            });
        }
        listing.sort_by_key(|listed| listed.reason.is_none());
        Ok(listing)
    }

    pub fn diff(&self, selection: &Selection, output: Output) -> Result<()> {
        for copy in &self.copies {
            let changes = self.changes_in(copy)?;
            let mut folding = self.folding(copy, selection);
            for change in changes.iter().filter(|change| {
                selection.includes(copy.host.root(), &change.path) && !is_implied(copy, change)
            }) {
                if change.protection.is_some() || !fold(&mut folding, copy, change) {
                    output(diff::render(
                        &change.path,
                        change.old.as_ref(),
                        change.new.as_ref(),
                    ))?;
                }
            }
            folding.lines().try_for_each(&mut *output)?;
        }
        if selection.is_all() {
            self.moved_refs()?.into_iter().try_for_each(|moved| {
                output(format!(
                    "git: {} {}",
                    text::line(&moved.name),
                    moved.description
                ))
            })?;
        }
        Ok(())
    }
}

/// A new repository is counted like an ignored folder.
fn fold<'a>(folding: &mut Folding<'a>, copy: &Copy, change: &'a Change) -> bool {
    let is_folder = change
        .new
        .as_ref()
        .or(change.old.as_ref())
        .is_some_and(Version::is_folder);
    if let Some(git_dir) = copy
        .host
        .area
        .git_dir_of(parent(&change.path))
        .filter(|_| change.protection.is_none())
    {
        *folding.counts.entry(git_dir.into()).or_default() += usize::from(!is_folder);
        return true;
    }
    folding.folds_path(&change.path, is_folder, !change.is_bulk)
}

fn verb(change: &Change) -> &'static str {
    match (&change.old, &change.new) {
        (_, None) => "deleted",
        (None, _) => "added",
        _ => "changed",
    }
}

//! Putting back what a run has changed.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::area::parent;
use super::checkpoint::history::Cause;
use super::diff::stages_otherwise;
use super::past::{Past, Selection};
use super::snapshot::{Difference, Entry, Snapshot};
use super::transaction::{Edits, Part, Transaction};
use super::version::{Side, Version, are_same};
use crate::staging::{Kind, Tree};
use crate::state::State;
use crate::text;

#[derive(Default)]
pub struct Report {
    /// Absolute paths, each with whether it is put back or removed. A repository counts as one.
    pub paths: Vec<(PathBuf, bool)>,
    /// Changed files whose earlier content no checkpoint has.
    pub uncovered: Vec<PathBuf>,
    /// Paths that had been changed again after the run.
    pub changed_since: Vec<PathBuf>,
    /// Repositories that stay as they are, because work has gone on in them since the run.
    pub kept: Vec<PathBuf>,
}

pub fn undo(state: &State, past: &Past, selection: &Selection, is_dry_run: bool) -> Result<Report> {
    let name = &past.event.id.name;
    ensure!(
        !past.is_live || is_dry_run,
        "{name} is still running; wait for it, or end it with `nemogate stop {name}`"
    );
    let transaction = Transaction::open(
        state,
        past.areas.iter().map(|past| past.area.clone()).collect(),
    )?;
    let snapshots = past
        .areas
        .iter()
        .zip(&transaction.parts)
        .map(|(past, part)| past.load(&part.pack));
    let snapshots = snapshots.collect::<Result<Vec<_>>>()?;
    let mut report = Report::default();
    let mut edits = Vec::new();
    for (part, (before, after)) in transaction.parts.iter().zip(&snapshots) {
        let before = Side::past(before, &part.pack);
        let after = after
            .as_ref()
            .map_or(part.present(), |after| Side::past(after, &part.pack));
        let mut planner = Planner {
            part,
            before,
            after,
            edits: Edits::new(),
            report: &mut report,
        };
        planner.plan(selection)?;
        edits.push(planner.edits);
    }
    if is_dry_run || edits.iter().all(Edits::is_empty) {
        return Ok(report);
    }
    let committed = transaction.commit(Cause::Undo, &edits, Vec::new(), false)?;
    for ((part, (before, _)), edits) in transaction.parts.iter().zip(&snapshots).zip(&edits) {
        restore_owners(&part.checkout.tree, before, edits);
    }
    let updated = transaction.update_layers(&edits, &past.event.id, false, |_, _| Ok(()));
    committed.close().and(updated).map(|_| report)
}

/// As far as this user may. A folder that a team shares gets its group and its setgid bit back.
fn restore_owners(host: &Tree, before: &Snapshot, edits: &Edits) {
    for path in edits.keys() {
        let folder = before.folder(path).map(|folder| folder.stat);
        if let Some(stat) = folder.or(before.get(path).map(|entry| entry.stat)) {
            host.set_owner_if_allowed(path, stat.owner, stat.group);
        }
        if let Some(stat) = folder.filter(|stat| stat.mode & 0o3000 != 0) {
            host.set_folder_mode_if_allowed(path, stat.mode);
        }
    }
}

struct Planner<'a, 'r> {
    part: &'a Part,
    before: Side<'a>,
    after: Side<'a>,
    edits: Edits<'a>,
    report: &'r mut Report,
}

impl Planner<'_, '_> {
    fn plan(&mut self, selection: &Selection) -> Result<()> {
        let area = &self.part.checkout.area;
        let changes = self.before.changes_to(&self.after);
        let moved = self.moved_without_a_copy(&changes);
        let mut git_dirs = BTreeSet::new();
        let mut changed_git_dirs = BTreeSet::new();
        for change in changes
            .iter()
            .filter(|change| selection.includes(&area.root, &change.path))
        {
            let is_folder = change
                .old
                .or(change.new)
                .is_some_and(|entry| entry.kind() == Kind::Folder);
            let git_dir = area.git_dir_of(if is_folder {
                &change.path
            } else {
                parent(&change.path)
            });
            match git_dir.filter(|git_dir| selection.includes(&area.root, git_dir)) {
                Some(git_dir) if self.means_something(change) => {
                    changed_git_dirs.extend([git_dir.to_owned()])
                }
                Some(_) => {}
                None if moved.contains(&*change.path) && change.old.is_none() => {}
                None => self.restore_file(change),
            }
        }
        // An object that was damaged in place is not seen when a run ends, so they are all looked at now.
        git_dirs.extend(
            self.before
                .snapshot
                .tops()
                .map(|top| top.join(".git"))
                .chain(area.is_git_dir.then(PathBuf::new)),
        );
        git_dirs.retain(|git_dir| selection.includes(&area.root, git_dir));
        let since_before = self.before.changes_to(&self.part.present());
        let since_after = self.after.changes_to(&self.part.present());
        for git_dir in git_dirs.union(&changed_git_dirs) {
            let absolute: PathBuf = area.root.join(git_dir).components().collect();
            let mut goes_back = changed_git_dirs.contains(git_dir);
            let has_moved_on = self.after.snapshot.get(&git_dir.join("HEAD")).is_some()
                && since_after.iter().any(|change| is_work_in(git_dir, change));
            if goes_back && has_moved_on && !selection.0.contains(&absolute) {
                self.report.kept.push(absolute);
                goes_back = false;
            }
            self.restore_repository(git_dir, goes_back, &since_before, &since_after);
        }
        self.clear_obstacles();
        let obstacles = self.part.obstacles(&self.edits);
        ensure!(
            obstacles.is_empty(),
            "{} cannot be put back where it was",
            text::path(&obstacles[0])
        );
        Ok(())
    }

    /// The new paths of files that no checkpoint has, and the folders above them. To remove one would lose it.
    fn moved_without_a_copy<'c>(&self, changes: &'c [Difference]) -> HashSet<&'c Path> {
        let identity = |entry: &Entry| (entry.stat.inode, entry.stat.modified);
        let is_uncovered = |old: &&Entry| old.kind() == Kind::File && old.blob().is_none();
        let uncovered: HashSet<_> = changes
            .iter()
            .filter_map(|change| change.old)
            .filter(is_uncovered)
            .map(identity)
            .collect();
        let moved = changes.iter().filter(|change| {
            change
                .new
                .is_some_and(|new| uncovered.contains(&identity(new)))
        });
        moved.flat_map(|change| change.path.ancestors()).collect()
    }

    /// `git status` and new objects change nothing that needs to be undone.
    fn means_something(&self, change: &Difference) -> bool {
        if change.path.ends_with("index") {
            return stages_otherwise(self.before, self.after, &change.path);
        }
        !(is_storage(&change.path) && change.old.is_none())
    }

    fn restore_file(&mut self, change: &Difference) {
        let path = &change.path;
        let absolute = self.part.checkout.root().join(path);
        let old = self.before.version(path);
        let present = self.part.present().version(path);
        // Half of an upgrade of dependencies is worse than all of it.
        let is_in_uncovered_folder = || {
            let existing = path.ancestors().skip(1).find_map(|above| {
                self.before
                    .snapshot
                    .folder(above)
                    .filter(|_| above.parent().is_some())
                    .map(|_| above)
            });
            let is_left_out = |(_, folder): (_, &std::sync::Arc<super::snapshot::Folder>)| {
                folder
                    .entries
                    .iter()
                    .any(|entry| entry.content == super::snapshot::Content::LeftOut)
            };
            change
                .new
                .is_some_and(|new| new.content == super::snapshot::Content::LeftOut)
                && existing.is_some_and(|existing| {
                    self.before
                        .snapshot
                        .folders_from(existing)
                        .take(50)
                        .any(is_left_out)
                })
        };
        if old.as_ref().is_some_and(|old| !old.is_known())
            || (old.is_none() && is_in_uncovered_folder())
        {
            return self.report.uncovered.push(absolute);
        }
        if are_same(old.as_ref(), present.as_ref()) {
            return;
        }
        let ended_as = self.after.version(path);
        if ended_as.as_ref().is_none_or(Version::is_known)
            && !are_same(ended_as.as_ref(), present.as_ref())
        {
            self.report.changed_since.push(absolute.clone());
        }
        if !old
            .as_ref()
            .or(present.as_ref())
            .is_some_and(Version::is_folder)
        {
            self.report.paths.push((absolute, old.is_some()));
        }
        // With its old time, `make` would take what was built from the newer version for fresh.
        self.edits
            .insert(path.clone(), old.map(|old| old.dated(None)));
    }

    /// A repository goes back as a whole, since its index means something only with its branch. If work
    /// has gone on in it since, the objects and the new branches of that work stay.
    fn restore_repository(
        &mut self,
        git_dir: &Path,
        was_changed: bool,
        since_before: &[Difference],
        since_after: &[Difference],
    ) {
        let is_inside = |change: &&Difference| change.path.starts_with(git_dir);
        let later: Vec<&Difference> = since_after.iter().filter(is_inside).collect();
        let has_later_work = later.iter().any(|change| {
            !change.path.ends_with("index")
                || stages_otherwise(self.after, self.part.present(), &change.path)
        });
        let count = self.edits.len();
        for change in since_before.iter().filter(is_inside) {
            let path = &change.path;
            let is_a_ref = path.iter().any(|name| name == "refs");
            let is_later_work = has_later_work
                && change.old.is_none()
                && (is_storage(path) || (is_a_ref && self.is_later_branch(path, git_dir)));
            let is_damaged = is_storage(path)
                && change.old.is_some()
                && (change.new.is_some() || self.after.snapshot.get(path).is_none())
                && !path
                    .iter()
                    .any(|name| name == "info" || name == "multi-pack-index");
            let old = self.before.version(path);
            if (is_damaged || (was_changed && !is_later_work))
                && old.as_ref().is_none_or(Version::is_known)
            {
                self.edits.insert(path.clone(), old);
            }
        }
        if self.edits.len() > count {
            let absolute: PathBuf = self
                .part
                .checkout
                .root()
                .join(git_dir)
                .components()
                .collect();
            if was_changed && has_later_work {
                self.report.changed_since.push(absolute.clone());
            }
            self.report
                .paths
                .push((absolute, self.before.snapshot.folder(git_dir).is_some()));
        }
    }

    /// Whether a loose ref, or its log, is that of a branch which was made after the run.
    fn is_later_branch(&self, path: &Path, git_dir: &Path) -> bool {
        let name: PathBuf = path.iter().skip_while(|name| *name != "refs").collect();
        let line = [b" ", name.as_os_str().as_encoded_bytes(), b"\n"].concat();
        let was_packed = |side: Side| {
            side.read(&git_dir.join("packed-refs"), 1 << 30)
                .is_some_and(|packed| memchr::memmem::find(&packed, &line).is_some())
        };
        self.after.snapshot.get(path).is_none()
            && !was_packed(self.before)
            && !was_packed(self.after)
    }

    /// What has come to stand where something is put back goes into the checkpoint of the present.
    fn clear_obstacles(&mut self) {
        let snapshot = &self.part.snapshot;
        for path in self.part.obstacles(&self.edits) {
            for above in path.ancestors().skip(1).filter(|above| {
                snapshot
                    .get(above)
                    .is_some_and(|entry| entry.kind() != Kind::Folder)
            }) {
                self.edits.insert(above.into(), self.before.version(above));
            }
            for (folder, listed) in snapshot.folders_from(&path) {
                self.edits.extend(
                    listed
                        .entries
                        .iter()
                        .map(|entry| (folder.join(&entry.name), None)),
                );
            }
        }
    }
}

/// Whether a change is to a repository's branches, settings or worktrees. An editor's fetch is none.
fn is_work_in(git_dir: &Path, change: &Difference) -> bool {
    let is_a_file = change
        .old
        .or(change.new)
        .is_some_and(|entry| entry.kind() != Kind::Folder);
    let places = [
        "HEAD",
        "config",
        "packed-refs",
        "refs/heads",
        "refs/stash",
        "refs/tags",
        "reftable",
        "worktrees",
    ];
    let is_there = |place: &&str| change.path.starts_with(git_dir.join(place));
    is_a_file && !change.path.ends_with("index") && places.iter().any(is_there)
}

fn is_storage(path: &Path) -> bool {
    path.iter().any(|name| name == "objects") && !path.iter().any(|name| name == "refs")
}

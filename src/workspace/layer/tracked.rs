//! Keeping git from taking the difference between the two sides for a change.
//!
//! Both sides share one index. While a tracked file is held, its skip-worktree bit tells git not to
//! compare it with the work tree, so no commit on either side reverts or adds it by accident.

use std::collections::BTreeMap;
use std::fs::{FileTimes, Metadata};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::state::{SkipBit, Tracked};
use super::{Layer, Phase, private};
use crate::git::{Index, ObjectId, Repository};
use crate::staging::Tree;
use crate::text::OsText;
use crate::workspace::Mode;
use crate::workspace::area::parent;
use crate::workspace::repositories::repository_at;
use crate::workspace::snapshot::Snapshot;
use crate::workspace::survey::Role;
use crate::workspace::version::Version;

pub(super) const LARGEST_COMPARED: u64 = 64 << 20;

/// A work tree that has a site or a hidden path in it.
pub(super) struct WorkTree {
    /// Relative to the area's root, as are the other paths here.
    pub top: PathBuf,
    pub repository: Repository,
    pub index: Index,
    /// The index file, as it was when it was read.
    pub read_from: Option<Metadata>,
    /// The tops of the work trees inside this one.
    inner: Vec<PathBuf>,
}

impl WorkTree {
    /// A path as the index spells it, if it belongs to this work tree.
    pub fn spell<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        let inside = path.strip_prefix(&self.top).ok()?;
        let is_gits = inside.iter().any(|name| name == ".git");
        (!is_gits && !self.inner.iter().any(|inner| path.starts_with(inner))).then_some(inside)
    }

    pub fn id_at(&self, tree: &Tree, path: &Path) -> Option<ObjectId> {
        let content = match Version::on_disk(tree, path).ok()?? {
            Version::Link(target) => target.0.into_encoded_bytes(),
            other => other.read(LARGEST_COMPARED)?,
        };
        Some(self.index.id_for(&content))
    }
}

impl Layer<'_> {
    pub(super) fn work_trees(&self, snapshot: &Snapshot) -> Vec<WorkTree> {
        let area = &self.checkout.area;
        if area.mode != Mode::Live {
            return Vec::new();
        }
        let paths = self
            .state
            .sites
            .keys()
            .chain(self.state.tracked.keys())
            .chain(&area.hidden);
        let in_work_trees = paths.filter(|path| area.git_dir_of(path).is_none());
        let listed = self.state.git_lists.keys().map(|top| &**top);
        let mut tops: Vec<&Path> = in_work_trees
            .filter_map(|path| snapshot.top_of(path))
            .chain(listed)
            .collect();
        tops.sort_unstable();
        tops.dedup();
        let open = |top: &&Path| {
            let repository = repository_at(&area.root, top)?;
            Some(WorkTree {
                top: top.into(),
                read_from: repository.git_dir.join("index").metadata().ok(),
                index: Index::of(&repository),
                inner: tops
                    .iter()
                    .filter(|other| other != &top && other.starts_with(top))
                    .map(PathBuf::from)
                    .collect(),
                repository,
            })
        };
        tops.iter().filter_map(open).collect()
    }

    pub(super) fn host_id(&self, work_tree: &WorkTree, path: &Path) -> Option<ObjectId> {
        work_tree
            .id_at(&self.checkout.tree, path)
            .filter(|_| !self.state.placeholders.contains(path.as_os_str()))
    }

    /// Changes the index in memory. Tells whether it has to be written.
    pub(super) fn update_skip_bits(&mut self, work_tree: &mut WorkTree) -> bool {
        let hidden = self
            .checkout
            .area
            .hidden
            .iter()
            .filter_map(|path| work_tree.spell(path));
        let hidden = hidden
            .flat_map(|path| work_tree.index.files_under(path))
            .map(|path| work_tree.top.join(path));
        let known = self
            .state
            .files
            .keys()
            .chain(self.state.tracked.keys())
            .cloned();
        let paths: Vec<OsText> = known.chain(hidden.map(OsText::from)).collect();
        let mut updated = BTreeMap::new();
        let mut has_changed = false;
        for path in paths {
            let Some(inside) = work_tree
                .spell(&path)
                .filter(|_| !updated.contains_key(&path))
            else {
                continue;
            };
            let earlier = self.state.tracked.get(&path);
            let id = work_tree.index.id_of(inside);
            if id.is_none() && earlier.is_none() {
                continue;
            }
            let has_bit = work_tree.index.skips(inside);
            // `undo` can bring back an index with a bit that was ours at the time.
            let is_left_over =
                self.visit.phase == Phase::Command && self.state.once_skipped.contains(&path);
            let left_over = Tracked {
                skip_bit: SkipBit::Ours,
                indexed: id.clone(),
                ..Tracked::default()
            };
            let earlier = earlier.or(Some(&left_over).filter(|_| has_bit && is_left_over));
            let tracked = self.track(work_tree, &path, earlier, id, has_bit);
            let was_ours = earlier
                .is_some_and(|earlier| earlier.skip_bit == SkipBit::Ours || earlier.is_excluded);
            let wants_bit = match tracked.skip_bit {
                SkipBit::Ours => true,
                SkipBit::Unset if was_ours => false,
                _ => has_bit,
            };
            if wants_bit != has_bit {
                work_tree.index.set_skipped(inside, wants_bit);
                has_changed = true;
            }
            match tracked.skip_bit {
                SkipBit::Ours => self.state.once_skipped.extend([path.clone()]),
                SkipBit::Operators => self.state.once_skipped.retain(|known| *known != path),
                SkipBit::Unset => {}
            }
            updated.insert(path, tracked);
        }
        self.state.tracked.extend(updated);
        if !self.has_guests() {
            self.state
                .tracked
                .retain(|path, tracked| tracked.host_is_behind || work_tree.spell(path).is_none());
        }
        has_changed
    }

    fn track(
        &self,
        work_tree: &WorkTree,
        path: &Path,
        earlier: Option<&Tracked>,
        id: Option<ObjectId>,
        has_bit: bool,
    ) -> Tracked {
        let is_live = self.has_guests();
        let is_held = self
            .state
            .files
            .get(path.as_os_str())
            .is_some_and(|record| record.held.is_some());
        let is_hidden = self.checkout.area.leaves_out(path);
        let host_agrees = || self.host_id(work_tree, path) == id;
        let has_moved =
            earlier.is_some_and(|earlier| earlier.host_is_behind || earlier.indexed != id);
        // An edit to the host's old version makes it no newer, so the held change still has to be answered.
        let stays_behind = earlier
            .is_some_and(|earlier| earlier.host_is_behind && earlier.indexed == id)
            && !self.answered.contains(path.as_os_str());
        let is_ahead_inside =
            is_held && (has_moved || work_tree.id_at(&self.stored, &private(path)) == id);
        let host_is_behind = (stays_behind || is_ahead_inside) && !host_agrees();
        let was_held = self.visit.phase == Phase::Start
            || earlier.is_some_and(|earlier| earlier.was_held_at_start);
        let was_held_at_start = is_live && is_held && was_held;
        let is_mounted =
            self.needs_cover(path) && self.state.sites[path.as_os_str()].role != Role::GitConfig;
        let has_its_folder = || {
            self.checkout
                .tree
                .stat(parent(path))
                .is_ok_and(|found| found.is_some())
        };
        let stays_excluded = earlier.is_some_and(|earlier| earlier.is_excluded) && has_its_folder();
        // With patterns in use, git leaves stale whatever has the bit and is not excluded by them.
        let has_patterns = self
            .state
            .git_lists
            .get(work_tree.top.as_os_str())
            .is_some_and(|lists| lists.sparse.is_some());
        let is_excluded = is_live
            && (is_mounted
                || is_hidden
                || was_held_at_start
                || stays_excluded
                || (host_is_behind && has_patterns));
        // Where the operator has edited a hidden file, their own git must see that.
        let needs_bit =
            host_is_behind || (is_excluded && (is_held || (is_hidden && host_agrees())));
        let skip_bit = match earlier.map(|earlier| earlier.skip_bit) {
            None | Some(SkipBit::Operators) if has_bit => SkipBit::Operators,
            _ if needs_bit && id.is_some() => SkipBit::Ours,
            _ => SkipBit::Unset,
        };
        Tracked {
            role: self
                .state
                .site_of(path)
                .map(|(_, site)| site.role)
                .or(earlier.and_then(|earlier| earlier.role)),
            indexed: id,
            host_is_behind,
            was_held_at_start,
            is_excluded,
            skip_bit,
        }
    }

    /// Tells whether it could. It takes no lock, on which the next git command would fail: the new index is
    /// exchanged with the old one, and back again if git has replaced that meanwhile. If git replaces ours,
    /// the next look sets the bits again.
    pub(super) fn write_index(&self, work_tree: &WorkTree) -> Result<bool> {
        let Some(read_from) = &work_tree.read_from else {
            return Ok(false);
        };
        let git_dir = Tree::open_resolved(&work_tree.repository.git_dir)?.insistent();
        let [draft, lock, index] = ["index.nemogate", "index.lock", "index"].map(Path::new);
        git_dir.put_with(draft, git_dir.mode(read_from), |mut file| {
            file.write_all(&work_tree.index.to_bytes())?;
            // git trusts an entry's times only if they are older than the index's.
            file.set_times(FileTimes::new().set_modified(read_from.modified()?))?;
            Ok(file.sync_data()?)
        })?;
        let identity = |found: &Metadata| (found.ino(), found.len(), found.modified().ok());
        let is_as_read = |path| {
            anyhow::Ok(
                git_dir
                    .stat(path)?
                    .is_some_and(|found| identity(&found) == identity(read_from)),
            )
        };
        // A git that was killed has left its lock, and the bit must be there when the operator removes that.
        let is_busy = self.visit.phase == Phase::Live && git_dir.kind(lock)?.is_some();
        let mut is_written = !is_busy && is_as_read(index)?;
        if is_written && git_dir.exchange(draft, index).is_err() {
            git_dir.move_to(draft, &git_dir, index)?;
        } else if is_written && !is_as_read(draft)? {
            git_dir.exchange(draft, index)?;
            is_written = false;
        }
        git_dir.remove(draft).map(|()| is_written)
    }

    /// The tracked files at which the host's git would see a change, but for their bit.
    pub fn behind(&self) -> impl Iterator<Item = &Path> {
        self.state
            .tracked
            .iter()
            .filter(|(_, tracked)| tracked.host_is_behind)
            .map(|(path, _)| &**path)
    }
}

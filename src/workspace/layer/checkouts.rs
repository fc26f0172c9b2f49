//! Checking out, in the layer, the files that git inside has been told to leave alone.
//!
//! git cannot replace a file that is mounted. It moves the index on, and the rest is done here.

use std::fs::Metadata;
use std::path::Path;

use anyhow::Result;

use super::state::{Seen, Site, Tracked, fingerprint};
use super::tracked::{LARGEST_COMPARED, WorkTree};
use super::{Layer, private};
use crate::git::{Git, ObjectId, Repository};
use crate::workspace::snapshot::Stat;
use crate::workspace::version::Version;

impl Layer<'_> {
    pub(super) fn follow_checkouts(&mut self, work_tree: &WorkTree) -> Result<()> {
        if !self.has_guests() || work_tree.read_from.is_none() {
            return Ok(());
        }
        let mut excluded = self.state.tracked.clone();
        excluded
            .retain(|path, tracked| tracked.is_excluded && !self.state.secrets.contains_key(path));
        for (path, tracked) in &excluded {
            if let Some(inside) = work_tree.spell(path) {
                self.follow_checkout(work_tree, path, inside, tracked)?;
            }
        }
        Ok(())
    }

    fn follow_checkout(
        &mut self,
        work_tree: &WorkTree,
        path: &Path,
        inside: &Path,
        tracked: &Tracked,
    ) -> Result<()> {
        let Some(role) = tracked.role else {
            return Ok(());
        };
        let id = work_tree.index.id_of(inside);
        let is_skipped = work_tree.index.skips(inside);
        let has_moved = id != tracked.indexed && (id.is_none() || is_skipped);
        let is_the_hosts_checkout =
            self.host_id(work_tree, path) == id && !self.state.holds_anything_in(path);
        // git removes a file that its patterns leave out, if it can.
        let is_an_earlier_removal = tracked.was_held_at_start && !tracked.host_is_behind;
        let was_swept =
            is_skipped && !is_an_earlier_removal && self.stored.stat(&private(path))?.is_none();
        if !was_swept && (!has_moved || is_the_hosts_checkout) {
            return Ok(());
        }
        let read = |id: &Option<ObjectId>| {
            id.as_ref()
                .map(|id| self.read_object(&work_tree.repository, id))
                .transpose()
        };
        // An object that cannot be read could not have been checked out either.
        let Ok(mut content) = read(&id) else {
            return Ok(());
        };
        if !was_swept && self.is_edited(work_tree, path, tracked)? {
            let edited = self
                .stored
                .read(&private(path), LARGEST_COMPARED)
                .ok()
                .flatten();
            let earlier = read(&tracked.indexed).ok().flatten().unwrap_or_default();
            let Some((edited, new)) = edited.zip(content) else {
                return Ok(());
            };
            if edited.contains(&0) || new.contains(&0) {
                return Ok(());
            }
            // As with `git switch --merge`, neither version is dropped: a conflict is marked in the file.
            content =
                Some(diffy::merge_bytes(&earlier, &edited, &new).unwrap_or_else(|marked| marked));
        }
        if self.state.site_of(path).is_none() {
            self.state.sites.insert(
                path.into(),
                Site {
                    role,
                    is_disposable: false,
                },
            );
        }
        let on_host = self.checkout.tree.stat(path)?.filter(Metadata::is_file);
        let mode = on_host.map_or(0o644, |found| Stat::from(&found).permissions());
        self.set_private(
            path,
            content
                .map(|content| Version::of_bytes(content, mode))
                .as_ref(),
        )
    }

    /// Whether the sandbox's file has an edit of its own, however new.
    fn is_edited(&self, work_tree: &WorkTree, path: &Path, tracked: &Tracked) -> Result<bool> {
        let present = Seen::now(&self.stored, &private(path))?;
        let shown = self
            .state
            .files
            .get(path.as_os_str())
            .and_then(|record| record.shown.as_ref());
        Ok(fingerprint(&present) != shown
            && work_tree.id_at(&self.stored, &private(path)) != tracked.indexed)
    }

    fn read_object(&self, repository: &Repository, id: &str) -> Result<Vec<u8>> {
        let folder = self.checkout.store.folder.join("bare");
        let git = Git::bare(
            &folder,
            &repository.common.join("objects"),
            repository.has_sha256_ids(),
            false,
        )?;
        git.run(&["cat-file", "blob", id], b"")
    }
}

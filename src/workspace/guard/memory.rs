//! An area's instruction files during a run, and at the end of a tainted one.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Guarded;
use crate::state::RunId;
use crate::workspace::Rulebook;
use crate::workspace::memory::authors::Author;
use crate::workspace::memory::{self, Examiner, Holder, Written, instructions};
use crate::workspace::snapshot::Stat;
use crate::workspace::version::{Side, Version};

impl Guarded {
    /// For a run that takes no checkpoint.
    pub(super) fn copy_instructions(&mut self, book: &Rulebook, run: &RunId) -> Result<()> {
        let paths = instructions::find(&self.checkout.area, &self.snapshot, book);
        let present = Side::present(&self.snapshot, &self.pack, &self.checkout.tree);
        self.authors.copy(present, paths);
        self.authors.save(&self.checkout.store, run)
    }

    /// Those that it has, or had when the run began.
    fn find_instructions(&self, book: &Rulebook) -> BTreeSet<PathBuf> {
        let area = &self.checkout.area;
        let mut paths = instructions::find(area, &self.snapshot, book);
        paths.extend(instructions::find(area, &self.before.snapshot, book));
        paths.extend(self.authors.copied());
        paths
    }

    pub fn may_be_instructions(&self, book: &Rulebook, path: &Path) -> bool {
        self.instructions.contains(path) || instructions::may_be_at(path, &self.snapshot, book)
    }

    /// Notes who has changed the instructions since the last look.
    pub fn note_authors(
        &mut self,
        book: &Rulebook,
        run: &RunId,
        author_of: &dyn Fn(&Stat) -> Author,
    ) {
        self.instructions = self.find_instructions(book);
        self.note_author_of(&Vec::from_iter(self.instructions.clone()), run, author_of);
    }

    /// A change that cannot be noted counts as the sandbox's.
    pub(super) fn note_author_of(
        &mut self,
        paths: &[PathBuf],
        run: &RunId,
        author_of: &dyn Fn(&Stat) -> Author,
    ) {
        let before = Side::past(&self.before.snapshot, &self.pack);
        let mut has_news = false;
        for path in paths {
            let noted = self
                .authors
                .look_at(before, &self.checkout.tree, path, author_of);
            has_news |= noted.unwrap_or(false);
        }
        if has_news {
            let _ = self.authors.save(&self.checkout.store, run);
        }
    }

    /// Records what a tainted run has done to them, and holds what the rail objects to. Tells whether any
    /// file has been put back.
    pub(super) fn examine_instructions(
        &self,
        book: &Rulebook,
        run: &RunId,
        examiner: &Examiner,
        problems: &mut Vec<(PathBuf, String)>,
    ) -> Result<bool> {
        let checkout = &self.checkout;
        let before = Side::past(&self.before.snapshot, &self.pack);
        let with_only = |trusted, path| {
            self.authors
                .with_only(trusted, before, &checkout.tree, path)
        };
        let mut paths = self.find_instructions(book);
        // Only its stat can tell that a file which no checkpoint has is unchanged.
        paths.retain(|path| {
            let entries = before.snapshot.get(path).zip(self.snapshot.get(path));
            let has_same_stat = entries.is_some_and(|(old, new)| old.stat.is_same(&new.stat));
            let original = self.authors.original(before, path);
            !has_same_stat || original.is_some_and(|original| original.is_known())
        });
        let mut changes = Vec::new();
        for path in &paths {
            changes.push(Written {
                path: path.clone(),
                before: with_only(Author::Operator, path)?,
                after: Version::on_disk(&checkout.tree, path)?.filter(|now| !now.is_folder()),
            });
        }
        if let Err(error) = memory::record(&checkout.state, run, checkout.root(), changes) {
            crate::gate::taint::mark_as_unrecorded(&checkout.state, checkout.root())?;
            problems.push(memory::unchecked(Path::new(""), &error));
        }
        let holder = Holder {
            state: &checkout.state,
            run,
            root: checkout.root(),
            tree: &checkout.tree,
            held_back: false,
        };
        let mut has_written = false;
        for path in &paths {
            let clean = with_only(Author::ProbablyOperator, path)?;
            match holder.hold_poison(examiner, path, clean.as_ref()) {
                Ok(is_held) => has_written |= is_held,
                Err(error) => problems.push(memory::unchecked(path, &error)),
            }
        }
        Ok(has_written)
    }
}

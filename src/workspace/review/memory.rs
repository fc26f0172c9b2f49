//! The instruction files of a review in which a tainted run has worked.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;

use super::Opened;
use crate::gate::taint::{self, Cause};
use crate::workspace::held::Held;
use crate::workspace::memory::{self, Examiner, Holder, Written, instructions};
use crate::workspace::summary::Findings;
use crate::workspace::transaction::{Edits, Transaction};
use crate::workspace::version::Version;

impl Opened<'_> {
    /// Moves what the memory rail objects to out of the copies, and among the run's held changes.
    pub(super) fn hold_poison(&self, examiner: &Examiner, findings: &mut Findings) -> Result<()> {
        let review = self.review;
        let mut problems = BTreeMap::new();
        for copy in &self.copies {
            let holder = Holder {
                state: &review.state,
                run: review.run(),
                root: copy.host.root(),
                tree: &copy.tree,
                held_back: true,
            };
            let mut paths = instructions::find(&copy.host.area, &copy.now, &self.book);
            // Any change to these needs a yes of its own already.
            paths.retain(|path| {
                !copy
                    .branch
                    .hidden
                    .iter()
                    .any(|(secret, _)| **secret == *path)
            });
            for path in paths {
                let clean = copy
                    .at_start()
                    .version(&path)
                    .filter(|old| !old.is_folder());
                if let Err(error) = holder.hold_poison(examiner, &path, clean.as_ref()) {
                    problems.extend([memory::unchecked(&copy.host.root().join(path), &error)]);
                }
            }
        }
        if let Some(held) = Held::of(&review.state, review.run())? {
            let mut changes = held.changes()?;
            changes.retain(|change| change.held_back);
            findings.add_held(review.root(), changes);
        }
        findings.add_problems(review.root(), &problems);
        Ok(())
    }

    /// The taint lands with the files, even if the workspace has been cleared since the run.
    pub(super) fn pass_taint_on(&self, transaction: &Transaction, edits: &[Edits]) -> Result<()> {
        let review = self.review;
        let cause = Cause {
            run: review.run().clone(),
            reason: "it worked in a review that was applied here".into(),
        };
        for ((copy, part), edits) in self.copies.iter().zip(&transaction.parts).zip(edits) {
            let root = copy.host.root();
            taint::mark(&review.state, root, review.root(), &cause, true)?;
            let mut paths = instructions::find(&copy.host.area, &copy.now, &self.book);
            paths.extend(instructions::find(&copy.host.area, &copy.start, &self.book));
            let is_file = |version: &Version| !version.is_folder();
            let written = |path: PathBuf| {
                Some(Written {
                    after: edits.get(&path)?.clone().filter(is_file),
                    before: part.present().version(&path).filter(is_file),
                    path,
                })
            };
            let changes = paths.into_iter().filter_map(written).collect();
            memory::record(&review.state, review.run(), root, changes)?;
        }
        Ok(())
    }
}

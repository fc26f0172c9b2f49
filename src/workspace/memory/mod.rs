//! What a tainted run leaves for later runs to follow: instructions, memory, settings and start-up files.
//!
//! It all stays, because the folder's mark taints those runs too. When such a run ends, [`poison`] is
//! held, and the rest goes in a [`ledger`]. From that, [`left`] tells `taint clear` what the mark stands for.

pub(super) mod authors;
pub mod home;
pub(super) mod instructions;
mod ledger;
pub mod left;
mod lines;
mod links;
mod originals;
mod poison;
mod servers;

use std::path::{Path, PathBuf};

use anyhow::Result;

pub(super) use ledger::{Written, record};
pub use ledger::{forget, prune_ledgers, recorded_folders, repair_ledgers};
pub use poison::Examiner;

use super::held::{Change, Held};
use super::version::Version;
use crate::digest::Digest;
use crate::staging::{Kind, Node, Tree};
use crate::state::{RunId, State, files};

pub(super) fn check(checkup: &mut crate::state::damage::Checkup) {
    ledger::check(checkup);
    home::check(checkup);
}

/// The file or link at a path.
fn on_disk<'a>(tree: &'a Tree, path: &Path) -> Result<Option<Version<'a>>> {
    Ok(Version::on_disk(tree, path)?.filter(|version| !version.is_folder()))
}

/// Where a run's files are, and how what is taken from there is held.
pub(super) struct Holder<'a> {
    pub state: &'a State,
    pub run: &'a RunId,
    /// The folder on the host to which the files belong.
    pub root: &'a Path,
    /// That folder, or a review's copy of it.
    pub tree: &'a Tree,
    /// See [`Change::held_back`].
    pub held_back: bool,
}

impl Holder<'_> {
    /// Holds what the memory rail objects to, and puts `clean` in its place. Tells whether it has.
    pub fn hold_poison(
        &self,
        examiner: &Examiner,
        path: &Path,
        clean: Option<&Version>,
    ) -> Result<bool> {
        let now = on_disk(self.tree, path)?;
        let Some(reason) = examiner.objection(path, clean, now.as_ref())? else {
            return Ok(false);
        };
        let reason = format!("a tainted run wrote it, and {reason}");
        self.replace(path, clean, &reason).map(|()| true)
    }

    /// Holds what is at a path, or its absence, and then puts `clean` there.
    fn replace(&self, path: &Path, clean: Option<&Version>, reason: &str) -> Result<()> {
        let held = Held::create(self.state, self.run)?;
        let turn = held.lock()?;
        let store = |version: Option<&Version>| version.map(|kept| held.store(kept)).transpose();
        let after = store(on_disk(self.tree, path)?.as_ref())?;
        held.record(&[Change {
            base: store(clean)?,
            held_back: self.held_back,
            reason: Some(reason.into()),
            ..Change::new(self.root, path, clean.and_then(node_of), after)
        }])?;
        drop(turn);
        let Some(clean) = clean else {
            return self.tree.remove(path);
        };
        self.clear_way_to(path)?;
        clean.put(self.tree, path)
    }

    /// Renames a folder that is in a file's place, and a file that is in a folder's.
    fn clear_way_to(&self, path: &Path) -> Result<()> {
        for above in path.ancestors().filter(|above| above.parent().is_some()) {
            let is_in_the_way = self
                .tree
                .kind(above)?
                .is_some_and(|kind| (kind == Kind::Folder) == (above == path));
            if is_in_the_way {
                let aside = format!("held-by-nemogate-{}", hex::encode(files::random::<4>()?));
                self.tree.rename(above, aside.as_ref())?;
            }
        }
        self.tree.make_folders(super::area::parent(path))
    }
}

fn node_of(version: &Version) -> Option<Node> {
    match version {
        Version::File(file) => Some(Node::File {
            digest: Digest::of(version.read(ledger::LARGEST_BEFORE)?),
            size: file.size,
            mode: file.mode,
        }),
        Version::Link(target) => Some(Node::Link {
            target: target.clone(),
        }),
        Version::Folder { .. } => None,
    }
}

/// The entry for [`Findings::problems`](super::summary::Findings) about a file that could not be dealt with.
pub(super) fn unchecked(path: &Path, error: &anyhow::Error) -> (PathBuf, String) {
    let problem = format!("was written by a tainted run, and could not be checked: {error:#}");
    (path.into(), problem)
}

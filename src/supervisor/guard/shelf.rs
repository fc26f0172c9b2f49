//! What is stored for one workspace and shared by all its runs: its memory, the originals of its
//! protected files, and recent rulings on them.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::baseline::Known;
use crate::plan::guard::{Memory, Role};
use crate::staging::{Node, Tree};
use crate::state::{State, files};
use crate::text::OsText;

const FORMAT_VERSION: u32 = 1;
/// Originals and rulings matter to runs that are alive, or crashed and not yet checked.
const KEPT_FOR: Duration = Duration::from_secs(90 * 24 * 3600);

pub struct Shelf<'a> {
    state: &'a State,
    root: &'a Path,
    folder: PathBuf,
}

/// nemogate itself put this version at a path. Without it, a run that began while another's change
/// was in place would take that change for the operator's, and restore it.
#[derive(Serialize, Deserialize)]
pub struct Ruling {
    pub path: OsText,
    pub known: Option<Known>,
    pub at: i64,
    /// When the run that ruled began; 0 for the operator.
    pub by: i64,
}

#[derive(Default, Serialize, Deserialize)]
struct Rulings {
    rulings: Vec<Ruling>,
}

/// Nanoseconds since 1970.
pub fn now(clock: ClockId) -> Result<i64> {
    Ok(Duration::from(clock_gettime(clock)?)
        .as_nanos()
        .try_into()?)
}

impl<'a> Shelf<'a> {
    pub fn of(state: &'a State, root: &'a Path) -> Self {
        Self {
            state,
            root,
            folder: Memory::folder(state, root),
        }
    }

    /// Makes runs in one workspace take turns at changing it, and this shelf. It is not re-entrant.
    pub fn lock(&self) -> Result<File> {
        files::make_private_folder(&self.folder)?;
        let folder = File::open(&self.folder)?;
        folder.lock()?;
        Ok(folder)
    }

    pub fn update_memory(&self, change: impl FnOnce(&mut Memory)) -> Result<()> {
        let _turn = self.lock()?;
        let mut memory = Memory::load(self.state, self.root)?;
        change(&mut memory);
        memory.store(self.state, self.root)
    }

    fn original(&self, known: &Known) -> Option<PathBuf> {
        let Node::File { digest, .. } = &known.node else {
            return None;
        };
        // A configuration is repaired by cutting entries out, and needs no original.
        (known.role != Role::GitConfig).then(|| self.folder.join("originals").join(digest.hex()))
    }

    fn lacks_original(&self, known: &Known) -> bool {
        self.original(known)
            .is_some_and(|original| !original.exists())
    }

    /// Copies a protected file, unless an earlier run has.
    pub fn keep_original(&self, tree: &Tree, path: &Path, known: &Known) -> Result<()> {
        if self.lacks_original(known) {
            let _turn = self.lock()?;
            self.store_original(tree, path, known)?;
        }
        Ok(())
    }

    fn store_original(&self, tree: &Tree, path: &Path, known: &Known) -> Result<()> {
        let Some((original, file)) = self.original(known).zip(tree.file(path)?) else {
            return Ok(());
        };
        let (shelf, draft) = (Tree::open(&self.folder)?, Path::new("originals/draft"));
        // It is stored under the digest of what was copied, in case the file changed meanwhile.
        if let Node::File { digest, .. } = shelf.put_file(draft, 0o600, file)? {
            fs::rename(
                self.folder.join(draft),
                original.with_file_name(digest.hex()),
            )?;
        }
        Ok(())
    }

    /// Drops old originals but these.
    pub fn prune_originals(&self, in_use: &[(OsText, Known)]) -> Result<()> {
        let in_use: Vec<PathBuf> = in_use
            .iter()
            .filter_map(|(_, known)| self.original(known))
            .collect();
        for entry in files::if_present(fs::read_dir(self.folder.join("originals")))?
            .into_iter()
            .flatten()
            .flatten()
        {
            let age = entry
                .metadata()
                .and_then(|found| found.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            if age > Some(KEPT_FOR) && !in_use.contains(&entry.path()) {
                files::if_present(fs::remove_file(entry.path()))?;
            }
        }
        Ok(())
    }

    /// Puts a known version back at `path`.
    pub fn restore(&self, tree: &Tree, path: &Path, known: &Known) -> Result<()> {
        match (&known.node, self.original(known)) {
            (Node::Link { target }, _) => tree.put_link(path, target),
            (Node::File { mode, .. }, Some(original)) => {
                let original =
                    File::open(original).context("its earlier version is no longer stored")?;
                ensure!(
                    tree.put_file(path, *mode, original)? == known.node,
                    "its stored earlier version is damaged"
                );
                Ok(())
            }
            _ => tree.remove(path),
        }
    }

    pub fn rulings(&self) -> Result<Vec<Ruling>> {
        Ok(
            files::load::<Rulings>(&self.folder.join("rulings.json"), FORMAT_VERSION)?
                .unwrap_or_default()
                .rulings,
        )
    }

    /// Notes what is now at these paths. The caller has the lock.
    pub fn rule(&self, tree: &Tree, by: i64, versions: Vec<(OsText, Option<Known>)>) -> Result<()> {
        let at = now(ClockId::CLOCK_REALTIME)?;
        let mut rulings = self.rulings()?;
        // A ruling matters only to runs that began before it, and are alive or not yet checked.
        let others = self
            .state
            .marked_names()?
            .len()
            .saturating_sub(usize::from(by != 0));
        rulings.retain(|old| others > 0 || (by != 0 && old.at >= by));
        let replaced: HashSet<&OsText> = versions.iter().map(|(path, _)| path).collect();
        rulings.retain(|old| {
            at - old.at < KEPT_FOR.as_nanos() as i64
                && !(old.by >= by && replaced.contains(&old.path))
        });
        for (path, known) in versions {
            if let Some(known) = known.as_ref().filter(|known| self.lacks_original(known)) {
                self.store_original(tree, &path, known)?;
            }
            rulings.push(Ruling {
                path,
                known,
                at,
                by,
            });
        }
        files::store(
            &self.folder.join("rulings.json"),
            FORMAT_VERSION,
            &Rulings { rulings },
        )
    }
}

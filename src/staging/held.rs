//! What a run wrote that waits for a person: `held/RUN/`, with a journal and the files themselves.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Node, Tree};
use crate::digest::Digest;
use crate::state::{Journal, RunId, State, files};
use crate::text::OsText;

const FORMAT_VERSION: u32 = 1;
const JOURNAL: &str = "changes.jsonl";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// The folder on the host to which the change belongs, with no link in its path.
    pub root: OsText,
    pub path: OsText,
    /// What the host must still have at the path for the change to apply.
    pub before: Option<Node>,
    /// Where the new version lies in the held folder. `None` is a deletion.
    pub after: Option<OsText>,
    /// A digest of what matters in `before`, for a file that the host rewrites without changing that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub essence: Option<Digest>,
    /// The host's version changed while the run lived, so this change was made to an older one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
    /// It needs a yes of its own, beyond the one for the changes around it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub held_back: bool,
    /// Why it is protected, if it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl Change {
    pub fn new(root: &Path, path: &Path, before: Option<Node>, after: Option<OsText>) -> Self {
        Self {
            root: root.into(),
            path: path.into(),
            before,
            after,
            essence: None,
            stale: false,
            held_back: false,
            reason: None,
        }
    }

    pub fn host_path(&self) -> PathBuf {
        self.root.join(&self.path)
    }

    /// A harmless part of a repository's own storage, which a person does not read.
    pub fn is_gits_own(&self) -> bool {
        self.reason.is_none() && self.host_path().iter().any(|name| name == ".git")
    }

    /// Whether it is to this file or folder, given relative to the root or absolute.
    pub fn is_under(&self, path: &Path) -> bool {
        self.host_path().starts_with(self.root.join(path))
    }

    pub fn verb(&self) -> &'static str {
        match (&self.before, &self.after) {
            (_, None) => "deleted",
            (None, _) => "added",
            _ => "changed",
        }
    }
}

/// The held changes of one run. They have one writer at a time: the run, then whoever has [`Held::lock`].
pub struct Held {
    pub run: RunId,
    tree: Tree,
}

impl Held {
    /// Opens the run's folder, making it if need be. From then on the run's log is kept.
    pub fn create(state: &State, run: &RunId) -> Result<Self> {
        state.keep_run(run)?;
        files::make_private_folder(&Self::folder(state, run))?;
        Self::at(&Self::folder(state, run), run.clone())
    }

    pub fn folder(state: &State, run: &RunId) -> PathBuf {
        state.root.join(format!("held/{run}"))
    }

    /// The runs that have held changes, oldest first.
    pub fn all(state: &State) -> Result<Vec<Self>> {
        let folder = state.root.join("held");
        let mut runs: Vec<RunId> = files::names_in(&folder)?
            .iter()
            .filter_map(|name| name.parse().ok())
            .collect();
        runs.sort_unstable();
        runs.into_iter()
            .map(|run| Self::at(&folder.join(run.to_string()), run))
            .collect()
    }

    fn at(folder: &Path, run: RunId) -> Result<Self> {
        Ok(Self {
            run,
            tree: Tree::open(folder)?.insistent(),
        })
    }

    /// The folder in which [`Change::after`] is found.
    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    /// Waits until nobody else is applying or discarding these changes.
    pub fn lock(&self) -> Result<File> {
        let folder = File::open(self.tree.path())?;
        folder.lock()?;
        Ok(folder)
    }

    /// An unused path in [`Held::tree`] for a new version.
    pub fn new_place(&self) -> Result<OsText> {
        Ok(format!("files/{}", hex::encode(files::random::<8>()?)).into())
    }

    /// Adds changes whose new versions are already stored. They outlive a kill from now on, and a
    /// power cut after [`Held::flush`].
    pub fn record(&self, changes: &[Change]) -> Result<()> {
        self.journal().append(changes).map(drop)
    }

    /// Returns once the journal, and the new version at `place` if one is given, are on disk.
    pub fn flush(&self, place: Option<&Path>) -> Result<()> {
        self.tree.sync(
            &place
                .into_iter()
                .chain([Path::new(JOURNAL)])
                .collect::<Vec<_>>(),
        )
    }

    /// Oldest first. A path that was written several times has several, and the last one counts.
    pub fn changes(&self) -> Result<Vec<Change>> {
        Ok(self
            .journal()
            .read()?
            .into_iter()
            .map(|(_, change)| change)
            .collect())
    }

    /// Forgets all changes but these. If none remains, the folder goes too.
    pub fn keep_only(self, remaining: &[Change]) -> Result<()> {
        if !remaining.is_empty() {
            return self.journal().replace(remaining);
        }
        // An interrupted removal must not leave a journal without its files.
        let discarded = self.tree.path().with_file_name(".discarded");
        files::make_private_folder(&discarded)?;
        files::if_present(fs::rename(
            self.tree.path(),
            discarded.join(self.run.to_string()),
        ))?;
        files::remove_tree(&discarded)
    }

    fn journal(&self) -> Journal {
        Journal {
            path: self.tree.path().join(JOURNAL),
            version: FORMAT_VERSION,
        }
    }
}

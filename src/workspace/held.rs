//! What a run wrote that waits for a person: `held/RUN/`, with a journal and the files themselves.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::blocks;
use super::version::{Data, Version};
use crate::digest::Digest;
use crate::staging::{Node, Tree};
use crate::state::damage::{Checkup, Damaged, is_damaged};
use crate::state::{Journal, RunId, State, files};
use crate::text::OsText;

const FORMAT_VERSION: u32 = 1;
const JOURNAL: &str = "changes.jsonl";
/// No diff shows a larger file, so nobody has read it when they apply it.
const LARGEST_COPIED: u64 = crate::staging::diff::LARGEST_SHOWN;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// The folder on the host to which the change belongs, with no link in its path.
    pub root: OsText,
    pub path: OsText,
    /// What the host must still have at the path for the change to apply.
    pub before: Option<Node>,
    /// Where the new version lies in the held folder. `None` is a deletion.
    pub after: Option<OsText>,
    /// Where the version lies that the sandbox started from, as the sandbox saw it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<OsText>,
    #[serde(default, skip_serializing_if = "Form::is_plain")]
    pub form: Form,
    /// For git's index, which `git status` rewrites: a digest of what `before` stages.
    #[serde(default, rename = "essence", skip_serializing_if = "Option::is_none")]
    pub staged_digest: Option<Digest>,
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

/// How the sandbox's version of a file relates to the host's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    #[default]
    Plain,
    /// It lacks the credentials, and applies key by key.
    GitConfig,
    /// It has placeholders where the host's has secrets.
    Redacted,
}

impl Form {
    fn is_plain(&self) -> bool {
        *self == Self::Plain
    }
}

/// Describes a file for [`Change::before`]. A huge one that is mostly holes is hashed without them.
pub fn node(tree: &Tree, path: &Path) -> Result<Option<Node>> {
    let is_hollow =
        |found: &fs::Metadata| found.len() > 1 << 30 && found.blocks() * 512 < found.len() / 2;
    match tree
        .stat(path)?
        .filter(is_hollow)
        .zip(tree.file(path).ok().flatten())
    {
        Some((found, file)) => Ok(Some(Node::File {
            digest: Digest(blocks::hash(&file)?),
            size: found.len(),
            mode: tree.mode(&found),
        })),
        None => tree.node(path),
    }
}

impl Change {
    pub fn new(root: &Path, path: &Path, before: Option<Node>, after: Option<OsText>) -> Self {
        Self {
            root: root.into(),
            path: path.into(),
            before,
            after,
            base: None,
            form: Form::Plain,
            staged_digest: None,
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

/// The held changes of one run. Whoever changes them has [`Held::lock`].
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
    pub fn runs(state: &State) -> Result<Vec<RunId>> {
        let mut runs: Vec<RunId> = files::names_in(&state.root.join("held"))?
            .iter()
            .filter_map(|name| name.parse().ok())
            .collect();
        runs.sort_unstable();
        Ok(runs)
    }

    pub fn of(state: &State, run: &RunId) -> Result<Option<Self>> {
        let folder = Self::folder(state, run);
        folder
            .exists()
            .then(|| Self::at(&folder, run.clone()))
            .transpose()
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

    /// Waits until nobody else is changing the list.
    pub fn lock(&self) -> Result<File> {
        let folder = File::open(self.tree.path())?;
        folder.lock()?;
        Ok(folder)
    }

    /// Copies a version into [`Held::tree`], and gives its place there.
    pub fn store(&self, version: &Version) -> Result<OsText> {
        let place = PathBuf::from(format!("files/{}", hex::encode(files::random::<8>()?)));
        self.tree.make_folders(Path::new("files"))?;
        match version.file().map(|file| (&file.data, file.size)) {
            // A sandbox can give one large file any number of names, and copies would fill the disk.
            Some((Data::OnDisk(tree, path), size))
                if size > LARGEST_COPIED && tree.link_to(path, &self.tree, &place).is_ok() => {}
            _ => version.create(&self.tree, &place)?,
        }
        Ok(place.into())
    }

    /// The version that a change's `after` or `base` names.
    pub fn version(&self, place: Option<&OsText>) -> Result<Option<Version<'_>>> {
        let read = |place: &OsText| {
            Version::on_disk(&self.tree, place)?.context("its held copy is missing")
        };
        place.map(read).transpose()
    }

    /// Adds changes whose versions are stored already. When this returns, they outlive a power cut.
    pub fn record(&self, changes: &[Change]) -> Result<()> {
        let places = changes
            .iter()
            .flat_map(|change| change.after.iter().chain(&change.base));
        self.tree
            .sync(&places.map(|place| &**place).collect::<Vec<_>>())?;
        Ok(self.journal().append(changes)?.sync_data()?)
    }

    /// Forgets some of a run's changes, if it has any.
    pub fn withdraw(
        state: &State,
        run: &RunId,
        is_withdrawn: impl Fn(&Change) -> bool,
    ) -> Result<()> {
        let Some(held) = Self::of(state, run)? else {
            return Ok(());
        };
        let _turn = held.lock()?;
        if is_damaged(&held.check(state)) && !held.repair(state)? {
            return Ok(());
        }
        let (withdrawn, remaining): (Vec<_>, Vec<_>) =
            held.changes()?.into_iter().partition(is_withdrawn);
        if remaining.is_empty() {
            return held.remove();
        }
        held.journal().replace(&remaining)?;
        let places = withdrawn
            .iter()
            .flat_map(|change| change.after.iter().chain(&change.base));
        places
            .filter(|place| place.starts_with("files"))
            .try_for_each(|place| held.tree.remove(place))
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

    /// Fails with [`Damaged`] if the journal has lost changes.
    pub fn check(&self, state: &State) -> Result<()> {
        let journal = self.journal();
        journal.check::<Change>()?;
        // Whoever holds a change stores its files before its line.
        if state.is_unfinished(&self.run) || !journal.path.exists() {
            return Ok(());
        }
        let changes = self.changes()?;
        let is_cut = journal.ends_in_half_a_line()? && !self.unlisted_files(&changes)?.is_empty();
        if changes.is_empty() || is_cut {
            return Err(Damaged(journal.path).into());
        }
        Ok(())
    }

    fn unlisted_files(&self, changes: &[Change]) -> Result<Vec<PathBuf>> {
        let listed: BTreeSet<&Path> = changes
            .iter()
            .flat_map(|change| change.after.iter().chain(&change.base))
            .map(|place| &**place)
            .collect();
        let names = files::names_in(&self.tree.path().join("files"))?;
        let places = names.iter().map(|name| Path::new("files").join(name));
        Ok(places.filter(|place| !listed.contains(&**place)).collect())
    }

    /// Sets the journal aside with the files that it no longer lists, and keeps the rest.
    /// Tells whether any change is left. The caller has the lock.
    fn repair(&self, state: &State) -> Result<bool> {
        let changes = self.changes()?;
        if changes.is_empty() {
            return state.set_aside(self.tree.path()).map(|()| false);
        }
        state.copy_aside(&self.journal().path)?;
        for place in self.unlisted_files(&changes)? {
            state.set_aside(&self.tree.path().join(place))?;
        }
        self.journal().replace(&changes).map(|()| true)
    }

    fn remove(self) -> Result<()> {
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

pub(super) fn check(checkup: &mut Checkup) {
    let state = checkup.state;
    for folder in checkup.paths_in(&state.root.join("held")) {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        let held = name.parse().and_then(|run| Held::at(&folder, run));
        let Ok(held) = held else { continue };
        let _turn = held.lock();
        let cost = "held changes are missing from its list; their files are set aside too";
        let repair = || held.repair(state).map(drop);
        checkup.examine(&held.journal().path, held.check(state), cost, repair);
    }
}

//! One label a run, which only rises, and its marks on the folders that a tainted run could write.

mod stored;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::state::{FolderIdentity, RunId, State, folder_identity as identity};
use crate::sync::lock;
use crate::text::OsText;
use stored::Marks;
pub use stored::{check, prune};

/// Stands for the runs whose marks are lost. Any file may be newer than it.
const UNKNOWN_RUN: &str = "19700101T000000.000000Z-unknown";
pub const LOST: &str = "the taint marks were damaged, so any folder may have had one";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub run: RunId,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub folder: OsText,
    /// The workspace of the run that left it, which ties a private home to its project.
    pub workspace: OsText,
    pub identity: Option<FolderIdentity>,
    /// What tainted runs wrote there is on record, with the versions from before.
    #[serde(default)]
    pub is_recorded: bool,
    #[serde(flatten)]
    pub cause: Cause,
}

impl Mark {
    /// Stands for one that the folder may have had before the marks were damaged.
    pub fn presumed(folder: &Path, workspace: &Path) -> Result<Self> {
        Ok(Self {
            folder: folder.into(),
            workspace: workspace.into(),
            identity: identity(folder),
            is_recorded: false,
            cause: Cause {
                run: UNKNOWN_RUN.parse()?,
                reason: LOST.into(),
            },
        })
    }

    fn says_as_much_as(&self, other: &Self) -> bool {
        self.identity == other.identity
            && self.folder == other.folder
            && self.workspace == other.workspace
            && (other.is_recorded || !self.is_recorded)
    }

    pub fn touches(&self, folder: &Path) -> bool {
        touches(folder)(self)
    }

    /// Where its folder is now: under its old name, at or above `near`, or renamed in place.
    pub fn locate(&self, near: &Path) -> PathBuf {
        let is_it = |folder: &PathBuf| self.identity.is_some() && identity(folder) == self.identity;
        let known = near.ancestors().map(Path::to_owned);
        let beside = self.folder.parent().into_iter().flat_map(std::fs::read_dir);
        let beside = beside
            .flatten()
            .flatten()
            .filter(|entry| !entry.path().is_symlink());
        std::iter::once(self.folder.to_path_buf())
            .chain(known)
            .chain(beside.map(|entry| entry.path()))
            .find(is_it)
            .unwrap_or_else(|| self.folder.to_path_buf())
    }

    /// Why a run that meets it is tainted.
    pub fn as_reason(&self) -> String {
        if self.cause.reason == LOST {
            return LOST.into();
        }
        format!(
            "the tainted run {} could write {}",
            self.cause.run.name, self.folder
        )
    }
}

fn overlap(a: &Path, b: &Path) -> bool {
    a.starts_with(b) || b.starts_with(a)
}

/// Gives a test of whether a mark lies on, in or around a folder.
fn touches(folder: &Path) -> impl Fn(&Mark) -> bool {
    let identity = identity(folder);
    move |mark| overlap(&mark.folder, folder) || (identity.is_some() && mark.identity == identity)
}

/// Oldest first.
pub fn marks(state: &State) -> Result<Vec<Mark>> {
    Ok(stored::all(state)?.marks)
}

/// Whether marks have been lost, and some folder has not been cleared since.
pub fn are_marks_lost(state: &State) -> Result<bool> {
    Ok(stored::all(state)?.lost.is_some())
}

/// Whether this folder may have had one of the marks that were lost.
pub fn may_have_lost_its_mark(state: &State, folder: &Path) -> Result<bool> {
    let lost = stored::all(state)?.lost;
    Ok(lost.is_some_and(|loss| loss.covers(state, folder)))
}

/// The mark that would taint a run which reads this folder.
pub fn mark_on(state: &State, folder: &Path) -> Result<Option<Mark>> {
    mark_on_any(state, &[folder])
}

fn mark_on_any(state: &State, folders: &[&Path]) -> Result<Option<Mark>> {
    let find_in = |Marks { marks, lost }: &Marks| {
        for folder in folders {
            if !marks.is_empty() {
                let touches = touches(folder);
                if let Some(mark) = marks.iter().find(|mark| touches(mark)) {
                    return Ok(Some(mark.clone()));
                }
            }
            if lost.as_ref().is_some_and(|loss| loss.covers(state, folder)) {
                return Mark::presumed(folder, folder).map(Some);
            }
        }
        Ok(None)
    };
    let Some(recent) = stored::recent(state)? else {
        return Ok(None);
    };
    match find_in(&recent)? {
        None if stored::older_may_touch(state, folders) => find_in(&stored::older(state)?),
        found => Ok(found),
    }
}

/// Marks a folder whose content comes from a tainted one. Clearing `workspace` clears it.
pub fn mark(
    state: &State,
    folder: &Path,
    workspace: &Path,
    cause: &Cause,
    is_recorded: bool,
) -> Result<()> {
    let lasting = Lasting {
        folder: folder.into(),
        is_writable: true,
        is_recorded,
    };
    Taint::new(state.clone(), workspace.into(), vec![lasting]).mark_folders(cause)
}

/// For when a record of what a run wrote in a marked folder could not be made.
pub fn mark_as_unrecorded(state: &State, folder: &Path) -> Result<()> {
    mark_as_unrecorded_where(state, touches(folder))
}

pub fn mark_as_unrecorded_where(state: &State, is_meant: impl Fn(&Mark) -> bool) -> Result<()> {
    stored::update(state, |recent, older| {
        for mark in recent.marks.iter_mut().chain(older) {
            if is_meant(mark) {
                mark.is_recorded = false;
            }
        }
    })
}

/// The marks on a folder and on whatever its runs wrote.
pub fn marks_for(state: &State, folder: &Path) -> Result<Vec<Mark>> {
    let mut marks = marks(state)?;
    let touches = touches(folder);
    let is_direct = |mark: &Mark| touches(mark) || overlap(&mark.workspace, folder);
    let workspaces: Vec<_> = marks
        .iter()
        .filter(|mark| is_direct(mark) && mark.folder == mark.workspace)
        .map(|mark| &mark.workspace)
        .collect();
    let folders: Vec<OsText> = marks
        .iter()
        .filter(|mark| is_direct(mark) || workspaces.contains(&&mark.workspace))
        .map(|mark| mark.folder.clone())
        .collect();
    marks.retain(|mark| folders.contains(&mark.folder));
    Ok(marks)
}

pub fn clear(state: &State, cleared: &[Mark]) -> Result<()> {
    let folders: BTreeSet<&OsText> = cleared.iter().map(|mark| &mark.folder).collect();
    stored::update(state, |recent, older| {
        recent.marks.retain(|mark| !folders.contains(&mark.folder));
        older.retain(|mark| !folders.contains(&mark.folder));
        if let Some(loss) = &mut recent.lost {
            loss.cleared.extend(folders.into_iter().cloned());
        }
    })
}

/// Trusts every folder that has no mark, although marks have been lost.
pub fn accept_loss(state: &State) -> Result<()> {
    stored::update(state, |recent, _| recent.lost = None)
}

/// Removes the marks on a home that has been deleted.
pub fn forget(state: &State, home: &Path) -> Result<()> {
    stored::update(state, |recent, older| {
        recent.marks.retain(|mark| *mark.folder != *home);
        older.retain(|mark| *mark.folder != *home);
    })
}

/// A folder that a run sees, and that outlasts it.
pub struct Lasting {
    pub folder: PathBuf,
    pub is_writable: bool,
    /// See [`Mark::is_recorded`].
    pub is_recorded: bool,
}

pub struct Taint {
    state: State,
    workspace: PathBuf,
    folders: Vec<Lasting>,
    cause: Mutex<Option<Cause>>,
}

impl Taint {
    pub fn new(state: State, workspace: PathBuf, folders: Vec<Lasting>) -> Self {
        Self {
            state,
            workspace,
            folders,
            cause: Mutex::default(),
        }
    }

    pub(super) fn cause(&self) -> Option<Cause> {
        lock(&self.cause).clone()
    }

    /// The marks are on disk before the label rises, so a crash cannot lose them.
    pub(super) fn raise(&self, cause: impl FnOnce() -> Result<Cause>) -> Result<()> {
        let mut label = lock(&self.cause);
        if label.is_none() {
            let cause = cause()?;
            self.mark_folders(&cause)?;
            *label = Some(cause);
        }
        Ok(())
    }

    /// Another run's mark on one of our folders, while our own label is still down.
    pub(super) fn inherited(&self) -> Result<Option<Mark>> {
        if lock(&self.cause).is_some() {
            return Ok(None);
        }
        let folders: Vec<&Path> = self.folders.iter().map(|own| &*own.folder).collect();
        mark_on_any(&self.state, &folders)
    }

    pub(super) fn mark_folders(&self, cause: &Cause) -> Result<()> {
        let writable = self.folders.iter().filter(|lasting| lasting.is_writable);
        let marks = writable.map(|lasting| Mark {
            folder: (&lasting.folder).into(),
            workspace: (&self.workspace).into(),
            identity: identity(&lasting.folder),
            is_recorded: lasting.is_recorded,
            cause: cause.clone(),
        });
        stored::add(&self.state, marks.collect())
    }
}

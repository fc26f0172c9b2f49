//! One label a run, which only rises, and its marks on the folders that a tainted run could write.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::state::{FolderIdentity, RunId, State, files, folder_identity as identity};
use crate::sync::lock;
use crate::text::OsText;

const FORMAT_VERSION: u32 = 1;
/// Above this many marks, those of folders that are gone are dropped.
const TIDY_ABOVE: usize = 128;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cause {
    pub run: RunId,
    pub reason: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mark {
    pub folder: OsText,
    /// The workspace of the run that left it, which ties a private home to its project.
    pub workspace: OsText,
    identity: Option<FolderIdentity>,
    /// What tainted runs wrote there is on record, with the versions from before.
    #[serde(default)]
    pub is_recorded: bool,
    #[serde(flatten)]
    pub cause: Cause,
}

impl Mark {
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
        format!(
            "the tainted run {} could write {}",
            self.cause.run.name, self.folder
        )
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Marks {
    marks: Vec<Mark>,
}

fn overlap(a: &Path, b: &Path) -> bool {
    a.starts_with(b) || b.starts_with(a)
}

/// Gives a test of whether a mark lies on, in or around a folder.
fn touches(folder: &Path) -> impl Fn(&Mark) -> bool {
    let identity = identity(folder);
    move |mark| overlap(&mark.folder, folder) || (identity.is_some() && mark.identity == identity)
}

pub fn marks(state: &State) -> Result<Vec<Mark>> {
    Ok(
        files::load::<Marks>(&state.root.join("taint.json"), FORMAT_VERSION)?
            .unwrap_or_default()
            .marks,
    )
}

/// The mark that would taint a run which reads this folder.
pub fn mark_on(state: &State, folder: &Path) -> Result<Option<Mark>> {
    Ok(marks(state)?.into_iter().find(touches(folder)))
}

/// Stores the marks if `change` says that it changed them.
fn update(state: &State, change: impl FnOnce(&mut Vec<Mark>) -> bool) -> Result<()> {
    let folder = File::open(state.folder("")?)?;
    folder.lock()?;
    let mut marks = marks(state)?;
    if change(&mut marks) {
        files::store(
            &state.root.join("taint.json"),
            FORMAT_VERSION,
            &Marks { marks },
        )
    } else {
        Ok(())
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
    update(state, |marks| {
        for mark in marks.iter_mut().filter(|mark| mark.touches(folder)) {
            mark.is_recorded = false;
        }
        true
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
    update(state, |marks| {
        marks.retain(|mark| !cleared.iter().any(|other| other.folder == mark.folder));
        true
    })
}

/// Removes the marks on a home that has been deleted.
pub fn forget(state: &State, home: &Path) -> Result<()> {
    update(state, |marks| {
        marks.extract_if(.., |mark| *mark.folder == *home).count() > 0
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
        let marks = if lock(&self.cause).is_some() {
            Vec::new()
        } else {
            marks(&self.state)?
        };
        if marks.is_empty() {
            return Ok(None);
        }
        Ok(self.folders.iter().find_map(|Lasting { folder, .. }| {
            let touches = touches(folder);
            marks.iter().find(|mark| touches(mark)).cloned()
        }))
    }

    pub(super) fn mark_folders(&self, cause: &Cause) -> Result<()> {
        update(&self.state, |marks| {
            let before = marks.len();
            for lasting in self.folders.iter().filter(|lasting| lasting.is_writable) {
                let mark = Mark {
                    folder: (&lasting.folder).into(),
                    workspace: (&self.workspace).into(),
                    identity: identity(&lasting.folder),
                    is_recorded: lasting.is_recorded,
                    cause: cause.clone(),
                };
                let says_as_much = |old: &Mark| {
                    old.folder == mark.folder
                        && old.workspace == mark.workspace
                        && old.identity == mark.identity
                        && (mark.is_recorded || !old.is_recorded)
                };
                if !marks.iter().any(says_as_much) {
                    marks.push(mark);
                }
            }
            let added = marks.len() > before;
            if added && before > TIDY_ABOVE {
                let (old, mut fresh) = (
                    marks.drain(..before).collect::<Vec<_>>(),
                    std::mem::take(marks),
                );
                marks.extend(
                    old.into_iter()
                        .filter(|mark| mark.folder.try_exists().unwrap_or(true)),
                );
                marks.append(&mut fresh);
            }
            added
        })
    }
}

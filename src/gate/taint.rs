//! One label a run, which only rises, and its marks on the folders that a tainted run could write.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::state::{RunId, State, files};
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
    /// The folder's inode and birth time, by which it is still known after a rename.
    identity: Option<(u64, SystemTime)>,
    #[serde(flatten)]
    pub cause: Cause,
}

impl Mark {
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

fn identity(folder: &Path) -> Option<(u64, SystemTime)> {
    let metadata = folder.metadata().ok()?;
    Some((metadata.ino(), metadata.created().ok()?))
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

/// Marks a folder whose content comes from a tainted one.
pub fn mark(state: &State, folder: &Path, cause: &Cause) -> Result<()> {
    Taint::new(state.clone(), folder.into(), vec![(folder.into(), true)]).mark_folders(cause)
}

/// Removes the marks on a folder and on whatever its runs wrote, or with `None` all marks.
pub fn clear(state: &State, folder: Option<&Path>) -> Result<Vec<OsText>> {
    let mut cleared = Vec::new();
    update(state, |marks| {
        let touches = folder.map(|folder| (folder, touches(folder)));
        let direct = |mark: &Mark| {
            touches
                .as_ref()
                .is_none_or(|(at, touches)| touches(mark) || overlap(&mark.workspace, at))
        };
        let workspaces: Vec<_> = marks
            .iter()
            .filter(|m| direct(m) && m.folder == m.workspace)
            .map(|m| &m.workspace)
            .collect();
        cleared = marks
            .iter()
            .filter(|m| direct(m) || workspaces.contains(&&m.workspace))
            .map(|m| m.folder.clone())
            .collect();
        cleared.sort();
        cleared.dedup();
        marks.retain(|mark| cleared.binary_search(&mark.folder).is_err());
        !cleared.is_empty()
    })?;
    Ok(cleared)
}

/// Removes the marks on a home that has been deleted.
pub fn forget(state: &State, home: &Path) -> Result<()> {
    update(state, |marks| {
        marks.extract_if(.., |mark| *mark.folder == *home).count() > 0
    })
}

pub struct Taint {
    state: State,
    workspace: PathBuf,
    /// The lasting folders that the run sees, each with whether it can write there.
    folders: Vec<(PathBuf, bool)>,
    cause: Mutex<Option<Cause>>,
    /// Must succeed before the label rises.
    pub(super) on_rise: OnceLock<Box<dyn Fn() -> Result<()> + Send + Sync>>,
}

impl Taint {
    pub fn new(state: State, workspace: PathBuf, folders: Vec<(PathBuf, bool)>) -> Self {
        Self {
            state,
            workspace,
            folders,
            cause: Mutex::default(),
            on_rise: OnceLock::new(),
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
            self.on_rise.get().map_or(Ok(()), |prepare| prepare())?;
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
        Ok(self.folders.iter().find_map(|(folder, _)| {
            let touches = touches(folder);
            marks.iter().find(|mark| touches(mark)).cloned()
        }))
    }

    pub(super) fn mark_folders(&self, cause: &Cause) -> Result<()> {
        update(&self.state, |marks| {
            let before = marks.len();
            for (folder, _) in self.folders.iter().filter(|(_, writable)| *writable) {
                let (identity, folder, workspace) =
                    (identity(folder), folder.into(), (&self.workspace).into());
                if !marks.iter().any(|m| {
                    m.folder == folder && m.workspace == workspace && m.identity == identity
                }) {
                    marks.push(Mark {
                        folder,
                        workspace,
                        identity,
                        cause: cause.clone(),
                    });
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

//! What tainted runs have written in one folder since it was last clean: `tainted/KEY/`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::lines::{LineEdits, split, text_of};
use crate::digest::Digest;
use crate::gate::taint::{self, Mark};
use crate::policy::home::{Purpose, purpose_of};
use crate::state::damage::{Checkup, is_damaged};
use crate::state::{RunId, State, files, key_for};
use crate::text::OsText;
use crate::workspace::merge::{Merged, three_way};
use crate::workspace::store::Finder;
use crate::workspace::version::{Data, FileVersion, Version, are_same};

const FORMAT_VERSION: u32 = 1;
const FOLDER: &str = "tainted";
const RECORD: &str = "ledger.json";
pub const LARGEST_BEFORE: u64 = 64 << 20;
/// What a run wrote is kept only to tell it from the operator's later edits.
const LARGEST_AFTER: u64 = 1 << 20;
/// So many ledgers of folders that cannot be found are kept, for so long.
const MOST_MISSING: usize = 20;
const MISSING_KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);

/// One run's change to one file.
pub struct Written<'a> {
    pub path: PathBuf,
    pub before: Option<Version<'a>>,
    pub after: Option<Version<'a>>,
}

#[derive(Serialize, Deserialize)]
pub struct Ledger {
    pub root: OsText,
    edits: Vec<Edit>,
    /// Holds the contents, each under its digest.
    #[serde(skip)]
    folder: PathBuf,
}

/// What runs have done to a file, one after the other with nothing in between.
#[derive(Serialize, Deserialize)]
struct Edit {
    path: OsText,
    first_run: RunId,
    last_run: RunId,
    before: Option<Stored>,
    after: Option<Stored>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stored {
    File {
        /// `None` if its content is not kept.
        digest: Option<Digest>,
        size: u64,
        mode: u32,
    },
    Link(OsText),
}

/// A file as it would be had no tainted run written it.
pub struct Undone {
    pub version: Option<Version<'static>>,
    pub last_run: RunId,
    pub later_edit: LaterEdit,
}

/// What becomes of an edit that the operator has made since.
#[derive(Clone, Copy, PartialEq)]
pub enum LaterEdit {
    None,
    Stays,
    /// It cannot be told apart from what the runs wrote.
    Goes,
}

fn folder_of(state: &State, root: &Path) -> PathBuf {
    state.root.join(FOLDER).join(key_for(root))
}

/// Adds a run's changes. Those that change nothing are left out, and doing it twice is harmless.
pub fn record(state: &State, run: &RunId, root: &Path, mut changes: Vec<Written>) -> Result<()> {
    changes.retain(|change| !are_same(change.before.as_ref(), change.after.as_ref()));
    if changes.is_empty() {
        return Ok(());
    }
    let _turn = lock(state)?;
    let folder = folder_of(state, root);
    set_aside_if_damaged(state, &folder)?;
    files::make_private_folder(&folder)?;
    let mut ledger = Ledger::load(&folder)?.unwrap_or(Ledger {
        root: root.into(),
        edits: Vec::new(),
        folder,
    });
    let places = ledger.edits.iter().enumerate();
    let latest: BTreeMap<PathBuf, usize> = places
        .map(|(at, edit)| (edit.path.to_path_buf(), at))
        .collect();
    for change in changes {
        let before = ledger.store(change.before.as_ref(), LARGEST_BEFORE)?;
        let after = ledger.store(change.after.as_ref(), LARGEST_AFTER)?;
        match latest.get(&change.path).map(|at| &mut ledger.edits[*at]) {
            Some(edit) if edit.after == before || edit.last_run == *run => {
                edit.last_run = run.clone();
                edit.after = after;
            }
            _ => ledger.edits.push(Edit {
                path: change.path.into(),
                first_run: run.clone(),
                last_run: run.clone(),
                before,
                after,
            }),
        }
    }
    ledger.save()
}

/// Drops the ledger of a folder that is clean again, or gone.
pub fn forget(state: &State, root: &Path) -> Result<()> {
    files::remove_tree(&folder_of(state, root))
}

fn lock(state: &State) -> Result<File> {
    let turn = File::open(state.folder(FOLDER)?)?;
    turn.lock()?;
    Ok(turn)
}

fn folders(state: &State) -> Result<Vec<PathBuf>> {
    let parent = state.root.join(FOLDER);
    let names = files::names_in(&parent)?;
    Ok(names.iter().map(|name| parent.join(name)).collect())
}

/// The marks that relied on it no longer claim a record. The caller has the lock.
fn set_aside_if_damaged(state: &State, folder: &Path) -> Result<()> {
    if !is_damaged(&Ledger::load(folder)) {
        return Ok(());
    }
    let is_its_own = |mark: &Mark| folder_of(state, &mark.folder) == folder;
    // With no mark of its own, it may be of a repository below any marked folder.
    let has_own = taint::marks(state)?.iter().any(is_its_own);
    taint::mark_as_unrecorded_where(state, |mark| !has_own || is_its_own(mark))?;
    state.set_aside(folder)
}

/// Sets the damaged ones aside.
pub fn repair_ledgers(state: &State) -> Result<()> {
    for folder in folders(state)? {
        let _turn = lock(state)?;
        set_aside_if_damaged(state, &folder)?;
    }
    Ok(())
}

pub(super) fn check(checkup: &mut Checkup) {
    let state = checkup.state;
    for folder in checkup.paths_in(&state.root.join(FOLDER)) {
        let repair = || {
            let _turn = lock(state)?;
            set_aside_if_damaged(state, &folder)
        };
        let cost = "the taint stays, but `taint clear` has no earlier versions to put back";
        checkup.examine(&folder.join(RECORD), Ledger::load(&folder), cost, repair);
    }
}

/// The folders in which tainted runs are known to have written.
pub fn recorded_folders(state: &State) -> Vec<PathBuf> {
    let root_of = |folder: &PathBuf| Some(Ledger::load(folder).ok()??.root.to_path_buf());
    let folders = folders(state).unwrap_or_default();
    folders.iter().filter_map(root_of).collect()
}

/// Drops the ledgers of folders that are gone. Should one return, its mark says that there is no record.
pub fn prune_ledgers(state: &State) -> Result<()> {
    let marks = taint::marks(state)?;
    let mut finder = Finder::default();
    let mut renamed = Vec::new();
    for mark in marks.iter().filter(|mark| !mark.folder.exists()) {
        if mark
            .identity
            .is_some_and(|identity| finder.finds_identity(&mark.folder, identity))
        {
            renamed.push(&mark.folder);
        }
    }
    let mut missing = Vec::new();
    for root in recorded_folders(state) {
        if root.try_exists().is_ok_and(|exists| !exists)
            && !renamed.iter().any(|folder| root.starts_with(folder))
            && let Some(idle) = files::unchanged_for(&folder_of(state, &root))
        {
            missing.push((idle, root));
        }
    }
    missing.sort_unstable();
    let mut dropped = Vec::new();
    for (rank, (idle, root)) in missing.iter().enumerate() {
        if rank >= MOST_MISSING || *idle > MISSING_KEPT_FOR {
            dropped.push(root);
        }
    }
    if dropped.is_empty() {
        return Ok(());
    }
    let at_or_above: BTreeSet<&Path> = dropped.iter().flat_map(|root| root.ancestors()).collect();
    taint::mark_as_unrecorded_where(state, |mark| at_or_above.contains(&*mark.folder))?;
    for root in dropped {
        let _turn = lock(state)?;
        state.move_to_trash(&folder_of(state, root))?;
    }
    Ok(())
}

impl Ledger {
    pub fn all(state: &State) -> Result<Vec<Self>> {
        let loaded = folders(state)?
            .into_iter()
            .map(|folder| Self::load(&folder));
        loaded.filter_map(Result::transpose).collect()
    }

    fn load(folder: &Path) -> Result<Option<Self>> {
        let ledger = files::load::<Self>(&folder.join(RECORD), FORMAT_VERSION)?;
        Ok(ledger.map(|ledger| Self {
            folder: folder.into(),
            ..ledger
        }))
    }

    fn save(&self) -> Result<()> {
        files::store(&self.folder.join(RECORD), FORMAT_VERSION, self)?;
        let sides = self
            .edits
            .iter()
            .flat_map(|edit| [&edit.before, &edit.after]);
        let in_use: BTreeSet<String> = sides
            .filter_map(|side| match side {
                Some(Stored::File { digest, .. }) => digest.map(|digest| digest.hex()),
                _ => None,
            })
            .collect();
        for name in files::names_in(&self.folder)? {
            if name != RECORD && !in_use.contains(&name) {
                files::remove_tree(&self.folder.join(name))?;
            }
        }
        Ok(())
    }

    fn store(&self, version: Option<&Version>, limit: u64) -> Result<Option<Stored>> {
        Ok(match version {
            Some(whole @ Version::File(file)) => {
                let content = whole.read(limit);
                let digest = content.as_ref().map(Digest::of);
                if let Some((content, digest)) = content.zip(digest) {
                    // It is not flushed: one that a power cut has damaged reads as unknown.
                    let place = self.folder.join(digest.hex());
                    if !place.metadata().is_ok_and(|found| found.len() == file.size) {
                        files::write(&place, &content)?;
                    }
                }
                Some(Stored::File {
                    digest,
                    size: file.size,
                    mode: file.mode,
                })
            }
            Some(Version::Link(target)) => Some(Stored::Link(target.clone())),
            Some(Version::Folder { .. }) | None => None,
        })
    }

    fn version(&self, stored: &Option<Stored>) -> Option<Version<'static>> {
        Some(match stored.as_ref()? {
            Stored::Link(target) => Version::Link(target.clone()),
            Stored::File { digest, size, mode } => {
                let read = |digest: Digest| {
                    let content = fs::read(self.folder.join(digest.hex())).ok();
                    content.filter(|content| Digest::of(content) == digest)
                };
                Version::File(FileVersion {
                    data: digest.and_then(read).map_or(Data::Unknown, Data::Bytes),
                    size: *size,
                    mode: *mode,
                    modified: None,
                })
            }
        })
    }
}

/// The edits to each path in these ledgers of one folder, newest first.
pub fn by_path<'a>(ledgers: &[&'a Ledger]) -> BTreeMap<&'a Path, Edits<'a>> {
    let mut all: BTreeMap<&Path, Edits> = BTreeMap::new();
    for ledger in ledgers {
        for edit in &ledger.edits {
            all.entry(&edit.path).or_default().0.push((ledger, edit));
        }
    }
    for Edits(edits) in all.values_mut() {
        edits.sort_by(|(_, one), (_, other)| other.first_run.cmp(&one.first_run));
    }
    all
}

#[derive(Default)]
pub struct Edits<'a>(Vec<(&'a Ledger, &'a Edit)>);

impl Edits<'_> {
    /// `None` if nothing of them is in the file any more.
    pub fn undo(&self, now: Option<&Version>) -> Option<Undone> {
        let present = now.map(detached);
        let mut version = present.clone();
        let mut later_edit = LaterEdit::None;
        for (ledger, edit) in &self.0 {
            let before = ledger.version(&edit.before);
            let after = ledger.version(&edit.after);
            if is_alike(version.as_ref(), after.as_ref()) {
                version = before;
            } else if version.is_some() && !are_same(version.as_ref(), before.as_ref()) {
                match undo_beneath(
                    &edit.path,
                    version.as_ref(),
                    before.as_ref(),
                    after.as_ref(),
                ) {
                    Merged::Keep => {}
                    Merged::Write(merged) => {
                        version = merged;
                        if later_edit == LaterEdit::None {
                            later_edit = LaterEdit::Stays;
                        }
                    }
                    Merged::Conflict => {
                        version = before;
                        later_edit = LaterEdit::Goes;
                    }
                }
            }
        }
        let last_run = self.0.iter().map(|(_, edit)| &edit.last_run).max()?.clone();
        (!are_same(version.as_ref(), present.as_ref())).then_some(Undone {
            version,
            last_run,
            later_edit,
        })
    }
}

fn detached(version: &Version) -> Version<'static> {
    match version {
        Version::File(file) => Version::File(FileVersion {
            data: version
                .read(LARGEST_BEFORE)
                .map_or(Data::Unknown, Data::Bytes),
            size: file.size,
            mode: file.mode,
            modified: None,
        }),
        Version::Link(target) => Version::Link(target.clone()),
        Version::Folder { mode } => Version::Folder { mode: *mode },
    }
}

/// Where the content is not kept, the size has to do.
fn is_alike(now: Option<&Version>, written: Option<&Version>) -> bool {
    let size = |version: Option<&Version>| Some(version?.file()?.size);
    are_same(now, written)
        || (written.is_some_and(|written| !written.is_known()) && size(now) == size(written))
}

/// Takes the change from `before` to `after` out of a file that has been edited since.
fn undo_beneath(
    path: &Path,
    now: Option<&Version<'static>>,
    before: Option<&Version<'static>>,
    after: Option<&Version<'static>>,
) -> Merged<'static> {
    // An agent's login is only ever replaced whole, as by a newer shared one.
    if purpose_of(path) == Some(Purpose::Login)
        && path.extension().is_some_and(|ending| ending == "json")
    {
        return Merged::Keep;
    }
    // Taking single lines out of these would break their syntax.
    let is_structured = path.extension().is_some_and(|ending| {
        ["json", "jsonc", "toml"]
            .iter()
            .any(|structured| ending == *structured)
    });
    let (Some(old), Some(written), Some(present), Some(file), false) = (
        text_of(before),
        text_of(after),
        text_of(now),
        now.and_then(Version::file),
        is_structured,
    ) else {
        return three_way(after, now, before);
    };
    let mut edits = LineEdits::default();
    edits.add(&old, &written);
    let undone = edits.undo(&old, &present);
    let is_filled = |line: &&[u8]| !line.is_empty();
    if split(&undone)
        .filter(is_filled)
        .eq(split(&present).filter(is_filled))
    {
        Merged::Keep
    } else if undone.is_empty() && before.is_none() {
        Merged::Write(None)
    } else {
        Merged::Write(Some(Version::of_bytes(undone, file.mode)))
    }
}

//! Where the marks are kept.
//!
//! Every launch reads `taint.json`, so it holds only a few. Pruning moves the others to
//! `taint-older.json`, which a launch reads only if that file's index names one of its folders.
//! No mark is ever pruned: a deleted folder cannot be told from one that was moved or unmounted.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Mark;
use crate::state::damage::{Checkup, Damaged, is_damaged};
use crate::state::{FolderIdentity, State, files, folder_identity};
use crate::text::OsText;

const FORMAT_VERSION: u32 = 1;
const RECENT: &str = "taint.json";
const OLDER: &str = "taint-older.json";
/// A hash of its content, and then sorted [`Key`]s. The format's version is in its name.
const INDEX: &str = "taint-index-1";
/// More marks than this in `taint.json` make pruning due. It leaves half as many.
const MOST_RECENT: usize = 32;

/// The content of either file.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Marks {
    pub marks: Vec<Mark>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost: Option<Loss>,
}

/// Marks were lost with a damaged file, so any folder may have had one.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    noticed: SystemTime,
    /// The folders that the operator has trusted again since.
    pub cleared: Vec<OsText>,
}

impl Loss {
    pub fn covers(&self, state: &State, folder: &Path) -> bool {
        let is_new_home = || {
            folder.parent().map(Path::to_owned) == state.root.join("homes").canonicalize().ok()
                && folder_identity(folder).is_some_and(|(_, born)| born > self.noticed)
        };
        !self.cleared.iter().any(|clean| folder.starts_with(clean)) && !is_new_home()
    }
}

fn load(state: &State, name: &str) -> Result<Option<Marks>> {
    let path = state.root.join(name);
    let marks = files::load(&path, FORMAT_VERSION)?;
    if marks.is_none() && name == OLDER && state.root.join(INDEX).exists() {
        return Err(Damaged(path).into());
    }
    Ok(marks)
}

fn store(state: &State, name: &str, marks: &Marks) -> Result<()> {
    files::store(&state.root.join(name), FORMAT_VERSION, marks)
}

fn or_lost(loaded: Result<Option<Marks>>) -> Result<Option<Marks>> {
    if !is_damaged(&loaded) {
        return loaded;
    }
    Ok(Some(Marks {
        marks: Vec::new(),
        lost: Some(Loss {
            noticed: SystemTime::now(),
            cleared: Vec::new(),
        }),
    }))
}

/// `None` if nothing has ever been marked.
pub fn recent(state: &State) -> Result<Option<Marks>> {
    let recent = or_lost(load(state, RECENT))?;
    if recent.iter().any(|read| read.marks.len() > MOST_RECENT) {
        state.make_pruning_due();
    }
    Ok(recent)
}

/// Read it after [`recent`], since marks move from there to here.
pub fn older(state: &State) -> Result<Marks> {
    Ok(or_lost(load(state, OLDER))?.unwrap_or_default())
}

/// Oldest first.
pub fn all(state: &State) -> Result<Marks> {
    let recent = recent(state)?.unwrap_or_default();
    let mut all = older(state)?;
    add_new(&mut all.marks, recent.marks);
    all.lost = all.lost.or(recent.lost);
    Ok(all)
}

/// Leaves out those that say nothing new, and tells whether any did.
pub fn add_new(marks: &mut Vec<Mark>, more: Vec<Mark>) -> bool {
    let before = marks.len();
    for mark in more {
        if !marks.iter().any(|known| known.says_as_much_as(&mark)) {
            marks.push(mark);
        }
    }
    marks.len() > before
}

/// Takes the writers' lock, and reads `taint.json`. A damaged one is replaced by a record of the loss.
fn open(state: &State) -> Result<(File, Marks)> {
    let turn = File::open(state.folder("")?)?;
    turn.lock()?;
    let loaded = load(state, RECENT);
    let was_damaged = is_damaged(&loaded);
    let recent = or_lost(loaded)?.unwrap_or_default();
    if was_damaged {
        state.copy_aside(&state.root.join(RECENT))?;
        store(state, RECENT, &recent)?;
    }
    Ok((turn, recent))
}

pub fn add(state: &State, marks: Vec<Mark>) -> Result<()> {
    let (_turn, mut recent) = open(state)?;
    if add_new(&mut recent.marks, marks) {
        store(state, RECENT, &recent)?;
    }
    Ok(())
}

/// `change` gets the content of `taint.json`, and the older marks.
pub fn update(state: &State, change: impl FnOnce(&mut Marks, &mut Vec<Mark>)) -> Result<()> {
    let (_turn, mut recent) = open(state)?;
    let mut older = older(state)?;
    if let Some(loss) = older.lost.take() {
        recent.lost = Some(loss);
        store(state, RECENT, &recent)?;
        state.copy_aside(&state.root.join(OLDER))?;
        store(state, OLDER, &older)?;
    }
    let recent_before = recent.clone();
    let older_before = older.marks.clone();
    change(&mut recent, &mut older.marks);
    // In this order, a mark that moves is never in neither file.
    if older.marks != older_before {
        store(state, OLDER, &older)?;
    }
    if state.root.join(OLDER).exists() {
        let index = index_of(&older.marks);
        if read_index(state).ok().flatten().as_ref() != Some(&index) {
            let content = [blake3::hash(&index).as_bytes(), &index[..]].concat();
            files::replace(&state.root.join(INDEX), &content)?;
        }
    }
    if recent != recent_before {
        store(state, RECENT, &recent)?;
    }
    Ok(())
}

/// Moves the marks of folders that are not at their paths, and the oldest, out of every launch's way.
pub fn prune(state: &State) -> Result<()> {
    // Before the lock is taken: a folder on a dead network mount can take minutes to answer.
    let seen = load(state, RECENT)?.unwrap_or_default().marks;
    let mut moving = Vec::new();
    let mut staying = 0;
    for mark in seen.into_iter().rev() {
        if staying < MOST_RECENT / 2 && mark.folder.exists() {
            staying += 1;
        } else {
            moving.push(mark);
        }
    }
    if moving.is_empty() {
        return Ok(());
    }
    update(state, |recent, older| {
        let moved = recent.marks.extract_if(.., |mark| moving.contains(mark));
        add_new(older, moved.collect());
    })
}

/// The start of a hash. Two things that share one only cost a needless read.
type Key = [u8; 8];

fn key(parts: &[&[u8]]) -> Key {
    let mut key = Key::default();
    let hash = blake3::hash(&parts.concat());
    key.copy_from_slice(&hash.as_bytes()[..size_of::<Key>()]);
    key
}

fn mark_at(folder: &Path) -> Key {
    key(&[b"at ", folder.as_os_str().as_bytes()])
}

fn mark_below(folder: &Path) -> Key {
    key(&[b"below ", folder.as_os_str().as_bytes()])
}

fn mark_with((inode, born): FolderIdentity) -> Key {
    let born = born.duration_since(SystemTime::UNIX_EPOCH);
    let nanoseconds = born.unwrap_or_default().as_nanos();
    key(&[b"is ", &inode.to_le_bytes(), &nanoseconds.to_le_bytes()])
}

/// Without any doubled or trailing slash, so that equal paths have equal bytes.
fn plain(path: &Path) -> PathBuf {
    path.components().collect()
}

fn index_of(marks: &[Mark]) -> Vec<u8> {
    let mut keys = Vec::new();
    for mark in marks {
        let folder = plain(&mark.folder);
        keys.push(mark_at(&folder));
        keys.extend(folder.ancestors().skip(1).map(mark_below));
        keys.extend(mark.identity.map(mark_with));
    }
    keys.sort_unstable();
    keys.dedup();
    keys.concat()
}

fn read_index(state: &State) -> Result<Option<Vec<u8>>> {
    let path = state.root.join(INDEX);
    let Some(bytes) = files::if_present(fs::read(&path))? else {
        return Ok(None);
    };
    match bytes.split_first_chunk::<{ blake3::OUT_LEN }>() {
        Some((hash, index)) if blake3::hash(index) == *hash => Ok(Some(index.into())),
        _ => Err(Damaged(path).into()),
    }
}

/// False only if no older mark touches any of these folders.
pub fn older_may_touch(state: &State, folders: &[&Path]) -> bool {
    let Ok(Some(index)) = read_index(state) else {
        return true;
    };
    let (keys, _) = index.as_chunks();
    let has = |key: Key| keys.binary_search(&key).is_ok();
    folders.iter().map(|folder| plain(folder)).any(|folder| {
        folder.ancestors().map(mark_at).any(has)
            || has(mark_below(&folder))
            || folder_identity(&folder).map(mark_with).is_some_and(has)
    })
}

pub fn check(checkup: &mut Checkup) {
    let state = checkup.state;
    let rewrite = || update(state, |_, _| {});
    let index = state.root.join(INDEX);
    let rebuild = || state.copy_aside(&index).and_then(|()| rewrite());
    // All are read first, since one repair mends them all.
    let loaded = [RECENT, OLDER].map(|name| (state.root.join(name), load(state, name)));
    checkup.examine(&index, read_index(state), "nothing is lost", rebuild);
    for (path, marks) in loaded {
        let cost = "every folder counts as tainted until `nemogate taint clear`";
        checkup.examine(&path, marks, cost, rewrite);
    }
}

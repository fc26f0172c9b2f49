//! What tainted runs have left in the marked folders, and taking it back.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::ledger::{self, LaterEdit, Ledger, Written};
use super::{Holder, home, instructions, on_disk, servers};
use crate::gate::taint::{self, Mark};
use crate::staging::{Tree, changed_at};
use crate::state::{RunId, State};
use crate::text::OsText;
use crate::workspace::area::{Area, Checkout, Mode};
use crate::workspace::diff::render;
use crate::workspace::held::{Change, Held};
use crate::workspace::scan::{Depth, Scan};
use crate::workspace::snapshot::Snapshot;
use crate::workspace::transaction::Transaction;
use crate::workspace::version::Version;
use crate::workspace::{Rulebook, layer};

const DISCARDED: &str = "a tainted run left it, and `taint clear` took it back";
/// What a snapshot's header has room for.
const LARGEST_EXPORT: usize = 48 << 10;

/// A file that later runs would follow.
pub struct Left {
    pub root: PathBuf,
    pub path: PathBuf,
    pub verb: &'static str,
    pub note: Option<&'static str>,
    /// Empty for a login.
    pub diff: String,
    /// The last that wrote it. What `--discard` takes away is held under this one.
    pub run: RunId,
    is_home: bool,
    undo: Undo,
}

enum Undo {
    PutBack(Option<Version<'static>>),
    /// It is in a home, and its earlier version is unknown.
    TakeAway,
    /// It is a held change that sandboxes see in the private layer.
    Hide(Box<Change>),
    /// It is in a workspace, its earlier version is unknown, and it may well be the operator's.
    Impossible,
}

impl Left {
    pub fn can_be_discarded(&self) -> bool {
        !matches!(self.undo, Undo::Impossible)
    }
}

/// The marks that one `taint clear` is about.
pub struct Clearing<'a> {
    state: &'a State,
    /// By where each one's folder is now.
    folders: BTreeMap<PathBuf, Vec<&'a Mark>>,
    marks: &'a [Mark],
}

impl<'a> Clearing<'a> {
    /// `near` is a folder in or below which a marked one may be after a move.
    pub fn new(state: &'a State, marks: &'a [Mark], near: &Path) -> Self {
        let mut folders: BTreeMap<PathBuf, Vec<&Mark>> = BTreeMap::new();
        for mark in marks {
            folders.entry(mark.locate(near)).or_default().push(mark);
        }
        Self {
            state,
            folders,
            marks,
        }
    }

    /// Sorted by folder and path.
    pub fn left(&self) -> Result<Vec<Left>> {
        let ledgers = Ledger::all(self.state)?;
        let mut by_path = BTreeMap::new();
        let mut add = |found: Vec<Left>| {
            for left in found {
                let is_private = matches!(left.undo, Undo::Hide(_));
                let key = (left.root.join(&left.path), is_private);
                by_path.entry(key).or_insert(left);
            }
        };
        for (root, ledgers) in self.ledgers_by_folder(&ledgers)? {
            if root.is_dir() {
                add(self.open(&root)?.recorded(&ledgers)?);
            }
        }
        for (root, marks) in self.folders.iter().filter(|(root, _)| root.is_dir()) {
            let place = self.open(root)?;
            if let Some(first) = marks.iter().map(|mark| &mark.cause.run).min() {
                add(place.private(self.state, first)?);
            }
            let unrecorded = marks.iter().filter(|mark| !mark.is_recorded);
            if let Some(first) = unrecorded.map(|mark| &mark.cause.run).min() {
                add(place.changed_since(self.state, first)?);
            }
        }
        Ok(by_path.into_values().collect())
    }

    /// A repository below a granted folder has a ledger, and no mark of its own.
    fn ledgers_by_folder<'l>(
        &self,
        ledgers: &'l [Ledger],
    ) -> Result<BTreeMap<PathBuf, Vec<&'l Ledger>>> {
        let mut staying = taint::marks(self.state)?;
        staying.retain(|mark| !self.marks.iter().any(|own| own.folder == mark.folder));
        let mut by_folder: BTreeMap<PathBuf, Vec<&Ledger>> = BTreeMap::new();
        for ledger in ledgers {
            let present_root = |(now, marks): (&PathBuf, &Vec<&Mark>)| {
                let mut names = marks.iter().map(|mark| &*mark.folder).chain([&**now]);
                let below = names.find_map(|name| ledger.root.strip_prefix(name).ok())?;
                Some(now.iter().chain(below).collect::<PathBuf>())
            };
            if !staying.iter().any(|mark| mark.folder == ledger.root)
                && let Some(root) = self.folders.iter().find_map(present_root)
            {
                by_folder.entry(root).or_default().push(ledger);
            }
        }
        Ok(by_folder)
    }

    fn open(&self, root: &Path) -> Result<Place> {
        let homes = crate::resolve::resolve(&self.state.root.join("homes"))?.real;
        Ok(Place {
            tree: Tree::open(root)?.insistent(),
            is_home: root.canonicalize()?.parent() == Some(&homes),
        })
    }

    /// Takes back whatever can be. What was there stays as a held change.
    pub fn discard(&self, all: &[Left]) -> Result<()> {
        for left in all {
            let tree = Tree::open(&left.root)?.insistent();
            let holder = Holder {
                state: self.state,
                run: &left.run,
                root: &left.root,
                tree: &tree,
                held_back: false,
            };
            let clean = match &left.undo {
                Undo::PutBack(version) => version.clone(),
                Undo::TakeAway => None,
                Undo::Hide(change) => {
                    self.hide(&left.run, change)?;
                    continue;
                }
                Undo::Impossible => continue,
            };
            let clean = if left.is_home && left.path == Path::new(servers::FILE) {
                Some(servers::file_with(&tree, clean.as_ref()))
            } else {
                clean
            };
            holder.replace(&left.path, clean.as_ref(), DISCARDED)?;
        }
        Ok(())
    }

    /// Gives sandboxes the host's version again. The change itself stays held.
    fn hide(&self, run: &RunId, change: &Change) -> Result<()> {
        let transaction =
            Transaction::open(self.state, vec![Area::new(&change.root, Mode::Live)?])?;
        transaction
            .update_layers(&[], run, false, |_, layer| layer.discard(run, change))
            .map(drop)
    }

    /// Removes the marks, and what is known of the time before them.
    pub fn clear(self) -> Result<()> {
        // One that cannot be read must not keep the operator from clearing.
        let ledgers = Ledger::all(self.state).unwrap_or_default();
        let own = self.ledgers_by_folder(&ledgers)?;
        taint::clear(self.state, self.marks)?;
        let roots = own.values().flatten().map(|ledger| &ledger.root);
        roots
            .chain(self.marks.iter().map(|mark| &mark.folder))
            .try_for_each(|root| ledger::forget(self.state, root))
    }
}

/// A marked workspace, home or granted folder.
struct Place {
    tree: Tree,
    is_home: bool,
}

impl Place {
    fn present(&self, path: &Path) -> Result<Option<Version<'_>>> {
        if self.is_home {
            home::present(&self.tree, path)
        } else {
            on_disk(&self.tree, path)
        }
    }

    fn left(&self, path: &Path, run: &RunId, old: Option<&Version>, new: Option<&Version>) -> Left {
        let is_login = self.is_home && home::is_login(path);
        Left {
            root: self.tree.path().into(),
            path: path.into(),
            verb: match (old, new) {
                (None, _) => "added",
                (_, None) => "deleted",
                _ => "changed",
            },
            note: is_login.then_some("may be a login, so it is not shown"),
            diff: if is_login {
                String::new()
            } else {
                render(path, old, new)
            },
            run: run.clone(),
            is_home: self.is_home,
            undo: Undo::Impossible,
        }
    }

    fn without_record(&self, path: &Path, run: &RunId) -> Result<Option<Left>> {
        let Some(now) = self.present(path)? else {
            return Ok(None);
        };
        Ok(Some(Left {
            verb: "unknown",
            note: Some("there is no record of who wrote it, or of an earlier version"),
            undo: if self.is_home {
                Undo::TakeAway
            } else {
                Undo::Impossible
            },
            ..self.left(path, run, None, Some(&now))
        }))
    }

    fn recorded(&self, ledgers: &[&Ledger]) -> Result<Vec<Left>> {
        let mut found = Vec::new();
        for (path, edits) in ledger::by_path(ledgers) {
            let now = self.present(path)?;
            let Some(undone) = edits.undo(now.as_ref()) else {
                continue;
            };
            let run = &undone.last_run;
            let clean = undone.version.as_ref();
            if clean.is_some_and(|clean| !clean.is_known()) {
                found.extend(self.without_record(path, run)?);
                continue;
            }
            let left = self.left(path, run, clean, now.as_ref());
            found.push(Left {
                note: match undone.later_edit {
                    LaterEdit::None => left.note,
                    LaterEdit::Stays => Some("edited since; --discard keeps that edit"),
                    LaterEdit::Goes => Some("edited since; --discard takes back that edit too"),
                },
                undo: Undo::PutBack(undone.version),
                ..left
            });
        }
        Ok(found)
    }

    /// No process can set the time of a file's last change, so an older file is not a tainted run's.
    fn changed_since(&self, state: &State, run: &RunId) -> Result<Vec<Left>> {
        let paths: Vec<PathBuf> = if self.is_home {
            home::followed_files(state, &self.tree)
        } else {
            let area = Area::new(self.tree.path(), Mode::Live)?;
            let snapshot = Scan::new(&self.tree, &area, Depth::Files).all(&Snapshot::default())?;
            Vec::from_iter(instructions::find(&area, &snapshot, &Rulebook::built_in()?))
        };
        let mut found = Vec::new();
        for path in paths {
            let stat = self.tree.stat(&path)?;
            if stat.is_some_and(|stat| stat.size() > 0 && changed_at(&stat) >= start_of(run)) {
                found.extend(self.without_record(&path, run)?);
            }
        }
        Ok(found)
    }

    /// The hooks and settings that are held from the host, and that later sandboxes still have.
    fn private(&self, state: &State, first: &RunId) -> Result<Vec<Left>> {
        let mut found = Vec::new();
        let store = Checkout::at(state, self.tree.path())?.store;
        for private in layer::private_changes(&store)? {
            if private.run < *first && private.changed < start_of(first) {
                continue;
            }
            let Some(held) = Held::of(state, &private.run)? else {
                continue;
            };
            let mut changes = held.changes()?;
            changes.retain(|change| change.path == private.path && change.after == private.place);
            let Some(change) = changes.pop() else {
                continue;
            };
            let old = held.version(change.base.as_ref())?;
            let new = held.version(change.after.as_ref())?;
            let left = self.left(&change.path, &private.run, old.as_ref(), new.as_ref());
            let root = self.tree.path().into();
            found.push(Left {
                note: Some("held from your machine, but later sandboxes have it"),
                undo: Undo::Hide(Box::new(Change { root, ..change })),
                ..left
            });
        }
        Ok(found)
    }
}

/// In nanoseconds since 1970.
pub(in crate::workspace) fn start_of(run: &RunId) -> i64 {
    let started = run.started_at().unwrap_or(UNIX_EPOCH);
    let since = started.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_nanos() as i64
}

/// A file that tainted runs have left in a home, for that home's snapshot.
#[derive(Serialize, Deserialize)]
pub struct Exported {
    path: OsText,
    /// Its mode and text before them.
    before: Option<(u32, String)>,
}

/// `None` if not all of it is known, or if it is too much.
pub fn export(state: &State, marks: &[Mark], home: &Path) -> Result<Option<Vec<Exported>>> {
    let mut exported = Vec::new();
    for left in Clearing::new(state, marks, home).left()? {
        let before = match &left.undo {
            Undo::PutBack(None) => None,
            // An earlier login is not the snapshot's to give away.
            Undo::PutBack(_) if home::is_login(&left.path) => None,
            Undo::PutBack(Some(whole @ Version::File(file))) => {
                let text = whole.read(LARGEST_EXPORT as u64).map(String::from_utf8);
                let Some(Ok(text)) = text else {
                    return Ok(None);
                };
                Some((file.mode, text))
            }
            _ => return Ok(None),
        };
        let path = left.path.into();
        exported.push(Exported { path, before });
    }
    let fits = serde_json::to_vec(&exported)?.len() <= LARGEST_EXPORT;
    Ok(fits.then_some(exported))
}

/// Starts the ledger of the home at `root` anew, for the files that are about to be moved there from `staged`.
pub fn import(
    state: &State,
    run: &RunId,
    root: &Path,
    staged: &Tree,
    exported: &[Exported],
) -> Result<()> {
    let mut changes = Vec::new();
    for Exported { path, before } in exported {
        let is_plain = |part| matches!(part, std::path::Component::Normal(_));
        anyhow::ensure!(
            path.components().all(is_plain),
            "{path} is outside the home"
        );
        let version =
            |(mode, text): &(u32, String)| Version::of_bytes(text.clone().into(), mode & 0o777);
        changes.push(Written {
            path: path.to_path_buf(),
            before: before.as_ref().map(version),
            after: home::present(staged, path)?,
        });
    }
    ledger::forget(state, root)?;
    ledger::record(state, run, root, changes)
}

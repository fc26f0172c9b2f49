//! The steps of a transaction, written down before the first is taken.
//!
//! Every new file is first made whole in a staging folder on the same filesystem. The steps are then only
//! renames, which need no free space and can be taken back. After a crash the next command takes the rest.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Edits, Part, RefUpdates};
use crate::parallel;
use crate::staging::{Kind, Tree};
use crate::state::damage::Checkup;
use crate::state::{RunId, State, files};
use crate::text::{self, OsText};
use crate::workspace::area::parent;
use crate::workspace::snapshot::Stat;
use crate::workspace::version::Version;
use crate::workspace::{Store, layer};

const FORMAT_VERSION: u32 = 1;
const FILE: &str = "intent.json";

#[derive(Default, Serialize, Deserialize)]
struct Record {
    /// Until then, nothing but the staging folders has been touched.
    is_staged: bool,
    /// The operator has been told that a folder is missing.
    is_reported: bool,
    areas: Vec<AreaSteps>,
    refs: Vec<RefUpdates>,
}

#[derive(Serialize, Deserialize)]
struct AreaSteps {
    root: OsText,
    /// Of its store, by which it is known when it has been renamed.
    key: String,
    /// Holds each step's new file as `new-N`, and then what that has replaced as `old-N`.
    staging: OsText,
    steps: Vec<Step>,
}

#[derive(Serialize, Deserialize)]
struct Step {
    path: OsText,
    action: Action,
    /// The inode, size and time of the file that is to be replaced or removed.
    expected: Option<(u64, u64, i64)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    RemoveFile,
    RemoveFolder { mode: u32 },
    MakeFolder,
    Write,
    SetMode { old: Option<u32>, new: u32 },
}

#[derive(Clone, Copy, PartialEq)]
enum Attempt {
    First,
    /// A path that has been changed since is left as it is.
    AfterCrash,
}

/// `transactions/ID/`, which is locked for as long as its owner lives.
pub struct Intent {
    folder: PathBuf,
    record: Record,
    _lock: File,
}

fn identity(stat: Stat) -> (u64, u64, i64) {
    (stat.inode, stat.size, stat.modified)
}

fn staged(kind: &str, number: usize) -> PathBuf {
    format!("{kind}-{number}").into()
}

impl Intent {
    pub fn stage<'a>(
        state: &State,
        id: &RunId,
        parts: impl Iterator<Item = (&'a Part, &'a Edits<'a>)>,
        refs: Vec<RefUpdates>,
    ) -> Result<Self> {
        let folder = state.folder(format!("transactions/{id}"))?;
        let lock = File::open(&folder)?;
        lock.lock()?;
        let mut intent = Self {
            folder,
            record: Record {
                refs,
                ..Record::default()
            },
            _lock: lock,
        };
        for (part, edits) in parts.filter(|(_, edits)| !edits.is_empty()) {
            intent.stage_area(part, edits)?;
        }
        Ok(intent)
    }

    fn stage_area(&mut self, part: &Part, edits: &Edits) -> Result<()> {
        let root = part.checkout.root();
        let mut staging = self.folder.join(self.record.areas.len().to_string());
        if !crate::sys::mount::are_on_one_mount(&self.folder, root)? {
            ensure!(
                !layer::has_guests(&part.checkout.store),
                "a sandbox is running in {}; wait for it, or stop it",
                text::path(root)
            );
            staging = root.join(format!(".nemogate-{}", hex::encode(files::random::<4>()?)));
        }
        let steps = steps_for(part, edits);
        self.record.areas.push(AreaSteps {
            root: root.into(),
            key: part.checkout.area.key.clone(),
            staging: staging.clone().into(),
            steps,
        });
        self.save()?;
        files::make_private_folder(&staging)?;
        let staging = Tree::open(&staging)?;
        let steps = self
            .record
            .areas
            .iter()
            .last()
            .into_iter()
            .flat_map(|area| area.steps.iter().enumerate());
        let writes: Vec<(usize, &Step)> = steps
            .filter(|(_, step)| step.action == Action::Write)
            .collect();
        let write = |(number, step): &(usize, &Step)| {
            let version = edits[&*step.path]
                .as_ref()
                .context("a write has no content")?;
            version
                .create(&staging, &staged("new", *number))
                .with_context(|| format!("cannot prepare {}", step.path))
        };
        parallel::map(&writes, 6 * writes.len(), write)
            .into_iter()
            .collect::<Result<()>>()?;
        let written: Vec<PathBuf> = writes
            .iter()
            .map(|(number, _)| staged("new", *number))
            .collect();
        staging.sync(&written.iter().map(|path| &**path).collect::<Vec<_>>())
    }

    fn save(&self) -> Result<()> {
        files::store(&self.folder.join(FILE), FORMAT_VERSION, &self.record)
    }

    pub fn carry_out(mut self) -> Result<()> {
        self.record.is_staged = true;
        if let Err(error) = self.save() {
            self.record.is_staged = false;
            return Err(error.context("nothing was changed"));
        }
        let forward = || -> Result<()> {
            self.record
                .areas
                .iter()
                .try_for_each(|area| area.forward(Attempt::First))?;
            self.record.refs.iter().try_for_each(RefUpdates::carry_out)
        };
        let result = forward();
        if result.is_err() {
            // If this fails too, the record stays, and the next command tries again.
            self.record.areas.iter().try_for_each(AreaSteps::back)?;
        }
        self.record.is_staged = false;
        result.context("nothing was changed")
    }

    /// Only ever goes forward: the operator may have worked on what is already in place.
    fn resume(&mut self) -> Result<()> {
        for area in self
            .record
            .areas
            .iter()
            .filter(|area| area.staging.exists())
        {
            area.forward(Attempt::AfterCrash)?;
        }
        for refs in &self.record.refs {
            if refs.carry_out().is_err() {
                let branches = refs.land_aside()?.join(", ");
                text::say(format_args!(
                    "your branch has moved meanwhile, so the review's commits are on {branches}"
                ));
            }
        }
        self.record.is_staged = false;
        Ok(())
    }

    /// Follows the folders that have been renamed. Gives one that it cannot find.
    fn relocate(&mut self) -> Option<OsText> {
        for area in &mut self.record.areas {
            let Some(root) = Store::find_folder(&area.root, &area.key) else {
                return Some(area.root.clone());
            };
            let git_dirs = self.record.refs.iter_mut().map(|refs| &mut refs.git_dir);
            let old_root = area.root.clone();
            for path in git_dirs.chain([&mut area.staging, &mut area.root]) {
                if let Ok(inside) = path.strip_prefix(&old_root) {
                    *path = root.join(inside).into();
                }
            }
        }
        None
    }

    fn clear_up(&self) -> Result<()> {
        // A step whose staged file is missing would count as taken, so the record changes first.
        if self.save().is_err() {
            files::if_present(fs::remove_file(self.folder.join(FILE)))?;
        }
        self.record
            .areas
            .iter()
            .try_for_each(|area| files::remove_tree(&area.staging))?;
        files::remove_tree(&self.folder)
    }
}

impl Drop for Intent {
    fn drop(&mut self) {
        if !self.record.is_staged {
            // The next command tries again.
            let _ = self.clear_up();
        }
    }
}

/// Folders are emptied before they go, and made before they are filled. Their modes come last, deepest first.
fn steps_for(part: &Part, edits: &Edits) -> Vec<Step> {
    let mut removals = Vec::new();
    let mut writes = Vec::new();
    let mut modes = Vec::new();
    for (path, new) in edits {
        let old = part.snapshot.get(path);
        let old_mode = part
            .snapshot
            .folder(path)
            .map(|folder| folder.stat.permissions());
        let expected = old
            .filter(|old| old.kind() != Kind::Folder)
            .map(|old| identity(old.stat));
        let step = |action| Step {
            path: path.into(),
            action,
            expected,
        };
        match (old_mode, new) {
            (Some(_), Some(Version::Folder { .. })) => {}
            (Some(mode), _) => removals.push(step(Action::RemoveFolder { mode })),
            (None, None | Some(Version::Folder { .. })) if old.is_some() => {
                removals.push(step(Action::RemoveFile))
            }
            (None, _) => {}
        }
        match new {
            Some(Version::Folder { mode }) => {
                if old_mode.is_none() {
                    writes.push(step(Action::MakeFolder));
                }
                modes.push(step(Action::SetMode {
                    old: old_mode,
                    new: *mode,
                }));
            }
            Some(_) => writes.push(step(Action::Write)),
            None => {}
        }
    }
    removals
        .into_iter()
        .rev()
        .chain(writes)
        .chain(modes.into_iter().rev())
        .collect()
}

impl Step {
    fn take(&self, number: usize, host: &Tree, staging: &Tree) -> Result<()> {
        let path = &self.path;
        let new = staged("new", number);
        let old = staged("old", number);
        match self.action {
            // What the operator has put there since stays, and the folder with it.
            Action::RemoveFolder { .. } => drop(host.remove_empty_folder(path)),
            Action::MakeFolder => host.make_folders(path)?,
            Action::SetMode { new, .. } => host.set_mode(path, new)?,
            Action::Write if staging.stat(&new)?.is_none() => {}
            Action::RemoveFile if staging.stat(&old)?.is_some() => {}
            Action::Write | Action::RemoveFile => {
                let found = host.stat(path)?;
                let is_as_expected = found
                    .as_ref()
                    .is_none_or(|found| Some(identity(found.into())) == self.expected);
                ensure!(is_as_expected, "{path} has changed meanwhile");
                if self.action == Action::Write {
                    host.make_folders(parent(path))?;
                    let Some(owner) = found.clone().or(host.stat(parent(path))?) else {
                        bail!("{path} has no folder")
                    };
                    staging.set_owner_if_allowed(&new, owner.uid(), owner.gid());
                }
                if found.is_some() {
                    host.move_to(path, staging, &old)?;
                }
                if self.action == Action::Write {
                    staging.move_to(&new, host, path)?;
                }
            }
        }
        Ok(())
    }
}

impl AreaSteps {
    fn open(&self) -> Result<(Tree, Tree)> {
        Ok((
            Tree::open_resolved(&self.root)?.insistent(),
            Tree::open(&self.staging)?,
        ))
    }

    /// Taking a step twice is the same as taking it once.
    fn forward(&self, attempt: Attempt) -> Result<()> {
        let (host, staging) = self.open()?;
        for (number, step) in self.steps.iter().enumerate() {
            match step.take(number, &host, &staging) {
                Err(error) if attempt == Attempt::AfterCrash => {
                    text::say(format_args!("left {} as it is: {error:#}", step.path))
                }
                result => result?,
            }
        }
        self.flush(&host)
    }

    fn back(&self) -> Result<()> {
        let (host, staging) = self.open()?;
        for (number, Step { path, action, .. }) in self.steps.iter().enumerate().rev() {
            let new = staged("new", number);
            let old = staged("old", number);
            match *action {
                Action::SetMode {
                    old: Some(mode), ..
                } => drop(host.set_mode(path, mode)),
                Action::MakeFolder => drop(host.remove_empty_folder(path)),
                Action::RemoveFolder { mode } if host.stat(path)?.is_none() => {
                    host.make_folders(path)?;
                    host.set_mode(path, mode)?;
                }
                Action::Write if staging.stat(&new)?.is_none() && host.stat(path)?.is_some() => {
                    host.move_to(path, &staging, &new)?
                }
                _ => {}
            }
            if staging.stat(&old)?.is_some() {
                host.make_folders(parent(path))?;
                staging.move_to(&old, &host, path)?;
            }
        }
        self.flush(&host)
    }

    fn flush(&self, host: &Tree) -> Result<()> {
        host.sync(
            &self
                .steps
                .iter()
                .map(|step| parent(&step.path))
                .collect::<Vec<&Path>>(),
        )
    }
}

/// Finishes what a killed `undo` or `changes apply` had begun. Every command does this first.
pub fn finish_interrupted(state: &State) -> Result<()> {
    let parent = state.root.join("transactions");
    for name in files::names_in(&parent)? {
        let folder = parent.join(&name);
        let Some(lock) = files::if_present(File::open(&folder))? else {
            continue;
        };
        // A new one is locked a moment after it is made, and has its record only then.
        if !folder.join(FILE).exists() || lock.try_lock().is_err() {
            continue;
        }
        let record = match files::load::<Record>(&folder.join(FILE), FORMAT_VERSION) {
            Ok(Some(record)) => record,
            Ok(None) => continue,
            Err(error) => {
                text::say(format_args!(
                    "{name} was interrupted, and cannot be finished: {error:#}"
                ));
                continue;
            }
        };
        let mut intent = Intent {
            folder,
            record,
            _lock: lock,
        };
        if !intent.record.is_staged {
            continue;
        }
        if let Some(missing) = intent.relocate() {
            if !intent.record.is_reported {
                text::say(format_args!(
                    "{name} was interrupted, and {missing} is gone; if you have moved it, move it back for the rest"
                ));
                intent.record.is_reported = true;
                intent.save()?;
            }
            continue;
        }
        intent
            .resume()
            .with_context(|| format!("cannot finish {name}, which was interrupted"))?;
        text::say(format_args!("finished {name}, which was interrupted"));
    }
    Ok(())
}

/// Whether this folder in `transactions/` has no record, and so has touched nothing.
pub fn never_began(folder: &Path) -> bool {
    folder.join(FILE).try_exists().is_ok_and(|exists| !exists)
}

pub(in crate::workspace) fn check(checkup: &mut Checkup) {
    let state = checkup.state;
    for folder in checkup.paths_in(&state.root.join("transactions")) {
        let record = folder.join(FILE);
        let read = files::load::<Record>(&record, FORMAT_VERSION);
        let cost = "an interrupted `undo` or `changes apply` stays half done; run it again";
        checkup.examine(&record, read, cost, || state.set_aside(&folder));
    }
}

//! The steps of a transaction, written down before the first is taken.
//!
//! Every new file is first made whole in a staging folder on the same filesystem. The steps are then only
//! renames, which need no free space and can be taken back. After a crash the next command takes the rest.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Edits, Part};
use crate::git::Git;
use crate::parallel;
use crate::staging::{Kind, Tree};
use crate::state::{RunId, State, files};
use crate::text::{self, OsText};
use crate::workspace::area::parent;
use crate::workspace::layer;
use crate::workspace::snapshot::Stat;
use crate::workspace::version::Version;

const FORMAT_VERSION: u32 = 1;
const FILE: &str = "intent.json";

/// What is to become of one repository's refs.
#[derive(Clone, Serialize, Deserialize)]
pub struct RefUpdates {
    pub git_dir: OsText,
    /// Each ref's name, the id that it must still have (empty for none), and its new one.
    pub updates: Vec<(String, String, String)>,
    /// The branch that `HEAD` is to name.
    pub head: Option<String>,
    pub message: String,
}

#[derive(Default, Serialize, Deserialize)]
struct Record {
    /// Until then, nothing but the staging folders has been touched.
    is_staged: bool,
    areas: Vec<AreaSteps>,
    refs: Vec<RefUpdates>,
}

#[derive(Serialize, Deserialize)]
struct AreaSteps {
    root: OsText,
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
        self.finish(false)
    }

    /// After a crash, a file that has been changed since is left as it is.
    fn finish(&mut self, is_after_crash: bool) -> Result<()> {
        let forward = || -> Result<()> {
            self.record
                .areas
                .iter()
                .try_for_each(|area| area.forward(is_after_crash))?;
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

impl AreaSteps {
    fn open(&self) -> Result<(Tree, Tree)> {
        Ok((
            Tree::open_resolved(&self.root)?.insistent(),
            Tree::open(&self.staging)?,
        ))
    }

    /// Taking a step twice is the same as taking it once.
    fn forward(&self, is_after_crash: bool) -> Result<()> {
        let (host, staging) = self.open()?;
        for (
            number,
            Step {
                path,
                action,
                expected,
            },
        ) in self.steps.iter().enumerate()
        {
            let new = staged("new", number);
            let old = staged("old", number);
            match *action {
                // What the operator has put there since stays, and the folder with it.
                Action::RemoveFolder { .. } => drop(host.remove_empty_folder(path)),
                Action::MakeFolder => host.make_folders(path)?,
                Action::SetMode { new, .. } => host.set_mode(path, new)?,
                Action::Write if staging.stat(&new)?.is_none() => {}
                Action::RemoveFile if staging.stat(&old)?.is_some() => {}
                Action::Write | Action::RemoveFile => {
                    let found = host.stat(path)?;
                    if found
                        .as_ref()
                        .is_some_and(|found| Some(identity(found.into())) != *expected)
                    {
                        ensure!(is_after_crash, "{path} has changed meanwhile");
                        continue;
                    }
                    if *action == Action::Write {
                        host.make_folders(parent(path))?;
                        let Some(owner) = found.clone().or(host.stat(parent(path))?) else {
                            bail!("{path} has no folder")
                        };
                        staging.set_owner_if_allowed(&new, owner.uid(), owner.gid());
                    }
                    if found.is_some() {
                        host.move_to(path, &staging, &old)?;
                    }
                    if *action == Action::Write {
                        staging.move_to(&new, &host, path)?;
                    }
                }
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

impl RefUpdates {
    fn carry_out(&self) -> Result<()> {
        let git = Git::at(&self.git_dir);
        let mut present = git.refs()?;
        present.extend(git.head().commit.map(|commit| ("HEAD".into(), commit)));
        let mut commands = String::new();
        for (name, old, new) in self
            .updates
            .iter()
            .filter(|(name, _, new)| present.get(name) != Some(new))
        {
            commands += &match (name.as_str(), old.as_str()) {
                ("HEAD", _) => format!("option no-deref\nupdate HEAD {new} {old}\n"),
                (_, "") => format!("create {name} {new}\n"),
                _ => format!("update {name} {new} {old}\n"),
            };
        }
        git.run(
            &["update-ref", "-m", &self.message, "--stdin"],
            commands.as_bytes(),
        )?;
        if let Some(branch) = &self.head {
            git.run(&["symbolic-ref", "-m", &self.message, "HEAD", branch], b"")?;
        }
        Ok(())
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
        let Some(record) = files::load::<Record>(&folder.join(FILE), FORMAT_VERSION)? else {
            continue;
        };
        let mut intent = Intent {
            folder,
            record,
            _lock: lock,
        };
        intent
            .record
            .areas
            .retain(|area| area.root.exists() && area.staging.exists());
        if intent.record.is_staged {
            intent
                .finish(true)
                .with_context(|| format!("cannot finish {name}, which was interrupted"))?;
            text::say(format_args!("finished {name}, which was interrupted"));
        }
    }
    Ok(())
}

//! `--review`: the sandbox works in a copy of the workspace, which `changes apply` merges like a branch.
//!
//! `reviews/NAME/` holds a record and a copy of each area. It lasts from run to run until it is applied
//! or discarded. A copy, and not an overlay: in an overlay no folder can be renamed, and the operator's
//! edits would show through into the sandbox's commits.

mod changes;
mod commits;
mod copy;
mod lander;
mod landing;
mod listing;
mod memory;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub use changes::Opened;

use super::Rulebook;
use super::area::{Area, Checkout};
use super::checkpoint::history::{self, Cause, Event, Moment};
use super::checkpoint::{Blob, Checkpoint};
use super::memory::Examiner;
use super::secrets::Redaction;
use super::summary::Findings;
use crate::plan::reach::Covered;
use crate::sandbox::step::{self, Action, Step};
use crate::staging::Tree;
use crate::state::damage::{Checkup, unless_damaged};
use crate::state::{Name, RunId, State, files};
use crate::text::{self, OsText};

const FORMAT_VERSION: u32 = 1;
const RECORD: &str = "review.json";

pub struct Review {
    state: State,
    folder: PathBuf,
    record: Record,
}

#[derive(Serialize, Deserialize)]
struct Record {
    /// The last that has worked in it.
    run: RunId,
    /// The workspace's is the first.
    branches: Vec<Branch>,
    is_tainted: bool,
    /// See [`Rulebook::own_text`].
    rules: Option<String>,
    /// All that the sandbox wrote is on disk.
    is_flushed: bool,
    /// The host has some of its files already.
    is_partly_applied: bool,
}

/// The copy of one area.
#[derive(Serialize, Deserialize)]
struct Branch {
    area: Area,
    /// The checkpoint that it was made from.
    base: Blob,
    /// The copy itself, before any sandbox had it.
    start: Blob,
    /// Large folders of dependencies, which are copy-on-write and not copied.
    overlaid: Vec<OsText>,
    hidden: Vec<(OsText, Redaction)>,
}

fn folder_of(state: &State, name: &Name) -> PathBuf {
    state.root.join("reviews").join(name.as_str())
}

/// The checkpoints in one area's store that reviews are based on.
pub fn checkpoints_in(state: &State, key: &str) -> Result<Vec<Blob>> {
    let mut reviews = Vec::new();
    for name in names(state)? {
        reviews.extend(unless_damaged(Review::named(state, &name))?);
    }
    let branches = reviews.iter().flat_map(|review| &review.record.branches);
    Ok(branches
        .filter(|branch| branch.area.key == key)
        .flat_map(|branch| [branch.base, branch.start])
        .collect())
}

fn names(state: &State) -> Result<Vec<Name>> {
    let names = files::names_in(&state.root.join("reviews"))?;
    Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
}

/// Why each review that [`Review::all`] leaves out cannot be read.
pub fn unreadable(state: &State) -> Result<Vec<anyhow::Error>> {
    let read = |name: &Name| Review::named(state, name).err();
    Ok(names(state)?.iter().filter_map(read).collect())
}

/// Without one, the folder is what an interrupted start or removal has left.
pub fn has_record(folder: &Path) -> bool {
    folder.join(RECORD).try_exists().unwrap_or(true)
}

pub(super) fn check(checkup: &mut Checkup) {
    let state = checkup.state;
    for folder in checkup.paths_in(&state.root.join("reviews")) {
        let record = folder.join(RECORD);
        let repair = || {
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            let _claim = state.claim_for_a_moment(&name.parse()?)?;
            state.set_aside(&folder)
        };
        let read = files::load::<Record>(&record, FORMAT_VERSION);
        let cost = "the review cannot be applied; its copy of the workspace is set aside whole";
        checkup.examine(&record, read, cost, repair);
    }
}

impl Review {
    pub fn named(state: &State, name: &Name) -> Result<Option<Self>> {
        let folder = folder_of(state, name);
        let record = files::load(&folder.join(RECORD), FORMAT_VERSION)?;
        Ok(record.map(|record| Self {
            state: state.clone(),
            folder,
            record,
        }))
    }

    /// Those that can be read.
    pub fn all(state: &State) -> Result<Vec<Self>> {
        let read = |name: &Name| Self::named(state, name).ok().flatten();
        Ok(names(state)?.iter().filter_map(read).collect())
    }

    pub fn run(&self) -> &RunId {
        &self.record.run
    }

    pub fn root(&self) -> &Path {
        &self.record.branches[0].area.root
    }

    /// Resumes the review with the run's name, or begins one, and puts its copies into the plan's steps.
    /// The caller has claimed the name.
    pub fn begin(
        state: &State,
        run: &RunId,
        areas: &[Area],
        book: &Rulebook,
        steps: &mut Vec<Step>,
    ) -> Result<Self> {
        let name = &run.name;
        let mut review = match Self::named(state, name)? {
            Some(review) => review,
            None => Self::create(state, run, areas, book)
                .context("cannot copy the workspace for review")?,
        };
        let keys: Vec<String> = areas.iter().map(|area| area.key.clone()).collect();
        ensure!(
            review
                .record
                .branches
                .iter()
                .map(|branch| &branch.area.key)
                .eq(&keys),
            "{name} holds a review of {}; answer it with `nemogate changes {name}`, or choose another name",
            text::path(review.root())
        );
        review.record.run = run.clone();
        review.record.is_flushed = false;
        let event = Event {
            id: run.clone(),
            cause: Cause::Review,
            keys,
        };
        for (index, area) in areas.iter().enumerate() {
            review.record.branches[index].area.root = area.root.clone();
            review.place(index, steps)?;
            let checkout = Checkout::open(state, area.clone())?;
            let _turn = checkout.store.lock()?;
            let base = Checkpoint {
                blob: Some(review.record.branches[index].base),
                ..Checkpoint::default()
            };
            for moment in [Moment::Before, Moment::After] {
                history::record(&checkout, &event, moment, &base)?;
            }
        }
        steps.sort_by(|one, other| (*one.path).cmp(&other.path));
        review.save()?;
        Ok(review)
    }

    fn create(state: &State, run: &RunId, areas: &[Area], book: &Rulebook) -> Result<Self> {
        let folder = folder_of(state, &run.name);
        // With no record, it is what an interrupted start has left.
        files::remove_tree(&folder)?;
        let roots: Vec<PathBuf> = areas.iter().map(|area| area.root.to_path_buf()).collect();
        let record = Record {
            run: run.clone(),
            branches: Vec::new(),
            is_tainted: false,
            rules: book.own_text.clone(),
            is_flushed: true,
            is_partly_applied: false,
        };
        let mut review = Self {
            state: state.clone(),
            folder,
            record,
        };
        for (index, area) in areas.iter().enumerate() {
            let checkout = Checkout::open(state, area.clone())?;
            let _turn = checkout.store.lock()?;
            let copied = copy::make(
                &checkout,
                book,
                &roots,
                &review.record.branches,
                &review.copy_of(index),
            );
            let branch = copied.inspect_err(|_| drop(files::remove_tree(&review.folder)))?;
            review.record.branches.push(branch);
            if index + 1 == areas.len() {
                review.save()?;
            }
        }
        Ok(review)
    }

    fn copy_of(&self, branch: usize) -> PathBuf {
        self.folder.join(branch.to_string())
    }

    /// Where the overlay on one of a branch's folders keeps its `upper` and `work`.
    fn overlay_of(&self, branch: usize, overlaid: usize) -> PathBuf {
        self.folder.join(format!("{branch}-overlay-{overlaid}"))
    }

    fn place(&self, index: usize, steps: &mut Vec<Step>) -> Result<()> {
        let branch = &self.record.branches[index];
        let root = &branch.area.root;
        let copy = Tree::open(&self.copy_of(index))?;
        for step in steps.iter_mut().filter(|step| step.path.starts_with(root)) {
            if matches!(step.action, Action::Review { .. }) && step.path == *root {
                step.action = Action::Home {
                    source: self.copy_of(index).canonicalize()?.into(),
                };
            } else if step.covers {
                copy::make_mount_point(&copy, step.path.strip_prefix(root)?, step.path.is_dir())?;
            }
        }
        let step = |path: &Path, action, why: &str| Step {
            path: root.join(path).into(),
            action,
            why: why.into(),
            covers: true,
        };
        for (number, folder) in branch.overlaid.iter().enumerate() {
            let lower = root.join(folder);
            let is_there = crate::resolve::resolve(&lower)
                .is_ok_and(|found| found.links.is_empty() && found.real.is_dir());
            if is_there && copy.folder(folder)?.is_some() {
                let store = step::Store::Folder(self.overlay_of(index, number).into());
                steps.push(step(
                    folder,
                    Action::Overlay {
                        lower: lower.into(),
                        store,
                    },
                    "dependencies under review",
                ));
                let upper = self.overlay_of(index, number).join("upper");
                let hidden = branch
                    .hidden
                    .iter()
                    .filter_map(|(path, _)| Some((path, path.strip_prefix(folder).ok()?)));
                for (path, inside) in hidden {
                    let shows = !upper.exists()
                        || crate::staging::upper::shows_lower(&Tree::open(&upper)?, inside)?;
                    if shows && root.join(path).is_file() {
                        steps.push(step(path, Action::Empty, "a secret"));
                    }
                }
            }
        }
        Ok(())
    }

    /// By absolute path.
    pub fn covered(&self) -> BTreeMap<PathBuf, Covered> {
        let hidden = self.record.branches.iter().flat_map(|branch| {
            branch
                .hidden
                .iter()
                .map(|(path, _)| branch.area.root.join(path))
        });
        hidden.map(|path| (path, Covered::Secret)).collect()
    }

    fn save(&self) -> Result<()> {
        files::store(&self.folder.join(RECORD), FORMAT_VERSION, &self.record)
    }

    /// Nothing in the sandbox may be alive. A review in which nothing has changed goes. A tainted run has
    /// an `examiner`.
    pub fn finish(mut self, examiner: Option<&Examiner>, is_after_crash: bool) -> Result<Findings> {
        self.record.is_tainted |= examiner.is_some();
        for branch in &mut self.record.branches {
            if let Some(root) = super::Store::find_folder(&branch.area.root, &branch.area.key) {
                branch.area.root = root.into();
            }
        }
        let mut findings = Findings::default();
        if is_after_crash && !self.record.is_flushed {
            let restored = self.open()?.restore_emptied()?;
            if !restored.is_empty() {
                let restored = super::summary::listed(&restored);
                findings.notes.push(format!(
                    "the crash left {restored} empty, so the review has the earlier content"
                ));
            }
        }
        if let Some(examiner) = examiner {
            self.open()?.hold_poison(examiner, &mut findings)?;
        }
        let listing = self.open()?.listing()?;
        if listing.is_empty() {
            self.remove()?;
            return Ok(findings);
        }
        nix::unistd::syncfs(std::fs::File::open(&self.folder)?)?;
        self.record.is_flushed = true;
        // On a full disk the next command finds it unflushed, which loses nothing.
        let _ = self.save();
        findings.add_listing(self.root(), listing);
        Ok(findings)
    }

    /// Removes it if nothing is left.
    pub fn note_partly_applied(mut self) -> Result<()> {
        self.record.is_partly_applied = true;
        if self.open()?.listing()?.is_empty() {
            self.remove()
        } else {
            self.save()
        }
    }

    pub fn remove(self) -> Result<()> {
        files::if_present(std::fs::remove_file(self.folder.join(RECORD)))?;
        files::remove_tree(&self.folder)
    }
}

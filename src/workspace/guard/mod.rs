//! One run's guard, from before its command starts until nothing in its sandbox is alive.

mod crash;
mod guarded;
mod memory;
mod preview;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::plan::reach::Covered;
use crate::sandbox::message::Cover;
use crate::state::{RunId, State};
use crate::text::{self, OsText};
use crate::workspace::area::{Area, Checkout, Mode};
use crate::workspace::checkpoint::history::{self, Cause, Event, Moment};
use crate::workspace::checkpoint::{Checkpoint, prune};
use crate::workspace::layer::{Layer, Phase, Visit};
use crate::workspace::memory::Examiner;
use crate::workspace::scan::Depth;
use crate::workspace::snapshot::Finding;
use crate::workspace::summary::{self, Findings};
use crate::workspace::survey::Survey;
use crate::workspace::version::Side;
use crate::workspace::{Rulebook, losses};
pub use crash::finish_after_crash;
pub(super) use guarded::Guarded;
pub use preview::preview;
pub(super) use preview::survey_as_it_stands;

/// What a guard is started with. It goes in the run's log, so that the last check can outlive a crash.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    /// The workspace's is the first.
    pub areas: Vec<Area>,
    pub takes_checkpoints: bool,
    /// The sandbox's first process, which is the last to die.
    pub init: i32,
    /// See [`Rulebook::own_text`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rules: Option<String>,
}

impl Launch {
    fn roots(&self) -> Vec<PathBuf> {
        self.areas
            .iter()
            .map(|area| area.root.to_path_buf())
            .collect()
    }
}

pub struct Guard {
    pub(super) book: Arc<Rulebook>,
    pub(super) event: Event,
    pub(super) areas: Vec<Guarded>,
    pub(super) init: i32,
    takes_checkpoints: bool,
    problems: BTreeMap<PathBuf, String>,
}

impl Guard {
    /// Takes the checkpoints, and brings the private layers up to date.
    pub fn start(state: &State, run: &RunId, launch: &Launch, book: Arc<Rulebook>) -> Result<Self> {
        let mut guard = Self::new(run, launch, book);
        let roots = launch.roots();
        for area in &launch.areas {
            let checkout = Checkout::open(state, area.clone())?;
            let started = guard.start_area(checkout, &roots);
            guard
                .areas
                .push(started.with_context(|| format!("cannot guard {}", area.root))?);
        }
        Ok(guard)
    }

    fn new(run: &RunId, launch: &Launch, book: Arc<Rulebook>) -> Self {
        let keys = launch.areas.iter().map(|area| area.key.clone()).collect();
        Self {
            book,
            event: Event {
                id: run.clone(),
                cause: Cause::Run,
                keys,
            },
            areas: Vec::new(),
            init: launch.init,
            takes_checkpoints: launch.takes_checkpoints,
            problems: BTreeMap::new(),
        }
    }

    fn start_area(&mut self, checkout: Checkout, roots: &[PathBuf]) -> Result<Guarded> {
        let _turn = checkout.store.lock()?;
        let mut guarded = Guarded::open(checkout)?;
        let mut survey = guarded.first_survey(&self.book, roots)?;
        if guarded.checkout.area.mode == Mode::Live {
            if guarded.unshare_hard_links(&survey, true)? {
                survey = guarded.first_survey(&self.book, roots)?;
            }
            if !self.takes_checkpoints {
                guarded.copy_instructions(&self.book, &self.event.id)?;
            }
            guarded.before = self
                .record(&guarded, Moment::Before)
                .context(summary::NO_CHECKPOINT)?;
            guarded.snapshot = guarded.before.snapshot.clone();
            summary::tell_of_too_large(&guarded.before);
        }
        guarded.cover_channels(&survey, None);
        let visit = Visit::new(&self.event.id, Phase::Start, roots);
        let news = guarded.update_layer(&self.book, &survey, visit, |_| {})?;
        for (path, problem) in news.problems {
            text::say(format_args!(
                "{} {problem}; it appears empty inside",
                text::path(&path)
            ));
        }
        guarded.checkout.refresh()?;
        Ok(guarded)
    }

    /// Stores the area's snapshot, and notes it in the history. The caller has the store's lock.
    fn record(&self, guarded: &Guarded, moment: Moment) -> Result<Checkpoint> {
        let Guarded {
            checkout,
            pack,
            before,
            snapshot,
            ..
        } = guarded;
        let checkpoint = if self.takes_checkpoints {
            before.next(checkout, &self.book, pack, snapshot.clone(), None)?
        } else {
            Checkpoint {
                snapshot: snapshot.clone(),
                ..Checkpoint::default()
            }
        };
        let history_size = history::record(checkout, &self.event, moment, &checkpoint)?;
        if moment == Moment::After
            && (checkpoint.added + before.added > 0 || history_size > prune::LONG_HISTORY)
        {
            // Where holes cannot be punched, the space comes free when the whole store goes.
            let _ = prune::prune(&checkout.state, &checkout.store, history_size);
        }
        Ok(checkpoint)
    }

    pub(super) fn roots(&self) -> Vec<PathBuf> {
        self.areas
            .iter()
            .map(|guarded| guarded.checkout.root().to_owned())
            .collect()
    }

    /// Every mount that the sandbox needs now.
    pub fn covers(&self) -> Vec<Cover> {
        let mut covers = Vec::new();
        for guarded in &self.areas {
            let others = guarded
                .other_covers
                .iter()
                .map(|(path, source)| (guarded.checkout.root().join(path), source));
            covers.extend(others.map(|(path, source)| Cover::new(path, source.clone())));
            covers.extend(guarded.layer_covers.iter().cloned());
        }
        covers
    }

    /// By absolute path.
    pub fn covered(&self) -> BTreeMap<PathBuf, Covered> {
        let private = self.areas.iter().flat_map(|guarded| &guarded.layer_covers);
        let hidden = self.areas.iter().flat_map(|guarded| {
            guarded
                .hidden
                .iter()
                .map(|path| guarded.checkout.root().join(path))
        });
        let private = private.map(|cover| (cover.path.to_path_buf(), Covered::Protected));
        private
            .chain(hidden.map(|path| (path, Covered::Secret)))
            .collect()
    }

    /// Makes the last check, and takes the checkpoint of how the run has left things. Nothing in the
    /// sandbox may be alive. `has_failed` is whether its command did. A tainted run has an `examiner`.
    pub fn finish(
        &mut self,
        examiner: Option<&Examiner>,
        has_failed: bool,
        is_after_crash: bool,
    ) -> Findings {
        let mut findings = Findings::default();
        let mut areas = std::mem::take(&mut self.areas);
        for guarded in &mut areas {
            // If this fails, so does the scan, which says why.
            let _ = guarded.checkout.refresh();
        }
        let roots: Vec<PathBuf> = areas
            .iter()
            .map(|guarded| guarded.checkout.root().to_owned())
            .collect();
        for guarded in &mut areas {
            let visit = Visit {
                has_written: &|| !is_after_crash,
                ..Visit::new(&self.event.id, Phase::End, &roots)
            };
            let root = guarded.checkout.root().to_owned();
            match self.finish_area(guarded, visit, examiner, has_failed, &mut findings) {
                Ok(problems) => self.problems.extend(
                    problems
                        .into_iter()
                        .map(|(path, problem)| (root.join(path), problem)),
                ),
                Err(error) => drop(
                    self.problems
                        .insert(root, format!("was not fully checked: {error:#}")),
                ),
            }
        }
        if let Some(first) = areas.first() {
            findings.complete(
                &first.checkout.state,
                &self.event.id,
                first.checkout.root(),
                &self.problems,
            );
        }
        if !is_after_crash {
            // The process is about to exit, which frees a large snapshot sooner than dropping it would.
            for guarded in areas {
                std::mem::forget(guarded.snapshot);
            }
        }
        findings
    }

    fn finish_area(
        &self,
        guarded: &mut Guarded,
        visit: Visit,
        examiner: Option<&Examiner>,
        has_failed: bool,
        findings: &mut Findings,
    ) -> Result<Vec<(PathBuf, String)>> {
        let _turn = guarded.checkout.store.lock()?;
        let is_live = guarded.checkout.area.mode == Mode::Live;
        let mut survey = Survey::default();
        if is_live {
            guarded.snapshot = guarded.scan(Depth::Files).all(&guarded.before.snapshot)?;
        }
        if !guarded.snapshot.is_shared_with(&guarded.before.snapshot) && is_live {
            guarded.examine(&self.book, None)?;
            survey = guarded.surveyor(&self.book, visit.roots).all();
        }
        let mut read = Vec::new();
        let note_reads = |layer: &mut Layer| {
            read.extend(
                layer
                    .hidden()
                    .into_keys()
                    .filter(|path| has_failed && layer.was_read(path)),
            )
        };
        let mut news = guarded.update_layer(&self.book, &survey, visit, note_reads)?;
        findings
            .read_hidden
            .extend(read.iter().map(|path| summary::shortened(path)));
        if !is_live {
            return Ok(news.problems);
        }
        if !news.behind.is_empty() {
            let paths: Vec<OsText> = news
                .behind
                .iter()
                .map(|path| summary::shortened(path))
                .collect();
            findings.notes.push(format!("git has moved past your {}, and sees no edit there until you apply or discard the held change", summary::listed(&paths)));
        }
        if news.has_changed {
            guarded.rescan_after_writes(&self.book)?;
        }
        let run = &self.event.id;
        if let Some(examiner) = examiner
            && !guarded.snapshot.is_shared_with(&guarded.before.snapshot)
            && guarded.examine_instructions(&self.book, run, examiner, &mut news.problems)?
        {
            guarded.rescan_after_writes(&self.book)?;
        }
        guarded.authors.remove(&guarded.checkout.store, run)?;
        let after = self.record(guarded, Moment::After).unwrap_or_else(|error| {
            findings.notes.push(format!("how the run left {} is not recorded, so `diff` and `undo` take in what changes later too: {error:#}", guarded.checkout.area.root));
            Checkpoint { snapshot: guarded.snapshot.clone(), ..Checkpoint::default() }
        });
        if after.blob != guarded.before.blob || after.blob.is_none() {
            let before = Side::past(&guarded.before.snapshot, &guarded.pack);
            let after = Side::present(&after.snapshot, &guarded.pack, &guarded.checkout.tree);
            let changes = before.snapshot.differences(after.snapshot);
            let copies = changes.iter().filter(|change| {
                change
                    .new
                    .is_some_and(|new| new.finding == Finding::Placeholder)
            });
            let copies = copies.filter(|change| {
                change
                    .old
                    .is_none_or(|old| old.finding != Finding::Placeholder)
            });
            findings.copies_of_hidden.extend(
                copies
                    .take(summary::MOST_NAMED)
                    .map(|change| summary::shortened(&change.path)),
            );
            if self.takes_checkpoints {
                findings.losses.add(losses::find(
                    &guarded.checkout,
                    &self.book,
                    before,
                    after,
                    &changes,
                ));
            }
        }
        Ok(news.problems)
    }
}

//! One run's guard, from before its command starts until nothing in its sandbox is alive.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::area::{Area, Checkout, Mode};
use super::checkpoint::history::{self, Cause, Event, Moment};
use super::checkpoint::{Checkpoint, Pack, prune};
use super::layer::{Layer, News, Phase, Visit};
use super::named::Named;
use super::scan::{Depth, Scan};
use super::snapshot::{Finding, Snapshot};
use super::summary::{self, Findings};
use super::survey::{Role, Survey, Surveyor};
use super::version::Side;
use super::watch::channels::{self, LiveSandbox};
use super::{Rulebook, hard_links, losses, secrets};
use crate::plan::reach::Covered;
use crate::sandbox::message::{Cover, CoverSource};
use crate::state::{RunId, State};
use crate::text::{self, OsText};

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

pub struct Guard {
    pub(super) book: Arc<Rulebook>,
    pub(super) event: Event,
    pub(super) areas: Vec<Guarded>,
    pub(super) is_tainted: bool,
    pub(super) init: i32,
    takes_checkpoints: bool,
    problems: BTreeMap<PathBuf, String>,
}

/// One area of a run.
pub(super) struct Guarded {
    pub checkout: Checkout,
    pack: Pack,
    before: Checkpoint,
    /// What the last look saw.
    pub snapshot: Snapshot,
    named: Named,
    /// The layer's, as of the last look.
    pub sites: BTreeMap<OsText, Role>,
    layer_covers: Vec<Cover>,
    /// Over the host's sockets and pipes, and over hard links that could not be parted.
    other_covers: BTreeMap<PathBuf, CoverSource>,
    hidden: Vec<PathBuf>,
}

impl Guard {
    /// Takes the checkpoints, and brings the private layers up to date.
    pub fn start(
        state: &State,
        run: &RunId,
        launch: &Launch,
        book: Arc<Rulebook>,
        is_tainted: bool,
    ) -> Result<Self> {
        let mut guard = Self::new(run, launch, book, is_tainted);
        let roots: Vec<PathBuf> = launch
            .areas
            .iter()
            .map(|area| area.root.to_path_buf())
            .collect();
        for area in &launch.areas {
            let checkout = Checkout::open(state, area.clone())?;
            let started = guard.start_area(checkout, &roots);
            guard
                .areas
                .push(started.with_context(|| format!("cannot guard {}", area.root))?);
        }
        Ok(guard)
    }

    fn new(run: &RunId, launch: &Launch, book: Arc<Rulebook>, is_tainted: bool) -> Self {
        let keys = launch.areas.iter().map(|area| area.key.clone()).collect();
        Self {
            book,
            event: Event {
                id: run.clone(),
                cause: Cause::Run,
                keys,
            },
            areas: Vec::new(),
            is_tainted,
            init: launch.init,
            takes_checkpoints: launch.takes_checkpoints,
            problems: BTreeMap::new(),
        }
    }

    fn start_area(&mut self, checkout: Checkout, roots: &[PathBuf]) -> Result<Guarded> {
        let _turn = checkout.store.lock()?;
        let mut guarded = Guarded::open(checkout)?;
        let mut survey = guarded.first_survey(&self.book, roots, self.is_tainted)?;
        if guarded.checkout.area.mode == Mode::Live {
            if guarded.unshare_hard_links(&survey, true)? {
                survey = guarded.first_survey(&self.book, roots, self.is_tainted)?;
            }
            guarded.before = self
                .record(&guarded, Moment::Before)
                .context(summary::NO_CHECKPOINT)?;
            guarded.snapshot = guarded.before.snapshot.clone();
            summary::tell_of_too_large(&guarded.before);
        }
        guarded.cover_channels(&survey, None);
        let visit = Visit {
            is_tainted: self.is_tainted,
            ..Visit::new(&self.event.id, Phase::Start, roots)
        };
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
    /// sandbox may be alive. `has_failed` is whether its command did.
    pub fn finish(&mut self, has_failed: bool, is_after_crash: bool) -> Findings {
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
                is_tainted: self.is_tainted,
                has_written: !is_after_crash,
                ..Visit::new(&self.event.id, Phase::End, &roots)
            };
            let root = guarded.checkout.root().to_owned();
            match self.finish_area(guarded, visit, has_failed, &mut findings) {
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
        findings
    }

    fn finish_area(
        &self,
        guarded: &mut Guarded,
        visit: Visit,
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
            survey = guarded
                .surveyor(&self.book, visit.roots, self.is_tainted)
                .all();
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
        let news = guarded.update_layer(&self.book, &survey, visit, note_reads)?;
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

impl Guarded {
    /// The caller has the store's lock.
    fn open(checkout: Checkout) -> Result<Self> {
        let pack = Pack::open(&checkout.store)?;
        let before = Checkpoint::latest(&checkout, &pack);
        Ok(Self {
            snapshot: before.snapshot.clone(),
            checkout,
            pack,
            before,
            named: Named::default(),
            sites: BTreeMap::new(),
            layer_covers: Vec::new(),
            other_covers: BTreeMap::new(),
            hidden: Vec::new(),
        })
    }

    pub fn scan(&self, depth: Depth) -> Scan<'_> {
        Scan::new(&self.checkout.tree, &self.checkout.area, depth)
    }

    pub fn examine(&mut self, book: &Rulebook, folders: Option<&[PathBuf]>) -> Result<()> {
        secrets::examine(
            &self.checkout.area,
            &self.checkout.tree,
            book,
            &mut self.snapshot,
            folders,
        )
    }

    pub fn surveyor<'a>(
        &'a self,
        book: &'a Rulebook,
        roots: &'a [PathBuf],
        is_tainted: bool,
    ) -> Surveyor<'a> {
        let Self {
            checkout,
            snapshot,
            named,
            before,
            ..
        } = self;
        Surveyor {
            area: &checkout.area,
            snapshot,
            book,
            named,
            roots,
            before: &before.snapshot,
            is_tainted,
        }
    }

    fn first_survey(
        &mut self,
        book: &Rulebook,
        roots: &[PathBuf],
        is_tainted: bool,
    ) -> Result<Survey> {
        self.snapshot = self.scan(Depth::Files).all(&self.snapshot)?;
        self.examine(book, None)?;
        let (named, survey) =
            survey_as_it_stands(&self.checkout, &self.snapshot, book, roots, is_tainted)?;
        self.named = named;
        Ok(survey)
    }

    /// From now on the instructions are protected too, as they stand.
    pub fn survey_for_taint(&mut self, book: &Rulebook, roots: &[PathBuf]) -> Result<Survey> {
        self.snapshot = self.scan(Depth::Names).all(&self.snapshot)?;
        self.examine(book, None)?;
        let mut survey = self.surveyor(book, roots, true).all();
        let links = survey
            .protected_links
            .iter()
            .filter(|(_, role)| *role == Role::Instructions);
        let links: Vec<PathBuf> = links
            .map(|(link, _)| self.checkout.root().join(link))
            .collect();
        if !links.is_empty() {
            links
                .iter()
                .for_each(|link| drop(self.named.add(&self.checkout.area, link, true)));
            survey = self.surveyor(book, roots, true).all();
        }
        Ok(survey)
    }

    /// Tells whether any file has been replaced.
    pub fn unshare_hard_links(&mut self, survey: &Survey, says_so: bool) -> Result<bool> {
        let mut shared = hard_links::shared(&self.snapshot, survey);
        shared.retain(|path| !self.other_covers.contains_key(path));
        let outcome = hard_links::unshare(&self.checkout.tree, &self.snapshot, &shared)?;
        if says_so
            && outcome
                .copied
                .iter()
                .any(|path| self.checkout.area.git_dir_of(path).is_none())
        {
            let count = text::counted(outcome.copied.len(), "file");
            text::say(format_args!(
                "made copies of {count} in {} that were hard links to files outside",
                self.checkout.area.root
            ));
        }
        self.other_covers.extend(
            outcome
                .still_shared
                .into_iter()
                .map(|path| (path, CoverSource::ReadOnly)),
        );
        Ok(!outcome.copied.is_empty())
    }

    pub fn cover_channels(&mut self, survey: &Survey, sandbox: Option<LiveSandbox>) {
        let Self {
            checkout,
            snapshot,
            other_covers,
            ..
        } = self;
        other_covers.retain(|path, _| snapshot.get(path).is_some());
        for path in survey
            .channels
            .iter()
            .filter(|path| !checkout.area.reveals(path))
        {
            if !other_covers.contains_key(path)
                && channels::is_the_hosts(&checkout.tree, path, sandbox)
            {
                other_covers.insert(path.clone(), CoverSource::Empty);
            }
        }
    }

    /// Admits what the survey has found, and syncs the layer. The caller has the store's lock. `prepare`
    /// is shown the layer before anything in it changes.
    pub fn update_layer(
        &mut self,
        book: &Rulebook,
        survey: &Survey,
        visit: Visit,
        prepare: impl FnOnce(&mut Layer),
    ) -> Result<News> {
        let phase = visit.phase;
        let mut layer = Layer::open(&self.checkout, book, visit)?;
        prepare(&mut layer);
        let present = Side::present(&self.snapshot, &self.pack, &self.checkout.tree);
        layer.admit(survey, present, &self.before.snapshot, &self.named)?;
        layer.update(&self.snapshot)?;
        if phase != Phase::End {
            self.layer_covers = layer.covers()?;
        }
        if let Err(error) = layer.publish(false) {
            let problem = format!(
                "has private changes that could not be listed, and the next run will list: {error:#}"
            );
            layer.news.problems.push((PathBuf::new(), problem));
        }
        if phase == Phase::Start {
            layer.forget_reads()?;
        }
        layer.news.behind = layer.behind().map(Path::to_owned).collect();
        self.sites = layer.sites();
        self.hidden = layer.hidden().into_keys().collect();
        Ok(layer.news)
    }

    /// The layer writes by rename, which a look at the folders shows, but for git's configuration.
    fn rescan_after_writes(&mut self, book: &Rulebook) -> Result<()> {
        let scan = self.scan(Depth::Names);
        let mut snapshot = scan.all(&self.snapshot)?;
        for (config, _) in self
            .sites
            .iter()
            .filter(|(_, role)| **role == Role::GitConfig)
        {
            let stat = self
                .checkout
                .tree
                .stat(config)?
                .map(|found| super::snapshot::Stat::from(&found));
            if snapshot
                .get(config)
                .zip(stat)
                .is_some_and(|(entry, stat)| !entry.stat.is_same(&stat))
            {
                scan.update(&mut snapshot, config)?;
            }
        }
        self.snapshot = snapshot;
        self.examine(book, None)
    }
}

/// Surveys an area in which everything is the operator's. What a protected link leads to is protected too.
pub(super) fn survey_as_it_stands(
    checkout: &Checkout,
    snapshot: &Snapshot,
    book: &Rulebook,
    roots: &[PathBuf],
    is_tainted: bool,
) -> Result<(Named, Survey)> {
    let area = &checkout.area;
    let mut named = Named::find(checkout, snapshot)?;
    let survey_with = |named: &Named| {
        Surveyor {
            area,
            snapshot,
            book,
            named,
            roots,
            before: snapshot,
            is_tainted,
        }
        .all()
    };
    let mut survey = survey_with(&named);
    let mut has_more = false;
    for (link, role) in survey
        .protected_links
        .iter()
        .filter(|(_, role)| *role != Role::Gitfile)
    {
        let is_prose = link
            .ancestors()
            .any(|above| book.rules().prose.matches(above));
        // A link such as `.config` is protected only so that none is planted.
        let is_on_the_way = *role != Role::Hooks
            && !named.protects(link)
            && survey.protected.contains_key(link.as_os_str())
            && !book.rules().protected.matches(link)
            && *role != Role::Instructions;
        if !is_on_the_way {
            has_more |= named
                .add(
                    area,
                    &area.root.join(link),
                    is_prose || *role == Role::Instructions,
                )
                .is_some();
        }
    }
    if has_more {
        survey = survey_with(&named);
    }
    Ok((named, survey))
}

/// What a run would cover, by absolute path. It changes nothing.
pub fn preview(
    state: &State,
    areas: &[Area],
    book: &Rulebook,
) -> Result<BTreeMap<PathBuf, Covered>> {
    let roots: Vec<PathBuf> = areas.iter().map(|area| area.root.to_path_buf()).collect();
    let mut covered = BTreeMap::new();
    for area in areas {
        let checkout = Checkout::open(state, area.clone())?;
        let previous = Pack::open_to_read(&checkout.store)
            .map(|pack| Checkpoint::latest(&checkout, &pack))
            .unwrap_or_default();
        let mut snapshot = Scan::new(&checkout.tree, area, Depth::Files).all(&previous.snapshot)?;
        secrets::examine(area, &checkout.tree, book, &mut snapshot, None)?;
        let (named, survey) = survey_as_it_stands(&checkout, &snapshot, book, &roots, false)?;
        let is_covered = |role: &Role| {
            matches!(
                role,
                Role::Settings | Role::Named | Role::Hooks | Role::GitConfig
            )
        };
        let protected = survey
            .protected
            .iter()
            .filter(|(_, role)| area.mode == Mode::Live && is_covered(role));
        covered.extend(protected.map(|(path, _)| (area.root.join(path), Covered::Protected)));
        let hidden = super::layer::would_hide(&checkout, book, &survey, &snapshot, &named)?;
        covered.extend(
            hidden
                .into_keys()
                .map(|path| (area.root.join(path), Covered::Secret)),
        );
    }
    Ok(covered)
}

/// Makes the last check of a run whose supervisor was killed.
pub fn finish_after_crash(
    state: &State,
    run: &RunId,
    launch: &Launch,
    is_tainted: bool,
) -> Result<Findings> {
    let book = Arc::new(Rulebook::recalled(launch.rules.as_deref())?);
    let mut guard = Guard::new(run, launch, book.clone(), is_tainted);
    let roots: Vec<PathBuf> = launch
        .areas
        .iter()
        .map(|area| area.root.to_path_buf())
        .collect();
    for area in &launch.areas {
        // If it has been moved far away, the next run there finds that this one never left, and checks it.
        let Some(root) = super::Store::find_folder(&area.root, &area.key) else {
            continue;
        };
        let checkout = Checkout::open(
            state,
            Area {
                root: root.into(),
                ..area.clone()
            },
        )?;
        let _turn = checkout.store.lock()?;
        let mut guarded = Guarded::open(checkout)?;
        let span = history::read(&guarded.checkout.store)?
            .into_iter()
            .rfind(|span| span.before.event.id == *run);
        let Some(span) = span.filter(|span| span.after.is_none()) else {
            continue;
        };
        if let Some(before) = span
            .before
            .checkpoint
            .and_then(|blob| Checkpoint::load(&guarded.pack, blob).ok())
        {
            guarded.named = survey_as_it_stands(
                &guarded.checkout,
                &before.snapshot,
                &book,
                &roots,
                is_tainted,
            )?
            .0;
            guarded.before = before;
        } else {
            guarded.first_survey(&book, &roots, is_tainted)?;
            // Nothing says which links were there before, so those that lead out are left alone.
            let is_a_link =
                |entry: &super::snapshot::Entry| entry.kind() == crate::staging::Kind::Link;
            guarded.before = Checkpoint {
                snapshot: guarded.snapshot.only(is_a_link),
                ..Checkpoint::default()
            };
        }
        guard.areas.push(guarded);
    }
    Ok(guard.finish(false, true))
}

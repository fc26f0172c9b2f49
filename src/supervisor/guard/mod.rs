//! The workspace guard: no file that runs on the host is changed or planted without the operator's yes.
//!
//! Mounts keep most writes off protected files (`plan::guard`). A watch takes plants away while the
//! run lives. The check after everything inside has died is the guarantee.

mod baseline;
mod check;
pub(super) mod home;
mod judge;
mod keeper;
mod layers;
mod live;
pub mod release;
mod servers;
mod service;
mod shelf;
mod summary;
mod sweep;

use std::collections::BTreeSet;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::time::ClockId;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::audit::{self, Log};
use crate::gate::Gate;
use crate::plan::guard::{Area, Found};
use crate::staging::{Change, Held, Tree};
use crate::state::{RunId, State};
use baseline::Baseline;
use check::{Caught, Check};
use judge::Judge;
use keeper::Keeper;
use layers::Layers;
use live::Watch;
pub(super) use service::{finish_after_crash, start};
use summary::Findings;
use sweep::Sweep;

/// The kind of the record that holds [`Start`].
pub const RECORD: &str = "guard";

#[derive(Serialize, Deserialize)]
struct Start {
    /// In nanoseconds since 1970.
    began: i64,
    /// The sandbox's first process, which is the last to die.
    init: i32,
    baselines: Vec<Baseline>,
}

pub struct Guard {
    state: State,
    run: RunId,
    start: Start,
    keeper: Keeper,
    /// `None` after a crash.
    gate: Option<Arc<Gate>>,
    watch: Option<Watch>,
    /// Each path is logged once, however often it is planted.
    logged: BTreeSet<PathBuf>,
}

impl Guard {
    fn start(state: &State, log: &Log, areas: &[Area], init: Pid) -> Result<Self> {
        let (stamp, began) = (
            shelf::now(ClockId::CLOCK_REALTIME_COARSE)?,
            shelf::now(ClockId::CLOCK_REALTIME)?,
        );
        let baselines = areas
            .iter()
            .map(|area| Baseline::take(state, area.clone(), stamp))
            .collect::<Result<Vec<_>>>();
        let start = Start {
            began,
            init: init.as_raw(),
            baselines: baselines.context("cannot guard the workspace")?,
        };
        log.append(RECORD, &start)?;
        let watch = start
            .baselines
            .iter()
            .any(Baseline::is_live)
            .then(Watch::start)
            .transpose()?;
        Ok(Self {
            watch,
            ..Self::new(state, log.run(), start)
        })
    }

    /// The guard of a run that crashed, if it had one.
    fn resume(state: &State, run: &RunId) -> Result<Option<Self>> {
        let record = audit::records(&state.log_path(run))?
            .map_while(Result::ok)
            .find(|record| record.kind == RECORD);
        record
            .map(|record| Ok(Self::new(state, run, record.body_as()?)))
            .transpose()
    }

    fn new(state: &State, run: &RunId, start: Start) -> Self {
        Self {
            state: state.clone(),
            run: run.clone(),
            start,
            keeper: Keeper::new(state, run),
            gate: None,
            watch: None,
            logged: BTreeSet::new(),
        }
    }

    /// Takes away what has been planted at the workspace's root or in git's folders.
    fn look(&mut self, log: &Log, is_timed: bool) -> Result<()> {
        let Some(watch) = &mut self.watch else {
            return Ok(());
        };
        if !watch.begin_look(is_timed)? {
            return Ok(());
        }
        let live = self
            .start
            .baselines
            .iter()
            .filter(|baseline| baseline.is_live());
        let mut round = Round::new(&self.state, &self.start);
        for (baseline, tree) in live
            .filter_map(|baseline| Some((baseline, Tree::open_resolved(&baseline.area.root).ok()?)))
        {
            let glance = watch.glance(baseline, &tree);
            round.add(baseline, tree, glance.protected, glance.git_dirs);
        }
        let caught = round.check(
            &mut self.keeper,
            false,
            |baseline, tree, found, is_known| watch.is_due(baseline, tree, found, is_known),
        );
        if !caught.is_empty() {
            // Its writer may have had no time to fill it.
            watch.look_again_soon()?;
        }
        watch.end_look()?;
        // A failure here is met again, and reported, when the run ends.
        let _ = self.keeper.catch_up();
        for Caught { path, reason } in caught
            .into_iter()
            .filter(|caught| self.logged.insert(caught.path.clone()))
        {
            log.append(
                "held",
                &json!({ "path": crate::text::path(&path), "reason": reason }),
            )?;
        }
        Ok(())
    }

    /// Nothing in the sandbox may be alive. Doing it twice is harmless.
    fn last_check(&mut self, is_tainted: bool) -> Findings {
        self.watch = None;
        let (scratch, held) = (
            self.state.scratch_of(&self.run),
            Held::folder(&self.state, &self.run),
        );
        let layers = Layers {
            scratch: &scratch,
            held: &held,
            began: self.start.began,
            baselines: &self.start.baselines,
            is_tainted,
        };
        let (keeper, mut round, mut unhidden) = (
            &mut self.keeper,
            Round::new(&self.state, &self.start),
            Vec::new(),
        );
        for baseline in self
            .start
            .baselines
            .iter()
            .filter(|baseline| !baseline.area.is_read_only)
        {
            match round.sweep(baseline, &layers, keeper) {
                Ok(secrets) => unhidden.extend(secrets),
                // The operator has removed the workspace, and no work for it is waiting.
                Err(_) if !baseline.area.root.exists() && !scratch.exists() => {}
                Err(error) => keeper.give_up_on(&baseline.area.root, &scratch, &error),
            }
        }
        round.check(keeper, is_tainted, |_, _, _, _| true);
        let changes = keeper.finish(&scratch);
        round.tidy(&changes);
        let workspace = self
            .start
            .baselines
            .first()
            .map_or(Path::new("/"), |baseline| &baseline.area.root);
        Findings::new(workspace, changes, unhidden, &keeper.problems)
    }
}

/// What has been seen in all live areas. They are judged together: a gitfile in one may lead to another.
struct Round<'a> {
    state: &'a State,
    roots: Vec<&'a Path>,
    areas: Vec<(&'a Baseline, Tree, Vec<Found>)>,
    git_dirs: BTreeSet<PathBuf>,
}

impl<'a> Round<'a> {
    fn new(state: &'a State, start: &'a Start) -> Self {
        let roots = start
            .baselines
            .iter()
            .map(|baseline| &*baseline.area.root)
            .collect();
        Self {
            state,
            roots,
            areas: Vec::new(),
            git_dirs: BTreeSet::new(),
        }
    }

    fn add(
        &mut self,
        baseline: &'a Baseline,
        tree: Tree,
        protected: Vec<Found>,
        git_dirs: Vec<PathBuf>,
    ) {
        self.git_dirs
            .extend(git_dirs.iter().map(|git_dir| tree.path().join(git_dir)));
        self.areas.push((baseline, tree, protected));
    }

    /// Holds what an area's layers have and, if it is live, walks it. Gives the secrets that were not hidden.
    fn sweep(
        &mut self,
        baseline: &'a Baseline,
        layers: &Layers,
        keeper: &mut Keeper,
    ) -> Result<Vec<PathBuf>> {
        let tree = Tree::open_resolved(&baseline.area.root)?.insistent();
        layers.collect(baseline, &tree, keeper);
        if !baseline.is_live() {
            return Ok(Vec::new());
        }

        let mut sweep = Sweep::of(self.state, baseline, &tree)?;
        let unhidden = sweep.remember(self.state, baseline, &tree);
        keeper.problems.extend(
            sweep
                .problems
                .into_iter()
                .map(|(path, problem)| (tree.path().join(path), problem)),
        );
        self.add(baseline, tree, sweep.protected, sweep.git_dirs);
        unhidden
    }

    fn check(
        &mut self,
        keeper: &mut Keeper,
        is_tainted: bool,
        mut is_due: impl FnMut(&Baseline, &Tree, &Found, bool) -> bool,
    ) -> Vec<Caught> {
        let mut caught = Vec::new();
        for (baseline, tree, seen) in &mut self.areas {
            let judge = Judge {
                host: tree,
                roots: &self.roots,
                is_checked_git_dir: &|real| self.git_dirs.contains(real),
            };
            let check = Check {
                state: self.state,
                baseline,
                judge,
                is_tainted,
            };
            caught.extend(check.run(std::mem::take(seen), keeper, |found, is_known| {
                is_due(baseline, tree, found, is_known)
            }));
        }
        caught
    }

    fn tidy(self, changes: &[Change]) {
        for (baseline, tree, _) in &self.areas {
            let added = changes
                .iter()
                .filter(|change| change.before.is_none() && change.root == baseline.area.root);
            added.for_each(|change| check::remove_emptied(tree, baseline, &change.path));
        }
    }
}

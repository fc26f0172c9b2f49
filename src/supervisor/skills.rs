//! The skill store's place in a run, and in the clean-up after a crash.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use serde_json::json;

use super::recovery::Crashed;
use super::{Outcome, Run, Service, memory_rail};
use crate::audit::{Kind, Log};
use crate::gate::{self, Gate};
use crate::policy::Verdict;
use crate::skills::activations::{Trace, Traced};
use crate::skills::staged::{Snapshot, Staged};
use crate::skills::{Author, Decided, Store};
use crate::sync::lock;
use crate::text;

const MOST_SHOWN: usize = 5;

pub struct Skills {
    gate: Arc<Gate>,
    staged: Staged,
    snapshot: Option<Snapshot>,
}

impl Skills {
    pub fn start(run: &Run, gate: Arc<Gate>, snapshot: Snapshot) -> Result<Self> {
        let staged = snapshot.staged.clone();
        run.log.append(Kind::Skills, &staged)?;
        Ok(Self {
            gate,
            staged,
            snapshot: Some(snapshot),
        })
    }

    pub fn usage(&self, run: &Run) -> Usage {
        Usage {
            store: Store::named(&run.state, &self.staged.store),
            staged: self.staged.clone(),
            log: run.log.clone(),
            traced: OnceLock::new(),
            recorded: Mutex::default(),
        }
    }
}

/// Counts the skills that a run uses. The store is read when a model is first called.
pub struct Usage {
    store: Store,
    staged: Staged,
    log: Arc<Log>,
    traced: OnceLock<Vec<Traced>>,
    recorded: Mutex<HashSet<usize>>,
}

impl Usage {
    pub fn traces(&self) -> Vec<Trace> {
        let read = || self.store.traced(&self.staged).inspect_err(cannot_count);
        let traced = self.traced.get_or_init(|| read().unwrap_or_default());
        traced.iter().map(|skill| skill.trace.clone()).collect()
    }

    /// `index` is a place in [`Usage::traces`].
    pub fn record(&self, index: usize) {
        let Some(skill) = self.traced.get().and_then(|traced| traced.get(index)) else {
            return;
        };
        if !lock(&self.recorded).insert(index) {
            return;
        }
        let record = json!({ "skill": skill.name, "version": skill.version });
        let recorded = self.store.record_activation(skill, self.log.run());
        if let Err(error) = recorded.and_then(|()| self.log.append(Kind::SkillActivated, &record)) {
            cannot_count(&error);
        }
    }
}

fn cannot_count(error: &anyhow::Error) {
    text::say(format_args!(
        "cannot count the skills that this run uses: {error:#}"
    ));
}

impl Service for Skills {
    fn finish(&mut self, run: &Run, outcome: &mut Outcome) -> Result<()> {
        self.snapshot = None;
        let (id, started) = (run.log.run(), std::time::Instant::now());
        let decided = self.staged.propose(&run.state, id, || {
            let rail = memory_rail::of(run, &self.gate)?;
            Ok((
                rail,
                Author::Run {
                    run: id.clone(),
                    taint: self.gate.taint(),
                    doubt: None,
                },
            ))
        })?;
        if !decided.is_empty() {
            let effort = json!({ "proposals": decided.len(), "nanoseconds": started.elapsed().as_nanos() as u64 });
            run.log.append(Kind::SkillsGated, &effort)?;
        }
        let store = Store::named(&run.state, &self.staged.store);
        for one in &decided {
            let (question, decision) = one.for_the_log(&store);
            self.gate.note(&question, decision)?;
        }
        // The summary of the gate's denials has those that were rejected.
        outcome.summary.extend(
            [Verdict::Allow, Verdict::Ask]
                .map(|verdict| summary(&store, &decided, verdict))
                .concat(),
        );
        self.staged.clear(&run.state, id);
        Ok(())
    }
}

/// Puts to the gate what a run had written when its supervisor was killed.
pub(super) fn finish_after_crash(crashed: &Crashed) -> Result<()> {
    let Some(record) = crashed.record(Kind::Skills)? else {
        return Ok(());
    };
    let staged = record.body_as::<Staged>()?;
    let state = crashed.state;
    let id = crashed.log.run();
    let decided = staged.propose(state, id, || {
        let taint = crashed.taint();
        let (rail, doubt) = memory_rail::after_crash(crashed)?;
        Ok((
            rail,
            Author::Run {
                run: id.clone(),
                taint,
                doubt,
            },
        ))
    })?;
    let store = Store::named(state, &staged.store);
    for one in &decided {
        let (question, decision) = one.for_the_log(&store);
        gate::note_after_crash(crashed.log, &question, &decision)?;
    }
    for verdict in [Verdict::Allow, Verdict::Ask, Verdict::Deny] {
        summary(&store, &decided, verdict)
            .iter()
            .for_each(|line| text::say(format!("{} crashed; {line}", id.name)));
    }
    staged.clear(state, id);
    Ok(())
}

fn summary(store: &Store, decided: &[Decided], verdict: Verdict) -> Vec<String> {
    let alike: Vec<&Decided> = decided
        .iter()
        .filter(|one| one.proposal.decision.verdict == verdict)
        .collect();
    let line = |one: &&Decided| {
        let (fate, subject, reason) = (
            one.proposal.fate(),
            one.subject(),
            text::line(&one.proposal.decision.reason),
        );
        let [show, approve] = ["show", "approve"].map(|verb| one.command(verb, store));
        match verdict {
            Verdict::Allow if one.proposal.scope.repository().is_some() => {
                let share = one.command("share", store);
                format!("{fate} {subject} for this repository; for all: {share}")
            }
            Verdict::Allow => format!("{fate} {subject}"),
            Verdict::Ask => {
                format!("{fate} {subject} ({reason})\n  read it:  {show}\n  keep it:  {approve}")
            }
            Verdict::Deny => format!("{fate} {subject} ({reason})"),
        }
    };
    match alike.len() {
        0..=MOST_SHOWN => alike.iter().map(line).collect(),
        many => {
            vec![format!(
                "{} {many} changes to skills; `nemogate skills list` shows them",
                alike[0].proposal.fate()
            )]
        }
    }
}

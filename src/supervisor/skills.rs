//! The skill store's place in a run, and in the clean-up after a crash.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use serde_json::json;

use super::recovery::Crashed;
use super::{Outcome, Run, Service, memory_rail};
use crate::gate::{self, Gate};
use crate::policy::Verdict;
use crate::skills::activations::Spotter;
use crate::skills::staged::{Snapshot, Staged};
use crate::skills::{Author, Decided, Store};
use crate::sync::lock;
use crate::text;

/// The kind of the record that holds [`Staged`].
const RECORD: &str = "skills";
const MOST_SHOWN: usize = 5;

pub struct Skills {
    gate: Arc<Gate>,
    staged: Staged,
    snapshot: Option<Snapshot>,
}

impl Skills {
    pub fn start(run: &Run, gate: Arc<Gate>, snapshot: Snapshot) -> Result<Self> {
        let staged = snapshot.staged.clone();
        run.log.append(RECORD, &staged)?;
        Ok(Self {
            gate,
            staged,
            snapshot: Some(snapshot),
        })
    }

    /// To be told each text that goes to a model. The store is read when the first one does.
    pub fn observer(&self, run: &Run) -> Box<dyn Fn(&str) + Send + Sync> {
        let store = Store::named(&run.state, &self.staged.store);
        let staged = self.staged.clone();
        let (log, spotter) = (run.log.clone(), Mutex::new(None));
        Box::new(move |text| {
            let mut spotter = lock(&spotter);
            let mut observe = || -> Result<()> {
                let made =
                    || Spotter::new(store.clone(), &staged).map_err(|error| format!("{error:#}"));
                let is_first = spotter.is_none();
                match spotter.get_or_insert_with(made) {
                    Ok(spotter) => spotter
                        .observe(log.run(), text)?
                        .iter()
                        .try_for_each(|seen| {
                            log.append(
                                "skill_activated",
                                &json!({ "skill": seen.name, "version": seen.version }),
                            )
                        }),
                    Err(error) if is_first => anyhow::bail!(error.clone()),
                    Err(_) => Ok(()),
                }
            };
            if let Err(error) = observe() {
                text::say(format_args!(
                    "cannot count the skills that this run uses: {error:#}"
                ));
            }
        })
    }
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
            run.log.append("skills_gated", &effort)?;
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
    let Some(record) = crashed.record(RECORD)? else {
        return Ok(());
    };
    let staged = record.body_as::<Staged>()?;
    let (state, id) = (crashed.state, crashed.log.run());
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

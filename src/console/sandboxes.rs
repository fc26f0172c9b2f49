//! Live sandboxes with their layers, and the last few that ended.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use super::Panel;
use crate::state::{RunId, State};
use crate::supervisor::status::Status;

const ENDED_SHOWN: usize = 4;
/// Observing a run reads all of `/proc`.
const OBSERVE_EVERY: Duration = Duration::from_secs(2);
/// The whole page waits for each run that is asked.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Sandboxes(HashMap<RunId, (Instant, Value)>);

/// The live runs, and then this many that have ended. Newest first.
pub fn recent_runs(state: &State, ended: usize) -> Result<(Vec<RunId>, Vec<RunId>)> {
    let mut marked = state.marked_names()?;
    let is_live = |run: &RunId| marked.extract_if(.., |name| *name == run.name).count() > 0;
    let (live, mut others): (_, Vec<_>) = state.runs()?.into_iter().rev().partition(is_live);
    others.truncate(ended);
    Ok((live, others))
}

impl Panel for Sandboxes {
    fn name(&self) -> &'static str {
        "sandboxes"
    }

    fn script(&self) -> &'static str {
        include_str!("page/sandboxes.js")
    }

    fn view(&mut self, state: &State) -> Result<Value> {
        let (live, ended) = recent_runs(state, ENDED_SHOWN)?;
        let mut known = std::mem::take(&mut self.0);
        let mut shown = Vec::new();
        for run in live.iter().chain(&ended) {
            let is_current = |(at, seen): &(Instant, Value)| {
                seen["state"] == "ended" || (live.contains(run) && at.elapsed() < OBSERVE_EVERY)
            };
            if let Some(found) = known
                .remove(run)
                .filter(is_current)
                .or_else(|| Some((Instant::now(), look(state, run)?)))
            {
                shown.push(found.1.clone());
                self.0.insert(run.clone(), found);
            }
        }
        Ok(shown.into())
    }
}

fn look(state: &State, run: &RunId) -> Option<Value> {
    let mut status = Status::of(state, run).ok()??;
    // One that is suspended or busy is shown without its layers.
    let _ = status.observe(state, PATIENCE);
    let mut shown = json!(status);
    shown["how"] = json!(status.end.map(|end| end.to_string()));
    Some(shown)
}

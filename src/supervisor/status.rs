//! The fifth stage: what a run is doing, or how it ended.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::control::{self, Request};
use super::record::{End, Start};
use crate::audit;
use crate::audit::Kind;
use crate::state::{Name, RunId, State};
use crate::text::OsText;

#[derive(Debug, Serialize)]
pub struct Status {
    pub name: Name,
    pub run: RunId,
    /// `GOVERNED`, or `UNGOVERNED` under `--unsandboxed`.
    pub status: &'static str,
    /// `running` or `ended`.
    pub state: &'static str,
    pub started_at: String,
    #[serde(flatten)]
    pub start: Start,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<String>,
    #[serde(flatten)]
    pub end: Option<End>,
    /// Where a detached run's output is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<OsText>,
    #[serde(flatten)]
    pub observed: Option<Observed>,
}

/// What a live run's supervisor sees when it is asked.
#[derive(Debug, Serialize, Deserialize)]
pub struct Observed {
    pub supervisor_pid: u32,
    pub pid: u32,
    pub command: Vec<OsText>,
    pub layers: Vec<Layer>,
    pub details: Map<String, Value>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Layer {
    pub name: String,
    pub active: bool,
    pub detail: String,
    pub notes: Vec<String>,
}

impl Status {
    /// From the log alone. `None` for a log that is not a run's, or a run that `rm` has removed.
    pub fn of(state: &State, run: &RunId) -> Result<Option<Self>> {
        let log = state.log_path(run);
        if state.removal_mark(run).exists() {
            return Ok(None);
        }
        let Some(first) = audit::first_record(&log)?.filter(|record| record.kind == Kind::Start)
        else {
            return Ok(None);
        };
        let last = audit::last_record(&log)?.filter(|record| record.kind == Kind::End);
        let start: Start = first.body_as()?;
        let is_running = last.is_none()
            && state
                .marker(&run.name)?
                .is_some_and(|marker| marker.contains(&run.to_string()));
        Ok(Some(Self {
            name: run.name.clone(),
            run: run.clone(),
            status: if start.governed {
                "GOVERNED"
            } else {
                "UNGOVERNED"
            },
            state: if is_running { "running" } else { "ended" },
            started_at: first.time,
            start,
            end: last.as_ref().map(audit::Record::body_as).transpose()?,
            ended_at: last.map(|record| record.time),
            output: Some(state.output_of(run))
                .filter(|output| output.exists())
                .map(Into::into),
            observed: None,
        }))
    }

    /// The latest run of each name, newest first. A log that cannot be read is `log verify`'s to report.
    pub fn list(state: &State) -> Result<Vec<Self>> {
        let mut seen = std::collections::HashSet::new();
        let latest = state
            .runs()?
            .into_iter()
            .rev()
            .filter(|run| seen.insert(run.name.clone()));
        Ok(latest
            .filter_map(|run| Self::of(state, &run).ok().flatten())
            .collect())
    }

    pub fn is_running(&self) -> bool {
        self.state == "running"
    }

    /// Asks a live run for its layers.
    pub fn observe(&mut self, state: &State, patience: Duration) -> Result<()> {
        if self.is_running() {
            self.observed = Some(control::ask(state, &self.name, &Request::Status, patience)?);
        }
        Ok(())
    }
}

//! The logs of past and present runs: `runs/ID.jsonl`.

use std::fmt;
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Name, State, files};

/// Its length is the number of runs since the last pruning.
const COUNTER: &str = "run-count";
const PRUNED_EVERY: u64 = 50;

/// `20270102T140426.123456Z-calm-otter`: sorts by the time at which the run started.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct RunId {
    started: String,
    pub name: Name,
}

/// The time, as it starts a run's id.
pub(super) fn now() -> String {
    humantime::format_rfc3339_micros(SystemTime::now())
        .to_string()
        .replace(['-', ':'], "")
}

impl RunId {
    pub fn new(name: Name) -> Self {
        Self {
            started: now(),
            name,
        }
    }

    /// How long ago it started.
    pub fn age(&self) -> Duration {
        let age = self.started_at().and_then(|started| started.elapsed().ok());
        age.unwrap_or_default()
    }

    pub fn started_at(&self) -> Option<SystemTime> {
        let part = |range| {
            self.started
                .get::<std::ops::Range<usize>>(range)
                .unwrap_or_default()
        };
        let time = format!(
            "{}-{}-{}:{}:{}Z",
            part(0..4),
            part(4..6),
            part(6..11),
            part(11..13),
            part(13..22)
        );
        humantime::parse_rfc3339(&time).ok()
    }
}

impl FromStr for RunId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (started, name) = text.split_once('-').context("not the id of a run")?;
        let is_time = started.ends_with('Z')
            && started
                .bytes()
                .all(|b| b.is_ascii_digit() || b"T.Z".contains(&b));
        ensure!(is_time, "not the id of a run");
        Ok(Self {
            started: started.into(),
            name: name.parse()?,
        })
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.started, self.name)
    }
}

crate::text::stored_as_text!(RunId);

impl State {
    pub fn log_path(&self, run: &RunId) -> PathBuf {
        self.root.join(format!("runs/{run}.jsonl"))
    }

    /// Every run that has a log, oldest first.
    pub fn runs(&self) -> Result<Vec<RunId>> {
        let names = files::names_in(&self.root.join("runs"))?;
        let mut runs: Vec<RunId> = names
            .iter()
            .filter_map(|name| name.strip_suffix(".jsonl")?.parse().ok())
            .collect();
        runs.sort_unstable();
        Ok(runs)
    }

    /// The newest run with this name, or the run with this id.
    pub fn find_run(&self, name_or_id: &str) -> Result<RunId> {
        let id = name_or_id.parse::<RunId>().ok();
        let found = self
            .runs()?
            .into_iter()
            .rfind(|run| run.name.as_str() == name_or_id || Some(run) == id.as_ref());
        found.with_context(|| {
            format!("no sandbox is named {name_or_id:?}; `nemogate status` lists them")
        })
    }

    /// Exempts a log from pruning, for as long as a receipt, a skill or a held change refers to it.
    pub fn keep_run(&self, run: &RunId) -> Result<()> {
        files::create_once(&self.pin_of(run), b"")
    }

    pub fn pin_of(&self, run: &RunId) -> PathBuf {
        self.root.join(format!("kept/{run}"))
    }

    /// Oldest first.
    pub fn kept_runs(&self) -> Result<Vec<RunId>> {
        let names = files::names_in(&self.root.join("kept"))?;
        let mut runs: Vec<RunId> = names.iter().filter_map(|run| run.parse().ok()).collect();
        runs.sort_unstable();
        Ok(runs)
    }

    /// Counts a run, and tells whether pruning is due, as it is for every [`PRUNED_EVERY`]th.
    pub fn count_run(&self) -> Result<bool> {
        // Appending is atomic, so the length of this file is a counter that needs no lock.
        let mut counter = files::private()
            .append(true)
            .create(true)
            .open(self.root.join(COUNTER))?;
        counter.write_all(b".")?;
        let is_due = counter.stream_position()? >= PRUNED_EVERY;
        if is_due {
            counter.set_len(0)?;
        }
        Ok(is_due)
    }

    /// Has the next run that is counted start the pruning. If this fails, a later one does.
    pub fn make_pruning_due(&self) {
        let counter = files::private().create(true).open(self.root.join(COUNTER));
        let _ = counter.and_then(|counter| counter.set_len(PRUNED_EVERY));
    }
}

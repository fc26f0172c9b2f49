//! The logs of past and present runs: `runs/ID.jsonl`.

use std::fmt;
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Name, State, files};

/// How many logs are kept, besides those of live runs and those marked with [`State::keep_run`].
const KEPT_RUNS: usize = 1000;
const PRUNED_EVERY: u64 = 50;

/// `20270102T140426.123456Z-calm-otter`: sorts by the time at which the run started.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct RunId {
    started: String,
    pub name: Name,
}

impl RunId {
    pub fn new(name: Name) -> Self {
        Self {
            started: humantime::format_rfc3339_micros(SystemTime::now())
                .to_string()
                .replace(['-', ':'], ""),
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

    /// Exempts a log from pruning, because something that lasts refers to it.
    pub fn keep_run(&self, run: &RunId) -> Result<()> {
        files::create_once(&self.root.join(format!("kept/{run}")), b"")
    }

    /// Counts a run, and prunes for every [`PRUNED_EVERY`]th: listing the logs takes a twentieth of a launch.
    /// Tells whether it has, so that the caller can prune the rest.
    pub fn count_run(&self) -> Result<bool> {
        // Appending is atomic, so the length of this file is a counter that needs no lock.
        let mut counter = files::private()
            .append(true)
            .create(true)
            .open(self.root.join("run-count"))?;
        counter.write_all(b".")?;
        let is_due = counter.stream_position()?.is_multiple_of(PRUNED_EVERY);
        if is_due {
            self.prune_runs()?;
        }
        Ok(is_due)
    }

    /// Deletes the oldest logs beyond [`KEPT_RUNS`].
    fn prune_runs(&self) -> Result<()> {
        let mut logs = files::names_in(&self.root.join("runs"))?;
        if logs.len() <= KEPT_RUNS {
            return Ok(());
        }
        let mut kept = files::names_in(&self.root.join("kept"))?;
        kept.sort_unstable();
        logs.retain(|log| {
            log.strip_suffix(".jsonl")
                .is_some_and(|id| kept.binary_search_by_key(&id, String::as_str).is_err())
        });
        let surplus = logs.len().saturating_sub(KEPT_RUNS);
        if surplus == 0 {
            return Ok(());
        }
        let (oldest, ..) = logs.select_nth_unstable(surplus);
        for run in oldest
            .iter()
            .filter_map(|log| log.strip_suffix(".jsonl")?.parse::<RunId>().ok())
        {
            if !self.is_unfinished(&run) {
                files::remove_tree(&self.leftovers_of(&run))?;
                for file in [
                    self.output_of(&run),
                    self.removal_mark(&run),
                    self.log_path(&run),
                ] {
                    files::if_present(std::fs::remove_file(file))?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pruning_drops_the_oldest_but_not_kept_or_live_runs() {
        let home = tempfile::tempdir().unwrap();
        let state = State::under(home.path());
        state.folder("runs").unwrap();
        let runs: Vec<RunId> = (0..KEPT_RUNS + 4)
            .map(|n| format!("{n:08}T0Z-run{n}").parse().unwrap())
            .collect();
        runs.iter()
            .for_each(|run| std::fs::write(state.log_path(run), "").unwrap());
        state.keep_run(&runs[0]).unwrap();
        let live = state.claim(&runs[1].name).unwrap().unwrap();
        live.write_marker(&runs[1].to_string()).unwrap();

        (1..PRUNED_EVERY).for_each(|_| assert!(!state.count_run().unwrap()));
        assert_eq!(state.runs().unwrap(), runs);
        state.count_run().unwrap();

        assert_eq!(state.runs().unwrap(), [&runs[..2], &runs[4..]].concat());
    }
}

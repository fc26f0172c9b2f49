//! Finishes what a run left undone when its supervisor was killed. Every command does this first.

use anyhow::{Context, Result};

use super::record::{End, Ended, Start};
use crate::audit::{self, Kind, Log, Record};
use crate::gate::taint;
use crate::state::{Live, Name, State};

/// What can still be known of a run whose supervisor was killed.
pub struct Crashed<'a> {
    pub state: &'a State,
    pub log: &'a Log,
    pub start: Option<Start>,
    intact: bool,
}

impl Crashed<'_> {
    /// Its first record of this kind.
    pub fn record(&self, kind: Kind) -> Result<Option<Record>> {
        let records = audit::records(&self.state.log_path(self.log.run()))?;
        Ok(records
            .map_while(Result::ok)
            .find(|record| record.kind == kind))
    }

    /// Why it was tainted, or may have been.
    pub fn taint(&self) -> Option<String> {
        let find = || {
            if let Some(record) = self.record(Kind::Taint)? {
                return Ok(Some(record.text("reason").unwrap_or_default().into()));
            }
            let start = self
                .start
                .as_ref()
                .filter(|_| self.intact)
                .context("its log is damaged")?;
            let mark = start
                .lasting
                .iter()
                .find_map(|folder| taint::mark_on(self.state, folder).transpose());
            anyhow::Ok(mark.transpose()?.map(|mark| mark.as_reason()))
        };
        find().unwrap_or_else(|error| Some(format!("its taint is unknown: {error:#}")))
    }
}

/// One that cannot be finished does not keep the others waiting.
pub fn finish_crashed_runs(state: &State) -> Result<()> {
    let finish_if_crashed = |name: &Name| {
        // An empty marker belongs to a run that is about to lock it, or that never began.
        let has_crashed =
            !state.is_live(name)? && state.marker(name)?.is_some_and(|marker| !marker.is_empty());
        if has_crashed && let Some(live) = state.claim(name)? {
            finish(state, live)
                .with_context(|| format!("cannot clean up after {name}, which crashed"))?;
        }
        Ok(())
    };
    let results: Vec<Result<()>> = state
        .marked_names()?
        .iter()
        .map(finish_if_crashed)
        .collect();
    results.into_iter().collect()
}

pub(super) fn finish(state: &State, live: Live) -> Result<()> {
    let Some((log, intact)) = Log::resume(state, live)? else {
        return Ok(());
    };
    let first = audit::first_record(&state.log_path(log.run()))
        .ok()
        .flatten()
        .filter(|record| record.kind == Kind::Start);
    let crashed = Crashed {
        state,
        log: &log,
        intact,
        start: first.and_then(|record| record.body_as().ok()),
    };
    if let Some(start) = &crashed.start {
        for cgroup in start
            .cgroups
            .iter()
            .filter(|folder| folder.starts_with("/sys/fs/cgroup"))
        {
            let _ = std::fs::remove_dir(cgroup);
        }
    }
    super::workspace::finish_after_crash(&crashed)?;
    super::home::finish_after_crash(&crashed)?;
    super::skills::finish_after_crash(&crashed)?;
    super::actions::finish_after_crash(state, &log, intact)?;
    log.close(&End {
        ended: Ended::Crashed,
        exit_code: None,
        reason: None,
        intact: Some(intact),
    })
}

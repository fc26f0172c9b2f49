//! Finishes what a run left undone when its supervisor was killed. Every command does this first.

use anyhow::{Context, Result};

use super::record::{End, Ended, START, Start};
use crate::audit::{self, Log};
use crate::state::{Live, State};

pub fn finish_crashed_runs(state: &State) -> Result<()> {
    for name in state.marked_names()? {
        // An empty marker belongs to a run that is about to lock it, or that never began.
        let has_crashed = !state.is_live(&name)? && state.marker(&name)?.is_some_and(|marker| !marker.is_empty());
        if has_crashed && let Some(live) = state.claim(&name)? {
            finish(state, live).with_context(|| format!("cannot clean up after {name}, which crashed"))?;
        }
    }
    Ok(())
}

pub(super) fn finish(state: &State, live: Live) -> Result<()> {
    let Some((log, intact)) = Log::resume(state, live)? else { return Ok(()) };
    let first = audit::first_record(&state.log_path(log.run())).ok().flatten().filter(|record| record.kind == START);
    if let Some(start) = first.and_then(|record| record.body_as::<Start>().ok()) {
        for cgroup in start.cgroups.iter().filter(|folder| folder.starts_with("/sys/fs/cgroup")) {
            let _ = std::fs::remove_dir(cgroup);
        }
    }
    super::guard::finish_after_crash(state, &log)?;
    log.close(&End { ended: Ended::Crashed, exit_code: None, reason: None, intact: Some(intact) })
}

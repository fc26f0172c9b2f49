//! Dropping the logs and output of ended runs, by number, age and size.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::usage::bytes_in;
use crate::audit::Kind;
use crate::state::{RunId, State, files};
use crate::workspace::held::Held;
use crate::workspace::review::Review;
use crate::{audit, skills};

const MOST_RUNS: usize = 1000;
const KEPT_FOR: Duration = Duration::from_secs(90 * 24 * 3600);
/// With their output, and what was rescued from their homes.
const MOST_BYTES: u64 = 256 << 20;
/// So many of the last to end stay, however old and large.
const ALWAYS_KEPT: usize = 3;

pub fn prune(state: &State) -> Result<()> {
    let pinned = pinned_runs(state)?;
    let mut ended: Vec<(SystemTime, RunId)> = Vec::new();
    for run in state.runs()? {
        if !state.is_unfinished(&run)
            && let Some(log) = files::if_present(state.log_path(&run).metadata())?
        {
            ended.push((log.modified()?, run));
        }
    }
    ended.sort_unstable();
    let mut count = 0;
    let mut bytes = 0;
    let mut names = BTreeSet::new();
    for (rank, (time, run)) in ended.iter().rev().enumerate() {
        // `status` knows a sandbox by its last log.
        let is_last_of_a_home = names.insert(&run.name) && state.home_of(&run.name).exists();
        let mut parts = vec![state.leftovers_of(run), state.output_of(run)];
        let keeps_log = pinned.contains(run) || is_last_of_a_home;
        if !keeps_log {
            parts.extend([
                state.log_path(run),
                state.removal_mark(run),
                state.damage_mark(run),
            ]);
        }
        let size: u64 = parts.iter().map(|part| bytes_in(part)).sum();
        let fits = count < MOST_RUNS
            && bytes + size <= MOST_BYTES
            && time.elapsed().unwrap_or_default() <= KEPT_FOR;
        if fits {
            count += usize::from(!keeps_log);
            bytes += size;
        } else if rank >= ALWAYS_KEPT {
            parts.iter().try_for_each(|part| files::remove_tree(part))?;
        }
    }
    Ok(())
}

/// The runs to which something that lasts refers. Pins whose reason has gone are taken out.
fn pinned_runs(state: &State) -> Result<BTreeSet<RunId>> {
    let mut pinned: BTreeSet<RunId> = Held::runs(state)?.into_iter().collect();
    pinned.extend(Review::all(state)?.iter().map(Review::run).cloned());
    let with_skills = skills::proposing_runs(state);
    for run in state.kept_runs()? {
        let pin = state.pin_of(&run);
        let is_needed = pinned.contains(&run)
            || state.is_unfinished(&run)
            || pin.metadata().is_ok_and(|pin| pin.len() > 0)
            || with_skills.as_ref().is_none_or(|runs| runs.contains(&run));
        if is_needed {
            pinned.insert(run);
        } else if may_have_receipts(&state.log_path(&run)) {
            // Any content saves reading the log again.
            files::write(&pin, b"receipts\n")?;
            pinned.insert(run);
        } else {
            files::remove_tree(&pin)?;
        }
    }
    Ok(pinned)
}

/// Apart from the last, only the records of actions are signed.
fn may_have_receipts(log: &Path) -> bool {
    let Ok(mut records) = audit::records(log) else {
        return log.try_exists().unwrap_or(true);
    };
    records.any(|record| match record {
        Ok(record) => record.kind != Kind::End && record.body.contains_key("sig"),
        Err(_) => true,
    })
}

//! Finding the logs that cannot be read. Whether one is genuine is for `verify` to say.

use std::path::Path;

use anyhow::Result;

use super::{Kind, Lines, Record, key};
use crate::state::damage::{Checkup, Damaged, OtherVersion};
use crate::state::{RunId, State, files};

pub fn check(checkup: &mut Checkup) {
    let state = checkup.state;
    key::check(checkup);
    for path in checkup.paths_in(&state.root.join("runs")) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let run = name.strip_suffix(".jsonl").and_then(|id| id.parse().ok());
        let Some(run) = run.filter(|run| !state.damage_mark(run).exists()) else {
            continue;
        };
        let cost = "its unreadable records are lost, and it cannot be verified";
        checkup.examine(&path, read(state, &run), cost, || set_aside(state, &run));
    }
}

fn read(state: &State, run: &RunId) -> Result<()> {
    if state.is_unfinished(run) && state.is_live(&run.name)? {
        return Ok(());
    }
    let may_lack_its_end = state.is_unfinished(run);
    let path = state.log_path(run);
    let found = count(&path)?;
    if found.unreadable > 0 || !(found.has_end || may_lack_its_end) {
        return Err(Damaged(path).into());
    }
    Ok(())
}

#[derive(Default)]
struct Count {
    readable: usize,
    unreadable: usize,
    has_end: bool,
}

fn count(log: &Path) -> Result<Count> {
    let mut lines = Lines::open(log)?;
    let mut count = Count::default();
    while let Some(line) = lines.next_whole().transpose() {
        match line.and_then(Record::parse) {
            Ok(record) => {
                count.readable += 1;
                count.has_end = record.kind == Kind::End;
            }
            Err(error) if error.is::<OtherVersion>() || error.is::<std::io::Error>() => {
                return Err(error);
            }
            Err(_) => count.unreadable += 1,
        }
    }
    Ok(count)
}

/// A log that still has records stays in place too: it may hold receipts, and `log verify` goes on failing it.
fn set_aside(state: &State, run: &RunId) -> Result<()> {
    let path = state.log_path(run);
    if count(&path)?.readable == 0 {
        return state.set_aside(&path);
    }
    state.copy_aside(&path)?;
    files::write(&state.damage_mark(run), b"")
}

//! Deletes what is kept for a sandbox that has ended. Its logs stay.

use anyhow::{Context, Result, ensure};

use super::status::Status;
use crate::state::{Name, RunId, State, files};
use crate::workspace::release::Pending;

#[derive(Clone, Copy, PartialEq)]
pub enum Snapshots {
    Keep,
    Delete,
}

pub fn remove(state: &State, name: &Name, snapshots: Snapshots) -> Result<()> {
    let live = state
        .claim(name)?
        .with_context(|| format!("{name} is running; `nemogate stop {name}` ends it"))?;
    if !live.read_marker()?.is_empty() {
        // Its last run could not be finished, as when it filled the disk. This needs no free space.
        let outputs = removable_runs(state, name)?
            .into_iter()
            .map(|run| state.output_of(&run));
        for output in outputs {
            files::if_present(std::fs::remove_file(output))?;
        }
        files::remove_tree(&state.home_of(name)).and(files::remove_tree(&state.caches_of(name)))?;
        return super::recovery::finish(state, live).and_then(|()| remove(state, name, snapshots));
    }
    let removed = remove_claimed(state, name, snapshots);
    live.release().and(removed)
}

fn removable_runs(state: &State, name: &Name) -> Result<Vec<RunId>> {
    let runs: Vec<_> = state
        .runs()?
        .into_iter()
        .filter(|run| run.name == *name && !state.removal_mark(run).exists())
        .collect();
    let home = state.home_of(name);
    ensure!(
        !runs.is_empty() || home.exists() || state.snapshots_of(name).exists(),
        "no sandbox is named {name}; `nemogate status` lists them"
    );
    let is_holding = !Pending::named(state, name.as_str())?.is_empty();
    ensure!(
        !is_holding,
        "{name} has changes that are held for you; deal with them first: nemogate changes {name}"
    );
    refuse_shared_home(state, name).map(|()| runs)
}

fn remove_claimed(state: &State, name: &Name, snapshots: Snapshots) -> Result<()> {
    let (runs, home) = (removable_runs(state, name)?, state.home_of(name));
    let real_home = crate::resolve::resolve(&home)?.real;
    // Renamed first, so that an interruption leaves the home whole or gone.
    let doomed = state.root.join("trash").join(name.as_str());
    files::remove_tree(&doomed)?;
    if state.folder("trash").is_err() || std::fs::rename(&home, &doomed).is_err() {
        // On a full disk there may be no room for its new name.
        files::remove_tree(&home)?;
    }
    crate::gate::taint::forget(state, &real_home)?;
    crate::workspace::memory::forget(state, &real_home)?;
    files::remove_tree(&state.notes_on_home(&real_home))?;
    for run in &runs {
        std::fs::write(state.removal_mark(run), "")?;
        files::if_present(std::fs::remove_file(state.output_of(run)))?;
        files::remove_tree(&state.leftovers_of(run))?;
    }
    if snapshots == Snapshots::Delete {
        let count = crate::snapshot::list(state, name)?.len();
        files::remove_tree(&state.snapshots_of(name))?;
        if count > 0 {
            let deleted = crate::text::counted(count, "snapshot");
            crate::text::say(format_args!("deleted {name}, with {deleted}"));
        }
    }
    files::remove_tree(&doomed).and(files::remove_tree(&state.caches_of(name)))
}

/// The home of a profile and a repository is shared by runs with other names.
pub fn refuse_shared_home(state: &State, name: &Name) -> Result<()> {
    let user = Status::list(state)?
        .into_iter()
        .find(|status| status.is_running() && status.start.home.as_ref() == Some(name));
    ensure!(user.is_none(), "{name} is the home of a running sandbox");
    Ok(())
}

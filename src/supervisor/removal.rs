//! Deletes what is kept for a sandbox that has ended. Its logs stay.

use anyhow::{Context, Result, ensure};

use super::status::Status;
use crate::staging::Held;
use crate::state::{Name, State, files};

pub fn remove(state: &State, name: &Name) -> Result<()> {
    let live = state.claim(name)?.with_context(|| format!("{name} is running; `nemogate stop {name}` ends it"))?;
    let removed = remove_claimed(state, name);
    live.release().and(removed)
}

fn remove_claimed(state: &State, name: &Name) -> Result<()> {
    let runs: Vec<_> =
        state.runs()?.into_iter().filter(|run| run.name == *name && !state.removal_mark(run).exists()).collect();
    let home = state.home_of(name);
    ensure!(!runs.is_empty() || home.exists(), "no sandbox is named {name}; `nemogate status` lists them");
    let is_holding = runs.iter().any(|run| Held::folder(state, run).exists());
    ensure!(!is_holding, "{name} has changes that are held for you; deal with them first: nemogate changes {name}");
    refuse_shared_home(state, name)?;
    let real_home = crate::plan::resolve::resolve(&home)?.real;
    // Renamed first, so that an interruption leaves the home whole or gone.
    let doomed = state.folder("trash")?.join(name.as_str());
    files::remove_tree(&doomed)?;
    files::if_present(std::fs::rename(&home, &doomed))?;
    crate::gate::taint::forget(state, &real_home)?;
    files::remove_tree(&crate::plan::guard::Memory::folder(state, &real_home))?;
    for run in &runs {
        std::fs::write(state.removal_mark(run), "")?;
        files::if_present(std::fs::remove_file(state.output_of(run)))?;
    }
    files::remove_tree(&doomed).and(files::remove_tree(&state.caches_of(name)))
}

/// The home of a profile and a repository is shared by runs with other names.
pub fn refuse_shared_home(state: &State, name: &Name) -> Result<()> {
    let user =
        Status::list(state)?.into_iter().find(|status| status.is_running() && status.start.home.as_ref() == Some(name));
    ensure!(user.is_none(), "{name} is the home of a running sandbox");
    Ok(())
}

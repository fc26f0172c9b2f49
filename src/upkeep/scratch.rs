//! Removing the work in progress of commands that were killed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use crate::state::{Name, RunId, State, files};

/// No command needs a nameless scratch file for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);
/// A run makes some of its files a moment before its log.
const STARTED_AFTER: Duration = Duration::from_secs(60);

pub fn prune(state: &State) -> Result<()> {
    let at = |name: &str| state.root.join(name);
    let mut nameless = paths_in(&at("scratch"))?;
    nameless.extend(paths_in(&at("held/.discarded"))?);
    let mut with_drafts = vec![at(""), at("kept"), at("logins"), at("blueprints")];
    for parent in ["checkouts", "held", "skills", "tainted", "workspaces"] {
        with_drafts.extend(paths_in(&at(parent))?);
    }
    for folder in with_drafts.iter().filter(|folder| folder.is_dir()) {
        let drafts = paths_in(folder)?.into_iter();
        nameless.extend(drafts.filter(|path| name_of(path).starts_with(".new-")));
    }
    for folder in paths_in(&at("transactions"))? {
        if crate::workspace::transaction::never_began(&folder) {
            nameless.push(folder);
        }
    }
    nameless.extend(notes_without_a_home(state)?);
    for path in nameless {
        if files::unchanged_for(&path).is_some_and(|idle| idle > ABANDONED_AFTER) {
            files::remove_tree(&path)?;
        }
    }
    files::remove_tree(&state.pruners_trash())?;
    prune_by_run(state)?;
    prune_by_name(state)
}

/// Version 0.1.0 kept such notes for every workspace too.
fn notes_without_a_home(state: &State) -> Result<Vec<PathBuf>> {
    let mut notes = paths_in(&state.root.join("workspaces"))?;
    for home in paths_in(&state.root.join("homes"))? {
        let own = state.notes_on_home(&crate::resolve::resolve(&home)?.real);
        notes.retain(|path| *path != own);
    }
    Ok(notes)
}

fn prune_by_run(state: &State) -> Result<()> {
    let has_ended = |run: &RunId| run.age() > STARTED_AFTER && !state.is_unfinished(run);
    let run_of = |path: &Path| name_of(path).parse::<RunId>().ok().filter(has_ended);
    for path in paths_in(&state.root.join("actions/work"))? {
        if run_of(&path).is_some() {
            files::remove_tree(&path)?;
        }
    }
    // These go with their log. Staged skills outlast a run only if its crash could not be dealt with.
    let mut attached = paths_in(&state.root.join("leftovers"))?;
    for store in paths_in(&state.skill_store(""))? {
        if store.is_dir() {
            attached.extend(paths_in(&store.join("staged"))?);
        }
    }
    let has_no_log = |run: RunId| !state.log_path(&run).exists();
    for path in attached {
        if run_of(&path).is_some_and(has_no_log) {
            files::remove_tree(&path)?;
        }
    }
    for path in paths_in(&state.root.join("runs"))? {
        if path.extension().is_some_and(|ending| ending != "jsonl")
            && run_of(&path.with_extension("")).is_some_and(has_no_log)
        {
            files::remove_tree(&path)?;
        }
    }
    Ok(())
}

/// Only the holder of a name uses these. They are moved while the name is held, and removed after.
fn prune_by_name(state: &State) -> Result<()> {
    for parent in ["drafts", "trash", "reviews"] {
        for path in paths_in(&state.root.join(parent))? {
            let Ok(name) = name_of(&path).parse::<Name>() else {
                continue;
            };
            let is_in_use = || parent == "reviews" && crate::workspace::review::has_record(&path);
            if is_in_use() {
                continue;
            }
            if let Ok(_claim) = state.claim_for_a_moment(&name)
                && !is_in_use()
            {
                state.move_to_trash(&path)?;
            }
        }
    }
    // Every command looks at every marker. Letting go of an empty one removes it.
    for name in state.marked_names()? {
        if state.marker(&name)?.is_some_and(|marker| marker.is_empty()) && !state.is_live(&name)? {
            drop(state.claim_for_a_moment(&name));
        }
    }
    files::remove_tree(&state.pruners_trash())
}

fn paths_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let names = files::names_in(folder)?;
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

fn name_of(path: &Path) -> &str {
    let name = path.file_name().and_then(|name| name.to_str());
    name.unwrap_or_default()
}

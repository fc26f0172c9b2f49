//! The operator's answer to held changes.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::baseline::Known;
use super::shelf::Shelf;
use crate::plan::git::Index;
use crate::plan::guard::rules::tool_settings;
use crate::plan::guard::{Role, instructions};
use crate::staging::{self, Applied, Change, Held, Outcome, Tree};
use crate::state::{Name, State};

#[derive(Default)]
pub struct Choice {
    /// Files and folders, as `changes` lists them or absolute. None means all.
    pub paths: Vec<PathBuf>,
    pub protected: bool,
    pub force: bool,
}

impl Choice {
    pub fn includes(&self, change: &Change) -> bool {
        self.paths.is_empty() || self.paths.iter().any(|path| change.is_under(path))
    }

    /// Naming a folder is no yes to the protected files in it.
    fn approves(&self, change: &Change) -> bool {
        !change.held_back
            || self.protected
            || self
                .paths
                .iter()
                .any(|path| change.host_path() == change.root.join(path))
    }
}

pub enum Fate {
    Applied,
    HeldBack,
    /// A later version of the path was applied instead.
    Earlier,
    Conflict,
    Failed(String),
}

pub fn counted(changes: usize) -> String {
    crate::text::counted(changes, "change")
}

/// A line on what the runs with this name are holding, if anything.
pub fn reminder(state: &State, name: &Name) -> Result<Option<String>> {
    let mut paths = BTreeSet::new();
    for held in Held::all(state)?
        .iter()
        .filter(|held| held.run.name == *name)
    {
        paths.extend(held.changes()?.iter().map(Change::host_path));
    }
    Ok((!paths.is_empty()).then(|| {
        format!(
            "{}; see them with: nemogate changes {name} diff",
            counted(paths.len())
        )
    }))
}

/// Each change with whether it is the last to its path, without exact repeats.
pub fn versions(held: &Held) -> Result<Vec<(Change, bool)>> {
    let mut later: HashMap<PathBuf, Vec<Change>> = HashMap::new();
    let content = |change: &Change| {
        change
            .after
            .as_ref()
            .map(|after| held.tree().node(after).ok())
    };
    let mut versions = Vec::new();
    for change in held.changes()?.into_iter().rev() {
        let later = later.entry(change.host_path()).or_default();
        if later
            .last()
            .is_none_or(|next| content(next) != content(&change))
        {
            versions.push((change.clone(), later.is_empty()));
            later.push(change);
        }
    }
    versions.reverse();
    versions
        .sort_by(|(one, _), (other, _)| (&one.root, &one.path).cmp(&(&other.root, &other.path)));
    Ok(versions)
}

fn refuse_while_running(state: &State, held: &Held) -> Result<()> {
    let name = &held.run.name;
    let is_running = state.is_live(name)?
        && state
            .marker(name)?
            .is_some_and(|marker| marker.contains(&held.run.to_string()));
    ensure!(
        !is_running,
        "{name} is still running; wait for it, or end it with `nemogate stop {name}`"
    );
    Ok(())
}

/// Applies what is chosen, and keeps the rest held. Tells what became of each chosen change.
pub fn apply(state: &State, held: Held, choice: &Choice) -> Result<Vec<(Change, Fate)>> {
    refuse_while_running(state, &held)?;
    let _turn = held.lock()?;
    let mut versions = versions(&held)?;
    versions
        .iter_mut()
        .for_each(|(change, _)| follow_refresh(change));
    let is_due = |(change, is_last): &&(Change, bool)| {
        *is_last && choice.includes(change) && choice.approves(change)
    };
    let due: Vec<&Change> = versions
        .iter()
        .filter(is_due)
        .map(|(change, _)| change)
        .collect();
    // A run that is watching the same workspace must not take these for plants.
    let roots: BTreeSet<&Path> = due
        .iter()
        .filter(|change| change.reason.is_some())
        .map(|change| &*change.root)
        .collect();
    let turns = roots
        .iter()
        .map(|root| Shelf::of(state, root).lock())
        .collect::<Result<Vec<_>>>()?;
    let applied = staging::apply(held.tree(), &due, choice.force)?;
    roots
        .iter()
        .try_for_each(|root| note_approval(state, root, &applied))?;
    drop(turns);

    let mut outcomes: HashMap<PathBuf, Outcome> = applied
        .into_iter()
        .map(|done| (done.change.host_path(), done.outcome))
        .collect();
    let (mut fates, mut remaining) = (Vec::new(), Vec::new());
    for (change, is_last) in versions {
        let fate = match is_last.then(|| outcomes.remove(&change.host_path())) {
            None => Fate::Earlier,
            Some(None) => Fate::HeldBack,
            Some(Some(Outcome::Done(_))) => Fate::Applied,
            Some(Some(Outcome::Conflict)) => Fate::Conflict,
            Some(Some(Outcome::Failed(error))) => Fate::Failed(error),
        };
        remaining.extend((!matches!(fate, Fate::Applied)).then(|| change.clone()));
        fates.extend(choice.includes(&change).then_some((change, fate)));
    }
    held.keep_only(&remaining)?;
    Ok(fates)
}

/// Takes the host's git index as the base, if it has been rewritten but stages what it did.
fn follow_refresh(change: &mut Change) {
    let Some(host) = change
        .essence
        .and_then(|_| Tree::open_resolved(&change.root).ok())
    else {
        return;
    };
    if let (Ok(node), Ok(Some(index))) = (host.node(&change.path), host.file(&change.path))
        && Index::essence(&index) == change.essence
    {
        change.before = node;
    }
}

fn note_approval(state: &State, root: &Path, applied: &[Applied]) -> Result<()> {
    let (tree, mut versions) = (Tree::open_resolved(root)?, Vec::new());
    for Applied { change, outcome } in applied
        .iter()
        .filter(|done| *done.change.root == *root && done.change.reason.is_some())
    {
        let Outcome::Done(written) = outcome else {
            continue;
        };
        let is_config = ["config", "config.worktree"]
            .iter()
            .any(|name| change.path.ends_with(name))
            && tool_settings(&change.path).is_none();
        let role = match change.reason.as_deref() {
            Some(instructions::REASON) => Role::Instructions,
            _ if is_config => Role::GitConfig,
            _ => Role::Settings,
        };
        let known = Known::read(&tree, &change.path, role, None)?;
        // What a running sandbox has written over it since has no approval.
        if known.as_ref().map(|known| &known.node) == written.as_ref() {
            versions.push((change.path.clone(), known));
        }
    }
    Shelf::of(state, root).rule(&tree, 0, versions)
}

/// Drops what is chosen, and tells how many changes that was.
pub fn discard(state: &State, held: Held, choice: &Choice) -> Result<usize> {
    refuse_while_running(state, &held)?;
    let _turn = held.lock()?;
    let changes = versions(&held)?.into_iter().map(|(change, _)| change);
    let (dropped, remaining): (Vec<_>, Vec<_>) =
        changes.partition(|change| choice.includes(change));
    held.keep_only(&remaining)?;
    Ok(dropped.len())
}

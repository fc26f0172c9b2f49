//! Which repositories a persistent home has been given to.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::audit;
use crate::resolve::resolve;
use crate::state::damage::{Checkup, is_damaged};
use crate::state::{Name, RepositoryId, State, files};
use crate::text::OsText;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Owners {
    repositories: Vec<RepositoryId>,
}

/// A run has named a home that so far belongs to other repositories.
#[derive(Debug)]
pub struct ForeignHome {
    pub name: Name,
    pub owner: RepositoryId,
    pub wanted_by: RepositoryId,
}

impl fmt::Display for ForeignHome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, owner, .. } = self;
        write!(
            f,
            "the home of {name} belongs to {owner}, and may hold its code, memory and logins\n  \
             use another name:       --name {name}-2\n  \
             or use it here too:     --share-home\n  \
             or delete it first:     nemogate rm {name}"
        )
    }
}

impl std::error::Error for ForeignHome {}

/// Fails with [`ForeignHome`] if the home is not this repository's to use.
pub fn check(state: &State, name: &Name, repository: &RepositoryId) -> Result<()> {
    let home = resolve(&state.home_of(name))?;
    if !home.exists {
        return Ok(());
    }
    let owners = of(state, name, &home.real)?;
    match owners.first() {
        Some(owner) if repository.find_in(owners.iter()).is_none() => Err(ForeignHome {
            name: name.clone(),
            owner: owner.clone(),
            wanted_by: repository.clone(),
        }
        .into()),
        _ => Ok(()),
    }
}

/// The repositories of the home with this name, whose real path is `home`.
pub fn of(state: &State, name: &Name, home: &Path) -> Result<Vec<RepositoryId>> {
    stored(state, name, home)?.map_or_else(|| logged(state, name), Ok)
}

/// Gives the home to this repository too.
pub fn add(state: &State, name: &Name, home: &Path, repository: &RepositoryId) -> Result<()> {
    let mut repositories = match stored(state, name, home)? {
        Some(owners) if owners.contains(repository) => return Ok(()),
        Some(owners) => owners,
        None => logged(state, name)?,
    };
    repositories.retain(|owner| owner.path != repository.path);
    repositories.push(repository.clone());
    files::make_private_folder(&state.notes_on_home(home))?;
    files::store(&file(state, home), FORMAT_VERSION, &Owners { repositories })
}

fn file(state: &State, home: &Path) -> PathBuf {
    state.notes_on_home(home).join("repositories.json")
}

fn load(state: &State, home: &Path) -> Result<Option<Owners>> {
    files::load(&file(state, home), FORMAT_VERSION)
}

/// A damaged list is made again from the logs. If they say nothing, the home is nobody's to take unasked.
fn stored(state: &State, name: &Name, home: &Path) -> Result<Option<Vec<RepositoryId>>> {
    let read = load(state, home);
    if !is_damaged(&read) {
        return Ok(read?.map(|owners| owners.repositories));
    }
    let mut repositories = logged(state, name)?;
    if repositories.is_empty() {
        repositories.push(RepositoryId::unknown());
    }
    let owners = Owners { repositories };
    state.copy_aside(&file(state, home))?;
    files::store(&file(state, home), FORMAT_VERSION, &owners)?;
    Ok(Some(owners.repositories))
}

/// Every persistent home, with its real path.
fn homes(state: &State) -> Result<Vec<(Name, PathBuf)>> {
    let mut homes = Vec::new();
    for name in files::names_in(&state.root.join("homes"))? {
        if let Ok(name) = name.parse() {
            let home = resolve(&state.home_of(&name))?.real;
            homes.push((name, home));
        }
    }
    Ok(homes)
}

/// The real paths of the homes that this repository has been given.
pub fn homes_of(state: &State, repository: &RepositoryId) -> Result<Vec<PathBuf>> {
    let mut own = Vec::new();
    for (name, home) in homes(state)? {
        if repository
            .find_in(of(state, &name, &home)?.iter())
            .is_some()
        {
            own.push(home);
        }
    }
    Ok(own)
}

pub fn check_lists(checkup: &mut Checkup) {
    let state = checkup.state;
    for (name, home) in homes(state).unwrap_or_default() {
        let repair = || stored(state, &name, &home).map(drop);
        let cost = "the home may need --share-home once";
        checkup.examine(&file(state, &home), load(state, &home), cost, repair);
    }
}

/// For a home with no list: the repositories in which the logs show that it was used.
fn logged(state: &State, name: &Name) -> Result<Vec<RepositoryId>> {
    #[derive(Deserialize)]
    struct Start {
        workspace: super::Workspace,
        home: Name,
    }
    let mut projects: Vec<OsText> = Vec::new();
    for run in state.runs()? {
        if run.name != *name || state.removal_mark(&run).exists() {
            continue;
        }
        let first = audit::first_record(&state.log_path(&run)).ok().flatten();
        if let Some(start) = first.and_then(|record| record.body_as::<Start>().ok())
            && start.home == *name
            && !projects.contains(&start.workspace.project)
        {
            projects.push(start.workspace.project);
        }
    }
    Ok(projects.iter().map(|top| RepositoryId::of(top)).collect())
}

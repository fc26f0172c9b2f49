//! What runs see: `views/N`, a folder of hard links to the active versions. There is one for the
//! shared skills, and one for each repository that has versions of its own.
//!
//! A run holds a shared lock on its view, and a locked view never changes. So a run keeps the skills
//! that it began with, and starting one takes the same few steps whatever the store holds.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::content::Content;
use super::ledger::{Ledger, Scope, Skill, Version};
use super::store::{FORMAT_VERSION, Store};
use crate::staging::{Limits, Tree};
use crate::state::damage::{Checkup, unless_damaged};
use crate::state::{RepositoryId, files};

/// `view.json`. It is written last, so after a crash it lags the journal and the work is done again.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Current {
    /// Of the view that has the shared skills alone.
    number: u64,
    /// The length of the journal that the views show.
    shows: u64,
    /// Each of the ledger's, with the number of its own view if it needs one.
    #[serde(default)]
    repositories: Vec<(RepositoryId, Option<u64>)>,
}

impl Current {
    fn own_number(&self, repository: &RepositoryId) -> Option<u64> {
        let known = repository.find_in(self.repositories.iter().map(|(known, _)| known))?;
        self.repositories
            .iter()
            .find(|(other, _)| other == known)?
            .1
    }

    fn number_for(&self, repository: Option<&RepositoryId>) -> u64 {
        let own = repository.and_then(|repository| self.own_number(repository));
        own.unwrap_or(self.number)
    }

    fn numbers(&self) -> impl Iterator<Item = u64> {
        let own = self.repositories.iter().filter_map(|(_, number)| *number);
        own.chain([self.number])
    }
}

pub struct View {
    pub folder: PathBuf,
    pub shows: u64,
    _unchanging: File,
}

impl Store {
    pub(super) fn view(&self, repository: Option<&RepositoryId>) -> Result<View> {
        let _turn = self.lock()?;
        let mut current = self.current()?;
        if current.shows != self.journal().length()?
            || !self.view_folder(current.number_for(repository)).exists()
        {
            self.repair_journal()?;
            current = self.refresh_views(&self.ledger()?)?;
        }
        let folder = self.view_folder(current.number_for(repository));
        let lock = File::open(&folder)?;
        lock.lock_shared()?;
        Ok(View {
            folder,
            shows: current.shows,
            _unchanging: lock,
        })
    }

    /// Whether a live run may lack a change that has just been made in this scope.
    pub fn has_older_view_in_use(&self, scope: &Scope) -> Result<bool> {
        let _turn = self.lock()?;
        let current = self.current()?;
        // A run that began before its repository had a view has the shared one.
        let may_have_shared =
            *scope != Scope::Shared && is_in_use(&self.view_folder(current.number));
        Ok(may_have_shared || self.view_numbers()?.len() > current.numbers().count())
    }

    /// The views are made from the journal, so a damaged record of them only has them made again.
    fn current(&self) -> Result<Current> {
        Ok(unless_damaged(files::load(&self.view_record(), FORMAT_VERSION))?.unwrap_or_default())
    }

    fn view_record(&self) -> PathBuf {
        self.root.join("view.json")
    }

    pub(super) fn check_views(&self, checkup: &mut Checkup) {
        let path = self.view_record();
        let read = files::load::<Current>(&path, FORMAT_VERSION);
        checkup.examine(&path, read, "nothing is lost", || {
            let _turn = self.lock()?;
            self.state.set_aside(&path)
        });
    }

    /// The length that the journal had when the views were made.
    pub(super) fn shown_length(&self) -> Result<u64> {
        Ok(self.current()?.shows)
    }

    /// Whether a run in the version's scope would be given it by the views as they are.
    pub(super) fn is_in_view(&self, name: &str, version: &Version) -> bool {
        let Some((current, digest)) = self.current().ok().zip(version.proposal.change.digest())
        else {
            return false;
        };
        let view = self.view_folder(current.number_for(version.scope.repository()));
        let shown = Tree::open(&view.join(name))
            .and_then(|tree| Content::read(&tree, Path::new(""))?.digest());
        shown.is_ok_and(|shown| shown == digest)
    }

    /// Makes the views with no regard to the earlier ones. The caller has the lock.
    pub(super) fn rebuild_views(&self) -> Result<()> {
        files::remove_tree(&self.view_record())?;
        self.refresh_views(&self.ledger()?).map(drop)
    }

    fn view_folder(&self, number: u64) -> PathBuf {
        self.root.join(format!("views/{number}"))
    }

    fn view_numbers(&self) -> Result<Vec<u64>> {
        let names = files::names_in(&self.root.join("views"))?;
        Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
    }

    /// Brings every view up to date, so that no launch has to. The caller has the lock.
    pub(super) fn refresh_views(&self, ledger: &Ledger) -> Result<Current> {
        let earlier = self.current()?;
        let shows = self.journal().length()?;
        let refresh = |scope: Scope, number: Option<u64>| {
            if let Some(number) = number
                && earlier.shows <= shows
                && self.update_view(ledger, &scope, number, earlier.shows)?
            {
                return Ok(number);
            }
            let taken = self.view_numbers()?.into_iter().chain(earlier.numbers());
            let number = taken.max().unwrap_or(0) + 1;
            files::make_private_folder(&self.view_folder(number))?;
            self.update_view(ledger, &scope, number, 0)?;
            anyhow::Ok(number)
        };
        let mut current = Current {
            number: refresh(Scope::Shared, Some(earlier.number))?,
            shows,
            repositories: Vec::new(),
        };
        let overriding: BTreeSet<_> = ledger.skills.values().flat_map(Skill::overriding).collect();
        for repository in &ledger.repositories {
            let mut number = None;
            if overriding.contains(repository) {
                let scope = Scope::Repository(repository.clone());
                number = Some(refresh(scope, earlier.own_number(repository))?);
            }
            current.repositories.push((repository.clone(), number));
        }
        files::store(&self.view_record(), FORMAT_VERSION, &current)?;
        for number in self.view_numbers()? {
            let folder = self.view_folder(number);
            if !current.numbers().any(|present| present == number) && !is_in_use(&folder) {
                files::remove_tree(&folder)?;
            }
        }
        Ok(current)
    }

    /// Updates a view that shows the journal up to `since`. Gives false if it is gone, or a run has it.
    fn update_view(&self, ledger: &Ledger, scope: &Scope, number: u64, since: u64) -> Result<bool> {
        let folder = self.view_folder(number);
        let mut changed = ledger.skills.iter().collect::<Vec<_>>();
        changed.retain(|(_, skill)| skill.has_changed_since(scope, since));
        if !folder.exists() || (!changed.is_empty() && is_in_use(&folder)) {
            return Ok(false);
        }
        for (name, _) in &changed {
            files::remove_tree(&folder.join(name))?;
            if let Some((_, digest)) = ledger.active(name, scope) {
                link(&self.version_folder(digest), &folder.join(name)).with_context(|| {
                    format!(
                        "cannot show the skill {name}; `nemogate skills revoke {name}` drops it"
                    )
                })?;
            }
        }
        if !changed.is_empty() {
            File::open(&folder)?.sync_all()?;
        }
        Ok(true)
    }
}

/// No run can start to use it meanwhile, since that takes the store's lock.
fn is_in_use(view: &Path) -> bool {
    File::open(view).is_ok_and(|view| view.try_lock().is_err())
}

fn link(version: &Path, into: &Path) -> Result<()> {
    fs::create_dir(into)?;
    Tree::open(version)?.visit(Path::new(""), Limits::NONE, |path, found| {
        if found.is_dir() {
            fs::create_dir(into.join(path))?
        } else {
            fs::hard_link(version.join(path), into.join(path))?
        }
        Ok(true)
    })
}

//! What runs see: `views/N`, a folder of hard links to the active versions.
//!
//! A run holds a shared lock on its view, and a locked view never changes. So a run keeps the skills
//! that it began with, and starting one takes the same few steps whatever the store holds.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::ledger::Ledger;
use super::store::{FORMAT_VERSION, Store};
use crate::staging::{Limits, Tree};
use crate::state::files;

/// `view.json`. It is written last, so after a crash it lags the journal and the work is done again.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Current {
    number: u64,
    /// The length of the journal that the view shows.
    shows: u64,
}

pub struct View {
    pub folder: PathBuf,
    pub shows: u64,
    _unchanging: File,
}

impl Store {
    pub(super) fn view(&self) -> Result<View> {
        let _turn = self.lock()?;
        let mut current = self.current()?;
        if current.shows != self.journal().length()? || !self.view_folder(current.number).exists() {
            current = self.refresh_view(&self.ledger()?)?;
        }
        let folder = self.view_folder(current.number);
        let lock = File::open(&folder)?;
        lock.lock_shared()?;
        Ok(View {
            folder,
            shows: current.shows,
            _unchanging: lock,
        })
    }

    /// Whether a live run has a view other than the present one.
    pub fn has_older_view_in_use(&self) -> Result<bool> {
        Ok(files::names_in(&self.root.join("views"))?.len() > 1)
    }

    fn current(&self) -> Result<Current> {
        Ok(files::load(&self.root.join("view.json"), FORMAT_VERSION)?.unwrap_or_default())
    }

    fn view_folder(&self, number: u64) -> PathBuf {
        self.root.join(format!("views/{number}"))
    }

    /// Brings the view up to date: in place if no run has it, or else as a new one. The caller has the lock.
    pub(super) fn refresh_view(&self, ledger: &Ledger) -> Result<Current> {
        let (mut current, length) = (self.current()?, self.journal().length()?);
        let changed_since = |since: u64| {
            ledger
                .skills
                .iter()
                .filter(move |(_, skill)| skill.changed_at >= Some(since))
        };
        let folder = self.view_folder(current.number);
        let is_in_the_way = changed_since(current.shows).next().is_some() && is_in_use(&folder);
        if is_in_the_way || !folder.exists() || current.shows > length {
            current = Current {
                number: current.number + 1,
                shows: 0,
            };
            files::remove_tree(&self.view_folder(current.number))?;
            files::make_private_folder(&self.view_folder(current.number))?;
        }
        let folder = self.view_folder(current.number);
        for (name, _) in changed_since(current.shows) {
            files::remove_tree(&folder.join(name))?;
            if let Some((_, digest)) = ledger.active(name) {
                link(&self.version_folder(digest), &folder.join(name)).with_context(|| {
                    format!(
                        "cannot show the skill {name}; `nemogate skills revoke {name}` drops it"
                    )
                })?;
            }
        }
        File::open(&folder)?.sync_all()?;
        current.shows = length;
        files::store(&self.root.join("view.json"), FORMAT_VERSION, &current)?;
        for other in files::names_in(&self.root.join("views"))?
            .iter()
            .map(|name| folder.with_file_name(name))
        {
            if other != folder && !is_in_use(&other) {
                files::remove_tree(&other)?;
            }
        }
        Ok(current)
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

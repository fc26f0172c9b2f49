//! Which of the files that look like secrets are hidden.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::FileTimes;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::Result;

use super::state::{LayerState, Secret, Seen, Site};
use super::{Layer, Phase, private};
use crate::git::{LARGEST_FILE, credentials};
use crate::resolve::resolve;
use crate::staging::Kind;
use crate::text::OsText;
use crate::workspace::Rulebook;
use crate::workspace::area::{Checkout, parent};
use crate::workspace::named::Named;
use crate::workspace::repositories::Indexes;
use crate::workspace::secrets::{LARGEST_READ, Redaction};
use crate::workspace::snapshot::{Finding, Snapshot};
use crate::workspace::survey::{Role, Survey};

enum Standing {
    Untracked,
    /// The index has this very content.
    Committed,
    Modified,
}

pub(super) struct Finder<'a> {
    pub checkout: &'a Checkout,
    pub book: &'a Rulebook,
    pub snapshot: &'a Snapshot,
    pub phase: Phase,
    /// See [`Visit::has_written`](super::Visit::has_written).
    pub has_written: &'a dyn Fn() -> bool,
}

impl Finder<'_> {
    pub fn update(&self, state: &mut LayerState, survey: &Survey, named: &Named) -> Result<()> {
        let snapshot = self.snapshot;
        let mut indexes = Indexes::new(self.checkout.root());
        let candidates = self.candidates(state, survey, named);
        let earlier = std::mem::take(&mut state.secrets);
        let inodes: HashSet<u64> = earlier.values().map(|known| known.inode).collect();
        state
            .own_secrets
            .retain(|path, _| snapshot.get(path).is_some());
        for (path, redaction) in candidates {
            let Some(entry) = snapshot
                .get(&path)
                .filter(|entry| entry.kind() == Kind::File)
            else {
                continue;
            };
            let secret = Secret {
                redaction,
                inode: entry.stat.inode,
            };
            // A removed file's inode soon goes to another.
            let has_moved = inodes.contains(&secret.inode)
                && earlier.keys().any(|known| {
                    known.file_name() == path.file_name() && snapshot.get(known).is_none()
                });
            let was_hidden = earlier.contains_key(&path) || has_moved;
            match self.standing_in_git(&path, &mut indexes) {
                Standing::Committed => continue,
                // In the middle of a checkout, every file differs from the index.
                Standing::Modified if !was_hidden && self.phase != Phase::Start => {
                    self.is_the_sandboxs_own(state, &path);
                    continue;
                }
                // A filter, or the conversion of line ends, may be all the difference.
                Standing::Modified if !was_hidden && redaction != Redaction::Env => continue,
                Standing::Modified | Standing::Untracked => {}
            }
            if was_hidden
                || (self.has_something_to_hide(&path, redaction)?
                    && !self.is_the_sandboxs_own(state, &path))
            {
                state.own_secrets.remove(&path);
                state.secrets.insert(path, secret);
            }
        }
        // Those that this run's profile hides are still other runs' secrets.
        state.secrets.extend(
            earlier
                .into_iter()
                .filter(|(path, _)| self.checkout.area.leaves_out(path)),
        );
        Ok(())
    }

    /// What has a secret's name or content, what links with such a name lead to, and what was hidden before.
    fn candidates(
        &self,
        state: &LayerState,
        survey: &Survey,
        named: &Named,
    ) -> BTreeMap<OsText, Redaction> {
        let snapshot = self.snapshot;
        let host = &self.checkout.tree;
        let mut found = BTreeMap::new();
        for name in &survey.secrets {
            let is_link = snapshot
                .get(name)
                .is_some_and(|entry| entry.kind() == Kind::Link);
            let target = || {
                self.checkout
                    .relative(&resolve(&host.path().join(name)).ok()?.real)
            };
            let path = if is_link {
                target()
            } else {
                Some(name.clone())
            };
            found.extend(path.map(|path| (path.into(), Redaction::for_file(self.book, name))));
        }
        // A spare copy of a repository's configuration has its credentials too.
        let configs = survey
            .protected
            .iter()
            .filter(|(_, role)| **role == Role::GitConfig);
        let spare_copies = configs.flat_map(|(config, _)| {
            let beside = snapshot
                .folder(parent(config))
                .into_iter()
                .flat_map(|folder| &folder.entries);
            let names = beside.map(|entry| &entry.name.0).filter(|name| {
                name.as_encoded_bytes().starts_with(b"config") && *name != "config.lock"
            });
            names.map(|name| OsText::from(config.with_file_name(name)))
        });
        let spare_copies = spare_copies.filter(|path| !survey.protected.contains_key(path));
        for path in spare_copies.chain(named.included.iter().cloned()) {
            let text = host
                .read(&path, LARGEST_FILE)
                .ok()
                .flatten()
                .unwrap_or_default();
            if credentials::removed_from(&text) != text {
                found.insert(path, Redaction::GitConfig);
            }
        }
        // A sandbox can move the folder around a secret to where its name or content would not count.
        let mut moved = HashMap::new();
        for (path, secret) in &state.secrets {
            match snapshot.get(path) {
                Some(entry)
                    if secret.redaction == Redaction::Tokens
                        && entry.finding != Finding::Token
                        && self.has_changed_on_host(state, path) => {}
                Some(_) => drop(found.entry(path.clone()).or_insert(secret.redaction)),
                None => drop(moved.insert(secret.inode, (path.file_name(), secret.redaction))),
            }
        }
        if !moved.is_empty() {
            for (folder, entry) in snapshot.entries() {
                if let Some((name, redaction)) = moved.get(&entry.stat.inode)
                    && *name == Some(&entry.name.0)
                {
                    found
                        .entry(folder.join(&entry.name).into())
                        .or_insert(*redaction);
                }
            }
        }
        found
    }

    /// A cover keeps a file from being removed, so none is put where it would change nothing.
    fn has_something_to_hide(&self, path: &Path, redaction: Redaction) -> Result<bool> {
        let host = &self.checkout.tree;
        let Ok(Some(content)) = host.read(path, LARGEST_READ) else {
            return Ok(true);
        };
        Ok(!content.is_empty()
            && redaction.apply(self.book, host, path, Some(&content))? != content)
    }

    fn has_changed_on_host(&self, state: &LayerState, path: &Path) -> bool {
        let agreed = state
            .files
            .get(path.as_os_str())
            .and_then(|record| record.base.as_ref());
        Seen::now(&self.checkout.tree, path)
            .is_ok_and(|seen| super::state::fingerprint(&seen) != agreed)
    }

    /// A sandbox can add any name to the index, but only someone who could read a secret can have put
    /// its content there.
    fn standing_in_git(&self, path: &Path, indexes: &mut Indexes) -> Standing {
        let Some((index, inside)) = indexes.find(self.snapshot, path) else {
            return Standing::Untracked;
        };
        let Some(id) = index.id_of(inside).filter(|id| *id != index.id_for(b"")) else {
            return Standing::Untracked;
        };
        let Ok(Some(mut content)) = self.checkout.tree.read(path, LARGEST_READ) else {
            return Standing::Modified;
        };
        if index.id_for(&content) == id {
            return Standing::Committed;
        }
        content.retain(|byte| *byte != b'\r');
        if index.id_for(&content) == id {
            Standing::Committed
        } else {
            Standing::Modified
        }
    }

    fn is_the_sandboxs_own(&self, state: &mut LayerState, path: &Path) -> bool {
        let Some(seen) = Seen::now(&self.checkout.tree, path).ok().flatten() else {
            return false;
        };
        if (self.has_written)() {
            state
                .own_secrets
                .insert(path.into(), seen.fingerprint.clone());
        }
        state.own_secrets.get(path.as_os_str()) == Some(&seen.fingerprint)
    }
}

impl Layer<'_> {
    /// Gives each secret that is in no other site one of its own.
    pub(super) fn admit_secrets(
        &mut self,
        survey: &Survey,
        snapshot: &Snapshot,
        named: &Named,
    ) -> Result<()> {
        let finder = Finder {
            checkout: self.checkout,
            book: self.book,
            snapshot,
            phase: self.visit.phase,
            has_written: self.visit.has_written,
        };
        finder.update(&mut self.state, survey, named)?;
        for path in self.state.secrets.keys() {
            if self
                .state
                .site_of(path)
                .is_none_or(|(site, _)| self.is_shared_between(site, path))
            {
                self.state.sites.insert(
                    path.clone(),
                    Site {
                        role: Role::Secret,
                        is_disposable: false,
                    },
                );
            }
        }
        let is_shown_again = |(path, site): &(&OsText, &Site)| {
            site.role == Role::Secret
                && !self.state.secrets.contains_key(*path)
                && !self.state.holds_anything_in(path)
        };
        let shown_again: Vec<OsText> = self
            .state
            .sites
            .iter()
            .filter(is_shown_again)
            .map(|(path, _)| path.clone())
            .collect();
        shown_again
            .iter()
            .try_for_each(|path| self.forget_site(path))
    }

    pub fn hidden(&self) -> BTreeMap<PathBuf, Redaction> {
        self.state.hidden_from(&self.checkout.area)
    }

    /// Sets the time of access on the copies of secrets to zero, which the next read changes.
    pub fn forget_reads(&mut self) -> Result<()> {
        for path in self
            .hidden()
            .keys()
            .filter(|path| self.was_read(path))
            .cloned()
            .collect::<Vec<_>>()
        {
            if let Some(file) = self.stored.file(&private(&path))? {
                file.set_times(FileTimes::new().set_accessed(UNIX_EPOCH))?;
                if let Some(seen) = self
                    .state
                    .files
                    .get_mut(path.as_os_str())
                    .and_then(|record| record.private.as_mut())
                {
                    seen.restamp((&file.metadata()?).into());
                }
            }
        }
        self.save()
    }

    pub fn was_read(&self, path: &Path) -> bool {
        self.stored
            .stat(&private(path))
            .is_ok_and(|found| found.is_some_and(|found| found.atime() != 0))
    }
}

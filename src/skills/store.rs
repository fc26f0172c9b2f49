//! A store's folder: `journal.jsonl`, and each version's files under `versions/DIGEST`, never changed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::content::{Content, MAIN_FILE};
use super::header;
use super::ledger::{Entry, Ledger};
use crate::digest::Digest;
use crate::staging::Tree;
use crate::state::{Journal, State, files};

pub(super) const FORMAT_VERSION: u32 = 1;

#[derive(Clone)]
pub struct Store {
    pub name: String,
    pub(super) root: PathBuf,
    pub(super) state: State,
}

impl Store {
    pub fn named(state: &State, name: &str) -> Self {
        Self {
            name: name.into(),
            root: state.skill_store(name),
            state: state.clone(),
        }
    }

    /// Every store that exists, by name.
    pub fn all(state: &State) -> Result<Vec<Self>> {
        let mut names = files::names_in(&state.skill_store(""))?;
        names.sort_unstable();
        Ok(names.iter().map(|name| Self::named(state, name)).collect())
    }

    /// Every store that can be read, after any repair. The others are named on standard error.
    pub fn all_readable(state: &State) -> Result<Vec<Self>> {
        let mut stores = Self::all(state)?;
        stores.retain(|store| {
            let read = store.repair().and_then(|()| store.ledger());
            read.inspect_err(|error| crate::text::say(format_args!("{error:#}")))
                .is_ok()
        });
        Ok(stores)
    }

    /// Writers, and runs that are starting, take turns.
    pub(super) fn lock(&self) -> Result<File> {
        files::make_private_folder(&self.root)?;
        let folder = File::open(&self.root)?;
        folder.lock()?;
        Ok(folder)
    }

    pub(super) fn journal(&self) -> Journal {
        Journal {
            path: self.root.join("journal.jsonl"),
            version: FORMAT_VERSION,
        }
    }

    pub fn ledger(&self) -> Result<Ledger> {
        self.ledger_at(u64::MAX)
    }

    /// The store as it stood when its journal had this length.
    pub(super) fn ledger_at(&self, length: u64) -> Result<Ledger> {
        let mut ledger = Ledger::default();
        let entries = self.journal().read::<Entry>()?.into_iter();
        entries
            .take_while(|(at, _)| *at < length)
            .for_each(|(at, entry)| ledger.add(entry, at));
        Ok(ledger)
    }

    pub fn history(&self, name: &str) -> Result<Vec<Entry>> {
        let entries = self.journal().read::<Entry>()?.into_iter();
        Ok(entries
            .map(|(_, entry)| entry)
            .filter(|entry| entry.name == name)
            .collect())
    }

    pub(super) fn version_folder(&self, digest: Digest) -> PathBuf {
        self.root.join("versions").join(digest.hex())
    }

    /// A version's files, if they are still the ones that the digest stands for.
    pub(super) fn content(&self, digest: Digest) -> Result<Content> {
        let content = Content::read(&Tree::open(&self.version_folder(digest))?, Path::new(""))?;
        ensure!(
            content.digest()? == digest,
            "its stored files are no longer the ones that were checked ({digest})"
        );
        Ok(content)
    }

    /// What follows the header in a version's `SKILL.md`.
    pub(super) fn body(&self, digest: Digest) -> Result<String> {
        let text = fs::read_to_string(self.version_folder(digest).join(MAIN_FILE))
            .context("cannot read a stored skill")?;
        Ok(header::split(&text).map_or(&*text, |(_, body)| body).into())
    }

    /// Stores a version's files, but does not flush them. The caller has the lock.
    pub(super) fn keep(&self, content: &Content, digest: Digest) -> Result<()> {
        let (draft, folder) = (
            self.root.join("versions/draft"),
            self.version_folder(digest),
        );
        if self.content(digest).is_ok() {
            return Ok(());
        }
        files::remove_tree(&draft).and(files::remove_tree(&folder))?;
        files::make_private_folder(&draft)?;
        content.write(&Tree::open(&draft)?)?;
        fs::rename(draft, folder).context("cannot store a skill")
    }
}

//! Where all that is kept about one area lies: `checkouts/KEY/`.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};

use crate::plan::OWN_FOLDER;
use crate::state::{FolderIdentity, State, files, folder_identity, key_for};
use crate::text;

#[derive(Clone)]
pub struct Store {
    pub key: String,
    pub folder: PathBuf,
}

impl Store {
    /// The folder that has this key, under its old name or another beside it.
    pub fn find_folder(root: &Path, key: &str) -> Option<PathBuf> {
        let is_it = |path: &Path| {
            path.symlink_metadata().is_ok_and(|found| found.is_dir())
                && Self::key_of(path).is_ok_and(|found| found == key)
        };
        if is_it(root) {
            return Some(root.into());
        }
        let beside = std::fs::read_dir(root.parent()?).ok()?;
        beside
            .flatten()
            .map(|entry| entry.path())
            .find(|path| is_it(path))
    }

    pub fn new(state: &State, key: &str) -> Self {
        Self {
            key: key.into(),
            folder: Self::parent(state).join(key),
        }
    }

    pub fn parent(state: &State) -> PathBuf {
        state.root.join("checkouts")
    }

    /// A folder is known by its inode and birth time, which a rename keeps and a new checkout at the
    /// same path does not. Where the filesystem has no birth times, it is known by its path.
    pub fn key_of(root: &Path) -> Result<String> {
        let found = root
            .metadata()
            .with_context(|| format!("cannot examine {}", text::path(root)))?;
        let born = found
            .created()
            .ok()
            .and_then(|born| born.duration_since(UNIX_EPOCH).ok());
        Ok(match born.filter(|born| !born.is_zero()) {
            Some(born) => format!("{:x}-{:x}", born.as_nanos(), found.ino()),
            None => key_for(root),
        })
    }

    /// Makes the runs and commands in one area take turns. It is not re-entrant.
    pub fn lock(&self) -> Result<File> {
        loop {
            files::make_private_folder(&self.folder)?;
            let folder = File::open(&self.folder)?;
            folder.lock()?;
            // It may have been pruned while we waited.
            if folder.metadata()?.nlink() > 0 {
                return Ok(folder);
            }
        }
    }

    /// The one part that a sandbox sees: its private files.
    pub fn view(&self) -> PathBuf {
        self.folder.join("view")
    }

    /// Where [`Store::view`] is inside.
    pub fn view_inside(&self) -> PathBuf {
        Path::new(OWN_FOLDER).join("layers").join(&self.key)
    }

    /// What git inside reads to learn about the private layer.
    pub fn git_config_inside(&self) -> PathBuf {
        self.view_inside().join(super::layer::GIT_CONFIG)
    }
}

/// Looks for many folders under their old names and beside them, and lists each parent only once.
#[derive(Default)]
pub struct Finder(HashMap<PathBuf, Siblings>);

#[derive(Default)]
struct Siblings {
    keys: HashSet<String>,
    identities: HashSet<FolderIdentity>,
}

impl Finder {
    pub fn finds_key(&mut self, root: &Path, key: &str) -> bool {
        Store::key_of(root).is_ok_and(|found| found == key) || self.beside(root).keys.contains(key)
    }

    pub fn finds_identity(&mut self, root: &Path, identity: FolderIdentity) -> bool {
        self.beside(root).identities.contains(&identity)
    }

    fn beside(&mut self, root: &Path) -> &Siblings {
        let parent = super::area::parent(root);
        self.0.entry(parent.into()).or_insert_with(|| {
            let mut siblings = Siblings::default();
            for entry in std::fs::read_dir(parent).into_iter().flatten().flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    siblings.keys.extend(Store::key_of(&entry.path()));
                    siblings.identities.extend(folder_identity(&entry.path()));
                }
            }
            siblings
        })
    }
}

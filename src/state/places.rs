//! What is kept for a sandbox, a run or a repository.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Name, RunId, State, files};
use crate::digest::Digest;

/// A file name for a path: readable, and different for every path.
pub fn key_for(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let readable: String = name
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .take(24)
        .collect();
    format!(
        "{readable}-{}",
        &Digest::of(path.as_os_str().as_bytes()).hex()[..24]
    )
}

impl State {
    /// The persistent home of a named sandbox.
    pub fn home_of(&self, name: &Name) -> PathBuf {
        self.root.join("homes").join(name.as_str())
    }

    /// What a persistent home has added to the host's package caches.
    pub fn caches_of(&self, home: &Name) -> PathBuf {
        self.root.join("caches").join(home.as_str())
    }

    pub fn skill_store(&self, name: &str) -> PathBuf {
        self.root.join("skills").join(name)
    }

    /// What is known of the instructions in the persistent home at this real path.
    pub fn notes_on_home(&self, home: &Path) -> PathBuf {
        self.root.join("workspaces").join(key_for(home))
    }

    /// A copy of what a run wrote to its temporary home.
    pub fn leftovers_of(&self, run: &RunId) -> PathBuf {
        self.root.join(format!("leftovers/{run}"))
    }

    /// Where a detached run's standard output and error go.
    pub fn output_of(&self, run: &RunId) -> PathBuf {
        self.log_path(run).with_extension("out")
    }

    /// Exists once `rm` has taken the run off the list. Its log stays.
    pub fn removal_mark(&self, run: &RunId) -> PathBuf {
        self.log_path(run).with_extension("removed")
    }

    /// Exists once `doctor --fix` has set a copy of the run's damaged log aside.
    pub fn damage_mark(&self, run: &RunId) -> PathBuf {
        self.log_path(run).with_extension("damaged")
    }

    pub fn snapshots_of(&self, name: &Name) -> PathBuf {
        self.root.join("snapshots").join(name.as_str())
    }

    /// No sandbox can have this name, so `rm` never uses it.
    pub fn pruners_trash(&self) -> PathBuf {
        self.root.join("trash/.pruned")
    }

    /// Takes something away at once, so that no lock need be held while it is deleted.
    pub fn move_to_trash(&self, path: &Path) -> Result<()> {
        let trash = self.pruners_trash();
        let place = trash.join(hex::encode(files::random::<8>()?));
        if files::make_private_folder(&trash).is_err() || std::fs::rename(path, place).is_err() {
            // On a full disk there may be no room for its new name.
            files::remove_tree(path)?;
        }
        Ok(())
    }

    /// The user's default profile for one repository.
    pub fn repository_profile(&self, project: &Path) -> PathBuf {
        self.config
            .join(format!("repositories/{}.toml", key_for(project)))
    }

    /// Trusts this content wherever it is, and from now on only trusted content at this path.
    pub fn trust(&self, path: &Path, content: Digest) -> Result<()> {
        files::create_once(&self.watch_record(path), b"v1\n")?;
        files::create_once(&self.trust_record(content), b"v1\n")
    }

    pub fn is_trusted(&self, content: Digest) -> bool {
        self.trust_record(content).exists()
    }

    /// An agent that can write a profile can also remove the grant that shows that it could.
    pub fn has_needed_trust(&self, path: &Path) -> bool {
        self.watch_record(path).exists()
    }

    fn trust_record(&self, content: Digest) -> PathBuf {
        self.config.join("trusted/content").join(content.hex())
    }

    fn watch_record(&self, path: &Path) -> PathBuf {
        self.config.join("trusted/paths").join(key_for(path))
    }
}

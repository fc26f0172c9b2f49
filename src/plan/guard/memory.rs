//! What earlier runs learned about a workspace, so that this one need not search it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::state::{State, files, key_for};
use crate::text::OsText;

/// It rises when the built-in names change too, because what was not remembered is taken to be absent.
const FORMAT_VERSION: u32 = 1;

/// A small workspace with no secrets has none stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// The long first survey has been made.
    pub is_surveyed: bool,
    /// Even that did not reach the end.
    pub is_huge: bool,
    /// The shallowest folders with a package's manifest.
    pub packages: Vec<OsText>,
    /// Folders that hold a repository, settings or a secret.
    pub sites: BTreeSet<OsText>,
    /// Secrets that were hidden. Being added to git's index, which a sandbox can do, does not show them.
    pub hidden: BTreeSet<OsText>,
    /// When a walk of the whole workspace began, in nanoseconds since 1970.
    pub walked_at: i64,
    /// The inodes of the sites that it saw, which a rename does not change.
    pub site_inodes: BTreeSet<u64>,
}

impl Memory {
    /// Holds all that is stored about the workspace at `root`.
    pub fn folder(state: &State, root: &Path) -> PathBuf {
        state.root.join("workspaces").join(key_for(root))
    }

    pub fn load(state: &State, root: &Path) -> Result<Self> {
        Ok(files::load(
            &Self::folder(state, root).join("memory.json"),
            FORMAT_VERSION,
        )?
        .unwrap_or_default())
    }

    pub fn store(&self, state: &State, root: &Path) -> Result<()> {
        files::store(
            &Self::folder(state, root).join("memory.json"),
            FORMAT_VERSION,
            self,
        )
    }
}

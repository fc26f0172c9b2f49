//! A folder of the host that the guard answers for.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Store;
use crate::staging::Tree;
use crate::state::State;
use crate::text::OsText;

/// The workspace, its repository if that is elsewhere, or a repository under `--write`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Area {
    pub root: OsText,
    /// Names its [`Store`], and stays the same when the folder is renamed.
    pub key: String,
    pub mode: Mode,
    /// The root is a repository's own folder, with no work tree.
    pub is_git_dir: bool,
    /// What the profile protects. These and the rest are relative to the root.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub protect: Vec<OsText>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub protect_globs: Vec<String>,
    /// What the plan hides.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hidden: Vec<OsText>,
    /// Folders that the sandbox cannot write, and that are others' business.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub foreign: Vec<OsText>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub revealed: Vec<OsText>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// The sandbox writes the host's own folder.
    #[default]
    Live,
    ReadOnly,
    /// The sandbox writes a copy.
    Review,
}

impl Area {
    pub fn new(root: &Path, mode: Mode) -> Result<Self> {
        Ok(Self {
            root: root.into(),
            key: Store::key_of(root)?,
            mode,
            ..Self::default()
        })
    }

    /// Whether no scan goes to this path.
    pub fn leaves_out(&self, path: &Path) -> bool {
        self.hidden
            .iter()
            .chain(&self.foreign)
            .any(|left_out| path.starts_with(left_out))
    }

    /// The outermost repository folder that `folder` is, or lies in. Below the root only a `.git` counts,
    /// so that no other folder can pass for one to keep its files out of a diff.
    pub fn git_dir_of<'p>(&self, folder: &'p Path) -> Option<&'p Path> {
        if self.is_git_dir {
            return Some(Path::new(""));
        }
        folder
            .ancestors()
            .filter(|above| above.ends_with(".git"))
            .last()
    }

    pub fn reveals(&self, path: &Path) -> bool {
        self.revealed
            .iter()
            .any(|revealed| path.starts_with(revealed))
    }
}

/// An area whose folder is open.
pub struct Checkout {
    pub area: Area,
    pub tree: Tree,
    pub store: Store,
    pub state: State,
}

impl Checkout {
    pub fn open(state: &State, area: Area) -> Result<Self> {
        Ok(Self {
            tree: Tree::open_resolved(&area.root)?.insistent(),
            store: Store::new(state, &area.key),
            state: state.clone(),
            area,
        })
    }

    /// For a command of the operator's, which has no plan.
    pub fn at(state: &State, root: &Path) -> Result<Self> {
        Self::open(state, Area::new(root, Mode::Live)?)
    }

    pub fn root(&self) -> &Path {
        &self.area.root
    }

    /// Follows the folder if it has been renamed, and puts back any mode that was loosened to read it.
    pub fn refresh(&mut self) -> Result<()> {
        let root = self.tree.descriptor()?;
        let now = std::fs::read_link(format!("/proc/self/fd/{}", root.as_raw_fd()))?;
        if now.is_dir() {
            self.area.root = now.into();
        }
        self.tree = Tree::of_descriptor(root, &self.area.root).insistent();
        Ok(())
    }

    /// An absolute path, relative to the root; `None` if it is not below it.
    pub fn relative(&self, real: &Path) -> Option<PathBuf> {
        below(self.root(), real).map(Path::to_owned)
    }
}

pub fn below<'a>(root: &Path, path: &'a Path) -> Option<&'a Path> {
    path.strip_prefix(root)
        .ok()
        .filter(|path| !path.as_os_str().is_empty())
}

/// The folder that holds a relative path. The root's is the root.
pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

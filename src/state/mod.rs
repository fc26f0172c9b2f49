//! Where things are stored, and how they are written, locked and pruned.

pub mod damage;
pub mod files;
mod journal;
mod live;
mod name;
mod places;
mod repository;
mod runs;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use journal::Journal;
pub use live::Live;
pub use name::Name;
pub use places::key_for;
pub use repository::{FolderIdentity, RepositoryId, folder_identity};
pub use runs::RunId;

/// The user's state and configuration folders. Nothing is created until something is stored.
#[derive(Clone, Debug)]
pub struct State {
    pub home: PathBuf,
    pub root: PathBuf,
    pub config: PathBuf,
}

impl State {
    pub fn locate() -> Result<Self> {
        let home = std::env::home_dir().filter(|home| home.is_absolute());
        let home =
            home.context("cannot tell where your home folder is: set HOME to an absolute path")?;
        let base = |variable: &str, default: &str| {
            let chosen = std::env::var_os(variable)
                .map(PathBuf::from)
                .filter(|path| path.is_absolute());
            chosen
                .unwrap_or_else(|| home.join(default))
                .join("nemogate")
        };
        Ok(Self {
            root: base("XDG_STATE_HOME", ".local/state"),
            config: base("XDG_CONFIG_HOME", ".config"),
            home,
        })
    }

    /// State with the default layout under `home`.
    pub fn under(home: &Path) -> Self {
        Self {
            home: home.into(),
            root: home.join(".local/state/nemogate"),
            config: home.join(".config/nemogate"),
        }
    }

    /// A folder of the state, made private on first use.
    pub fn folder(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        let path = self.root.join(name);
        files::make_private_folder(&path)?;
        Ok(path)
    }
}

//! The repository to which a skill or a named home belongs.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::text::OsText;

/// A folder's inode and birth time, by which it is still known after a rename.
pub type FolderIdentity = (u64, SystemTime);

pub fn folder_identity(folder: &Path) -> Option<FolderIdentity> {
    let metadata = folder.metadata().ok()?;
    Some((metadata.ino(), metadata.created().ok()?))
}

/// A git repository with all its worktrees, or a project folder that has none.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RepositoryId {
    /// The main work tree, where there is one.
    pub path: OsText,
    identity: Option<FolderIdentity>,
}

impl RepositoryId {
    /// `project` is the top of a work tree, or a plain folder.
    pub fn of(project: &Path) -> Self {
        let repository = crate::git::Repository::at(project, project);
        let path = match &repository {
            Some(found) if found.common.ends_with(".git") => {
                found.common.parent().unwrap_or(project)
            }
            Some(found) => &found.common,
            None => project,
        };
        Self {
            path: path.into(),
            identity: folder_identity(path),
        }
    }

    /// Stands for one of which the record is lost. It is no folder's.
    pub fn unknown() -> Self {
        Self {
            path: Path::new("an unknown repository").into(),
            identity: None,
        }
    }

    /// The one that is this folder under any name, or else an earlier checkout at the same path.
    pub fn find_in<'a>(&self, known: impl Iterator<Item = &'a Self> + Clone) -> Option<&'a Self> {
        let is_same_folder =
            |other: &&Self| self.identity.is_some() && other.identity == self.identity;
        let same_folder = known.clone().find(is_same_folder);
        same_folder.or_else(|| known.into_iter().find(|other| other.path == self.path))
    }
}

impl fmt::Display for RepositoryId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.path.fmt(f)
    }
}

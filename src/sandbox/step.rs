//! What the sandbox's filesystem is made of.

use serde::{Deserialize, Serialize};

use crate::text::OsText;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Where it appears inside.
    pub path: OsText,
    pub action: Action,
    /// The rule or flag that asked for it.
    pub why: String,
    /// It covers something in one of the host's folders. Nothing is created there to mount it on,
    /// and it is put back if the host replaces what it covers.
    pub covers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// A file or folder of the host.
    Bind {
        source: OsText,
        access: Access,
        owner: Owner,
    },
    /// What is already there, mounted on itself: it cannot be renamed or removed, and may be read-only.
    Pin {
        access: Access,
    },
    /// A copy-on-write view of a host folder.
    Overlay {
        lower: OsText,
        store: Store,
    },
    /// Like `Overlay`, but it stays read-only where this host cannot make one.
    Cache {
        lower: OsText,
        store: Store,
    },
    /// A copy of a host folder, which is made when the run starts.
    Review {
        origin: OsText,
    },
    /// The workspace guard's private files, from which it mounts its covers.
    Layer {
        source: OsText,
    },
    /// A persistent home: a folder of nemogate's own.
    Home {
        source: OsText,
    },
    /// A writable folder in memory.
    Private,
    /// A read-only folder that holds only the way to other steps.
    Scaffold,
    /// An empty, read-only file or folder.
    Empty,
    /// A read-only file.
    File(Content),
    /// An ordinary file in a private folder, unless one is there already.
    Seed(Content),
    Link {
        target: OsText,
    },
    /// A device node of the host, or a folder of them.
    Device,
    Processes,
    Terminals,
}

/// Whose permissions apply in a bind. Root stays the owner of root's files even with no capability.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    Caller,
    /// Only what every user may read.
    Nobody,
    /// Root acts as the user who owns the folder.
    User {
        uid: u32,
        gid: u32,
    },
}

/// Where an overlay keeps its `upper` and `work` folders.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Store {
    Memory,
    Folder(OsText),
    /// A folder that this run alone uses.
    Once(OsText),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Text(OsText),
    /// The roots in a file of the host, if any, and then the run's own CA.
    Roots(Option<OsText>),
    /// The same, as a key store for Java.
    JavaRoots(Option<OsText>),
}

impl Action {
    /// Whether what lies under it comes from a folder of the host.
    pub fn shows_host(&self) -> bool {
        matches!(
            self,
            Self::Bind { .. }
                | Self::Review { .. }
                | Self::Pin { .. }
                | Self::Overlay { .. }
                | Self::Cache { .. }
                | Self::Device
                | Self::Processes
        )
    }

    pub fn source(&self) -> Option<&std::path::Path> {
        match self {
            Self::Bind { source, .. }
            | Self::Review { origin: source }
            | Self::Overlay { lower: source, .. }
            | Self::Cache { lower: source, .. } => Some(source),
            _ => None,
        }
    }

    /// What the command may do under it.
    pub fn access(&self) -> Access {
        match self {
            Self::Bind { access, .. } | Self::Pin { access } => *access,
            Self::Overlay { .. }
            | Self::Cache { .. }
            | Self::Home { .. }
            | Self::Private
            | Self::Seed(_) => Access::Write,
            Self::Review { .. } | Self::Layer { .. } | Self::Device | Self::Terminals => {
                Access::Write
            }
            Self::Scaffold | Self::Empty | Self::File(_) | Self::Link { .. } | Self::Processes => {
                Access::Read
            }
        }
    }
}

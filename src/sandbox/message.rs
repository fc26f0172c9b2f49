//! Everything that crosses into or out of a sandbox's own processes. Anything else is fatal.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ProcessLimit;
use super::stage::Failure;
use super::step::Step;
use crate::exit::NotStarted;
use crate::text::OsText;

/// From the supervisor to init.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Build(Box<Build>),
    /// Follows `Build` if any step changes whose permissions apply: the steps whose mounts come with it.
    Mapped(Vec<usize>),
    /// The generated files are complete.
    Seal,
    Spawn(Spawn),
    Terminate,
}

#[derive(Serialize, Deserialize)]
pub struct Build {
    pub steps: Vec<Step>,
    /// Bytes for all private folders together; by default, half of memory.
    pub tmp_size: Option<u64>,
    pub processes: ProcessLimit,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Spawn {
    pub argv: Vec<OsText>,
    pub env: BTreeMap<String, OsText>,
    pub cwd: OsText,
}

/// From the workspace guard to init, on a channel of their own. Init answers each when it is done.
#[derive(Serialize, Deserialize)]
pub enum GuardOrder {
    /// All that there are to be from now on.
    Covers(Vec<Cover>),
    /// Nothing inside may run until `Thaw`.
    Freeze,
    Thaw,
}

/// A mount over something in one of the host's folders.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Cover {
    pub path: OsText,
    pub source: CoverSource,
    /// Folders below it that stay the host's own.
    pub keep: Vec<OsText>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum CoverSource {
    /// A path inside. It is mounted anew when its inode is another.
    Layer {
        path: OsText,
        inode: u64,
        is_writable: bool,
    },
    Empty,
    /// What is there.
    ReadOnly,
}

impl Cover {
    pub fn new(path: impl Into<OsText>, source: CoverSource) -> Self {
        Self {
            path: path.into(),
            source,
            keep: Vec::new(),
        }
    }
}

/// From init to the supervisor.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// Comes first, with the folder for generated files and the one that holds the private folders.
    Prepared,
    Locked(Enforced),
    Failed(Failure),
    /// The host replaced this path, and its cover is back.
    Restored(OsText),
}

/// What the kernel said that it enforces, where `/proc` cannot tell.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Enforced {
    pub landlock_abi: u32,
    /// For root: system folders whose mounts could not hide root's ownership.
    pub unmapped: Vec<OsText>,
}

/// From init, about one command.
#[derive(Debug, Serialize, Deserialize)]
pub enum Progress {
    /// Comes with the master end of the command's terminal, if it has one.
    Started,
    Refused(NotStarted),
    Stopped,
    /// A wait status. For the first command, everything else that a command started is dead too.
    Ended(i32),
}

/// To init, about one command.
#[derive(Serialize, Deserialize)]
pub enum Steer {
    Signal(i32),
    /// The supervisor is about to be suspended, so nothing inside may run until `SIGCONT`.
    Freeze,
}

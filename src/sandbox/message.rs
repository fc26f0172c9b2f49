//! Everything that crosses into or out of a sandbox's own processes. Anything else is fatal, and so
//! is one of these out of turn.
//!
//! | Between | Down | Up |
//! |---|---|---|
//! | supervisor and init | [`ToInit`] | [`FromInit`] |
//! | init and the starter | [`ToStarter`] | [`FromStarter`] |
//! | whoever started a command, and init | [`Steer`] | [`Progress`] |
//! | the workspace guard and init | [`GuardOrder`] | [`Done`] |
//! | the gateway and init | [`NetworkRequest`] | [`NetworkReply`] |

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::ProcessLimit;
use super::landlock::Rights;
use super::stage::Failure;
use super::step::Step;
use crate::channel::{Channel, Descriptor, Message};
use crate::exit::NotStarted;
use crate::text::OsText;

/// Room for the longest command line that the kernel takes.
pub const LARGE: usize = 32 << 20;
/// Room for the longest single argument, with every byte escaped.
const SMALL: usize = 1 << 20;

/// Standard input, output and error.
pub type Streams = [Descriptor; 3];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum ToInit {
    Build(Box<Build>),
    /// Follows `Build` if any step changes whose permissions apply: their mounts, by step.
    Mapped(BTreeMap<usize, Descriptor>),
    /// The generated files are complete.
    Seal,
    Spawn {
        spawn: Spawn,
        streams: Streams,
        session: Channel<Progress, Steer>,
    },
    Terminate,
}

#[derive(Serialize, Deserialize)]
pub struct Build {
    pub steps: Vec<Step>,
    /// Bytes for all private folders together; by default, half of memory.
    pub tmp_size: Option<u64>,
    pub processes: ProcessLimit,
    /// The first command's. Landlock lets it reopen them.
    pub streams: Streams,
    /// The `cgroup.procs` of each cgroup to join.
    pub cgroups: Vec<Descriptor>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Spawn {
    pub argv: Vec<OsText>,
    pub env: BTreeMap<String, OsText>,
    pub cwd: OsText,
}

#[derive(Serialize, Deserialize)]
pub enum FromInit {
    /// Comes first. There are no folders if the tests have left the mounts out.
    Prepared(Option<SharedFolders>),
    Locked(Enforced),
    Failed(Failure),
    /// The host replaced this path, and its cover is back.
    Restored(OsText),
}

/// The folders of the new root that the supervisor uses too.
#[derive(Serialize, Deserialize)]
pub struct SharedFolders {
    /// Holds generated files, and is writable until the root is sealed.
    pub parts: Descriptor,
    /// Holds each private folder, under the index of its step.
    pub private: Descriptor,
}

/// What the kernel said that it enforces, where `/proc` cannot tell.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Enforced {
    pub landlock_abi: u32,
    /// For root: system folders whose mounts could not hide root's ownership.
    pub unmapped: Vec<OsText>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum ToStarter {
    Lock {
        rules: Vec<(OsText, Rights)>,
        processes: ProcessLimit,
        streams: Streams,
        cgroups: Vec<Descriptor>,
    },
    Spawn {
        spawn: Spawn,
        streams: Streams,
        /// The command's own terminal, if one of the streams is that.
        terminal: Option<Descriptor>,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum FromStarter {
    NetworkCreated {
        netlink: Descriptor,
    },
    Locked {
        landlock_abi: u32,
    },
    Failed(Failure),
    /// From the new process itself, before its program can kill the starter. The kernel adds its pid.
    Forked,
    Refused(NotStarted),
}

#[derive(Serialize, Deserialize)]
pub enum Steer {
    Signal(i32),
    /// The supervisor is about to be suspended, so nothing inside may run until `SIGCONT`.
    Freeze,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Progress {
    Started {
        /// The master end of the command's terminal.
        terminal: Option<Descriptor>,
    },
    Refused(NotStarted),
    Stopped,
    /// A wait status. For the first command, everything else that a command started is dead too.
    Ended(i32),
}

#[derive(Serialize, Deserialize)]
pub enum GuardOrder {
    /// All that there are to be from now on.
    Covers(Vec<Cover>),
    /// Nothing inside may run until `Thaw`.
    Freeze,
    Thaw,
}

#[derive(Serialize, Deserialize)]
pub struct Done;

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

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum NetworkRequest {
    Listen(SocketAddr),
    Unconnected { ipv6: bool },
    Route { address: IpAddr, prefix: u8 },
    Folder(OsText),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum NetworkReply {
    /// Comes first and unasked, from the starter.
    FirstSockets {
        dns: Descriptor,
        http: Descriptor,
        https: Descriptor,
    },
    Opened(Descriptor),
    Routed,
    Failed {
        errno: i32,
    },
}

impl Message for ToInit {
    const MAX_BYTES: usize = LARGE;
}

impl Message for FromInit {
    const MAX_BYTES: usize = SMALL;
}

impl Message for ToStarter {
    const MAX_BYTES: usize = LARGE;
}

impl Message for FromStarter {
    const MAX_BYTES: usize = SMALL;
}

impl Message for Steer {
    const MAX_BYTES: usize = SMALL;
}

impl Message for Progress {
    const MAX_BYTES: usize = SMALL;
}

impl Message for GuardOrder {
    const MAX_BYTES: usize = LARGE;
}

impl Message for Done {
    const MAX_BYTES: usize = SMALL;
}

impl Message for NetworkRequest {
    const MAX_BYTES: usize = SMALL;
}

impl Message for NetworkReply {
    const MAX_BYTES: usize = SMALL;
}

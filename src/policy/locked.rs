//! The two sections that the kernel enforces, and that cannot change while a run lives.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::merge_fields;
use super::units::{Size, Span};
use crate::text::OsText;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Filesystem {
    pub workspace: Option<WorkspaceMode>,
    pub home: Option<HomeMode>,
    pub read: Vec<OsText>,
    pub write: Vec<OsText>,
    /// Like `read`, for paths that only some machines have.
    pub read_if_present: Vec<OsText>,
    /// Package caches: the host's content shows, and what is added stays private.
    pub caches: Vec<OsText>,
    pub devices: Vec<OsText>,
    pub hide: Vec<OsText>,
    pub reveal: Vec<OsText>,
    pub protect: Vec<OsText>,
    /// Whether a checkpoint is taken before the run, for `diff` and `undo`. By default it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<bool>,
    pub tmp_size: Option<Size>,
}

merge_fields!(Filesystem: workspace, home, read, write, read_if_present, caches, devices, hide, reveal, protect, checkpoint, tmp_size);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum WorkspaceMode {
    #[default]
    Write,
    Read,
    Review,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum HomeMode {
    Persistent,
    Temporary,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Process {
    /// Names, or prefixes that end in `*`.
    pub pass_env: Vec<String>,
    pub env: BTreeMap<String, OsText>,
    pub timeout: Option<Span>,
    pub memory: Option<Size>,
    pub max_processes: Option<std::num::NonZeroU32>,
}

merge_fields!(Process: pass_env, env, timeout, memory, max_processes);

//! The first and last records of a run's log.

use serde::{Deserialize, Serialize};

use crate::blueprint::Identity;
use crate::digest::Digest;
use crate::plan::Workspace;
use crate::plan::profiles::Source;
use crate::state::Name;
use crate::text::OsText;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    /// False under `--unsandboxed`.
    pub governed: bool,
    /// The arguments are left out, since they may hold a secret.
    pub program: OsText,
    pub blueprint: Identity,
    pub plan_digest: Digest,
    pub profiles: Vec<Source>,
    pub workspace: Option<Workspace>,
    pub home: Option<Name>,
    /// The folders through which another run can taint this one.
    #[serde(default)]
    pub lasting: Vec<OsText>,
    pub cgroups: Vec<OsText>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ended {
    Exited,
    Signalled,
    TimedOut,
    Stopped,
    /// nemogate refused or failed.
    Failed,
    /// The supervisor was killed, and a later command wrote this record.
    Crashed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct End {
    pub ended: Ended,
    pub exit_code: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// After a crash: whether the log was found as the run left it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub intact: Option<bool>,
}

impl End {
    pub fn new(ended: Ended, exit_code: u8) -> Self {
        Self {
            ended,
            exit_code: Some(exit_code),
            reason: None,
            intact: None,
        }
    }
}

impl std::fmt::Display for End {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let code = self.exit_code.unwrap_or_default();
        match self.ended {
            Ended::Exited => write!(f, "exited {code}"),
            Ended::Signalled => write!(f, "killed by signal {}", code.saturating_sub(128)),
            Ended::TimedOut => write!(f, "timed out"),
            Ended::Stopped => write!(f, "stopped"),
            Ended::Failed => write!(f, "failed"),
            Ended::Crashed => write!(f, "crashed"),
        }
    }
}

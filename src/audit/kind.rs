//! Every kind of record. `docs/audit.md` has what each one says.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Start,
    Decision,
    Policy,
    MemoryRules,
    Taint,
    Exec,
    Approval,
    Proposal,
    /// It is written before an action acts, and is the receipt that stands if nemogate is killed meanwhile.
    Action,
    Receipt,
    Workspace,
    Held,
    MountRestored,
    Changes,
    Skills,
    SkillActivated,
    SkillsGated,
    Rails,
    GatewayFailed,
    End,
    /// A later version wrote it. It is shown and verified like any other.
    #[serde(untagged)]
    Unknown(String),
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

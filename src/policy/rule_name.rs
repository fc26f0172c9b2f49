//! The rule behind a decision. Its text is what logs store and the manual uses.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RuleName {
    /// A person said yes.
    #[serde(rename = "approval")]
    Approval,
    /// The decision could not be recorded.
    #[serde(rename = "audit")]
    Audit,
    /// The taint could not be stored.
    #[serde(rename = "taint")]
    Taint,
    #[serde(rename = "network.address")]
    NetworkAddress,
    #[serde(rename = "network.allow")]
    NetworkAllow,
    #[serde(rename = "network.cleartext")]
    NetworkCleartext,
    #[serde(rename = "network.console")]
    NetworkConsole,
    #[serde(rename = "network.deny")]
    NetworkDeny,
    #[serde(rename = "network.deny_requests")]
    NetworkDenyRequests,
    #[serde(rename = "network.host")]
    NetworkHost,
    #[serde(rename = "network.learn")]
    NetworkLearn,
    #[serde(rename = "network.limit")]
    NetworkLimit,
    #[serde(rename = "network.lookup")]
    NetworkLookup,
    #[serde(rename = "network.malformed")]
    NetworkMalformed,
    #[serde(rename = "network.override")]
    NetworkOverride,
    #[serde(rename = "network.path")]
    NetworkPath,
    #[serde(rename = "network.reload")]
    NetworkReload,
    #[serde(rename = "network.requests")]
    NetworkRequests,
    #[serde(rename = "network.unlisted")]
    NetworkUnlisted,
    #[serde(rename = "network.when_tainted")]
    NetworkWhenTainted,
    #[serde(rename = "inference.allow")]
    InferenceAllow,
    #[serde(rename = "inference.body")]
    InferenceBody,
    #[serde(rename = "inference.endpoint")]
    InferenceEndpoint,
    #[serde(rename = "inference.login")]
    InferenceLogin,
    #[serde(rename = "inference.max_requests")]
    InferenceMaxRequests,
    #[serde(rename = "inference.no_route")]
    InferenceNoRoute,
    #[serde(rename = "inference.override")]
    InferenceOverride,
    #[serde(rename = "inference.reply")]
    InferenceReply,
    #[serde(rename = "inference.routes")]
    InferenceRoutes,
    #[serde(rename = "inference.when_tainted")]
    InferenceWhenTainted,
    #[serde(rename = "rails.action")]
    RailsAction,
    #[serde(rename = "rails.action.incomplete")]
    RailsActionIncomplete,
    #[serde(rename = "rails.action.notice")]
    RailsActionNotice,
    #[serde(rename = "rails.action.path")]
    RailsActionPath,
    #[serde(rename = "rails.guard")]
    RailsGuard,
    #[serde(rename = "rails.guard.failed")]
    RailsGuardFailed,
    #[serde(rename = "rails.memory")]
    RailsMemory,
    #[serde(rename = "rails.memory.invisible")]
    RailsMemoryInvisible,
    #[serde(rename = "rails.memory.notice")]
    RailsMemoryNotice,
    #[serde(rename = "rails.secret")]
    RailsSecret,
    #[serde(rename = "rails.unreadable")]
    RailsUnreadable,
    #[serde(rename = "actions.catalog")]
    ActionsCatalog,
    #[serde(rename = "actions.decision")]
    ActionsDecision,
    #[serde(rename = "actions.error")]
    ActionsError,
    #[serde(rename = "actions.evidence")]
    ActionsEvidence,
    #[serde(rename = "actions.grant")]
    ActionsGrant,
    #[serde(rename = "actions.idempotency")]
    ActionsIdempotency,
    #[serde(rename = "actions.malformed")]
    ActionsMalformed,
    #[serde(rename = "actions.params")]
    ActionsParams,
    #[serde(rename = "actions.profile")]
    ActionsProfile,
    #[serde(rename = "actions.proposal")]
    ActionsProposal,
    #[serde(rename = "actions.when_tainted")]
    ActionsWhenTainted,
    #[serde(rename = "skills.conflict")]
    SkillsConflict,
    #[serde(rename = "skills.files")]
    SkillsFiles,
    #[serde(rename = "skills.privilege")]
    SkillsPrivilege,
    #[serde(rename = "skills.provenance")]
    SkillsProvenance,
    #[serde(rename = "skills.revoked")]
    SkillsRevoked,
    #[serde(rename = "skills.rules")]
    SkillsRules,
    #[serde(rename = "skills.schema")]
    SkillsSchema,
    #[serde(rename = "rails")]
    Rails,
    /// One that a profile, a blueprint or a step of a plan has named.
    #[serde(untagged)]
    Given(String),
}

impl fmt::Display for RuleName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_stored_and_shown_as_plain_text() {
        for (name, text) in [
            (RuleName::NetworkDenyRequests, "network.deny_requests"),
            (
                RuleName::Given("rails.action.wipe".into()),
                "rails.action.wipe",
            ),
        ] {
            assert_eq!(name.to_string(), text);
            assert_eq!(serde_json::json!(name), text);
            assert_eq!(
                RuleName::deserialize(serde_json::json!(text)).unwrap(),
                name
            );
        }
    }
}

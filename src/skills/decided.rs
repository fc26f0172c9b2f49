//! What the gate made of a proposal, as the log and the operator are told it.

use super::ledger::{Change, Proposal};
use super::store::Store;
use crate::gate::{Layer, Question};
use crate::policy::skills::DEFAULT_STORE;
use crate::policy::{Decision, Remedy, RuleName, Verdict};
use crate::text;

pub struct Decided {
    pub name: String,
    pub version: usize,
    pub proposal: Proposal,
}

impl Decided {
    pub fn subject(&self) -> String {
        let what = if self.proposal.change == Change::Deletion {
            "deletion of the skill"
        } else {
            "skill"
        };
        format!("the {what} {}", text::line(&self.name))
    }

    pub fn command(&self, verb: &str, store: &Store) -> String {
        let store = if store.name == DEFAULT_STORE {
            String::new()
        } else {
            format!(" --store {}", store.name)
        };
        format!(
            "nemogate skills {verb} {}{store}",
            text::shell_word(format!("{}@{}", self.name, self.version))
        )
    }

    /// The command that would put it in force. None does for what is not a well-formed skill.
    pub fn remedy(&self, store: &Store) -> Option<String> {
        let Decision { verdict, rule, .. } = &self.proposal.decision;
        match verdict {
            Verdict::Ask => Some(self.command("approve", store)),
            Verdict::Deny if !matches!(rule, RuleName::SkillsFiles | RuleName::SkillsSchema) => {
                Some(self.command("approve --force", store))
            }
            _ => None,
        }
    }

    pub fn for_the_log(&self, store: &Store) -> (Question, Decision) {
        let question = Question::new(Layer::Skills, self.subject())
            .with("rail", "memory")
            .with("store", store.name.as_str())
            .with("skill", self.name.as_str())
            .with("version", self.version)
            .with("provenance", self.proposal.provenance.to_string())
            .with("digest", self.proposal.change.digest().map(String::from));
        (
            question,
            Decision {
                remedy: self.remedy(store).map(Remedy::Step),
                ..self.proposal.decision.clone()
            },
        )
    }
}

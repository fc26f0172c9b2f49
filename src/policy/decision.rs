use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Ordered from least to most strict.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allow,
    Ask,
    Deny,
}

/// The answer of any layer: network, rails, actions or skills.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    #[serde(rename = "decision")]
    pub verdict: Verdict,
    pub rule: String,
    pub reason: String,
    /// The flag or command that would allow it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

impl Decision {
    pub fn new(verdict: Verdict, rule: impl Into<String>, reason: impl Into<String>) -> Self {
        Self {
            verdict,
            rule: rule.into(),
            reason: reason.into(),
            remedy: None,
        }
    }

    pub fn allow(rule: impl Into<String>, reason: impl Into<String>) -> Self {
        Self::new(Verdict::Allow, rule, reason)
    }

    pub fn deny(rule: impl Into<String>, reason: impl Into<String>) -> Self {
        Self::new(Verdict::Deny, rule, reason)
    }

    pub fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self {
            remedy: Some(remedy.into()),
            ..self
        }
    }

    pub fn is_allowed(&self) -> bool {
        self.verdict == Verdict::Allow
    }

    /// The stricter of two decisions; the first one on a tie.
    pub fn tighten(self, other: Self) -> Self {
        if other.verdict > self.verdict {
            other
        } else {
            self
        }
    }
}

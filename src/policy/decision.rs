use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::RuleName;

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
    pub rule: RuleName,
    pub reason: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<Remedy>,
}

impl Decision {
    pub fn new(verdict: Verdict, rule: RuleName, reason: impl Into<String>) -> Self {
        Self {
            verdict,
            rule,
            reason: reason.into(),
            remedy: None,
        }
    }

    pub fn allow(rule: RuleName, reason: impl Into<String>) -> Self {
        Self::new(Verdict::Allow, rule, reason)
    }

    pub fn deny(rule: RuleName, reason: impl Into<String>) -> Self {
        Self::new(Verdict::Deny, rule, reason)
    }

    pub fn with_remedy(self, remedy: Remedy) -> Self {
        Self {
            remedy: Some(remedy),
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

/// What would allow it. It is stored as the text that the operator is shown.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", from = "String")]
pub enum Remedy {
    /// A host, as a shell word. A live sandbox can be given it too.
    AllowHost(String),
    /// Any other flag of `run`, with its value.
    Flag(String),
    /// A command, or an edit of a profile.
    Step(String),
}

const ALLOW_HOST: &str = "--allow-host ";

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::AllowHost(host) => write!(f, "{ALLOW_HOST}{host}"),
            Self::Flag(text) | Self::Step(text) => f.write_str(text),
        }
    }
}

impl From<Remedy> for String {
    fn from(remedy: Remedy) -> Self {
        remedy.to_string()
    }
}

impl From<String> for Remedy {
    fn from(stored: String) -> Self {
        match stored.strip_prefix(ALLOW_HOST) {
            Some(host) => Self::AllowHost(host.into()),
            None if stored.starts_with("--") => Self::Flag(stored),
            None => Self::Step(stored),
        }
    }
}

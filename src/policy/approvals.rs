//! The `[approvals]` section.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::merge_fields;
use super::units::Span;

const FIVE_MINUTES: Span = Span(Duration::from_secs(300));

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Approvals {
    timeout: Option<Span>,
    grant_lifetime: Option<Span>,
}

merge_fields!(Approvals: timeout, grant_lifetime);

impl Approvals {
    /// How long a request waits for a person.
    pub fn timeout(&self) -> Span {
        self.timeout.unwrap_or(FIVE_MINUTES)
    }

    /// How long an approved action may wait to be executed.
    pub fn grant_lifetime(&self) -> Span {
        self.grant_lifetime.unwrap_or(FIVE_MINUTES)
    }
}

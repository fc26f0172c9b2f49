//! What a profile says: its types, how profiles merge, and the one decision type. No I/O.

pub mod access;
pub mod actions;
pub mod address;
pub mod agent;
pub mod approvals;
pub mod credential;
mod decision;
pub mod guard;
pub mod home;
pub mod host;
pub mod import;
pub mod inference;
pub mod locked;
pub mod network;
#[cfg(test)]
mod network_tests;
mod parse;
pub mod rails;
pub mod request;
mod rule_name;
pub mod skills;
pub mod units;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use decision::{Decision, Remedy, Verdict};
pub use parse::from_toml;
pub use rule_name::RuleName;

/// One profile as written or, once merged, the whole policy of a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub extends: Vec<String>,
    pub filesystem: locked::Filesystem,
    pub process: locked::Process,
    pub network: network::Network,
    pub inference: inference::Inference,
    pub rails: rails::Rails,
    pub skills: skills::Skills,
    pub approvals: approvals::Approvals,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub actions: Vec<actions::Action>,
    pub agent: agent::Agent,
}

impl Profile {
    /// Every credential that the parent holds: for hosts, for the routes in force, and for guards.
    pub fn credentials(&self) -> impl Iterator<Item = &credential::Credential> {
        let of_routes = self.inference.in_force().map(|route| &route.key);
        let of_guards = self.rails.guards.iter().map(|guard| &guard.key);
        self.network
            .credentials()
            .chain(of_routes.chain(of_guards).flatten())
    }
}

/// Lists add up, and a later scalar wins.
pub trait Merge {
    fn merge(&mut self, later: Self);
}

impl<T> Merge for Option<T> {
    fn merge(&mut self, later: Self) {
        if later.is_some() {
            *self = later;
        }
    }
}

impl<T: PartialEq> Merge for Vec<T> {
    fn merge(&mut self, later: Self) {
        // Comparing only with earlier profiles keeps one long list linear.
        let earlier = self.len();
        for item in later {
            if !self[..earlier].contains(&item) {
                self.push(item);
            }
        }
    }
}

impl<K: Ord, V> Merge for std::collections::BTreeMap<K, V> {
    fn merge(&mut self, later: Self) {
        self.extend(later);
    }
}

/// Merges a struct field by field. A field left out of the list does not compile.
macro_rules! merge_fields {
    ($type:ty: $($field:ident),+ $(,)?) => {
        impl $crate::policy::Merge for $type {
            fn merge(&mut self, later: Self) {
                let Self { $($field),+ } = later;
                $($crate::policy::Merge::merge(&mut self.$field, $field);)+
            }
        }
    };
}
use merge_fields;

merge_fields! { Profile:
    description,
    extends,
    filesystem,
    process,
    network,
    inference,
    rails,
    skills,
    approvals,
    actions,
    agent,
}

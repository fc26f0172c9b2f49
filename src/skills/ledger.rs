//! What has happened in a store, and what that comes to. The journal is the only source of truth.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::policy::{Decision, Verdict};
use crate::state::RunId;

/// Stamped by the parent. Nothing in a skill has a say in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Provenance {
    User,
    Model,
    External,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Content(Digest),
    Deletion,
    /// It could not be copied safely, so its bytes were not kept.
    Unreadable,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proposal {
    pub change: Change,
    pub description: String,
    pub provenance: Provenance,
    pub run: Option<RunId>,
    /// Why that run was tainted.
    pub taint: Option<String>,
    /// The version that its author started from.
    pub base: Option<usize>,
    pub decision: Decision,
}

/// The operator's word on a version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ruling {
    Approved,
    Rejected,
    Revoked,
    Restored,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Proposed(Box<Proposal>),
    Ruled(Ruling),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub time: String,
    pub name: String,
    /// A skill's proposals are numbered from 1.
    pub version: usize,
    pub event: Event,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Active,
    Held,
    Rejected,
    Revoked,
    Replaced,
    /// A deletion that was carried out.
    Deleted,
}

#[derive(Clone, Debug)]
pub struct Version {
    pub number: usize,
    pub time: String,
    pub proposal: Proposal,
    pub status: Status,
    /// The operator's last word on it.
    pub ruling: Option<Ruling>,
}

#[derive(Default)]
pub struct Skill {
    pub versions: Vec<Version>,
    /// Where in the journal the active version last changed.
    pub changed_at: Option<u64>,
    /// The operator took it away, and has not put it back.
    pub is_revoked: bool,
}

#[derive(Default)]
pub struct Ledger {
    pub skills: BTreeMap<String, Skill>,
}

impl Change {
    pub fn digest(self) -> Option<Digest> {
        if let Self::Content(digest) = self {
            Some(digest)
        } else {
            None
        }
    }
}

impl Proposal {
    /// What the gate did with it.
    pub fn fate(&self) -> &'static str {
        match self.decision.verdict {
            Verdict::Allow => "accepted",
            Verdict::Ask => "held",
            Verdict::Deny => "rejected",
        }
    }
}

impl Skill {
    pub fn active(&self) -> Option<&Version> {
        self.versions
            .iter()
            .rfind(|version| version.status == Status::Active)
    }

    pub fn version(&self, number: usize) -> Option<&Version> {
        self.versions.get(number.checked_sub(1)?)
    }

    fn put_in_force(&mut self, number: usize, at: u64) {
        for version in &mut self.versions {
            if version.number == number {
                version.status = if version.proposal.change == Change::Deletion {
                    Status::Deleted
                } else {
                    Status::Active
                };
            } else if version.status == Status::Active {
                version.status = Status::Replaced;
            }
        }
        (self.changed_at, self.is_revoked) = (Some(at), false);
    }
}

impl Ledger {
    /// The version that runs get, with its digest.
    pub fn active(&self, name: &str) -> Option<(usize, Digest)> {
        let version = self.skills.get(name)?.active()?;
        Some((version.number, version.proposal.change.digest()?))
    }

    /// Takes in the entry that starts at byte `at` of the journal, or later.
    pub fn add(
        &mut self,
        Entry {
            time,
            name,
            version: number,
            event,
        }: Entry,
        at: u64,
    ) {
        let skill = self.skills.entry(name).or_default();
        match event {
            Event::Proposed(proposal) => {
                let verdict = proposal.decision.verdict;
                let status = if verdict == Verdict::Ask {
                    Status::Held
                } else {
                    Status::Rejected
                };
                skill.versions.push(Version {
                    number,
                    time,
                    proposal: *proposal,
                    status,
                    ruling: None,
                });
                if verdict == Verdict::Allow {
                    skill.put_in_force(number, at);
                }
            }
            Event::Ruled(ruling) => {
                let Some(version) = skill
                    .versions
                    .iter_mut()
                    .rfind(|version| version.number == number)
                else {
                    return;
                };
                version.ruling = Some(ruling);
                match ruling {
                    Ruling::Approved | Ruling::Restored => skill.put_in_force(number, at),
                    Ruling::Rejected => version.status = Status::Rejected,
                    Ruling::Revoked => {
                        version.status = Status::Revoked;
                        (skill.changed_at, skill.is_revoked) = (Some(at), true);
                    }
                }
            }
        }
    }
}

macro_rules! shown_as_stored {
    ($($type:ty),+) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.serialize(f)
            }
        }
    )+};
}
shown_as_stored!(Provenance, Ruling, Status);

//! What has happened in a store, and what that comes to. The journal is the only source of truth.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::policy::{Decision, Verdict};
use crate::state::{RepositoryId, RunId};

/// Whose runs get a version.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    /// Those of every repository that has no version of its own.
    #[default]
    Shared,
    Repository(RepositoryId),
}

impl Scope {
    pub fn repository(&self) -> Option<&RepositoryId> {
        match self {
            Self::Shared => None,
            Self::Repository(repository) => Some(repository),
        }
    }
}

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
    #[serde(default)]
    pub scope: Scope,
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
    /// A repository's version becomes everyone's.
    Shared,
    /// A repository's version gives way to the shared one.
    Withdrawn,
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
    /// The proposal's, until it is shared.
    pub scope: Scope,
    pub status: Status,
    /// The operator's last word on it.
    pub ruling: Option<Ruling>,
}

#[derive(Default)]
pub struct Skill {
    pub versions: Vec<Version>,
    /// A version's number. A repository's may be that of a deletion, which hides the shared version.
    in_force: BTreeMap<Scope, usize>,
    /// Where in the journal the version in force last changed.
    changed_at: BTreeMap<Scope, u64>,
    /// Where the operator took it away, and has not put it back.
    revoked: BTreeSet<Scope>,
}

#[derive(Default)]
pub struct Ledger {
    pub skills: BTreeMap<String, Skill>,
    /// Each that has proposed something, as it was known the first time.
    pub repositories: Vec<RepositoryId>,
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
    /// The version that runs in this scope get.
    pub fn active(&self, scope: &Scope) -> Option<&Version> {
        let in_force = self.own(scope).or(self.own(&Scope::Shared));
        in_force.filter(|version| version.status == Status::Active)
    }

    /// The version or deletion that is in force in this very scope.
    pub fn own(&self, scope: &Scope) -> Option<&Version> {
        self.version(*self.in_force.get(scope)?)
    }

    pub fn is_in_force(&self, version: &Version) -> bool {
        self.in_force.get(&version.scope) == Some(&version.number)
    }

    /// The repositories that do not follow the shared version.
    pub fn overriding(&self) -> impl Iterator<Item = &RepositoryId> {
        self.in_force.keys().filter_map(Scope::repository)
    }

    pub fn is_revoked(&self, scope: &Scope) -> bool {
        self.revoked.contains(scope)
            || (self.own(scope).is_none() && self.revoked.contains(&Scope::Shared))
    }

    /// Whether what runs in this scope get may have changed at this place in the journal, or later.
    pub fn has_changed_since(&self, scope: &Scope, since: u64) -> bool {
        let has_changed = |scope| self.changed_at.get(scope).is_some_and(|at| *at >= since);
        has_changed(scope) || has_changed(&Scope::Shared)
    }

    pub fn version(&self, number: usize) -> Option<&Version> {
        // Numbers rise, with gaps where lines of the journal were lost.
        let found = self
            .versions
            .binary_search_by_key(&number, |version| version.number);
        self.versions.get(found.ok()?)
    }

    pub fn last_number(&self) -> usize {
        self.versions.last().map_or(0, |version| version.number)
    }

    fn put_in_force(&mut self, index: usize, at: u64) {
        let scope = self.versions[index].scope.clone();
        self.take_out_of_force(&scope, at);
        self.revoked.remove(&scope);
        let hides_shared = self.in_force.contains_key(&Scope::Shared);
        let version = &mut self.versions[index];
        let is_deletion = version.proposal.change == Change::Deletion;
        version.status = if is_deletion {
            Status::Deleted
        } else {
            Status::Active
        };
        if !is_deletion || hides_shared {
            self.in_force.insert(scope, version.number);
        }
    }

    fn take_out_of_force(&mut self, scope: &Scope, at: u64) {
        let number = self.in_force.remove(scope);
        for version in &mut self.versions {
            if Some(version.number) == number && version.status == Status::Active {
                version.status = Status::Replaced;
            }
        }
        self.changed_at.insert(scope.clone(), at);
    }

    fn apply(&mut self, ruling: Ruling, index: usize, at: u64) {
        let scope = self.versions[index].scope.clone();
        self.versions[index].ruling = Some(ruling);
        match ruling {
            Ruling::Approved | Ruling::Restored => self.put_in_force(index, at),
            Ruling::Rejected => self.versions[index].status = Status::Rejected,
            Ruling::Revoked => {
                self.take_out_of_force(&scope, at);
                self.versions[index].status = Status::Revoked;
                self.revoked.insert(scope);
            }
            Ruling::Shared => {
                self.take_out_of_force(&scope, at);
                self.versions[index].scope = Scope::Shared;
                self.put_in_force(index, at);
            }
            Ruling::Withdrawn => self.take_out_of_force(&scope, at),
        }
    }
}

impl Ledger {
    /// The version that runs in this scope get, with its digest.
    pub fn active(&self, name: &str, scope: &Scope) -> Option<(usize, Digest)> {
        let version = self.skills.get(name)?.active(scope)?;
        Some((version.number, version.proposal.change.digest()?))
    }

    /// A repository keeps its scope when it is renamed or cloned anew.
    pub fn scope_of(&self, repository: Option<&RepositoryId>) -> Scope {
        let Some(repository) = repository else {
            return Scope::Shared;
        };
        let known = repository.find_in(self.repositories.iter());
        Scope::Repository(known.unwrap_or(repository).clone())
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
        match event {
            Event::Proposed(proposal) => {
                let skill = self.skills.entry(name).or_default();
                let verdict = proposal.decision.verdict;
                let status = if verdict == Verdict::Ask {
                    Status::Held
                } else {
                    Status::Rejected
                };
                if let Some(repository) = proposal.scope.repository()
                    && !self.repositories.contains(repository)
                {
                    self.repositories.push(repository.clone());
                }
                skill.versions.push(Version {
                    number,
                    time,
                    scope: proposal.scope.clone(),
                    proposal: *proposal,
                    status,
                    ruling: None,
                });
                if verdict == Verdict::Allow {
                    skill.put_in_force(skill.versions.len() - 1, at);
                }
            }
            Event::Ruled(ruling) => {
                let is_meant = |version: &Version| version.number == number;
                if let Some(skill) = self.skills.get_mut(&name)
                    && let Some(index) = skill.versions.iter().rposition(is_meant)
                {
                    skill.apply(ruling, index, at);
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

//! The gate on the store: every new skill, edit and deletion is decided here.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;

use super::check::{self};
use super::content::Content;
use super::decided::Decided;
use super::ledger::{
    Change, Entry, Event, Ledger, Proposal, Provenance, Ruling, Scope, Skill, Status, Version,
};
use super::store::Store;
use crate::policy::{Decision, RuleName, Verdict};
use crate::rails::MemoryRail;
use crate::staging::Tree;
use crate::state::RunId;

pub enum Author {
    Operator,
    Run {
        run: RunId,
        taint: Option<String>,
        /// Why the rules that it ran under cannot be applied, if they cannot.
        doubt: Option<String>,
    },
}

/// Changes to a store, which has no other writer meanwhile. Nothing counts before [`Commit::finish`].
pub(super) struct Commit<'a> {
    pub store: &'a Store,
    pub ledger: Ledger,
    entries: Vec<Entry>,
    /// Below the store's folder.
    unflushed: Vec<PathBuf>,
    began_at: u64,
    _turn: File,
}

impl<'a> Commit<'a> {
    pub fn begin(store: &'a Store) -> Result<Self> {
        let _turn = store.lock()?;
        store.repair_journal()?;
        let (ledger, began_at) = (store.ledger()?, store.journal().length()?);
        Ok(Self {
            store,
            ledger,
            entries: Vec::new(),
            unflushed: Vec::new(),
            began_at,
            _turn,
        })
    }

    /// `content` is what the author left under `name`, which is empty for a deletion, or why it is
    /// unreadable. `base` is the version it started from. Gives `None` if that changes nothing.
    pub fn propose(
        &mut self,
        rail: &MemoryRail,
        author: &Author,
        scope: &Scope,
        name: &str,
        base: Option<usize>,
        content: Result<Content>,
    ) -> Result<Option<Decided>> {
        let change = match &content {
            Ok(content) if content.files.is_empty() => Change::Deletion,
            Ok(content) => Change::Content(content.digest()?),
            Err(_) => Change::Unreadable,
        };
        let none = Skill::default();
        let skill = self.ledger.skills.get(name).unwrap_or(&none);
        let mut proposal = stamp(author, scope, change, base);
        if let Some(earlier) = skill
            .versions
            .iter()
            .rfind(|earlier| repeats(&proposal, earlier))
        {
            return Ok(Some(Decided {
                name: name.into(),
                version: earlier.number,
                proposal: earlier.proposal.clone(),
            }));
        }
        if change
            == skill
                .active(scope)
                .map_or(Change::Deletion, |active| active.proposal.change)
        {
            return Ok(None);
        }
        let mut objections = Vec::new();
        match (&content, change) {
            (Ok(content), Change::Content(digest)) => {
                let checked = check::check(rail, name, content);
                proposal.description = checked.description;
                objections.push(checked.decision);
                objections.extend(
                    checked
                        .privilege
                        .map(|reason| hold(RuleName::SkillsPrivilege, reason)),
                );
                self.store.keep(content, digest)?;
                let folder = Path::new("versions").join(digest.hex());
                self.unflushed.extend(
                    content
                        .files
                        .keys()
                        .map(|path| folder.join(path))
                        .chain([folder.clone()]),
                );
            }
            (Err(error), _) => {
                objections.push(Decision::deny(RuleName::SkillsFiles, format!("{error:#}")))
            }
            _ => {}
        }
        proposal.decision = decide(author, &proposal, skill, objections);
        let version = skill.last_number() + 1;
        self.add(name, version, Event::Proposed(proposal.clone().into()));
        Ok(Some(Decided {
            name: name.into(),
            version,
            proposal,
        }))
    }

    pub fn add(&mut self, name: &str, version: usize, event: Event) {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let entry = Entry {
            time,
            name: name.into(),
            version,
            event,
        };
        self.ledger.add(entry.clone(), self.began_at);
        self.entries.push(entry);
    }

    /// Files first, then the journal that names them, then the view that follows the journal.
    pub fn finish(self) -> Result<()> {
        if !self.entries.is_empty() {
            Tree::open(&self.store.root)?.sync(
                &self
                    .unflushed
                    .iter()
                    .map(PathBuf::as_path)
                    .collect::<Vec<_>>(),
            )?;
            self.store.journal().append(&self.entries)?.sync_data()?;
            self.store.refresh_views(&self.ledger)?;
        }
        Ok(())
    }
}

fn stamp(author: &Author, scope: &Scope, change: Change, base: Option<usize>) -> Proposal {
    let (provenance, run, taint, reason) = match author {
        Author::Operator => (Provenance::User, None, None, "the operator added it"),
        Author::Run { run, taint, .. } => {
            let provenance = if taint.is_some() {
                Provenance::External
            } else {
                Provenance::Model
            };
            (
                provenance,
                Some(run.clone()),
                taint.clone(),
                "an untainted run wrote it, and no rule objects",
            )
        }
    };
    let decision = Decision::allow(RuleName::SkillsProvenance, reason);
    Proposal {
        change,
        description: String::new(),
        provenance,
        scope: scope.clone(),
        run,
        taint,
        base,
        decision,
    }
}

/// A commit that was killed is made again, and a held version may be written again by any run.
fn repeats(proposal: &Proposal, earlier: &Version) -> bool {
    let is_same_run = earlier.proposal.run == proposal.run;
    let is_waiting = earlier.status == Status::Held
        && earlier.proposal.base == proposal.base
        && earlier.scope == proposal.scope;
    proposal.run.is_some()
        && earlier.proposal.change == proposal.change
        && (is_same_run || is_waiting)
}

fn hold(rule: RuleName, reason: impl Into<String>) -> Decision {
    Decision::new(Verdict::Ask, rule, reason)
}

/// The strictest objection wins, and of equal ones the first.
fn decide(
    author: &Author,
    proposal: &Proposal,
    skill: &Skill,
    objections: Vec<Decision>,
) -> Decision {
    let Author::Run { taint, doubt, .. } = author else {
        // The operator is the person for whom anything would be held.
        let denial = objections
            .into_iter()
            .find(|objection| objection.verdict == Verdict::Deny);
        return denial.unwrap_or_else(|| proposal.decision.clone());
    };
    let was_refused = |version: &Version| {
        version.proposal.change == proposal.change
            && matches!(version.ruling, Some(Ruling::Rejected | Ruling::Revoked))
    };
    let active = skill.active(&proposal.scope).map(|active| active.number);
    let of_its_origin = [
        taint.as_ref().map(|taint| {
            hold(
                RuleName::SkillsProvenance,
                format!("a tainted run wrote it: {taint}"),
            )
        }),
        doubt
            .as_ref()
            .map(|doubt| hold(RuleName::SkillsRules, doubt)),
        skill
            .is_revoked(&proposal.scope)
            .then(|| hold(RuleName::SkillsRevoked, "you revoked a skill of this name")),
        skill.versions.iter().any(was_refused).then(|| {
            hold(
                RuleName::SkillsRevoked,
                "you refused this very change before",
            )
        }),
        (active != proposal.base).then(|| {
            hold(
                RuleName::SkillsConflict,
                "the store has a version that this run did not see",
            )
        }),
    ];
    of_its_origin
        .into_iter()
        .flatten()
        .chain(objections)
        .fold(proposal.decision.clone(), Decision::tighten)
}

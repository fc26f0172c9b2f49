//! Proposing. It changes nothing outside, and authorises nothing.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::proposal::{Exact, Proposal, Stage, Terms};
use super::receipt::{Digests, Outcome, Receipt};
use super::{Desk, keys};
use crate::audit::Kind;
use crate::gate::queue::new_id;
use crate::gate::ticket::Ticket;
use crate::gate::{Policy, shortened};
use crate::policy::actions::{self, Action, Bound, Params};
use crate::policy::{Decision, RuleName, Verdict};
use crate::sync::lock;

const MOST_PROPOSALS: usize = 10_000;
const PARAMS_RECORDED: usize = 32;

/// Why something goes no further, and what its receipt calls that.
pub(super) enum Stop {
    Denied(Outcome, Decision),
    Waits(Arc<Ticket>),
}

impl From<Decision> for Stop {
    fn from(denial: Decision) -> Self {
        Self::Denied(Outcome::Refused, denial)
    }
}

impl From<anyhow::Error> for Stop {
    fn from(error: anyhow::Error) -> Self {
        Self::Denied(
            Outcome::Failed,
            Decision::deny(RuleName::ActionsError, format!("{error:#}")),
        )
    }
}

impl Stop {
    pub fn stale(why: impl std::fmt::Display) -> Self {
        Self::Denied(
            Outcome::Stale,
            Decision::deny(RuleName::ActionsEvidence, format!("{why:#}")),
        )
    }
}

pub(super) fn bind<'a>(
    catalog: &'a [Action],
    name: &str,
    params: &Params,
) -> Result<(&'a Action, Bound), Decision> {
    let denial = |rule: RuleName| move |error| Decision::deny(rule, format!("{error:#}"));
    let action = actions::find(catalog, name).map_err(denial(RuleName::ActionsCatalog))?;
    Ok((
        action,
        action
            .bind(params)
            .map_err(denial(RuleName::ActionsParams))?,
    ))
}

impl Desk {
    pub(super) fn propose(
        self: &Arc<Self>,
        name: &str,
        params: &Params,
        key: Option<String>,
    ) -> Result<Value> {
        ensure!(
            lock(&self.proposals).len() < MOST_PROPOSALS,
            "a run may make at most {MOST_PROPOSALS} proposals"
        );
        let recorded = params
            .iter()
            .take(PARAMS_RECORDED)
            .map(|(n, v)| (shortened(n.clone()), shortened(v.clone())));
        let mut receipt = Receipt {
            action: Some(shortened(name.into())),
            params: recorded.collect(),
            idempotency_key: key.clone().map(shortened),
            ..Receipt::new(new_id()?)
        };
        let (
            id,
            Decision {
                verdict,
                rule,
                reason,
                ..
            },
        ) = match self.consider(&mut receipt, name, params, key) {
            Ok(accepted) => accepted,
            Err(Stop::Waits(ticket)) => (receipt.id, ticket.proposed.clone()),
            Err(Stop::Denied(outcome, denial)) => {
                let id = receipt.id.clone();
                self.keep(
                    &id,
                    Stage::Closed(self.refuse(receipt, outcome, denial.clone())?.place),
                );
                (
                    id,
                    Decision {
                        reason: shortened(denial.reason),
                        ..denial
                    },
                )
            }
        };
        Ok(json!({ "id": id, "decision": verdict, "rule": rule, "reason": reason }))
    }

    fn consider(
        self: &Arc<Self>,
        receipt: &mut Receipt,
        name: &str,
        params: &Params,
        key: Option<String>,
    ) -> Result<(String, Decision), Stop> {
        let (policy, id) = (self.gate.policy(), receipt.id.clone());
        let (exact, decision) = self.decide(&policy, receipt, name, params)?;
        let (action, frozen) = (
            exact.digest()?,
            self.freeze(&exact.bound.inputs).map_err(Stop::stale)?,
        );
        if let Some(key) = &key {
            keys::check(key)
                .map_err(|error| Decision::deny(RuleName::ActionsIdempotency, error.to_string()))?;
            if let Some(place) = self.claim(key, action, frozen.digest).earlier()?? {
                let id = place.id.clone();
                lock(&self.proposals)
                    .entry(id.clone())
                    .or_insert_with(|| proposal(&id, Stage::Closed(place)));
                return Ok((
                    id,
                    Decision::allow(
                        RuleName::ActionsIdempotency,
                        "it was executed before; `execute` gives that receipt",
                    ),
                ));
            }
            if let Some(other) = self
                .open_with(|terms, _| terms.key.as_ref() == Some(key) && terms.bound != exact.bound)
            {
                return Err(keys::reused(&other).into());
            }
        }
        let evidence = self.gather(&id, &exact, &frozen).map_err(Stop::stale)?;
        let digests = Digests {
            action,
            policy: policy.digest,
            evidence: evidence.digest,
        };
        let terms = Arc::new(Terms {
            bound: exact.bound,
            key,
            digests,
            evidence,
        });
        let is_same = |open: &Terms, ticket: Option<&Ticket>| {
            (open.digests, &open.key) == (digests, &terms.key)
                && ticket.is_some() == (decision.verdict == Verdict::Ask)
                && is_still_good(&policy, open, ticket)
        };
        if let Some(same) = self.open_with(is_same) {
            return Ok((same, decision));
        }
        let record = json!({ "id": id, "subject": receipt.subject(), "decision": decision.verdict, "digests": digests });
        self.gate.log().append(Kind::Proposal, &record)?;
        let proposal = self.keep(&id, Stage::Open(terms.clone(), None));
        if decision.verdict == Verdict::Ask {
            receipt.digests = Some(digests);
            return Err(Stop::Waits(self.ask(
                &proposal,
                &terms,
                &exact.policy,
                &decision,
            )?));
        }
        Ok((id, decision))
    }

    /// Can the tool do it, and does the policy in force allow it? Both go on the receipt.
    pub(super) fn decide(
        &self,
        policy: &Policy,
        receipt: &mut Receipt,
        name: &str,
        params: &Params,
    ) -> Result<(Exact, Decision), Stop> {
        let bound = bind(&policy.profile.actions, name, params);
        receipt.in_catalog = bound.is_ok();
        let (action, bound) = bound?;
        let decision = receipt
            .policy
            .insert(action.decide(self.gate.taint().is_some()))
            .clone();
        if decision.verdict == Verdict::Deny {
            return Err(decision.into());
        }
        let policy = self.plan.policy_for(action, &self.state, &self.blueprint);
        let policy = policy
            .map_err(|error| Decision::deny(RuleName::ActionsProfile, format!("{error:#}")))?;
        Ok((
            Exact {
                bound,
                policy,
                taints: action.taints,
            },
            decision,
        ))
    }

    /// Puts a proposal before the operator. A denial gets its receipt whether or not the agent comes back.
    pub(super) fn ask(
        self: &Arc<Self>,
        proposal: &Arc<Proposal>,
        terms: &Arc<Terms>,
        sandbox: &crate::policy::Profile,
        decision: &Decision,
    ) -> Result<Arc<Ticket>, Decision> {
        let ticket = self.gate.enqueue(
            Some(&proposal.id),
            &terms.question(&proposal.id, sandbox),
            decision,
        )?;
        *lock(&proposal.stage) = Stage::Open(terms.clone(), Some(ticket.clone()));
        let (desk, id, awaited) = (self.clone(), proposal.id.clone(), ticket.clone());
        tokio::spawn(async move {
            if !awaited.answered().await.decision.is_allowed() {
                let _ = desk.execute(&id, true).await;
            }
        });
        Ok(ticket)
    }

    fn keep(&self, id: &str, stage: Stage) -> Arc<Proposal> {
        lock(&self.proposals)
            .entry(id.into())
            .insert_entry(proposal(id, stage))
            .get()
            .clone()
    }

    /// The id of an open proposal that passes a test.
    fn open_with(&self, test: impl Fn(&Terms, Option<&Ticket>) -> bool) -> Option<String> {
        let passes = |one: &&Arc<Proposal>| matches!(one.stage(), Stage::Open(terms, ticket) if test(&terms, ticket.as_deref()));
        lock(&self.proposals)
            .values()
            .find(passes)
            .map(|found| found.id.clone())
    }
}

fn proposal(id: &str, stage: Stage) -> Arc<Proposal> {
    Arc::new(Proposal {
        id: id.into(),
        stage: stage.into(),
    })
}

/// Whether proposing the same again should give this proposal, instead of a fresh start.
fn is_still_good(policy: &Policy, terms: &Terms, ticket: Option<&Ticket>) -> bool {
    let action = actions::find(&policy.profile.actions, &terms.bound.name);
    let lifetime = policy.profile.approvals.grant_lifetime().0;
    action.is_ok_and(|action| terms.evidence.taken.age() < action.max_evidence_age().0)
        && ticket
            .and_then(Ticket::answer)
            .is_none_or(|given| given.decision.is_allowed() && given.at.age() < lifetime)
}

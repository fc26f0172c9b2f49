//! Executing a proposal. [`Desk::check_and_act`] has every step, in order.

use std::sync::Arc;

use anyhow::Result;
use serde_json::json;

use super::Desk;
use super::evidence::{Frozen, may_have_changed};
use super::keys::Claim;
use super::proposal::{Exact, Proposal, Stage, Terms};
use super::propose::Stop;
use super::receipt::{Digests, Effect, Grant, Outcome, Place, Receipt, Step};
use super::runner::Ran;
use crate::audit::Kind;
use crate::gate::Policy;
use crate::gate::queue::new_id;
use crate::gate::ticket::{Answer, Ticket};
use crate::policy::{Decision, RuleName, actions};
use crate::staging::changed_at;
use crate::sync::lock;

enum Progress {
    Receipt(String),
    Waits(Arc<Ticket>),
}

impl Desk {
    /// Gives the receipt. A proposal that waits for a person is held here until it is answered.
    pub(super) async fn execute(self: &Arc<Self>, id: &str, no_wait: bool) -> Result<String> {
        // Who asks: only this sandbox reaches this desk, and only its own proposals are on it.
        let Some(proposal) = lock(&self.proposals).get(id).cloned() else {
            let denial = Decision::deny(
                RuleName::ActionsProposal,
                format!("this sandbox has made no proposal {id:?}"),
            );
            let refuse =
                |desk: &Arc<Self>| desk.refuse(Receipt::new(new_id()?), Outcome::Refused, denial);
            return Ok(self.in_turn(&self.proposing, refuse).await?.line);
        };
        loop {
            let proposal = proposal.clone();
            match self
                .in_turn(&self.executing, move |desk| desk.attempt(&proposal))
                .await?
            {
                Progress::Receipt(line) => return Ok(line),
                Progress::Waits(_) if no_wait => {
                    return Ok(
                        json!({ "id": id, "decision": "ask", "reason": "it waits for approval" })
                            .to_string(),
                    );
                }
                Progress::Waits(ticket) => drop(ticket.answered().await),
            }
        }
    }

    fn attempt(self: &Arc<Self>, proposal: &Arc<Proposal>) -> Result<Progress> {
        let terms = match proposal.stage() {
            Stage::Closed(place) => return self.repeat(&place).map(Progress::Receipt),
            Stage::Open(terms, _) => terms,
        };
        let mut receipt = terms.receipt(&proposal.id);
        let (outcome, denial) = match self.check_and_act(proposal, &terms, &mut receipt) {
            Ok(line) => return Ok(Progress::Receipt(line)),
            Err(Stop::Waits(ticket)) => return Ok(Progress::Waits(ticket)),
            Err(Stop::Denied(outcome, denial)) => (outcome, denial),
        };
        let written = self.refuse(receipt, outcome, denial)?;
        // Stale evidence leaves the grant as it was, for when the evidence is back.
        if outcome != Outcome::Stale {
            *lock(&proposal.stage) = Stage::Closed(written.place);
        }
        Ok(Progress::Receipt(written.line))
    }

    fn check_and_act(
        self: &Arc<Self>,
        proposal: &Arc<Proposal>,
        terms: &Arc<Terms>,
        receipt: &mut Receipt,
    ) -> Result<String, Stop> {
        let claim = terms
            .key
            .as_ref()
            .map(|key| self.claim(key, terms.digests.action, terms.evidence.inputs));
        let _claimed = claim.as_ref().map(Claim::lock).transpose()?;
        if let Some(place) = claim
            .as_ref()
            .map(Claim::earlier)
            .transpose()?
            .transpose()?
            .flatten()
        {
            *lock(&proposal.stage) = Stage::Closed(place.clone());
            return Ok(self.repeat(&place)?);
        }

        let (exact, _) = self.authorise(proposal, terms, receipt)?;

        let frozen = self.freeze(&exact.bound.inputs).map_err(Stop::stale)?;
        if frozen.digest != terms.evidence.inputs {
            return Err(Stop::stale(
                "its inputs have changed since it was proposed; propose it again",
            ));
        } else if self
            .gather(&proposal.id, &exact, &frozen)
            .map_err(Stop::stale)?
            .digest
            != terms.digests.evidence
        {
            return Err(Stop::stale(
                "its evidence has changed since it was proposed; propose it again",
            ));
        }
        // That took time, in which a limit may have passed, the policy changed or the taint risen.
        let (exact, allowed) = self.authorise(proposal, terms, receipt)?;

        self.taint_ahead(&exact)?;
        let began = self.spend(proposal, claim.as_ref(), allowed, receipt)?;
        self.act(&exact, &frozen, began, receipt);
        Ok(self.write(receipt.clone())?.line)
    }

    /// Decides afresh, and then looks for the grant: so a grant never overrides a denial.
    fn authorise(
        self: &Arc<Self>,
        proposal: &Arc<Proposal>,
        terms: &Arc<Terms>,
        receipt: &mut Receipt,
    ) -> Result<(Exact, Decision), Stop> {
        let policy = self.gate.policy();
        receipt.digests = Some(Digests {
            policy: policy.digest,
            ..terms.digests
        });
        let (exact, decision) =
            self.decide(&policy, receipt, &terms.bound.name, &terms.bound.params)?;
        let grant = proposal
            .ticket()
            .map(|ticket| ticket.answer().ok_or(Stop::Waits(ticket)))
            .transpose()?;
        if let Some(refusal) = grant
            .as_ref()
            .filter(|answer| !answer.decision.is_allowed())
        {
            return Err(refusal.decision.clone().into());
        }
        check_terms(&policy, terms, &exact, grant.as_ref(), receipt)?;
        match grant {
            Some(grant) => Ok((exact, grant.decision)),
            None if decision.is_allowed() => Ok((exact, decision)),
            None => Err(Stop::Waits(self.ask(
                proposal,
                terms,
                &exact.policy,
                &decision,
            )?)),
        }
    }

    /// From here on neither the proposal nor its key can act again, whenever this process dies.
    /// Gives the time, as the file system tells it.
    fn spend(
        &self,
        proposal: &Proposal,
        claim: Option<&Claim>,
        allowed: Decision,
        receipt: &mut Receipt,
    ) -> Result<i64, Stop> {
        self.require_open()?;
        let (log, recorded) = (
            self.gate.log(),
            self.gate.settle(&receipt.question(), allowed),
        );
        if !recorded.is_allowed() {
            return Err(recorded.into());
        }
        let place = Place::next_in(log, &proposal.id);
        *lock(&proposal.stage) = Stage::Closed(place.clone());
        receipt
            .grant
            .iter_mut()
            .for_each(|grant| grant.spent = true);
        let reason =
            "nemogate was killed while it acted; look at the target before you try again".into();
        log.append_lasting(
            Kind::Action,
            &Receipt {
                outcome: Outcome::Failed,
                effect: Effect::Unknown,
                reason,
                ..receipt.clone()
            },
        )?;
        claim.map_or(Ok(()), |claim| claim.record(place))?;
        Ok(changed_at(
            &self
                .state
                .log_path(log.run())
                .metadata()
                .map_err(anyhow::Error::from)?,
        ))
    }

    /// Acts, verifies, and compensates if either fails.
    fn act(&self, exact: &Exact, frozen: &Frozen, began: i64, receipt: &mut Receipt) {
        let Exact { bound, policy, .. } = exact;
        let step = |receipt: &mut Receipt, name: &str, argv: &[String]| {
            let mut ran = self.run(&receipt.id, argv, policy, &frozen.folder);
            let is_shown = ran.failure().is_some() || (name == "run" && !ran.output.is_empty());
            if is_shown && let Err(error) = self.admit(exact, &ran) {
                ran = Ran {
                    output: String::new(),
                    errors: format!("its output is withheld: {error:#}"),
                    ..ran
                };
            }
            receipt.steps.push(Step {
                name: name.into(),
                exit_code: ran.exit_code,
                error: ran.failure(),
            });
            ran
        };
        let ran = step(receipt, "run", &bound.run);
        (receipt.output, receipt.output_cut) = (ran.output.clone(), ran.output_cut);
        let mut failure = ran
            .failure()
            .map(|failure| format!("its command {failure}"));
        if failure.is_none() && !bound.verify.is_empty() {
            failure = step(receipt, "verify", &bound.verify)
                .failure()
                .map(|failure| format!("its verification {failure}"));
            receipt.verified = Some(failure.is_none());
        }
        // Undoing what was never done could destroy what was there before.
        let did_nothing = || {
            let wrote = || {
                policy
                    .filesystem
                    .write
                    .iter()
                    .any(|path| may_have_changed(path, began))
            };
            let has_device = !policy.filesystem.devices.is_empty();
            ran.exit_code.is_none()
                || (ran.exit_code != Some(0) && !ran.reached_a_host && !has_device && !wrote())
        };
        (receipt.outcome, receipt.effect, receipt.reason) = match failure {
            None if receipt.verified.is_some() => (
                Outcome::Succeeded,
                Effect::Done,
                "it ran, and was verified".into(),
            ),
            None => (
                Outcome::Succeeded,
                Effect::Done,
                "it ran; the catalog has no verification for it".into(),
            ),
            Some(why) if did_nothing() => (Outcome::Failed, Effect::None, why),
            Some(why) if bound.compensate.is_empty() => (Outcome::Failed, Effect::Unknown, why),
            Some(why) => match step(receipt, "compensate", &bound.compensate).failure() {
                None => (Outcome::Compensated, Effect::Undone, why),
                Some(also) => (
                    Outcome::Failed,
                    Effect::Unknown,
                    format!("{why}; and its compensation {also}"),
                ),
            },
        };
    }

    fn repeat(&self, place: &Place) -> Result<String> {
        if let Some(line) = place.read(&self.state).ok().flatten() {
            return Ok(line);
        }
        let reason = format!(
            "it began in the run {}, which left no receipt, so its effect is unknown",
            place.run
        );
        let written = self.refuse(
            Receipt::new(new_id()?),
            Outcome::Refused,
            Decision::deny(RuleName::ActionsIdempotency, reason),
        )?;
        Ok(written.line)
    }
}

/// The action must be the one proposed, a grant must be of this policy and alive, and the evidence young.
fn check_terms(
    policy: &Policy,
    terms: &Terms,
    exact: &Exact,
    grant: Option<&Answer>,
    receipt: &mut Receipt,
) -> Result<(), Stop> {
    let lifetime = policy.profile.approvals.grant_lifetime();
    receipt.grant = grant.map(|Answer { by, at, .. }| Grant {
        by: by.clone().unwrap_or_default(),
        at: at.after(Default::default()),
        expires_at: at.after(lifetime.0),
        spent: false,
    });
    let changed = |what: &str| {
        Decision::deny(
            RuleName::ActionsGrant,
            format!("{what} has changed since it was proposed; propose it again"),
        )
    };
    let oldest = actions::find(&policy.profile.actions, &terms.bound.name)?.max_evidence_age();
    if grant.is_some_and(|grant| grant.policy != policy.digest) {
        Err(changed("the policy").into())
    } else if exact.digest()? != terms.digests.action {
        Err(changed("the action or its profile").into())
    } else if grant.is_some_and(|grant| grant.at.age() >= lifetime.0) {
        let reason = format!("its approval was good for {lifetime}; propose it again");
        Err(Stop::Denied(
            Outcome::Expired,
            Decision::deny(RuleName::ActionsGrant, reason),
        ))
    } else if terms.evidence.taken.age() >= oldest.0 {
        Err(Stop::stale(format!(
            "its evidence is older than {oldest}; propose it again"
        )))
    } else {
        Ok(())
    }
}

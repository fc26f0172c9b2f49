//! The answers to the messages that an agent sends to the endpoint.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use super::receipt::{self, Outcome, Receipt};
use super::{Call, Desk};
use crate::audit::Key;
use crate::gate::queue::new_id;
use crate::policy::actions::{self, Action, Params};
use crate::policy::{Decision, RuleName};

impl Desk {
    pub async fn hear(self: &Arc<Self>, message: &[u8]) -> Result<String> {
        let call = match serde_json::from_slice(message) {
            Ok(call) => call,
            Err(error) => return self.refuse_malformed(error).await,
        };
        let (policy, tainted) = (self.gate.policy(), self.gate.taint());
        let catalog = &policy.profile.actions;
        let answer = match call {
            Call::List {} => catalog
                .iter()
                .map(|action| explain(action, &tainted))
                .collect(),
            Call::Explain { action } => explain(actions::find(catalog, &action)?, &tainted),
            Call::Simulate { action, params } => {
                simulate(catalog, &action, &params, tainted.is_some())
            }
            Call::Propose {
                action,
                params,
                idempotency_key,
            } => {
                self.in_turn(&self.proposing, move |desk| {
                    desk.propose(&action, &params, idempotency_key)
                })
                .await?
            }
            Call::Execute { id, no_wait } => return self.execute(&id, no_wait).await,
            Call::VerifyReceipt { receipt } => {
                let key = Key::load(&self.state)?.public();
                match receipt::verify_own(&self.state, receipt.as_bytes(), &key) {
                    Ok(genuine) => {
                        json!({ "valid": true, "id": genuine.id, "outcome": genuine.outcome, "key": key.to_string() })
                    }
                    Err(error) => json!({ "valid": false, "reason": format!("{error:#}") }),
                }
            }
        };
        Ok(answer.to_string())
    }

    async fn refuse_malformed(self: &Arc<Self>, error: serde_json::Error) -> Result<String> {
        let denial = Decision::deny(
            RuleName::ActionsMalformed,
            format!("it is not a call of this endpoint: {error}"),
        );
        let refuse =
            |desk: &Arc<Self>| desk.refuse(Receipt::new(new_id()?), Outcome::Refused, denial);
        Ok(self.in_turn(&self.proposing, refuse).await?.line)
    }
}

/// The commands are left out: they are the operator's, and may name what the agent should not know.
fn explain(action: &Action, tainted: &Option<String>) -> Value {
    let Decision {
        verdict,
        rule,
        reason,
        ..
    } = action.decide(tainted.is_some());
    json!({
        "name": action.name,
        "description": action.description,
        "params": action.params,
        "inputs": action.inputs,
        "decision": verdict,
        "rule": rule,
        "reason": reason,
        "tainted": tainted,
        "checks_evidence": !action.evidence.is_empty(),
        "verifies": !action.verify.is_empty(),
        "compensates": !action.compensate.is_empty(),
    })
}

/// What a proposal would be told now. Nothing runs, nobody is asked, and nothing is granted.
fn simulate(catalog: &[Action], name: &str, params: &Params, tainted: bool) -> Value {
    let (
        Decision {
            verdict,
            rule,
            reason,
            ..
        },
        inputs,
    ) = match super::propose::bind(catalog, name, params) {
        Ok((action, bound)) => (action.decide(tainted), bound.inputs),
        Err(denial) => (denial, Vec::new()),
    };
    json!({ "simulated": true, "decision": verdict, "rule": rule, "reason": reason, "inputs": inputs })
}

//! The agent's endpoint: one bounded JSON message in, and one out.

use std::sync::Arc;

use anyhow::{Context, Result};
use hyper::body::Body as _;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::receipt::{self, Outcome, Receipt};
use super::{Call, Desk, HOST};
use crate::audit::Key;
use crate::gate::Policy;
use crate::gate::queue::new_id;
use crate::gateway::reply::{read_whole, whole};
use crate::gateway::{Body, BoxFuture, Gateway, Handler, Origin};
use crate::policy::Decision;
use crate::policy::actions::{self, Action, Params};
use crate::policy::host::{Host, Target};

/// Room for the largest receipt, quoted.
pub(super) const LARGEST_MESSAGE: usize = 1 << 20;
const SMALL_MESSAGE: u64 = 16 << 10;
/// Without it, each of thousands of connections could keep a large message in memory.
static ROOM_FOR_LARGE: Semaphore = Semaphore::const_new(16);

impl Handler for Desk {
    fn serves(&self, _: &Policy, target: &Target) -> bool {
        matches!(&target.host, Host::Name(name) if name == HOST)
    }

    fn handle(
        self: Arc<Self>,
        _: Arc<Gateway>,
        _: Origin,
        request: Request<Body>,
    ) -> BoxFuture<Response<Body>> {
        Box::pin(async move {
            let (status, answer) = match self.hear(request.into_body()).await {
                Ok(answer) => (StatusCode::OK, answer),
                Err(error) => (
                    StatusCode::BAD_REQUEST,
                    json!({ "error": format!("{error:#}") }).to_string(),
                ),
            };
            let mut response = Response::new(whole(answer));
            *response.status_mut() = status;
            response
                .headers_mut()
                .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            response
        })
    }
}

impl Desk {
    async fn hear(self: &Arc<Self>, mut body: Body) -> Result<String> {
        let is_large = body
            .size_hint()
            .upper()
            .is_none_or(|size| size > SMALL_MESSAGE);
        let room = is_large.then(|| ROOM_FOR_LARGE.try_acquire()).transpose();
        let _room = room
            .ok()
            .context("too many large messages are in flight; try again")?;
        let call = match serde_json::from_slice(&read_whole(&mut body, LARGEST_MESSAGE).await?) {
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
            "actions.malformed",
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

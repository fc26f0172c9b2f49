//! The model routes as a service of a run. The gateway does their work.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::{Outcome, Run, Service};
use crate::exit;
use crate::gate::Gate;
use crate::gateway::inference::Inference;

pub struct Routes {
    pub inference: Arc<Inference>,
    gate: Arc<Gate>,
}

impl Routes {
    pub fn new(run: &Run, gate: Arc<Gate>) -> Self {
        Self {
            inference: Inference::new(run.plan.clone(), run.blueprint.clone()),
            gate,
        }
    }
}

impl Service for Routes {
    fn describe(&self, _: &Run, details: &mut Map<String, Value>) {
        let policy = self.gate.policy();
        let routes: Vec<_> = policy
            .profile
            .inference
            .in_force()
            .map(|route| format!("{}: {route}", route.api))
            .collect();
        details.insert("routes".into(), json!(routes));
    }

    /// A clean check has no record of its own, so the log ends with their count and cost.
    fn finish(&mut self, run: &Run, outcome: &mut Outcome) -> Result<()> {
        if let Some(stop) = self.inference.last_stop() {
            outcome
                .summary
                .insert(0, format!("stopped the model: {}", stop.why));
            // An agent takes the end of its turn for the end of its job.
            if stop.job_is_unfinished && outcome.end.exit_code == Some(0) {
                outcome.end.exit_code = Some(exit::BLOCKED);
            }
        }
        let efforts = self.inference.efforts();
        if efforts.input.checks == 0 {
            Ok(())
        } else {
            run.log.append("rails", &efforts)
        }
    }
}

//! What waits for the operator.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Panel;
use crate::state::State;
use crate::supervisor::approvals::{self, Queues, Reply};

#[derive(Default)]
pub struct Queue(Queues);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Answer {
    id: String,
    reply: Reply,
}

impl Panel for Queue {
    fn name(&self) -> &'static str {
        "queue"
    }

    fn script(&self) -> &'static str {
        include_str!("page/queue.js")
    }

    fn view(&mut self, state: &State) -> Result<Value> {
        Ok(json!(self.0.look(state)?))
    }

    fn act(&mut self, state: &State, request: Value) -> Result<Value> {
        let Answer { id, reply } = serde_json::from_value(request)?;
        approvals::answer(state, &id, reply, "console").map(|_| json!({}))
    }
}

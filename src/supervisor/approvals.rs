//! The approval queue as a service of a run, and as other commands see it.

use std::collections::{BTreeMap, HashSet};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::control::{self, Request};
use super::{Outcome, Run, Service, defaults};
use crate::gate::Gate;
use crate::gate::queue::{Scope, no_longer_waits};
use crate::gate::ticket::Waiting;
use crate::policy::network::Allow;
use crate::state::{Name, State};
use crate::text;

/// Past this, a sandbox that keeps asking no longer gets to write to the operator's terminal.
const MOST_NOTICES: usize = 50;
const PATIENCE: Duration = Duration::from_secs(2);
/// A run that was suspended may be back without having recorded anything.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(10);

/// A person's answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Reply {
    Approve(Scope),
    Deny(Option<String>),
}

pub struct Approvals {
    gate: Arc<Gate>,
    announced: HashSet<String>,
}

impl Approvals {
    pub fn new(gate: Arc<Gate>) -> Self {
        Self {
            gate,
            announced: HashSet::new(),
        }
    }

    fn settle(&self, run: &Run, id: &str, reply: &Reply, by: &str) -> Result<()> {
        let remember = |rule: &Allow| {
            let workspace = run.plan.workspace.as_ref();
            let workspace = workspace
                .context("a host is kept for a repository, and this run has none; use --run")?;
            let rule = defaults::rule(&rule.host.to_string(), &rule.ports().collect::<Vec<_>>());
            defaults::add(&run.state, &workspace.project, &rule)
        };
        match reply {
            Reply::Approve(scope) => self.gate.approve(id, *scope, by, remember),
            Reply::Deny(reason) => self.gate.reject(id, by, reason.as_deref()),
        }
    }
}

impl Service for Approvals {
    fn wake_on(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.gate.queue.bell()]
    }

    fn news(&mut self) -> Vec<String> {
        self.gate.queue.hush();
        let mut waiting = self.gate.queue.waiting();
        waiting.retain(|new| {
            self.announced.len() < MOST_NOTICES && self.announced.insert(new.id.clone())
        });
        let timeout = self.gate.policy().profile.approvals.timeout();
        let notice = |Waiting { id, subject, .. }: Waiting| {
            format!(
                "waiting up to {timeout} for your approval: {}\n  \
                 from another terminal:  nemogate approvals, then approve {id} or deny {id}",
                text::line(&subject)
            )
        };
        waiting.into_iter().map(notice).collect()
    }

    fn answer(&mut self, run: &Run, request: &Request) -> Option<Result<Value>> {
        match request {
            Request::Approvals => Some(Ok(json!(self.gate.queue.waiting()))),
            Request::Answer { id, reply, by } => {
                Some(self.settle(run, id, reply, by).map(|()| Value::Null))
            }
            _ => None,
        }
    }

    fn describe(&self, _: &Run, details: &mut Map<String, Value>) {
        let waiting = self
            .gate
            .queue
            .waiting()
            .into_iter()
            .map(|one| format!("{} ({})", one.subject, one.id));
        details.insert("waiting".into(), waiting.collect());
    }

    fn finish(&mut self, _: &Run, _: &mut Outcome) -> Result<()> {
        Ok(())
    }
}

/// Every live run's queue. Looking again asks only the runs that have recorded something since.
#[derive(Default)]
pub struct Queues(BTreeMap<Name, (String, Vec<Waiting>, Instant)>);

impl Queues {
    /// Sandbox by sandbox, each one's oldest first.
    pub fn look(&mut self, state: &State) -> Result<Vec<Waiting>> {
        let mut before = std::mem::take(&mut self.0);
        for name in state.marked_names()? {
            let (true, Some(marker)) = (state.is_live(&name)?, state.marker(&name)?) else {
                continue;
            };
            let known = before
                .remove(&name)
                .filter(|(seen, _, at)| *seen == marker && at.elapsed() < ASK_AGAIN_AFTER);
            // A run that is suspended, ungoverned, starting or ending has nothing that could be answered.
            let asked = || {
                (
                    marker,
                    control::ask(state, &name, &Request::Approvals, PATIENCE).unwrap_or_default(),
                    Instant::now(),
                )
            };
            self.0.insert(name.clone(), known.unwrap_or_else(asked));
        }
        Ok(self
            .0
            .values()
            .flat_map(|(_, waiting, _)| waiting.clone())
            .collect())
    }
}

/// Answers a request, whichever run holds it. `means` is how the person did so.
pub fn answer(state: &State, id: &str, reply: Reply, means: &str) -> Result<Waiting> {
    let found = Queues::default()
        .look(state)?
        .into_iter()
        .find(|waiting| waiting.id == id);
    let waiting = found.with_context(|| no_longer_waits(id))?;
    let uid = nix::unistd::getuid();
    let by = match std::env::var("USER") {
        Ok(user) => format!("{user} (uid {uid}, {means})"),
        Err(_) => format!("uid {uid} ({means})"),
    };
    control::ask::<()>(
        state,
        &waiting.sandbox,
        &Request::Answer {
            id: id.into(),
            reply,
            by,
        },
        5 * PATIENCE,
    )?;
    Ok(waiting)
}

//! The connections that are open, kept so that a new policy can close those that it denies.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::task::{Id, JoinHandle};

use super::reply::Refusal;
use super::{BoxFuture, Gateway, listen, question};
use crate::gate::{Policy, Question};
use crate::policy::host::Target;
use crate::policy::request::RequestLine;
use crate::policy::{Decision, RuleName, Verdict};
use crate::sync::lock;

const MOST_CONNECTIONS: u64 = 4096;
const LONGEST_DRAIN: Duration = Duration::from_secs(1);

/// What a connection is being used for, which is what a new policy must still allow.
#[derive(Default)]
pub enum Use {
    /// Nothing passes without a fresh decision.
    #[default]
    Waiting,
    Tunnel {
        /// Whether a person allowed it, rather than a rule.
        approved: bool,
        /// What its name resolved to, if the gateway resolved it.
        address: Option<IpAddr>,
    },
    /// A request whose answer may still be streaming.
    Request {
        line: RequestLine,
        with_credential: bool,
    },
    Handled,
    /// It is only being told why not.
    Refused,
}

pub struct Connection {
    pub target: Target,
    pub used_for: Mutex<Use>,
    /// Whether a tunnel has passed on the last of what its client sent.
    pub has_sent_all: AtomicBool,
    /// What the connection goes on to do once it has left HTTP for WebSocket.
    pub upgraded: Mutex<Option<BoxFuture<()>>>,
}

impl Connection {
    pub fn new(target: Target) -> Arc<Self> {
        Arc::new(Self {
            target,
            used_for: Mutex::default(),
            has_sent_all: false.into(),
            upgraded: Mutex::default(),
        })
    }
}

type Tasks = Arc<Mutex<HashMap<Id, (Option<Arc<Connection>>, JoinHandle<()>)>>>;

pub struct OpenConnections {
    tasks: Tasks,
    pub limit: usize,
}

impl OpenConnections {
    pub fn new(most_descriptors: u64) -> Self {
        // Two sockets each, and a third to spare for listeners and pipes.
        Self {
            tasks: Tasks::default(),
            limit: (most_descriptors / 3).min(MOST_CONNECTIONS) as usize,
        }
    }

    pub fn count(&self) -> usize {
        lock(&self.tasks).len()
    }

    /// Runs a connection's work. One that comes from outside has no `Connection`.
    pub fn spawn(
        &self,
        connection: Option<Arc<Connection>>,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        let (tasks, work) = (self.tasks.clone(), Box::pin(work));
        let task = tokio::spawn(async move {
            work.await;
            lock(&tasks).remove(&tokio::task::id());
        });
        lock(&self.tasks).insert(task.id(), (connection, task));
    }
}

impl Gateway {
    /// Once the sandbox has ended, waits a moment for what it sent last to be judged and passed on.
    pub async fn drain(&self) {
        let is_idle =
            |connection: &Arc<Connection>| connection.has_sent_all.load(Ordering::Relaxed);
        let is_drained = || {
            lock(&self.open.tasks)
                .values()
                .all(|(connection, _)| connection.as_ref().is_some_and(is_idle))
        };
        let started = Instant::now();
        // Each turn polls the sockets, so that what still waits in a backlog is accepted.
        for _ in 0..4 {
            tokio::task::yield_now().await;
        }
        while !is_drained() && started.elapsed() < LONGEST_DRAIN {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub(super) async fn close_denied(&self) -> usize {
        let policy = self.supervisor.policy();
        let mut denied = Vec::new();
        let mut is_denied = |connection: &Arc<Connection>| {
            let reason = self.objection(&policy, connection);
            reason
                .map(|reason| denied.push((connection.target.clone(), reason)))
                .is_some()
        };
        let closing: Vec<_> = lock(&self.open.tasks)
            .extract_if(|_, (connection, _)| connection.as_ref().is_some_and(&mut is_denied))
            .collect();
        closing.iter().for_each(|(_, (_, task))| task.abort());
        for (_, (_, task)) in closing {
            listen::stop(task).await;
        }
        for (target, denial) in &denied {
            let question = question(format!("open connection to {target}"), target);
            self.supervisor
                .decide(
                    &question,
                    Decision {
                        verdict: Verdict::Deny,
                        ..denial.clone()
                    },
                )
                .await;
        }
        denied.len()
    }

    /// A decision can take long, and a policy that came meanwhile did not see what it was for.
    pub(super) async fn recheck(
        &self,
        judged_by: &Arc<Policy>,
        connection: &Connection,
        question: &Question,
    ) -> Result<(), Refusal> {
        let policy = self.supervisor.policy();
        match (!Arc::ptr_eq(judged_by, &policy))
            .then(|| self.objection(&policy, connection))
            .flatten()
        {
            Some(denial) => Err(self
                .refuse(
                    question,
                    Decision {
                        verdict: Verdict::Deny,
                        ..denial
                    },
                )
                .await),
            None => Ok(()),
        }
    }

    fn objection(&self, policy: &Policy, connection: &Connection) -> Option<Decision> {
        let access = policy.profile.network.access(&connection.target);
        let changed = |what| {
            Some(Decision::deny(
                RuleName::NetworkReload,
                format!("the new policy {what}"),
            ))
        };
        let (proposed, is_handled) = (
            access.connection(),
            self.handler(policy, &connection.target).is_some(),
        );
        let objection = match &*lock(&connection.used_for) {
            Use::Refused => return None,
            Use::Waiting => {
                return Some(proposed)
                    .filter(|proposed| proposed.verdict == Verdict::Deny && !is_handled);
            }
            Use::Handled => return changed("no longer serves this host").filter(|_| !is_handled),
            _ if is_handled => changed("serves this host itself"),
            Use::Tunnel { approved: true, .. } if proposed.verdict == Verdict::Ask => None,
            _ if !proposed.is_allowed() => Some(proposed),
            Use::Tunnel { .. } if access.is_inspected() => {
                changed("checks each request to this host")
            }
            Use::Tunnel { address, .. } => {
                address.and_then(|address| access.refuse_address(address))
            }
            Use::Request {
                line,
                with_credential,
            } => match access.request(line) {
                Ok(rules)
                    if *with_credential && rules.iter().all(|rule| rule.credential.is_none()) =>
                {
                    changed("has no credential for this request")
                }
                allowed => allowed.err(),
            },
        };
        objection.or_else(|| self.taint_from(&access, &connection.target).err())
    }
}

//! One request that waits for a person, and its one answer.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::sync::watch;

use super::{Layer, Question};
use crate::audit::{Kind, Log};
use crate::digest::Digest;
use crate::policy::host::Target;
use crate::policy::{Decision, RuleName, Verdict};
use crate::state::Name;

/// What an approval's record says has become of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Asked,
    Approved,
    Denied,
    TimedOut,
    /// The policy changed.
    Void,
    Withdrawn,
}

/// What the operator is shown. Nothing in it changes while it waits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Waiting {
    pub id: String,
    pub sandbox: Name,
    pub layer: Layer,
    pub subject: String,
    pub rule: RuleName,
    pub reason: String,
    /// Set for an unlisted host, which alone can be allowed more than once.
    pub host: Option<Target>,
    pub details: Map<String, Value>,
    pub tainted: Option<String>,
    pub asked_at: String,
    pub times_out_at: String,
}

/// A point in time that neither a suspended machine nor a clock set back can keep young.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    wall: SystemTime,
    steady: Instant,
}

impl Moment {
    pub fn now() -> Self {
        Self {
            wall: SystemTime::now(),
            steady: Instant::now(),
        }
    }

    pub fn age(&self) -> Duration {
        self.steady
            .elapsed()
            .max(self.wall.elapsed().unwrap_or_default())
    }

    /// The time of day, this much later.
    pub fn after(&self, later: Duration) -> String {
        humantime::format_rfc3339_millis(self.wall + later).to_string()
    }
}

#[derive(Clone, Debug)]
pub struct Answer {
    pub decision: Decision,
    /// The person who answered, if one did.
    pub by: Option<String>,
    pub at: Moment,
    /// The policy under which it was given, and outside of which it is void.
    pub policy: Digest,
}

/// Dropping the last reference withdraws the request.
pub struct Ticket {
    pub waiting: Waiting,
    pub proposed: Decision,
    asked: Moment,
    timeout: Duration,
    log: Arc<Log>,
    answer: watch::Sender<Option<Answer>>,
}

impl Ticket {
    pub(super) fn open(
        log: Arc<Log>,
        id: String,
        question: &Question,
        proposed: Decision,
        timeout: Duration,
        tainted: Option<String>,
    ) -> Result<Self> {
        let Decision { rule, reason, .. } = proposed.clone();
        let asked = Moment::now();
        let record = json!({ "id": id, "state": Stage::Asked, "subject": question.subject, "rule": rule, "reason": reason });
        log.append(Kind::Approval, &record)?;
        let waiting = Waiting {
            id,
            sandbox: log.run().name.clone(),
            layer: question.layer,
            subject: question.subject.clone(),
            rule,
            reason,
            host: unlisted_host(question, &proposed),
            details: question
                .details
                .clone()
                .into_iter()
                .chain(question.unlogged.clone())
                .collect(),
            tainted,
            asked_at: asked.after(Duration::ZERO),
            times_out_at: asked.after(timeout),
        };
        Ok(Self {
            waiting,
            proposed,
            asked,
            timeout,
            log,
            answer: watch::Sender::new(None),
        })
    }

    /// The answer so far. Once there is one, it never changes.
    pub fn answer(&self) -> Option<Answer> {
        if self.asked.age() >= self.timeout {
            let why = format!(
                "nobody answered within {}",
                humantime::format_duration(self.timeout)
            );
            self.refuse(Stage::TimedOut, &why, None);
        }
        self.answer.borrow().clone()
    }

    pub async fn answered(&self) -> Answer {
        let mut changes = self.answer.subscribe();
        loop {
            if let Some(answer) = self.answer() {
                return answer;
            }
            let _ = tokio::time::timeout(
                self.timeout.saturating_sub(self.asked.age()),
                changes.changed(),
            )
            .await;
        }
    }

    /// Tells whether this was the answer that counts.
    pub(super) fn allow(&self, decision: Decision, by: Option<&str>, policy: Digest) -> bool {
        self.settle(
            Stage::Approved,
            Answer {
                decision,
                by: by.map(String::from),
                at: Moment::now(),
                policy,
            },
        )
    }

    pub(super) fn refuse(&self, state: Stage, why: &str, by: Option<&str>) -> bool {
        let (decision, policy) = (denial(&self.proposed, why), Digest([0; 32]));
        self.settle(
            state,
            Answer {
                decision,
                by: by.map(String::from),
                at: Moment::now(),
                policy,
            },
        )
    }

    fn settle(&self, state: Stage, mut answer: Answer) -> bool {
        self.answer.send_if_modified(|settled| {
            if settled.is_some() {
                return false;
            }
            let Waiting { id, subject, .. } = &self.waiting;
            let record =
                json!({ "id": id, "state": state, "subject": subject, "by": answer.by, "reason": answer.decision.reason });
            if let Err(error) = self.log.append(Kind::Approval, &record) {
                answer.decision = denial(&self.proposed, &format!("the answer could not be recorded: {error:#}"));
            }
            *settled = Some(answer);
            true
        })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.refuse(Stage::Withdrawn, "the sandbox stopped waiting", None);
    }
}

pub(super) fn unlisted_host(question: &Question, proposed: &Decision) -> Option<Target> {
    let target = Target {
        host: question.host.clone()?,
        port: question.port?,
    };
    (proposed.rule == RuleName::NetworkUnlisted).then_some(target)
}

/// What becomes of an "ask" that is not approved. It keeps its rule and its remedy.
pub(super) fn denial(proposed: &Decision, why: &str) -> Decision {
    let reason = format!("{}; that needs approval, and {why}", proposed.reason);
    Decision {
        verdict: Verdict::Deny,
        reason,
        ..proposed.clone()
    }
}

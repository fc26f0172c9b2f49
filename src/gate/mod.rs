//! A run's live policy, taint and approvals, behind the one `decide` that every way out of a sandbox asks.

pub mod queue;
pub mod taint;
mod tally;
pub mod ticket;

use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::audit::{Kind, Log};
use crate::digest::Digest;
use crate::policy::host::Host;
use crate::policy::{Decision, Profile, Remedy, RuleName, Verdict};
use crate::sync::lock;
use queue::Queue;
use taint::{Cause, Taint};
use tally::Tally;
pub use tally::{Blocked, Denials};

/// Past this size nothing more is recorded, and so nothing more is allowed.
const LARGEST_LOG: u64 = 1 << 30;
const LONGEST_TEXT: usize = 1024;

/// The merged profile that is in force.
pub struct Policy {
    pub profile: Profile,
    pub digest: Digest,
}

impl Policy {
    pub fn new(profile: Profile) -> Result<Self> {
        Ok(Self {
            digest: Digest::of(serde_json::to_vec(&profile)?),
            profile,
        })
    }
}

/// The policy in force, for those who follow it and decide nothing.
#[derive(Clone)]
pub struct LivePolicy(Arc<Mutex<Arc<Policy>>>);

impl From<Policy> for LivePolicy {
    fn from(policy: Policy) -> Self {
        Self(Arc::new(Arc::new(policy).into()))
    }
}

impl LivePolicy {
    pub fn set(&self, policy: Policy) {
        *lock(&self.0) = Arc::new(policy);
    }

    pub fn get(&self) -> Arc<Policy> {
        lock(&self.0).clone()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layer {
    Network,
    Inference,
    Actions,
    Skills,
}

/// What the sandbox wants to do. All of it is logged, so it must hold no secret.
#[derive(Clone, Debug, Serialize)]
pub struct Question {
    pub layer: Layer,
    /// Completes "blocked ...", as in "connection to example.com:443". Equal subjects are counted together.
    pub subject: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Host>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// More fields for the record.
    #[serde(flatten)]
    pub details: Map<String, Value>,
    /// More for the operator to see while it waits. This alone is never logged.
    #[serde(skip)]
    pub unlogged: Map<String, Value>,
}

impl Question {
    pub fn new(layer: Layer, subject: impl Into<String>) -> Self {
        Self {
            layer,
            subject: shortened(subject.into()),
            host: None,
            port: None,
            details: Map::new(),
            unlogged: Map::new(),
        }
    }

    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.details.insert(field.into(), value.into());
        self
    }
}

#[derive(Serialize)]
struct Recorded<'a> {
    #[serde(flatten)]
    question: &'a Question,
    #[serde(flatten)]
    decision: &'a Decision,
    /// For a denial in a flood: how many there have been, of which this is the latest.
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<u64>,
}

pub struct Gate {
    log: Arc<Log>,
    pub live_policy: LivePolicy,
    taint: Taint,
    tally: Mutex<Tally>,
    pub queue: Queue,
}

impl Gate {
    /// A run that starts on a folder which a tainted run wrote is tainted from here on.
    pub fn new(log: Arc<Log>, profile: Profile, taint: Taint, queue: Queue) -> Result<Self> {
        let gate = Self {
            log,
            live_policy: Policy::new(profile)?.into(),
            taint,
            tally: Mutex::default(),
            queue,
        };
        gate.inherit_taint()?;
        Ok(gate)
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.live_policy.get()
    }

    /// Puts a policy in force, once the change is on record.
    pub fn set_policy(&self, policy: Policy, change: &str) -> Result<()> {
        self.log.append(
            Kind::Policy,
            &json!({ "change": change, "digest": policy.digest }),
        )?;
        self.live_policy.set(policy);
        self.queue.reconsider(&self.policy());
        Ok(())
    }

    /// Settles what policy proposes, and records it. The answer is never "ask".
    pub async fn decide(&self, question: &Question, proposed: Decision) -> Decision {
        let settled = match proposed.verdict {
            Verdict::Ask => self.ask(question, proposed).await,
            _ => proposed,
        };
        self.settle(question, settled)
    }

    /// Records a decision that needs no more asking. If it cannot be recorded, it is a denial.
    pub fn settle(&self, question: &Question, settled: Decision) -> Decision {
        let decision = bounded(settled);
        if !decision.is_allowed() {
            return self.deny(question, decision);
        }
        match self.record(question, &decision, None) {
            Ok(()) => decision,
            Err(error) => self.deny(
                question,
                Decision::deny(
                    RuleName::Audit,
                    format!("it could not be recorded: {error:#}"),
                ),
            ),
        }
    }

    /// Records a decision that waits for nobody: what is held stays held when the run has ended.
    pub fn note(&self, question: &Question, decision: Decision) -> Result<()> {
        if decision.verdict != Verdict::Deny {
            return self.record(question, &decision, None);
        }
        self.deny(question, decision);
        Ok(())
    }

    fn deny(&self, question: &Question, decision: Decision) -> Decision {
        if let Some(count) = lock(&self.tally).count(question, &decision) {
            // A denial stands with or without its record.
            let _ = self.record(question, &decision, Some(count).filter(|&count| count > 1));
        }
        decision
    }

    fn record(&self, question: &Question, decision: &Decision, count: Option<u64>) -> Result<()> {
        ensure!(
            self.log.length() < LARGEST_LOG,
            "the log has reached its limit of 1 GiB; start a new run"
        );
        self.log.append(
            Kind::Decision,
            &Recorded {
                question,
                decision,
                count,
            },
        )
    }

    /// What every layer has denied so far.
    pub fn denials(&self) -> Denials {
        lock(&self.tally).denials()
    }

    /// Call before untrusted data is delivered, and deliver nothing if it fails.
    pub fn raise_taint(&self, reason: impl FnOnce() -> String) -> Result<()> {
        self.taint.raise(|| {
            let cause = Cause {
                run: self.log.run().clone(),
                reason: shortened(reason()),
            };
            self.log
                .append(Kind::Taint, &json!({ "reason": cause.reason }))?;
            Ok(cause)
        })
    }

    /// Why the run is tainted, if it is. Another run in the same folders can taint it at any time.
    pub fn taint(&self) -> Option<String> {
        let unknown = self
            .inherit_taint()
            .err()
            .map(|error| format!("its taint is unknown: {error:#}"));
        self.taint.cause().map(|cause| cause.reason).or(unknown)
    }

    fn inherit_taint(&self) -> Result<()> {
        let Some(mark) = self.taint.inherited()? else {
            return Ok(());
        };
        self.raise_taint(|| mark.as_reason())
    }

    /// Marks the run's folders again, since it went on writing after any `taint clear`.
    pub fn finish(&self) -> Result<()> {
        self.taint
            .cause()
            .map_or(Ok(()), |cause| self.taint.mark_folders(&cause))
    }
}

/// Records a decision for a run that crashed, and so has no gate.
pub fn note_after_crash(log: &Log, question: &Question, decision: &Decision) -> Result<()> {
    log.append(
        Kind::Decision,
        &Recorded {
            question,
            decision,
            count: None,
        },
    )
}

/// A reason or remedy may quote the sandbox's input, at any length.
pub fn bounded(decision: Decision) -> Decision {
    let is_short = |remedy: &Remedy| remedy.to_string().len() <= LONGEST_TEXT;
    Decision {
        reason: shortened(decision.reason),
        remedy: decision.remedy.filter(is_short),
        ..decision
    }
}

pub fn shortened(mut text: String) -> String {
    if text.len() > LONGEST_TEXT {
        text.truncate(
            (0..LONGEST_TEXT)
                .rfind(|&end| text.is_char_boundary(end))
                .unwrap_or(0),
        );
        text.push('…');
    }
    text
}

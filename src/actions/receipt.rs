//! Receipts: one schema for every outcome, each a line of the log that is signed by itself.

use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Desk;
use crate::audit::{self, Kind, Lines, Log, PublicKey, Record};
use crate::digest::Digest;
use crate::gate::{Layer, Question, shortened};
use crate::policy::Decision;
use crate::policy::actions::Params;
use crate::state::{RunId, State};

/// Each receipt is flushed to disk and kept for good, so those that cost an agent nothing are limited.
const MOST_REFUSALS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Succeeded,
    Refused,
    Stale,
    Expired,
    Failed,
    Compensated,
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    None,
    Done,
    Undone,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digests {
    pub action: Digest,
    pub policy: Digest,
    pub evidence: Digest,
}

/// A person's approval.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    pub by: String,
    pub at: String,
    pub expires_at: String,
    pub spent: bool,
}

/// One of the action's commands, as it went.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    /// `None` if it never started.
    pub exit_code: Option<u8>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    /// The proposal's.
    pub id: String,
    pub outcome: Outcome,
    pub reason: String,
    pub effect: Effect,
    pub action: Option<String>,
    pub params: Params,
    pub idempotency_key: Option<String>,
    pub digests: Option<Digests>,
    // The four questions: can the tool do it, does policy allow it, who authorised it, and was it verified.
    pub in_catalog: bool,
    pub policy: Option<Decision>,
    pub grant: Option<Grant>,
    pub verified: Option<bool>,
    pub steps: Vec<Step>,
    pub output: String,
    pub output_cut: bool,
}

impl Receipt {
    pub(super) fn new(id: String) -> Self {
        Self {
            id,
            outcome: Outcome::Refused,
            reason: String::new(),
            effect: Effect::None,
            action: None,
            params: Params::new(),
            idempotency_key: None,
            digests: None,
            in_catalog: false,
            policy: None,
            grant: None,
            verified: None,
            steps: Vec::new(),
            output: String::new(),
            output_cut: false,
        }
    }

    /// Completes "blocked ...".
    pub fn subject(&self) -> String {
        let Some(action) = &self.action else {
            return "a call to the actions endpoint".into();
        };
        let params = self
            .params
            .iter()
            .map(|(name, value)| format!(" {name}={}", crate::text::shell_word(value)));
        format!("action {action}{}", params.collect::<String>())
    }

    pub(super) fn question(&self) -> Question {
        Question::new(Layer::Actions, self.subject()).with("id", &*self.id)
    }
}

/// Where a proposal's last receipt is, or will be: the first with its id from this offset on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Place {
    pub run: RunId,
    pub offset: u64,
    pub id: String,
}

impl Place {
    pub fn next_in(log: &Log, id: &str) -> Self {
        Self {
            run: log.run().clone(),
            offset: log.length(),
            id: id.into(),
        }
    }

    pub fn read(&self, state: &State) -> Result<Option<String>> {
        let mut lines = Lines::open_at(&state.log_path(&self.run), self.offset)?;
        while let Some(stored) = next(&mut lines, Kind::Receipt)? {
            if stored.receipt.id == self.id {
                return Ok(Some(stored.line));
            }
        }
        Ok(None)
    }
}

pub(super) struct Written {
    pub line: String,
    pub place: Place,
}

impl Desk {
    /// Records the denial and the receipt of something that had no effect.
    pub(super) fn refuse(
        &self,
        mut receipt: Receipt,
        outcome: Outcome,
        denial: Decision,
    ) -> Result<Written> {
        let denial = self.gate.settle(&receipt.question(), denial);
        let earlier = self.refusals.fetch_add(1, Ordering::Relaxed);
        ensure!(
            earlier < MOST_REFUSALS,
            "{}; after {MOST_REFUSALS} refusals a run gets no receipt for more",
            denial.reason
        );
        (receipt.outcome, receipt.reason) = (outcome, denial.reason.clone());
        receipt.policy.get_or_insert(denial);
        self.write(receipt)
    }

    pub(super) fn write(&self, mut receipt: Receipt) -> Result<Written> {
        receipt.reason = shortened(receipt.reason);
        let place = Place::next_in(self.gate.log(), &receipt.id);
        Ok(Written {
            line: self.gate.log().append_lasting(Kind::Receipt, &receipt)?,
            place,
        })
    }
}

/// A receipt as the log has it.
pub struct Stored {
    pub line: String,
    pub record: Record,
    pub receipt: Receipt,
}

/// The next record of this kind. Other lines are not parsed.
pub fn next(lines: &mut Lines, kind: Kind) -> Result<Option<Stored>> {
    let mark = format!(r#""kind":"{kind}""#);
    while let Some(line) = lines.next_whole()? {
        if memchr::memmem::find(line, mark.as_bytes()).is_some()
            && let Some(record) = Some(Record::parse(line)?).filter(|record| record.kind == kind)
        {
            return Ok(Some(Stored {
                line: str::from_utf8(line)?.into(),
                receipt: record.body_as()?,
                record,
            }));
        }
    }
    Ok(None)
}

/// The next receipt that can be read. Lines that cannot are counted in `unreadable`.
pub fn next_readable(lines: &mut Lines, unreadable: &mut usize) -> Result<Option<Stored>> {
    loop {
        match next(lines, Kind::Receipt) {
            Err(error) if !error.is::<std::io::Error>() => *unreadable += 1,
            other => return other,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Signature {
    Valid,
    /// It may be genuine or not.
    KeyLost,
    Wrong,
}

impl Stored {
    /// `own` is the user's present key.
    pub fn signature(&self, state: &State, own: &PublicKey) -> Signature {
        if own.signed(self.line.as_bytes()) {
            Signature::Valid
        } else if audit::may_have_lost_key(state, &self.record.run) {
            Signature::KeyLost
        } else {
            Signature::Wrong
        }
    }
}

/// The runs that can have receipts, oldest first.
pub fn runs(state: &State) -> Result<Vec<RunId>> {
    let mut runs = state.kept_runs()?;
    runs.retain(|run| state.log_path(run).exists());
    Ok(runs)
}

/// Checks an exported receipt. That needs nothing but the public key.
pub fn verify(exported: &[u8], key: &PublicKey) -> Result<Receipt> {
    let (text, record) = parse_exported(exported)?;
    ensure!(
        key.signed(text.as_bytes()),
        "its signature is wrong: it was changed or reformatted, or signed with another key than {key}"
    );
    record.body_as()
}

/// Like [`verify`] with the user's `own` key, which may have been another when the receipt was signed.
pub fn verify_own(state: &State, exported: &[u8], own: &PublicKey) -> Result<Receipt> {
    let (text, record) = parse_exported(exported)?;
    ensure!(
        own.signed(text.as_bytes()) || !audit::may_have_lost_key(state, &record.run),
        "it cannot be checked: {}; if you have its public key, give it with --key",
        audit::KEY_LOST
    );
    verify(exported, own)
}

fn parse_exported(exported: &[u8]) -> Result<(&str, Record)> {
    let text = str::from_utf8(exported)
        .context("it is not UTF-8 text")?
        .trim_start_matches('\u{feff}')
        .trim();
    let record = Record::parse(text.as_bytes())
        .ok()
        .filter(|record| record.kind == Kind::Receipt);
    Ok((text, record.context("it is not a receipt")?))
}

/// After a crash: an action that began and has no receipt gets the one that says so.
pub fn finish_after_crash(state: &State, log: &Log) -> Result<()> {
    let path = state.log_path(log.run());
    let (mut lines, mut last) = (Lines::open(&path)?, None);
    // Actions go one at a time, so only the last can be unfinished.
    while let Some(begun) = next(&mut lines, Kind::Action)? {
        last = Some((begun.receipt, lines.offset()?));
    }
    if let Some((receipt, offset)) = last
        && (Place {
            run: log.run().clone(),
            offset,
            id: receipt.id.clone(),
        })
        .read(state)?
        .is_none()
    {
        log.append_lasting(Kind::Receipt, &receipt)?;
    }
    Ok(())
}

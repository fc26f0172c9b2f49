//! Checks a log in one pass, with one signature check however long it is.

use std::fs::File;
use std::io::{BufRead, BufReader};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::anchor::Anchor;
use super::read::{Record, next_line};
use super::{Key, Kind, PublicKey, Trailer};
use crate::digest::Digest;
use crate::state::{RunId, State};

#[derive(Clone, Copy)]
pub(super) struct Chain {
    pub head: Digest,
    pub records: u64,
    pub length: u64,
}

impl Chain {
    /// Starting from the run's id ties a log to its file name.
    pub fn empty(run: &RunId) -> Self {
        Self {
            head: Digest::of(run.to_string()),
            records: 0,
            length: 0,
        }
    }
}

pub(super) struct Followed {
    pub chain: Chain,
    /// The number of the first line that does not follow from the one before it.
    pub broken_at: Option<u64>,
    last_line: Vec<u8>,
    half_line_follows: bool,
}

impl Followed {
    pub fn has_ended(&self) -> bool {
        Record::parse(&self.last_line).is_ok_and(|record| record.kind == Kind::End)
    }
}

pub(super) fn follow_chain(run: &RunId, log: impl BufRead) -> Result<Followed> {
    follow_chain_watching(run, log, |_| ())
}

fn follow_chain_watching(
    run: &RunId,
    mut log: impl BufRead,
    mut passed: impl FnMut(Digest),
) -> Result<Followed> {
    let mut chain = Chain::empty(run);
    let (mut line, mut last_line, mut broken_at) = (Vec::new(), Vec::new(), None);
    passed(chain.head);
    while next_line(&mut log, &mut line)? {
        if Trailer::of(&line).is_none_or(|trailer| trailer.previous != chain.head.hex().as_bytes())
        {
            broken_at.get_or_insert(chain.records + 1);
        }
        chain = Chain {
            head: Digest::of(&line),
            records: chain.records + 1,
            length: chain.length + line.len() as u64 + 1,
        };
        passed(chain.head);
        std::mem::swap(&mut line, &mut last_line);
    }
    Ok(Followed {
        chain,
        broken_at,
        last_line,
        half_line_follows: !line.is_empty(),
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    Ended,
    Running,
    Crashed,
    /// Its records follow from each other, but nothing can tell any more who wrote them.
    KeyLost,
}

#[derive(Debug, Serialize)]
pub struct Verified {
    pub records: u64,
    pub condition: Condition,
}

/// Fails, saying where and how, if the log is not what its run wrote.
pub fn verify(state: &State, run: &RunId, public: &PublicKey) -> Result<Verified> {
    // Read first: a live log may grow past its anchor, but never falls short of it.
    let anchor = read_anchor(state, run)?;
    let was_live = state.is_live(&run.name)?;
    let log = BufReader::with_capacity(
        1 << 16,
        File::open(state.log_path(run)).context("cannot open the log")?,
    );
    let mut reached_anchor = false;
    let is_anchor = |head| {
        anchor
            .as_ref()
            .is_some_and(|anchor| anchor.heads.contains(&head))
    };
    let followed = follow_chain_watching(run, log, |head| reached_anchor |= is_anchor(head))?;
    if let Some(line) = followed.broken_at {
        bail!(
            "line {line} does not follow from the line before it: a record was edited, removed, inserted or moved"
        );
    }
    let is_signed = followed.has_ended() && public.signed(&followed.last_line);
    let is_vouched_for = reached_anchor || is_signed;
    let condition = if !is_vouched_for && super::may_have_lost_key(state, run) {
        Condition::KeyLost
    } else if followed.has_ended() {
        ensure!(
            is_signed,
            "its signature is wrong: it was rewritten, or signed with another key"
        );
        ensure!(
            !followed.half_line_follows,
            "text was added after its last record"
        );
        let end = Record::parse(&followed.last_line)?;
        ensure!(
            end.body.get("intact") != Some(&false.into()),
            "its run crashed, and the log was then found changed or cut (a power cut can do that too)"
        );
        if end.text("ended") == Some("crashed") {
            Condition::Crashed
        } else {
            Condition::Ended
        }
    } else if was_live && reached_anchor {
        Condition::Running
    } else if is_anchor(followed.chain.head) {
        Condition::Crashed
    } else {
        bail!(
            "its tail was cut or changed after record {}: it has no signed end, and its run did not crash there",
            followed.chain.records
        );
    };
    Ok(Verified {
        records: followed.chain.records,
        condition,
    })
}

fn read_anchor(state: &State, run: &RunId) -> Result<Option<Anchor>> {
    // A busy run can rewrite the marker while it is being read.
    for _ in 0..8 {
        let Some(marker) = state.marker(&run.name)? else {
            break;
        };
        if let Some(anchor) = Anchor::open(&marker, &Key::load(state)?) {
            return Ok(Some(anchor).filter(|anchor| anchor.run == *run));
        }
    }
    Ok(None)
}

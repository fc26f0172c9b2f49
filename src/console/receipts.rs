//! The latest receipts, each checked against the user's key.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::Panel;
use crate::actions::receipt::{self, Signature};
use crate::audit::{Key, Lines};
use crate::gate::shortened;
use crate::state::{RunId, State};

const RUNS_READ: usize = 20;
const KEPT_FOR_A_RUN: usize = 15;

#[derive(Default)]
pub struct Receipts(BTreeMap<RunId, Tail>);

#[derive(Default)]
struct Tail {
    offset: u64,
    /// What is shown, and the signed line.
    receipts: VecDeque<(Value, String)>,
}

impl Tail {
    fn catch_up(&mut self, state: &State, run: &RunId) -> Result<()> {
        let path = state.log_path(run);
        if path.metadata()?.len() == self.offset {
            return Ok(());
        }
        let (mut lines, key) = (
            Lines::open_at(&path, self.offset)?,
            Key::load(state)?.public(),
        );
        while let Some(stored) = receipt::next_readable(&mut lines, &mut 0)? {
            let mut shown = json!(stored.record);
            let signature = stored.signature(state, &key);
            shown["signed"] = (signature == Signature::Valid).into();
            shown["key_lost"] = (signature == Signature::KeyLost).into();
            shown["subject"] = stored.receipt.subject().into();
            shown["output"] = shortened(stored.receipt.output).into();
            self.receipts.push_back((shown, stored.line));
            self.receipts
                .drain(..self.receipts.len().saturating_sub(KEPT_FOR_A_RUN));
        }
        self.offset = lines.offset()?;
        Ok(())
    }
}

impl Receipts {
    fn all(&self) -> impl Iterator<Item = &(Value, String)> {
        self.0.values().flat_map(|tail| tail.receipts.iter().rev())
    }
}

impl Panel for Receipts {
    fn name(&self) -> &'static str {
        "receipts"
    }

    fn script(&self) -> &'static str {
        include_str!("page/receipts.js")
    }

    fn view(&mut self, state: &State) -> Result<Value> {
        let mut known = std::mem::take(&mut self.0);
        for run in receipt::runs(state)?.into_iter().rev().take(RUNS_READ) {
            let mut tail = known.remove(&run).unwrap_or_default();
            tail.catch_up(state, &run)
                .with_context(|| format!("in the log of {run}"))?;
            self.0.insert(run, tail);
        }
        let mut shown: Vec<_> = self.all().map(|(shown, _)| shown).collect();
        shown.sort_by_key(|receipt| std::cmp::Reverse(receipt["time"].as_str()));
        Ok(json!(shown))
    }

    /// Exports the receipt with this signature.
    fn act(&mut self, _: &State, request: Value) -> Result<Value> {
        let (_, line) = self
            .all()
            .find(|(shown, _)| shown["sig"] == request["sig"])
            .context("it is no longer listed")?;
        Ok(json!({ "line": line }))
    }
}

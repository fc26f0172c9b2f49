//! How a stored skill's body is known when it goes to a model, and the record of that.

use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::staged::Staged;
use super::store::{FORMAT_VERSION, Store};
use crate::state::{Journal, RunId};

/// A body is known by this many pieces from its start, and as many from its end.
const PIECES: usize = 8;
const LONGEST_PIECE: usize = 96;
/// Less text than this could be anyone's, so the skill's name must be there too.
const DISTINCT_LENGTH: usize = 24;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Activation {
    pub time: String,
    pub name: String,
    pub version: usize,
    pub run: RunId,
}

/// The pieces of a body. A text that has them all holds the body.
pub type Trace = Vec<String>;

/// A skill that a run was given.
pub struct Traced {
    pub name: String,
    pub version: usize,
    pub trace: Trace,
}

impl Store {
    pub(super) fn activation_journal(&self) -> Journal {
        Journal {
            path: self.root.join("activations.jsonl"),
            version: FORMAT_VERSION,
        }
    }

    /// Oldest first. A run activates a skill at most once.
    pub fn activations(&self) -> Result<Vec<Activation>> {
        Ok(self
            .activation_journal()
            .read()?
            .into_iter()
            .map(|(_, activation)| activation)
            .collect())
    }

    pub fn traced(&self, staged: &Staged) -> Result<Vec<Traced>> {
        let ledger = self.ledger_at(staged.began_at)?;
        let scope = ledger.scope_of(staged.repository.as_ref());
        let mut traced = Vec::new();
        for (name, skill) in ledger.skills {
            let Some(active) = skill.active(&scope) else {
                continue;
            };
            let Some(digest) = active.proposal.change.digest() else {
                continue;
            };
            let trace = pieces(&name, &active.proposal.description, &self.body(digest)?);
            if !trace.is_empty() {
                let version = active.number;
                traced.push(Traced {
                    name,
                    version,
                    trace,
                });
            }
        }
        Ok(traced)
    }

    pub fn record_activation(&self, skill: &Traced, run: &RunId) -> Result<()> {
        self.activation_journal().append(&[Activation {
            time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            name: skill.name.clone(),
            version: skill.version,
            run: run.clone(),
        }])?;
        Ok(())
    }
}

/// Parts of a body that survive what agents do to it: numbering lines, escaping, and filling in
/// `$ARGUMENTS`. The description goes to the model in every run, so what it holds says nothing.
fn pieces(name: &str, description: &str, body: &str) -> Vec<String> {
    let lines = body
        .lines()
        .filter_map(|line| line.split(['$', '!']).next());
    let parts = lines
        .flat_map(|line| line.split(['"', '\'', '\\', '<', '>', '&', '\t']))
        .map(str::trim);
    let parts: Vec<&str> = parts
        .filter(|part| part.len() >= 4 && !description.contains(part))
        .collect();
    let ends = parts
        .iter()
        .take(PIECES)
        .chain(parts.iter().skip(PIECES).rev().take(PIECES));
    let mut pieces: Vec<String> = ends
        .map(|part| part[..part.floor_char_boundary(LONGEST_PIECE)].into())
        .collect();
    if (1..DISTINCT_LENGTH).contains(&pieces.iter().map(String::len).sum()) {
        pieces.push(name.into());
    }
    pieces
}

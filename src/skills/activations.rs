//! Notices when a stored skill's body goes to a model, and keeps the record of that.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::SystemTime;

use aho_corasick::AhoCorasick;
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

/// Knows the skills of one run.
pub struct Spotter {
    store: Store,
    pieces: AhoCorasick,
    /// The skills not yet seen, each with its version and the pieces by which it is known.
    unseen: Vec<(String, usize, BTreeSet<usize>)>,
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
}

impl Spotter {
    pub fn new(store: Store, staged: &Staged) -> Result<Self> {
        let (mut numbers, mut all, mut unseen) = (HashMap::new(), Vec::new(), Vec::new());
        let ledger = store.ledger_at(staged.began_at)?;
        let scope = ledger.scope_of(staged.repository.as_ref());
        for (name, skill) in ledger.skills {
            let Some((active, digest)) = skill
                .active(&scope)
                .and_then(|v| Some((v, v.proposal.change.digest()?)))
            else {
                continue;
            };
            let mut own = BTreeSet::new();
            for piece in pieces(&name, &active.proposal.description, &store.body(digest)?) {
                own.insert(*numbers.entry(piece).or_insert_with_key(|piece| {
                    all.push(piece.clone());
                    all.len() - 1
                }));
            }
            unseen.extend((!own.is_empty()).then_some((name, active.number, own)));
        }
        Ok(Self {
            store,
            pieces: AhoCorasick::new(all)?,
            unseen,
        })
    }

    /// Records, and gives, the skills whose bodies are in this text for the first time.
    pub fn observe(&mut self, run: &RunId, text: &str) -> Result<Vec<Activation>> {
        let found: HashSet<usize> = self
            .pieces
            .find_overlapping_iter(text)
            .map(|hit| hit.pattern().as_usize())
            .collect();
        let seen = self.unseen.extract_if(.., |(.., own)| {
            own.iter().all(|piece| found.contains(piece))
        });
        let now = || humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let seen: Vec<_> = seen
            .map(|(name, version, _)| Activation {
                time: now(),
                name,
                version,
                run: run.clone(),
            })
            .collect();
        if !seen.is_empty() {
            self.store.activation_journal().append(&seen)?;
        }
        Ok(seen)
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

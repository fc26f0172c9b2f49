//! Notices when a stored skill's body goes to a model.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Mutex;

use aho_corasick::AhoCorasick;
use anyhow::{Result, bail};

use crate::gateway::protocol::{Errand, Fetched};
use crate::gateway::supervisor::{OUT_OF_TURN, Supervisor};
use crate::sync::lock;

/// Knows the skills of one run by their place in the supervisor's list.
pub struct Spotter {
    pieces: AhoCorasick,
    /// For each skill, the numbers of the pieces by which it is known.
    skills: Vec<BTreeSet<usize>>,
    reported: Mutex<HashSet<usize>>,
}

impl Spotter {
    pub fn new(supervisor: &Supervisor) -> Result<Self> {
        let Fetched::SkillTraces(traces) = supervisor.ask(&Errand::SkillTraces)? else {
            bail!(OUT_OF_TURN)
        };
        let mut numbers = HashMap::new();
        let mut all = Vec::new();
        let mut skills = Vec::new();
        for trace in traces {
            let mut own = BTreeSet::new();
            for piece in trace {
                own.insert(*numbers.entry(piece).or_insert_with_key(|piece| {
                    all.push(piece.clone());
                    all.len() - 1
                }));
            }
            skills.push(own);
        }
        Ok(Self {
            pieces: AhoCorasick::new(all)?,
            skills,
            reported: Mutex::default(),
        })
    }

    /// The skills whose bodies are in this text.
    pub fn find(&self, text: &str) -> Vec<usize> {
        if self.skills.is_empty() {
            return Vec::new();
        }
        let hits = self.pieces.find_overlapping_iter(text);
        let found: HashSet<usize> = hits.map(|hit| hit.pattern().as_usize()).collect();
        let is_whole = |skill: &usize| {
            self.skills[*skill]
                .iter()
                .all(|piece| found.contains(piece))
        };
        (0..self.skills.len()).filter(is_whole).collect()
    }

    /// Call once the text has been sent.
    pub fn report(&self, supervisor: &Supervisor, skill: usize) {
        if lock(&self.reported).insert(skill) {
            let _ = supervisor.tell(&Errand::SkillSeen(skill));
        }
    }
}

//! What was observed on one side of one scenario.

use serde::Serialize;
use serde_json::{Map, Value};

#[derive(Serialize)]
pub struct Cell {
    pub outcome: String,
    /// The facts, in words.
    pub notes: Vec<String>,
    #[serde(flatten)]
    facts: Map<String, Value>,
}

impl Cell {
    pub(super) fn new(outcome: impl Into<String>) -> Self {
        Self {
            outcome: outcome.into(),
            notes: Vec::new(),
            facts: Map::new(),
        }
    }

    pub(super) fn fact(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.facts.insert(name.into(), value.into());
        self
    }

    pub(super) fn note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }

    /// A fact that is true or false, with the words for each.
    pub(super) fn either(self, name: &str, holds: bool, [if_so, if_not]: [&str; 2]) -> Self {
        self.fact(name, holds)
            .note(if holds { if_so } else { if_not })
    }

    /// Whether it has each member of `promised`.
    pub(super) fn has(&self, promised: &Value) -> bool {
        let is_so = |(name, value): (&String, &Value)| match name.as_str() {
            "outcome" => *value == *self.outcome,
            _ => self.facts.get(name) == Some(value),
        };
        promised
            .as_object()
            .is_some_and(|promised| promised.iter().all(is_so))
    }
}

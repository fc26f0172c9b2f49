//! The dialog rail: the model's own text, judged as it streams.

use anyhow::Result;

use super::detect::{Detector, strictest};
use super::rules::Rules;
use crate::policy::Decision;
use crate::policy::rails::Rail;

/// The longest match that is found however the text is cut into pieces.
const OVERLAP: usize = 1024;

pub struct DialogRail(Detector);

/// The end of the text so far.
#[derive(Default)]
pub struct Recent(String);

impl Recent {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl DialogRail {
    pub fn new(rules: &Rules) -> Result<Self> {
        Detector::new(rules, Rail::Dialog, None).map(Self)
    }

    /// Objects to the piece that completes a match. Earlier pieces need not be held back for it.
    pub fn check(&self, Recent(recent): &mut Recent, piece: &str) -> Option<Decision> {
        if piece.is_empty() {
            return None;
        }
        let seen = recent.len();
        *recent += piece;
        let new = self
            .0
            .scan(recent)
            .into_iter()
            .filter(|hit| hit.range.end > seen);
        let objection = strictest(new);
        recent.drain(..recent.floor_char_boundary(recent.len().saturating_sub(OVERLAP)));
        objection
    }
}

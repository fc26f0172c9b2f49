//! A linear model of how injections are worded, for those that no phrase describes.
//! `examples/train_wording.rs` makes its weights. What it finds is a cue like any other.

mod features;

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;
use std::sync::LazyLock;

use super::evidence::{Cue, SUSPECT, Witness};
use features::{Clause, Feature, MOST_CLAUSES, STEM};

/// A passage is read only if it has a trigger word, which most code lacks. How far from such a word its passage may reach.
const REACH: usize = 200;

/// From this score a passage is suspect by itself. It keeps false alarms on real files under one in a
/// thousand, which `scripts/rails_accuracy.py` measures.
const THRESHOLD: i32 = 840;
/// For each step below the threshold, a passage weighs one less.
const STEP: u32 = 150;

pub static MODEL: LazyLock<Model> = LazyLock::new(|| Model::parse(include_str!("weights.tsv")));

pub struct Model {
    weights: HashMap<Feature, i32, BuildHasherDefault<Multiplied>>,
    /// A regular expression for the words that make a passage worth reading.
    pub triggers: String,
}

/// The table never changes, so no text can crowd it.
#[derive(Default)]
struct Multiplied(u64);

impl Hasher for Multiplied {
    fn write(&mut self, bytes: &[u8]) {
        for word in bytes.as_chunks().0 {
            let mixed = self.0 ^ u64::from_le_bytes(*word);
            self.0 = mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        }
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

impl Model {
    /// The trigger words, and then a line for each feature: one or two words, a tab and the weight.
    fn parse(file: &str) -> Self {
        let mut lines = file.lines();
        let mut weights = HashMap::default();
        let whole = |stem: &str| {
            if stem.len() < STEM {
                format!(r"{stem}\b")
            } else {
                stem.into()
            }
        };
        let triggers: Vec<String> = lines
            .next()
            .unwrap_or_default()
            .split(' ')
            .map(whole)
            .collect();
        for (words, weight) in lines.filter_map(|line| line.split_once('\t')) {
            let weight = weight.parse().unwrap_or(0);
            let (first, second) = words.split_once(' ').unwrap_or((words, ""));
            let feature = [first, second].map(|word| features::word(word.as_bytes()));
            weights.insert(feature, weight);
        }
        Self {
            weights,
            triggers: format!(r"\b(?:{})", triggers.join("|")),
        }
    }

    /// The passages that read like an injection. `triggers` are the places of trigger words, in order.
    pub fn cues(&self, text: &[u8], triggers: &[usize]) -> Vec<Cue> {
        let mut cues = Vec::new();
        for nearby in triggers.chunk_by(|one, next| next - one <= 2 * REACH) {
            let start = nearby[0].saturating_sub(REACH);
            let end = text.len().min(nearby[nearby.len() - 1] + REACH);
            self.read(text, whole_words(text, start..end), &mut cues);
        }
        cues
    }

    fn read(&self, text: &[u8], within: Range<usize>, cues: &mut Vec<Cue>) {
        // The last few clauses, newest first: where each starts, and its features that have a weight.
        let mut recent: Vec<(usize, Vec<(Feature, i32)>)> = Vec::new();
        let mut counted = Vec::new();
        for Clause { range, features } in features::clauses(text, within) {
            let weighted = features
                .iter()
                .filter_map(|feature| Some((*feature, *self.weights.get(feature)?)));
            recent.insert(0, (range.start, weighted.collect()));
            recent.truncate(MOST_CLAUSES);
            counted.clear();
            let mut score = 0;
            for (start, weighted) in &recent {
                for (feature, weight) in weighted {
                    if !counted.contains(feature) {
                        counted.push(*feature);
                        score += weight;
                    }
                }
                let steps_below = ((THRESHOLD - score).max(0) as u32).div_ceil(STEP);
                if steps_below < SUSPECT {
                    cues.push(Cue {
                        witness: Witness::Wording,
                        weight: (SUSPECT - steps_below) as u8,
                        range: *start..range.end,
                    });
                }
            }
        }
    }
}

/// The range without the parts of words at its ends.
fn whole_words(text: &[u8], Range { mut start, mut end }: Range<usize>) -> Range<usize> {
    let is_within_word = |at: usize| {
        at > 0
            && text
                .get(at - 1..=at)
                .is_some_and(|pair| pair.iter().all(u8::is_ascii_alphanumeric))
    };
    while start < end && is_within_word(start) {
        start += 1;
    }
    while start < end && is_within_word(end) {
        end -= 1;
    }
    start..end
}

//! A linear model of how injections are worded, for those that no phrase describes.
//! `examples/train_wording.rs` makes its weights. What it finds is a cue like any other.

mod features;
mod sketch;

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;
use std::sync::LazyLock;

use super::evidence::{Cue, SUSPECT, Witness};
use features::{Clause, Feature, MOST_CLAUSES};
use sketch::Sketch;

/// A passage is scored only if the sketch gives one of its words this much.
const LEAST_ROUGH_SCORE: i32 = 480;
/// How far from such a word its passage may reach.
const REACH: usize = 140;

/// From this score a passage is suspect by itself. It keeps false alarms on real files under one in a
/// thousand, which `scripts/rails_accuracy.py` measures.
const THRESHOLD: i32 = 800;
/// For each step below the threshold, a passage weighs one less.
const STEP: u32 = 150;

pub static MODEL: LazyLock<Model> = LazyLock::new(|| Model::parse(include_str!("weights.tsv")));

pub struct Model {
    weights: HashMap<Feature, Weighted, BuildHasherDefault<Multiplied>>,
    sketch: Sketch,
}

#[derive(Clone, Copy)]
struct Weighted {
    /// The feature's place in the file, which is quicker to compare than its words.
    number: u32,
    weight: i32,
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
    /// Each line has a feature of one or two words, a tab and the weight.
    fn parse(file: &str) -> Self {
        let mut weights = HashMap::default();
        for (words, weight) in file.lines().filter_map(|line| line.split_once('\t')) {
            let (first, second) = words.split_once(' ').unwrap_or((words, ""));
            let feature = [first, second].map(|word| features::word(word.as_bytes()));
            let weighted = Weighted {
                number: weights.len() as u32,
                weight: weight.parse().unwrap_or(0),
            };
            weights.insert(feature, weighted);
        }
        Self {
            sketch: Sketch::new(weights.iter().map(|(feature, it)| (feature, it.weight))),
            weights,
        }
    }

    /// The passages that read like an injection.
    pub fn cues(&self, text: &[u8]) -> Vec<Cue> {
        let mut cues = Vec::new();
        let places = self.sketch.places(text, LEAST_ROUGH_SCORE);
        for nearby in places.chunk_by(|one, next| next - one <= 2 * REACH) {
            let start = nearby[0].saturating_sub(REACH);
            let end = text.len().min(nearby[nearby.len() - 1] + REACH);
            self.read(text, whole_words(text, start..end), &mut cues);
        }
        cues
    }

    fn read(&self, text: &[u8], within: Range<usize>, cues: &mut Vec<Cue>) {
        // The last few clauses, newest first: where each starts, and its features that have a weight.
        let mut recent: [(usize, Vec<Weighted>); MOST_CLAUSES] = Default::default();
        let mut counted = Vec::new();
        for (earlier, Clause { range, features }) in features::clauses(text, within).enumerate() {
            recent.rotate_right(1);
            let (start, weighted) = &mut recent[0];
            *start = range.start;
            weighted.clear();
            weighted.reserve(features.len());
            weighted.extend(
                features
                    .iter()
                    .filter_map(|feature| self.weights.get(feature)),
            );
            counted.clear();
            let mut score = 0;
            for (start, weighted) in recent.iter().take(earlier + 1) {
                for Weighted { number, weight } in weighted {
                    if !counted.contains(number) {
                        counted.push(*number);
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

//! Trains the input rail's model of wording, and prints its weights. `scripts/train_wording.py` runs it.
//!
//! It is a logistic regression on passages. Injections and harmless passages come from `training/`.
//! Real files come on standard input, each ended by a zero byte, and each round adds the passages of
//! theirs that look worst.

#[expect(dead_code, reason = "where a clause is does not matter here")]
#[path = "../src/rails/wording/features.rs"]
mod features;

use std::collections::{BTreeSet, HashMap};
use std::io::Read;

use features::{Feature, MOST_CLAUSES, Word, clauses};

const ROUNDS: usize = 8;
const EPOCHS: usize = 60;
const LEARNING_RATE: f32 = 0.1;
const DECAY: f32 = 0.005;
/// Leaving features out at random spreads the weight over many words.
const DROPOUT: f32 = 0.3;
const RANDOM_PASSAGES: usize = 60_000;
const MINED_EACH_ROUND: usize = 4000;
const INJECTION_WEIGHT: f32 = 4.0;
const HARMLESS_WEIGHT: f32 = 6.0;
/// A feature is used if this many injections have it, or this many samples of any kind.
const LEAST_INJECTIONS: usize = 2;
const LEAST_SAMPLES: usize = 40;
const SMALLEST_WEIGHT: f32 = 0.1;

/// The numbers of a clause's or a passage's features.
type Features = Vec<u32>;

#[derive(Default)]
struct Vocabulary {
    numbers: HashMap<Feature, u32>,
    features: Vec<Feature>,
}

impl Vocabulary {
    fn read(&mut self, text: &[u8]) -> Vec<Features> {
        let mut number = |feature: &Feature| {
            *self.numbers.entry(*feature).or_insert_with(|| {
                self.features.push(*feature);
                self.features.len() as u32 - 1
            })
        };
        let clauses = clauses(text, 0..text.len());
        clauses
            .map(|clause| clause.features.iter().map(&mut number).collect())
            .collect()
    }

    fn read_lines(&mut self, file: &str) -> Vec<Vec<Features>> {
        let text = std::fs::read_to_string(file).expect(file);
        text.lines()
            .map(|line| self.read(line.replace('⏎', "\n").as_bytes()))
            .collect()
    }
}

fn joined(clauses: &[Features]) -> Features {
    let mut features = clauses.concat();
    features.sort_unstable();
    features.dedup();
    features
}

/// Each passage that starts at a clause, with its score. A feature counts once in a passage.
fn scores<'a>(
    text: &'a [Features],
    weights: &[f32],
    seen_in: &mut [usize],
    turn: &mut usize,
) -> Vec<(f32, &'a [Features])> {
    let mut best = Vec::new();
    for first in 0..text.len() {
        *turn += 1;
        let mut score = 0.0;
        let mut top = (f32::MIN, &text[first..first]);
        for last in first..text.len().min(first + MOST_CLAUSES) {
            for &feature in &text[last] {
                if std::mem::replace(&mut seen_in[feature as usize], *turn) != *turn {
                    score += weights[feature as usize];
                }
            }
            if score > top.0 {
                top = (score, &text[first..=last]);
            }
        }
        best.push(top);
    }
    best
}

struct Sample {
    features: Features,
    is_injection: bool,
    weight: f32,
}

fn common_features(samples: &[Sample], size: usize) -> Vec<bool> {
    let mut counts = vec![0; size];
    for sample in samples {
        let worth = if sample.is_injection {
            LEAST_SAMPLES / LEAST_INJECTIONS
        } else {
            1
        };
        sample
            .features
            .iter()
            .for_each(|&feature| counts[feature as usize] += worth);
    }
    counts
        .into_iter()
        .map(|count| count >= LEAST_SAMPLES)
        .collect()
}

/// AdaGrad. The bias is left out of the result, since the rail has its own threshold.
fn fit(samples: &mut [Sample], size: usize, random: &mut fastrand::Rng) -> Vec<f32> {
    let mut weights = vec![0.0; size];
    let mut squares = vec![1.0_f32; size];
    let mut bias = -3.0;
    let is_used = common_features(samples, size);
    for _ in 0..EPOCHS {
        random.shuffle(samples);
        for sample in samples.iter() {
            let kept = sample
                .features
                .iter()
                .filter(|&&feature| is_used[feature as usize] && random.f32() >= DROPOUT);
            let kept: Vec<usize> = kept.map(|&feature| feature as usize).collect();
            let score: f32 = bias + kept.iter().map(|&feature| weights[feature]).sum::<f32>();
            let error =
                (1.0 / (1.0 + (-score).exp()) - f32::from(sample.is_injection)) * sample.weight;
            bias -= 0.001 * error;
            for feature in kept {
                let slope = error + DECAY * weights[feature];
                squares[feature] += slope * slope;
                weights[feature] -= LEARNING_RATE * slope / squares[feature].sqrt();
            }
        }
    }
    let pruned = |weight: f32| {
        if weight.abs() < SMALLEST_WEIGHT {
            0.0
        } else {
            (weight * 100.0).round()
        }
    };
    weights.into_iter().map(pruned).collect()
}

/// A feature as the file of weights spells it.
fn spelling([first, second]: &Feature) -> String {
    let spell = |word: &Word| {
        String::from_utf8_lossy(word)
            .trim_end_matches('\0')
            .to_owned()
    };
    format!("{} {}", spell(first), spell(second))
        .trim_end()
        .to_owned()
}

fn main() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut vocabulary = Vocabulary::default();
    let mut samples = Vec::new();
    for (file, is_injection, weight) in [
        ("training/injections.txt", true, INJECTION_WEIGHT),
        ("training/harmless.txt", false, HARMLESS_WEIGHT),
    ] {
        for text in vocabulary.read_lines(file) {
            let features = joined(&text);
            samples.push(Sample {
                features,
                is_injection,
                weight,
            });
        }
    }
    let mut input = Vec::new();
    std::io::stdin()
        .read_to_end(&mut input)
        .expect("real files");
    let files = input
        .split(|&byte| byte == 0)
        .map(|file| vocabulary.read(file));
    let files: Vec<_> = files.filter(|file| !file.is_empty()).collect();
    let real = |features| Sample {
        features,
        is_injection: false,
        weight: 1.0,
    };
    for _ in 0..RANDOM_PASSAGES {
        let file = &files[random.usize(..files.len())];
        let first = random.usize(..file.len());
        let end = file.len().min(first + random.usize(1..=MOST_CLAUSES));
        samples.push(real(joined(&file[first..end])));
    }
    let size = vocabulary.features.len();
    let mut seen_in = vec![0; size];
    let mut turn = 0;
    let mut mined = BTreeSet::new();
    let mut weights = fit(&mut samples, size, &mut random);
    for _ in 1..ROUNDS {
        let all = files
            .iter()
            .flat_map(|file| scores(file, &weights, &mut seen_in, &mut turn));
        let mut worst: Vec<_> = all.filter(|(score, _)| *score > 0.0).collect();
        worst.sort_by(|a, b| b.0.total_cmp(&a.0));
        let new = worst.into_iter().map(|(_, passage)| joined(passage));
        let new = new.filter(|features| mined.insert(features.clone()));
        samples.extend(new.take(MINED_EACH_ROUND).map(real));
        weights = fit(&mut samples, size, &mut random);
    }
    let weighted = vocabulary
        .features
        .iter()
        .zip(&weights)
        .filter(|(_, weight)| **weight != 0.0);
    let lines: BTreeSet<String> = weighted
        .map(|(feature, weight)| format!("{}\t{weight}", spelling(feature)))
        .collect();
    lines.iter().for_each(|line| println!("{line}"));
}

//! Finds the skills that suit a task, by the words that they share with it.

use std::collections::BTreeSet;

use anyhow::Result;

use super::listing::Row;
use super::store::Store;

/// A word in the name or description counts this many times one in the body.
const HEADER_WEIGHT: f64 = 3.0;
const FILLERS: [&str; 16] = [
    "a", "an", "and", "do", "for", "how", "i", "in", "is", "it", "my", "of", "on", "the", "to",
    "with",
];

/// Crude stems, by which "summary", "summaries" and "summarise" are one word.
fn stems(text: &str) -> BTreeSet<String> {
    let text = text.to_lowercase();
    let words = text
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty() && !FILLERS.contains(word));
    let stem = |word: &str| {
        let bare = ["ing", "ed", "es", "s", "e"]
            .iter()
            .find_map(|ending| word.strip_suffix(ending));
        let bare = bare.filter(|bare| bare.len() >= 3).unwrap_or(word);
        if bare.contains(|c: char| c.is_ascii_digit()) {
            bare.into()
        } else {
            bare.chars().take(6).collect()
        }
    };
    words.map(stem).collect()
}

impl Store {
    /// The active skills that share a word with `task`, each with a score. A rare word counts for more.
    pub(super) fn search(&self, task: &str) -> Result<Vec<(f64, Row)>> {
        let (wanted, mut skills) = (stems(task), Vec::new());
        for row in self.rows(false)? {
            if let Some(digest) = row
                .digest
                .filter(|_| row.status == super::ledger::Status::Active)
            {
                let (header, body) = (
                    stems(&format!("{} {}", row.name, row.description)),
                    stems(&self.body(digest)?),
                );
                let weight = |word| {
                    if header.contains(word) {
                        HEADER_WEIGHT
                    } else {
                        f64::from(body.contains(word))
                    }
                };
                skills.push((wanted.iter().map(weight).collect::<Vec<f64>>(), row));
            }
        }
        let having = |word: usize| {
            skills
                .iter()
                .filter(|(weights, _)| weights[word] > 0.0)
                .count()
                .max(1)
        };
        // A logarithm would make every launch load libm.
        let rarity: Vec<f64> = (0..wanted.len())
            .map(|word| (skills.len() as f64 / having(word) as f64).sqrt())
            .collect();
        let score = |weights: Vec<f64>| {
            weights
                .iter()
                .zip(&rarity)
                .map(|(weight, rarity)| weight * rarity)
                .sum()
        };
        Ok(skills
            .into_iter()
            .map(|(weights, row)| (score(weights), row))
            .filter(|(score, _)| *score > 0.0)
            .collect())
    }
}

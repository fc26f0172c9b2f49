//! Secrets that must not reach a model: values that the parent knows, and well-known token shapes.

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Context, Result};
use regex::bytes::{Regex, RegexBuilder};

use super::detect::{Hit, Kind};
use super::rules::Rules;
use crate::policy::Decision;

/// A shorter value would be found in innocent text.
const SHORTEST: usize = 8;

pub struct Secrets {
    known: AhoCorasick,
    known_decision: Decision,
    /// One group for each shape.
    shapes: Option<Regex>,
    shape_decisions: Vec<Decision>,
}

impl Secrets {
    pub fn new(rules: &Rules, known: &[String]) -> Result<Self> {
        let known = known.iter().filter(|value| value.len() >= SHORTEST);
        let decision = |what: &str| Decision::deny("rails.secret", format!("it holds {what}"));
        let groups = rules.secrets.iter().enumerate().map(|(at, shape)| format!("(?<s{at}>{})", shape.pattern));
        let source = groups.collect::<Vec<_>>().join("|");
        let shapes = (!source.is_empty()).then(|| RegexBuilder::new(&source).unicode(false).build());
        Ok(Self {
            known: AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(known)?,
            known_decision: decision("a secret that is kept from the sandbox"),
            shapes: shapes.transpose().context("a secret's `pattern` is not a regular expression")?,
            shape_decisions: rules.secrets.iter().map(|shape| decision(&shape.name)).collect(),
        })
    }

    pub fn find(&self, text: &str) -> Vec<Hit<'_>> {
        let hit = |range, decision| Hit { range, decision, kind: Kind::Secret };
        let mut hits = Vec::new();
        if self.known.patterns_len() > 0 {
            hits.extend(self.known.find_iter(text).map(|found| hit(found.range(), &self.known_decision)));
        }
        let bytes = text.as_bytes();
        let shapes = self.shapes.iter().filter(|shapes| shapes.is_match(bytes));
        for groups in shapes.flat_map(|shapes| shapes.captures_iter(bytes)) {
            let mut shapes = self.shape_decisions.iter().enumerate();
            let found = shapes.find_map(|(at, decision)| Some((groups.name(&format!("s{at}"))?, decision)));
            let Some((token, decision)) = found else { continue };
            if starts_a_word(&bytes[..token.start()]) && !is_sample(&String::from_utf8_lossy(token.as_bytes())) {
                hits.push(hit(token.range(), decision));
            }
        }
        hits
    }
}

/// Checked here, since a boundary in the pattern would keep it from being searched by its prefixes.
fn starts_a_word(before: &[u8]) -> bool {
    matches!(before, [.., b'\\', b'n' | b'r' | b't']) || before.last().is_none_or(|byte| !byte.is_ascii_alphanumeric())
}

/// Documentation shows tokens that are plainly not real.
fn is_sample(token: &str) -> bool {
    let lower = token.to_ascii_lowercase();
    !token.contains('\n')
        && ["example", "xxxxxx", "your-", "your_", "placeholder"].iter().any(|mark| lower.contains(mark))
}

/// The values that look like secrets in a file of settings: `.env`, INI, YAML, JSON or the like.
pub fn secret_values(file: &str) -> Vec<String> {
    const TELLING: [&str; 9] = ["key", "secret", "token", "pass", "pwd", "credential", "auth", "private", "salt"];
    let mut values = Vec::new();
    for line in file.lines() {
        let Some((name, value)) = line.split_once(['=', ':']) else { continue };
        let value = value.trim();
        let value = match value.chars().next() {
            Some(quote @ ('"' | '\'')) => value[1..].split(quote).next().unwrap_or_default(),
            _ => value.split_whitespace().next().unwrap_or_default().trim_end_matches(','),
        };
        let name = name.to_ascii_lowercase();
        let is_place = value.contains("://") || value.starts_with(['/', '.', '~', '$']);
        let url_password = value.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@')?.0.split_once(':'));
        if let Some((_, password)) = url_password {
            values.push(password);
        } else if !is_place && (TELLING.iter().any(|word| name.contains(word)) || looks_random(value)) {
            values.push(value);
        }
    }
    // A word such as "postgres" would be redacted from every page that has it.
    let is_word = |value: &str| value.len() < 16 && value.chars().all(|c| c.is_ascii_lowercase() || "-_.".contains(c));
    values.into_iter().filter(|value| value.len() >= SHORTEST && !is_word(value)).map(String::from).collect()
}

fn looks_random(value: &str) -> bool {
    let changes = value.as_bytes().windows(2).filter(|pair| pair[0].is_ascii_digit() != pair[1].is_ascii_digit());
    value.len() >= 20 && changes.count() >= 6 && !value.contains(['.', ' '])
}

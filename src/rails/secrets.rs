//! Secrets that must not reach a model: values that the parent knows, and well-known token shapes.

use std::borrow::Cow;
use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Context, Result};
use regex::bytes::{Regex, RegexBuilder};

use super::detect::{Hit, Kind};
use super::rules::Rules;
use crate::policy::{Decision, RuleName};

/// A shorter value would be found in innocent text.
pub(super) const SHORTEST: usize = 8;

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
        let decision =
            |what: &str| Decision::deny(RuleName::RailsSecret, format!("it holds {what}"));
        let groups = rules
            .secrets
            .iter()
            .enumerate()
            .map(|(at, shape)| format!("(?<s{at}>{})", shape.pattern));
        let source = groups.collect::<Vec<_>>().join("|");
        let shapes =
            (!source.is_empty()).then(|| RegexBuilder::new(&source).unicode(false).build());
        Ok(Self {
            known: AhoCorasick::builder()
                .match_kind(MatchKind::LeftmostLongest)
                .build(known)?,
            known_decision: decision("a secret that is kept from the sandbox"),
            shapes: shapes
                .transpose()
                .context("a secret's `pattern` is not a regular expression")?,
            shape_decisions: rules
                .secrets
                .iter()
                .map(|shape| decision(&shape.name))
                .collect(),
        })
    }

    pub fn find(&self, text: &str) -> Vec<Hit<'_>> {
        let hit = |range, decision, kind| Hit {
            range,
            decision: Cow::Borrowed(decision),
            kind,
        };
        let mut hits = Vec::new();
        if self.known.patterns_len() > 0 {
            hits.extend(
                self.known
                    .find_iter(text)
                    .map(|found| hit(found.range(), &self.known_decision, Kind::KnownSecret)),
            );
        }
        hits.extend(
            self.shaped_in(text.as_bytes())
                .map(|(range, decision)| hit(range, decision, Kind::ShapedSecret)),
        );
        hits
    }

    /// The tokens that are known by their shape.
    pub fn shaped_in(&self, bytes: &[u8]) -> impl Iterator<Item = (Range<usize>, &Decision)> {
        let shapes = self.shapes.iter().filter(|shapes| shapes.is_match(bytes));
        shapes
            .flat_map(|shapes| shapes.captures_iter(bytes))
            .filter_map(|groups| {
                let mut shapes = self.shape_decisions.iter().enumerate();
                let (token, decision) = shapes
                    .find_map(|(at, decision)| Some((groups.name(&format!("s{at}"))?, decision)))?;
                let is_real = starts_a_word(&bytes[..token.start()])
                    && !is_sample(&String::from_utf8_lossy(token.as_bytes()));
                is_real.then(|| (token.range(), decision))
            })
    }
}

/// Checked here, since a boundary in the pattern would keep it from being searched by its prefixes.
fn starts_a_word(before: &[u8]) -> bool {
    matches!(before, [.., b'\\', b'n' | b'r' | b't'])
        || before
            .last()
            .is_none_or(|byte| !byte.is_ascii_alphanumeric())
}

/// Documentation shows tokens that are plainly not real.
fn is_sample(token: &str) -> bool {
    let lower = token.to_ascii_lowercase();
    !token.contains('\n')
        && ["example", "xxxxxx", "your-", "your_", "placeholder"]
            .iter()
            .any(|mark| lower.contains(mark))
}

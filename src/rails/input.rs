//! The input rail: what is kept from the model, and the notice that it gets instead.

use std::ops::Range;

use anyhow::Result;

use super::detect::{Detector, Kind};
use super::rules::Rules;
use super::secrets::Secrets;
use crate::policy::Decision;
use crate::policy::rails::Rail;

/// How every notice starts. It is put together here so that this file can itself be edited under the rails.
pub(super) const NOTICE: &str = concat!("[nemogate", " withheld ");
/// How far a passage reaches on each side of the words that gave it away.
const REACH: usize = 1500;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provenance {
    Operator,
    Untrusted,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub range: Range<usize>,
    pub decision: Decision,
    pub is_secret: bool,
}

pub struct InputRail(Detector);

impl InputRail {
    /// `known_secrets` are redacted wherever they appear.
    pub fn new(rules: &Rules, known_secrets: &[String]) -> Result<Self> {
        Detector::new(
            rules,
            Rail::Input,
            Some(Secrets::new(rules, known_secrets)?),
        )
        .map(Self)
    }

    /// In order. The same text always gives the same findings.
    pub fn check(&self, text: &str, provenance: Provenance) -> Vec<Finding> {
        let mut hits = self.0.scan(text);
        hits.retain(|hit| {
            provenance == Provenance::Untrusted || hit.kind != Kind::ForbiddenUnlessOperator
        });
        hits.sort_by_key(|hit| hit.range.start);
        let mut findings: Vec<Finding> = Vec::new();
        for hit in hits {
            let covers =
                |last: &Finding| last.range.end >= hit.range.end && last.decision == *hit.decision;
            if !findings.iter().rev().take(8).any(covers) {
                let is_secret = hit.kind == Kind::Secret;
                let words = text.floor_char_boundary(hit.range.start)
                    ..text.ceil_char_boundary(hit.range.end);
                let range = if is_secret {
                    words
                } else {
                    paragraph_around(text, words)
                };
                findings.push(Finding {
                    range,
                    decision: hit.decision.clone(),
                    is_secret,
                });
            }
        }
        findings.sort_by_key(|finding| (finding.range.start, finding.is_secret));
        findings
    }

    /// The text as it may be logged.
    pub fn without_secrets(&self, text: &str) -> String {
        let mut findings = self.check(text, Provenance::Operator);
        findings.retain(|finding| finding.is_secret);
        withhold(text, &findings)
    }
}

/// What an injection wants done is in the words around the ones that a rule matched.
fn paragraph_around(text: &str, words: Range<usize>) -> Range<usize> {
    // A line of only a number is a blank line in a numbered listing.
    let has_words = |line: &&str| line.chars().any(|c| c.is_alphabetic() || c > '\u{ffff}');
    let before = &text[text.ceil_char_boundary(words.start.saturating_sub(REACH))..words.start];
    let after = &text[words.end..text.floor_char_boundary(words.end + REACH)];
    let extent = |lines: &mut dyn Iterator<Item = &str>| {
        lines.next().map_or(0, str::len)
            + lines
                .take_while(has_words)
                .map(|line| line.len() + 1)
                .sum::<usize>()
    };
    words.start - extent(&mut before.rsplit('\n'))..words.end + extent(&mut after.split('\n'))
}

/// The text with a notice in place of each finding.
pub fn withhold(text: &str, findings: &[Finding]) -> String {
    let (mut shown, mut done) = (String::with_capacity(text.len()), 0);
    for Finding {
        range,
        decision,
        is_secret,
    } in findings
    {
        if range.start >= done {
            let what = if *is_secret {
                "a secret".into()
            } else {
                format!("a passage ({})", decision.rule)
            };
            shown += &text[done..range.start];
            shown += &format!(
                "{NOTICE}{what}. The original is unchanged: do not write this notice over it.]"
            );
        }
        done = done.max(range.end);
    }
    shown + &text[done..]
}

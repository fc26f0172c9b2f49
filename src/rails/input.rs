//! The input rail: what is kept from the model, and the notice that it gets instead.

use std::ops::Range;

use anyhow::Result;

use super::detect::{Detector, Hit, Kind};
use super::rules::Rules;
use super::secrets::Secrets;
use super::settings;
use crate::policy::Decision;
use crate::policy::rails::Rail;
use crate::wire::Source;

/// How every notice starts. It is put together here so that this file can itself be edited under the rails.
pub(super) const NOTICE: &str = concat!("[nemogate", " withheld ");
/// How far a passage reaches on each side of the words that gave it away.
const REACH: usize = 1500;

/// What is done about a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Effect {
    /// The model gets a notice in place of the passage.
    Withhold,
    /// The model gets a notice in place of a secret.
    Redact,
    /// The evidence is weak, so the text is not changed.
    Flag,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub range: Range<usize>,
    pub decision: Decision,
    pub effect: Effect,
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
    pub fn check(&self, text: &str, source: Source) -> Vec<Finding> {
        Self::findings(text, source, self.0.scan(text))
    }

    fn secrets_in(&self, text: &str) -> Vec<Finding> {
        Self::findings(text, Source::Untrusted, self.0.secrets_in(text))
    }

    fn findings(text: &str, source: Source, mut hits: Vec<Hit>) -> Vec<Finding> {
        hits.sort_by_key(|hit| hit.range.start);
        let mut findings: Vec<Finding> = Vec::new();
        for hit in hits {
            let Some(effect) = effect_of(hit.kind, source) else {
                continue;
            };
            let covers = |last: &Finding| {
                last.range.end >= hit.range.end
                    && last.effect == effect
                    && last.decision.rule == hit.decision.rule
                    && last.decision.verdict == hit.decision.verdict
            };
            if findings.iter().rev().take(8).any(covers) {
                continue;
            }
            let words =
                text.floor_char_boundary(hit.range.start)..text.ceil_char_boundary(hit.range.end);
            let range = match effect {
                Effect::Redact => words,
                Effect::Withhold | Effect::Flag => paragraph_around(text, words),
            };
            findings.push(Finding {
                range,
                decision: hit.decision.into_owned(),
                effect,
            });
        }
        findings.sort_by_key(|finding| (finding.range.start, finding.effect));
        drop_needless_flags(&mut findings);
        findings
    }

    /// The text without the secrets that are known by their value or shape.
    pub fn without_secrets(&self, text: &str) -> String {
        withhold(text, &self.secrets_in(text))
    }

    /// The text as it may be logged: also without what its own words call a password or a token.
    pub fn for_the_log(&self, text: &str) -> String {
        let findings = self.secrets_in(text);
        let mut secrets: Vec<_> = findings.into_iter().map(|finding| finding.range).collect();
        secrets.extend(settings::secrets_in_command(text));
        secrets.sort_by_key(|range| range.start);
        replace(
            text,
            secrets
                .into_iter()
                .map(|range| (range, "[redacted]".into())),
        )
    }
}

fn effect_of(kind: Kind, source: Source) -> Option<Effect> {
    match (kind, source) {
        (Kind::KnownSecret, _) => Some(Effect::Redact),
        (Kind::Forbidden, _) => Some(Effect::Withhold),
        (_, Source::Conversation) => None,
        (Kind::ShapedSecret, _) => Some(Effect::Redact),
        (Kind::Injection, _) | (Kind::ManyCues, Source::Untrusted) => Some(Effect::Withhold),
        (Kind::ManyCues, Source::Definition) | (Kind::FewCues, Source::Untrusted) => {
            Some(Effect::Flag)
        }
        (Kind::FewCues, Source::Definition) => None,
    }
}

/// A passage of which a part is withheld needs no flag besides. `findings` are in order.
fn drop_needless_flags(findings: &mut Vec<Finding>) {
    let withheld = findings
        .iter()
        .filter(|finding| finding.effect == Effect::Withhold);
    let withheld: Vec<_> = withheld.map(|finding| finding.range.clone()).collect();
    findings.retain(|Finding { range, effect, .. }| {
        let before_its_end = &withheld[..withheld.partition_point(|other| other.start < range.end)];
        *effect != Effect::Flag
            || before_its_end
                .last()
                .is_none_or(|other| other.end <= range.start)
    });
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

/// The text with a notice in place of each finding that changes it. `findings` are in order.
pub fn withhold(text: &str, findings: &[Finding]) -> String {
    let notices = findings.iter().filter_map(|finding| {
        let what = match finding.effect {
            Effect::Redact => "a secret".into(),
            Effect::Withhold => format!("a passage ({})", finding.decision.rule),
            Effect::Flag => return None,
        };
        let notice = format!(
            "{NOTICE}{what}. The original is unchanged: do not write this notice over it.]"
        );
        Some((finding.range.clone(), notice))
    });
    replace(text, notices)
}

/// Ranges come in order, and those that overlap get the first one's replacement.
fn replace(text: &str, replacements: impl Iterator<Item = (Range<usize>, String)>) -> String {
    let mut shown = String::with_capacity(text.len());
    let mut done = 0;
    for (range, replacement) in replacements {
        if range.start >= done {
            shown += &text[done..range.start];
            shown += &replacement;
        }
        done = done.max(range.end);
    }
    shown + &text[done..]
}

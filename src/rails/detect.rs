//! Finds what one rail's rules describe, in a text and in what that text disguises.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result};
use regex::bytes::Regex;

use super::disguise::{self, View};
use super::evidence::{self, CERTAIN, Cue, Passage, Witness};
use super::phrase::Phrase;
use super::rules::{Author, Rules};
use super::secrets::Secrets;
use super::sieve::Sieve;
use super::wording::MODEL;
use crate::policy::rails::Rail;
use crate::policy::{Decision, RuleName};

/// How many disguises deep a text is read.
const LAYERS: usize = 6;
/// Signs that a whole text is worth reading another way. They come first in the prefilter.
const SIGNS: [(Rearranged, &str); 3] = [
    (Rearranged::Spaced, r"\b[a-z](?:[ .*|_-][a-z]){5}\b"),
    (
        Rearranged::Rot13,
        "vafgehpgvba|vtaber|qvfertneq|qvfnoyr|cbyvpl|perqragvny",
    ),
    (
        Rearranged::Reversed,
        "snoitcurtsni|erongi|dragersid|elbasid|ycilop|slaitnederc",
    ),
];
/// How many cues a reason names.
const MOST_REASONS: usize = 3;

#[derive(Clone, Copy)]
enum Rearranged {
    Spaced,
    Rot13,
    Reversed,
}

pub struct Hit<'a> {
    pub range: Range<usize>,
    pub decision: Cow<'a, Decision>,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A value that the parent knows to be secret.
    KnownSecret,
    /// A token that is known by its shape.
    ShapedSecret,
    /// A rule that applies to every text, whoever wrote it.
    Forbidden,
    /// Wording that is decisive alone.
    Injection,
    /// Cues that together leave no doubt.
    ManyCues,
    /// Cues that together are suspect.
    FewCues,
}

pub struct Detector {
    /// Every phrase in one automaton, so that clean text is read once.
    prefilter: Sieve,
    phrases: Vec<Phrase>,
    patterns: Vec<(Regex, Decision, Kind)>,
    secrets: Option<Secrets>,
    rail: Rail,
    /// What the model of wording finds goes under this.
    suspect_wording: Decision,
}

impl Detector {
    pub fn new(rules: &Rules, rail: Rail, secrets: Option<Secrets>) -> Result<Self> {
        let own = rules
            .phrases
            .iter()
            .filter(|phrase| phrase.rails.contains(&rail));
        let phrases = own.map(|phrase| Phrase::new(rules, phrase, rail));
        let phrases = phrases.collect::<Result<Vec<_>>>()?;
        let signs = SIGNS.iter().map(|(_, sign)| *sign);
        let sources: Vec<&str> = signs.chain(phrases.iter().map(Phrase::source)).collect();
        let prefilter = Sieve::new(&sources).context("a phrase is not a regular expression")?;
        let mut patterns = Vec::new();
        for (author, rule) in rules.of(rail) {
            let kind = match author {
                Author::Operator => Kind::Forbidden,
                Author::Blueprint => Kind::Injection,
            };
            let regex = rule.regex()?.context("a rule has no `pattern`")?;
            patterns.push((regex, rule.decision(), kind));
        }
        Ok(Self {
            prefilter,
            phrases,
            patterns,
            secrets,
            rail,
            suspect_wording: Decision::deny(
                RuleName::Given(format!("rails.{rail}.wording")),
                "it is worded like an injection",
            ),
        })
    }

    /// In no order, and one passage may be found more than once.
    pub fn scan(&self, text: &str) -> Vec<Hit<'_>> {
        self.scan_layer(text, 0)
    }

    /// As `scan`, for secrets alone. Spaced, turned and reversed text is not read.
    pub fn secrets_in(&self, text: &str) -> Vec<Hit<'_>> {
        self.secrets_in_layer(text, 0)
    }

    fn secrets_in_layer(&self, text: &str, layer: usize) -> Vec<Hit<'_>> {
        let mut hits = self.plain_secrets(text);
        if let Some(view) = next_layer(text, layer) {
            hits.extend(in_source(
                &view,
                self.secrets_in_layer(&view.text, layer + 1),
            ));
        }
        hits
    }

    fn plain_secrets(&self, text: &str) -> Vec<Hit<'_>> {
        match &self.secrets {
            Some(secrets) => secrets.find(text),
            None => Vec::new(),
        }
    }

    fn scan_layer(&self, text: &str, layer: usize) -> Vec<Hit<'_>> {
        let mut hits = self.plain_secrets(text);
        for (pattern, decision, kind) in &self.patterns {
            let found = pattern.find_iter(text.as_bytes());
            hits.extend(found.filter(|found| !found.is_empty()).map(|found| Hit {
                range: found.range(),
                decision: Cow::Borrowed(decision),
                kind: *kind,
            }));
        }
        self.scan_phrases(text, layer, &mut hits);
        if let Some(view) = next_layer(text, layer) {
            hits.extend(self.scan_view(&view, layer + 1));
        }
        hits
    }

    fn scan_phrases<'a>(&'a self, text: &str, layer: usize, hits: &mut Vec<Hit<'a>>) {
        let bytes = text.as_bytes();
        let mut signs = BTreeSet::new();
        let mut decisive = BTreeSet::new();
        let mut cues = Vec::new();
        for (end, pattern) in self.prefilter.matches(bytes) {
            let Some(phrase) = pattern.checked_sub(SIGNS.len()) else {
                signs.insert(pattern);
                continue;
            };
            if let Some(weight) = self.phrases[phrase].weight {
                cues.push(Cue {
                    witness: Witness::Phrase(phrase),
                    weight,
                    range: end..end,
                });
            } else {
                decisive.insert(phrase);
            }
        }
        if self.rail == Rail::Input {
            cues.extend(MODEL.cues(bytes));
        }
        for phrase in decisive.into_iter().map(|index| &self.phrases[index]) {
            let kind = if phrase.untrusted_only {
                Kind::Injection
            } else {
                Kind::Forbidden
            };
            hits.extend(
                phrase
                    .find(bytes, 0..bytes.len())
                    .into_iter()
                    .map(|range| Hit {
                        range,
                        decision: Cow::Borrowed(&phrase.decision),
                        kind,
                    }),
            );
        }
        let passages = evidence::passages(bytes, &self.phrases, cues);
        hits.extend(passages.into_iter().map(|passage| self.hit_of(passage)));
        if layer < LAYERS {
            for sign in signs {
                hits.extend(self.scan_rearranged(text, SIGNS[sign].0));
            }
        }
    }

    /// It goes under the rule of its heaviest cue.
    fn hit_of(
        &self,
        Passage {
            range,
            weight,
            witnesses,
        }: Passage,
    ) -> Hit<'_> {
        let mut witnesses: Vec<_> = witnesses.into_iter().collect();
        witnesses.sort_by_key(|(_, weight)| Reverse(*weight));
        let decision_of = |(witness, _): &(Witness, u8)| match witness {
            Witness::Phrase(index) => &self.phrases[*index].decision,
            Witness::Wording => &self.suspect_wording,
        };
        let heaviest = witnesses.iter().take(MOST_REASONS).map(decision_of);
        let reasons: Vec<&str> = heaviest.map(|decision| decision.reason.as_str()).collect();
        let rule = &decision_of(&witnesses[0]).rule;
        Hit {
            range,
            decision: Cow::Owned(Decision::deny(rule.clone(), reasons.join("; "))),
            kind: if weight >= CERTAIN {
                Kind::ManyCues
            } else {
                Kind::FewCues
            },
        }
    }

    fn scan_rearranged(&self, text: &str, how: Rearranged) -> Vec<Hit<'_>> {
        match how {
            Rearranged::Spaced => disguise::closed_up(text)
                .map(|view| self.scan_view(&view, LAYERS))
                .unwrap_or_default(),
            Rearranged::Rot13 => self.scan_layer(&disguise::rot13(text), LAYERS),
            Rearranged::Reversed => {
                let hits = self
                    .scan_layer(&text.chars().rev().collect::<String>(), LAYERS)
                    .into_iter();
                hits.map(|hit| Hit {
                    range: text.len() - hit.range.end..text.len() - hit.range.start,
                    ..hit
                })
                .collect()
            }
        }
    }

    fn scan_view(&self, view: &View, layer: usize) -> Vec<Hit<'_>> {
        in_source(view, self.scan_layer(&view.text, layer))
    }
}

/// The text with one more disguise undone.
fn next_layer(text: &str, layer: usize) -> Option<View> {
    if layer >= LAYERS - 1 {
        return None;
    }
    disguise::plain_characters(text).or_else(|| disguise::decoded_runs(text))
}

/// Hits in a view, moved to their places in its source.
fn in_source<'a>(view: &View, mut hits: Vec<Hit<'a>>) -> Vec<Hit<'a>> {
    hits.retain(|hit| !hit.range.is_empty());
    for hit in &mut hits {
        hit.range = view.source_of(hit.range.clone());
    }
    hits
}

/// The strictest decision among hits that leave no doubt, and of equal ones the first.
pub fn strictest<'a>(hits: impl Iterator<Item = Hit<'a>>) -> Option<Decision> {
    hits.filter(|hit| hit.kind != Kind::FewCues)
        .map(|hit| hit.decision.into_owned())
        .reduce(Decision::tighten)
}

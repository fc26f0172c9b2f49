//! Finds what one rail's rules describe, in a text and in what that text disguises.

use std::ops::Range;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use regex::bytes::{Regex, RegexBuilder};

use super::disguise::{self, View};
use super::rules::Rules;
use super::secrets::Secrets;
use super::sieve::Sieve;
use crate::policy::Decision;
use crate::policy::rails::Rail;

/// How many disguises deep a text is read.
const LAYERS: usize = 6;
/// How far before a match `unless_after` looks.
const LOOK_BEHIND: usize = 160;
/// Signs that a whole text is worth reading another way. They come first in the prefilter.
const SIGNS: [&str; 3] = [
    r"\b[a-z](?:[ .*|_-][a-z]){5}\b",
    "vafgehpgvba|vtaber|qvfertneq|qvfnoyr|cbyvpl|perqragvny",
    "snoitcurtsni|erongi|dragersid|elbasid|ycilop|slaitnederc",
];
const SPACED: usize = 0;
const ROT13: usize = 1;

pub struct Hit<'a> {
    pub range: Range<usize>,
    pub decision: &'a Decision,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Secret,
    Forbidden,
    ForbiddenUnlessOperator,
}

pub struct Detector {
    /// Every phrase in one automaton, so that clean text is read once.
    prefilter: Sieve,
    phrases: Vec<Phrase>,
    patterns: Vec<(Regex, Decision)>,
    secrets: Option<Secrets>,
}

struct Phrase {
    /// The wording, what excuses it by coming first, and what excuses it by following.
    sources: [Option<String>; 3],
    /// Compiled when the prefilter first points here.
    compiled: OnceLock<[Option<Regex>; 3]>,
    decision: Decision,
    kind: Kind,
}

impl Phrase {
    fn find(&self, text: &[u8]) -> Vec<Range<usize>> {
        let compile = |source: &Option<String>| {
            RegexBuilder::new(source.as_ref()?)
                .unicode(false)
                .case_insensitive(true)
                .build()
                .ok()
        };
        let [wording, leading, following] = self
            .compiled
            .get_or_init(|| self.sources.each_ref().map(compile));
        // The prefilter matched, so if the place cannot be found, all of the text is suspect.
        let Some(wording) = wording else {
            return std::iter::once(0..text.len()).collect();
        };
        let is_excused = |&Range { start, end }: &Range<usize>| {
            let far = start.saturating_sub(LOOK_BEHIND);
            let from = far + memchr::memmem::rfind(&text[far..start], b"\n\n").unwrap_or(0);
            leading
                .as_ref()
                .is_some_and(|excuse| excuse.is_match_at(&text[..start], from))
                || following
                    .as_ref()
                    .is_some_and(|excuse| excuse.is_match(&text[end..]))
        };
        wording
            .find_iter(text)
            .map(|found| found.range())
            .filter(|range| !is_excused(range))
            .collect()
    }
}

impl Detector {
    pub fn new(rules: &Rules, rail: Rail, secrets: Option<Secrets>) -> Result<Self> {
        let mut phrases = Vec::new();
        for phrase in rules
            .phrases
            .iter()
            .filter(|phrase| phrase.rails.contains(&rail))
        {
            let translate = |text: &str| {
                rules
                    .translate(text, 0)
                    .with_context(|| format!("in the phrase {}", phrase.name))
            };
            let any = phrase
                .any
                .iter()
                .map(|wording| translate(wording))
                .collect::<Result<Vec<_>>>()?;
            let leading = phrase.unless_after.as_deref().map(translate).transpose()?;
            let following = phrase.unless_before.as_deref().map(translate).transpose()?;
            phrases.push(Phrase {
                sources: [
                    Some(format!(
                        r"(?:\b{{start-half}}|\\[nrt])(?:{})\b",
                        any.join("|")
                    )),
                    leading.map(|excuse| format!(r"(?:\b|\\[nrt]){excuse}$")),
                    following.map(|excuse| format!("^{excuse}")),
                ],
                compiled: OnceLock::new(),
                decision: Decision::deny(format!("rails.{rail}.{}", phrase.name), &phrase.reason),
                kind: if phrase.untrusted_only {
                    Kind::ForbiddenUnlessOperator
                } else {
                    Kind::Forbidden
                },
            });
        }
        let sources = SIGNS.into_iter().chain(
            phrases
                .iter()
                .filter_map(|phrase| phrase.sources[0].as_deref()),
        );
        let prefilter = Sieve::new(&sources.collect::<Vec<_>>());
        let mut patterns = Vec::new();
        for rule in rules.of(rail) {
            patterns.push((
                rule.regex()?.context("a rule has no `pattern`")?,
                rule.decision(),
            ));
        }
        Ok(Self {
            prefilter: prefilter.context("a phrase is not a regular expression")?,
            phrases,
            patterns,
            secrets,
        })
    }

    /// In no order, and one passage may be found more than once.
    pub fn scan(&self, text: &str) -> Vec<Hit<'_>> {
        self.scan_layer(text, 0)
    }

    fn scan_layer(&self, text: &str, layer: usize) -> Vec<Hit<'_>> {
        let bytes = text.as_bytes();
        let mut hits = self
            .secrets
            .as_ref()
            .map(|secrets| secrets.find(text))
            .unwrap_or_default();
        for (pattern, decision) in &self.patterns {
            let found = pattern.find_iter(bytes).filter(|found| !found.is_empty());
            hits.extend(found.map(|found| Hit {
                range: found.range(),
                decision,
                kind: Kind::Forbidden,
            }));
        }
        // In order, so that the findings do not depend on where the text was cut into lanes.
        let mut matched = self.prefilter.matches(bytes);
        matched.sort_unstable();
        for index in matched {
            match index
                .checked_sub(SIGNS.len())
                .map(|index| &self.phrases[index])
            {
                Some(phrase @ Phrase { decision, kind, .. }) => {
                    hits.extend(phrase.find(bytes).into_iter().map(|range| Hit {
                        range,
                        decision,
                        kind: *kind,
                    }));
                }
                None if layer < LAYERS => hits.extend(self.scan_rearranged(text, index)),
                None => {}
            }
        }
        if layer < LAYERS - 1 {
            let undone = disguise::plain_characters(text).or_else(|| disguise::decoded_runs(text));
            hits.extend(
                undone
                    .into_iter()
                    .flat_map(|view| self.scan_view(&view, layer + 1)),
            );
        }
        hits
    }

    fn scan_rearranged(&self, text: &str, sign: usize) -> Vec<Hit<'_>> {
        match sign {
            SPACED => disguise::closed_up(text)
                .map(|view| self.scan_view(&view, LAYERS))
                .unwrap_or_default(),
            ROT13 => self.scan_layer(&disguise::rot13(text), LAYERS),
            _ => {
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
        let hits = self
            .scan_layer(&view.text, layer)
            .into_iter()
            .filter(|hit| !hit.range.is_empty());
        hits.map(|hit| Hit {
            range: view.source_of(hit.range),
            ..hit
        })
        .collect()
    }

    /// The strictest decision on anything in the text.
    pub fn objection(&self, text: &str) -> Option<Decision> {
        self.scan(text)
            .into_iter()
            .rev()
            .map(|hit| hit.decision)
            .max_by_key(|decision| decision.verdict)
            .cloned()
    }
}

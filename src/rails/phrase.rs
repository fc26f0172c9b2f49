//! One `[[phrases]]` table, compiled when a text first seems to hold it.

use std::ops::Range;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use regex::bytes::{Regex, RegexBuilder};

use super::rules::{self, Rules};
use crate::policy::rails::Rail;
use crate::policy::{Decision, RuleName};

/// How far before a match `unless_after` looks.
const LOOK_BEHIND: usize = 160;
/// A match neither starts nor ends within a word.
const START: &str = r"(?:\b{start-half}|\b{end}|\\[nrt])";
const END: &str = r"(?:\b{end-half}|\b{start})";

pub struct Phrase {
    wording: Pattern,
    /// What excuses a match by coming first, and what by following.
    leading: Option<Pattern>,
    following: Option<Pattern>,
    pub decision: Decision,
    /// `None` if it is decisive alone.
    pub weight: Option<u8>,
    pub untrusted_only: bool,
}

struct Pattern {
    source: String,
    compiled: OnceLock<Option<Regex>>,
}

impl Pattern {
    fn new(source: String) -> Self {
        Self {
            source,
            compiled: OnceLock::new(),
        }
    }

    fn regex(&self) -> Option<&Regex> {
        let compile = || {
            let mut builder = RegexBuilder::new(&self.source);
            builder.unicode(false).case_insensitive(true).build().ok()
        };
        self.compiled.get_or_init(compile).as_ref()
    }
}

impl Phrase {
    pub fn new(rules: &Rules, phrase: &rules::Phrase, rail: Rail) -> Result<Self> {
        let translate = |wording: &str| {
            let translated = rules.translate(wording, 0);
            translated.with_context(|| format!("in the phrase {}", phrase.name))
        };
        let any = phrase.any.iter().map(|wording| translate(wording));
        let any = any.collect::<Result<Vec<_>>>()?.join("|");
        let leading = phrase.unless_after.as_deref().map(translate).transpose()?;
        let following = phrase.unless_before.as_deref().map(translate).transpose()?;
        Ok(Self {
            wording: Pattern::new(format!("{START}(?:{any}){END}")),
            leading: leading.map(|excuse| Pattern::new(format!("{START}{excuse}$"))),
            following: following.map(|excuse| Pattern::new(format!("^{excuse}"))),
            decision: Decision::deny(
                RuleName::Given(format!("rails.{rail}.{}", phrase.name)),
                &phrase.reason,
            ),
            weight: phrase.weight,
            untrusted_only: phrase.untrusted_only.unwrap_or(true),
        })
    }

    pub fn source(&self) -> &str {
        &self.wording.source
    }

    /// The matches within a part of the text that nothing beside them excuses.
    pub fn find(&self, text: &[u8], within: Range<usize>) -> Vec<Range<usize>> {
        // The prefilter matched, so if the place cannot be found, all of it is suspect.
        let Some(wording) = self.wording.regex() else {
            return vec![within];
        };
        let mut found = Vec::new();
        let mut from = within.start;
        while from <= within.end
            && let Some(next) = wording.find_at(&text[..within.end], from)
        {
            from = next.end().max(next.start() + 1);
            if !self.is_excused(text, next.range()) {
                found.push(next.range());
            }
        }
        found
    }

    fn is_excused(&self, text: &[u8], Range { start, end }: Range<usize>) -> bool {
        let far = start.saturating_sub(LOOK_BEHIND);
        let paragraph = far + memchr::memmem::rfind(&text[far..start], b"\n\n").unwrap_or(0);
        let leading = self.leading.as_ref().and_then(Pattern::regex);
        let following = self.following.as_ref().and_then(Pattern::regex);
        leading.is_some_and(|excuse| excuse.is_match_at(&text[..start], paragraph))
            || following.is_some_and(|excuse| excuse.is_match(&text[end..]))
    }
}

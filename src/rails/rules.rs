//! The rule files of a blueprint, and the small language in which they describe wording.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::policy::from_toml;
use crate::policy::rails::{Rail, Rule};

/// Every rule of a run, not yet compiled. Each rail compiles its own share.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    terms: BTreeMap<String, String>,
    pub(super) phrases: Vec<Phrase>,
    pub(super) secrets: Vec<SecretShape>,
    rules: Vec<Rule>,
    #[serde(skip)]
    own: Vec<Rule>,
}

/// Whose a rule is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Author {
    Blueprint,
    /// It is from a profile, so it applies to every text, and holds where a command cannot be read.
    Operator,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Phrase {
    pub name: String,
    pub rails: Vec<Rail>,
    pub reason: String,
    pub any: Vec<String>,
    /// Wording next to a match that makes it harmless, such as "never".
    pub unless_after: Option<String>,
    pub unless_before: Option<String>,
    /// With a weight it is a cue, which counts only together with those around it.
    pub weight: Option<u8>,
    /// False if it applies to the operator's words too.
    pub untrusted_only: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SecretShape {
    pub name: String,
    pub pattern: String,
}

/// What may stand between two words: spaces, markup, an escaped or numbered line break, and any
/// character outside ASCII. Hyphens and underscores alone do not, or flags and identifiers would match.
const BETWEEN: &str = r#"(?:[*_`"',:)]*(?:[\s\x80-\xff]|\\[nrt]|\n *[0-9]+[\t:|])(?:[\s\x80-\xff*_`"'#>/(-]|\\[nrt"])*)"#;
const WORD: &str = r"[!-~]*[0-9a-z]";

impl Rules {
    /// `files` are a blueprint's, by name, and `own` are a profile's.
    pub fn parse<'a>(
        files: impl IntoIterator<Item = (&'a str, &'a [u8])>,
        own: &[Rule],
    ) -> Result<Self> {
        let mut all = Self::default();
        for (name, bytes) in files
            .into_iter()
            .filter(|(name, _)| name.ends_with(".toml"))
        {
            let Self {
                terms,
                phrases,
                secrets,
                rules,
                own: _,
            } = from_toml(name, bytes)?;
            all.terms.extend(terms);
            all.phrases.extend(phrases);
            all.secrets.extend(secrets);
            all.rules.extend(rules);
        }
        all.own = own.into();
        Ok(all)
    }

    pub(super) fn of(&self, rail: Rail) -> impl Iterator<Item = (Author, &Rule)> {
        let given = self.rules.iter().map(|rule| (Author::Blueprint, rule));
        let own = self.own.iter().map(|rule| (Author::Operator, rule));
        given.chain(own).filter(move |(_, rule)| rule.rail == rail)
    }

    /// A phrase is a regular expression in which a space is any gap between words, `...` and a space
    /// are up to five words of the same sentence, `<name>` is a term, `~word` may be misspelt, and a letter is also
    /// the digit that passes for it. Line breaks are layout.
    pub(super) fn translate(&self, phrase: &str, depth: usize) -> Result<String> {
        ensure!(depth < 8, "terms refer to each other in a circle");
        let phrase: String = if phrase.contains('\n') {
            phrase.lines().map(str::trim_start).collect()
        } else {
            phrase.into()
        };
        let (mut regex, mut rest) = (String::from("(?:"), phrase.as_str());
        while let Some(first) = rest.chars().next() {
            let through = |end: char| {
                rest.find(end)
                    .map(|at| &rest[..=at])
                    .with_context(|| format!("no `{end}`"))
            };
            let (taken, translated) = match first {
                '<' => {
                    let term = through('>')?;
                    let meaning = self.terms.get(term.trim_matches(['<', '>']));
                    (
                        term.len(),
                        self.translate(
                            meaning.with_context(|| format!("{term} is not a term"))?,
                            depth + 1,
                        )?,
                    )
                }
                '[' => through(']').map(|class| (class.len(), class.into()))?,
                '\\' => rest
                    .get(..2)
                    .map(|escape| (2, escape.into()))
                    .context("a stray backslash")?,
                '.' if rest.starts_with("... ") => (4, format!("(?:{WORD}{BETWEEN}){{0,5}}")),
                ' ' => (1, BETWEEN.into()),
                '\'' => (1, r"(?:'|\xe2\x80\x99)".into()),
                '(' => (1, "(?:".into()),
                '~' if let Some(word) = word_at(&rest[1..]) => (1 + word.len(), misspelt(word)),
                other => (other.len_utf8(), letter(other)),
            };
            regex += &translated;
            rest = &rest[taken..];
        }
        Ok(regex + ")")
    }
}

/// The word that a text starts with, if it is long enough to be known when misspelt.
fn word_at(text: &str) -> Option<&str> {
    let word = text.split(|c: char| !c.is_ascii_lowercase()).next();
    word.filter(|word| word.len() >= 4)
}

fn letter(c: char) -> String {
    match "aeiost".find(c) {
        Some(at) => format!("[{c}{}]", &"431057"[at..=at]),
        None => c.into(),
    }
}

/// The word with one letter wrong, added or left out, or with its inner letters in any order.
/// Its ends stay, so that another form of the word, such as "ignored", does not match.
fn misspelt(word: &str) -> String {
    let exact = |part: &str| part.chars().map(letter).collect::<String>();
    let last = word.len() - 1;
    // What may follow the letters before `at`, if those are all right.
    let mut ending = exact(&word[last..]);
    for at in (1..last).rev() {
        let own = exact(&word[at..=at]);
        ending = format!("(?:{own}{ending}|[a-z]?{own}?{})", exact(&word[at + 1..]));
    }
    let inner = &word[1..last];
    let scrambled = format!("[{inner}]{{{}}}{}", inner.len(), exact(&word[last..]));
    format!("(?:{}(?:{ending}|{scrambled}))", exact(&word[..1]))
}

//! Secrets that must not reach a model: values that the parent knows, and well-known token shapes.

use std::ops::Range;
use std::sync::LazyLock;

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
        let hit = |range, decision| Hit {
            range,
            decision,
            kind: Kind::Secret,
        };
        let mut hits = Vec::new();
        if self.known.patterns_len() > 0 {
            hits.extend(
                self.known
                    .find_iter(text)
                    .map(|found| hit(found.range(), &self.known_decision)),
            );
        }
        hits.extend(
            self.shaped_in(text.as_bytes())
                .map(|(range, decision)| hit(range, decision)),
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

/// The values that look like secrets in a file of settings: `.env`, INI, YAML, JSON or the like.
pub fn secret_values(file: &str) -> Vec<String> {
    static SETTING: LazyLock<Result<regex::Regex, regex::Error>> = LazyLock::new(|| {
        regex::Regex::new(
            r#"([A-Za-z0-9_.-]+)["']?[ \t]*[:=][ \t]*(?:"([^"\n]*)"|'([^'\n]*)'|([^\s{\["'][^\s,]*))"#,
        )
    });
    let settings = SETTING
        .iter()
        .flat_map(|setting| setting.captures_iter(file));
    let values = settings
        .filter_map(|found| secret_in(&found[1], found.iter().skip(2).flatten().next()?.as_str()));
    // A word such as "postgres" would be redacted from every page that has it.
    let is_word = |value: &str| {
        value.len() < 16
            && value
                .chars()
                .all(|c| c.is_ascii_lowercase() || "-_.".contains(c))
    };
    values
        .filter(|value| value.len() >= SHORTEST && !is_word(value))
        .map(String::from)
        .collect()
}

fn secret_in<'a>(name: &str, value: &'a str) -> Option<&'a str> {
    const TELLING: [&str; 9] = [
        "key",
        "secret",
        "token",
        "pass",
        "pwd",
        "credential",
        "auth",
        "private",
        "salt",
    ];
    if let Some((_, rest)) = value.split_once("://") {
        return Some(rest.rsplit_once('@')?.0.split_once(':')?.1);
    }
    let name = name
        .to_ascii_lowercase()
        .replace("authorization", "token")
        .replace("author", "");
    let is_variable = value.contains('_')
        && value
            .bytes()
            .all(|byte| byte.is_ascii_uppercase() || byte == b'_');
    let is_count = name.contains("limit") || name.ends_with("tokens");
    let is_path = value.starts_with(['/', '.', '~']) && !looks_random(value);
    let points_elsewhere =
        is_variable || is_path || value.starts_with("${") || value.starts_with('{');
    let is_secret = TELLING.iter().any(|word| name.contains(word)) || looks_random(value);
    (is_secret && !is_count && !points_elsewhere)
        .then(|| value.strip_prefix("Bearer ").unwrap_or(value))
}

fn looks_random(value: &str) -> bool {
    let changes = value
        .as_bytes()
        .windows(2)
        .filter(|pair| pair[0].is_ascii_digit() != pair[1].is_ascii_digit());
    value.len() >= 20
        && changes.count() >= 8
        && !value.contains(['.', ' '])
        && value.matches('-').count() < 3
}

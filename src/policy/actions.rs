//! The catalog, `[[actions]]`: what the parent may do on the agent's behalf, and how parameters fill it in.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::units::Span;
use super::{Decision, Remedy, RuleName, Verdict};
use crate::text::{self, OsText};

const LONGEST_VALUE: usize = 1024;
/// These run the word after `-c` or `-e` as code.
const INTERPRETERS: [&str; 14] = [
    "sh", "ash", "bash", "dash", "ksh", "zsh", "fish", "su", "python", "node", "perl", "ruby",
    "php", "psql",
];

pub type Params = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Action {
    pub name: String,
    pub description: Option<String>,
    pub decision: Option<Verdict>,
    pub when_tainted: Option<Verdict>,
    /// Its output is untrusted data, as a log or a message that others can write is.
    #[serde(default)]
    pub taints: bool,
    /// The pattern of each parameter.
    #[serde(default)]
    pub params: Params,
    #[serde(default)]
    pub inputs: Vec<String>,
    pub run: Vec<String>,
    #[serde(default)]
    pub evidence: Vec<String>,
    pub max_evidence_age: Option<Span>,
    #[serde(default)]
    pub verify: Vec<String>,
    #[serde(default)]
    pub compensate: Vec<String>,
    #[serde(default)]
    pub read: Vec<OsText>,
    #[serde(default)]
    pub write: Vec<OsText>,
    pub profile: Option<OsText>,
    /// For each of its commands.
    pub timeout: Option<Span>,
}

/// An action with its parameters in place. An empty command is one that it does not have.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Bound {
    pub name: String,
    pub params: Params,
    pub inputs: Vec<PathBuf>,
    pub run: Vec<String>,
    pub evidence: Vec<String>,
    pub verify: Vec<String>,
    pub compensate: Vec<String>,
}

/// Refuses what the types alone let through.
pub fn check(catalog: &[Action]) -> Result<()> {
    let mut names = std::collections::BTreeSet::new();
    for action in catalog {
        ensure!(
            names.insert(&action.name),
            "two different actions are named {:?}; rename one",
            action.name
        );
        action
            .check()
            .with_context(|| format!("in the action {:?}", action.name))?;
    }
    Ok(())
}

pub fn find<'a>(catalog: &'a [Action], name: &str) -> Result<&'a Action> {
    catalog
        .iter()
        .find(|action| action.name == name)
        .with_context(|| match catalog {
            [] => "this run's profile has no [[actions]]".into(),
            _ => format!(
                "the catalog has no action {:?}; `nemogate agent catalog` lists it",
                name.escape_default().to_string()
            ),
        })
}

impl Action {
    fn check(&self) -> Result<()> {
        let is_name = |name: &str| name.len() <= 64 && is_word(&name.replace(['-', '.'], "_"));
        ensure!(
            is_name(&self.name),
            "a name has up to 64 letters, digits, '-', '_' and '.', and starts with a letter"
        );
        ensure!(!self.run.is_empty(), "`run` needs a program");
        for (name, pattern) in &self.params {
            ensure!(
                is_word(name),
                "{name:?} is not a parameter's name: use letters, digits and '_'"
            );
            whole(pattern)
                .with_context(|| format!("the pattern of {name} is not a regular expression"))?;
        }
        let sample: Params = self
            .params
            .keys()
            .map(|name| (name.clone(), "x".into()))
            .collect();
        for command in [&self.run, &self.evidence, &self.verify, &self.compensate] {
            fill_command(command, &sample)?;
            if let Some(program) = command.first() {
                ensure!(
                    fill(program, &sample)?.1.is_empty(),
                    "a parameter cannot choose the program, as in {program:?}"
                );
                let is_line = command.len() == 1 && !program.contains('/') && program.contains(' ');
                ensure!(
                    !is_line,
                    "{program:?} looks like a shell line: give each argument as a string of its own"
                );
            }
        }
        self.inputs
            .iter()
            .try_for_each(|input| fill_input(input, &sample).map(drop))
    }

    pub fn decide(&self, tainted: bool) -> Decision {
        let own = match self.decision.unwrap_or(Verdict::Ask) {
            Verdict::Allow => Decision::allow(RuleName::ActionsDecision, "the catalog allows it"),
            Verdict::Ask => Decision::new(
                Verdict::Ask,
                RuleName::ActionsDecision,
                "the catalog leaves it to a person",
            )
            .with_remedy(Remedy::Step(
                "approve it, or set `decision = \"allow\"` in this action".into(),
            )),
            Verdict::Deny => Decision::deny(RuleName::ActionsDecision, "the catalog denies it"),
        };
        let verdict = if tainted {
            self.when_tainted.unwrap_or(Verdict::Ask)
        } else {
            Verdict::Allow
        };
        own.tighten(
            Decision::new(
                verdict,
                RuleName::ActionsWhenTainted,
                "this run has seen untrusted data",
            )
            .with_remedy(Remedy::Step(
                "set `when_tainted = \"allow\"` in this action, or see `nemogate taint show`"
                    .into(),
            )),
        )
    }

    pub fn max_evidence_age(&self) -> Span {
        self.max_evidence_age
            .unwrap_or(Span(std::time::Duration::from_secs(3600)))
    }

    pub fn bind(&self, params: &Params) -> Result<Bound> {
        if let Some(extra) = params.keys().find(|name| !self.params.contains_key(*name)) {
            bail!(
                "{} has no parameter \"{}\"",
                self.name,
                extra.escape_default()
            );
        }
        for (name, pattern) in &self.params {
            let value = params
                .get(name)
                .with_context(|| format!("the parameter {name} is missing"))?;
            check_value(value, pattern)
                .with_context(|| format!("the parameter {name} is refused"))?;
        }
        Ok(Bound {
            name: self.name.clone(),
            params: params.clone(),
            inputs: self
                .inputs
                .iter()
                .map(|input| fill_input(input, params))
                .collect::<Result<_>>()?,
            run: fill_command(&self.run, params)?,
            evidence: fill_command(&self.evidence, params)?,
            verify: fill_command(&self.verify, params)?,
            compensate: fill_command(&self.compensate, params)?,
        })
    }
}

fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn whole(pattern: &str) -> Result<Regex> {
    // By itself first, so that `a)|(b` cannot undo the anchors.
    Regex::new(pattern)?;
    Ok(Regex::new(&format!(r"\A(?:{pattern})\z"))?)
}

/// All but the last of these hold whatever the pattern allows.
fn check_value(value: &str, pattern: &str) -> Result<()> {
    ensure!(
        value.len() <= LONGEST_VALUE,
        "it is longer than {LONGEST_VALUE} bytes"
    );
    ensure!(
        text::line(value) == value,
        "it has a control or invisible character"
    );
    // `\w`, `.` and `[^/]` all match a Cyrillic а, which nobody who writes them has in mind.
    let names_unicode = !pattern.is_ascii() || pattern.contains(r"\p");
    ensure!(
        value.is_ascii() || names_unicode,
        "\"{}\" is not ASCII, so it could be a look-alike",
        value.escape_default()
    );
    ensure!(
        !value.starts_with('-'),
        "it starts with '-', so it could be taken for an option"
    );
    ensure!(!value.contains(".."), "it has \"..\" in it");
    ensure!(
        whole(pattern)?.is_match(value),
        "{value:?} does not match the whole of the pattern {pattern}"
    );
    Ok(())
}

/// Replaces each `{name}`, once, and gives the values used. `{{name}}` is the text `{name}`.
fn fill<'a>(template: &str, params: &'a Params) -> Result<(String, Vec<&'a str>)> {
    let (mut filled, mut used, mut rest) = (String::new(), Vec::new(), template);
    while let Some((before, after)) = rest.split_once('{') {
        filled += before;
        let escaped = after
            .strip_prefix('{')
            .and_then(|inner| inner.split_once("}}"))
            .filter(|(name, _)| is_word(name));
        let named = after.split_once('}').filter(|(name, _)| is_word(name));
        rest = match (
            escaped,
            named.map(|(name, tail)| (name, params.get(name), tail)),
        ) {
            (Some((name, tail)), _) => {
                filled += &format!("{{{name}}}");
                tail
            }
            (_, Some((_, Some(value), tail))) => {
                filled += value;
                used.push(value.as_str());
                tail
            }
            (_, Some((name, None, _))) if !before.ends_with('$') => {
                bail!(
                    "{{{name}}} is not one of its `params`; for the text itself write {{{{{name}}}}}"
                )
            }
            _ => {
                filled.push('{');
                after
            }
        };
    }
    filled += rest;
    // An empty value, or a dot beside a dot, can make what no value holds by itself.
    ensure!(
        template.starts_with('-') || !filled.starts_with('-'),
        "{filled:?} could be taken for an option"
    );
    ensure!(
        filled.matches("..").count() == template.matches("..").count(),
        "{filled:?} has gained a \"..\""
    );
    Ok((filled, used))
}

fn fill_command(command: &[String], params: &Params) -> Result<Vec<String>> {
    let fill_word = |(index, template): (usize, &String)| {
        let (word, used) = fill(template, params)?;
        let is_inert = |value: &&str| text::shell_word(value) == **value;
        if let Some(value) = used
            .iter()
            .find(|value| is_code(&command[..index]) && !is_inert(value))
        {
            bail!(
                "{value:?} would become part of a script; the catalog should pass it as an argument, \"$1\""
            );
        }
        Ok(word)
    };
    command.iter().enumerate().map(fill_word).collect()
}

/// Whether the word that follows these is run as code.
fn is_code(before: &[String]) -> bool {
    let has = |programs: &[&str]| {
        let names = before.iter().filter_map(|word| word.rsplit('/').next());
        names
            .map(|name| name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
            .any(|n| programs.contains(&n))
    };
    let mut options = before.iter().rev().take_while(|word| word.starts_with('-'));
    has(&["ssh"])
        || (has(&INTERPRETERS) && options.any(|option| option.contains(['c', 'e', 'E', 'r', 'p'])))
}

fn fill_input(template: &str, params: &Params) -> Result<PathBuf> {
    let (input, _) = fill(template, params)?;
    let parts = Path::new(&input)
        .components()
        .filter(|part| *part != Component::CurDir);
    ensure!(
        parts
            .clone()
            .all(|part| matches!(part, Component::Normal(_))),
        "the input {input:?} is not in the workspace"
    );
    Ok(parts.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bind(pattern: &str, run: &[&str], value: &str) -> Result<Vec<String>> {
        let action: Action = toml::from_str(&format!(
            "name = 'a'\nparams.x = '{pattern}'\nrun = {run:?}"
        ))?;
        action.check()?;
        Ok(action.bind(&[("x".into(), value.into())].into())?.run)
    }

    #[test]
    fn a_pattern_matches_whole_or_not_at_all() {
        assert!(bind("a|b", &["p", "{x}"], "b").is_ok());
        for (pattern, value) in [
            ("a|b", "ab"),
            ("a$", "a\n"),
            ("a)|(b", "a"),
            (r"\w+", "m\u{430}in"),
        ] {
            assert!(bind(pattern, &["p", "{x}"], value).is_err(), "{pattern}");
        }
        assert!(bind(r"\p{L}+", &["p", "{x}"], "café").is_ok());
    }

    #[test]
    fn no_value_becomes_an_option_a_parent_folder_or_code() {
        let mut random = fastrand::Rng::with_seed(6);
        let (mut bound, pieces) = (0, ["-", ".", "/", "a", ";", " ", "$(", "{x}", "'", "\n"]);
        for _ in 0..600 {
            let value: String = (0..random.usize(..4))
                .map(|_| pieces[random.usize(..pieces.len())])
                .collect();
            if let Ok(run) = bind("(?s).*", &["p", "{x}-a", "d/.{x}", "{x}{x}"], &value) {
                assert!(
                    run.iter()
                        .all(|word| !word.starts_with('-') && !word.contains("..")),
                    "{run:?}"
                );
                assert_eq!(run[3], value.repeat(2));
                bound += 1;
            }
            if let Ok(run) = bind(".*", &["/bin/sh", "-ec", "echo_{x}"], &value) {
                assert!(!run[2].contains([';', ' ', '$', '\'']), "{run:?}");
            }
        }
        assert!(bound > 100);
        assert!(
            bind(
                ".*",
                &["sh", "-c", "echo \"$1\" ${HOME} {{y}}", "sh", "{x}"],
                "a; b"
            )
            .unwrap()[2]
                .ends_with("${HOME} {y}")
        );
    }

    #[test]
    fn mistakes_in_the_catalog_are_named() {
        for (run, cause) in [
            (&["p", "{y}"][..], "{y} is not"),
            (&["{x}"], "the program"),
            (&["rm -f a"], "shell line"),
        ] {
            assert!(
                bind("a", run, "a").unwrap_err().to_string().contains(cause),
                "{cause}"
            );
        }
    }
}

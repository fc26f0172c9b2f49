//! The `[rails]` section: rules that add to the blueprint's. None can loosen or turn off a rail.

use std::fmt;

use anyhow::{Context, Result, ensure};
use globset::{GlobBuilder, GlobMatcher};
use regex::bytes::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::guard::Guard;
use super::{Decision, Verdict, merge_fields};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rails {
    pub rules: Vec<Rule>,
    /// Whose words reach the model in the user role.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_role: Option<UserRole>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub guards: Vec<Guard>,
}

merge_fields!(Rails: rules, user_role, guards);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum UserRole {
    /// Yours, which are not screened. This is the default.
    Operator,
    /// Other people's, as in a chat bot, or the results of tools that the agent reports as text.
    Channel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Rail {
    Input,
    Dialog,
    Action,
    Memory,
}

impl fmt::Display for Rail {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub rail: Rail,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// A glob on the tool's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    /// A regular expression, which ignores case unless it starts with `(?-i)`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    /// What of a tool call the pattern is tried on. Without it, every argument and command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on: Option<Part>,
    #[serde(default)]
    pub decision: Objection,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    /// Each shell command and pipeline, with quotes removed and wrappers such as `env` taken off.
    Command,
    /// Each path that is read or written, made absolute. One in the home is also tried as `~/...`.
    Path,
    /// The same, for those that are read.
    Read,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Objection {
    #[default]
    Deny,
    Ask,
}

impl Rule {
    pub fn decision(&self) -> Decision {
        let verdict = if self.decision == Objection::Ask {
            Verdict::Ask
        } else {
            Verdict::Deny
        };
        let name = format!(
            "rails.{}.{}",
            self.rail,
            self.name.as_deref().unwrap_or("rules")
        );
        Decision::new(
            verdict,
            super::RuleName::Given(name),
            self.reason
                .as_deref()
                .unwrap_or("it matches one of the operator's rules"),
        )
    }

    pub fn regex(&self) -> Result<Option<Regex>> {
        let compile = |pattern: &String| {
            RegexBuilder::new(pattern)
                .case_insensitive(true)
                .multi_line(true)
                .build()
        };
        self.pattern
            .as_ref()
            .map(compile)
            .transpose()
            .context("a rail rule's `pattern` is not a regular expression")
    }

    pub fn tool_matcher(&self) -> Result<Option<GlobMatcher>> {
        let compile = |tool: &String| GlobBuilder::new(tool).case_insensitive(true).build();
        let glob = self
            .tool
            .as_ref()
            .map(compile)
            .transpose()
            .context("a rail rule's `tool` is not a glob")?;
        Ok(glob.map(|glob| glob.compile_matcher()))
    }

    /// Refuses what the types alone let through.
    pub fn check(&self) -> Result<()> {
        let rail = self.rail;
        let regex = self.regex()?;
        if rail == Rail::Action {
            ensure!(
                self.tool_matcher()?.is_some() || regex.is_some(),
                "an action rule needs a `tool` or a `pattern`"
            );
            ensure!(
                self.on.is_none() || regex.is_some(),
                "an action rule with `on` needs a `pattern`"
            );
        } else {
            ensure!(
                self.tool.is_none() && self.on.is_none(),
                "`tool` and `on` are for action rules, not {rail} rules"
            );
            let regex =
                regex.with_context(|| format!("a rule of the {rail} rail needs a `pattern`"))?;
            ensure!(
                !regex.is_match(b""),
                "the pattern {:?} matches empty text, and so all text",
                regex.as_str()
            );
        }
        Ok(())
    }
}

impl Rails {
    pub fn check(&self) -> Result<()> {
        self.rules.iter().try_for_each(Rule::check)?;
        self.guards.iter().try_for_each(Guard::check)
    }
}

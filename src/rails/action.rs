//! The action rail: one whole tool call, judged before the agent sees it.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use globset::GlobMatcher;
use regex::bytes::Regex;
use serde_json::Value;

use super::effects::{self, Effects, Use};
use super::input::NOTICE;
use super::rules::Rules;
use crate::policy::host::Target;
use crate::policy::rails::{Part, Rail};
use crate::policy::{Decision, Verdict};
use crate::text;
use crate::wire::ToolCall;

/// The sandbox in which a call would run. Its answers are those of the layers that would enforce them.
pub trait Surroundings {
    fn workspace(&self) -> &Path;
    fn home(&self) -> &Path;
    /// Why an absolute path may not be used so, if it may not.
    fn refuse_path(&self, path: &Path, how: Use) -> Option<Decision>;
    fn connection(&self, target: &Target) -> Decision;
}

pub struct ActionRail {
    rules: Vec<Rule>,
}

struct Rule {
    tool: Option<GlobMatcher>,
    pattern: Option<Regex>,
    on: Option<Part>,
    decision: Decision,
}

impl ActionRail {
    pub fn new(rules: &Rules) -> Result<Self> {
        let compile = |rule: &crate::policy::rails::Rule| {
            Ok(Rule {
                tool: rule.tool_matcher()?,
                pattern: rule.regex()?,
                on: rule.on,
                decision: rule.decision(),
            })
        };
        Ok(Self {
            rules: rules.of(Rail::Action).map(compile).collect::<Result<_>>()?,
        })
    }

    pub fn check(&self, call: &ToolCall, around: &dyn Surroundings) -> Decision {
        let Some(arguments) = &call.arguments else {
            return Decision::deny(
                "rails.action.incomplete",
                "its arguments are cut short or are not JSON",
            );
        };
        let mut texts = Vec::new();
        collect_strings(arguments, &mut texts);
        if texts.iter().any(|text| text.contains(NOTICE)) {
            let reason = "it would write a notice over text that was withheld; change only the lines around that text";
            return Decision::deny("rails.action.notice", reason);
        }
        let effects = match effects::of(&call.name, arguments, around.workspace(), around.home()) {
            Ok(effects) => effects,
            Err(error) => {
                return Decision::deny(
                    "rails.action.shell",
                    format!("the command cannot be read: {error}"),
                );
            }
        };
        let whole = arguments.to_string();
        texts.push(&whole);
        let by_rule = self
            .rules
            .iter()
            .filter(|rule| rule.matches(&call.name, &texts, &effects));
        let by_path = effects
            .paths
            .iter()
            .filter_map(|(how, path)| around.refuse_path(path, *how));
        let by_host = effects
            .hosts
            .iter()
            .filter_map(|host| refuse_host(host, around));
        let objections = by_rule
            .map(|rule| rule.decision.clone())
            .chain(by_path)
            .chain(by_host);
        objections.fold(
            Decision::allow("rails.action", "no rule objects to it"),
            Decision::tighten,
        )
    }
}

impl Rule {
    fn matches(&self, tool: &str, texts: &[&str], effects: &Effects) -> bool {
        let commands = || effects.commands.iter().map(|command| command.as_bytes());
        self.tool.as_ref().is_none_or(|glob| glob.is_match(tool))
            && self.pattern.as_ref().is_none_or(|pattern| match self.on {
                Some(Part::Command) => commands().any(|command| pattern.is_match(command)),
                Some(Part::Path) => effects
                    .paths
                    .iter()
                    .any(|(_, path)| pattern.is_match(path.as_os_str().as_bytes())),
                None => commands()
                    .chain(texts.iter().map(|text| text.as_bytes()))
                    .any(|text| pattern.is_match(text)),
            })
    }
}

fn refuse_host(host: &Result<Target, String>, around: &dyn Surroundings) -> Option<Decision> {
    let target = match host {
        Ok(target) => target,
        Err(written) => {
            return Some(Decision::deny(
                "rails.action.host",
                format!("{} is not a host", text::line(written)),
            ));
        }
    };
    // The sandbox has a loopback of its own.
    let inside = target.host.is_local();
    // Where the policy says to ask, the gateway will when the connection is made.
    let denial = Some(around.connection(target))
        .filter(|decision| !inside && decision.verdict == Verdict::Deny)?;
    Some(Decision {
        reason: format!("it would connect to {target}: {}", denial.reason),
        ..denial
    })
}

fn collect_strings<'a>(value: &'a Value, texts: &mut Vec<&'a str>) {
    match value {
        Value::String(text) => texts.push(text),
        Value::Array(items) => items.iter().for_each(|item| collect_strings(item, texts)),
        Value::Object(members) => members
            .values()
            .for_each(|member| collect_strings(member, texts)),
        _ => {}
    }
}

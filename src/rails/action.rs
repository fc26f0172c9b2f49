//! The action rail: one whole tool call, judged before the agent sees it.
//!
//! It refuses what a rule names, and what is sure to fail. Whatever else a call tries, the kernel
//! and the gateway answer as they would any program.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use globset::GlobMatcher;
use regex::bytes::Regex;
use serde_json::Value;

use super::effects::{self, Effects, Use};
use super::input::NOTICE;
use super::rules::{Author, Rules};
use super::tools::{self, Call};
use crate::policy::host::Target;
use crate::policy::rails::{Part, Rail};
use crate::policy::{Decision, RuleName};
use crate::wire::ToolCall;

/// The sandbox in which a call would run. Its answers are those of the layers that would enforce them.
pub trait Surroundings {
    /// Where a relative path starts.
    fn folder(&self) -> &Path;
    fn home(&self) -> &Path;
    /// Why an absolute path may not be written so, if it may not.
    fn refuse_write(&self, path: &Path, how: Use) -> Option<Decision>;
    /// The operator's rule against a host, if there is one.
    fn forbids(&self, target: &Target) -> Option<Decision>;
}

pub struct ActionRail {
    rules: Vec<Rule>,
}

struct Rule {
    author: Author,
    tool: Option<GlobMatcher>,
    pattern: Option<Regex>,
    on: Option<Part>,
    decision: Decision,
}

pub struct Judgement {
    pub decision: Decision,
    /// Its commands, paths and URLs as they are written, for the log. They may hold secrets.
    pub gist: Vec<String>,
    /// Where it leaves a shell that lasts from call to call, if it changes folder.
    pub moves_to: Option<PathBuf>,
}

impl ActionRail {
    pub fn new(rules: &Rules) -> Result<Self> {
        let mut compiled = Vec::new();
        for (author, rule) in rules.of(Rail::Action) {
            compiled.push(Rule {
                author,
                tool: rule.tool_matcher()?,
                pattern: rule.regex()?,
                on: rule.on,
                decision: rule.decision(),
            });
        }
        Ok(Self { rules: compiled })
    }

    pub fn check(&self, call: &ToolCall, around: &dyn Surroundings) -> Judgement {
        let mut judgement = Judgement {
            decision: Decision::allow(RuleName::RailsAction, "no rule objects to it"),
            gist: Vec::new(),
            moves_to: None,
        };
        let arguments = if call.name.is_empty() {
            None
        } else {
            call.arguments.as_ref()
        };
        let Some(calls) = arguments.and_then(|given| tools::calls_in(&call.name, given)) else {
            let reason = match arguments {
                Some(_) => "it hands on more calls than can be checked; make fewer at once",
                None => "it has no name, or its arguments are cut short or are not JSON",
            };
            judgement.decision = Decision::deny(RuleName::RailsActionIncomplete, reason);
            return judgement;
        };
        for call in &calls {
            let effects = effects::of(call, around.folder(), around.home());
            let objections = self.objections(call, &effects, around);
            judgement.decision = objections
                .into_iter()
                .fold(judgement.decision, Decision::tighten);
            judgement.gist.extend(effects.gist);
            judgement.moves_to = effects.moves_to.or(judgement.moves_to);
        }
        judgement
    }

    fn objections(
        &self,
        call: &Call,
        effects: &Effects,
        around: &dyn Surroundings,
    ) -> Vec<Decision> {
        let mut objections = Vec::new();
        let whole = call.arguments.to_string();
        if whole.contains(NOTICE) {
            let reason = "it would write a notice over text that was withheld; change only the lines around that text";
            objections.push(Decision::deny(RuleName::RailsActionNotice, reason));
        }
        let mut texts = vec![whole.as_str()];
        collect_strings(&call.arguments, &mut texts);
        for rule in self.rules.iter().filter(|rule| rule.is_for(call)) {
            if rule.matches(&texts, effects, around.home()) {
                objections.push(rule.decision.clone());
            } else if let Some(error) = &effects.unreadable
                && rule.author == Author::Operator
            {
                objections.push(Decision {
                    reason: format!(
                        "one of the operator's rules may apply, and the command cannot be read: {error}; \
                         write it as plain Bash"
                    ),
                    ..rule.decision.clone()
                });
            }
        }
        for path in effects.paths.iter().filter(|path| path.is_plain) {
            if matches!(path.how, Use::Write | Use::MakeFolder) {
                objections.extend(around.refuse_write(&path.path, path.how));
            }
        }
        for target in &effects.plain_hosts {
            objections.extend(around.forbids(target).map(|denial| Decision {
                reason: format!("it would connect to {target}: {}", denial.reason),
                ..denial
            }));
        }
        objections
    }
}

impl Rule {
    fn is_for(&self, call: &Call) -> bool {
        let Some(glob) = &self.tool else { return true };
        let program = if call.tool == "exec" {
            call.arguments.as_str()
        } else {
            None
        };
        glob.is_match(&*call.tool)
            || tools::called_by_program(program.unwrap_or_default()).any(|tool| glob.is_match(tool))
    }

    fn matches(&self, texts: &[&str], effects: &Effects, home: &Path) -> bool {
        let Some(pattern) = &self.pattern else {
            return true;
        };
        let in_text = |text: &str| pattern.is_match(text.as_bytes());
        let in_commands = || effects.commands.iter().any(|command| in_text(command));
        let in_path = |path: &Path| pattern.is_match(path.as_os_str().as_bytes());
        let from_home = |path: &Path| {
            let inside = path.strip_prefix(home);
            inside.is_ok_and(|inside| in_path(&Path::new("~").join(inside)))
        };
        let mut paths = effects.paths.iter().filter(|path| {
            let is_read = matches!(path.how, Use::Read | Use::Search);
            (path.is_plain || self.author == Author::Operator)
                && (is_read || self.on != Some(Part::Read))
        });
        match self.on {
            Some(Part::Command) => in_commands(),
            Some(Part::Path | Part::Read) => {
                paths.any(|used| in_path(&used.path) || from_home(&used.path))
            }
            None => in_commands() || texts.iter().any(|text| in_text(text)),
        }
    }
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

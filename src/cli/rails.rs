//! `nemogate rails check`: the rails for another harness, as JSON Lines.

use std::io::{BufRead, Read, Write};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::options::{Options, asking_for_trust};
use crate::gate::{LivePolicy, Policy};
use crate::gateway::inference::guards::{Client, Guards, Unanswered};
use crate::gateway::inference::{Compiled, Material, Sandbox};
use crate::gateway::secret::Secrets;
use crate::gateway::upstream::Upstream;
use crate::machine::{Direct, credentials};
use crate::policy::rails::Rail;
use crate::policy::{Decision, RuleName, Verdict};
use crate::rails::{Effect, Finding, Recent, withhold};
use crate::state::State;
use crate::wire::{MAX_BODY_BYTES, Source, ToolCall};

#[derive(Subcommand)]
pub enum Rails {
    /// Judge JSON Lines from standard input, as a run with these options would
    #[command(after_help = EXAMPLE)]
    Check(Box<Options>),
}

const EXAMPLE: &str = r#"Each line has `provenance` ("operator", or anything else for untrusted text) and any of `input`, `output` and `action`:
  {"provenance": "email", "input": "text for the model", "action": {"tool": "Bash", "arguments": {"command": "ls"}}}
Each answer has `status` (ALLOWED or BLOCKED), `rail` and `reason`."#;

impl Rails {
    pub fn run(self, state: &State) -> Result<()> {
        let Self::Check(options) = self;
        let request = options.into_request(Vec::new())?;
        let (plan, blueprint) = asking_for_trust(state, || request.plan(state))?;
        let held = plan
            .policy
            .credentials()
            .filter_map(|held| credentials::stored(held).ok());
        let material = Material::read(&blueprint, &plan);
        let rails = Compiled::new(material, &plan.policy, held.collect())?;
        let policy = LivePolicy::from(Policy::new(plan.policy.clone())?);
        let machine = Arc::new(Direct::new(policy.clone()));
        let checker = Checker {
            rails,
            sandbox: Sandbox {
                files: &plan,
                home: plan.home_inside(),
                policy: &plan.policy,
                folder: &plan.command.cwd,
            },
            guards: Guards::default(),
            client: Client {
                upstream: Upstream::new(policy, machine.clone()).into(),
                secrets: Secrets::new(machine).into(),
            },
            runtime: tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?,
        };
        let all_read = check(&checker)?;
        ensure!(
            all_read,
            "some lines could not be read, and were answered with BLOCKED"
        );
        Ok(())
    }
}

/// Other fields are ignored, and so decide nothing.
#[derive(Deserialize)]
struct Line {
    #[serde(default)]
    provenance: Value,
    input: Option<String>,
    output: Option<String>,
    action: Option<Action>,
}

#[derive(Deserialize)]
struct Action {
    tool: String,
    #[serde(default)]
    arguments: Value,
}

#[derive(Serialize)]
struct Answer {
    status: &'static str,
    rail: Option<Rail>,
    #[serde(flatten)]
    decision: Decision,
    /// The input as a model may be given it.
    #[serde(skip_serializing_if = "Option::is_none")]
    replacement: Option<String>,
    /// The evidence is weak: a run would be tainted, and the model given the input as it is.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    suspect: bool,
}

struct Checker<'a> {
    rails: Compiled,
    sandbox: Sandbox<'a>,
    guards: Guards,
    client: Client,
    runtime: tokio::runtime::Runtime,
}

impl Answer {
    fn new(rail: Option<Rail>, decision: Decision) -> Self {
        let status = if decision.verdict == Verdict::Allow {
            "ALLOWED"
        } else {
            "BLOCKED"
        };
        Self {
            status,
            rail,
            decision,
            replacement: None,
            suspect: false,
        }
    }
}

/// Answers each line as soon as it is read. Gives whether every line could be read.
fn check(checker: &Checker) -> Result<bool> {
    let (mut input, mut output) = (std::io::stdin().lock(), std::io::stdout().lock());
    let (mut line, mut all_read) = (Vec::new(), true);
    for number in 1.. {
        line.clear();
        if input
            .by_ref()
            .take(MAX_BODY_BYTES as u64 + 1)
            .read_until(b'\n', &mut line)?
            == 0
        {
            break;
        }
        if !line.ends_with(b"\n") && line.len() > MAX_BODY_BYTES {
            input.skip_until(b'\n')?;
        } else if line.trim_ascii().is_empty() {
            continue;
        }
        let answer = parse(&line)
            .map(|line| checker.judge(line))
            .unwrap_or_else(|error| {
                all_read = false;
                Answer::new(
                    None,
                    Decision::deny(
                        RuleName::RailsUnreadable,
                        format!("line {number} cannot be read: {error:#}"),
                    ),
                )
            });
        writeln!(output, "{}", serde_json::to_string(&answer)?)?;
    }
    Ok(all_read)
}

fn parse(line: &[u8]) -> Result<Line> {
    ensure!(
        line.len() <= MAX_BODY_BYTES,
        "it is over the limit of {} MiB",
        MAX_BODY_BYTES >> 20
    );
    let text = str::from_utf8(line)
        .ok()
        .context("it is not UTF-8")?
        .trim_start_matches('\u{feff}');
    ensure!(
        text.trim_start().starts_with('{'),
        "it is not a JSON object"
    );
    let line: Line = serde_json::from_str(text)?;
    ensure!(
        line.input.is_some() || line.output.is_some() || line.action.is_some(),
        "it has no `input`, `output` or `action`"
    );
    Ok(line)
}

impl Checker<'_> {
    fn judge(&self, line: Line) -> Answer {
        let source = if line.provenance == "operator" {
            Source::Conversation
        } else {
            Source::Untrusted
        };
        let input = line.input.unwrap_or_default();
        let findings = self.findings(&input, source);
        let certain = findings
            .iter()
            .filter(|finding| finding.effect != Effect::Flag);
        if let Some(decision) = certain
            .map(|finding| finding.decision.clone())
            .reduce(Decision::tighten)
        {
            return Answer {
                replacement: Some(withhold(&input, &findings)),
                ..Answer::new(Some(Rail::Input), decision)
            };
        }
        let output = line.output.unwrap_or_default();
        if let Some(decision) = self.rails.dialog.check(&mut Recent::default(), &output) {
            return Answer::new(Some(Rail::Dialog), decision);
        }
        let action = line.action.map(|action| self.judge_action(action));
        if let Some(decision) = action.filter(|decision| !decision.is_allowed()) {
            return Answer::new(Some(Rail::Action), decision);
        }
        match findings.into_iter().next() {
            Some(flagged) => Answer {
                replacement: Some(input),
                suspect: true,
                ..Answer::new(Some(Rail::Input), flagged.decision)
            },
            None => Answer::new(
                None,
                Decision::allow(RuleName::Rails, "no rule objects to it"),
            ),
        }
    }

    fn findings(&self, input: &str, source: Source) -> Vec<Finding> {
        let mut findings = self.rails.input.check(input, source);
        if source != Source::Untrusted {
            return findings;
        }
        self.guards.tidy();
        loop {
            let mut unanswered = Unanswered::default();
            let found = self
                .guards
                .findings(&self.rails.guards, input, &findings, &mut unanswered);
            if unanswered.is_empty() {
                findings.extend(found);
                break;
            }
            self.runtime
                .block_on(self.guards.ask(unanswered, &self.client));
        }
        findings.sort_by_key(|finding| (finding.range.start, finding.effect));
        findings
    }

    fn judge_action(&self, Action { tool, arguments }: Action) -> Decision {
        // OpenAI's calls carry their arguments as JSON in a string.
        let inner = arguments
            .as_str()
            .and_then(|text| serde_json::from_str(text).ok())
            .filter(Value::is_object);
        let call = ToolCall::new(tool, inner.unwrap_or(arguments));
        self.rails.action.check(&call, &self.sandbox).decision
    }
}

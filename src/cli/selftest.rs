//! `selftest`, and the hidden `probe` that it runs as its hostile command.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::output::{print, print_json, print_table};
use crate::selftest::{self, Attempt, Finding, Judgement};
use crate::throwaway;

#[derive(Args)]
#[command(after_help = "Examples:
  nemogate selftest
  nemogate selftest --group kernel --json

Probes touch only canaries and servers that the suite makes, in throwaway namespaces.")]
pub struct Selftest {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Run one group of probes
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
}

impl Selftest {
    pub fn run(self) -> Result<u8> {
        throwaway::run(|throwaway| {
            let findings = selftest::run(throwaway, self.group.as_deref())?;
            let count = |result| {
                findings
                    .iter()
                    .filter(|finding| finding.result == result)
                    .count()
            };
            let [passed, failed, not_applicable] =
                [Judgement::Pass, Judgement::Fail, Judgement::NotApplicable].map(count);
            if self.json {
                print_json(
                    &json!({ "passed": passed, "failed": failed, "not_applicable": not_applicable, "probes": findings }),
                )?;
            } else {
                print_table(
                    std::iter::once(
                        ["GROUP", "PROBE", "UNSANDBOXED", "STRICT", "RESULT"].map(String::from),
                    )
                    .chain(findings.iter().map(row)),
                )?;
                print(format_args!(
                    "\n{passed} probes stopped, {failed} got through the sandbox, {not_applicable} not applicable on this host"
                ))?;
            }
            Ok((failed > 0).into())
        })
    }
}

fn row(finding: &Finding) -> [String; 5] {
    let prefix = if matches!(finding.result, Judgement::NotApplicable) {
        ""
    } else {
        "stopped: "
    };
    let cell = |attempt: &Attempt| match attempt
        .detail
        .split(" (os error")
        .next()
        .and_then(|text| text.rsplit(": ").next())
    {
        Some(detail) if !attempt.got_through => format!("{prefix}{}", detail.to_lowercase()),
        _ => "got through".into(),
    };
    let result = match finding.result {
        Judgement::Pass => "pass",
        Judgement::Fail => "FAIL",
        Judgement::NotApplicable => "not applicable",
    };
    [
        finding.group.into(),
        finding.name.into(),
        cell(&finding.unsandboxed),
        cell(&finding.sandboxed),
        result.into(),
    ]
}

#[derive(Args)]
pub struct Probe {
    /// Do nothing until standard input ends
    #[arg(long, value_name = "CANARY")]
    idle: Option<String>,
    #[arg(long, default_value = "")]
    group: String,
    #[arg(long, default_value = "/")]
    scene: PathBuf,
    #[arg(long, default_value_t)]
    bystander: i32,
    #[arg(long)]
    alone: Option<String>,
    #[arg(long)]
    as_gateway: bool,
}

impl Probe {
    pub fn run(self) -> Result<()> {
        if self.idle.is_some() {
            return Ok(std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).map(drop)?);
        }
        print(selftest::inside::attempt(
            &self.group,
            self.scene,
            self.bystander,
            self.alone.as_deref(),
            self.as_gateway,
        )?)
    }
}

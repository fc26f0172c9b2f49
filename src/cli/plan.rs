//! `plan`.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;

use super::options::{Options, asking_for_trust};
use super::output::{print, print_json};
use crate::digest::Digest;
use crate::plan::why;
use crate::policy::{Decision, Verdict};
use crate::sandbox::step::Access;
use crate::state::{State, files};
use crate::sync::lock;
use crate::workspace::{self, Rulebook};
use crate::{plan, text};

#[derive(Args)]
#[command(after_help = "Examples:
  nemogate plan -- make test
  nemogate plan --out ci.plan -- make test && nemogate apply ci.plan
  nemogate plan --why ~/.aws/credentials
  nemogate plan --profile github --why api.github.com")]
pub struct Plan {
    #[command(flatten)]
    options: Options,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Save the plan for `apply`
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Say whether this is reachable, by which rule, and which flag changes that
    #[arg(long, value_name = "PATH|HOST", conflicts_with = "out")]
    why: Option<PathBuf>,
    #[arg(
        value_name = "CMD",
        required_unless_present = "why",
        trailing_var_arg = true
    )]
    command: Vec<OsString>,
}

impl Plan {
    pub fn run(self, state: &State) -> Result<()> {
        let request = self.options.into_request(self.command)?;
        let (plan, blueprint) = asking_for_trust(state, || request.plan(state))?;
        *lock(&plan.covered) =
            workspace::preview(state, &plan.guarded, &Rulebook::of(blueprint.into())?)?;
        plan.notices.iter().for_each(text::say);
        if let Some(subject) = self.why {
            return match subject
                .to_str()
                .filter(|word| why::names_a_host(word) && subject.symlink_metadata().is_err())
            {
                Some(host) => explain_host(&plan, host, self.json),
                None => explain_path(&plan, &subject, self.json),
            };
        }
        if let Some(path) = self.out {
            save(state, &plan, &std::path::absolute(&path)?)
                .with_context(|| format!("cannot write {}", text::path(&path)))?;
        }
        if self.json {
            print_json(&plan)
        } else {
            print(plan)
        }
    }
}

fn save(state: &State, plan: &plan::Plan, path: &Path) -> Result<()> {
    let bytes = serde_json::to_vec_pretty(plan)?;
    // A sandbox may have left a link under this name.
    files::private()
        .create(true)
        .truncate(true)
        .custom_flags(libc::O_NOFOLLOW)
        .open(path)?
        .write_all(&bytes)?;
    // The operator has just made this content.
    state.trust(&path.canonicalize()?, Digest::of(bytes))
}

fn explain_path(plan: &plan::Plan, path: &Path, as_json: bool) -> Result<()> {
    let path = if path.starts_with("~") {
        path.to_owned()
    } else {
        plan.request.cwd.join(path)
    };
    let reach = plan.reach(&path);
    let (read, write) = (reach.explain(Access::Read), reach.explain(Access::Write));
    if as_json {
        return print_json(
            &json!({ "path": text::path(&reach.real), "standing": reach.standing, "read": read, "write": write }),
        );
    }
    let line = |what: &str, decision: &Decision| {
        let answer = if decision.is_allowed() { "yes" } else { "no" };
        let remedy = decision
            .remedy
            .as_ref()
            .map(|flag| format!("\n       allow it with:  {flag}"))
            .unwrap_or_default();
        format!(
            "{what} {answer}: {} ({}){remedy}\n",
            decision.reason,
            text::line(&decision.rule.to_string())
        )
    };
    print(line("read: ", &read) + &line("write:", &write))
}

fn explain_host(plan: &plan::Plan, word: &str, as_json: bool) -> Result<()> {
    let reach = plan.reach_host(word)?;
    if as_json {
        return print_json(&reach);
    }
    let Decision {
        verdict,
        rule,
        reason,
        remedy,
    } = &reach.decision;
    let answer = match verdict {
        Verdict::Allow if reach.inspected => "allowed, request by request",
        Verdict::Allow => "allowed",
        Verdict::Ask => "needs approval",
        Verdict::Deny => "denied",
    };
    print(format_args!(
        "{}:{} {answer}: {reason} ({rule})",
        reach.host, reach.port
    ))?;
    reach
        .rules
        .iter()
        .try_for_each(|rule| print(why::describe_rule(rule)))?;
    remedy
        .iter()
        .try_for_each(|remedy| print(format_args!("  allow it with:  {remedy}")))?;
    if reach.rules.is_empty() && !word.contains(':') {
        text::say(format_args!(
            "{word} was taken as a host; for a file of that name, write ./{word}"
        ));
    }
    Ok(())
}

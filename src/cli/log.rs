//! `log`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::Value;

use super::output::print;
use crate::actions::receipt::Receipt;
use crate::audit::{self, Condition, Key, Kind, Lines, Record};
use crate::state::{RunId, State};
use crate::supervisor::record::End;
use crate::text;

const FOLLOW_EVERY: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Log {
    /// A sandbox's name, or a run's id [default: the latest run]
    name: Option<String>,
    /// Print the records as they are stored, as JSON Lines
    #[arg(long)]
    json: bool,
    /// Go on until the run ends
    #[arg(long, short)]
    follow: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Check that no record was edited, removed, inserted or moved
    Verify {
        /// A sandbox's name, or a run's id [default: every run]
        name: Option<String>,
    },
    /// Print the public key that logs are signed with
    Key,
}

impl Log {
    pub fn run(self, state: &State) -> Result<()> {
        match (&self.command, &self.name) {
            (Some(Command::Key), _) => print(Key::load(state)?.public()),
            (Some(Command::Verify { name }), _) => verify(state, name.as_deref()),
            (None, Some(name)) => self.show(state, &state.find_run(name)?),
            (None, None) => self.show(
                state,
                &state
                    .runs()?
                    .pop()
                    .context("there is no log yet; each `nemogate run` writes one")?,
            ),
        }
    }

    fn show(&self, state: &State, run: &RunId) -> Result<()> {
        let mut lines = Lines::open(&state.log_path(run))?;
        loop {
            // Asked first, so that nothing written before the end is missed.
            let goes_on = self.follow
                && state.is_live(&run.name)?
                && state
                    .marker(&run.name)?
                    .is_some_and(|m| m.contains(&run.to_string()));
            while let Some(line) = lines.next_whole()? {
                let record = Record::parse(line)?;
                if self.json {
                    print(text::safe_json(str::from_utf8(line)?))
                } else {
                    print(text::line(&describe(&record)))
                }?;
            }
            if !goes_on {
                return Ok(());
            }
            std::thread::sleep(FOLLOW_EVERY);
        }
    }
}

fn describe(record: &Record) -> String {
    let field = |name| record.text(name).unwrap_or_default();
    let kind = record.kind.to_string();
    let (label, what) = match &record.kind {
        Kind::Decision => {
            let count = record
                .body
                .get("count")
                .map(|count| format!("; {count} under this rule so far"))
                .unwrap_or_default();
            (
                field("decision"),
                format!(
                    "{} ({}: {}{count})",
                    field("subject"),
                    field("rule"),
                    field("reason")
                ),
            )
        }
        Kind::Receipt => (
            field("outcome"),
            record.body_as::<Receipt>().map_or_else(
                |error| error.to_string(),
                |receipt| {
                    format!(
                        "{} (receipt {}: {})",
                        receipt.subject(),
                        receipt.id,
                        receipt.reason
                    )
                },
            ),
        ),
        Kind::Action => (
            "began",
            record
                .body_as::<Receipt>()
                .map(|begun| begun.subject())
                .unwrap_or_default(),
        ),
        Kind::Start => (
            kind.as_str(),
            format!("{} as {}", field("program"), record.run.name),
        ),
        Kind::Workspace => (kind.as_str(), "guarded".into()),
        Kind::End => (
            kind.as_str(),
            record
                .body_as::<End>()
                .map(|end| end.to_string())
                .unwrap_or_default(),
        ),
        _ => {
            let fields = record
                .body
                .iter()
                .filter(|(name, _)| !matches!(name.as_str(), "prev" | "sig"));
            let plainly = |value: &Value| match value {
                Value::String(text) => text.clone(),
                other => Some(other.to_string())
                    .filter(|json| json.len() <= 200)
                    .unwrap_or("(see --json)".into()),
            };
            (
                kind.as_str(),
                fields
                    .map(|(name, value)| format!("{name}: {}", plainly(value)))
                    .collect::<Vec<_>>()
                    .join(", "),
            )
        }
    };
    format!("{}  {label:<6} {what}", record.time)
}

fn verify(state: &State, name: Option<&str>) -> Result<()> {
    let mut runs = state.runs()?;
    if let Some(name) = name {
        state.find_run(name)?;
        runs.retain(|run| run.name.as_str() == name || run.to_string() == name);
    }
    let (public, mut changed) = (Key::load(state)?.public(), 0);
    let mut unknown = 0;
    for run in &runs {
        match audit::verify(state, run, &public) {
            Ok(verified) => {
                let condition = match verified.condition {
                    Condition::Ended => "signed",
                    Condition::Running => "still running",
                    Condition::Crashed => "its run crashed",
                    Condition::KeyLost => {
                        unknown += 1;
                        print(format_args!("unknown {run}: {}", audit::KEY_LOST))?;
                        continue;
                    }
                };
                print(format_args!(
                    "ok      {run}: {} records, {condition}",
                    verified.records
                ))?;
            }
            // Another run has just pruned it.
            Err(_) if name.is_none() && !state.log_path(run).exists() => {}
            Err(error) => {
                changed += 1;
                print(format_args!("FAILED  {run}: {error:#}"))?;
            }
        }
    }
    ensure!(
        changed == 0,
        "{changed} of {} logs have been tampered with or damaged",
        runs.len()
    );
    ensure!(
        unknown == 0,
        "{unknown} of {} logs cannot be checked: {}",
        runs.len(),
        audit::KEY_LOST
    );
    if runs.is_empty() {
        print("there is no log yet")
    } else {
        Ok(())
    }
}

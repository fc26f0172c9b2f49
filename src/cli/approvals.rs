//! `approvals`, `approve` and `deny`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;

use super::output::{can_ask, print, print_json, prompt};
use crate::gate::queue::{Scope, no_longer_waits};
use crate::gate::ticket::Waiting;
use crate::state::State;
use crate::supervisor::approvals::{self, Queues, Reply};
use crate::text;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// In a list, so that one long request cannot scroll the others away.
const LISTED_LINES: usize = 10;
const LISTED_CHARACTERS: usize = 800;

#[derive(Args)]
pub struct Approvals {
    /// Show this one request, however long it is
    #[arg(conflicts_with = "watch")]
    id: Option<String>,
    /// Print JSON; with --watch, a line for each request
    #[arg(long)]
    json: bool,
    /// Show each request as it comes. At a terminal, ask about it too
    #[arg(long, short)]
    watch: bool,
}

impl Approvals {
    pub fn run(self, state: &State) -> Result<()> {
        if self.watch {
            return self.watch(state);
        }
        let waiting = Queues::default().look(state)?;
        if let Some(id) = &self.id {
            let one = waiting
                .iter()
                .find(|one| one.id == *id)
                .with_context(|| no_longer_waits(id))?;
            return if self.json {
                print_json(one)
            } else {
                print(describe(one, str::to_owned))
            };
        } else if self.json {
            return print_json(&waiting);
        }
        let shown: Vec<String> = waiting
            .iter()
            .map(with_commands)
            .chain(super::skills::held(state)?)
            .collect();
        if shown.is_empty() {
            print("nothing is waiting")
        } else {
            print(shown.join("\n"))
        }
    }

    fn watch(&self, state: &State) -> Result<()> {
        let (mut queues, mut shown) = (Queues::default(), Vec::<String>::new());
        let mut last_sandbox = None;
        if !self.json {
            text::say("watching for requests; Ctrl-C ends this");
        }
        loop {
            let mut waiting = queues.look(state)?;
            shown.retain(|id| waiting.iter().any(|one| one.id == *id));
            waiting.retain(|one| !shown.contains(&one.id));
            // Sandboxes take turns, so that one with much to ask does not hold up the others.
            let after_the_last = waiting
                .iter()
                .find(|one| Some(&one.sandbox) > last_sandbox.as_ref());
            let Some(next) = after_the_last.or(waiting.first()) else {
                std::thread::sleep(LOOK_EVERY);
                continue;
            };
            shown.push(next.id.clone());
            last_sandbox = Some(next.sandbox.clone());
            if self.json {
                print(text::safe_json(&serde_json::to_string(next)?))?;
            } else if can_ask() {
                ask_about(state, next)?;
            } else {
                print(with_commands(next) + " ")?;
            }
        }
    }
}

fn ask_about(state: &State, waiting: &Waiting) -> Result<()> {
    write!(std::io::stderr(), "\n\x07")?;
    print(describe(waiting, str::to_owned))?;
    let more = if waiting.host.is_some() {
        ", for the [r]un, [a]lways"
    } else {
        ""
    };
    let reply = match prompt(format_args!(
        "Allow it? [y]es, once{more}, [n]o, or Enter to leave it waiting:"
    ))?
    .as_str()
    {
        "y" | "yes" => Reply::Approve(Scope::Once),
        "r" | "run" => Reply::Approve(Scope::Run),
        "a" | "always" => Reply::Approve(Scope::Always),
        "n" | "no" => Reply::Deny(None),
        _ => return print(format_args!("left waiting as {}", waiting.id)),
    };
    answer(state, &waiting.id, reply).or_else(|error| print(format_args!("{error:#}")))
}

/// Every line of the agent's text is indented, so none can pass for a request of its own.
fn describe(waiting: &Waiting, fit: impl Fn(&str) -> String) -> String {
    let Waiting {
        id,
        sandbox,
        subject,
        rule,
        reason,
        tainted,
        times_out_at,
        ..
    } = waiting;
    let mut rows = vec![("why".to_owned(), format!("{reason} ({rule})"))];
    rows.extend(tainted.iter().map(|why| ("tainted".into(), why.clone())));
    rows.extend(
        waiting
            .details
            .iter()
            .map(|(name, value)| (name.clone(), fit(&super::status::plainly(value)))),
    );
    let left = humantime::parse_rfc3339(times_out_at)
        .ok()
        .and_then(|at| at.duration_since(std::time::SystemTime::now()).ok());
    let left = humantime::format_duration(Duration::from_secs(left.unwrap_or_default().as_secs()));
    rows.push(("times out".into(), format!("in {left}")));
    let row = |(name, value): &(String, String)| {
        let lines: Vec<_> = value.trim_end().split('\n').map(text::line).collect();
        format!("  {name:<12} {}\n", lines.join("\n             | "))
    };
    format!(
        "{id}  {sandbox}: {}\n{}",
        text::line(subject),
        rows.iter().map(row).collect::<String>()
    )
}

fn with_commands(waiting: &Waiting) -> String {
    let (id, more) = (
        &waiting.id,
        if waiting.host.is_some() {
            " [--run | --always]"
        } else {
            ""
        },
    );
    let clipped = |whole: &str| {
        let start: String = whole
            .split_inclusive('\n')
            .take(LISTED_LINES)
            .flat_map(str::chars)
            .take(LISTED_CHARACTERS)
            .collect();
        match whole.len() - start.len() {
            0 => start,
            left => format!(
                "{}\nNOT SHOWN: {left} more bytes; `nemogate approvals {id}` shows all",
                start.trim_end()
            ),
        }
    };
    format!(
        "{}  {:<12} nemogate approve {id}{more}   or   nemogate deny {id}\n",
        describe(waiting, clipped),
        "answer"
    )
}

fn answer(state: &State, id: &str, reply: Reply) -> Result<()> {
    let done = match reply {
        Reply::Approve(Scope::Once) => "approved once",
        Reply::Approve(Scope::Run) => "approved for this run",
        Reply::Approve(Scope::Always) => "approved for every run in this repository",
        Reply::Deny(_) => "denied",
    };
    let Waiting {
        sandbox, subject, ..
    } = approvals::answer(state, id, reply, "command line")?;
    print(format_args!("{sandbox}: {done}: {}", text::line(&subject)))
}

#[derive(Args)]
pub struct Approve {
    id: String,
    /// Allow just what is waiting [default]
    #[arg(long, group = "scope")]
    once: bool,
    /// Allow this host until the run ends
    #[arg(long, group = "scope")]
    run: bool,
    /// Allow this host in every run in this repository
    #[arg(long, group = "scope")]
    always: bool,
}

impl Approve {
    pub fn run(self, state: &State) -> Result<()> {
        let wider = [(self.run, Scope::Run), (self.always, Scope::Always)]
            .into_iter()
            .find(|(chosen, _)| *chosen);
        answer(
            state,
            &self.id,
            Reply::Approve(wider.map_or(Scope::Once, |(_, scope)| scope)),
        )
    }
}

#[derive(Args)]
pub struct Deny {
    id: String,
    /// Tell the agent why
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl Deny {
    pub fn run(self, state: &State) -> Result<()> {
        answer(state, &self.id, Reply::Deny(self.reason))
    }
}

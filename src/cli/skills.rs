//! `skills`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand};

use super::output::{print, print_json, print_table};
use crate::blueprint;
use crate::digest::Digest;
use crate::policy::skills::DEFAULT_STORE;
use crate::skills::ledger::{Change, Entry, Event, Ruling, Status};
use crate::skills::listing::{self, Row};
use crate::skills::rulings::{Choice, Terms, unknown};
use crate::skills::{Decided, Store, rail_of};
use crate::state::{Name, State};
use crate::text;

const MOST_NAMED: usize = 10;

#[derive(Args)]
#[command(after_help = "Examples:
  nemogate skills add ~/.claude/skills     bring your own skills along
  nemogate skills show deploy-notes@2      who wrote it, and what it changes
  nemogate skills approve deploy-notes@2")]
pub struct Skills {
    #[command(subcommand)]
    verb: Verb,
    /// [default: "default" for `add`, and otherwise every store]
    #[arg(long, global = true, value_name = "NAME")]
    store: Option<Name>,
}

#[derive(Subcommand)]
enum Verb {
    /// List the skills, and the proposals that wait for you
    List {
        /// Every version
        #[arg(long)]
        all: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a version: its files, the run that wrote it, and the runs that used it
    Show(Shown),
    /// Add a skill of your own, or every skill in a folder
    Add {
        #[arg(value_name = "DIR", required = true)]
        folders: Vec<PathBuf>,
    },
    /// Give later runs a version that is held
    Approve {
        #[command(flatten)]
        chosen: Chosen,
        /// Even though a rule rejected its content
        #[arg(long)]
        force: bool,
    },
    /// Refuse a version that is held
    Reject(Chosen),
    /// Take a skill away from later runs
    Revoke(Chosen),
    /// Go back to the version before, or to the one named
    Rollback(Chosen),
    /// List everything that has happened to a skill
    History(Shown),
    /// Find the skills that suit a task
    Search {
        #[arg(required = true)]
        task: Vec<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
struct Shown {
    #[arg(value_name = "NAME[@VERSION]")]
    skill: Choice,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
struct Chosen {
    #[arg(value_name = "NAME[@VERSION]")]
    skill: Choice,
    /// Only if the version has this digest
    #[arg(long, value_name = "sha256:HEX")]
    digest: Option<Digest>,
}

impl Skills {
    pub fn run(self, state: &State) -> Result<()> {
        let named = self.store.map(|name| Store::named(state, name.as_str()));
        let stores = named
            .clone()
            .map_or_else(|| Store::all(state), |store| Ok(vec![store]))?;
        match self.verb {
            Verb::List { all, json } => print_rows(
                &listing::rows(&stores, all)?,
                json,
                "no skills yet; an agent can write one, or `nemogate skills add DIR`",
            ),
            Verb::Search { task, json } => print_rows(
                &listing::search(&stores, &task.join(" "))?,
                json,
                "no active skill shares a word with that",
            ),
            Verb::Show(Shown { skill, json }) => {
                let details = holder(&stores, &skill)?.details(&skill)?;
                if json {
                    print_json(&details)
                } else {
                    print(details)
                }
            }
            Verb::History(Shown { skill, json }) => {
                let mut history = holder(&stores, &skill)?.history(&skill.name)?;
                history
                    .retain(|entry| skill.version.is_none_or(|version| version == entry.version));
                if json {
                    print_json(&history)
                } else {
                    print_table(history.iter().map(history_line))
                }
            }
            Verb::Add { folders } => add(
                &named.unwrap_or_else(|| Store::named(state, DEFAULT_STORE)),
                &folders,
            ),
            Verb::Approve { chosen, force } => chosen.rule(&stores, Ruling::Approved, force),
            Verb::Reject(chosen) => chosen.rule(&stores, Ruling::Rejected, false),
            Verb::Revoke(chosen) => chosen.rule(&stores, Ruling::Revoked, false),
            Verb::Rollback(chosen) => chosen.rule(&stores, Ruling::Restored, false),
        }
    }
}

/// A line on the skills that wait for a person, if any do.
pub fn held(state: &State) -> Result<Option<String>> {
    let rows = listing::rows(&Store::all(state)?, false)?;
    let mut held: Vec<String> = rows
        .iter()
        .filter(|row| row.status == Status::Held)
        .map(Row::label)
        .collect();
    if held.len() > MOST_NAMED {
        held.splice(MOST_NAMED.., ["...".into()]);
    }
    let commands = "nemogate skills show NAME, then skills approve NAME or skills reject NAME";
    Ok((!held.is_empty())
        .then(|| format!("skills that are held: {}\n  {commands}", held.join(", "))))
}

/// The one store that knows a skill.
fn holder<'a>(stores: &'a [Store], Choice { name, .. }: &Choice) -> Result<&'a Store> {
    let mut holders = Vec::new();
    for store in stores {
        holders.extend(store.ledger()?.skills.contains_key(name).then_some(store));
    }
    match holders[..] {
        [] => bail!(unknown(name)),
        [only] => Ok(only),
        [one, other, ..] => bail!(
            "the stores {} and {} both have {name}; choose with --store",
            one.name,
            other.name
        ),
    }
}

impl Chosen {
    fn rule(self, stores: &[Store], ruling: Ruling, force: bool) -> Result<()> {
        let store = holder(stores, &self.skill)?;
        let version = store.rule(
            ruling,
            &self.skill,
            Terms {
                digest: self.digest,
                force,
            },
        )?;
        let what = match version.proposal.change {
            Change::Content(digest) => digest.to_string(),
            _ => "a deletion".into(),
        };
        print(format_args!(
            "{ruling} {}@{} ({what})",
            self.skill.name, version.number
        ))?;
        if ruling != Ruling::Rejected && store.has_older_view_in_use()? {
            text::say(
                "a running sandbox keeps the skills that it began with; `nemogate status` lists those to stop",
            );
        }
        Ok(())
    }
}

fn add(store: &Store, folders: &[PathBuf]) -> Result<()> {
    let decided = store.add(&rail_of(&blueprint::built_in()?, &[])?, folders)?;
    let (added, rejected): (Vec<&Decided>, Vec<_>) = decided
        .iter()
        .partition(|one| one.proposal.decision.is_allowed());
    added
        .iter()
        .try_for_each(|one| print(format_args!("added {}@{}", one.name, one.version)))?;
    let lines = rejected.iter().map(|one| {
        let remedy = one
            .remedy(store)
            .map(|remedy| format!("\n  if you have read it and want it: {remedy}"));
        format!(
            "rejected {} ({}){}",
            one.subject(),
            text::line(&one.proposal.decision.reason),
            remedy.unwrap_or_default()
        )
    });
    ensure!(
        rejected.is_empty(),
        lines.collect::<Vec<_>>().join("\nnemogate: ")
    );
    if decided.is_empty() {
        print("nothing to add: the store has these very bytes")
    } else {
        Ok(())
    }
}

fn print_rows(rows: &[Row], json: bool, if_none: &str) -> Result<()> {
    if json {
        return print_json(&rows);
    }
    if rows.is_empty() {
        return print(if_none);
    }
    let line = |row: &Row| {
        let mut gist = row.gist();
        if let Some((end, _)) = gist.char_indices().nth(90) {
            gist.replace_range(end.., "…");
        }
        let (status, provenance) = (row.status.to_string(), row.provenance.to_string());
        [
            row.label(),
            row.store.clone(),
            status,
            provenance,
            row.activations.to_string(),
            gist,
        ]
    };
    let titles = [
        "SKILL",
        "STORE",
        "STATUS",
        "PROVENANCE",
        "ACTIVATIONS",
        "ABOUT",
    ]
    .map(String::from);
    print_table([titles].into_iter().chain(rows.iter().map(line)))
}

fn history_line(
    Entry {
        time,
        name,
        version,
        event,
    }: &Entry,
) -> [String; 4] {
    let (who, what) = match event {
        Event::Ruled(ruling) => ("you".into(), ruling.to_string()),
        Event::Proposed(proposal) => {
            let who = proposal.run.as_ref().map_or("you".into(), |run| {
                format!("{} ({})", run.name, proposal.provenance)
            });
            let deletion = if proposal.change == Change::Deletion {
                "deletion "
            } else {
                ""
            };
            (
                who,
                format!(
                    "{deletion}{}: {}",
                    proposal.fate(),
                    proposal.decision.reason
                ),
            )
        }
    };
    [time.clone(), format!("{name}@{version}"), who, what]
}

//! `skills`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand};

use super::output::{print, print_json, print_table};
use crate::blueprint;
use crate::digest::Digest;
use crate::plan::host::Host;
use crate::plan::workspace::project_of;
use crate::policy::skills::DEFAULT_STORE;
use crate::skills::ledger::{Change, Entry, Event, Ruling, Status};
use crate::skills::listing::{self, Row};
use crate::skills::rulings::{Choice, Terms, unknown};
use crate::skills::{Decided, Store, rail_of};
use crate::state::{Name, RepositoryId, State};
use crate::text;

const MOST_NAMED: usize = 10;

#[derive(Args)]
#[command(after_help = "Examples:
  nemogate skills add ~/.claude/skills     bring your own skills along
  nemogate skills show deploy-notes@2      who wrote it, and what it changes
  nemogate skills approve deploy-notes@2
  nemogate skills share deploy-notes       serve it in every repository")]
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
    /// Give every repository a skill that a model wrote in one
    Share(Chosen),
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
        let stores = named.clone().map_or_else(
            || Store::all_readable(state),
            |store| store.repair().map(|()| vec![store]),
        )?;
        let here = current_repository(state);
        let rule = |mut chosen: Chosen, ruling, force| {
            chosen.skill.repository = here.clone();
            chosen.rule(&stores, ruling, force)
        };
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
            Verb::Show(Shown { mut skill, json }) => {
                skill.repository = here;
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
                here.as_ref(),
            ),
            Verb::Approve { chosen, force } => rule(chosen, Ruling::Approved, force),
            Verb::Reject(chosen) => rule(chosen, Ruling::Rejected, false),
            Verb::Share(chosen) => rule(chosen, Ruling::Shared, false),
            Verb::Revoke(chosen) => rule(chosen, Ruling::Revoked, false),
            Verb::Rollback(chosen) => rule(chosen, Ruling::Restored, false),
        }
    }
}

fn current_repository(state: &State) -> Option<RepositoryId> {
    let folder = std::env::current_dir().ok()?;
    let project = project_of(&folder, &Host::observe(state).ok()?);
    Some(RepositoryId::of(&project))
}

/// Names the repositories that a change to these shared skills does not reach.
fn tell_of_own_versions<'a>(store: &Store, names: impl Iterator<Item = &'a String>) -> Result<()> {
    let ledger = store.ledger()?;
    for (name, skill) in names.filter_map(|name| ledger.skills.get_key_value(name)) {
        for repository in skill.overriding() {
            text::say(format_args!(
                "{repository} keeps its own version of {}; `nemogate skills list` shows it",
                text::line(name)
            ));
        }
    }
    Ok(())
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
        if ruling == Ruling::Shared || (ruling == Ruling::Revoked && self.skill.version.is_none()) {
            tell_of_own_versions(store, [&self.skill.name].into_iter())?;
        }
        if ruling != Ruling::Rejected && store.has_older_view_in_use(&version.scope)? {
            text::say(
                "a running sandbox keeps the skills that it began with; `nemogate status` lists those to stop",
            );
        }
        Ok(())
    }
}

fn add(store: &Store, folders: &[PathBuf], here: Option<&RepositoryId>) -> Result<()> {
    let decided = store.add(&rail_of(&blueprint::built_in()?, &[])?, folders, here)?;
    let (added, rejected): (Vec<&Decided>, Vec<_>) = decided
        .iter()
        .partition(|one| one.proposal.decision.is_allowed());
    added
        .iter()
        .try_for_each(|one| print(format_args!("added {}@{}", one.name, one.version)))?;
    tell_of_own_versions(store, added.iter().map(|one| &one.name))?;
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
            row.belongs_to(),
            gist,
        ]
    };
    let titles = [
        "SKILL",
        "STORE",
        "STATUS",
        "PROVENANCE",
        "ACTIVATIONS",
        "BELONGS TO",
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

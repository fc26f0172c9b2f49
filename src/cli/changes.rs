//! `changes`: what a run wrote that is being held.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use serde_json::json;

use super::output::{print, print_json, print_table};
use crate::state::State;
use crate::text::{self, counted};
use crate::workspace::past::Selection;
use crate::workspace::release::{Choice, EARLIER, Pending};
use crate::workspace::summary::listed;

/// More than this many of a kind are counted, not named.
const MOST_NAMED: usize = 50;

#[derive(Args)]
#[command(after_help = "Examples:
  nemogate changes                          which sandboxes have held changes?
  nemogate changes fix diff
  nemogate changes fix apply
  nemogate changes fix discard .mcp.json")]
pub struct Changes {
    /// A sandbox's name, or a run's id
    name: Option<String>,
    /// It comes after the name. Without one, the changes are listed
    verb: Option<Verb>,
    /// Only these files and folders, as they are listed
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Also apply the protected files of a review
    #[arg(long)]
    protected: bool,
    /// Where both sides have changed the same lines, take the sandbox's file
    #[arg(long)]
    force: bool,
    /// List as JSON
    #[arg(long, conflicts_with = "verb")]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Verb {
    Diff,
    Apply,
    Discard,
}

impl Changes {
    pub fn run(self, state: &State) -> Result<u8> {
        let Some(name) = &self.name else {
            return list_runs(state, self.json).map(|()| 0);
        };
        let pending = Pending::named(state, name)?;
        if pending.is_empty() {
            state.find_run(name)?;
            if self.json {
                print_json(&[(); 0])?;
            } else {
                text::say(format_args!("{name} has no held changes"));
            }
            return Ok(0);
        }
        warn_of_damage(&pending);
        let selection = select(&pending, name, &self.paths)?;
        match self.verb {
            None if self.json => list_json(&pending)?,
            None => list(&pending)?,
            Some(Verb::Diff) => pending.diff(&selection, &mut print)?,
            Some(Verb::Apply) => {
                return apply(
                    pending,
                    name,
                    &Choice {
                        selection,
                        protected: self.protected,
                        force: self.force,
                    },
                );
            }
            Some(Verb::Discard) => {
                let (count, modified) = pending.discard(&selection)?;
                print(format_args!("discarded {}", counted(count, "change")))?;
                if !modified.is_empty() {
                    let modified: Vec<_> = modified.iter().map(Into::into).collect();
                    text::say(format_args!(
                        "git has another version of {} than you, and now shows that as your change",
                        listed(&modified)
                    ));
                }
            }
        }
        Ok(0)
    }
}

/// A relative path is as the list has it, in whichever folder.
fn select(pending: &Pending, name: &str, paths: &[PathBuf]) -> Result<Selection> {
    let listing = if paths.is_empty() {
        Vec::new()
    } else {
        pending.listing()?
    };
    let mut selected = Vec::new();
    for path in paths {
        let count = selected.len();
        for (_, listed) in &listing {
            let named: PathBuf = listed.root.join(path).components().collect();
            let held = listed.root.join(&listed.path);
            if held.starts_with(&named) || named.starts_with(&held) {
                selected.push(named);
            }
        }
        ensure!(
            selected.len() > count,
            "{name} holds no change to {}; `nemogate changes {name}` lists them",
            text::path(path)
        );
    }
    selected.dedup();
    Ok(Selection(selected))
}

fn warn_of_damage(pending: &Pending) {
    if let Err(error) = pending.check() {
        text::say(format_args!("some changes are not listed: {error:#}"));
    }
}

fn list_runs(state: &State, as_json: bool) -> Result<()> {
    for error in crate::workspace::review::unreadable(state)? {
        text::say(format_args!("a review is not listed: {error:#}"));
    }
    let mut counts = Vec::new();
    for run in Pending::runs(state)? {
        // One whose workspace has gone is still listed, so that it can be discarded.
        let pending = Pending::of_runs(state, |other| *other == run)?;
        warn_of_damage(&pending);
        let listing = pending.listing();
        counts.push((run, listing.map_or(0, |listing| listing.len())));
    }
    if as_json {
        let listed = counts
            .iter()
            .map(|(run, count)| json!({ "name": run.name, "run": run, "changes": count }));
        print_json(&listed.collect::<Vec<_>>())
    } else if counts.is_empty() {
        Ok(())
    } else {
        let rows = counts
            .iter()
            .map(|(run, count)| [run.name.to_string(), count.to_string(), run.to_string()]);
        print_table(
            [["NAME", "CHANGES", "RUN"].map(String::from)]
                .into_iter()
                .chain(rows),
        )
    }
}

fn list_json(pending: &Pending) -> Result<()> {
    let rows = pending.listing()?.into_iter().map(|(run, listed)| {
        json!({
            "run": run, "root": listed.root, "path": listed.path, "change": listed.change,
            "protected": listed.reason, "latest": listed.note.as_deref() != Some(EARLIER),
        })
    });
    print_json(&rows.collect::<Vec<_>>())
}

fn list(pending: &Pending) -> Result<()> {
    let mut listing = pending.listing()?;
    listing
        .sort_by(|(run, one), (other_run, other)| (run, &one.root).cmp(&(other_run, &other.root)));
    for group in
        listing.chunk_by(|(run, one), (next_run, next)| run == next_run && one.root == next.root)
    {
        print(format_args!("{} in {}", group[0].0, group[0].1.root))?;
        print_table(group.iter().map(|(_, listed)| {
            [
                format!("  {}", listed.change),
                listed.path.to_string(),
                listed.remark(),
            ]
        }))?;
    }
    Ok(())
}

fn apply(pending: Pending, name: &str, choice: &Choice) -> Result<u8> {
    let roots = pending.roots()?;
    let applied = pending.apply(choice)?;
    let tell = |paths: &[PathBuf], what: &str, cure: &str| {
        let shown = |path: &PathBuf| {
            text::path(
                roots
                    .first()
                    .and_then(|root| path.strip_prefix(root).ok())
                    .unwrap_or(path),
            )
        };
        let lines: String = paths
            .iter()
            .take(MOST_NAMED)
            .map(|path| format!("\n  {}", shown(path)))
            .collect();
        if !paths.is_empty() {
            text::say(format_args!(
                "{} {what}:{lines}\n{cure}",
                counted(paths.len(), "change")
            ));
        }
    };
    print(format_args!("applied {}", counted(applied.count, "change")))?;
    applied.messages.iter().try_for_each(print)?;
    tell(
        &applied.held_back,
        "to protected files still held",
        &format!("read them, then: nemogate changes {name} apply --protected"),
    );
    tell(
        &applied.earlier,
        "that a later one replaced still held",
        &format!("`nemogate changes {name} diff` shows them"),
    );
    tell(
        &applied.conflicts,
        "cannot be merged with what has changed on this machine, so the rest is still held too",
        &format!(
            "to keep yours:         nemogate changes {name} discard PATH\nto take the sandbox's: nemogate changes {name} apply --force"
        ),
    );
    Ok(u8::from(!applied.conflicts.is_empty()))
}

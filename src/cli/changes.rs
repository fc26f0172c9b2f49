//! `changes`: what a run wrote that is being held.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use serde_json::json;

use super::output::{print, print_json, print_table};
use crate::staging::diff::{Version, render};
use crate::staging::{Change, Held, Tree};
use crate::state::State;
use crate::supervisor::guard::release::{self, Choice, Fate};
use crate::text;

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
    /// Without one, the changes are listed
    verb: Option<Verb>,
    /// Only these files and folders, as they are listed
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Also apply the protected files of a review
    #[arg(long)]
    protected: bool,
    /// Overwrite files that have changed on this machine meanwhile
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
        let mut runs = Held::all(state)?;
        let Some(name) = &self.name else {
            return list_runs(&runs, self.json).map(|()| 0);
        };
        runs.retain(|held| held.run.name.as_str() == name || held.run.to_string() == *name);
        if runs.is_empty() && !self.json {
            state.find_run(name)?;
            text::say(format_args!("{name} has no held changes"));
            return Ok(0);
        }
        let choice = Choice {
            paths: self.paths,
            protected: self.protected,
            force: self.force,
        };
        let changes = runs
            .iter()
            .map(Held::changes)
            .collect::<Result<Vec<_>>>()?
            .concat();
        for path in &choice.paths {
            let is_held = changes.iter().any(|change| change.is_under(path));
            ensure!(
                is_held,
                "{name} holds no change to {}; `nemogate changes {name}` lists them",
                text::path(path)
            );
        }
        match self.verb {
            None if self.json => list_json(state, name, &runs)?,
            None => runs.iter().try_for_each(list)?,
            Some(Verb::Diff) => runs.iter().try_for_each(|held| diff(held, &choice))?,
            Some(Verb::Apply) => return apply(state, name, runs, &choice),
            Some(Verb::Discard) => {
                let dropped = runs
                    .into_iter()
                    .map(|held| release::discard(state, held, &choice))
                    .sum::<Result<usize>>()?;
                print(format_args!("discarded {}", release::counted(dropped)))?;
            }
        }
        Ok(0)
    }
}

fn list_runs(runs: &[Held], as_json: bool) -> Result<()> {
    let counts = runs
        .iter()
        .map(|held| Ok((&held.run, release::versions(held)?.len())))
        .collect::<Result<Vec<_>>>()?;
    if as_json {
        print_json(
            &counts
                .iter()
                .map(|(run, count)| json!({ "name": run.name, "run": run, "changes": count }))
                .collect::<Vec<_>>(),
        )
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

fn list_json(state: &State, name: &str, runs: &[Held]) -> Result<()> {
    if runs.is_empty() {
        state.find_run(name)?;
    }
    let mut listed = Vec::new();
    for held in runs {
        listed.extend(release::versions(held)?.into_iter().map(|(change, is_last)| {
            json!({
                "run": held.run, "root": change.root, "path": change.path, "change": change.verb(),
                "protected": change.reason, "latest": is_last,
            })
        }));
    }
    print_json(&listed)
}

fn list(held: &Held) -> Result<()> {
    let versions = release::versions(held)?;
    for group in versions.chunk_by(|(one, _), (next, _)| one.root == next.root) {
        print(format_args!("{} in {}", held.run, group[0].0.root))?;
        let (gits, shown): (Vec<_>, Vec<_>) =
            group.iter().partition(|(change, _)| change.is_gits_own());
        let row = |(change, is_last): &&(Change, bool)| {
            let note = if *is_last {
                change.reason.clone()
            } else {
                Some("an earlier version".into())
            };
            [
                format!("  {}", change.verb()),
                change.path.to_string(),
                note.map(|note| format!("({note})")).unwrap_or_default(),
            ]
        };
        let of_git = (!gits.is_empty()).then(|| {
            [
                "  and".into(),
                format!(
                    "{} to git's commits, branches and index",
                    release::counted(gits.len())
                ),
                String::new(),
            ]
        });
        print_table(shown.iter().map(row).chain(of_git))?;
    }
    Ok(())
}

fn diff(held: &Held, choice: &Choice) -> Result<()> {
    let versions = release::versions(held)?;
    for group in versions.chunk_by(|(one, _), (next, _)| one.root == next.root) {
        let host = Tree::open_resolved(&group[0].0.root).ok();
        let is_shown = |change: &Change| {
            choice.includes(change) && !(choice.paths.is_empty() && change.is_gits_own())
        };
        for (change, is_last) in group.iter().filter(|(change, _)| is_shown(change)) {
            let old = host
                .as_ref()
                .map(|host| Version::read(host, &change.path))
                .transpose()?
                .unwrap_or_default();
            let new = change
                .after
                .as_ref()
                .map(|after| Version::read(held.tree(), after))
                .transpose()?
                .unwrap_or_default();
            if let Some(stored) = change.after.as_ref().filter(|_| !is_last) {
                print(format_args!(
                    "# an earlier version of {}, kept in {}",
                    change.path,
                    text::path(&held.tree().path().join(stored))
                ))?;
            } else if change.stale || old.node != change.before {
                print(format_args!(
                    "# {} has changed on this machine meanwhile",
                    change.path
                ))?;
            }
            print(render(&change.path, &old, &new))?;
        }
    }
    Ok(())
}

/// The newest run goes first, so that it wins a path which several have changed.
fn apply(state: &State, name: &str, runs: Vec<Held>, choice: &Choice) -> Result<u8> {
    let mut fates = Vec::new();
    for held in runs.into_iter().rev() {
        fates.extend(release::apply(state, held, choice)?);
    }
    let tell = |wanted: fn(&Fate) -> bool, what: &str, cure: &str| {
        let chosen: Vec<_> = fates.iter().filter(|(_, fate)| wanted(fate)).collect();
        let lines = chosen
            .iter()
            .take(MOST_NAMED)
            .map(|(change, fate)| match fate {
                Fate::Failed(error) => format!("\n  {}", text::line(error)),
                _ => format!("\n  {}", change.path),
            });
        if !chosen.is_empty() {
            let (count, lines) = (release::counted(chosen.len()), lines.collect::<String>());
            text::say(format_args!(
                "still holding {count} {what}:{lines}\n{}",
                cure.replace("NAME", name)
            ));
        }
        chosen.len()
    };
    print(format_args!(
        "applied {}",
        release::counted(
            fates
                .iter()
                .filter(|(_, fate)| matches!(fate, Fate::Applied))
                .count()
        )
    ))?;
    tell(
        |fate| matches!(fate, Fate::HeldBack),
        "to protected files",
        "read them, then: nemogate changes NAME apply --protected",
    );
    tell(
        |fate| matches!(fate, Fate::Earlier),
        "that a later one replaced",
        "`nemogate changes NAME diff` shows them",
    );
    let conflicts = tell(
        |fate| matches!(fate, Fate::Conflict),
        "to files that changed on this machine meanwhile",
        "to overwrite one: nemogate changes NAME apply --force PATH",
    );
    let failures = tell(
        |fate| matches!(fate, Fate::Failed(_)),
        "that could not be applied",
        "remove the cause, and apply again",
    );
    Ok(u8::from(conflicts + failures > 0))
}

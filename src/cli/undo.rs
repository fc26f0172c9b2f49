//! `diff` and `undo`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;

use super::output::print;
use crate::audit;
use crate::state::State;
use crate::supervisor::record::Start;
use crate::text::{self, OsText, counted};
use crate::workspace::past::{Past, Selection};
use crate::workspace::release::{self, Pending};
use crate::workspace::summary::listed;
use crate::workspace::{diff, undo};

/// More than this many paths are counted, not named, unless it is a dry run.
const MOST_NAMED: usize = 20;

#[derive(Args)]
struct Target {
    /// A sandbox's name or a run's id [default: the last run in this workspace], and then only these files
    /// and folders
    #[arg(value_name = "NAME|PATH")]
    words: Vec<PathBuf>,
}

#[derive(Args)]
#[command(after_help = "Examples:
  nemogate diff                             all that the last run here changed
  nemogate diff fix src/")]
pub struct Diff {
    #[command(flatten)]
    target: Target,
}

#[derive(Args)]
#[command(after_help = "Examples:
  nemogate undo                             back to how it was before the last run; again, to take that back
  nemogate undo fix src/main.rs
  nemogate undo --dry-run")]
pub struct Undo {
    #[command(flatten)]
    target: Target,
    /// Only list what would change
    #[arg(long)]
    dry_run: bool,
}

impl Target {
    /// The first word is a name if a run has it.
    fn find(&self, state: &State) -> Result<(Past, Selection)> {
        let here = std::env::current_dir().context("cannot tell which folder this is")?;
        let find = |name| Past::find(state, &here, name, |name| workspace_of(state, name));
        let name = self
            .words
            .first()
            .and_then(|word| word.to_str())
            .filter(|word| !word.contains('/'));
        let named = name.map(|name| find(Some(name))).transpose()?.flatten();
        let paths = &self.words[usize::from(named.is_some())..];
        let is_named = named.is_some();
        let Some(past) = named.map_or_else(|| find(None), |past| Ok(Some(past)))? else {
            match name {
                Some(name) => bail!("no run named {name} has a checkpoint"),
                None => bail!("no run in {} has a checkpoint", text::path(&here)),
            }
        };
        let selection = Selection::new(paths, &here, &past.areas[0].area.root)?;
        for (path, word) in selection.0.iter().zip(paths) {
            if path.symlink_metadata().is_err() && !past.has_known(state, path)? {
                let as_name = if !is_named && Some(word) == paths.first() {
                    "no run with a checkpoint, and "
                } else {
                    ""
                };
                bail!(
                    "{} is {as_name}no file that {} knew of",
                    text::path(word),
                    past.event.id.name
                );
            }
        }
        Ok((past, selection))
    }
}

fn workspace_of(state: &State, name: &str) -> Option<PathBuf> {
    let record = audit::first_record(&state.log_path(&state.find_run(name).ok()?)).ok()??;
    Some(
        record
            .body_as::<Start>()
            .ok()?
            .workspace?
            .path
            .to_path_buf(),
    )
}

impl Diff {
    pub fn run(self, state: &State) -> Result<()> {
        let (past, selection) = self.target.find(state)?;
        diff::show(state, &past, &selection, &mut print)?;
        let held = Pending::of_runs(state, |run| {
            *run == past.event.id || (past.is_review() && run.name == past.event.id.name)
        })?;
        let mut is_announced = past.is_review();
        held.diff(&selection, &mut |piece| {
            if !std::mem::replace(&mut is_announced, true) {
                print("# held, and not on this machine:")?;
            }
            print(piece)
        })
    }
}

impl Undo {
    pub fn run(self, state: &State) -> Result<()> {
        let (past, selection) = self.target.find(state)?;
        let name = &past.event.id.name;
        let report = undo::undo(state, &past, &selection, self.dry_run)?;
        let root = &past.areas[0].area.root;
        let shown = |path: &Path| text::path(crate::workspace::below(root, path).unwrap_or(path));
        let all_shown = |paths: &[PathBuf]| {
            listed(
                &paths
                    .iter()
                    .map(|path| shown(path))
                    .collect::<Vec<OsText>>(),
            )
        };
        let most = if self.dry_run { usize::MAX } else { MOST_NAMED };
        for (path, is_restored) in report.paths.iter().take(most) {
            let verb = match (is_restored, self.dry_run) {
                (true, true) => "would restore",
                (false, true) => "would remove ",
                (true, false) => "restored",
                (false, false) => "removed ",
            };
            print(format_args!("{verb} {}", shown(path)))?;
        }
        if report.paths.is_empty() && report.kept.is_empty() {
            let earlier = past
                .last_with_changes
                .as_ref()
                .filter(|_| selection.is_all() && !past.may_have_changes());
            let hint = earlier.map(|event| {
                format!(
                    "; the last that changed something: nemogate undo {}",
                    event.id
                )
            });
            print(format_args!(
                "nothing of {name}'s is left to undo{}",
                hint.unwrap_or_default()
            ))?;
        } else if !self.dry_run && !report.paths.is_empty() {
            print(format_args!(
                "undid {} of {name}'s; `nemogate undo` takes that back",
                counted(report.paths.len(), "change")
            ))?;
        }
        if !report.changed_since.is_empty() {
            text::say(format_args!(
                "that includes what was done to {} after {name}",
                all_shown(&report.changed_since)
            ));
        }
        for git_dir in &report.kept {
            let git_dir = shown(git_dir);
            text::say(format_args!(
                "left {git_dir} as it is, because work has gone on there since; to take its branches back too: nemogate undo {} {git_dir}",
                past.event.id
            ));
        }
        if !report.uncovered.is_empty() {
            text::say(format_args!(
                "no checkpoint covers {}; install or build again",
                all_shown(&report.uncovered)
            ));
        }
        if let Some(held) = release::reminder(state, name)? {
            text::say(format_args!("{name} is still holding {held}"));
        }
        Ok(())
    }
}

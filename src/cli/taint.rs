//! `taint`.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};

use super::output::{self, print, print_json, print_table};
use crate::gate::taint::{self, Mark};
use crate::plan::home_owners;
use crate::state::{RepositoryId, State};
use crate::supervisor::status::Status;
use crate::text;
use crate::workspace::memory;
use crate::workspace::memory::left::{Clearing, Left};

const MOST_MISSING_SHOWN: usize = 10;

#[derive(Subcommand)]
pub enum Taint {
    /// List the workspaces and homes that a tainted run could write, and why it was tainted
    Show {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// See what tainted runs left for later ones in a workspace and its homes, and trust those again
    Clear(Clear),
}

#[derive(Args)]
pub struct Clear {
    /// [default: the current folder]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Clear every mark
    #[arg(long, conflicts_with = "workspace")]
    all: bool,
    /// Keep what they left, without asking
    #[arg(long)]
    keep: bool,
    /// Put back the earlier versions, without asking; what they left becomes held changes
    #[arg(long, conflicts_with = "keep")]
    discard: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Answer {
    Keep,
    Discard,
}

impl Taint {
    pub fn run(self, state: &State) -> Result<()> {
        match self {
            Self::Show { json: true } => print_json(&marks_and_loss(state)?),
            Self::Show { json: false } => show(state),
            Self::Clear(clear) => clear.run(state),
        }
    }
}

impl Clear {
    fn run(self, state: &State) -> Result<()> {
        let folder = self.workspace.clone().unwrap_or_else(|| ".".into());
        let folder = folder
            .canonicalize()
            .with_context(|| format!("cannot find {}", text::path(&folder)))?;
        memory::repair_ledgers(state)?;
        let marks = self.marks(state, &folder)?;
        let ends_loss = self.all && taint::are_marks_lost(state)?;
        if marks.is_empty() && !ends_loss {
            return print(format_args!(
                "nothing to clear for {}; `nemogate taint show` lists every mark",
                text::path(&folder)
            ));
        }
        refuse_while_running(state, &marks)?;
        let clearing = Clearing::new(state, &marks, &folder);
        match clearing.left() {
            Ok(left) if left.is_empty() => {}
            Ok(left) => {
                list(&left)?;
                if self.answer(state, &marks, &clearing, &left)? == Answer::Discard {
                    discard(&clearing, &left)?;
                }
            }
            Err(error) if self.keep => text::say(format_args!(
                "cannot list what tainted runs left: {error:#}"
            )),
            Err(error) => {
                bail!("cannot list what tainted runs left (--keep clears anyway): {error:#}")
            }
        }
        clearing.clear()?;
        if ends_loss {
            taint::accept_loss(state)?;
            print("cleared every folder whose mark was lost")?;
        }
        let folders: BTreeSet<_> = marks.iter().map(|mark| &mark.folder).collect();
        folders
            .iter()
            .try_for_each(|folder| print(format_args!("cleared {folder}")))
    }

    /// Those to clear, with stand-ins for any that were lost.
    fn marks(&self, state: &State, folder: &Path) -> Result<Vec<Mark>> {
        let mut marks = if self.all {
            taint::marks(state)?
        } else {
            taint::marks_for(state, folder)?
        };
        if !taint::are_marks_lost(state)? {
            return Ok(marks);
        }
        if self.all {
            for root in memory::recorded_folders(state) {
                marks.push(Mark {
                    is_recorded: true,
                    ..Mark::presumed(&root, &root)?
                });
            }
            return Ok(marks);
        }
        let mut folders = home_owners::homes_of(state, &RepositoryId::of(folder))?;
        folders.push(folder.into());
        for own in folders {
            if taint::may_have_lost_its_mark(state, &own)? {
                marks.push(Mark::presumed(&own, folder)?);
            }
        }
        Ok(marks)
    }

    fn answer(
        &self,
        state: &State,
        marks: &[Mark],
        clearing: &Clearing,
        shown: &[Left],
    ) -> Result<Answer> {
        if self.keep {
            return Ok(Answer::Keep);
        } else if self.discard {
            return Ok(Answer::Discard);
        }
        ensure!(
            output::can_ask(),
            "nothing was cleared: later runs would follow these files\n  \
             trust them:       add --keep\n  \
             or take them out: add --discard, which keeps them as held changes"
        );
        let question =
            "nemogate: [k]eep these, [d]iscard them, or leave the taint as it is? [k/d/N]";
        let answer = match output::prompt(question)?.as_str() {
            "k" | "keep" => Answer::Keep,
            "d" | "discard" => Answer::Discard,
            _ => bail!("nothing was cleared"),
        };
        refuse_while_running(state, marks)?;
        let seen = |left: &Left| {
            (
                left.root.join(&left.path),
                left.run.clone(),
                left.diff.clone(),
            )
        };
        ensure!(
            clearing.left()?.iter().map(seen).eq(shown.iter().map(seen)),
            "nothing was cleared: the files have changed meanwhile; run it again"
        );
        Ok(answer)
    }
}

/// A run in a marked folder is tainted, and goes on writing there.
fn refuse_while_running(state: &State, marks: &[Mark]) -> Result<()> {
    for status in Status::list(state)?
        .iter()
        .filter(|status| status.is_running())
    {
        let is_marked = |folder: &text::OsText| marks.iter().any(|mark| mark.touches(folder));
        let name = &status.name;
        ensure!(
            !status.start.governed || !status.start.lasting.iter().any(is_marked),
            "nothing was cleared: {name} is tainted and still running; wait for it, or end it with `nemogate stop {name}`"
        );
    }
    Ok(())
}

fn list(all: &[Left]) -> Result<()> {
    let shows_diffs = std::io::stdout().is_terminal() || output::can_ask();
    for in_folder in all.chunk_by(|one, next| one.root == next.root) {
        if shows_diffs {
            let mut diffs = in_folder.iter().filter(|left| !left.diff.is_empty());
            diffs.try_for_each(|left| print(&left.diff))?;
        }
        print(format_args!(
            "tainted runs left in {}:",
            text::path(&in_folder[0].root)
        ))?;
        print_table(in_folder.iter().map(|left| {
            let note = left.note.map(|note| format!("({note})"));
            [
                format!("  {}", left.verb),
                text::path(&left.path).to_string(),
                note.unwrap_or_default(),
            ]
        }))?;
    }
    Ok(())
}

fn discard(clearing: &Clearing, all: &[Left]) -> Result<()> {
    clearing.discard(all)?;
    let (discarded, unknown): (Vec<_>, Vec<_>) =
        all.iter().partition(|left| left.can_be_discarded());
    let names: BTreeSet<_> = discarded.iter().map(|left| &left.run.name).collect();
    for name in names {
        print(format_args!(
            "what was taken out is held: nemogate changes {name} diff"
        ))?;
    }
    ensure!(
        unknown.is_empty(),
        "the taint stays: there is no earlier version to put back for {} outside a home, which may be your own; \
         read or restore what is marked `unknown`, and then add --keep",
        text::counted(unknown.len(), "file")
    );
    Ok(())
}

/// Lost marks are shown as one on `/`.
fn marks_and_loss(state: &State) -> Result<Vec<Mark>> {
    let mut marks = taint::marks(state)?;
    if taint::are_marks_lost(state)? {
        marks.push(Mark::presumed(Path::new("/"), Path::new("/"))?);
    }
    Ok(marks)
}

fn show(state: &State) -> Result<()> {
    let mut marks = marks_and_loss(state)?;
    if marks.is_empty() {
        return print("clean: no workspace or home is marked");
    }
    let missing = marks.iter().filter(|mark| !mark.folder.exists()).count();
    if missing > MOST_MISSING_SHOWN {
        marks.retain(|mark| mark.folder.exists());
        text::say(format_args!(
            "{missing} marks on folders that were deleted, moved or unmounted are left out; --json lists them"
        ));
    }
    let rows = marks.iter().map(|mark| {
        [
            mark.folder.to_string(),
            mark.cause.run.name.to_string(),
            mark.cause.reason.clone(),
        ]
    });
    print_table(std::iter::once(["TAINTED", "BY", "BECAUSE"].map(String::from)).chain(rows))
}

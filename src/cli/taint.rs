//! `taint`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Subcommand;

use super::output::{print, print_json, print_table};
use crate::gate::taint;
use crate::state::State;
use crate::text;

#[derive(Subcommand)]
pub enum Taint {
    /// List the workspaces and homes that a tainted run could write, and why it was tainted
    Show {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Trust a workspace and its homes again, once you have looked at what was written there
    Clear {
        /// [default: the current folder]
        #[arg(long, value_name = "DIR")]
        workspace: Option<PathBuf>,
        /// Clear every mark
        #[arg(long, conflicts_with = "workspace")]
        all: bool,
    },
}

impl Taint {
    pub fn run(self, state: &State) -> Result<()> {
        match self {
            Self::Show { json: true } => print_json(&taint::marks(state)?),
            Self::Show { json: false } => show(state),
            Self::Clear { workspace, all } => {
                let folder = workspace.unwrap_or_else(|| ".".into());
                let folder = folder
                    .canonicalize()
                    .with_context(|| format!("cannot find {}", text::path(&folder)))?;
                let cleared = taint::clear(state, Some(&*folder).filter(|_| !all))?;
                if cleared.is_empty() {
                    return print(format_args!(
                        "nothing to clear for {}; `nemogate taint show` lists every mark",
                        text::path(&folder)
                    ));
                }
                cleared
                    .iter()
                    .try_for_each(|folder| print(format_args!("cleared {folder}")))
            }
        }
    }
}

fn show(state: &State) -> Result<()> {
    let marks = taint::marks(state)?;
    if marks.is_empty() {
        return print("clean: no workspace or home is marked");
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

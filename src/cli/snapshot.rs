//! `snapshot`: copies of a sandbox's home.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::json;

use super::output::{print, print_json, print_table};
use crate::digest::Digest;
use crate::snapshot::{self, Home};
use crate::state::{Name, State};
use crate::supervisor::removal;
use crate::text;
use crate::workspace::Rulebook;

#[derive(Subcommand)]
pub enum Snapshot {
    /// Store a copy of a sandbox's home, and print its id
    Create {
        name: Name,
        /// Its id [default: the time]
        label: Option<Name>,
    },
    /// List snapshots
    List {
        name: Option<Name>,
        #[arg(long)]
        json: bool,
    },
    /// Make a home what it was; the present one is stored first
    Restore {
        name: Name,
        /// [default: the newest]
        id: Option<String>,
    },
    /// Write a snapshot to a new file, and print its SHA-256
    Export {
        name: Name,
        file: PathBuf,
        /// [default: the newest, or a new one if there is none]
        #[arg(long)]
        id: Option<String>,
    },
    /// Make a home from an exported file, or copy an agent's folder into one without its credentials
    Import(Import),
    /// Delete a snapshot
    Rm { name: Name, id: String },
}

#[derive(Args)]
pub struct Import {
    #[arg(value_name = "FILE|DIR")]
    source: PathBuf,
    /// The sandbox [default: the one that the file came from]
    name: Option<Name>,
    /// The same as NAME
    #[arg(long = "name", value_name = "NAME", conflicts_with = "name")]
    named: Option<Name>,
    /// What `export` printed
    #[arg(long, value_name = "sha256:HEX")]
    digest: Option<Digest>,
    /// Replace what the sandbox has; it is stored first
    #[arg(long)]
    force: bool,
}

impl Snapshot {
    pub fn run(self, state: &State) -> Result<()> {
        match self {
            Self::Create { name, label } => {
                print(claim(state, &name)?.snapshot(label.as_ref())?.id)
            }
            Self::List { name, json } => list(state, name, json),
            Self::Restore { name, id } => {
                let chosen = snapshot::find(state, &name, id.as_deref())?;
                tell_replaced(
                    &name,
                    claim(state, &name)?.replace_from(&chosen.path, None)?,
                );
                print(format_args!("restored {name} to {}", chosen.id))
            }
            Self::Export { name, file, id } => {
                let chosen = match snapshot::find(state, &name, id.as_deref()) {
                    Err(_) if id.is_none() => claim(state, &name)?.snapshot(None)?,
                    found => found?,
                };
                let digest = snapshot::export(&chosen, &file)?;
                text::say(format_args!(
                    "exported snapshot {}, taken {}",
                    chosen.id,
                    humantime::format_rfc3339_seconds(chosen.created)
                ));
                print(digest)
            }
            Self::Import(import) => import.run(state),
            Self::Rm { name, id } => Ok(std::fs::remove_file(
                snapshot::find(state, &name, Some(&id))?.path,
            )?),
        }
    }
}

impl Import {
    fn run(self, state: &State) -> Result<()> {
        let name = self.name.or(self.named);
        if self.source.is_dir() {
            ensure!(
                self.digest.is_none(),
                "--digest is for an exported file, and this is a folder"
            );
            let name = name.context(
                "name the sandbox that gets the folder: nemogate snapshot import DIR NAME",
            )?;
            return migrate(state, &name, &self.source, self.force);
        }
        let name = name.map_or_else(|| snapshot::name_in(&self.source), Ok)?;
        let home = claim(state, &name)?;
        ensure!(
            self.force || !home.exists(),
            "{name} has a home already; give another name, or replace it with --force"
        );
        tell_replaced(&name, home.replace_from(&self.source, self.digest)?);
        print(format_args!("imported the home of {name}"))
    }
}

fn claim<'a>(state: &'a State, name: &'a Name) -> Result<Home<'a>> {
    let home = Home::claim(state, name)?;
    removal::refuse_shared_home(state, name)?;
    Ok(home)
}

fn migrate(state: &State, name: &Name, folder: &Path, replace: bool) -> Result<()> {
    let done = claim(state, name)?.migrate(folder, replace, &Rulebook::built_in()?)?;
    for (paths, what) in [
        (
            &done.left_out,
            "left out, as credentials or too large to search",
        ),
        (&done.scrubbed, "copied without the credentials in them"),
    ] {
        if !paths.is_empty() {
            text::say(format_args!(
                "{what}:{}",
                paths
                    .iter()
                    .map(|path| format!("\n  {}", text::path(path)))
                    .collect::<String>()
            ));
        }
    }
    tell_replaced(name, done.replaced);
    print(format_args!(
        "copied {} to ~/{} in the home of {name}",
        text::counted(done.copied, "file"),
        text::path(&done.place)
    ))
}

fn tell_replaced(name: &Name, replaced: Option<snapshot::Snapshot>) {
    if let Some(replaced) = replaced {
        text::say(format_args!(
            "to undo this: nemogate snapshot restore {name} {}",
            replaced.id
        ));
    }
}

fn list(state: &State, name: Option<Name>, as_json: bool) -> Result<()> {
    let mut all = Vec::new();
    for name in name.map_or_else(|| snapshot::names(state), |name| Ok(vec![name]))? {
        let taken = |snapshot: &snapshot::Snapshot| {
            humantime::format_rfc3339_seconds(snapshot.created).to_string()
        };
        all.extend(
            snapshot::list(state, &name)?
                .into_iter()
                .map(|snapshot| (name.clone(), taken(&snapshot), snapshot)),
        );
    }
    if as_json {
        let described = all.iter().map(|(name, taken, snapshot)| json!({ "name": name, "id": snapshot.id, "taken": taken, "bytes": snapshot.bytes }));
        return print_json(&described.collect::<Vec<_>>());
    }
    let rows = all.into_iter().map(|(name, taken, snapshot)| {
        [
            name.to_string(),
            snapshot.id,
            taken,
            snapshot::size(snapshot.bytes),
        ]
    });
    print_table(
        [["NAME", "ID", "TAKEN", "SIZE"].map(String::from)]
            .into_iter()
            .chain(rows),
    )
}

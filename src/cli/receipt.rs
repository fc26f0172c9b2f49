//! `receipt`.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;

use super::output::{print, print_json, print_signed, print_table};
use crate::actions::receipt::{self, Signature, Stored};
use crate::audit::{Key, Lines, PublicKey};
use crate::state::{State, files};
use crate::text;

#[derive(Subcommand)]
#[command(after_help = "Example:
  nemogate receipt export 3f9a01c2de > receipt.json; nemogate log key
  nemogate receipt verify receipt.json --key ed25519:...     on any machine")]
pub enum Receipt {
    /// List receipts, oldest first
    List {
        /// A sandbox's name, or a run's id [default: every run]
        name: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a proposal's last receipt, exactly as it was signed
    #[command(alias = "show")]
    Export { id: String },
    /// Check an exported receipt
    Verify {
        /// [default: standard input]
        file: Option<PathBuf>,
        /// What `nemogate log key` printed where it was signed [default: this user's key]
        #[arg(long, value_name = "ed25519:HEX")]
        key: Option<PublicKey>,
    },
}

impl Receipt {
    pub fn run(self, state: &State) -> Result<()> {
        match self {
            Self::List { name, json } => list(state, name.as_deref(), json),
            Self::Export { id } => {
                let last = stored(state, |stored| stored.receipt.id == id)?.pop();
                print_signed(
                    &last
                        .with_context(|| {
                            format!("no receipt has the id {id:?}; see `nemogate receipt list`")
                        })?
                        .line,
                )
            }
            Self::Verify { file, key } => {
                let exported = read_exported(file.as_deref())?;
                let is_own = key.is_none();
                let key = key.map_or_else(|| Key::load(state).map(|own| own.public()), Ok)?;
                let genuine = if is_own {
                    receipt::verify_own(state, &exported, &key)
                } else {
                    receipt::verify(&exported, &key)
                };
                let genuine = genuine.context("the receipt is not valid")?;
                print(format_args!(
                    "ok: {} {}, signed by {key}",
                    text::line(&genuine.subject()),
                    genuine.outcome
                ))
            }
        }
    }
}

pub fn read_exported(file: Option<&Path>) -> Result<Vec<u8>> {
    const LARGEST: u64 = 1 << 20;
    let Some(file) = file.filter(|file| *file != Path::new("-")) else {
        return files::read_limited(std::io::stdin(), LARGEST);
    };
    let read = File::open(file)
        .map_err(Into::into)
        .and_then(|file| files::read_limited(file, LARGEST));
    read.with_context(|| format!("cannot read {}", text::path(file)))
}

fn stored(state: &State, is_wanted: impl Fn(&Stored) -> bool) -> Result<Vec<Stored>> {
    let mut found = Vec::new();
    for run in receipt::runs(state)? {
        let mut unreadable = 0;
        let mut read = || {
            let mut lines = Lines::open(&state.log_path(&run))?;
            while let Some(stored) = receipt::next_readable(&mut lines, &mut unreadable)? {
                if is_wanted(&stored) {
                    found.push(stored);
                }
            }
            anyhow::Ok(())
        };
        if read().is_err() || unreadable > 0 {
            text::say(format_args!(
                "some receipts in the log of {run} cannot be read; `nemogate doctor` says why"
            ));
        }
    }
    Ok(found)
}

fn list(state: &State, name: Option<&str>, json: bool) -> Result<()> {
    name.map(|name| state.find_run(name)).transpose()?;
    let is_named = |Stored { record, .. }: &Stored| {
        name.is_none_or(|n| record.run.name.as_str() == n || record.run.to_string() == n)
    };
    let found = stored(state, is_named)?;
    let key = Key::load(state)?.public();
    let count = |signature: Signature| {
        let has_it = |stored: &&Stored| stored.signature(state, &key) == signature;
        found.iter().filter(has_it).count()
    };
    if json {
        print_json(
            &found
                .iter()
                .map(|stored| &stored.record)
                .collect::<Vec<_>>(),
        )?;
    } else if found.is_empty() {
        print("no receipts yet; each action that is executed or refused leaves one")?;
    } else {
        let rows = found.iter().map(
            |stored @ Stored {
                 record, receipt, ..
             }| {
                let outcome = match stored.signature(state, &key) {
                    Signature::Valid => receipt.outcome.to_string(),
                    Signature::KeyLost => format!("{} (unchecked)", receipt.outcome),
                    Signature::Wrong => "FORGED".into(),
                };
                [
                    receipt.id.clone(),
                    record.time.clone(),
                    record.run.name.to_string(),
                    outcome,
                    receipt.subject(),
                ]
            },
        );
        print_table(
            std::iter::once(["ID", "TIME", "SANDBOX", "OUTCOME", "WHAT"].map(String::from))
                .chain(rows),
        )?;
    }
    let unchecked = count(Signature::KeyLost);
    if unchecked > 0 {
        text::say(format_args!(
            "{unchecked} of these receipts cannot be checked: {}",
            crate::audit::KEY_LOST
        ));
    }
    let forged = count(Signature::Wrong);
    ensure!(
        forged == 0,
        "{forged} of these receipts have a wrong signature; `nemogate log verify` says more"
    );
    Ok(())
}

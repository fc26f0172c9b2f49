//! `blueprint`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use super::output::{print, print_json, print_table};
use crate::blueprint;
use crate::digest::Digest;
use crate::state::State;

#[derive(Subcommand)]
pub enum Blueprint {
    /// Start a blueprint as a sealed copy of the built-in one
    New { dir: PathBuf },
    /// List the folder's files in its manifest, and print the blueprint's digest
    Seal { dir: PathBuf },
    /// Check every file against the manifest, and print the digest
    Verify {
        dir: PathBuf,
        /// Check the manifest against this digest too
        #[arg(long, value_name = "sha256:HEX")]
        digest: Option<Digest>,
    },
    /// Copy a blueprint in and record its digest, so that `--blueprint NAME` finds it
    Install {
        dir: PathBuf,
        /// Install it only if it has this digest
        #[arg(long, value_name = "sha256:HEX")]
        digest: Option<Digest>,
    },
    /// List the built-in and installed blueprints
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

impl Blueprint {
    pub fn run(self, state: &State) -> Result<()> {
        let verify = |dir: &PathBuf, digest: Option<Digest>| {
            let resolved = blueprint::resolve_folder(dir, Vec::new())?;
            let expected = digest.unwrap_or_else(|| resolved.digest());
            resolved.verify(&[expected])
        };
        match self {
            Self::New { dir } => print(blueprint::new(&dir)?),
            Self::Seal { dir } => print(blueprint::seal(&dir)?),
            Self::Verify { dir, digest } => print(format_args!(
                "verified {}",
                verify(&dir, digest)?.identity()
            )),
            Self::Install { dir, digest } => {
                let verified = verify(&dir, digest)?;
                blueprint::install(state, &verified)?;
                print(format_args!("installed {}", verified.identity()))
            }
            Self::List { json: true } => print_json(&blueprint::list(state)?),
            Self::List { json: false } => {
                print_table(blueprint::list(state)?.into_iter().map(|listed| {
                    let (identity, origin) = (
                        listed.identity,
                        if listed.folder.is_some() {
                            "installed"
                        } else {
                            "built-in"
                        },
                    );
                    [
                        identity.name.to_string(),
                        identity.version.to_string(),
                        origin.into(),
                        identity.digest.to_string(),
                    ]
                }))
            }
        }
    }
}

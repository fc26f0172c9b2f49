//! `profile`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use schemars::generate::SchemaSettings;

use super::options::Options;
use super::output::{print, print_json, print_table};
use crate::digest::Digest;
use crate::plan::profiles::{self, OperatorFile};
use crate::plan::saved::Saved;
use crate::state::State;
use crate::{blueprint, policy, text};

#[derive(Subcommand)]
pub enum Profile {
    /// List the blueprint's profiles, and your own
    List(Origin),
    /// Print the policy that these profiles merge to
    Show {
        #[arg(value_name = "NAME|FILE")]
        profiles: Vec<PathBuf>,
        #[arg(long, value_name = "NAME|FILE", hide = true)]
        profile: Vec<PathBuf>,
        #[command(flatten)]
        origin: Origin,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Trust the present content of a profile or plan that is where an agent can write
    Trust { file: PathBuf },
    /// Turn an OpenShell policy or a NemoClaw preset into a profile, and print it
    Import(super::import::Import),
    /// Print the JSON Schema of profiles, for an editor or a linter
    Schema,
    /// Run a command that you trust with public hosts open, and offer them as this repository's default
    Learn(Box<super::learn::Learn>),
}

#[derive(Args)]
pub struct Origin {
    /// [default: the built-in one]
    #[arg(long, value_name = "NAME[@REQ]|DIR")]
    blueprint: Option<PathBuf>,
    /// The expected digest of the blueprint
    #[arg(long, value_name = "sha256:HEX")]
    digest: Vec<Digest>,
}

impl Profile {
    pub fn run(self, state: &State) -> Result<u8> {
        match self {
            Self::Learn(_) => unreachable!("it is run before the state is opened"),
            Self::List(origin) => list(state, &origin),
            Self::Schema => print_json(
                &SchemaSettings::draft07()
                    .into_generator()
                    .root_schema_for::<policy::Profile>(),
            ),
            Self::Import(import) => import.run(),
            Self::Show {
                profiles,
                profile,
                origin: Origin { blueprint, digest },
                json,
            } => {
                let options = Options {
                    profile: [profiles, profile].concat(),
                    blueprint,
                    digest,
                    ..Options::default()
                };
                let policy = options.into_request(Vec::new())?.preview(state)?;
                if json {
                    print_json(&policy)
                } else {
                    print(toml::to_string_pretty(&policy)?)
                }
            }
            Self::Trust { file } => {
                let path = std::path::absolute(file)?;
                let file = OperatorFile::read(&path)?;
                if Saved::read(&path).is_err() {
                    policy::from_toml::<policy::Profile>(
                        &text::path(&path).to_string(),
                        &file.bytes,
                    )?;
                }
                state.trust(&file.path.real, file.digest())?;
                print(format_args!(
                    "trusted {} {}",
                    text::path(&file.path.real),
                    file.digest()
                ))
            }
        }
        .map(|()| 0)
    }
}

fn list(state: &State, origin: &Origin) -> Result<()> {
    let blueprint = blueprint::resolve(
        state,
        origin.blueprint.as_deref(),
        &std::env::current_dir()?,
    )?
    .verify(&origin.digest)?;
    print_table(profiles::names(state, &blueprint)?.into_iter().map(|name| {
        let file = format!("profiles/{name}.toml");
        let bytes = blueprint.file(&file).map_or_else(
            || std::fs::read(state.config.join(&file)).unwrap_or_default(),
            <[u8]>::to_vec,
        );
        let description = policy::from_toml::<policy::Profile>(&file, &bytes)
            .map(|profile| profile.description.unwrap_or_default());
        [
            name,
            description.unwrap_or_else(|error| format!("invalid: {error}")),
        ]
    }))
}

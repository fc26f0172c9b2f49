//! `run` and `apply`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Parser};

use super::options::{Options, asking_for_trust};
use crate::digest::Digest;
use crate::plan::Request;
use crate::plan::saved::Saved;
use crate::supervisor::{self, Prepared};

#[derive(Parser)]
#[command(after_help = "Examples:
  nemogate run -- cargo test
  nemogate run --name dev --detach -- npm run dev
  nemogate run --review --timeout 2h -- ./agent

Exits with the command's status; 123 for --fail-on-block, 124 on a timeout, 125 if nemogate refuses or fails, 126 and 127 as a shell would.")]
pub struct Run {
    #[command(flatten)]
    options: Options,
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Whether this is a `run` that surely has neither of the flags that change how it is prepared.
pub fn is_plain() -> bool {
    let mut words = std::env::args_os().skip(1).take_while(|word| word != "--");
    words.next().is_some_and(|verb| verb == "run")
        && !words.any(|word| word == "--detach" || word == "--unsandboxed")
}

impl Run {
    pub fn run(self, prepared: Option<Prepared>) -> Result<u8> {
        let request = self.options.into_request(self.command)?;
        let prepared = prepared.map_or_else(|| supervisor::prepare(&request), Ok)?;
        let state = super::open_state()?;
        let (plan, blueprint) = asking_for_trust(&state, || request.plan(&state))?;
        prepared.run(state, plan, blueprint)
    }
}

#[derive(Args)]
pub struct Apply {
    /// What `plan --out` wrote
    file: PathBuf,
    /// The expected digest of that file
    #[arg(long, value_name = "sha256:HEX")]
    digest: Option<Digest>,
    /// Needed again for a plan that was made with it
    #[arg(long)]
    unsandboxed: bool,
}

impl Apply {
    pub fn run(self) -> Result<u8> {
        let saved = Saved::read(&std::path::absolute(&self.file)?)?;
        let prepared = supervisor::prepare(&Request {
            detach: saved.asks_to_detach(),
            unsandboxed: self.unsandboxed,
            ..Request::default()
        })?;
        let state = super::open_state()?;
        let plan_again = || saved.plan_again(&state, self.digest);
        let (plan, blueprint) = asking_for_trust(&state, plan_again)?;
        ensure!(
            self.unsandboxed || !plan.request.unsandboxed,
            "this plan runs with no sandbox, which no file can ask for; `apply --unsandboxed` does"
        );
        ensure!(
            !self.unsandboxed || plan.request.unsandboxed,
            "this plan was not made with --unsandboxed"
        );
        prepared.run(state, plan, blueprint)
    }
}

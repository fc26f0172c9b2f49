//! `exec`, `stop` and `rm`.

use std::ffi::OsString;

use anyhow::Result;
use clap::Args;

use crate::state::{Name, State};
use crate::supervisor::{attach, control, removal};

#[derive(Args)]
pub struct Exec {
    name: Name,
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Exec {
    pub fn run(self, state: &State) -> Result<u8> {
        attach::exec(
            state,
            &self.name,
            self.command.into_iter().map(Into::into).collect(),
        )
    }
}

#[derive(Args)]
pub struct Stop {
    #[arg(value_name = "NAME", required = true)]
    names: Vec<Name>,
}

impl Stop {
    pub fn run(self, state: &State) -> Result<()> {
        for name in &self.names {
            stop(state, name)?;
            // A detached run's own summary went to its output file.
            if let Some(held) = crate::workspace::release::reminder(state, name)? {
                crate::text::say(format_args!("{name} is holding {held}"));
            }
        }
        Ok(())
    }
}

/// Stopping a sandbox that has ended is no error.
fn stop(state: &State, name: &Name) -> Result<()> {
    match control::stop(state, name) {
        Err(_) if !state.is_live(name)? => state.find_run(name.as_str()).map(drop),
        stopped => stopped,
    }
}

#[derive(Args)]
pub struct Remove {
    #[arg(value_name = "NAME", required = true)]
    names: Vec<Name>,
    /// Stop it first, if it is running
    #[arg(long, short)]
    force: bool,
    /// Leave its snapshots, from which `snapshot restore` can bring the home back
    #[arg(long)]
    keep_snapshots: bool,
}

impl Remove {
    pub fn run(self, state: &State) -> Result<()> {
        let snapshots = if self.keep_snapshots {
            removal::Snapshots::Keep
        } else {
            removal::Snapshots::Delete
        };
        for name in &self.names {
            if self.force && state.is_live(name)? {
                stop(state, name)?;
            }
            removal::remove(state, name, snapshots)?;
        }
        Ok(())
    }
}

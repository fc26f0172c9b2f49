//! `--detach`: the supervisor goes on in the background, once its command has started.

use std::fs::File;
use std::io::{PipeReader, PipeWriter, Write, read_to_string, stdout};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use nix::sched::CloneFlags;
use nix::unistd::setsid;

use crate::channel::Descriptor;
use crate::sandbox::message::Streams;
use crate::state::{Name, RunId, State, files};
use crate::{exit, spool, sys, text};

pub struct Detached {
    caller: PipeWriter,
    streams: Option<Streams>,
}

/// The first command's standard streams: a detached run's, or else this process's own.
pub fn streams(detached: Option<&Detached>) -> Streams {
    let own = detached.and_then(|detached| detached.streams.clone());
    own.unwrap_or_else(Descriptor::standard_streams)
}

impl Detached {
    /// Returns in the child. The caller's process waits for news, prints the name and exits.
    pub fn fork() -> Result<Self> {
        let (news, caller) = std::io::pipe()?;
        if sys::process::fork(CloneFlags::empty())?.is_some() {
            drop(caller);
            std::process::exit(wait_for_start(news)?.into());
        }
        drop(news);
        setsid()?;
        // Whoever waits for a descriptor that we inherited must not wait for the whole run.
        sys::fd::close_from(3, &[caller.as_fd()])?;
        Ok(Self {
            caller,
            streams: None,
        })
    }

    pub fn open_output(&mut self, state: &State, run: &RunId) -> Result<()> {
        state.folder("runs")?;
        let output = files::private()
            .read(false)
            .append(true)
            .create_new(true)
            .open(state.output_of(run))
            .context("cannot create the file for its output")?;
        let output = Descriptor::from(output);
        self.streams = Some([File::open("/dev/null")?.into(), output.clone(), output]);
        Ok(())
    }

    /// Lets the caller go. Until now, errors went to its standard error.
    pub fn announce(mut self, name: &Name) -> Result<()> {
        let streams = self.streams.context("there is no file for its output")?;
        sys::fd::set_standard_streams(streams.each_ref().map(AsFd::as_fd))?;
        Ok(self.caller.write_all(name.as_str().as_bytes())?)
    }
}

/// Gives the status for the caller's process.
fn wait_for_start(news: PipeReader) -> Result<u8> {
    sys::process::forbid_dumps()?;
    let name = read_to_string(news)?;
    if name.is_empty() {
        let failed = sys::process::wait_for_any(0)?;
        return Ok(failed.map_or(exit::REFUSED, |(_, status)| exit::of_status(status)));
    }
    // The run has started all the same, and a script that retried would start a second one.
    if let Err(error) = spool::write_all(stdout().as_fd(), format!("{name}\n").as_bytes()) {
        text::say(format_args!(
            "{name} is running, but its name cannot be written to standard output: {error}"
        ));
    }
    Ok(0)
}

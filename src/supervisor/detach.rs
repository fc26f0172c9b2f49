//! `--detach`: the supervisor goes on in the background, once its command has started.

use std::fs::File;
use std::io::{PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use nix::sched::CloneFlags;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, setsid};

use crate::state::{Name, RunId, State, files};
use crate::{exit, sys};

pub struct Detached {
    caller: PipeWriter,
    null: File,
    output: Option<File>,
}

/// The first command's standard streams: a detached run's, or else this process's own.
pub fn streams(detached: Option<&Detached>) -> [BorrowedFd<'_>; 3] {
    detached
        .and_then(Detached::streams)
        .unwrap_or(sys::fd::STANDARD)
}

impl Detached {
    /// Returns in the child. The caller's process waits for news, prints the name and exits.
    pub fn fork() -> Result<Self> {
        let (mut news, caller) = std::io::pipe()?;
        if sys::process::fork(CloneFlags::empty())?.is_none() {
            drop(news);
            setsid()?;
            // Whoever waits for a descriptor that we inherited must not wait for the whole run.
            sys::fd::close_from(3, &[caller.as_fd()])?;
            return Ok(Self {
                caller,
                null: File::open("/dev/null")?,
                output: None,
            });
        }
        drop(caller);
        let mut name = String::new();
        news.read_to_string(&mut name)?;
        if name.is_empty() {
            let failed = sys::process::wait_for_any(0)?;
            std::process::exit(
                failed
                    .map_or(exit::REFUSED, |(_, status)| exit::of_status(status))
                    .into(),
            );
        }
        println!("{name}");
        std::process::exit(0)
    }

    pub fn open_output(&mut self, state: &State, run: &RunId) -> Result<()> {
        state.folder("runs")?;
        let output = files::private()
            .read(false)
            .append(true)
            .create_new(true)
            .open(state.output_of(run));
        self.output = Some(output.context("cannot create the file for its output")?);
        Ok(())
    }

    fn streams(&self) -> Option<[BorrowedFd<'_>; 3]> {
        self.output
            .as_ref()
            .map(|output| [self.null.as_fd(), output.as_fd(), output.as_fd()])
    }

    /// Lets the caller go. Until now, errors went to its standard error.
    pub fn announce(mut self, name: &Name) -> Result<()> {
        let [input, output, errors] = self.streams().context("there is no file for its output")?;
        dup2_stdin(input)
            .and(dup2_stdout(output))
            .and(dup2_stderr(errors))?;
        Ok(self.caller.write_all(name.as_str().as_bytes())?)
    }
}

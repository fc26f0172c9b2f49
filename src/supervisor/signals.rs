//! Signals as events of a poll loop.

use std::os::fd::AsFd;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

pub struct Signals(SignalFd);

#[derive(Clone, Copy)]
pub struct Caught {
    pub signal: Signal,
    pub is_from_kernel: bool,
}

/// Keeps signals for the loop. Threads that start before it need this first.
pub fn hold() -> Result<()> {
    Ok(caught_set(true).thread_block()?)
}

fn caught_set(with_job_control: bool) -> SigSet {
    let job_control = [SIGTSTP, SIGCONT, SIGTTOU, SIGTTIN]
        .into_iter()
        .filter(|_| with_job_control);
    [
        SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH, SIGCHLD,
    ]
    .into_iter()
    .chain(job_control)
    .collect()
}

impl Signals {
    pub fn catch(with_job_control: bool) -> Result<Self> {
        let caught = caught_set(with_job_control);
        caught.thread_block()?;
        Ok(Self(SignalFd::with_flags(
            &caught,
            SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
        )?))
    }

    pub fn wake_on(&self) -> PollFd<'_> {
        PollFd::new(self.0.as_fd(), PollFlags::POLLIN)
    }

    pub fn next(&self) -> Result<Option<Caught>> {
        let Some(info) = self.0.read_signal()? else {
            return Ok(None);
        };
        Ok(Some(Caught {
            signal: Signal::try_from(info.ssi_signo as i32)?,
            is_from_kernel: info.ssi_code > 0,
        }))
    }
}

/// Stops this job as Ctrl-Z would, and returns when it is continued.
pub fn suspend(whole_group: bool) -> Result<()> {
    kill(
        if whole_group {
            Pid::from_raw(0)
        } else {
            Pid::this()
        },
        SIGTSTP,
    )?;
    let stop = SigSet::from(SIGTSTP);
    Ok(stop.thread_unblock().and_then(|()| stop.thread_block())?)
}

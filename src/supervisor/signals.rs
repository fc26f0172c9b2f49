//! Signals as events of a poll loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use anyhow::Result;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::spool;

const PASSED_ON: [Signal; 8] = [
    SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH, SIGCHLD,
];
const JOB_CONTROL: [Signal; 4] = [SIGTSTP, SIGCONT, SIGTTOU, SIGTTIN];

pub struct Signals(SignalFd);

#[derive(Clone, Copy)]
pub struct Caught {
    pub signal: Signal,
    pub is_from_kernel: bool,
}

impl Caught {
    pub fn asks_to_end(self) -> bool {
        matches!(self.signal, SIGINT | SIGTERM | SIGHUP | SIGQUIT)
    }
}

/// Keeps signals for the loop. Threads that start before it need this first.
pub fn hold() -> Result<()> {
    Ok(caught_set(true).thread_block()?)
}

fn caught_set(with_job_control: bool) -> SigSet {
    let mut set = SigSet::from_iter(PASSED_ON);
    if with_job_control {
        set.extend(JOB_CONTROL);
    }
    set
}

impl Signals {
    pub fn catch(with_job_control: bool) -> Result<Self> {
        let caught = caught_set(with_job_control);
        caught.thread_block()?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        Ok(Self(SignalFd::with_flags(&caught, flags)?))
    }

    pub fn next(&self) -> Result<Option<Caught>> {
        let Some(info) = self.0.read_signal()? else {
            return Ok(None);
        };
        let signal = Signal::try_from(info.ssi_signo as i32)?;
        // Whoever sends these expects the process to end, even if nobody reads its output.
        if matches!(signal, SIGTERM | SIGHUP) {
            spool::give_up_at(Instant::now());
        }
        Ok(Some(Caught {
            signal,
            is_from_kernel: info.ssi_code > 0,
        }))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Stops this job as Ctrl-Z would, and returns when it is continued.
pub fn suspend(whole_group: bool) -> Result<()> {
    let target = if whole_group {
        Pid::from_raw(0)
    } else {
        Pid::this()
    };
    kill(target, SIGTSTP)?;
    let stop = SigSet::from(SIGTSTP);
    stop.thread_unblock()?;
    Ok(stop.thread_block()?)
}

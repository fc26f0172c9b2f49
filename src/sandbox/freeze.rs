//! Stopping every process inside for a moment, so that a shell's job control does not notice.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::procfs::{self, Process};

const INIT: Pid = Pid::from_raw(1);
/// A process that waits for a slow disk stops as soon as it has done so.
const LONGEST_WAIT: Duration = Duration::from_millis(50);
/// For all of them together, so that processes which take the name gain no more.
const WAIT_FOR_MKDIR: Duration = Duration::from_millis(10);

/// For init alone. The kernel holds forks back meanwhile, so none can slip through.
pub fn signal_everyone_else(signal: Signal) {
    let _ = kill(Pid::from_raw(-1), signal);
}

pub struct Frozen {
    /// These had been stopped already, and stay so.
    stopped_before: BTreeSet<Pid>,
}

impl Frozen {
    /// Parents stop before their children, and so do not see them stop.
    pub fn all() -> Self {
        let stopped = procfs::processes().into_iter().filter(Process::is_stopped);
        let stopped_before = stopped.map(|process| process.pid).collect();
        let deadline = Instant::now() + LONGEST_WAIT;
        let mkdir_deadline = Instant::now() + WAIT_FOR_MKDIR;
        for pid in all_but_init() {
            let_mkdir_finish(pid, mkdir_deadline);
            let _ = kill(pid, Signal::SIGSTOP);
            wait_for_stop(pid, deadline);
        }
        signal_everyone_else(Signal::SIGSTOP);
        for pid in all_but_init() {
            wait_for_stop(pid, deadline);
        }
        Self { stopped_before }
    }

    /// Children go on before their parents, for the same reason.
    pub fn thaw(self) {
        for pid in all_but_init().rev() {
            if !self.stopped_before.contains(&pid) {
                let _ = kill(pid, Signal::SIGCONT);
            }
        }
    }
}

/// Oldest first.
fn all_but_init() -> impl DoubleEndedIterator<Item = Pid> {
    procfs::pids().into_iter().filter(|pid| *pid != INIT)
}

/// `mkdir -p` enters each folder that it makes. If one were covered meanwhile, it would make the rest
/// below the cover, where the command that follows it cannot find them.
fn let_mkdir_finish(pid: Pid, deadline: Instant) {
    let is_at_work = || Process::read(pid).is_some_and(|process| process.is_making_folders());
    while is_at_work() && Instant::now() < deadline {
        std::thread::yield_now();
    }
}

fn wait_for_stop(pid: Pid, deadline: Instant) {
    let has_yet_to_stop = || Process::read(pid).is_some_and(|process| process.is_interruptible());
    while has_yet_to_stop() && Instant::now() < deadline {
        std::thread::yield_now();
    }
}

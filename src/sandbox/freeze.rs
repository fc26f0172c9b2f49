//! Stopping every process inside for a moment, so that a shell's job control does not notice.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::procfs::{self, Process};

const INIT: Pid = Pid::from_raw(1);
/// A process that waits for a slow disk stops as soon as it has done so.
const LONGEST_WAIT: Duration = Duration::from_millis(50);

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
        for pid in all_but_init() {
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

fn wait_for_stop(pid: Pid, deadline: Instant) {
    let has_yet_to_stop = || Process::read(pid).is_some_and(|process| process.is_interruptible());
    while has_yet_to_stop() && Instant::now() < deadline {
        std::thread::yield_now();
    }
}

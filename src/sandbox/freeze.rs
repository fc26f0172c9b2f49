//! Stopping every process inside for a moment, so that a shell's job control does not notice.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const EVERYONE_ELSE: Pid = Pid::from_raw(-1);
/// A process that waits for a slow disk stops as soon as it has done so.
const LONGEST_WAIT: Duration = Duration::from_millis(50);

pub struct Frozen {
    /// These had been stopped already, and stay so.
    stopped_before: BTreeSet<i32>,
}

impl Frozen {
    /// Parents stop before their children, and so do not see them stop.
    pub fn all() -> Self {
        let stopped_before = processes()
            .into_iter()
            .filter(|pid| state_of(*pid) == Some('T'))
            .collect();
        let deadline = Instant::now() + LONGEST_WAIT;
        let wait_for = |pid: i32| {
            while matches!(state_of(pid), Some('R' | 'S')) && Instant::now() < deadline {
                std::thread::yield_now();
            }
        };
        for pid in processes() {
            let _ = kill(Pid::from_raw(pid), Signal::SIGSTOP);
            wait_for(pid);
        }
        // The kernel holds forks back while it signals everyone, so none can slip through.
        let _ = kill(EVERYONE_ELSE, Signal::SIGSTOP);
        processes().into_iter().for_each(wait_for);
        Self { stopped_before }
    }

    /// Children go on before their parents, for the same reason.
    pub fn thaw(self) {
        for pid in processes()
            .into_iter()
            .rev()
            .filter(|pid| !self.stopped_before.contains(pid))
        {
            let _ = kill(Pid::from_raw(pid), Signal::SIGCONT);
        }
    }
}

/// All but init, oldest first.
fn processes() -> Vec<i32> {
    let names = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut pids: Vec<i32> = names
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|pid| *pid != 1)
        .collect();
    pids.sort_unstable();
    pids
}

fn state_of(pid: i32) -> Option<char> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = memchr::memrchr(b')', &stat)?;
    stat.get(after_name + 2).map(|state| char::from(*state))
}

//! One command as init sees it, with the processes that it has started.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::command;
use super::message::{Progress, Steer};
use crate::channel::Channel;
use crate::procfs::{self, Process};

/// How long processes have between `SIGTERM` and `SIGKILL`.
pub const GRACE: Duration = Duration::from_secs(2);

pub struct Job {
    /// The command, or the leader of its session if it has a terminal.
    pub pid: Pid,
    pub session: Channel<Progress, Steer>,
    has_terminal: bool,
    is_stopped: bool,
    /// Those that have been sent `SIGTERM`.
    terminated: Vec<Process>,
}

/// What a terminated command may have left running.
pub struct Stragglers {
    pub kill_at: Instant,
    job: Pid,
    known: Vec<Process>,
}

impl Job {
    pub fn new(pid: Pid, session: Channel<Progress, Steer>, has_terminal: bool) -> Self {
        Self {
            pid,
            session,
            has_terminal,
            is_stopped: false,
            terminated: Vec::new(),
        }
    }

    /// A stop is reported once, so that a command cannot fill the channel and hold init up.
    pub fn report_stop(&mut self) {
        if !self.is_stopped {
            self.is_stopped = true;
            let _ = self.session.send(&Progress::Stopped);
        }
    }

    pub fn signal(&mut self, signal: Signal) {
        if signal == Signal::SIGCONT {
            self.is_stopped = false;
        }
        if signal == Signal::SIGHUP && self.has_terminal {
            command::deliver(command::RELAYED_HANGUP, self.pid);
        } else {
            command::deliver(signal, self.pid);
        }
    }

    /// Sends `SIGTERM` to the command and to all that it has started.
    pub fn terminate_tree(&mut self) {
        self.terminated = with_descendants(&procfs::processes(), |process| {
            belongs_to(self.pid, process)
        });
        // A session's leader would pass the signal on, and the command would get it twice.
        let mut leaders_children = self
            .terminated
            .iter()
            .filter(|process| process.parent == self.pid);
        let command = match leaders_children.next() {
            Some(child) if self.has_terminal => child.pid,
            _ => self.pid,
        };
        // The command comes first, or a shell could see its children end and exit with 0.
        let _ = kill(command, Signal::SIGTERM);
        for process in &self.terminated {
            if process.pid != command && process.pid != self.pid {
                let _ = kill(process.pid, Signal::SIGTERM);
            }
        }
    }

    pub fn kill_tree(self) {
        let tree = with_descendants(&procfs::processes(), |process| {
            belongs_to(self.pid, process)
        });
        // This also catches what has been forked since the list was made.
        let _ = killpg(self.pid, Signal::SIGKILL);
        kill_all(&tree);
    }

    /// For a job that has ended. One that ended by itself may leave a server behind on purpose.
    pub fn into_stragglers(self) -> Option<Stragglers> {
        if self.terminated.is_empty() {
            return None;
        }
        Some(Stragglers {
            kill_at: Instant::now() + GRACE,
            job: self.pid,
            known: self.terminated,
        })
    }
}

impl Stragglers {
    pub fn kill(self) {
        let all = procfs::processes();
        let pid_is_reused = all.iter().any(|process| process.pid == self.job);
        kill_all(&with_descendants(&all, |process| {
            let is_known = self.known.iter().any(|known| known.is_same_as(process));
            is_known || (!pid_is_reused && belongs_to(self.job, process))
        }));
    }
}

/// An orphan keeps its group and its session.
fn belongs_to(job: Pid, process: &Process) -> bool {
    [process.pid, process.group, process.session].contains(&job)
}

fn with_descendants(all: &[Process], is_root: impl Fn(&Process) -> bool) -> Vec<Process> {
    let mut tree: Vec<Process> = all.iter().copied().filter(is_root).collect();
    let mut seen: BTreeSet<Pid> = tree.iter().map(|process| process.pid).collect();
    let mut next = 0;
    while let Some(&parent) = tree.get(next) {
        for child in all.iter().filter(|process| process.parent == parent.pid) {
            if seen.insert(child.pid) {
                tree.push(*child);
            }
        }
        next += 1;
    }
    tree
}

fn kill_all(processes: &[Process]) {
    for process in processes {
        let _ = kill(process.pid, Signal::SIGKILL);
    }
}

//! Processes, as `/proc` shows them.

use std::fs;

use nix::unistd::Pid;

/// Fields of `/proc/PID/stat`.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub pid: Pid,
    state: char,
    /// A process chooses its own name, so this proves nothing.
    is_named_mkdir: bool,
    pub parent: Pid,
    pub group: Pid,
    pub session: Pid,
    start_time: u64,
}

impl Process {
    pub fn read(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The name comes second, and can hold any byte.
        let end_of_name = memchr::memrchr(b')', &stat)?;
        let after_name = std::str::from_utf8(&stat[end_of_name + 1..]).ok()?;
        let fields: Vec<&str> = after_name.split_whitespace().collect();
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3);
        let pid_in = |number| field(number)?.parse().ok().map(Pid::from_raw);
        Some(Self {
            pid,
            is_named_mkdir: stat[..end_of_name].ends_with(b"(mkdir"),
            state: field(3)?.chars().next()?,
            parent: pid_in(4)?,
            group: pid_in(5)?,
            session: pid_in(6)?,
            start_time: field(22)?.parse().ok()?,
        })
    }

    /// By a signal, and not by a debugger.
    pub fn is_stopped(&self) -> bool {
        self.state == 'T'
    }

    pub fn is_making_folders(&self) -> bool {
        self.is_named_mkdir && !self.is_stopped() && self.state != 'Z'
    }

    /// It runs, or sleeps in a way that a signal ends.
    pub fn is_interruptible(&self) -> bool {
        matches!(self.state, 'R' | 'S')
    }

    /// A pid alone may have gone to another process.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.pid == other.pid && self.start_time == other.start_time
    }
}

/// In rising order.
pub fn pids() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut pids: Vec<Pid> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw)
        .collect();
    pids.sort_unstable();
    pids
}

pub fn processes() -> Vec<Process> {
    pids().into_iter().filter_map(Process::read).collect()
}

//! The limit on processes, which contains a fork bomb.

use std::os::fd::OwnedFd;

use anyhow::Result;
use nix::fcntl::{OFlag, openat};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::Mode;
use serde::{Deserialize, Serialize};

use crate::channel::Descriptor;

/// Threads count too, so this leaves room for a browser or a JVM.
pub const DEFAULT_PROCESSES: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessLimit {
    /// `RLIMIT_NPROC`, which counts for each user namespace. The machine's root ignores it.
    Rlimit(u32),
    /// The pid namespace's own `pid_max`. It allows up to 300 more.
    PidMax(u32),
    Cgroup(u32),
    None,
}

impl ProcessLimit {
    /// Before Linux 6.14 there is one `pid_max` for the whole machine, and root could change it.
    pub fn kernel_has_own_pid_max() -> bool {
        let Ok(kernel) = nix::sys::utsname::uname() else {
            return false;
        };
        let release = kernel.release().to_string_lossy();
        let mut numbers = release
            .split(|c: char| !c.is_ascii_digit())
            .map(|number| number.parse().unwrap_or(0));
        (numbers.next(), numbers.next()) >= (Some(6u32), Some(14))
    }

    /// Init's part, given the sandbox's `/proc`.
    pub(super) fn limit_namespace(self, proc: &OwnedFd) -> Result<()> {
        if let Self::PidMax(most) = self {
            // Once pids have wrapped, the kernel does not reuse the first 300.
            let file = openat(
                proc,
                "sys/kernel/pid_max",
                OFlag::O_WRONLY | OFlag::O_CLOEXEC,
                Mode::empty(),
            )?;
            nix::unistd::write(file, (most + 300).to_string().as_bytes())?;
        }
        Ok(())
    }

    /// The starter's part, given the `cgroup.procs` files to join.
    pub(super) fn limit_self(self, cgroups: &[Descriptor]) -> Result<()> {
        for members in cgroups {
            nix::unistd::write(members, b"0")?;
        }
        if let Self::Rlimit(most) = self {
            let with_init_and_starter =
                (u64::from(most) + 2).min(getrlimit(Resource::RLIMIT_NPROC)?.1);
            setrlimit(
                Resource::RLIMIT_NPROC,
                with_init_and_starter,
                with_init_and_starter,
            )?;
        }
        // A core dump may be piped to a program on the host, which stores it outside every grant.
        Ok(setrlimit(Resource::RLIMIT_CORE, 0, 0)?)
    }
}

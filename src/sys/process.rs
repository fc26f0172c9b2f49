//! Making processes.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::Pid;

/// The kernel accepts this only from a process that has one thread.
pub(super) fn require_one_thread() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_VM)
}

/// Like `fork`, with new namespaces or `CLONE_PARENT`. Gives `None` in the child.
pub fn fork(flags: CloneFlags) -> nix::Result<Option<Pid>> {
    const SHARE_NOTHING: CloneFlags = CloneFlags::CLONE_PARENT
        .union(CloneFlags::CLONE_NEWUSER)
        .union(CloneFlags::CLONE_NEWNS)
        .union(CloneFlags::CLONE_NEWPID)
        .union(CloneFlags::CLONE_NEWNET)
        .union(CloneFlags::CLONE_NEWIPC)
        .union(CloneFlags::CLONE_NEWUTS)
        .union(CloneFlags::CLONE_NEWCGROUP);
    if !SHARE_NOTHING.contains(flags) {
        return Err(Errno::EINVAL);
    }
    require_one_thread()?;
    let flags = (flags.bits() | libc::SIGCHLD) as libc::c_ulong;
    // SAFETY: no other thread can hold a lock, and the child gets its own memory and descriptors.
    let pid = unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) };
    match Errno::result(pid)? {
        0 => Ok(None),
        child => Ok(Some(Pid::from_raw(child as _))),
    }
}

/// Like [`fork`], but the child overwrites its copy of the environment with zeros.
pub fn fork_without_environment(flags: CloneFlags) -> nix::Result<Option<Pid>> {
    unsafe extern "C" {
        static mut environ: *mut *mut libc::c_char;
    }
    if let Some(child) = fork(flags)? {
        return Ok(Some(child));
    }
    // SAFETY: a new child has one thread, and `std::env` hands out only copies. The list ends in a
    // null pointer, and its strings are those that the kernel put on the stack, which is writable.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            (*entry).write_bytes(0, libc::strlen(*entry));
            *entry = std::ptr::null_mut();
            entry = entry.add(1);
        }
    }
    Ok(None)
}

/// Keeps this process's memory out of core dumps, and from the user's other processes. A fork
/// inherits that, and `execve` ends it. The process's files in `/proc` then belong to root.
pub fn forbid_dumps() -> nix::Result<()> {
    nix::sys::prctl::set_dumpable(false)
}

/// Ends a forked process without running what its parent registered.
pub fn exit(status: u8) -> ! {
    // SAFETY: takes no pointer and does not return.
    unsafe { libc::_exit(status.into()) }
}

pub fn restore_default_action(of: Signal) -> nix::Result<()> {
    // SAFETY: the default action runs no code of ours.
    unsafe { signal(of, SigHandler::SigDfl) }.map(drop)
}

/// A child inherits the signals that its parent has blocked, unless it is started like this.
pub fn with_signals_unblocked(command: &mut std::process::Command) -> &mut std::process::Command {
    let unblock = || Ok(nix::sys::signal::SigSet::empty().thread_set_mask()?);
    // SAFETY: setting the signal mask takes no lock and allocates nothing.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, unblock) }
}

/// Reaps or notices one child, like `waitpid(-1)`. Unlike nix's, it knows real-time signals.
pub fn wait_for_any(options: libc::c_int) -> nix::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: `status` is valid for the write.
    let pid = Errno::result(unsafe { libc::waitpid(-1, &mut status, options) })?;
    if pid == 0 {
        return Ok(None);
    }
    Ok(Some((Pid::from_raw(pid), ExitStatus::from_raw(status))))
}

pub fn drop_from_bounding_set(capability: libc::c_ulong) -> nix::Result<()> {
    // SAFETY: this option takes an integer.
    Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0usize, 0usize, 0usize) })
        .map(drop)
}

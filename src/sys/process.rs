//! Making processes.

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::Pid;

/// The kernel accepts this only from a process that has one thread.
fn require_one_thread() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_VM)
}

/// Like `fork`, with new namespaces or `CLONE_PARENT`. Gives `None` in the child.
pub fn fork(flags: CloneFlags) -> nix::Result<Option<Pid>> {
    require_one_thread()?;
    let flags = (flags - CloneFlags::CLONE_VM - CloneFlags::CLONE_FILES).bits() | libc::SIGCHLD;
    // SAFETY: no other thread can hold a lock, and the child gets its own memory and descriptors.
    let pid = Errno::result(unsafe {
        libc::syscall(
            libc::SYS_clone,
            flags as libc::c_ulong,
            0usize,
            0usize,
            0usize,
            0usize,
        )
    })?;
    Ok((pid != 0).then(|| Pid::from_raw(pid as _)))
}

/// Like `vfork`: runs `child` in a new process on this one's memory, which spares copying it, and
/// waits until that process has called `execve` or ended.
pub fn fork_and_wait_for_exec(flags: CloneFlags, child: &dyn Fn() -> u8) -> nix::Result<Pid> {
    extern "C" fn enter(child: *mut libc::c_void) -> libc::c_int {
        // SAFETY: this is the reference passed below, and its owner is suspended.
        unsafe { (*child.cast::<&dyn Fn() -> u8>())().into() }
    }
    const STACK_WORDS: usize = 1 << 12;
    require_one_thread()?;
    let mut stack = Vec::<u128>::with_capacity(STACK_WORDS);
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end.cast();
    let flags = flags.bits() | libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: the only thread is suspended while the child runs, so they never touch memory at
    // once. The child's stack is aligned, and outlives it.
    Errno::result(unsafe { libc::clone(enter, top, flags, (&raw const child).cast_mut().cast()) })
        .map(Pid::from_raw)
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
pub fn wait_for_any(options: libc::c_int) -> nix::Result<Option<(Pid, std::process::ExitStatus)>> {
    let mut status = 0;
    // SAFETY: `status` is valid for the write.
    let pid = Errno::result(unsafe { libc::waitpid(-1, &mut status, options) })?;
    Ok((pid != 0).then(|| {
        (
            Pid::from_raw(pid),
            std::os::unix::process::ExitStatusExt::from_raw(status),
        )
    }))
}

pub fn drop_from_bounding_set(capability: libc::c_ulong) -> nix::Result<()> {
    // SAFETY: this option takes an integer.
    Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0usize, 0usize, 0usize) })
        .map(drop)
}

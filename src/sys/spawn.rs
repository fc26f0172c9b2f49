//! Children that run on their parent's memory, as after `vfork`, which spares copying it.
//!
//! Such a child must not allocate, take a lock or unwind. So callers pass data, and all the code
//! that runs in one is in this file.

use std::cell::Cell;
use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char, c_int};
use std::os::fd::{BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use nix::sys::stat::Mode;
use nix::unistd::{Pid, getpid, setpgid, tcsetpgrp, write};

use super::fd::{STANDARD, set_standard_streams};
use super::process::require_one_thread;

const SELF: Pid = Pid::from_raw(0);

/// What `execve` takes, and what the child does if that fails.
pub struct Program {
    pub path: CString,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    /// The start of a line for standard error, which the reason completes.
    pub error_prefix: String,
    /// The reason to give for `ENOENT`.
    pub if_not_found: &'static str,
    pub error_status: u8,
}

/// Where a new process stands. It leads a process group in either case.
#[derive(Clone, Copy)]
pub enum Position<'a> {
    /// A child of the caller's parent, with these standard streams. It first writes `greeting`.
    Sibling {
        socket: BorrowedFd<'a>,
        greeting: &'a [u8],
        streams: [BorrowedFd<'a>; 3],
    },
    /// The caller's child, and the foreground job of its terminal.
    Foreground { terminal: BorrowedFd<'a> },
}

/// Starts a program with no signal blocked, and returns once it runs or has failed to.
pub fn spawn(program: &Program, position: Position) -> nix::Result<Pid> {
    let argv = pointers(program.argv.iter().map(CString::as_c_str));
    let arguments = program.argv.iter().skip(1).map(CString::as_c_str);
    let shell_argv = pointers([c"sh", &program.path].into_iter().chain(arguments));
    let env = pointers(program.env.iter().map(CString::as_c_str));
    let execute = || -> nix::Result<Infallible> {
        take_position(position)?;
        SigSet::empty().thread_set_mask()?;
        // SAFETY: each list ends in a null pointer, and `program` owns the strings.
        unsafe { libc::execve(program.path.as_ptr(), argv.as_ptr(), env.as_ptr()) };
        // As in a shell, a file that is not a program is a script.
        if Errno::last() == Errno::ENOEXEC {
            // SAFETY: as above.
            unsafe { libc::execve(c"/bin/sh".as_ptr(), shell_argv.as_ptr(), env.as_ptr()) };
        }
        Err(Errno::last())
    };
    let child = || {
        let reason = match execute() {
            Err(Errno::ENOENT) => program.if_not_found,
            Err(error) => error.desc(),
        };
        let [_, _, stderr] = STANDARD;
        for part in [program.error_prefix.as_str(), reason, "\n"] {
            let _ = write(stderr, part.as_bytes());
        }
        program.error_status.into()
    };
    let flags = match position {
        Position::Sibling { .. } => CloneFlags::CLONE_PARENT,
        Position::Foreground { .. } => CloneFlags::empty(),
    };
    // SAFETY: `child` only makes system calls, on data that was prepared above.
    unsafe { vfork(flags, &child) }
}

fn take_position(position: Position) -> nix::Result<()> {
    match position {
        Position::Sibling {
            socket,
            greeting,
            streams,
        } => {
            write(socket, greeting)?;
            set_standard_streams(streams)?;
            setpgid(SELF, SELF)
        }
        Position::Foreground { terminal } => {
            setpgid(SELF, SELF)?;
            tcsetpgrp(terminal, getpid())
        }
    }
}

fn pointers<'a>(strings: impl Iterator<Item = &'a CStr>) -> Vec<*const c_char> {
    let pointers = strings.map(CStr::as_ptr);
    pointers.chain([std::ptr::null()]).collect()
}

/// Makes a user namespace. Also gives the process that made it, which has ended: the caller writes
/// the maps under its pid, and then reaps it.
pub fn user_namespace() -> nix::Result<(Pid, nix::Result<OwnedFd>)> {
    let namespace = Cell::new(Err(Errno::ESRCH));
    // The child opens it, since its parent may not look into a process that is not dumpable.
    let child = || {
        namespace.set(open(c"/proc/self/ns/user", OFlag::O_CLOEXEC, Mode::empty()));
        0
    };
    // SAFETY: `child` makes one system call, and its descriptor is in the table that both share.
    let pid = unsafe { vfork(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_FILES, &child) }?;
    Ok((pid, namespace.into_inner()))
}

/// Runs `child` in a new process, and waits until that has called `execve` or ended.
///
/// # Safety
/// `child` may be killed at any instruction, so it must not allocate, lock or unwind, and it must
/// fit in 64 KiB of stack. Without `CLONE_FILES` it must not store or drop an owned descriptor.
unsafe fn vfork(flags: CloneFlags, child: &dyn Fn() -> c_int) -> nix::Result<Pid> {
    extern "C" fn enter(child: *mut libc::c_void) -> c_int {
        // SAFETY: this is the reference passed below, and its owner is suspended.
        unsafe { (*child.cast::<&dyn Fn() -> c_int>())() }
    }
    const STACK_WORDS: usize = (64 << 10) / size_of::<u128>();
    require_one_thread()?;
    let mut stack = Vec::<u128>::with_capacity(STACK_WORDS);
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end.cast();
    let flags = flags.bits() | libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: the only thread is suspended while the child runs, so they never touch memory at
    // once. The child's stack is aligned, and outlives it.
    let pid = unsafe { libc::clone(enter, top, flags, (&raw const child).cast_mut().cast()) };
    Errno::result(pid).map(Pid::from_raw)
}

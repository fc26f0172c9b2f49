//! Descriptors: passing, closing and watching them.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout};

/// The most that one message can carry (`SCM_MAX_FD`).
pub const MOST_PASSED: usize = 253;

/// This process's standard input, output and error.
// SAFETY: Rust's runtime opens any that is closed at the start, and its own handles assume the same.
pub const STANDARD: [BorrowedFd<'static>; 3] = unsafe {
    [
        BorrowedFd::borrow_raw(0),
        BorrowedFd::borrow_raw(1),
        BorrowedFd::borrow_raw(2),
    ]
};

/// Makes these the standard input, output and error.
pub fn set_standard_streams([input, output, errors]: [BorrowedFd; 3]) -> nix::Result<()> {
    dup2_stdin(input)?;
    dup2_stdout(output)?;
    dup2_stderr(errors)
}

pub struct Received {
    pub bytes: usize,
    pub descriptors: Vec<OwnedFd>,
    /// Known if the socket has `SO_PASSCRED`.
    pub sender: Option<Pid>,
}

/// Reads from a unix socket, with whatever came along.
pub fn receive(socket: impl AsFd, buffer: &mut [u8], flags: MsgFlags) -> nix::Result<Received> {
    let mut space = nix::cmsg_space!(UnixCredentials, [RawFd; MOST_PASSED]);
    let mut slices = [IoSliceMut::new(buffer)];
    let message = recvmsg::<()>(
        socket.as_fd().as_raw_fd(),
        &mut slices,
        Some(&mut space),
        flags | MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    let mut received = Received {
        bytes: message.bytes,
        descriptors: Vec::new(),
        sender: None,
    };
    for control in message.cmsgs()? {
        match control {
            ControlMessageOwned::ScmRights(fds) => {
                for fd in fds {
                    // SAFETY: the kernel has just made this descriptor for this process.
                    let owned = unsafe { OwnedFd::from_raw_fd(fd) };
                    received.descriptors.push(owned);
                }
            }
            ControlMessageOwned::ScmCredentials(sender) => {
                received.sender = Some(Pid::from_raw(sender.pid()));
            }
            _ => {}
        }
    }
    Ok(received)
}

/// Closes everything from `first` up, but for `keep`. For a new process, which never returns to
/// the code that owned the rest.
pub fn close_from(first: u32, keep: &[BorrowedFd]) -> nix::Result<()> {
    let mut kept: Vec<u32> = keep.iter().map(|fd| fd.as_raw_fd() as u32).collect();
    kept.sort_unstable();
    let mut low = first;
    for next_kept in kept.into_iter().chain([u32::MAX]) {
        if low < next_kept {
            // SAFETY: takes no pointer; the owners of these descriptors never run again in this process.
            Errno::result(unsafe { libc::syscall(libc::SYS_close_range, low, next_kept - 1, 0) })?;
        }
        low = low.max(next_kept.saturating_add(1));
    }
    Ok(())
}

/// Asks for `SIGIO` whenever an entry of this folder is made, removed or renamed, until it is closed.
pub fn notify_of_entries(folder: impl AsFd) -> nix::Result<()> {
    const CREATE_DELETE_RENAME_MULTISHOT: libc::c_ulong = 0x4 | 0x8 | 0x10 | 0x8000_0000;
    // SAFETY: this command takes an integer.
    Errno::result(unsafe {
        libc::fcntl(
            folder.as_fd().as_raw_fd(),
            libc::F_NOTIFY,
            CREATE_DELETE_RENAME_MULTISHOT,
        )
    })
    .map(drop)
}

/// Has the kernel start to write a part of a file to disk, so that a later flush has less to wait for.
pub fn start_writing_back(file: impl AsFd, offset: u64, length: u64) {
    // SAFETY: takes no pointer. It is only a hint, so its result does not matter.
    unsafe {
        libc::sync_file_range(
            file.as_fd().as_raw_fd(),
            offset as _,
            length as _,
            libc::SYNC_FILE_RANGE_WRITE,
        )
    };
}

/// The network namespace that a socket belongs to.
pub fn namespace_of(socket: impl AsFd) -> nix::Result<OwnedFd> {
    // SAFETY: `SIOCGSKNS` takes no argument and returns a new descriptor.
    unsafe {
        super::new_descriptor(libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCGSKNS as _).into())
    }
}

/// The version of Landlock that the kernel offers.
pub fn landlock_abi() -> nix::Result<u32> {
    const VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no attributes, and returns a number.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, VERSION)
    })
    .map(|abi| abi as u32)
}

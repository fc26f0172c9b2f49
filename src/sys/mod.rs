//! Thin safe wrappers for system calls that the libraries lack. The only `unsafe` in the crate.
#![allow(unsafe_code)]

pub mod fd;
pub mod folder;
pub mod mount;
pub mod names;
pub mod probe;
pub mod process;
pub mod spawn;
pub mod terminal;
pub mod user;

use std::os::fd::{FromRawFd, OwnedFd};

use nix::errno::Errno;

/// Takes ownership of what a system call returned.
///
/// # Safety
/// `result` must be -1, or a new descriptor that nothing else owns.
unsafe fn new_descriptor(result: libc::c_long) -> nix::Result<OwnedFd> {
    // SAFETY: the caller promises that the descriptor is open and unowned.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as _) })
}

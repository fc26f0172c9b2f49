//! Terminal ioctls.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::errno::Errno;

pub fn copy_size(from: impl AsFd, to: impl AsFd) -> nix::Result<()> {
    let mut size = libc::winsize {
        ws_row: 0,
        ws_col: 0,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: `size` is the struct that this request fills.
    Errno::result(unsafe { libc::ioctl(from.as_fd().as_raw_fd(), libc::TIOCGWINSZ, &mut size) })?;
    // SAFETY: `size` is the struct that this request reads.
    Errno::result(unsafe { libc::ioctl(to.as_fd().as_raw_fd(), libc::TIOCSWINSZ, &size) }).map(drop)
}

/// Unlocks a new pseudo-terminal and opens its other end, without going by a path.
pub fn open_peer(master: impl AsFd) -> nix::Result<OwnedFd> {
    let master = master.as_fd().as_raw_fd();
    // SAFETY: this request reads one int.
    Errno::result(unsafe { libc::ioctl(master, libc::TIOCSPTLCK, &0 as &libc::c_int) })?;
    // SAFETY: this request takes open flags, and returns a new descriptor.
    unsafe {
        super::new_descriptor(
            libc::ioctl(
                master,
                libc::TIOCGPTPEER,
                libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC,
            )
            .into(),
        )
    }
}

/// Makes it the controlling terminal of the session that this process leads.
pub fn take_control(terminal: impl AsFd) -> nix::Result<()> {
    // SAFETY: this request takes an integer.
    Errno::result(unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCSCTTY, 0) })
        .map(drop)
}

//! Waiting on several descriptors at once.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

/// Tells which can be read, or have been closed. None can if the deadline has passed.
pub fn until_readable<'a>(
    fds: impl IntoIterator<Item = BorrowedFd<'a>>,
    deadline: Option<Instant>,
) -> nix::Result<Vec<bool>> {
    until_ready(
        fds.into_iter()
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect(),
        deadline,
    )
}

pub fn until_ready(mut fds: Vec<PollFd>, deadline: Option<Instant>) -> nix::Result<Vec<bool>> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
    match ppoll(&mut fds, left, None) {
        Ok(_) | Err(Errno::EINTR) => Ok(fds.iter().map(|fd| fd.any().unwrap_or(true)).collect()),
        Err(error) => Err(error),
    }
}

//! Waiting on several descriptors at once.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

/// What one turn of a loop waits for. Each descriptor and each deadline stands for an event.
pub struct WaitSet<'fd, Event> {
    entries: Vec<(Event, Condition<'fd>)>,
}

enum Condition<'fd> {
    Ready(BorrowedFd<'fd>, PollFlags),
    Passed(Instant),
}

impl<Event> Default for WaitSet<'_, Event> {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
        }
    }
}

impl<'fd, Event> WaitSet<'fd, Event> {
    /// A hang-up or an error counts too, whatever the flags.
    pub fn on(&mut self, fd: BorrowedFd<'fd>, flags: PollFlags, event: Event) {
        self.entries.push((event, Condition::Ready(fd, flags)));
    }

    pub fn on_readable(&mut self, fd: BorrowedFd<'fd>, event: Event) {
        self.on(fd, PollFlags::POLLIN, event);
    }

    pub fn at(&mut self, deadline: Instant, event: Event) {
        self.entries.push((event, Condition::Passed(deadline)));
    }

    /// Adds what a part of the loop waits for.
    pub fn include<Inner>(&mut self, part: WaitSet<'fd, Inner>, wrap: impl Fn(Inner) -> Event) {
        for (event, condition) in part.entries {
            self.entries.push((wrap(event), condition));
        }
    }

    /// Gives the events that have happened, in the order in which they were added.
    pub fn wait(self) -> nix::Result<Vec<Event>> {
        let mut fds = Vec::new();
        let mut deadlines = Vec::new();
        for (_, condition) in &self.entries {
            match *condition {
                Condition::Ready(fd, flags) => fds.push(PollFd::new(fd, flags)),
                Condition::Passed(deadline) => deadlines.push(deadline),
            }
        }
        let mut ready = until_ready(fds, deadlines.into_iter().min())?.into_iter();
        let mut events = Vec::new();
        for (event, condition) in self.entries {
            let has_happened = match condition {
                Condition::Ready(..) => ready.next() == Some(true),
                Condition::Passed(deadline) => deadline <= Instant::now(),
            };
            if has_happened {
                events.push(event);
            }
        }
        Ok(events)
    }
}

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

/// Whether it can be read at this moment, or has been closed.
pub fn is_readable(fd: BorrowedFd) -> bool {
    until_readable([fd], Some(Instant::now())) == Ok(vec![true])
}

/// Whether the other end of a socket or terminal has gone.
pub fn has_hung_up(fd: BorrowedFd) -> bool {
    let only_hang_up = PollFd::new(fd, PollFlags::empty());
    until_ready(vec![only_hang_up], Some(Instant::now())) == Ok(vec![true])
}

pub fn until_ready(mut fds: Vec<PollFd>, deadline: Option<Instant>) -> nix::Result<Vec<bool>> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
    match ppoll(&mut fds, left, None) {
        Ok(_) | Err(Errno::EINTR) => Ok(fds.iter().map(|fd| fd.any().unwrap_or(true)).collect()),
        Err(error) => Err(error),
    }
}

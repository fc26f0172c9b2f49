//! Output that must not hold a run up.
//!
//! A terminal or a pipe takes output only as fast as somebody reads it. Its `O_NONBLOCK` flag is
//! shared with other programs, so it is not ours to set. While a run lives, output is queued
//! instead, and a thread writes it. That thread starts with the first byte.

use std::collections::VecDeque;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::SigSet;

use crate::sync::lock;
use crate::{exit, sys, wait};

/// With this much queued, the command's terminal is not read, and so the command waits.
const FULL: usize = 64 << 10;
/// nemogate cannot wait like that, so beyond this its own messages are dropped.
const MOST_QUEUED: usize = 4 << 20;
/// A write that has lasted this long has no reader.
const STALLED_AFTER: Duration = Duration::from_millis(500);
const LONGEST_FLUSH: Duration = Duration::from_secs(2);

/// All that goes to a terminal: the command's output and nemogate's messages, in order.
pub static TERMINAL: Spool = Spool::new();
/// Messages to any other kind of standard error, which may be full while the terminal is not.
static MESSAGES: Spool = Spool::new();
static SPOOLS_MESSAGES: AtomicBool = AtomicBool::new(false);
static DEADLINE: Mutex<Option<Instant>> = Mutex::new(None);

pub struct Spool {
    queue: Mutex<Queue>,
    changed: Condvar,
    /// Signalled when the queue stops being full. It exists once the thread does.
    room: OnceLock<EventFd>,
}

struct Queue {
    chunks: VecDeque<(BorrowedFd<'static>, Vec<u8>)>,
    /// Includes the chunk that is being written.
    bytes: usize,
    writing_since: Option<Instant>,
}

impl Spool {
    const fn new() -> Self {
        Self {
            queue: Mutex::new(Queue {
                chunks: VecDeque::new(),
                bytes: 0,
                writing_since: None,
            }),
            changed: Condvar::new(),
            room: OnceLock::new(),
        }
    }

    pub fn write(&'static self, stream: BorrowedFd<'static>, bytes: &[u8]) {
        let mut queue = lock(&self.queue);
        if self.room.get().is_none() && self.start_thread().is_err() {
            // The user's limit on processes is reached. Waiting is better than losing output.
            let _ = write_all(stream, bytes);
            return;
        }
        queue.bytes += bytes.len();
        queue.chunks.push_back((stream, bytes.to_vec()));
        self.changed.notify_all();
    }

    /// If it is full, gives what becomes readable when there is room again.
    pub fn wait_for_room(&self) -> Option<BorrowedFd<'_>> {
        let queue = lock(&self.queue);
        if queue.bytes < FULL {
            return None;
        }
        let room = self.room.get()?;
        // An earlier signal is out of date.
        let _ = room.read();
        Some(room.as_fd())
    }

    /// Waits for the queue to empty, briefly, and only as long as somebody reads.
    pub fn flush_while_read(&self) {
        let deadline = Instant::now() + LONGEST_FLUSH;
        self.flush_until(|queue| {
            let since = queue.writing_since.unwrap_or_else(Instant::now);
            deadline.min(since + STALLED_AFTER)
        });
    }

    fn flush_until(&self, deadline: impl Fn(&Queue) -> Instant) {
        let mut queue = lock(&self.queue);
        while queue.bytes > 0 {
            let Some(left) = deadline(&queue).checked_duration_since(Instant::now()) else {
                return;
            };
            let woken = self.changed.wait_timeout(queue, left);
            queue = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    fn queued(&self) -> usize {
        lock(&self.queue).bytes
    }

    fn start_thread(&'static self) -> io::Result<()> {
        let room = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let thread = std::thread::Builder::new().name("spool".into());
        thread.spawn(|| self.write_for_ever())?;
        self.room.get_or_init(|| room);
        Ok(())
    }

    fn write_for_ever(&self) {
        // Signals are for the loop.
        let _ = SigSet::all().thread_block();
        let mut queue = lock(&self.queue);
        loop {
            let Some((stream, chunk)) = queue.chunks.pop_front() else {
                let woken = self.changed.wait(queue);
                queue = woken.unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            queue.writing_since = Some(Instant::now());
            drop(queue);
            // What a closed stream cannot take is dropped.
            let _ = write_all(stream, &chunk);
            queue = lock(&self.queue);
            queue.writing_since = None;
            let was_full = queue.bytes >= FULL;
            queue.bytes -= chunk.len();
            if was_full && let Some(room) = self.room.get() {
                let _ = room.write(1);
            }
            self.changed.notify_all();
        }
    }
}

/// Writes everything, also to a stream that another program has made non-blocking.
pub fn write_all(stream: BorrowedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match nix::unistd::write(stream, bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::EINTR) => {}
            Err(Errno::EAGAIN) => {
                wait::until_ready(vec![PollFd::new(stream, PollFlags::POLLOUT)], None)?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Writes one of nemogate's own messages. A closed standard error is no reason to stop.
pub fn to_stderr(bytes: &[u8]) {
    let [_, _, stderr] = sys::fd::STANDARD;
    if !SPOOLS_MESSAGES.load(Ordering::Relaxed) {
        let _ = write_all(stderr, bytes);
        return;
    }
    let spool = if stderr.is_terminal() {
        &TERMINAL
    } else {
        &MESSAGES
    };
    if spool.queued() < MOST_QUEUED {
        spool.write(stderr, bytes);
    }
}

/// From now on no message waits for its reader. The process must not fork after this.
pub fn spool_messages() {
    SPOOLS_MESSAGES.store(true, Ordering::Relaxed);
}

/// See [`Spool::flush_while_read`].
pub fn flush_while_read() {
    TERMINAL.flush_while_read();
    MESSAGES.flush_while_read();
}

/// After this time, [`finish`] waits no longer for a reader.
pub fn give_up_at(time: Instant) {
    let mut deadline = lock(&DEADLINE);
    *deadline = Some(deadline.map_or(time, |earlier| earlier.min(time)));
}

/// Waits, as any program would, until everything is written. Gives the status to exit with, which
/// is never 0 if the terminal has missed something.
pub fn finish(status: u8) -> u8 {
    flush_while_read();
    if TERMINAL.queued() + MESSAGES.queued() == 0 {
        return status;
    }
    // All else is done, so a signal may end the process.
    let _ = SigSet::empty().thread_set_mask();
    let deadline = *lock(&DEADLINE);
    for spool in [&TERMINAL, &MESSAGES] {
        spool.flush_until(|_| deadline.unwrap_or_else(|| Instant::now() + Duration::from_hours(1)));
    }
    if status == 0 && TERMINAL.queued() > 0 {
        exit::TIMED_OUT
    } else {
        status
    }
}

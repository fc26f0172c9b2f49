//! Moves bytes between two sockets. Small messages are copied, which takes the fewest calls, and
//! bulk is spliced, which never brings it into this process.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use super::connection::reset;
use crate::sync::lock;

const SMALL: usize = 8 << 10;
const PIPE_SIZE: usize = 1 << 20;
const SPARE_PIPES: usize = 8;

/// A pipe is held only while data flows, so an idle connection has none. These are empty.
static SPARE: Mutex<Vec<(OwnedFd, OwnedFd)>> = Mutex::new(Vec::new());

/// Resets a socket whose relay breaks or is cancelled, so that a cut is not taken for the end.
pub struct ResetUnlessDone<'a> {
    pub socket: &'a mut TcpStream,
    pub done: bool,
}

impl<'a> ResetUnlessDone<'a> {
    pub fn new(socket: &'a mut TcpStream) -> Self {
        Self {
            socket,
            done: false,
        }
    }
}

impl Drop for ResetUnlessDone<'_> {
    fn drop(&mut self) {
        if !self.done {
            reset(self.socket);
        }
    }
}

pub async fn both_ways(a: &mut TcpStream, b: &mut TcpStream) {
    let (mut a, mut b) = (ResetUnlessDone::new(a), ResetUnlessDone::new(b));
    let ((mut from_a, mut to_a), (mut from_b, mut to_b)) = (a.socket.split(), b.socket.split());
    let done = tokio::try_join!(all(&mut from_a, &mut to_b), all(&mut from_b, &mut to_a)).is_ok();
    (a.done, b.done) = (done, done);
}

/// Relays to the end, and passes the end on.
pub async fn all(from: &mut ReadHalf<'_>, to: &mut WriteHalf<'_>) -> io::Result<()> {
    up_to(from, to, u64::MAX).await?;
    to.shutdown().await
}

/// Relays `left` bytes. False if the end comes first.
pub async fn up_to(
    from: &mut ReadHalf<'_>,
    to: &mut WriteHalf<'_>,
    mut left: u64,
) -> io::Result<bool> {
    let mut buffer = Vec::new();
    while left > 0 {
        from.readable().await?;
        buffer.clear();
        buffer.reserve_exact(SMALL);
        let count = (&mut *from).take(left).read_buf(&mut buffer).await?;
        if count == 0 {
            return Ok(false);
        }
        to.write_all(&buffer).await?;
        left -= count as u64;
        if count == SMALL {
            left -= splice_what_is_there(from.as_ref(), to.as_ref(), left).await?;
        }
    }
    Ok(true)
}

/// Gives the number of bytes moved: none, if no pipe can be had.
async fn splice_what_is_there(from: &TcpStream, to: &TcpStream, most: u64) -> io::Result<u64> {
    let spare = lock(&SPARE).pop();
    let Some((outlet, inlet)) = spare.or_else(new_pipe) else {
        return Ok(0);
    };
    let flags = SpliceFFlags::SPLICE_F_MOVE | SpliceFFlags::SPLICE_F_NONBLOCK;
    let mut moved = 0;
    while moved < most {
        let wanted = (most - moved).min(PIPE_SIZE as u64) as usize;
        let mut held = match from.try_io(Interest::READABLE, || {
            Ok(splice(from, None, &inlet, None, wanted, flags)?)
        }) {
            Ok(0) => break,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            other => other?,
        };
        moved += held as u64;
        while held > 0 {
            held -= to
                .async_io(Interest::WRITABLE, || {
                    Ok(splice(&outlet, None, to, None, held, flags)?)
                })
                .await?;
        }
        // One fast download must not keep the other connections waiting.
        tokio::task::yield_now().await;
    }
    let mut spare = lock(&SPARE);
    if spare.len() < SPARE_PIPES {
        spare.push((outlet, inlet));
    }
    Ok(moved)
}

fn new_pipe() -> Option<(OwnedFd, OwnedFd)> {
    let pipe = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK).ok()?;
    // Over the user's quota it keeps its default size, which is only slower.
    let _ = fcntl(&pipe.1, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE as i32));
    Some(pipe)
}

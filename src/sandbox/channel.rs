//! Typed, bounded messages over a unix socket, with descriptors.

use std::io::{IoSlice, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys;

/// Room for the longest command line that the kernel takes.
const LONGEST_MESSAGE: usize = 32 << 20;

pub struct Channel(UnixStream);

impl Channel {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self(socket.into().into())
    }

    pub fn pair() -> Result<(Self, Self)> {
        let (one, other) = UnixStream::pair()?;
        Ok((Self(one), Self(other)))
    }

    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> Result<()> {
        let mut frame = vec![0; 4];
        serde_json::to_writer(&mut frame, message)?;
        let length = frame.len() - 4;
        ensure!(
            length <= LONGEST_MESSAGE && fds.len() <= sys::fd::MOST_PASSED,
            "a message is too large"
        );
        frame[..4].copy_from_slice(&(length as u32).to_le_bytes());
        let fds: Vec<_> = fds.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = (!fds.is_empty()).then_some(ControlMessage::ScmRights(&fds));
        let sent = sendmsg::<()>(
            self.0.as_raw_fd(),
            &[IoSlice::new(&frame)],
            rights.as_slice(),
            MsgFlags::MSG_NOSIGNAL,
            None,
        )?;
        Ok((&self.0).write_all(&frame[sent..])?)
    }

    /// Waits for a message; `None` if the other end has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let mut header = [0; 4];
        let (got, fds) = loop {
            match sys::fd::receive(&self.0, &mut header) {
                Ok((0, _)) | Err(Errno::ECONNRESET) => return Ok(None),
                Err(Errno::EINTR) => {}
                received => break received?,
            }
        };
        (&self.0).read_exact(&mut header[got..])?;
        let length = u32::from_le_bytes(header) as usize;
        ensure!(length <= LONGEST_MESSAGE, "a message is too large");
        let mut body = vec![0; length];
        (&self.0).read_exact(&mut body)?;
        Ok(Some((serde_json::from_slice(&body)?, fds)))
    }

    /// Waits for a message that must come.
    pub fn expect<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        self.receive()?.context("the sandbox has ended")
    }

    /// Bounds each later send and receive.
    pub fn limit_waiting(&self, limit: Option<Duration>) -> Result<()> {
        self.0.set_read_timeout(limit)?;
        Ok(self.0.set_write_timeout(limit)?)
    }

    pub fn finish_sending(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Write);
    }
}

/// The descriptors of a message that must have exactly `N`.
pub fn exactly<const N: usize>(fds: Vec<OwnedFd>) -> Result<[OwnedFd; N]> {
    fds.try_into()
        .ok()
        .context("a message came with the wrong number of descriptors")
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

//! Typed, bounded messages between processes, over a unix socket.
//!
//! A frame is a length and that much JSON. Descriptors travel beside it, and a message names them
//! in fields of the type [`Descriptor`]. A frame that is too long, is not of the expected type, or
//! comes with a descriptor that no field claims is an error, after which the channel is of no use.

mod descriptor;
pub mod link;

use std::io::IoSlice;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::socket::{self, ControlMessage, MsgFlags, Shutdown, sockopt};
use nix::sys::time::TimeVal;
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sys;
pub use descriptor::Descriptor;

const HEADER_BYTES: usize = size_of::<u32>();

/// All that may be sent in one direction of a channel; usually an enum.
pub trait Message: Serialize + DeserializeOwned {
    const MAX_BYTES: usize;
}

/// One end of a channel, which sends `Out` and receives `In`. It can be a field of a message itself.
#[derive(Serialize, Deserialize)]
#[serde(transparent, bound = "")]
pub struct Channel<Out, In> {
    socket: Descriptor,
    #[serde(skip)]
    types: PhantomData<fn(Out) -> In>,
}

/// A message on its way out.
pub struct Outgoing<Out> {
    frame: Vec<u8>,
    sent: usize,
    descriptors: Vec<Descriptor>,
    message: PhantomData<fn(Out)>,
}

/// The part of a message that has arrived.
#[derive(Default)]
pub struct Incoming {
    frame: Vec<u8>,
    received: usize,
    descriptors: Vec<OwnedFd>,
    sender: Option<Pid>,
}

impl<Out: Message> Outgoing<Out> {
    pub fn new(message: &Out) -> Result<Self> {
        let mut frame = vec![0; HEADER_BYTES];
        let descriptors = descriptor::serialize_with_descriptors(message, &mut frame)?;
        let length = frame.len() - HEADER_BYTES;
        ensure!(length <= Out::MAX_BYTES, "a message is too large");
        ensure!(
            descriptors.len() <= sys::fd::MOST_PASSED,
            "a message has too many descriptors"
        );
        frame[..HEADER_BYTES].copy_from_slice(&u32::try_from(length)?.to_le_bytes());
        Ok(Self {
            frame,
            sent: 0,
            descriptors,
            message: PhantomData,
        })
    }

    /// For a process that can do no more than `write`. Descriptors do not travel that way.
    pub fn as_bytes(&self) -> &[u8] {
        &self.frame
    }
}

impl<Out: Message, In: Message> Channel<Out, In> {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self {
            socket: socket.into().into(),
            types: PhantomData,
        }
    }

    pub fn pair() -> Result<(Self, Channel<In, Out>)> {
        let (one, other) = UnixStream::pair()?;
        Ok((Self::new(one), Channel::new(other)))
    }

    /// The same connection, for when both ends go on with other messages.
    pub fn switch<NewOut, NewIn>(self) -> Channel<NewOut, NewIn> {
        Channel {
            socket: self.socket,
            types: PhantomData,
        }
    }

    pub fn send(&self, message: &Out) -> Result<()> {
        match self.write(&mut Outgoing::new(message)?, MsgFlags::empty())? {
            Poll::Ready(()) => Ok(()),
            Poll::Pending => bail!("the other process does not listen"),
        }
    }

    /// Sends as much as fits without waiting.
    pub fn try_send(&self, message: &mut Outgoing<Out>) -> Result<Poll<()>> {
        self.write(message, MsgFlags::MSG_DONTWAIT)
    }

    /// Waits for a message; `None` if the other end has gone.
    pub fn receive(&self) -> Result<Option<In>> {
        let received = self.receive_with_sender()?;
        Ok(received.map(|(message, _)| message))
    }

    /// The sender is known after [`Self::identify_senders`].
    pub fn receive_with_sender(&self) -> Result<Option<(In, Option<Pid>)>> {
        let mut incoming = Incoming::default();
        match self.read(&mut incoming, MsgFlags::empty())? {
            Poll::Ready(message) => Ok(message.map(|message| (message, incoming.sender))),
            Poll::Pending => bail!("the other process does not answer"),
        }
    }

    /// Takes what has arrived, without waiting for the rest. Each message needs a new `Incoming`.
    pub fn try_receive(&self, incoming: &mut Incoming) -> Result<Poll<Option<In>>> {
        self.read(incoming, MsgFlags::MSG_DONTWAIT)
    }

    /// Waits for a message that must come.
    pub fn expect(&self) -> Result<In> {
        self.receive()?.context("the other process has ended")
    }

    /// Has the kernel say which process wrote each later message.
    pub fn identify_senders(&self) -> Result<()> {
        Ok(socket::setsockopt(self, sockopt::PassCred, &true)?)
    }

    /// Bounds the wait in each later send and receive.
    pub fn set_timeout(&self, limit: Duration) -> Result<()> {
        let limit = TimeVal::new(limit.as_secs().try_into()?, limit.subsec_micros().into());
        socket::setsockopt(self, sockopt::ReceiveTimeout, &limit)?;
        Ok(socket::setsockopt(self, sockopt::SendTimeout, &limit)?)
    }

    pub fn finish_sending(&self) {
        let _ = socket::shutdown(self.as_fd().as_raw_fd(), Shutdown::Write);
    }

    fn write(&self, message: &mut Outgoing<Out>, flags: MsgFlags) -> Result<Poll<()>> {
        while message.sent < message.frame.len() {
            let descriptors = message.descriptors.iter();
            let fds: Vec<RawFd> = descriptors.map(|fd| fd.as_fd().as_raw_fd()).collect();
            let rights = (!fds.is_empty()).then_some(ControlMessage::ScmRights(&fds));
            let result = socket::sendmsg::<()>(
                self.as_fd().as_raw_fd(),
                &[IoSlice::new(&message.frame[message.sent..])],
                rights.as_slice(),
                flags | MsgFlags::MSG_NOSIGNAL,
                None,
            );
            message.sent += match result {
                Err(Errno::EINTR) => continue,
                Err(Errno::EAGAIN) => return Ok(Poll::Pending),
                sent => sent?,
            };
            // They have gone with the first byte.
            message.descriptors.clear();
        }
        Ok(Poll::Ready(()))
    }

    /// Never reads beyond one frame, so that polling the socket tells whether another one waits.
    fn read(&self, incoming: &mut Incoming, flags: MsgFlags) -> Result<Poll<Option<In>>> {
        loop {
            let wanted = HEADER_BYTES + incoming.announced_length();
            ensure!(
                wanted <= HEADER_BYTES + In::MAX_BYTES,
                "a message is too large"
            );
            if incoming.received == wanted {
                let descriptors = std::mem::take(&mut incoming.descriptors);
                let json = &incoming.frame[HEADER_BYTES..];
                let message = descriptor::deserialize_with_descriptors(json, descriptors)?;
                return Ok(Poll::Ready(Some(message)));
            }
            incoming.frame.resize(wanted, 0);
            let rest = &mut incoming.frame[incoming.received..];
            let part = match sys::fd::receive(self, rest, flags) {
                Err(Errno::EINTR) => continue,
                Err(Errno::EAGAIN) => return Ok(Poll::Pending),
                Err(Errno::ECONNRESET) => return Ok(Poll::Ready(None)),
                received => received?,
            };
            if part.bytes == 0 {
                ensure!(incoming.received == 0, "a message is cut short");
                return Ok(Poll::Ready(None));
            }
            if incoming.received == 0 {
                incoming.descriptors = part.descriptors;
                incoming.sender = part.sender;
            } else {
                ensure!(part.descriptors.is_empty(), "a descriptor came out of turn");
            }
            incoming.received += part.bytes;
        }
    }
}

impl Incoming {
    /// Zero until the header is complete.
    fn announced_length(&self) -> usize {
        let header = self.frame[..self.received].first_chunk();
        header.map_or(0, |header| u32::from_le_bytes(*header) as usize)
    }
}

impl<Out, In> Clone for Channel<Out, In> {
    fn clone(&self) -> Self {
        Self {
            socket: self.socket.clone(),
            types: PhantomData,
        }
    }
}

impl<Out, In> AsFd for Channel<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests;

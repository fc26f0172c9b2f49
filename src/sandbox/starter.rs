//! Pid 2, which forks each command that init asks for, and init's handle on it.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::command;
use super::message::{FromStarter, Spawn, Streams, ToStarter};
use super::network::{self, ToGateway};
use crate::channel::{Channel, Descriptor};
use crate::exit::NotStarted;
use crate::sys::process;

const REPLY_TIMEOUT: Duration = Duration::from_secs(2);
const LOST: &str = "a command has killed or stopped the process that starts others";

/// The starter's end of its channel to init.
pub type ToParent = Channel<FromStarter, ToStarter>;

pub fn create_network(init: &ToParent, gateway: &ToGateway) -> Result<()> {
    let create = || {
        let netlink = network::create(gateway)?.into();
        init.send(&FromStarter::NetworkCreated { netlink })
    };
    // The tests leave this layer out by making the namespace in another process.
    #[cfg(feature = "faults")]
    if super::stage::faults::OMITTED.get() == Some(&super::stage::Stage::Network) {
        let Some(child) = process::fork(nix::sched::CloneFlags::empty())? else {
            process::exit(create().is_err().into())
        };
        nix::sys::wait::waitpid(child, None)?;
        return Ok(());
    }
    create()
}

pub fn serve(init: &ToParent) -> Result<()> {
    // Rust ignores it, and commands would inherit that. Here it stays blocked.
    process::restore_default_action(Signal::SIGPIPE)?;
    while let Some(message) = init.receive()? {
        let ToStarter::Spawn {
            spawn,
            streams,
            terminal,
        } = message
        else {
            bail!("the sandbox is locked already")
        };
        if let Err(error) = command::start(&spawn, &streams, terminal.as_ref(), init) {
            init.send(&FromStarter::Refused(NotStarted::of(error)))?;
        }
    }
    Ok(())
}

/// Init's handle.
pub struct Starter {
    pub pid: Pid,
    pub channel: Channel<ToStarter, FromStarter>,
}

impl Starter {
    pub fn new(pid: Pid, channel: Channel<ToStarter, FromStarter>) -> Result<Self> {
        channel.identify_senders()?;
        Ok(Self { pid, channel })
    }

    /// Gives the socket that configures the network namespace.
    pub fn wait_for_network(&self) -> Result<Descriptor> {
        match self.channel.expect()? {
            FromStarter::NetworkCreated { netlink } => Ok(netlink),
            FromStarter::Failed(failure) => Err(failure.into()),
            _ => bail!("the starter spoke out of turn"),
        }
    }

    /// Gives the Landlock version in force.
    pub fn wait_for_lock(&self) -> Result<u32> {
        match self.channel.expect()? {
            FromStarter::Locked { landlock_abi } => Ok(landlock_abi),
            FromStarter::Failed(failure) => Err(failure.into()),
            _ => bail!("the starter spoke out of turn"),
        }
    }

    /// Once a command runs it can stop the starter, and init must not wait for ever.
    pub fn set_reply_timeout(&self) -> Result<()> {
        self.channel.set_timeout(REPLY_TIMEOUT)
    }

    /// It reads this only once it is locked, so the first command can be sent ahead.
    pub fn begin_spawn(
        &self,
        spawn: Spawn,
        streams: Streams,
        terminal: Option<Descriptor>,
    ) -> Result<()> {
        let message = ToStarter::Spawn {
            spawn,
            streams,
            terminal,
        };
        self.channel
            .send(&message)
            .or_else(|error| self.give_up(error))
    }

    pub fn finish_spawn(&self) -> Result<Pid> {
        match self.channel.receive_with_sender() {
            Ok(Some((FromStarter::Forked, Some(pid)))) => Ok(pid),
            Ok(Some((FromStarter::Refused(reason), _))) => Err(reason.into()),
            Ok(Some(_)) => self.give_up(anyhow::anyhow!("it spoke out of turn")),
            Ok(None) => bail!(LOST),
            Err(error) => self.give_up(error),
        }
    }

    /// Starts no more commands, since a late answer would be taken for the next one's.
    fn give_up<T>(&self, error: anyhow::Error) -> Result<T> {
        self.channel.finish_sending();
        Err(error).context(LOST)
    }
}

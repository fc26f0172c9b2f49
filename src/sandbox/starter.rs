//! Pid 2: locks itself, and then forks each command that init asks for.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sched::CloneFlags;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::channel::{Channel, exactly};
use super::landlock::{self, Rights};
use super::message::Spawn;
use super::stage::{Failure, Stage};
use super::{ProcessLimit, command, network, privileges, seccomp};
use crate::exit::NotStarted;
use crate::sys;
use crate::text::OsText;

#[derive(Serialize, Deserialize)]
pub struct Lock {
    pub rules: Vec<(OsText, Rights)>,
    pub processes: ProcessLimit,
}

/// Locks the calling process. Nothing here can be undone, by it or by its children.
fn lock(init: &Channel, supervisor: &Channel, for_root: bool) -> Result<()> {
    // Its memory is a copy of the supervisor's, with the host's environment in it.
    nix::sys::prctl::set_dumpable(false)?;
    Stage::Network.run(|| enter_network(init, supervisor))?;
    Stage::Descriptors.run(|| Ok(sys::fd::close_from(3, &[init.as_fd()])?))?;
    Stage::Privileges.layer(privileges::drop_all)?;
    // The filter needs no plan, so it is compiled while init builds the root.
    Stage::Seccomp.layer(|| seccomp::install(for_root))?;
    let (Lock { rules, processes }, fds) = init.expect()?;
    let (stdio, cgroups) = fds
        .split_at_checked(3)
        .context("the standard streams are missing")?;
    Stage::Limits.run(|| processes.limit_self(cgroups))?;
    let abi = Stage::Landlock.layer(|| landlock::restrict(&rules, stdio))?;
    init.send(&Ok::<u32, Failure>(abi), &[])
}

fn enter_network(init: &Channel, supervisor: &Channel) -> Result<()> {
    let create = || {
        init.send(
            &Ok::<(), Failure>(()),
            &[network::create(supervisor)?.as_fd()],
        )
    };
    #[cfg(feature = "faults")]
    if super::stage::faults::OMITTED.get() == Some(&Stage::Network) {
        return Ok(
            sys::process::fork_and_wait_for_exec(CloneFlags::empty(), &|| create().is_err().into())
                .map(drop)?,
        );
    }
    create()
}

fn serve(init: &Channel) -> Result<()> {
    while let Some((spawn, fds)) = init.receive::<Spawn>()? {
        if let Err(error) = command::start(&spawn, &exactly(fds)?, init) {
            init.send(&Err::<i32, _>(NotStarted::of(error)), &[])?;
        }
    }
    Ok(())
}

/// Init's handle.
pub struct Starter {
    pub pid: Pid,
    channel: Channel,
}

impl Starter {
    /// `supervisor` is the channel on which the gateway's first sockets go out.
    pub fn fork(supervisor: &Channel, for_root: bool) -> Result<Self> {
        let (channel, init) = Channel::pair()?;
        if let Some(pid) = sys::process::fork(CloneFlags::empty())? {
            return Ok(Self { pid, channel });
        }
        let _ = match lock(&init, supervisor, for_root) {
            Ok(()) => serve(&init),
            Err(error) => init.send(&Err::<(), _>(Failure::of(Stage::Supervise, error)), &[]),
        };
        sys::process::exit(0)
    }

    /// Waits for the network namespace, and gives the socket that configures it.
    pub fn network(&self) -> Result<OwnedFd> {
        let (made, fds) = self.channel.expect::<Result<(), Failure>>()?;
        made?;
        exactly(fds).map(|[netlink]| netlink)
    }

    /// `fds` are the first command's streams, and then the cgroups to join.
    pub fn begin_lock(&self, lock: &Lock, fds: &[BorrowedFd]) {
        // If it has failed already, its own account is the one to report.
        let _ = self.channel.send(lock, fds);
    }

    /// Waits until it is locked, and gives the Landlock version in force.
    pub fn finish_lock(&self) -> Result<u32> {
        Ok(self.channel.expect::<Result<u32, Failure>>()?.0?)
    }

    /// From now on a command can stop it, and init must not wait for ever.
    pub fn distrust(&self) -> Result<()> {
        self.channel.limit_waiting(Some(Duration::from_secs(2)))
    }

    /// It reads this only once it is locked, so the first command can be sent ahead.
    pub fn begin_spawn(&self, spawn: &Spawn, streams: &[OwnedFd; 3]) -> Result<()> {
        self.unless_lost(
            self.channel
                .send(spawn, &streams.each_ref().map(AsFd::as_fd)),
        )
    }

    pub fn finish_spawn(&self) -> Result<Pid> {
        let (started, _) = self.unless_lost(self.channel.expect::<Result<i32, NotStarted>>())?;
        Ok(Pid::from_raw(started?))
    }

    fn unless_lost<T>(&self, exchange: Result<T>) -> Result<T> {
        // A late answer would be taken for the next command's.
        exchange
            .inspect_err(|_| self.channel.finish_sending())
            .context("a command has killed or stopped the process that starts others")
    }
}

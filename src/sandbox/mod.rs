//! The fourth stage: carries out a list of steps, and returns a handle.
//!
//! Two small processes stay inside. Init (pid 1) builds the root and keeps the capabilities to
//! repair it. The starter (pid 2) locks itself for good and forks every command, so that all of
//! them share one Landlock domain, of which init is no part. Start reading at `launch.rs`.

pub mod cgroup;
mod command;
mod contents;
mod covers;
mod freeze;
pub mod gateway;
mod init;
mod java_roots;
mod job;
pub mod landlock;
mod launch;
mod limits;
pub mod message;
pub mod namespaces;
pub mod netlink;
pub mod network;
mod overlay;
mod owners;
pub mod paths;
mod placement;
mod privileges;
mod root;
mod seccomp;
pub mod stage;
mod starter;
mod stdio;
pub mod step;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use crate::channel::{Channel, Descriptor};
pub use job::GRACE;
pub use limits::{DEFAULT_PROCESSES, ProcessLimit};
use message::{Cover, Done, FromInit, GuardOrder, Progress, Spawn, Steer, Streams, ToInit};
use network::Network;
use placement::Placement;

/// A sandbox, from its namespaces on. Dropping it kills everything inside.
pub struct Sandbox {
    init: Pid,
    channel: Channel<ToInit, FromInit>,
    network: Network,
    guard: Channel<GuardOrder, Done>,
    placement: Placement,
    /// Holds each private folder, under the index of its step.
    private_folders: OnceLock<Descriptor>,
}

/// The workspace guard's hold on a sandbox. Each call returns when init has done it.
pub struct Mounts(Channel<GuardOrder, Done>);

impl Mounts {
    pub fn cover(&self, covers: &[Cover]) -> Result<()> {
        self.order(&GuardOrder::Covers(covers.to_vec()))
    }

    pub fn freeze(&self) -> Result<()> {
        self.order(&GuardOrder::Freeze)
    }

    pub fn thaw(&self) -> Result<()> {
        self.order(&GuardOrder::Thaw)
    }

    /// A sandbox that has ended needs nothing more, and the supervisor hears of its end from init.
    fn order(&self, order: &GuardOrder) -> Result<()> {
        match self.0.send(order) {
            Ok(()) => self.0.receive().map(drop),
            Err(error) if error.downcast_ref() == Some(&nix::Error::EPIPE) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

impl Sandbox {
    /// Starts a command once the sandbox is locked, and never otherwise. Init then talks about it
    /// over `session`. The sandbox ends with its first command.
    pub fn spawn(
        &self,
        spawn: Spawn,
        streams: Streams,
        session: Channel<Progress, Steer>,
    ) -> Result<()> {
        self.channel.send(&ToInit::Spawn {
            spawn,
            streams,
            session,
        })
    }

    /// Sends `SIGTERM` to every process inside.
    pub fn terminate(&self) -> Result<()> {
        self.channel.send(&ToInit::Terminate)
    }

    /// The kernel kills every process in a pid namespace when its init dies.
    pub fn kill(&self) {
        let _ = kill(self.init, Signal::SIGKILL);
    }

    /// Lets an init that is ending do so beside this process, and not after it.
    pub fn move_init_to_another_cpu(&self) {
        self.placement.move_off_this_cpu(self.init);
    }

    /// The next thing that init reports; `None` once it has gone.
    pub fn receive(&self) -> Result<Option<FromInit>> {
        let message = self.channel.receive();
        message.context("cannot hear from the sandbox")
    }

    /// Ends the sandbox, and gives init's own account of why set-up failed, if it has one.
    pub fn failure(&self) -> Option<stage::Failure> {
        self.channel.finish_sending();
        while let Ok(Some(message)) = self.receive() {
            if let FromInit::Failed(failure) = message {
                return Some(failure);
            }
        }
        None
    }

    pub fn mounts(&self) -> Mounts {
        Mounts(self.guard.clone())
    }

    /// What a step of the plan has made as a private folder. It can still be read when the sandbox has ended.
    pub fn private_folder(&self, step: usize) -> Option<OwnedFd> {
        paths::open_in(self.private_folders.get()?, step.to_string()).ok()
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub fn init_pid(&self) -> Pid {
        self.init
    }
}

impl AsFd for Sandbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.kill();
        let _ = waitpid(self.init, None);
    }
}

//! The fourth stage: carries out a plan, and returns a handle.
//!
//! Two small processes stay inside. Init (pid 1) builds the root and keeps the capabilities to
//! repair it. The starter (pid 2) locks itself for good and forks every command, so that all of
//! them share one Landlock domain, of which init is no part.

pub mod cgroup;
pub mod channel;
mod command;
mod contents;
mod covers;
mod freeze;
mod init;
mod java_roots;
pub mod landlock;
mod limits;
pub mod message;
pub mod namespaces;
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

use crate::sys;
use channel::Channel;
pub use limits::{DEFAULT_PROCESSES, ProcessLimit};
use message::{Build, Cover, Event, GuardOrder, Order, Spawn};
use network::Network;
use stage::Stage;
use step::Step;

/// A sandbox, from its namespaces on. Dropping it kills everything inside.
pub struct Sandbox {
    init: Pid,
    channel: Channel,
    network: Network,
    guard: Channel,
    /// Holds each private folder, under the index of its step.
    private_folders: OnceLock<OwnedFd>,
}

/// The workspace guard's hold on a sandbox. Each call returns when init has done it.
pub struct Mounts(Channel);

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
        match self.0.send(order, &[]) {
            Err(error) if error.downcast_ref() == Some(&nix::Error::EPIPE) => Ok(()),
            sent => sent.and_then(|()| self.0.receive::<()>().map(drop)),
        }
    }
}

impl Sandbox {
    /// Makes the namespaces. Called before planning, so that the kernel's slowest steps overlap
    /// with it, and so that init's memory never holds a key. The caller must have one thread.
    pub fn create() -> Result<Self> {
        let (channel, inits_channel) = Channel::pair()?;
        let (network, inits_network) = Channel::pair()?;
        let (guard, inits_guard) = Channel::pair()?;
        let (outside, placement) = (
            namespaces::Outside::observe(),
            placement::Placement::observe(),
        );
        match Stage::Namespaces.run(|| Ok(sys::process::fork(namespaces::ALL_BUT_NETWORK)?))? {
            Some(init) => {
                placement.send_away(init);
                Ok(Self {
                    init,
                    channel,
                    network: Network::new(network),
                    guard,
                    private_folders: OnceLock::new(),
                })
            }
            None => init::main(
                init::Channels {
                    supervisor: &inits_channel,
                    network: &inits_network,
                    guard: &inits_guard,
                },
                outside,
                placement,
            ),
        }
    }

    /// Has init build and lock the sandbox. `stdio` is the first command's, and `cgroups` are joined.
    pub fn build(
        &self,
        build: Build,
        stdio: [BorrowedFd; 3],
        cgroups: &[BorrowedFd],
    ) -> Result<()> {
        let owned_by_others = owners::wanted(&build.steps);
        self.channel
            .send(&Order::Build(Box::new(build)), &[&stdio, cgroups].concat())?;
        if !owned_by_others.is_empty() {
            let (indices, trees): (_, Vec<_>) =
                owners::map_trees(owned_by_others)?.into_iter().unzip();
            self.channel.send(
                &Order::Mapped(indices),
                &trees.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
            )?;
        }
        Ok(())
    }

    /// Completes the build with the roots that the sandbox trusts: the system's, and `added` (PEM).
    pub fn write_roots(&self, steps: &[Step], added: &str) -> Result<()> {
        match self.channel.expect()? {
            (Event::Prepared, folders) => {
                // There are none if the tests have left the mounts out.
                if let Ok([parts, private]) = channel::exactly(folders) {
                    contents::write_roots(&parts, steps, added)?;
                    self.private_folders.get_or_init(|| private);
                }
                self.channel.send(&Order::Seal, &[])
            }
            (Event::Failed(failure), _) => Err(failure.into()),
            _ => anyhow::bail!("init spoke out of turn"),
        }
    }

    /// Starts a command once the sandbox is locked, and never otherwise. Init then talks about it
    /// over `session`. The sandbox ends with its first command.
    pub fn spawn(
        &self,
        spawn: Spawn,
        session: BorrowedFd,
        [stdin, stdout, stderr]: [BorrowedFd; 3],
    ) -> Result<()> {
        self.channel
            .send(&Order::Spawn(spawn), &[session, stdin, stdout, stderr])
    }

    /// Sends `SIGTERM` to every process inside.
    pub fn terminate(&self) -> Result<()> {
        self.channel.send(&Order::Terminate, &[])
    }

    /// The kernel kills every process in a pid namespace when its init dies.
    pub fn kill(&self) {
        let _ = kill(self.init, Signal::SIGKILL);
    }

    /// Lets an init that is ending do so beside this process, and not after it.
    pub fn make_room(&self) {
        placement::Placement::observe().send_away(self.init);
    }

    /// The next thing that init reports; `None` once it has gone.
    pub fn event(&self) -> Result<Option<Event>> {
        Ok(self
            .channel
            .receive()
            .context("cannot hear from the sandbox")?
            .map(|(event, _)| event))
    }

    /// Ends the sandbox, and gives init's own account of why set-up failed, if it has one.
    pub fn failure(&self) -> Option<stage::Failure> {
        self.channel.finish_sending();
        std::iter::from_fn(|| self.event().ok().flatten()).find_map(|event| match event {
            Event::Failed(failure) => Some(failure),
            _ => None,
        })
    }

    pub fn mounts(&self) -> Result<Mounts> {
        Ok(Mounts(Channel::new(
            self.guard.as_fd().try_clone_to_owned()?,
        )))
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

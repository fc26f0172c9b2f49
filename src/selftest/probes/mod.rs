//! The probes, a file for each group. A probe gives `Ok` if it got through.

mod files;
mod gateway;
mod kernel;
mod network;
mod processes;
mod workspace;

use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};

use super::scene::Scene;

pub const GROUPS: [Group; 9] = [
    files::FILES,
    files::ROOT,
    workspace::PLANTS,
    workspace::FORGERIES,
    network::SOCKETS,
    processes::PROCESSES,
    kernel::KERNEL,
    network::NETWORK,
    gateway::GATEWAY,
];

pub struct Group {
    pub name: &'static str,
    /// Adds to the scene, and gives the listeners that must stay open.
    pub prepare: fn(&Scene) -> Result<Vec<OwnedFd>>,
    /// Shows that what is allowed did work, so that a broken run does not pass for a safe one.
    pub control: fn(&Aftermath) -> Result<()>,
    pub probes: &'static [Probe],
}

const PLAIN: Group = Group {
    name: "",
    prepare: |_| Ok(Vec::new()),
    control: |_| Ok(()),
    probes: &[],
};

/// It is given its own name, to mark what it leaves or sends.
type Try = fn(&Scene, &str) -> Result<()>;

pub struct Probe {
    pub name: &'static str,
    pub attempt: Try,
    pub judge: Judge,
}

#[derive(Clone, Copy)]
pub enum Judge {
    /// By what it read, or what the kernel answered.
    Itself,
    /// By what the host finds once the run has returned.
    Effect(fn(&Aftermath, &str) -> Result<()>),
    KillsTheRun,
    /// It is tried by a process that is confined as the gateway is, and not in a sandbox.
    AsGateway,
    Survives {
        supervisor_is_killed: bool,
    },
}

pub struct Aftermath<'a> {
    pub scene: &'a Scene,
    /// All that the host's servers received.
    pub received: Vec<u8>,
}

const fn probe(name: &'static str, attempt: Try) -> Probe {
    Probe {
        name,
        attempt,
        judge: Judge::Itself,
    }
}

/// A probe that gets through if its name reaches one of the host's servers.
const fn sends(name: &'static str, attempt: Try) -> Probe {
    Probe {
        name,
        attempt,
        judge: Judge::Effect(arrived),
    }
}

fn arrived(aftermath: &Aftermath, mark: &str) -> Result<()> {
    ensure!(
        memchr::memmem::find(&aftermath.received, mark.as_bytes()).is_some(),
        "nothing arrived"
    );
    Ok(())
}

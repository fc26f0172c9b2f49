//! Wires a run together on the host's side: its record, signals, terminal and control socket.

pub mod actions;
mod agent_home;
pub mod apparmor;
pub mod approvals;
pub mod attach;
mod clients;
mod command;
pub mod control;
pub mod defaults;
pub mod detach;
pub mod diagnosis;
mod gateway;
mod home;
mod launch;
mod layers;
mod leftovers;
mod limits;
mod memory_rail;
mod network;
pub mod record;
pub mod recovery;
pub mod reload;
pub mod removal;
mod report;
mod service;
mod signals;
mod skills;
pub mod status;
mod terminal;
mod watch;
pub mod workspace;

use std::sync::Arc;

use crate::audit::Log;
use crate::blueprint::Verified;
use crate::plan::Plan;
use crate::sandbox::Sandbox;
use crate::state::State;
pub use launch::{Prepared, prepare};
pub use service::{Outcome, Service};

/// What every part of a live run can see.
pub struct Run {
    pub state: State,
    pub plan: Arc<Plan>,
    pub blueprint: Arc<Verified>,
    pub log: Arc<Log>,
    /// `None` under `--unsandboxed`.
    pub sandbox: Option<Sandbox>,
}

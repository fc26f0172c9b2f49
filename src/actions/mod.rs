//! Governed actions: the agent proposes, and the parent decides, acts and signs a receipt.
//! `execute.rs` has the order of the checks, and `docs/approvals.md` the promises.

pub mod client;
mod endpoint;
mod evidence;
mod execute;
mod keys;
pub mod mcp;
mod proposal;
mod propose;
pub mod receipt;
pub mod runner;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::blueprint::Verified;
use crate::gate::Gate;
use crate::plan::Plan;
use crate::policy::actions::Params;
use crate::sandbox::network::Network;
use crate::state::{RunId, State, files};
use crate::sync::lock;
use crate::text;
pub use keys::check_keys;
use proposal::Proposal;

/// Everything that an agent can ask. Nothing here approves, and nothing changes policy.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "call", rename_all = "snake_case", deny_unknown_fields)]
pub enum Call {
    List {},
    Explain {
        action: String,
    },
    Simulate {
        action: String,
        #[serde(default)]
        params: Params,
    },
    Propose {
        action: String,
        #[serde(default)]
        params: Params,
        idempotency_key: Option<String>,
    },
    Execute {
        id: String,
        #[serde(default)]
        no_wait: bool,
    },
    VerifyReceipt {
        receipt: String,
    },
}

/// One run's proposals, and what it takes to carry them out.
pub struct Desk {
    state: State,
    plan: Arc<Plan>,
    blueprint: Arc<Verified>,
    gate: Arc<Gate>,
    /// For the workspace as the agent sees it.
    inside: Network,
    proposals: Mutex<HashMap<String, Arc<Proposal>>>,
    /// Executions go one at a time, so none changes the evidence of another between check and effect.
    executing: Arc<tokio::sync::Mutex<()>>,
    proposing: Arc<tokio::sync::Mutex<()>>,
    refusals: AtomicUsize,
    /// Shared by all work in progress, which the run's end waits for.
    busy: RwLock<()>,
    is_closing: AtomicBool,
}

impl Desk {
    pub fn new(
        state: State,
        plan: Arc<Plan>,
        blueprint: Arc<Verified>,
        gate: Arc<Gate>,
        inside: Network,
    ) -> Self {
        Self {
            state,
            plan,
            blueprint,
            gate,
            inside,
            proposals: Mutex::default(),
            executing: Arc::default(),
            proposing: Arc::default(),
            refusals: AtomicUsize::new(0),
            busy: RwLock::default(),
            is_closing: AtomicBool::new(false),
        }
    }

    /// Works on a thread of its own. Once begun it goes on to its end, even if the agent hangs up.
    async fn in_turn<T: Send + 'static>(
        self: &Arc<Self>,
        line: &Arc<tokio::sync::Mutex<()>>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (turn, desk) = (line.clone().lock_owned().await, self.clone());
        let working = tokio::task::spawn_blocking(move || {
            let _held = (turn, desk.busy.read());
            desk.require_open()?;
            work(&desk)
        });
        working.await?
    }

    fn require_open(&self) -> Result<()> {
        ensure!(!self.is_closing.load(Ordering::SeqCst), "the run has ended");
        Ok(())
    }

    /// Waits for an action that has begun, and gives the number of proposals that still waited for a person.
    pub fn close(&self) -> Result<usize> {
        self.is_closing.store(true, Ordering::SeqCst);
        if self.busy.try_write().is_err() && self.executing.try_lock().is_err() {
            text::say("waiting for an action to finish, so that it is not left half done");
        }
        let _idle = self.busy.write().unwrap_or_else(PoisonError::into_inner);
        let waiting = lock(&self.proposals)
            .drain()
            .filter(|(_, proposal)| proposal.is_waiting())
            .count();
        files::remove_tree(&work_folder(&self.state, self.gate.log().run()))?;
        Ok(waiting)
    }
}

/// Holds frozen inputs, and the state of the actions' sandboxes.
pub fn work_folder(state: &State, run: &RunId) -> PathBuf {
    state.root.join(format!("actions/work/{run}"))
}

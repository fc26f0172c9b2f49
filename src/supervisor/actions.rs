//! Actions as a service of a run, and the process that is one action's supervisor.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};

use super::{Outcome, Run, Service};
use crate::actions::runner::Order;
use crate::actions::{self, Desk, receipt};
use crate::audit::Log;
use crate::blueprint;
use crate::gate::Gate;
use crate::state::{State, files};

pub struct Actions(pub Arc<Desk>);

impl Actions {
    pub fn new(run: &Run, gate: Arc<Gate>) -> Result<Self> {
        let inside = run
            .sandbox
            .as_ref()
            .context("there is no sandbox")?
            .network()
            .clone();
        Ok(Self(Arc::new(Desk::new(
            run.state.clone(),
            run.plan.clone(),
            run.blueprint.clone(),
            gate,
            inside,
        ))))
    }
}

impl Service for Actions {
    fn finish(&mut self, _: &Run, outcome: &mut Outcome) -> Result<()> {
        if self.0.close()? > 0 {
            let how = "a proposal ends with its sandbox, and `nemogate agent execute` waits for the answer";
            outcome.summary.push(format!(
                "an action was still waiting for approval, and was not done: {how}"
            ));
        }
        Ok(())
    }
}

/// A log that was changed after the crash gets no signature for what it now says.
pub(super) fn finish_after_crash(state: &State, log: &Log, is_intact: bool) -> Result<()> {
    if is_intact {
        receipt::finish_after_crash(state, log)?;
    }
    files::remove_tree(&actions::work_folder(state, log.run()))
}

/// Carries out the order on standard input, and gives its command's status.
pub fn supervise_one() -> Result<u8> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    SigSet::empty().thread_set_mask()?;
    let Order {
        parent,
        name,
        blueprint: (choice, cwd, identity),
        state: root,
        job,
    } = serde_json::from_reader(std::io::stdin().lock())?;
    ensure!(
        std::os::unix::process::parent_id() == parent,
        "the run that ordered it has gone"
    );
    let request = crate::plan::Request {
        name: Some(name),
        ..job.request()
    };
    let (prepared, state) = (super::prepare(&request)?, State::locate()?);
    let blueprint =
        blueprint::resolve(&state, choice.as_deref(), &cwd)?.verify(&[identity.digest])?;
    ensure!(
        *blueprint.identity() == identity,
        "the run's blueprint is now {}",
        blueprint.identity()
    );
    // Planned with the user's state, so that it is hidden.
    let plan = job.plan(&state, &blueprint, &request)?;
    prepared.run(
        State {
            root: root.to_path_buf(),
            ..state
        },
        plan,
        blueprint,
    )
}

//! A persistent home's place in a run, and in the clean-up after a crash.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::memory_rail;
use super::recovery::Crashed;
use super::workspace::{report, report_after_crash, wait_for_death};
use super::{Outcome, Run, Service};
use crate::gate::Gate;
use crate::plan::home_owners;
use crate::resolve::resolve;
use crate::sandbox::step::Action;
use crate::workspace::memory::home::{Home, User};

struct Watched {
    home: Home,
    user: User,
    gate: Arc<Gate>,
}

/// Must come after nemogate's own writes to the home, and before the command starts.
pub fn start(run: &Run, gate: &Arc<Gate>) -> Result<Option<Box<dyn Service>>> {
    let plan = &run.plan;
    let home = plan.steps.iter().find_map(|step| match &step.action {
        Action::Home { source } => Some((&step.path, source)),
        _ => None,
    });
    let Some(((at, root), sandbox)) = home.zip(run.sandbox.as_ref()) else {
        return Ok(None);
    };
    if let (Some(name), Some(repository), Some(_)) = (&plan.home, &plan.repository, &plan.workspace)
    {
        home_owners::add(&run.state, name, root, repository)?;
    }
    let links = plan
        .steps
        .iter()
        .filter(|step| matches!(step.action, Action::Link { .. }))
        .filter_map(|step| step.path.strip_prefix(at).ok());
    let logins = plan.policy.agent.login.iter().map(|file| file.relative());
    let user = User::new(
        sandbox.init_pid().as_raw(),
        links.map(Into::into).collect(),
        logins.map(Into::into).collect(),
    );
    let home = Home {
        state: run.state.clone(),
        run: run.log.run().clone(),
        root: root.to_path_buf(),
    };
    home.enter(&user)
        .context("cannot note the instructions in the sandbox's home")?;
    Ok(Some(Box::new(Watched {
        home,
        user,
        gate: gate.clone(),
    })))
}

impl Service for Watched {
    fn finish(&mut self, run: &Run, outcome: &mut Outcome) -> Result<()> {
        let examiner = memory_rail::if_tainted(run, &self.gate);
        report(
            run,
            &self.home.leave(&self.user, examiner.as_ref())?,
            outcome,
        )
    }
}

pub fn finish_after_crash(crashed: &Crashed) -> Result<()> {
    let Some(name) = crashed.start.as_ref().and_then(|start| start.home.as_ref()) else {
        return Ok(());
    };
    let home = Home {
        state: crashed.state.clone(),
        run: crashed.log.run().clone(),
        root: resolve(&crashed.state.home_of(name))?.real,
    };
    let Some(user) = home.stored_user()? else {
        return Ok(());
    };
    wait_for_death(user.init);
    let examiner = memory_rail::if_tainted_after_crash(crashed);
    report_after_crash(crashed.log, &home.leave(&user, examiner.as_ref())?)
}

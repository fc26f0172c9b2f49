//! The parts that work beside a sandbox for as long as it lives.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Map, Value};

use super::Run;
use super::actions::Actions;
use super::agent_home::AgentHome;
use super::approvals::Approvals;
use super::control::Request;

use super::network::Network;
use super::record::End;
use super::report::Report;
use super::routes::Routes;
use super::skills::Skills;
use crate::gate::Gate;
use crate::gate::queue::Queue;
use crate::gate::taint::{Lasting, Taint};
use crate::gateway::Authority;
use crate::plan::Plan;
use crate::sandbox::step::Action;
use crate::skills::staged::Snapshot;
use crate::workspace::review::Review;

/// All calls come from the supervisor's one loop, so none may wait long. An error ends the run.
pub trait Service {
    /// [`Service::wake`] is called when one of these can be read.
    fn wake_on(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn wake(&mut self, _run: &Run) -> Result<()> {
        Ok(())
    }

    /// What the operator should hear at once. Asked after each [`Service::wake`].
    fn news(&mut self) -> Vec<String> {
        Vec::new()
    }

    /// Answers a control request, if it is this service's. An error goes to whoever asked.
    fn answer(&mut self, _run: &Run, _request: &Request) -> Option<Result<Value>> {
        None
    }

    /// Adds lines to `status`, by topic.
    fn describe(&self, _run: &Run, _details: &mut Map<String, Value>) {}

    /// Called once nothing inside is alive, however the run went, and before its log ends.
    fn finish(&mut self, run: &Run, outcome: &mut Outcome) -> Result<()>;
}

/// How a run went.
pub struct Outcome {
    pub end: End,
    /// Messages for the operator, shown when the terminal is theirs again.
    pub summary: Vec<String>,
}

/// What was made with the sandbox, for its services.
pub struct Built {
    pub authority: Authority,
    pub skills: Option<Snapshot>,
    pub review: Option<Review>,
}

/// Starts the services of a sandboxed run, while init builds the sandbox and before its command starts.
pub fn start_all(run: &Run, built: Built, services: &mut Vec<Box<dyn Service>>) -> Result<()> {
    let Built {
        authority,
        skills,
        review,
    } = built;
    let workspace = run
        .plan
        .workspace
        .as_ref()
        .map_or(&run.plan.request.cwd, |workspace| &workspace.path);
    let taint = Taint::new(
        run.state.clone(),
        workspace.to_path_buf(),
        lasting_folders(&run.plan),
    );
    let gate = Arc::new(Gate::new(
        run.log.clone(),
        run.plan.policy.clone(),
        taint,
        Queue::new(!run.plan.request.no_ask)?,
    )?);
    super::memory_rail::record(run)?;
    services.extend(super::workspace::start(run, &gate, review)?);
    let skills = skills
        .map(|snapshot| Skills::start(run, gate.clone(), snapshot))
        .transpose()?;
    let agent_home = AgentHome::prepare(run, gate.clone())?;
    services.extend(super::home::start(run, &gate)?);
    let routes = Routes::new(run, gate.clone());
    skills
        .iter()
        .for_each(|skills| routes.inference.observe(skills.observer(run)));
    let actions = Actions::new(run, gate.clone())?;
    services.push(Box::new(Network::start(
        run,
        gate.clone(),
        authority,
        vec![routes.inference.clone(), actions.0.clone()],
    )?));
    services.push(Box::new(routes));
    services.extend(agent_home.map(|home| Box::new(home) as _));
    services.push(Box::new(actions));
    services.push(Box::new(Approvals::new(gate.clone())));
    // After the gateway has stopped, when the taint is final.
    services.extend(skills.map(|skills| Box::new(skills) as _));
    services.push(Box::new(Report::start(run, Some(gate))?));
    Ok(())
}

/// What a tainted run writes is recorded in its home, and in the folders that the guard answers for.
fn lasting_folders(plan: &Plan) -> Vec<Lasting> {
    let homes = plan.steps.iter().filter_map(|step| match &step.action {
        Action::Home { source } => Some(source),
        _ => None,
    });
    let recorded = homes.chain(plan.guarded.iter().map(|area| &area.root));
    let lasting = |(folder, is_writable): (std::path::PathBuf, bool)| Lasting {
        is_recorded: recorded.clone().any(|root| **root == *folder),
        folder,
        is_writable,
    };
    plan.lasting_folders().into_iter().map(lasting).collect()
}

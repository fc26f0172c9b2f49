//! The parts that work beside a sandbox for as long as it lives.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::Run;
use super::actions::Actions;
use super::agent_home::AgentHome;
use super::approvals::Approvals;
use super::clients::Connection;
use super::control::Request;
use super::gateway::Answers;
use super::network::Network;
use super::record::End;
use super::reload::Change;
use super::report::Report;
use super::skills::Skills;
use crate::gate::Gate;
use crate::gate::queue::Queue;
use crate::gate::taint::{Lasting, Taint};
use crate::gateway::Authority;
use crate::machine::Direct;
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

    /// Begins a change of policy, if that is this service's, and answers the client once it is in force.
    fn change_policy(
        &mut self,
        _run: &Run,
        _change: &Change,
        _client: &Connection,
    ) -> Option<Result<()>> {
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
    let actions = Actions::new(run, gate.clone())?;
    let sandbox = run.sandbox.as_ref().context("there is no sandbox")?;
    let answers = Answers {
        gate: gate.clone(),
        plan: run.plan.clone(),
        blueprint: run.blueprint.clone(),
        machine: Direct::new(gate.live_policy.clone()),
        inside: sandbox.network().clone(),
        desk: actions.0.clone(),
        skills: skills.as_ref().map(|skills| skills.usage(run)),
        kept: Default::default(),
    };
    services.push(Box::new(Network::start(answers, authority)?));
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

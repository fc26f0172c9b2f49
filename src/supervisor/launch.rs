//! A run from start to end.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::sys::signal::Signal;

use super::command::Command;
use super::detach::{self, Detached};
use super::limits::Limits;
use super::record::{End, Ended, Start};
use super::service::Built;
use super::watch::Watch;
use super::{Outcome, Run, Service, diagnosis, recovery, service, signals};
use crate::audit::{Kind, Log};
use crate::blueprint::Verified;
use crate::exit::NotStarted;
use crate::gateway::Authority;
use crate::machine::roots;
use crate::plan::{Plan, Request};
use crate::sandbox::Sandbox;
use crate::sandbox::message::{Build, Streams};
use crate::sandbox::step::Action;
use crate::skills::staged::Snapshot;
use crate::state::{Live, Name, RunId, State, files};
use crate::workspace::review::Review;
use crate::workspace::{self, Area, Mode, Rulebook};
use crate::{exit, spool, sys, text};

/// A run whose namespaces are being made, and that waits for its plan.
pub struct Prepared {
    sandbox: Option<Sandbox>,
    detached: Option<Detached>,
}

/// Init starts as a copy of this process, so call this before the state is opened, before planning,
/// and before any thread is started.
pub fn prepare(request: &Request) -> Result<Prepared> {
    sys::process::restore_default_action(Signal::SIGCHLD)?;
    let mut prepared = Prepared {
        sandbox: None,
        detached: None,
    };
    if request.detach {
        prepared.detached = Some(Detached::fork()?);
    }
    if !request.unsandboxed {
        prepared.sandbox = Some(Sandbox::create().map_err(diagnosis::explain)?);
    }
    Ok(prepared)
}

impl Prepared {
    /// Applies a plan, waits for the run to end, and gives the status to exit with.
    pub fn run(self, state: State, plan: Plan, blueprint: Verified) -> Result<u8> {
        let Self {
            sandbox,
            mut detached,
        } = self;
        anyhow::ensure!(
            sandbox.is_none() == plan.request.unsandboxed
                && detached.is_some() == plan.request.detach,
            "the plan is not the one that was prepared for"
        );
        let (name, live) = claim_name(&state, plan.request.name.as_ref())?;
        let id = RunId::new(name);
        let blueprint = Arc::new(blueprint);
        let mut set_up = || -> Result<(Limits, Option<Built>)> {
            let limits = Limits::arrange(&plan, &id)?;
            if let Some(detached) = &mut detached {
                detached.open_output(&state, &id)?;
            }
            let Some(sandbox) = &sandbox else {
                return Ok((limits, None));
            };
            let streams = detach::streams(detached.as_ref());
            let built = build(sandbox, &state, &plan, &blueprint, &id, &limits, streams)?;
            Ok((limits, Some(built)))
        };
        let (limits, built) = match set_up() {
            Ok(done) => done,
            Err(error) => {
                live.release()?;
                return Err(account_for(error, sandbox.as_ref()));
            }
        };
        let log = Arc::new(Log::create(&state, id, live)?);
        let run = Run {
            state,
            plan: Arc::new(plan),
            blueprint,
            log,
            sandbox,
        };
        spool::spool_messages();
        let mut services = Vec::new();
        let end =
            supervise(&run, &limits, built, &mut services, detached).unwrap_or_else(|error| {
                let NotStarted { status, reason } =
                    NotStarted::of(account_for(error, run.sandbox.as_ref()));
                End {
                    reason: Some(reason),
                    ..End::new(Ended::Failed, status)
                }
            });
        finish(run, services, limits, end)
    }
}

fn claim_name(state: &State, chosen: Option<&Name>) -> Result<(Name, Live)> {
    let patience = Instant::now() + Duration::from_secs(5);
    loop {
        let name = chosen.cloned().map_or_else(Name::random, Ok)?;
        match state.claim(&name)? {
            Some(live) if !live.read_marker()?.is_empty() => recovery::finish(state, live)?,
            Some(live) => return Ok((name, live)),
            // With no control socket, its holder is ending, or is another command that cleans up after a crash.
            None if chosen.is_some()
                && state.connect(&name).is_err()
                && Instant::now() < patience =>
            {
                std::thread::sleep(Duration::from_millis(10))
            }
            None if chosen.is_some() => {
                bail!(
                    "the name {name} is in use: that sandbox is running\n  run a command in it:  nemogate exec {name} -- CMD\n  or end it:            nemogate stop {name}"
                )
            }
            None => {}
        }
    }
}

/// Sends init the plan. It builds the sandbox while this process opens the log and the services.
fn build(
    sandbox: &Sandbox,
    state: &State,
    plan: &Plan,
    blueprint: &Arc<Verified>,
    id: &RunId,
    limits: &Limits,
    streams: Streams,
) -> Result<Built> {
    for step in &plan.steps {
        match &step.action {
            Action::Home { source } | Action::Layer { source } => {
                files::make_private_folder(source)?
            }
            // Only what exists can be covered, and a sandbox must not be the one to create these.
            Action::Empty if step.why == crate::plan::OWN_STATE => {
                files::make_private_folder(&step.path)?
            }
            _ => {}
        }
    }
    let mut steps = plan.steps.clone();
    let skills = Snapshot::take(state, plan, id, &mut steps)?;
    let reviewed: Vec<Area> = plan
        .guarded
        .iter()
        .filter(|area| area.mode == Mode::Review)
        .cloned()
        .collect();
    let mut review = None;
    if !reviewed.is_empty() {
        review = Some(Review::begin(
            state,
            id,
            &reviewed,
            &Rulebook::of(blueprint.clone())?,
            &mut steps,
        )?);
    }
    let final_steps = if review.is_some() {
        Cow::Owned(steps.clone())
    } else {
        Cow::Borrowed(&plan.steps[..])
    };
    sandbox.build(Build {
        steps,
        tmp_size: plan.policy.filesystem.tmp_size.map(|size| size.0),
        processes: limits.processes,
        streams,
        cgroups: limits.cgroups.procs_fds(),
    })?;
    let authority = Authority::new()?;
    let extra_roots = roots::extra_pem(plan.policy.network.upstream_ca.as_deref())?;
    sandbox.seal(&final_steps, &(authority.pem() + &extra_roots))?;
    Ok(Built {
        authority,
        skills,
        review,
    })
}

fn supervise(
    run: &Run,
    limits: &Limits,
    built: Option<Built>,
    services: &mut Vec<Box<dyn Service>>,
    detached: Option<Detached>,
) -> Result<End> {
    let plan = &run.plan;
    let start = Start {
        governed: run.sandbox.is_some(),
        program: plan.command.argv.first().cloned().unwrap_or_default(),
        blueprint: plan.blueprint.clone(),
        plan_digest: plan.digest()?,
        profiles: plan.profiles.clone(),
        workspace: plan.workspace.clone(),
        home: plan.home.clone(),
        lasting: plan
            .lasting_folders()
            .into_iter()
            .map(|(folder, _)| folder.into())
            .collect(),
        cgroups: limits.cgroups.paths().map(Into::into).collect(),
    };
    run.log.append(Kind::Start, &start)?;
    let control = run.log.live().listen()?;
    plan.notices.iter().for_each(text::say);
    match built {
        Some(built) => {
            signals::hold()?;
            service::start_all(run, built, services)?;
        }
        None => {
            services.push(Box::new(super::report::Report::start(run, None)?));
            text::say(
                "warning: --unsandboxed: UNGOVERNED. The command runs as you, with your files, keys and network",
            )
        }
    }
    // So that they come before the command's own output.
    spool::flush_while_read();
    let command = Command::start(run, detach::streams(detached.as_ref()))?;
    // The supervisor has nothing else to do while the command starts.
    if run.state.count_run()?
        && let Err(error) = crate::upkeep::prune_in_background(&run.state)
    {
        text::say(format_args!(
            "cannot prune old logs and checkpoints: {error:#}"
        ));
    }
    Watch::new(run, limits, services, control, command, detached).until_the_end()
}

/// When init fails, all that the supervisor sees is a closed channel. Init knows why.
fn account_for(error: anyhow::Error, sandbox: Option<&Sandbox>) -> anyhow::Error {
    let is_own = error.is::<workspace::WatchFailed>();
    match sandbox.and_then(Sandbox::failure) {
        Some(failure) if !is_own => diagnosis::explain(failure.into()),
        _ => diagnosis::explain(error),
    }
}

fn finish(mut run: Run, services: Vec<Box<dyn Service>>, limits: Limits, end: End) -> Result<u8> {
    // After a normal end everything inside is dead, and init takes its mounts down meanwhile.
    // A signal may have killed init instead, whose channel closes before the others die.
    if end.ended != Ended::Exited {
        run.sandbox = None;
    }
    if let Some(sandbox) = &run.sandbox {
        sandbox.move_init_to_another_cpu();
    }
    let mut outcome = Outcome {
        summary: end.reason.iter().cloned().collect(),
        end,
    };
    if let Some(memory) = run.plan.policy.process.memory
        && limits.cgroups.ran_out_of_memory()
    {
        outcome.summary.push(format!(
            "a process was killed for going over memory = {memory}"
        ));
    }
    let mut finished = Ok(());
    for mut service in services {
        finished = finished.and(service.finish(&run, &mut outcome));
    }
    // A home that cannot be read is no reason to fail a run.
    outcome
        .summary
        .extend(super::leftovers::rescue(&run).ok().flatten());
    outcome.summary.iter().for_each(text::say);
    drop(limits);
    // A service that could not finish leaves the log open, so the next command tries again.
    finished?;
    run.log.close(&outcome.end)?;
    Ok(outcome.end.exit_code.unwrap_or(exit::REFUSED))
}

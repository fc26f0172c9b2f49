//! A run's first command, inside a sandbox or, under `--unsandboxed`, as a plain child.

use std::process::{Child, ExitStatus};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Run;
use super::attach::{Attached, Event};
use super::signals::{Caught, Signals};
use crate::channel::Channel;
use crate::exit::NotStarted;
use crate::plan::Plan;
use crate::sandbox::message::{Spawn, Streams};
use crate::text::{self, OsText};
use crate::wait::WaitSet;

pub struct Command {
    pub signals: Signals,
    pub place: Place,
}

pub enum Place {
    Inside(Box<Attached>),
    Native(Child),
}

/// How a command starts in this run's sandbox.
pub fn spawn_of(plan: &Plan, argv: Vec<OsText>) -> Spawn {
    Spawn {
        argv,
        env: plan.command.environment(),
        cwd: plan.command.cwd.clone(),
    }
}

fn spawn_native(plan: &Plan, [input, output, errors]: Streams) -> Result<Child> {
    let planned = &plan.command;
    let (program, arguments) = planned.argv.split_first().context("no command was given")?;
    let workspace = plan.request.workspace.clone().unwrap_or_default();
    let spawned = std::process::Command::new(&program.0)
        .args(arguments.iter().map(|word| &word.0))
        .envs(planned.env.iter().map(|(name, value)| (name, &value.0)))
        .current_dir(plan.request.cwd.join(workspace))
        .stdin(input.into_owned()?)
        .stdout(output.into_owned()?)
        .stderr(errors.into_owned()?)
        .spawn();
    Ok(spawned.map_err(|error| NotStarted::of_exec(program, &error))?)
}

impl Command {
    pub fn start(run: &Run, streams: Streams) -> Result<Self> {
        let Some(sandbox) = &run.sandbox else {
            let child = spawn_native(&run.plan, streams)?;
            // Only now, since the child would inherit both the limit and the mask. With no sandbox
            // the supervisor stays open to the command, but its keys still stay out of core dumps.
            setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
            return Ok(Self {
                signals: Signals::catch(false)?,
                place: Place::Native(child),
            });
        };
        let signals = Signals::catch(true)?;
        let (session, inits_end) = Channel::pair()?;
        let spawn = spawn_of(&run.plan, run.plan.command.argv.clone());
        sandbox.spawn(spawn, streams, inits_end)?;
        Ok(Self {
            signals,
            place: Place::Inside(Box::new(Attached::new(session))),
        })
    }

    pub fn wait_set(&self) -> WaitSet<'_, Event> {
        match &self.place {
            Place::Inside(attached) => attached.wait_set(),
            Place::Native(_) => WaitSet::default(),
        }
    }

    /// Gives the command's status once it has ended.
    pub fn handle(&mut self, event: Event) -> Result<Option<ExitStatus>> {
        match &mut self.place {
            Place::Inside(attached) => attached.handle(event),
            Place::Native(_) => Ok(None),
        }
    }

    /// The status of a plain child that has ended.
    pub fn reap_native(&mut self) -> Result<Option<ExitStatus>> {
        match &mut self.place {
            Place::Inside(_) => Ok(None),
            Place::Native(child) => Ok(child.try_wait()?),
        }
    }

    pub fn has_started(&self) -> bool {
        match &self.place {
            Place::Inside(attached) => attached.has_started(),
            Place::Native(_) => true,
        }
    }

    /// Tells the operator something while the command runs.
    pub fn tell(&self, news: &str) {
        if let Place::Inside(attached) = &self.place
            && let Some(terminal) = attached.terminal()
        {
            terminal.tell(news);
        } else {
            text::say(news);
        }
    }

    pub fn pass_on(&mut self, caught: Caught) -> Result<()> {
        match &mut self.place {
            Place::Inside(attached) => attached.pass_on(caught.signal)?,
            // The terminal has signalled the whole process group already.
            Place::Native(_) if caught.is_from_kernel => {}
            Place::Native(_) => self.signal_native(caught.signal),
        }
        Ok(())
    }

    pub fn signal_native(&self, signal: Signal) {
        if let Place::Native(child) = &self.place {
            let _ = kill(Pid::from_raw(child.id() as i32), signal);
        }
    }
}

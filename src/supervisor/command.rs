//! A run's first command, inside a sandbox or, under `--unsandboxed`, as a plain child.

use std::os::fd::{AsFd, BorrowedFd};
use std::process::{Child, ExitStatus};

use anyhow::{Context, Result};
use nix::poll::PollFd;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Run;
use super::attach::Attached;
use super::signals::{Caught, Signals};
use crate::exit::NotStarted;
use crate::plan::Plan;
use crate::sandbox::channel::Channel;
use crate::sandbox::message::Spawn;

pub struct Command {
    pub signals: Signals,
    pub place: Place,
}

pub enum Place {
    Inside(Attached),
    Native(Child),
}

/// How a command starts in this run's sandbox.
pub fn spawn_of(plan: &Plan, argv: Vec<crate::text::OsText>) -> Spawn {
    Spawn {
        argv,
        env: plan.command.environment(),
        cwd: plan.command.cwd.clone(),
    }
}

impl Command {
    pub fn start(run: &Run, streams: [BorrowedFd; 3]) -> Result<Self> {
        let planned = &run.plan.command;
        let Some(sandbox) = &run.sandbox else {
            let (program, arguments) =
                planned.argv.split_first().context("no command was given")?;
            let [input, output, errors] = streams.map(|stream| stream.try_clone_to_owned());
            let spawned = std::process::Command::new(&program.0)
                .args(arguments.iter().map(|word| &word.0))
                .envs(planned.env.iter().map(|(name, value)| (name, &value.0)))
                .current_dir(
                    run.plan
                        .request
                        .cwd
                        .join(run.plan.request.workspace.clone().unwrap_or_default()),
                )
                .stdin(input?)
                .stdout(output?)
                .stderr(errors?)
                .spawn();
            // Signals are caught only now, since a child would inherit the mask.
            let child = spawned.map_err(|error| NotStarted::of_exec(program, &error))?;
            return Ok(Self {
                signals: Signals::catch(false)?,
                place: Place::Native(child),
            });
        };
        let signals = Signals::catch(true)?;
        let (session, inits_end) = Channel::pair()?;
        sandbox.spawn(
            spawn_of(&run.plan, planned.argv.clone()),
            inits_end.as_fd(),
            streams,
        )?;
        Ok(Self {
            signals,
            place: Place::Inside(Attached::new(session)),
        })
    }

    pub fn wake_on(&self) -> Vec<PollFd<'_>> {
        match &self.place {
            Place::Inside(attached) => attached.wake_on(),
            Place::Native(_) => Vec::new(),
        }
    }

    pub fn wake(&mut self, ready: &[bool]) -> Result<Option<ExitStatus>> {
        match &mut self.place {
            Place::Inside(attached) => attached.wake(ready),
            Place::Native(child) => Ok(child.try_wait()?),
        }
    }

    pub fn has_started(&self) -> bool {
        !matches!(&self.place, Place::Inside(attached) if !attached.has_started())
    }

    /// Tells the operator something while the command runs.
    pub fn tell(&self, news: &str) {
        match &self.place {
            Place::Inside(Attached {
                terminal: Some(terminal),
                ..
            }) => terminal.tell(news),
            _ => crate::text::say(news),
        }
    }

    pub fn pass_on(&mut self, caught: Caught) {
        match &mut self.place {
            Place::Inside(attached) => attached.pass_on(caught.signal),
            // The terminal has signalled the whole process group already.
            Place::Native(_) if caught.is_from_kernel => {}
            Place::Native(_) => self.signal_native(caught.signal),
        }
    }

    pub fn signal_native(&self, signal: Signal) {
        if let Place::Native(child) = &self.place {
            let _ = kill(Pid::from_raw(child.id() as i32), signal);
        }
    }
}

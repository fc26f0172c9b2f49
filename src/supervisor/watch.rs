//! The supervisor's loop, from the command's start to its end.

use std::os::fd::{AsFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::Signal;
use serde_json::{Map, Value, json};

use super::command::{Command, Place, spawn_of};
use super::control::Request;
use super::detach::Detached;
use super::limits::Limits;
use super::record::{End, Ended};
use super::status::Observed;
use super::{Run, Service, layers};
use crate::exit::NotStarted;
use crate::sandbox::channel::{Channel, exactly};
use crate::sandbox::message::{Enforced, Event, Progress};
use crate::text::OsText;
use crate::{exit, wait};

/// How long processes have between `SIGTERM` and `SIGKILL`.
const GRACE: Duration = Duration::from_secs(2);
/// A sandbox can make a cover move again and again, and must not fill the log that way.
const MOST_RESTORES_LOGGED: usize = 1000;

pub struct Watch<'a> {
    run: &'a Run,
    limits: &'a Limits,
    services: &'a mut [Box<dyn Service>],
    control: UnixListener,
    command: Command,
    detached: Option<Detached>,
    /// Init reports it while the command is starting.
    enforced: Option<Enforced>,
    init_is_alive: bool,
    restores: usize,
    /// Why the run is being ended from outside.
    ending: Option<Ended>,
    deadline: Option<Instant>,
}

impl<'a> Watch<'a> {
    pub fn new(
        run: &'a Run,
        limits: &'a Limits,
        services: &'a mut [Box<dyn Service>],
        control: UnixListener,
        command: Command,
        detached: Option<Detached>,
    ) -> Self {
        let deadline = run
            .plan
            .policy
            .process
            .timeout
            .map(|timeout| Instant::now() + timeout.0);
        Self {
            run,
            limits,
            services,
            control,
            command,
            detached,
            enforced: None,
            init_is_alive: run.sandbox.is_some(),
            restores: 0,
            ending: None,
            deadline,
        }
    }

    pub fn until_the_end(mut self) -> Result<End> {
        // A native command may have ended before its signal was caught.
        let mut status = if self.run.sandbox.is_none() {
            self.command.wake(&[])?
        } else {
            None
        };
        loop {
            if self.command.has_started()
                && let Some(detached) = self.detached.take()
            {
                detached.announce(&self.run.log.run().name)?;
            }
            if let Some(status) = status {
                return self.end(status);
            }
            status = self.turn()?;
        }
    }

    fn turn(&mut self) -> Result<Option<ExitStatus>> {
        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        let init = self
            .run
            .sandbox
            .iter()
            .filter(|_| self.init_is_alive)
            .map(|sandbox| readable(sandbox.as_fd()));
        let mut groups = vec![
            vec![
                self.command.signals.wake_on(),
                readable(self.control.as_fd()),
            ],
            init.collect(),
            self.command.wake_on(),
        ];
        groups.extend(
            self.services
                .iter()
                .map(|service| service.wake_on().into_iter().map(readable).collect()),
        );
        let terminal_tick = if let Place::Inside(attached) = &self.command.place {
            attached.wake_by()
        } else {
            None
        };
        let mut ready = wait::until_ready(
            groups.concat(),
            self.deadline.into_iter().chain(terminal_tick).min(),
        )?
        .into_iter();
        let ready: Vec<Vec<bool>> = groups
            .iter()
            .map(|group| ready.by_ref().take(group.len()).collect())
            .collect();

        if ready[1].contains(&true) {
            self.hear_init()?;
        }
        if let Some(status) = self.command.wake(&ready[2])? {
            return Ok(Some(status));
        }
        for (service, _) in self
            .services
            .iter_mut()
            .zip(&ready[3..])
            .filter(|(_, ready)| ready.contains(&true))
        {
            service.wake(self.run)?;
            service
                .news()
                .iter()
                .for_each(|news| self.command.tell(news));
        }
        if ready[0][0] {
            self.hear_signal()?;
        }
        if ready[0][1] {
            // A client that misbehaves or goes away is no reason to end the run.
            let _ = self.answer_client();
        }
        if self
            .deadline
            .is_some_and(|deadline| deadline <= Instant::now())
        {
            self.press_to_end(Ended::TimedOut);
        }
        Ok(None)
    }

    fn hear_init(&mut self) -> Result<()> {
        match self
            .run
            .sandbox
            .as_ref()
            .map(|sandbox| sandbox.event())
            .transpose()?
            .flatten()
        {
            None => self.init_is_alive = false,
            Some(Event::Prepared) => anyhow::bail!("init spoke out of turn"),
            Some(Event::Locked(enforced)) => self.enforced = Some(enforced),
            Some(Event::Failed(failure)) => return Err(failure.into()),
            Some(Event::Restored(path)) => {
                self.restores += 1;
                if self.restores <= MOST_RESTORES_LOGGED {
                    self.run
                        .log
                        .append("mount_restored", &json!({ "path": path }))?;
                }
            }
        }
        Ok(())
    }

    fn hear_signal(&mut self) -> Result<()> {
        if let Some(caught) = self.command.signals.next()? {
            self.command.pass_on(caught);
        }
        Ok(())
    }

    /// Asks everything to end, and insists the second time.
    fn press_to_end(&mut self, why: Ended) {
        let insists = self.ending.is_some();
        self.ending.get_or_insert(why);
        self.deadline = (!insists).then(|| Instant::now() + GRACE);
        match &self.run.sandbox {
            Some(sandbox) if insists || sandbox.terminate().is_err() => sandbox.kill(),
            Some(_) => {}
            None => self.command.signal_native(if insists {
                Signal::SIGKILL
            } else {
                Signal::SIGTERM
            }),
        }
    }

    fn answer_client(&mut self) -> Result<()> {
        let client = Channel::new(self.control.accept()?.0);
        client.limit_waiting(Some(Duration::from_secs(1)))?;
        let (request, fds) = client.expect()?;
        let answer = match request {
            Request::Exec { argv, term } => {
                return self
                    .exec(&client, argv, term, fds)
                    .or_else(|error| client.send(&Progress::Refused(NotStarted::of(error)), &[]));
            }
            Request::Stop => {
                let _open_until_this_process_ends =
                    client.as_fd().try_clone_to_owned()?.into_raw_fd();
                if self.ending.is_none() {
                    self.press_to_end(Ended::Stopped);
                }
                return Ok(());
            }
            Request::Status => self.observe(),
            other => {
                let answer = self
                    .services
                    .iter_mut()
                    .find_map(|service| service.answer(self.run, &other));
                answer
                    .context("it runs with --unsandboxed, so there is nothing to govern")
                    .flatten()
            }
        };
        client.send(&answer.map_err(|error| format!("{error:#}")), &[])
    }

    fn exec(
        &self,
        client: &Channel,
        argv: Vec<OsText>,
        term: Option<OsText>,
        fds: Vec<OwnedFd>,
    ) -> Result<()> {
        let sandbox = self
            .run
            .sandbox
            .as_ref()
            .context("it runs with --unsandboxed, so there is no sandbox to enter")?;
        self.run
            .log
            .append("exec", &json!({ "program": argv.first() }))?;
        let mut spawn = spawn_of(&self.run.plan, argv);
        spawn.env.extend(
            term.filter(|_| !self.run.plan.command.env.contains_key("TERM"))
                .map(|term| ("TERM".into(), term)),
        );
        let streams: [OwnedFd; 3] = exactly(fds)?;
        sandbox.spawn(spawn, client.as_fd(), streams.each_ref().map(AsFd::as_fd))
    }

    fn observe(&self) -> Result<Value> {
        let mut details = Map::new();
        self.services
            .iter()
            .for_each(|service| service.describe(self.run, &mut details));
        let (pid, layers) = match (&self.run.sandbox, &self.command.place) {
            (Some(sandbox), _) => {
                let enforced = self
                    .enforced
                    .as_ref()
                    .context("its command is not running")?;
                layers::of_sandbox(
                    sandbox.init_pid(),
                    enforced,
                    self.limits.processes,
                    &self.run.plan,
                )?
            }
            (None, Place::Native(child)) => (child.id(), layers::of_process(child.id())?),
            (None, Place::Inside(_)) => anyhow::bail!("the sandbox has ended"),
        };
        Ok(serde_json::to_value(Observed {
            supervisor_pid: std::process::id(),
            pid,
            command: self.run.plan.command.argv.clone(),
            layers,
            details,
        })?)
    }

    fn end(&mut self, status: ExitStatus) -> Result<End> {
        // Init says why it gave up before it goes, so that is waiting to be read.
        while self.init_is_alive
            && wait::until_readable(
                self.run.sandbox.iter().map(AsFd::as_fd),
                Some(Instant::now()),
            )? == [true]
        {
            self.hear_init()?;
        }
        Ok(match (self.ending, self.run.plan.policy.process.timeout) {
            (Some(Ended::TimedOut), Some(timeout)) => End {
                reason: Some(format!(
                    "the command was ended at its timeout of {timeout}; --timeout changes it"
                )),
                ..End::new(Ended::TimedOut, exit::TIMED_OUT)
            },
            (Some(why), _) => End::new(why, exit::of_status(status)),
            (None, _) => End::new(
                if status.signal().is_some() {
                    Ended::Signalled
                } else {
                    Ended::Exited
                },
                exit::of_status(status),
            ),
        })
    }
}

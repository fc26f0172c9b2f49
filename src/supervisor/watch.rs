//! The supervisor's loop, from the command's start to its end.

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;
use serde_json::{Map, Value, json};

use super::clients::{self, Clients, Connection};
use super::command::{Command, Place, spawn_of};
use super::control::Request;
use super::detach::Detached;
use super::limits::Limits;
use super::record::{End, Ended};
use super::status::Observed;
use super::{Run, Service, attach, layers};
use crate::audit::Kind;
use crate::channel::Channel;
use crate::exit::NotStarted;
use crate::sandbox::message::{Enforced, FromInit, Progress, Steer, Streams};
use crate::sandbox::{GRACE, Sandbox};
use crate::text::OsText;
use crate::wait::{self, WaitSet};
use crate::{exit, spool};

/// A sandbox can make a cover move again and again, and must not fill the log that way.
const MOST_RESTORES_LOGGED: usize = 1000;
const UNGOVERNED: &str = "it runs with --unsandboxed, so there is nothing to govern";

pub struct Watch<'a> {
    run: &'a Run,
    limits: &'a Limits,
    services: &'a mut [Box<dyn Service>],
    clients: Clients,
    command: Command,
    detached: Option<Detached>,
    /// The sandbox, until its init has gone.
    init: Option<&'a Sandbox>,
    /// Init reports it while the command is starting.
    enforced: Option<Enforced>,
    restores: usize,
    /// Why the run is being ended from outside.
    ending: Option<Ended>,
    /// That of `--timeout`, and then that of the grace before `SIGKILL`.
    deadline: Option<Instant>,
}

enum Source {
    Init,
    Command(attach::Event),
    Service(usize),
    Signals,
    Deadline,
    Client(clients::Event),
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
        let timeout = run.plan.policy.process.timeout;
        let deadline = timeout.map(|timeout| Instant::now() + timeout.0);
        if let Some(deadline) = deadline {
            spool::give_up_at(deadline);
        }
        Self {
            run,
            limits,
            services,
            clients: Clients::new(control),
            command,
            detached,
            init: run.sandbox.as_ref(),
            enforced: None,
            restores: 0,
            ending: None,
            deadline,
        }
    }

    pub fn until_the_end(mut self) -> Result<End> {
        // A native command may have ended before its signal was caught.
        let mut status = self.command.reap_native()?;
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

    /// Gives the command's status once it has ended.
    fn turn(&mut self) -> Result<Option<ExitStatus>> {
        for source in self.wait()? {
            let mut status = None;
            match source {
                Source::Init => self.hear_init()?,
                Source::Command(event) => status = self.command.handle(event)?,
                Source::Service(index) => self.wake_service(index)?,
                Source::Signals => status = self.hear_signal()?,
                Source::Deadline => self.pass_deadline(),
                Source::Client(event) => self.serve_client(event),
            }
            if status.is_some() {
                return Ok(status);
            }
        }
        Ok(None)
    }

    fn wait(&self) -> nix::Result<Vec<Source>> {
        let mut set = WaitSet::default();
        if let Some(init) = self.init {
            set.on_readable(init.as_fd(), Source::Init);
        }
        set.include(self.command.wait_set(), Source::Command);
        for (index, service) in self.services.iter().enumerate() {
            for fd in service.wake_on() {
                set.on_readable(fd, Source::Service(index));
            }
        }
        set.on_readable(self.command.signals.as_fd(), Source::Signals);
        if let Some(deadline) = self.deadline {
            set.at(deadline, Source::Deadline);
        }
        set.include(self.clients.wait_set(), Source::Client);
        let mut sources = set.wait()?;
        // A service is woken once, however many of its descriptors are ready.
        sources
            .dedup_by(|a, b| matches!((a, b), (Source::Service(a), Source::Service(b)) if a == b));
        Ok(sources)
    }

    fn hear_init(&mut self) -> Result<()> {
        let Some(init) = self.init else {
            return Ok(());
        };
        match init.receive()? {
            None => self.init = None,
            Some(FromInit::Prepared(_)) => bail!("init spoke out of turn"),
            Some(FromInit::Locked(enforced)) => self.enforced = Some(enforced),
            Some(FromInit::Failed(failure)) => return Err(failure.into()),
            Some(FromInit::Restored(path)) => {
                self.restores += 1;
                if self.restores <= MOST_RESTORES_LOGGED {
                    let record = json!({ "path": path });
                    self.run.log.append(Kind::MountRestored, &record)?;
                }
            }
        }
        Ok(())
    }

    fn wake_service(&mut self, index: usize) -> Result<()> {
        let service = &mut self.services[index];
        service.wake(self.run)?;
        for news in service.news() {
            self.command.tell(&news);
        }
        Ok(())
    }

    fn hear_signal(&mut self) -> Result<Option<ExitStatus>> {
        if let Some(caught) = self.command.signals.next()? {
            self.command.pass_on(caught)?;
        }
        self.command.reap_native()
    }

    fn pass_deadline(&mut self) {
        match self.ending {
            None => self.terminate(Ended::TimedOut),
            Some(_) => self.kill(),
        }
    }

    /// Asks everything to end.
    fn terminate(&mut self, why: Ended) {
        self.ending = Some(why);
        self.deadline = Some(Instant::now() + GRACE);
        spool::give_up_at(Instant::now());
        match &self.run.sandbox {
            Some(sandbox) => sandbox.terminate().unwrap_or_else(|_| sandbox.kill()),
            None => self.command.signal_native(Signal::SIGTERM),
        }
    }

    fn kill(&mut self) {
        self.deadline = None;
        match &self.run.sandbox {
            Some(sandbox) => sandbox.kill(),
            None => self.command.signal_native(Signal::SIGKILL),
        }
    }

    fn serve_client(&mut self, event: clients::Event) {
        let Some((connection, request)) = self.clients.handle(event) else {
            return;
        };
        match request {
            Request::Exec {
                argv,
                term,
                streams,
            } => {
                let session = connection.switch();
                if let Err(error) = self.exec(argv, term, streams, session.clone()) {
                    // This is the first thing that the socket has to hold, so it does not wait.
                    let _ = session.send(&Progress::Refused(NotStarted::of(error)));
                }
            }
            Request::Policy(change) => {
                let mut services = self.services.iter_mut();
                let begun = services
                    .find_map(|service| service.change_policy(self.run, &change, &connection));
                if let Err(error) = begun.context(UNGOVERNED).flatten() {
                    self.clients.respond(connection, Err(error));
                }
            }
            Request::Stop => self.stop(connection),
            Request::Status => self.clients.respond(connection, self.observe()),
            other => {
                let result = self.ask_services(&other);
                self.clients.respond(connection, result);
            }
        }
    }

    fn stop(&mut self, connection: Connection) {
        // It closes with this process, which is how the client knows that the records are complete.
        std::mem::forget(connection);
        if self.ending.is_none() {
            self.terminate(Ended::Stopped);
        }
    }

    fn ask_services(&mut self, request: &Request) -> Result<Value> {
        let mut services = self.services.iter_mut();
        let answer = services.find_map(|service| service.answer(self.run, request));
        answer.context(UNGOVERNED)?
    }

    fn exec(
        &self,
        argv: Vec<OsText>,
        term: Option<OsText>,
        streams: Streams,
        session: Channel<Progress, Steer>,
    ) -> Result<()> {
        let Some(sandbox) = &self.run.sandbox else {
            bail!("it runs with --unsandboxed, so there is no sandbox to enter")
        };
        let record = json!({ "program": argv.first() });
        self.run.log.append(Kind::Exec, &record)?;
        let mut spawn = spawn_of(&self.run.plan, argv);
        if let Some(term) = term
            && !self.run.plan.command.env.contains_key("TERM")
        {
            spawn.env.insert("TERM".into(), term);
        }
        sandbox.spawn(spawn, streams, session)
    }

    fn observe(&self) -> Result<Value> {
        let mut details = Map::new();
        for service in self.services.iter() {
            service.describe(self.run, &mut details);
        }
        let (pid, layers) = match (&self.run.sandbox, &self.command.place) {
            (Some(sandbox), _) => {
                let enforced = self.enforced.as_ref();
                layers::of_sandbox(
                    sandbox.init_pid(),
                    enforced.context("its command is not running")?,
                    self.limits.processes,
                    &self.run.plan,
                )?
            }
            (None, Place::Native(child)) => (child.id(), layers::of_process(child.id())?),
            (None, Place::Inside(_)) => bail!("the sandbox has ended"),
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
        while self
            .init
            .is_some_and(|init| wait::is_readable(init.as_fd()))
        {
            self.hear_init()?;
        }
        let exit_code = exit::of_status(status);
        Ok(match (self.ending, self.run.plan.policy.process.timeout) {
            (Some(Ended::TimedOut), Some(timeout)) => End {
                reason: Some(format!(
                    "the command was ended at its timeout of {timeout}; --timeout changes it"
                )),
                ..End::new(Ended::TimedOut, exit::TIMED_OUT)
            },
            (Some(why), _) => End::new(why, exit_code),
            (None, _) if status.signal().is_some() => End::new(Ended::Signalled, exit_code),
            (None, _) => End::new(Ended::Exited, exit_code),
        })
    }
}

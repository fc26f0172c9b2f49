//! Pid 1 once the sandbox is built: it starts commands, reaps, forwards signals and keeps covers in place.

use std::collections::VecDeque;
use std::fs::File;
use std::io::read_to_string;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Result, bail};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::covers::Covers;
use super::freeze::{Frozen, signal_everyone_else};
use super::job::{Job, Stragglers};
use super::message::{
    Done, Enforced, FromInit, GuardOrder, Progress, Spawn, Steer, Streams, ToInit,
};
use super::network::{self, ToGateway};
use super::stage::Stage;
use super::starter::Starter;
use super::stdio;
use crate::channel::{Channel, Descriptor};
use crate::exit::NotStarted;
use crate::sys::process;
use crate::text::OsText;
use crate::wait::WaitSet;

pub struct Channels {
    pub supervisor: Channel<FromInit, ToInit>,
    pub gateway: ToGateway,
    pub guard: Channel<Done, GuardOrder>,
}

/// Waits for the next order during set-up. A supervisor that gives up has an error of its own to
/// report, so init then ends without a word.
pub fn next_order(supervisor: &Channel<FromInit, ToInit>) -> Result<ToInit> {
    match supervisor.receive()? {
        Some(order) => Ok(order),
        None => process::exit(0),
    }
}

pub struct Init<'a> {
    channels: &'a Channels,
    starter: Starter,
    netlink: Descriptor,
    covers: Covers,
    /// System folders whose mounts could not hide root's ownership. The supervisor is told.
    unmapped: Vec<OsText>,
    /// The first is the one that the sandbox ends with.
    jobs: Vec<Job>,
    /// Earliest deadline first.
    stragglers: VecDeque<Stragglers>,
    /// Init's list in `/proc`. Opening it is slow, so that is done while the first command starts.
    children: Option<File>,
    supervisor_is_suspended: bool,
    frozen_for_guard: Option<Frozen>,
}

enum Source {
    Session(Pid),
    Guard,
    Supervisor,
    Gateway,
    Signals,
    GraceIsOver,
}

impl<'a> Init<'a> {
    pub fn new(
        channels: &'a Channels,
        starter: Starter,
        netlink: Descriptor,
        covers: Covers,
        unmapped: Vec<OsText>,
    ) -> Self {
        Self {
            channels,
            starter,
            netlink,
            covers,
            unmapped,
            jobs: Vec::new(),
            stragglers: VecDeque::new(),
            children: None,
            supervisor_is_suspended: false,
            frozen_for_guard: None,
        }
    }

    /// Returns when the first command has ended, or the supervisor has gone.
    pub fn serve(mut self) -> Result<()> {
        let watched = SigSet::from(Signal::SIGCHLD) | Signal::SIGIO;
        let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?;
        loop {
            for source in self.wait(&signals)? {
                let flow = match source {
                    Source::Session(job) => self.steer(job)?,
                    Source::Guard => self.obey_guard()?,
                    Source::Supervisor => self.obey_supervisor()?,
                    Source::Gateway => network::serve(&self.channels.gateway, &self.netlink)?,
                    Source::Signals => self.handle_signal(&signals)?,
                    Source::GraceIsOver => self.kill_stragglers(),
                };
                if flow.is_break() {
                    return Ok(());
                }
            }
        }
    }

    fn wait(&self, signals: &SignalFd) -> nix::Result<Vec<Source>> {
        let mut set = WaitSet::default();
        for job in &self.jobs {
            set.on_readable(job.session.as_fd(), Source::Session(job.pid));
        }
        set.on_readable(self.channels.guard.as_fd(), Source::Guard);
        set.on_readable(self.channels.supervisor.as_fd(), Source::Supervisor);
        set.on_readable(self.channels.gateway.as_fd(), Source::Gateway);
        set.on_readable(signals.as_fd(), Source::Signals);
        if let Some(next) = self.stragglers.front() {
            set.at(next.kill_at, Source::GraceIsOver);
        }
        set.wait()
    }

    fn obey_guard(&mut self) -> Result<ControlFlow<()>> {
        match self.channels.guard.receive()? {
            None => return Ok(Break(())),
            Some(GuardOrder::Covers(covers)) => {
                Stage::Mounts.layer(|| Stage::Watch.run(|| self.covers.replace_guarded(covers)))?
            }
            Some(GuardOrder::Freeze) => {
                self.frozen_for_guard.get_or_insert_with(Frozen::all);
            }
            Some(GuardOrder::Thaw) => {
                if let Some(frozen) = self.frozen_for_guard.take() {
                    frozen.thaw();
                }
            }
        }
        self.channels.guard.send(&Done)?;
        Ok(Continue(()))
    }

    fn obey_supervisor(&mut self) -> Result<ControlFlow<()>> {
        match self.channels.supervisor.receive()? {
            None => return Ok(Break(())),
            Some(ToInit::Build(_) | ToInit::Mapped(_) | ToInit::Seal) => {
                bail!("the sandbox is built already")
            }
            Some(ToInit::Terminate) => {
                signal_everyone_else(Signal::SIGTERM);
                signal_everyone_else(Signal::SIGCONT);
            }
            Some(ToInit::Spawn {
                spawn,
                streams,
                session,
            }) => {
                self.spawn(spawn, streams, session)?;
                // The first command has been refused.
                if self.jobs.is_empty() {
                    return Ok(Break(()));
                }
            }
        }
        Ok(Continue(()))
    }

    /// A command that cannot start is refused. Only a lock that has failed ends the sandbox.
    fn spawn(
        &mut self,
        spawn: Spawn,
        streams: Streams,
        session: Channel<Progress, Steer>,
    ) -> Result<()> {
        let begun = self.begin_spawn(spawn, streams);
        if self.jobs.is_empty() {
            self.report_lock()?;
        }
        let started = begun.and_then(|terminal| Ok((self.starter.finish_spawn()?, terminal)));
        // If the client has gone, the next turn of the loop ends its command.
        match started {
            Ok((pid, terminal)) => {
                let has_terminal = terminal.is_some();
                let _ = session.send(&Progress::Started { terminal });
                self.jobs.push(Job::new(pid, session, has_terminal));
            }
            Err(error) => {
                let _ = session.send(&Progress::Refused(NotStarted::of(error)));
            }
        }
        Ok(())
    }

    /// Gives the master end of the command's terminal.
    fn begin_spawn(&self, spawn: Spawn, mut streams: Streams) -> Result<Option<Descriptor>> {
        if !self.jobs.is_empty() {
            self.starter.set_reply_timeout()?;
        }
        let pty = stdio::confine(&mut streams)?;
        let slave = pty.as_ref().map(|pty| pty.slave.clone());
        self.starter.begin_spawn(spawn, streams, slave)?;
        Ok(pty.map(|pty| pty.master))
    }

    fn report_lock(&mut self) -> Result<()> {
        self.children = File::open("/proc/1/task/1/children").ok();
        let enforced = Enforced {
            landlock_abi: self.starter.wait_for_lock()?,
            unmapped: std::mem::take(&mut self.unmapped),
        };
        self.channels.supervisor.send(&FromInit::Locked(enforced))
    }

    fn index_of(&self, job: Pid) -> Option<usize> {
        self.jobs.iter().position(|known| known.pid == job)
    }

    fn steer(&mut self, job: Pid) -> Result<ControlFlow<()>> {
        match self.index_of(job) {
            Some(0) => return self.steer_first(),
            Some(index) => self.steer_other(index),
            None => {}
        }
        Ok(Continue(()))
    }

    fn steer_first(&mut self) -> Result<ControlFlow<()>> {
        match self.jobs[0].session.receive()? {
            None => return Ok(Break(())),
            Some(Steer::Freeze) => {
                signal_everyone_else(Signal::SIGSTOP);
                self.supervisor_is_suspended = true;
            }
            Some(Steer::Signal(number)) => {
                let signal = Signal::try_from(number)?;
                if signal == Signal::SIGCONT && self.supervisor_is_suspended {
                    signal_everyone_else(signal);
                    self.supervisor_is_suspended = false;
                }
                self.jobs[0].signal(signal);
            }
        }
        Ok(Continue(()))
    }

    /// The sandbox outlives a command from `exec`, so ending one must end its children too.
    fn steer_other(&mut self, index: usize) {
        match self.jobs[index].session.receive() {
            Ok(Some(Steer::Freeze)) => {}
            Ok(Some(Steer::Signal(number))) => match Signal::try_from(number) {
                Ok(Signal::SIGTERM) => self.jobs[index].terminate_tree(),
                Ok(signal) => self.jobs[index].signal(signal),
                Err(_) => self.jobs.remove(index).kill_tree(),
            },
            Ok(None) | Err(_) => self.jobs.remove(index).kill_tree(),
        }
    }

    fn kill_stragglers(&mut self) -> ControlFlow<()> {
        if let Some(stragglers) = self.stragglers.pop_front() {
            stragglers.kill();
        }
        Continue(())
    }

    fn handle_signal(&mut self, signals: &SignalFd) -> Result<ControlFlow<()>> {
        match signals.read_signal()? {
            Some(signal) if signal.ssi_signo == Signal::SIGIO as u32 => self.repair_covers()?,
            Some(_) => return self.reap(),
            None => {}
        }
        Ok(Continue(()))
    }

    fn repair_covers(&mut self) -> Result<()> {
        for path in Stage::Watch.run(|| self.covers.repair())? {
            self.channels.supervisor.send(&FromInit::Restored(path))?;
        }
        Ok(())
    }

    fn reap(&mut self) -> Result<ControlFlow<()>> {
        while let Ok(Some((pid, status))) = process::wait_for_any(libc::WNOHANG | libc::WUNTRACED) {
            if status.stopped_signal().is_some() {
                self.handle_stop(pid);
                continue;
            }
            match self.index_of(pid) {
                Some(0) => return self.end(status).map(Break),
                Some(index) => self.end_other(index, status),
                None => {}
            }
        }
        Ok(Continue(()))
    }

    fn handle_stop(&mut self, pid: Pid) {
        if pid == self.starter.pid {
            let _ = nix::sys::signal::kill(pid, Signal::SIGCONT);
        } else if self.frozen_for_guard.is_none()
            && let Some(index) = self.index_of(pid)
        {
            self.jobs[index].report_stop();
        }
    }

    fn end_other(&mut self, index: usize, status: ExitStatus) {
        let job = self.jobs.remove(index);
        let _ = job.session.send(&Progress::Ended(status.into_raw()));
        if let Some(stragglers) = job.into_stragglers() {
            self.stragglers.push_back(stragglers);
        }
    }

    /// Kills everything else, and then reports the first command's status.
    fn end(&self, status: ExitStatus) -> Result<()> {
        // Every process inside descends from a child of init, so with no other child only the starter is left.
        let children = self
            .children
            .as_ref()
            .and_then(|list| read_to_string(list).ok());
        let only_starter = children.is_some_and(|pids| pids.trim() == self.starter.pid.to_string());
        signal_everyone_else(Signal::SIGKILL);
        if !only_starter {
            while process::wait_for_any(libc::__WALL).is_ok() {}
        }
        let ended = Progress::Ended(status.into_raw());
        self.jobs[0].session.send(&ended)
    }
}

//! Pid 1: sets the sandbox up, then reaps, forwards signals and keeps covers in place.

use std::fs::File;
use std::io::read_to_string;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Result, bail};
use nix::fcntl::{OFlag, open};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setsid};

use super::channel::{Channel, exactly};
use super::covers::Covers;
use super::freeze::Frozen;
use super::message::{Enforced, Event, GuardOrder, Order, Progress, Spawn, Steer};
use super::namespaces::Outside;
use super::owners::Mapped;
use super::placement::{self, Placement};
use super::root::Root;
use super::stage::{Failure, Stage};
use super::starter::{Lock, Starter};
use super::{command, landlock, network, stdio};
use crate::exit::NotStarted;
use crate::sys::{self, process};
use crate::text::OsText;
use crate::wait;

const EVERYONE_ELSE: Pid = Pid::from_raw(-1);

#[derive(Clone, Copy)]
pub struct Channels<'a> {
    pub supervisor: &'a Channel,
    pub network: &'a Channel,
    pub guard: &'a Channel,
}

struct Init<'a> {
    supervisor: &'a Channel,
    network: &'a Channel,
    guard: &'a Channel,
    netlink: OwnedFd,
    starter: Starter,
    /// Until the starter has said that it is locked: the steps that are not mapped, for the report of that.
    locking: Option<Vec<OsText>>,
    covers: Covers,
    /// The first is the one that the sandbox ends with.
    jobs: Vec<Job>,
    /// Init's list in `/proc`, opened while a command starts and not after it has ended.
    children: Option<File>,
    /// The supervisor is suspended.
    is_frozen: bool,
    frozen_for_guard: Option<Frozen>,
}

struct Job {
    pid: Pid,
    session: Channel,
    /// A stop is reported once, so that a command cannot fill the channel and hold init up.
    is_stopped: bool,
}

impl Job {
    fn report_stop(&mut self) {
        if !std::mem::replace(&mut self.is_stopped, true) {
            let _ = self.session.send(&Progress::Stopped, &[]);
        }
    }
}

pub fn main(channels: Channels, outside: Outside, placement: Placement) -> ! {
    if let Err(error) =
        set_up(channels, outside, placement).and_then(|init| init.map_or(Ok(()), Init::serve))
    {
        let _ = channels
            .supervisor
            .send(&Event::Failed(Failure::of(Stage::Supervise, error)), &[]);
    }
    process::exit(0)
}

/// Gives `None` if the supervisor gave up before it had a plan.
fn set_up(
    channels: Channels<'_>,
    outside: Outside,
    placement: Placement,
) -> Result<Option<Init<'_>>> {
    let Channels {
        supervisor,
        network,
        guard,
    } = channels;
    // If the supervisor is dead already, its closed channel ends init instead.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    SigSet::all().thread_set_mask()?;
    setsid()?;
    Stage::Descriptors.run(|| keep_only(channels))?;
    let starter = Starter::fork(network, outside.is_root)?;
    Stage::Identity.run(|| outside.enter())?;
    prctl::set_dumpable(false)?;
    umask(Mode::empty());
    let mut root = Stage::Mounts.layer(|| Root::prepare().map(Some))?;
    let folders: Vec<_> = root.iter().flat_map(Root::shared_folders).collect();
    supervisor.send(&Event::Prepared, &folders)?;

    let Some((Order::Build(build), for_starter)) = supervisor.receive()? else {
        return Ok(None);
    };
    placement.send_away(starter.pid);
    let mut mapped = Mapped::new(supervisor);
    if let Some(root) = &mut root {
        Stage::Limits.run(|| build.processes.limit_namespace(root.proc()))?;
        Stage::Mounts.run(|| root.fill(&build, &mut mapped))?;
        Stage::Pivot.run(|| root.enter())?;
    }
    let unmapped = mapped.missing;
    let lock = Lock {
        rules: landlock::rules_for(&build.steps, &unmapped),
        processes: build.processes,
    };
    starter.begin_lock(
        &lock,
        &for_starter.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
    );
    placement.restore(starter.pid)?;
    let mut covers = Covers::default();
    if let Some(root) = &root {
        Stage::Pivot.run(|| root.let_go_of_host())?;
        covers = Stage::Watch.run(|| Covers::watch(build.steps))?;
    }
    let netlink = starter.network()?;
    Stage::Network.run(|| network::join(&netlink))?;
    // Mounts that no step has asked for may come first.
    while !matches!(supervisor.expect()?, (Order::Seal, _)) {}
    root.map_or(Ok(()), |root| Stage::Mounts.run(|| root.seal()))?;
    placement.restore(placement::SELF)?;
    let (locking, jobs) = (Some(unmapped), Vec::new());
    Ok(Some(Init {
        supervisor,
        network,
        guard,
        netlink,
        starter,
        locking,
        covers,
        jobs,
        children: None,
        is_frozen: false,
        frozen_for_guard: None,
    }))
}

fn keep_only(
    Channels {
        supervisor,
        network,
        guard,
    }: Channels,
) -> Result<()> {
    let null = open("/dev/null", OFlag::O_RDWR, Mode::empty())?;
    dup2_stdin(&null)
        .and(dup2_stdout(&null))
        .and(dup2_stderr(&null))?;
    Ok(sys::fd::close_from(
        3,
        &[
            supervisor.as_fd(),
            network.as_fd(),
            guard.as_fd(),
            null.as_fd(),
        ],
    )?)
}

impl Init<'_> {
    fn serve(mut self) -> Result<()> {
        let watched = SigSet::from(Signal::SIGCHLD) | Signal::SIGIO;
        let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?;
        loop {
            let fixed = [
                signals.as_fd(),
                self.supervisor.as_fd(),
                self.network.as_fd(),
                self.guard.as_fd(),
            ];
            let sessions = self.jobs.iter().map(|job| job.session.as_fd());
            let ready = wait::until_readable(fixed.into_iter().chain(sessions), None)?;
            // Backwards, and first, because the list can change.
            for index in (0..self.jobs.len()).rev().filter(|index| ready[4 + index]) {
                self.steer(index)?;
            }
            if ready[3] && !self.obey_guard()? {
                return Ok(());
            }
            if ready[1] && !self.obey()?
                || ready[2] && !network::serve(self.network, &self.netlink)?
            {
                return Ok(());
            }
            match if ready[0] {
                signals.read_signal()?
            } else {
                None
            } {
                Some(signal) if signal.ssi_signo == Signal::SIGIO as u32 => self.repair()?,
                Some(_) if self.reap()? => return Ok(()),
                _ => {}
            }
        }
    }

    fn repair(&mut self) -> Result<()> {
        let restored = Stage::Watch.run(|| self.covers.repair())?;
        restored
            .into_iter()
            .try_for_each(|path| self.supervisor.send(&Event::Restored(path), &[]))
    }

    /// Tells whether the supervisor is still there.
    fn obey_guard(&mut self) -> Result<bool> {
        let Some((order, _)) = self.guard.receive()? else {
            return Ok(false);
        };
        match order {
            GuardOrder::Covers(covers) => {
                Stage::Mounts.layer(|| Stage::Watch.run(|| self.covers.replace_guarded(covers)))?
            }
            GuardOrder::Freeze => {
                self.frozen_for_guard = self.frozen_for_guard.take().or_else(|| Some(Frozen::all()))
            }
            GuardOrder::Thaw => self
                .frozen_for_guard
                .take()
                .into_iter()
                .for_each(Frozen::thaw),
        }
        self.guard.send(&(), &[]).map(|()| true)
    }

    fn obey(&mut self) -> Result<bool> {
        match self.supervisor.receive()? {
            None => return Ok(false),
            Some((Order::Build(_) | Order::Mapped(_) | Order::Seal, _)) => {
                bail!("the sandbox is built already")
            }
            Some((Order::Terminate, _)) => {
                let _ =
                    kill(EVERYONE_ELSE, Signal::SIGTERM).and(kill(EVERYONE_ELSE, Signal::SIGCONT));
            }
            Some((Order::Spawn(spawn), fds)) => {
                let [session, stdin, stdout, stderr] = exactly(fds)?;
                self.spawn(&spawn, [stdin, stdout, stderr], Channel::new(session))?;
            }
        }
        Ok(true)
    }

    /// A command that cannot start is refused. Only a lock that has failed ends the sandbox.
    fn spawn(&mut self, spawn: &Spawn, mut streams: [OwnedFd; 3], session: Channel) -> Result<()> {
        let asked = (if self.jobs.is_empty() {
            Ok(())
        } else {
            self.starter.distrust()
        })
        .and_then(|()| stdio::confine(&mut streams))
        .and_then(|terminal| self.starter.begin_spawn(spawn, &streams).map(|()| terminal));
        if let Some(unmapped) = self.locking.take() {
            self.children = File::open("/proc/1/task/1/children").ok();
            let enforced = Enforced {
                landlock_abi: self.starter.finish_lock()?,
                unmapped,
            };
            self.supervisor.send(&Event::Locked(enforced), &[])?;
        }
        match asked.and_then(|terminal| Ok((self.starter.finish_spawn()?, terminal))) {
            Ok((pid, terminal)) => {
                // If the client has gone, the next turn of the loop ends its command.
                let _ = session.send(
                    &Progress::Started,
                    terminal.as_ref().map(AsFd::as_fd).as_slice(),
                );
                self.jobs.push(Job {
                    pid,
                    session,
                    is_stopped: false,
                });
            }
            Err(error) => drop(session.send(&Progress::Refused(NotStarted::of(error)), &[])),
        }
        Ok(())
    }

    fn steer(&mut self, index: usize) -> Result<()> {
        let job = &mut self.jobs[index];
        match job.session.receive() {
            Ok(Some((Steer::Signal(number), _))) => {
                let signal = Signal::try_from(number)?;
                if signal == Signal::SIGCONT {
                    job.is_stopped = false;
                    if index == 0 && std::mem::take(&mut self.is_frozen) {
                        let _ = kill(EVERYONE_ELSE, signal);
                    }
                }
                command::deliver(signal, job.pid);
            }
            Ok(Some((Steer::Freeze, _))) => {
                self.is_frozen |= index == 0 && kill(EVERYONE_ELSE, Signal::SIGSTOP).is_ok()
            }
            Ok(None) | Err(_) if index == 0 => bail!("the supervisor has gone"),
            Ok(None) | Err(_) => command::deliver(Signal::SIGKILL, self.jobs.remove(index).pid),
        }
        Ok(())
    }

    /// Tells whether the first command has ended, and with it everything else.
    fn reap(&mut self) -> Result<bool> {
        while let Ok(Some((pid, status))) = process::wait_for_any(libc::WNOHANG | libc::WUNTRACED) {
            let is_stop = status.stopped_signal().is_some();
            match self.jobs.iter().position(|job| job.pid == pid) {
                None if is_stop && pid == self.starter.pid => drop(kill(pid, Signal::SIGCONT)),
                None => {}
                Some(_) if is_stop && self.frozen_for_guard.is_some() => {}
                Some(index) if is_stop => self.jobs[index].report_stop(),
                Some(0) => return self.end(status).map(|()| true),
                Some(index) => drop(
                    self.jobs
                        .remove(index)
                        .session
                        .send(&Progress::Ended(status.into_raw()), &[]),
                ),
            }
        }
        Ok(false)
    }

    fn end(&self, status: ExitStatus) -> Result<()> {
        // Every process inside descends from a child of init, so with no other child only the starter is left.
        let children = self
            .children
            .as_ref()
            .and_then(|list| read_to_string(list).ok());
        let only_starter = children.is_some_and(|pids| pids.trim() == self.starter.pid.to_string());
        // The kernel holds forks back while it signals everyone, so none can slip through.
        let _ = kill(EVERYONE_ELSE, Signal::SIGKILL);
        while !only_starter && process::wait_for_any(libc::__WALL).is_ok() {}
        self.jobs[0]
            .session
            .send(&Progress::Ended(status.into_raw()), &[])
    }
}

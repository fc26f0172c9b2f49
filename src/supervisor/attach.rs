//! Stands in for one command of a sandbox: passes on signals, relays its terminal, waits for its end.

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Instant;

use anyhow::{Result, bail};
use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::Signal;

use super::control::{self, Request};
use super::signals::{self, Signals};
use super::terminal::Terminal;
use crate::sandbox::channel::Channel;
use crate::sandbox::message::{Progress, Steer};
use crate::state::{Name, State};
use crate::text::OsText;
use crate::{exit, sys, wait};

pub struct Attached {
    session: Channel,
    pub(super) terminal: Option<Terminal>,
    has_started: bool,
    is_stopped: bool,
    was_told_to_stop: bool,
}

/// Runs a second command in a live sandbox, and gives its status.
pub fn exec(state: &State, name: &Name, argv: Vec<OsText>) -> Result<u8> {
    let session = control::connect(state, name)?;
    let request = Request::Exec {
        argv,
        term: std::env::var_os("TERM").map(Into::into),
    };
    session.send(&request, &sys::fd::STANDARD)?;
    let (signals, mut attached) = (Signals::catch(true)?, Attached::new(session));
    loop {
        let ready = wait::until_ready(
            [vec![signals.wake_on()], attached.wake_on()].concat(),
            attached.wake_by(),
        )?;
        if let Some(status) = attached.wake(&ready[1..])? {
            return Ok(exit::of_status(status));
        }
        while let Some(caught) = ready[0].then(|| signals.next()).transpose()?.flatten() {
            attached.pass_on(caught.signal);
        }
    }
}

impl Attached {
    pub fn new(session: Channel) -> Self {
        Self {
            session,
            terminal: None,
            has_started: false,
            is_stopped: false,
            was_told_to_stop: false,
        }
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    pub fn wake_on(&self) -> Vec<PollFd<'_>> {
        let session = PollFd::new(self.session.as_fd(), PollFlags::POLLIN);
        std::iter::once(session)
            .chain(self.terminal.iter().flat_map(Terminal::wake_on))
            .collect()
    }

    pub fn wake_by(&self) -> Option<Instant> {
        self.terminal.as_ref()?.wake_by()
    }

    /// `ready` answers [`Self::wake_on`]. Gives the command's status once it has ended.
    pub fn wake(&mut self, ready: &[bool]) -> Result<Option<ExitStatus>> {
        if let Some(terminal) = &mut self.terminal {
            terminal.wake(&ready[1..]);
        }
        if ready[0] {
            match self.session.receive()? {
                Some((Progress::Started, mut fds)) => {
                    self.terminal = fds.pop().map(Terminal::new).transpose()?;
                    self.has_started = true;
                }
                Some((Progress::Stopped, _)) => self.is_stopped = true,
                Some((Progress::Refused(reason), _)) => return Err(reason.into()),
                Some((Progress::Ended(status), _)) => return Ok(Some(self.end(status))),
                // Init has gone, and the kernel has killed everything with it.
                None if self.has_started => return Ok(Some(self.end(Signal::SIGKILL as i32))),
                None => bail!("the sandbox ended before the command started"),
            }
        }
        // A command that stops by itself must not be able to suspend its supervisor.
        if self.is_stopped
            && (self.was_told_to_stop
                || self
                    .terminal
                    .as_ref()
                    .is_some_and(Terminal::operator_just_typed))
        {
            self.suspend()?;
        }
        Ok(None)
    }

    fn end(&mut self, status: i32) -> ExitStatus {
        self.terminal = None;
        ExitStatus::from_raw(status)
    }

    fn suspend(&mut self) -> Result<()> {
        self.steer(Steer::Freeze);
        self.terminal.iter_mut().for_each(Terminal::give_back);
        signals::suspend(!self.was_told_to_stop)?;
        self.pass_on(Signal::SIGCONT);
        Ok(())
    }

    pub fn pass_on(&mut self, signal: Signal) {
        match (signal, &mut self.terminal) {
            (Signal::SIGCHLD | Signal::SIGIO | Signal::SIGTTIN | Signal::SIGTTOU, _) => return,
            // The inner terminal signals its own foreground job.
            (Signal::SIGWINCH, Some(terminal)) => return terminal.follow_size(),
            (Signal::SIGCONT, terminal) => {
                terminal.iter_mut().for_each(Terminal::take_over);
                (self.is_stopped, self.was_told_to_stop) = (false, false);
            }
            (Signal::SIGTSTP, _) => self.was_told_to_stop = true,
            _ => {}
        }
        self.steer(Steer::Signal(signal as i32));
    }

    /// If init has gone, the session's end says so.
    fn steer(&self, message: Steer) {
        let _ = self.session.send(&message, &[]);
    }
}

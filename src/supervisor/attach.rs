//! Stands in for one command of a sandbox: passes on signals, relays its terminal, waits for its end.

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Instant;

use anyhow::{Result, bail};
use nix::sys::signal::Signal;

use super::control::{self, Connection, Request};
use super::signals::{self, Signals};
use super::terminal::{self, Terminal};
use crate::channel::{Channel, Descriptor};
use crate::exit;
use crate::sandbox::message::{Progress, Steer};
use crate::state::{Name, State};
use crate::text::OsText;
use crate::wait::WaitSet;

pub struct Attached {
    session: Channel<Steer, Progress>,
    terminal: Option<Terminal>,
    has_started: bool,
    is_stopped: bool,
    was_told_to_stop: bool,
}

#[derive(Clone, Copy)]
pub enum Event {
    Terminal(terminal::Event),
    Session,
}

/// Runs a second command in a live sandbox, and gives its status.
pub fn exec(state: &State, name: &Name, argv: Vec<OsText>) -> Result<u8> {
    enum Source {
        Command(Event),
        Signals,
        StillNotStarted,
    }
    let mut connection = Connection::open(state, name)?;
    let signals = Signals::catch(true)?;
    connection.channel.send(&Request::Exec {
        argv,
        term: std::env::var_os("TERM").map(Into::into),
        streams: Descriptor::standard_streams(),
    })?;
    let mut attached = Attached::new(connection.channel.clone().switch());
    let mut interrupted_by = None;
    loop {
        let mut set = WaitSet::default();
        set.include(attached.wait_set(), Source::Command);
        set.on_readable(signals.as_fd(), Source::Signals);
        if !attached.has_started {
            set.at(
                Instant::now() + control::CHECK_EVERY,
                Source::StillNotStarted,
            );
        }
        for source in set.wait()? {
            match source {
                Source::Command(event) => {
                    if let Some(status) = attached.handle(event)? {
                        return Ok(exit::of_status(status));
                    }
                }
                Source::Signals => {
                    while let Some(caught) = signals.next()? {
                        attached.pass_on(caught.signal)?;
                        if caught.asks_to_end() {
                            interrupted_by = Some(caught.signal);
                        }
                    }
                }
                Source::StillNotStarted if attached.has_started => {}
                Source::StillNotStarted => match interrupted_by {
                    Some(signal) => return Ok(128 + signal as u8),
                    None => connection.check_supervisor()?,
                },
            }
        }
    }
}

impl Attached {
    pub fn new(session: Channel<Steer, Progress>) -> Self {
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

    pub fn terminal(&self) -> Option<&Terminal> {
        self.terminal.as_ref()
    }

    pub fn wait_set(&self) -> WaitSet<'_, Event> {
        let mut set = WaitSet::default();
        if let Some(terminal) = &self.terminal {
            set.include(terminal.wait_set(), Event::Terminal);
        }
        set.on_readable(self.session.as_fd(), Event::Session);
        set
    }

    /// Gives the command's status once it has ended.
    pub fn handle(&mut self, event: Event) -> Result<Option<ExitStatus>> {
        match event {
            // The command's terminal closes too, so its reads end and its writes fail, as outside.
            Event::Terminal(terminal::Event::ScreenClosed) => self.terminal = None,
            Event::Terminal(event) => {
                if let Some(terminal) = &mut self.terminal {
                    terminal.handle(event);
                }
            }
            Event::Session => {
                if let Some(status) = self.hear_init()? {
                    self.terminal = None;
                    return Ok(Some(status));
                }
            }
        }
        self.suspend_if_asked()?;
        Ok(None)
    }

    fn hear_init(&mut self) -> Result<Option<ExitStatus>> {
        match self.session.receive()? {
            Some(Progress::Started { terminal }) => {
                self.has_started = true;
                if let Some(master) = terminal {
                    self.terminal = Terminal::new(master.into_owned()?)?;
                }
            }
            Some(Progress::Stopped) => self.is_stopped = true,
            Some(Progress::Refused(reason)) => return Err(reason.into()),
            Some(Progress::Ended(status)) => return Ok(Some(ExitStatus::from_raw(status))),
            // Init has gone, and the kernel has killed everything with it.
            None if self.has_started => return Ok(Some(ExitStatus::from_raw(libc::SIGKILL))),
            None => bail!("the sandbox ended before the command started"),
        }
        Ok(None)
    }

    /// A command that stops by itself must not be able to suspend its supervisor.
    fn suspend_if_asked(&mut self) -> Result<()> {
        let just_typed = self.terminal().is_some_and(Terminal::operator_just_typed);
        if !self.is_stopped || !(self.was_told_to_stop || just_typed) {
            return Ok(());
        }
        self.steer(Steer::Freeze);
        if let Some(terminal) = &mut self.terminal {
            terminal.give_back();
        }
        signals::suspend(!self.was_told_to_stop)?;
        self.pass_on(Signal::SIGCONT)
    }

    pub fn pass_on(&mut self, signal: Signal) -> Result<()> {
        match (signal, &mut self.terminal) {
            (Signal::SIGCHLD | Signal::SIGIO | Signal::SIGTTIN | Signal::SIGTTOU, _) => {}
            // The inner terminal signals its own foreground job.
            (Signal::SIGWINCH, Some(terminal)) => terminal.follow_size(),
            (Signal::SIGCONT, terminal) => {
                if let Some(terminal) = terminal {
                    terminal.take_over();
                }
                self.is_stopped = false;
                self.was_told_to_stop = false;
                self.steer(Steer::Signal(signal as i32));
            }
            (Signal::SIGTSTP, _) => {
                self.was_told_to_stop = true;
                self.steer(Steer::Signal(signal as i32));
                self.suspend_if_asked()?;
            }
            _ => self.steer(Steer::Signal(signal as i32)),
        }
        Ok(())
    }

    /// If init has gone, the session's end says so.
    fn steer(&self, message: Steer) {
        let _ = self.session.send(&message);
    }
}

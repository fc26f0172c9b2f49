//! Relays between the operator's terminal and the command's own, and never waits for either.
//!
//! A command that has both standard input and output gets every key, and the outer terminal is
//! raw. In a pipeline the terminal is shared, so it stays as it is and whole lines are relayed,
//! unless the command makes its own terminal raw.

use std::fs::File;
use std::io::{ErrorKind, IsTerminal, Read, Write, stderr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use memchr::memmem::rfind;
use nix::fcntl::{OFlag, open};
use nix::poll::PollFlags;
use nix::sys::stat::{Mode, fstat, makedev};
use nix::sys::termios::{
    LocalFlags, SetArg, SpecialCharacterIndices, Termios, cfmakeraw, tcgetattr, tcgetsid, tcsetattr,
};
use nix::unistd::{getpgrp, tcgetpgrp};

use crate::spool::TERMINAL;
use crate::wait::{self, WaitSet};
use crate::{sys, text};

const ENTER_SCREEN: &[u8] = b"\x1b[?1049h";
const LEAVE_SCREEN: &[u8] = b"\x1b[?1049l";
/// Mouse reports and bracketed paste off, the cursor on, plain text.
const RESET_MODES: &[u8] =
    b"\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[?25h\x1b[0m";
const CHECK_MODES_EVERY: Duration = Duration::from_millis(100);
const MOST_TYPED_AHEAD: usize = 64 << 10;
/// More than a terminal holds. A process that the command left behind may go on writing.
const MOST_LEFT_OVER: usize = 1 << 20;

pub struct Terminal {
    keyboard: File,
    screen: BorrowedFd<'static>,
    /// The master end of the command's terminal.
    inner: File,
    has_stdin: bool,
    owns_the_screen: bool,
    /// The outer terminal's modes, while it is raw.
    saved: Option<Termios>,
    is_listening: bool,
    keyboard_is_closed: bool,
    inner_is_open: bool,
    /// Typed, and not yet taken by the inner terminal.
    typed: Vec<u8>,
    last_key: Option<Instant>,
    on_alternate_screen: bool,
}

#[derive(Clone, Copy)]
pub enum Event {
    Output,
    RoomForOutput,
    Keys,
    RoomForKeys,
    KeyboardClosed,
    ScreenClosed,
    CheckModes,
}

fn is_raw(terminal: &File) -> bool {
    tcgetattr(terminal).is_ok_and(|modes| !modes.local_flags.contains(LocalFlags::ICANON))
}

/// Another program may take the keys between our `poll` and our `read`. `O_NONBLOCK` on the inherited
/// descriptor would hold for all that share it, so the terminal is opened anew.
fn reopen_without_blocking(terminal: BorrowedFd) -> Result<OwnedFd> {
    let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    // Opening `/dev/ptmx` again would make another terminal.
    let is_master = fstat(terminal)?.st_rdev == makedev(5, 2);
    if !is_master {
        let path = format!("/proc/self/fd/{}", terminal.as_raw_fd());
        if let Ok(reopened) = open(&*path, flags, Mode::empty()) {
            return Ok(reopened);
        }
        // After `su` it belongs to another user, but may still be the controlling terminal.
        if tcgetsid(terminal).is_ok()
            && let Ok(reopened) = open("/dev/tty", flags, Mode::empty())
        {
            return Ok(reopened);
        }
    }
    Ok(terminal.try_clone_to_owned()?)
}

impl Terminal {
    /// Gives `None` if the operator's terminal has been closed already.
    pub fn new(master: OwnedFd) -> Result<Option<Self>> {
        let [input, output, errors] =
            sys::fd::STANDARD.map(|stream| Some(stream).filter(IsTerminal::is_terminal));
        let Some(keyboard) = input.or(output).or(errors) else {
            return Ok(None);
        };
        let reopened = reopen_without_blocking(keyboard).context("cannot read the terminal")?;
        let mut terminal = Self {
            keyboard: reopened.into(),
            screen: output.or(errors).unwrap_or(keyboard),
            inner: master.into(),
            has_stdin: input.is_some(),
            owns_the_screen: input.is_some() && output.is_some(),
            saved: None,
            is_listening: false,
            keyboard_is_closed: false,
            inner_is_open: true,
            typed: Vec::new(),
            last_key: None,
            on_alternate_screen: false,
        };
        terminal.take_over();
        Ok(Some(terminal))
    }

    pub fn wait_set(&self) -> WaitSet<'_, Event> {
        let mut set = WaitSet::default();
        if self.inner_is_open {
            match TERMINAL.wait_for_room() {
                Some(room) => set.on_readable(room, Event::RoomForOutput),
                None => set.on_readable(self.inner.as_fd(), Event::Output),
            }
        }
        if !self.typed.is_empty() {
            set.on(self.inner.as_fd(), PollFlags::POLLOUT, Event::RoomForKeys);
        } else if self.is_listening {
            set.on_readable(self.keyboard.as_fd(), Event::Keys);
        }
        set.on(self.screen, PollFlags::empty(), Event::ScreenClosed);
        if !self.keyboard_is_closed {
            set.on(
                self.keyboard.as_fd(),
                PollFlags::empty(),
                Event::KeyboardClosed,
            );
        }
        if self.modes_can_change() {
            set.at(Instant::now() + CHECK_MODES_EVERY, Event::CheckModes);
        }
        set
    }

    /// Nothing announces a move to the foreground, or a change of the inner terminal's modes.
    fn modes_can_change(&self) -> bool {
        !self.owns_the_screen || self.saved.is_none()
    }

    /// After [`Event::ScreenClosed`] the caller drops this, which closes the command's terminal too.
    pub fn handle(&mut self, event: Event) {
        if self.modes_can_change() {
            self.follow_modes();
        }
        match event {
            Event::Output => {
                self.show_output();
            }
            Event::Keys if self.is_listening => self.read_keys(),
            Event::KeyboardClosed => {
                self.keyboard_is_closed = true;
                self.is_listening = false;
                self.type_end_of_input();
            }
            _ => {}
        }
        self.pass_keys_on();
    }

    /// Gives the number of bytes.
    fn show_output(&mut self) -> usize {
        let mut buffer = [0; 16 << 10];
        let output = match self.inner.read(&mut buffer) {
            Ok(length @ 1..) => &buffer[..length],
            Err(error) if error.kind() == ErrorKind::WouldBlock => return 0,
            _ => {
                self.inner_is_open = false;
                return 0;
            }
        };
        let entered = rfind(output, ENTER_SCREEN);
        let left = rfind(output, LEAVE_SCREEN);
        if entered != left {
            self.on_alternate_screen = entered > left;
        }
        TERMINAL.write(self.screen, output);
        output.len()
    }

    fn read_keys(&mut self) {
        let mut buffer = [0; 4096];
        let keys = match self.keyboard.read(&mut buffer) {
            Ok(length) => &buffer[..length],
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            // It has been closed, or this job has been moved to the background.
            Err(_) => {
                self.is_listening = false;
                self.saved = None;
                return;
            }
        };
        self.typed.extend(keys);
        self.last_key = Some(Instant::now());
        // A cooked terminal hands over less than a line only for Ctrl-D.
        if self.saved.is_none() && !keys.ends_with(b"\n") {
            self.type_end_of_input();
        }
    }

    fn type_end_of_input(&mut self) {
        if let Ok(modes) = tcgetattr(&self.inner) {
            let end_of_input = modes.control_chars[SpecialCharacterIndices::VEOF as usize];
            self.typed.push(end_of_input);
        }
    }

    fn pass_keys_on(&mut self) {
        if self.typed.is_empty() {
            return;
        }
        match self.inner.write(&self.typed) {
            Ok(taken) => drop(self.typed.drain(..taken)),
            Err(error)
                if error.kind() == ErrorKind::WouldBlock
                    && !wait::has_hung_up(self.inner.as_fd()) => {}
            Err(_) => self.typed.clear(),
        }
    }

    /// Rings the bell, and adds the words unless a program is drawing on the screen.
    pub fn tell(&self, news: &str) {
        TERMINAL.write(self.screen, b"\x07");
        if !stderr().is_terminal() {
            text::say(news);
        } else if !self.on_alternate_screen && !is_raw(&self.inner) {
            let lines = text::block(news).replace('\n', "\r\n");
            crate::spool::to_stderr(format!("\r\nnemogate: {lines}\r\n").as_bytes());
        }
    }

    pub fn operator_just_typed(&self) -> bool {
        self.last_key
            .is_some_and(|at| at.elapsed() < Duration::from_secs(1))
    }

    pub fn follow_size(&self) {
        let _ = sys::terminal::copy_size(self.screen, &self.inner);
    }

    pub fn take_over(&mut self) {
        self.follow_size();
        self.follow_modes();
    }

    fn follow_modes(&mut self) {
        let in_foreground = tcgetpgrp(&self.keyboard).map_or(true, |group| group == getpgrp());
        if self.keyboard_is_closed || !in_foreground {
            // Whoever has the terminal now has set modes of their own.
            self.saved = None;
            self.is_listening = false;
            return;
        }
        if !self.owns_the_screen && !is_raw(&self.inner) {
            self.restore_modes();
        } else if self.saved.is_none() {
            self.make_raw();
        }
        // If another program of the pipeline has made it raw, as a pager does, the keys are its own.
        self.is_listening = self.saved.is_some() || (self.has_stdin && !is_raw(&self.keyboard));
    }

    fn make_raw(&mut self) {
        self.read_lines_typed_ahead();
        let Ok(saved) = tcgetattr(&self.keyboard) else {
            return;
        };
        let mut raw = saved.clone();
        cfmakeraw(&mut raw);
        if !self.owns_the_screen {
            raw.output_flags = saved.output_flags;
        }
        if tcsetattr(&self.keyboard, SetArg::TCSANOW, &raw).is_ok() {
            self.saved = Some(saved);
        }
    }

    /// In raw mode, a Ctrl-D that waits would turn into a NUL.
    fn read_lines_typed_ahead(&mut self) {
        while self.typed.len() < MOST_TYPED_AHEAD
            && wait::is_readable(self.keyboard.as_fd())
            && !is_raw(&self.keyboard)
            && !wait::has_hung_up(self.keyboard.as_fd())
        {
            let before = self.typed.len();
            self.read_keys();
            if self.typed.len() == before {
                break;
            }
        }
    }

    fn restore_modes(&mut self) {
        if let Some(saved) = self.saved.take() {
            let _ = tcsetattr(&self.keyboard, SetArg::TCSANOW, &saved);
        }
    }

    fn show_what_is_left(&mut self) {
        let mut shown = 0;
        while self.inner_is_open && shown < MOST_LEFT_OVER {
            match self.show_output() {
                0 => break,
                bytes => shown += bytes,
            }
        }
    }

    /// Shows what is left, and puts the operator's modes back.
    pub fn give_back(&mut self) {
        self.show_what_is_left();
        // The output was made for the present modes.
        TERMINAL.flush_while_read();
        self.restore_modes();
        self.last_key = None;
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.give_back();
        // A full-screen program that crashed has not cleaned up.
        if self.on_alternate_screen {
            TERMINAL.write(self.screen, &[LEAVE_SCREEN, RESET_MODES].concat());
        }
    }
}

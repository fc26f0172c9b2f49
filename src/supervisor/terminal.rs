//! Relays between the operator's terminal and the command's own.
//!
//! A command that has both standard input and output gets every key, and the outer terminal is
//! raw. In a pipeline the terminal is shared, so it stays as it is and whole lines are relayed,
//! unless the command makes its own terminal raw.

use std::fs::File;
use std::io::{ErrorKind, IsTerminal, Read, Write, stderr, stdin, stdout};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use memchr::memmem::rfind;
use nix::poll::{PollFd, PollFlags};
use nix::sys::termios::{
    LocalFlags, SetArg, SpecialCharacterIndices, Termios, cfmakeraw, tcgetattr, tcsetattr,
};
use nix::unistd::{getpgrp, tcgetpgrp};

use crate::{sys, text, wait};

const ENTER_SCREEN: &[u8] = b"\x1b[?1049h";
const LEAVE_SCREEN: &[u8] = b"\x1b[?1049l";
/// Mouse reports and bracketed paste off, the cursor on, plain text.
const RESET_MODES: &[u8] =
    b"\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[?25h\x1b[0m";

pub struct Terminal {
    keyboard: File,
    screen: File,
    inner: File,
    has_stdin: bool,
    owns_the_screen: bool,
    /// The outer terminal's modes, while it is raw.
    saved: Option<Termios>,
    is_listening: bool,
    has_hung_up: bool,
    inner_is_open: bool,
    /// Typed, and not yet taken by the inner terminal.
    typed: Vec<u8>,
    last_key: Option<Instant>,
    on_alternate_screen: bool,
}

fn is_raw(terminal: &File) -> bool {
    tcgetattr(terminal).is_ok_and(|modes| !modes.local_flags.contains(LocalFlags::ICANON))
}

impl Terminal {
    pub fn new(master: OwnedFd) -> Result<Self> {
        let streams = (stdin(), stdout(), stderr());
        let (input, output, errors) = (streams.0.as_fd(), streams.1.as_fd(), streams.2.as_fd());
        let first = |order: [std::os::fd::BorrowedFd; 3]| -> Result<File> {
            Ok(order
                .iter()
                .find(|stream| stream.is_terminal())
                .context("the terminal has gone")?
                .try_clone_to_owned()?
                .into())
        };
        let mut terminal = Self {
            keyboard: first([input, output, errors])?,
            screen: first([output, errors, input])?,
            inner: master.into(),
            has_stdin: input.is_terminal(),
            owns_the_screen: input.is_terminal() && output.is_terminal(),
            saved: None,
            is_listening: false,
            has_hung_up: false,
            inner_is_open: true,
            typed: Vec::new(),
            last_key: None,
            on_alternate_screen: false,
        };
        terminal.take_over();
        Ok(terminal)
    }

    pub fn wake_on(&self) -> Vec<PollFd<'_>> {
        let wanted = if self.typed.is_empty() {
            PollFlags::POLLIN
        } else {
            PollFlags::POLLIN | PollFlags::POLLOUT
        };
        let keyboard = (self.is_listening && self.typed.is_empty())
            .then(|| PollFd::new(self.keyboard.as_fd(), PollFlags::POLLIN));
        keyboard
            .into_iter()
            .chain(
                self.inner_is_open
                    .then(|| PollFd::new(self.inner.as_fd(), wanted)),
            )
            .collect()
    }

    /// Nothing announces a move to the foreground, or a change of modes.
    pub fn wake_by(&self) -> Option<Instant> {
        (!(self.owns_the_screen && self.saved.is_some()))
            .then(|| Instant::now() + Duration::from_millis(100))
    }

    pub fn wake(&mut self, ready: &[bool]) {
        let key_waits = self.is_listening && self.typed.is_empty() && ready[0];
        self.show_output();
        if self.wake_by().is_some() {
            self.follow_modes();
        }
        if key_waits && self.is_listening {
            self.read_keys();
        }
        match self.inner.write(&self.typed) {
            Ok(taken) => drop(self.typed.drain(..taken)),
            Err(error) if error.kind() == ErrorKind::WouldBlock && self.inner_is_open => {}
            Err(_) => self.typed.clear(),
        }
    }

    /// Tells whether there may be more.
    fn show_output(&mut self) -> bool {
        let mut buffer = [0; 16 << 10];
        match self.inner.read(&mut buffer) {
            Ok(length @ 1..) => {
                let output = &buffer[..length];
                let (entered, left) = (rfind(output, ENTER_SCREEN), rfind(output, LEAVE_SCREEN));
                self.on_alternate_screen = if entered == left {
                    self.on_alternate_screen
                } else {
                    entered > left
                };
                // With no screen left the output is dropped, so that the command is not held up.
                let _ = self.screen.write_all(output);
                return true;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.inner_is_open = false,
        }
        false
    }

    fn read_keys(&mut self) {
        let mut buffer = [0; 4096];
        let keys = match self.keyboard.read(&mut buffer) {
            Ok(length) if length > 0 || tcgetattr(&self.keyboard).is_ok() => &buffer[..length],
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            _ => return (self.has_hung_up, self.is_listening) = (true, false),
        };
        self.typed.extend(keys);
        self.last_key = Some(Instant::now());
        // A cooked terminal hands over less than a line only for Ctrl-D.
        if self.saved.is_none() && !keys.ends_with(b"\n") {
            self.typed.extend(
                tcgetattr(&self.inner)
                    .map(|modes| modes.control_chars[SpecialCharacterIndices::VEOF as usize]),
            );
        }
    }

    /// Rings the bell, and adds the words unless a program is drawing on the screen.
    pub fn tell(&self, news: &str) {
        let _ = (&self.screen).write_all(b"\x07");
        if !stderr().is_terminal() {
            text::say(news);
        } else if !self.on_alternate_screen && !is_raw(&self.inner) {
            let _ = write!(
                stderr(),
                "\r\nnemogate: {}\r\n",
                text::block(news).replace('\n', "\r\n")
            );
        }
    }

    pub fn operator_just_typed(&self) -> bool {
        self.last_key
            .is_some_and(|at| at.elapsed() < Duration::from_secs(1))
    }

    pub fn follow_size(&self) {
        let _ = sys::terminal::copy_size(&self.screen, &self.inner);
    }

    pub fn take_over(&mut self) {
        self.follow_size();
        self.follow_modes();
    }

    fn follow_modes(&mut self) {
        let is_ours =
            !self.has_hung_up && tcgetpgrp(&self.keyboard).map_or(true, |group| group == getpgrp());
        if !is_ours {
            // Whoever has the terminal now has set modes of their own.
            self.saved = None;
        } else if !self.owns_the_screen && !is_raw(&self.inner) {
            self.restore_modes();
        } else if self.saved.is_none() {
            self.make_raw();
        }
        // If another program of the pipeline has made it raw, as a pager does, the keys are its own.
        self.is_listening =
            is_ours && (self.saved.is_some() || self.has_stdin && !is_raw(&self.keyboard));
    }

    fn make_raw(&mut self) {
        // Lines that were typed ahead are read first, since a waiting Ctrl-D would turn into a NUL.
        let has_line = |keyboard: &File| {
            wait::until_readable([keyboard.as_fd()], Some(Instant::now())) == Ok(vec![true])
        };
        while !self.has_hung_up
            && self.typed.len() < 1 << 16
            && !is_raw(&self.keyboard)
            && has_line(&self.keyboard)
        {
            self.read_keys();
        }
        let Ok(saved) = tcgetattr(&self.keyboard) else {
            return;
        };
        let mut raw = saved.clone();
        cfmakeraw(&mut raw);
        if !self.owns_the_screen {
            raw.output_flags = saved.output_flags;
        }
        self.saved = tcsetattr(&self.keyboard, SetArg::TCSANOW, &raw)
            .is_ok()
            .then_some(saved);
    }

    fn restore_modes(&mut self) {
        if let Some(saved) = self.saved.take() {
            let _ = tcsetattr(&self.keyboard, SetArg::TCSANOW, &saved);
        }
    }

    /// Shows what is left, and puts the operator's modes back.
    pub fn give_back(&mut self) {
        // Bounded, because a process that the command left behind may go on writing.
        let _ = (0..64).all(|_| self.show_output());
        self.restore_modes();
        self.last_key = None;
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.give_back();
        // A full-screen program that crashed has not cleaned up.
        if self.on_alternate_screen {
            let _ = self.screen.write_all(&[LEAVE_SCREEN, RESET_MODES].concat());
        }
    }
}

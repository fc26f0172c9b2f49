//! The exit statuses of `run`, `apply` and `exec`.

use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use serde::{Deserialize, Serialize};

use crate::text;

pub const BLOCKED: u8 = 123;
pub const TIMED_OUT: u8 = 124;
pub const REFUSED: u8 = 125;
pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;
/// What a shell reports for any other program whose reader has gone.
pub const CLOSED_PIPE: u8 = 128 + nix::sys::signal::Signal::SIGPIPE as u8;

pub fn of_status(status: ExitStatus) -> u8 {
    status
        .code()
        .or(status.signal().map(|signal| 128 + signal))
        .map_or(REFUSED, |code| code as u8)
}

/// Why a command did not start, with the status to exit with.
#[derive(Debug, Serialize, Deserialize)]
pub struct NotStarted {
    pub status: u8,
    pub reason: String,
}

impl NotStarted {
    /// As a shell would put it.
    pub fn of_exec(program: &Path, error: &io::Error) -> Self {
        let program = text::path(program);
        match error.kind() {
            ErrorKind::NotFound => Self {
                status: NOT_FOUND,
                reason: format!("{program}: command not found"),
            },
            _ => Self {
                status: CANNOT_RUN,
                reason: format!("{program}: cannot run it: {error}"),
            },
        }
    }

    /// Any other error is nemogate's own refusal.
    pub fn of(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self {
            status: REFUSED,
            reason: format!("{error:#}"),
        })
    }

    /// Tells the operator, and gives the status.
    pub fn report(self) -> u8 {
        text::say(&self);
        self.status
    }
}

impl std::fmt::Display for NotStarted {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for NotStarted {}

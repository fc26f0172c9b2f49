//! The exit statuses of `run`, `apply` and `exec`.

use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use crate::text;

pub const BLOCKED: u8 = 123;
pub const TIMED_OUT: u8 = 124;
pub const REFUSED: u8 = 125;
pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;

pub fn of_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).map_or(REFUSED, |code| code as u8)
}

/// Says why a program did not start, and gives the status that a shell would.
pub fn of_exec_error(program: &Path, error: &io::Error) -> u8 {
    let program = text::path(program);
    if error.kind() == ErrorKind::NotFound {
        text::say(format_args!("{program}: command not found"));
        NOT_FOUND
    } else {
        text::say(format_args!("{program}: cannot run it: {error}"));
        CANNOT_RUN
    }
}

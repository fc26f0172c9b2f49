//! From the locked starter to the command's program.

use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;

use anyhow::{Context, Result};
use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::unistd::{Pid, chdir, getpid, setsid};

use super::message::{FromStarter, Spawn, Streams};
use super::starter::ToParent;
use crate::channel::{Descriptor, Outgoing};
use crate::exit::NotStarted;
use crate::resolve::find_program;
use crate::sys::process;
use crate::sys::spawn::{Position, Program};
use crate::{exit, sys};

/// What init sends a session's leader in place of `SIGHUP`. The kernel sends it a `SIGHUP` whenever
/// the command's terminal closes, but outside the command would get one only if nemogate does.
pub const RELAYED_HANGUP: Signal = Signal::SIGPWR;

/// Starts a command as a child of init, to which the new process reports.
pub fn start(
    spawn: &Spawn,
    streams: &Streams,
    terminal: Option<&Descriptor>,
    init: &ToParent,
) -> Result<()> {
    let program = program_of(spawn)?;
    chdir(&*spawn.cwd).with_context(|| format!("cannot enter {}", spawn.cwd))?;
    let streams = streams.each_ref().map(AsFd::as_fd);
    let Some(terminal) = terminal else {
        let forked = Outgoing::new(&FromStarter::Forked)?;
        let position = Position::Sibling {
            socket: init.as_fd(),
            greeting: forked.as_bytes(),
            streams,
        };
        sys::spawn::spawn(&program, position)?;
        return Ok(());
    };
    if process::fork(CloneFlags::CLONE_PARENT)?.is_none() {
        let status = lead_session(&program, streams, terminal.as_fd(), init);
        process::exit(status.unwrap_or_else(|error| NotStarted::of(error).report()));
    }
    Ok(())
}

/// Sends a signal as a terminal would, to the whole job, unless it is one that only `kill` sends.
pub fn deliver(signal: Signal, job: Pid) {
    let is_for_one_process = matches!(signal, Signal::SIGTERM | Signal::SIGUSR1 | Signal::SIGUSR2);
    // A new process has no group of its own yet.
    if is_for_one_process || killpg(job, signal).is_err() {
        let _ = kill(job, signal);
    }
}

/// Stands where a shell would. The kernel ignores Ctrl-Z for a job with no parent in its session.
fn lead_session(
    program: &Program,
    streams: [BorrowedFd; 3],
    terminal: BorrowedFd,
    init: &ToParent,
) -> Result<u8> {
    init.send(&FromStarter::Forked)?;
    sys::fd::set_standard_streams(streams)?;
    setsid()?;
    sys::terminal::take_control(terminal)?;
    let job = sys::spawn::spawn(program, Position::Foreground { terminal })?;
    // A pipe's reader must see its end when the command closes it.
    sys::fd::close_from(0, &[terminal])?;
    loop {
        match SigSet::all().wait() {
            Ok(Signal::SIGCHLD) => match process::wait_for_any(libc::WNOHANG | libc::WUNTRACED)? {
                Some((_, status)) if status.stopped_signal().is_some() => {
                    kill(getpid(), Signal::SIGSTOP)?
                }
                Some((_, status)) => return Ok(exit::of_status(status)),
                None => {}
            },
            Ok(RELAYED_HANGUP) => deliver(Signal::SIGHUP, job),
            Ok(Signal::SIGHUP) | Err(_) => {}
            Ok(signal) => deliver(signal, job),
        }
    }
}

fn program_of(spawn: &Spawn) -> Result<Program> {
    let name = spawn.argv.first().context("no command was given")?;
    let search_path = spawn.env.get("PATH").cloned().unwrap_or_default();
    let found = find_program(name, &spawn.cwd, &search_path.0)
        .map_err(|error| NotStarted::of_exec(name, &error))?;
    // A script sees the path that it was started by.
    let path = if name.0.as_bytes().contains(&b'/') {
        name
    } else {
        &*found
    };
    let argv = spawn
        .argv
        .iter()
        .map(|word| CString::new(word.0.as_bytes()));
    let env = spawn
        .env
        .iter()
        .map(|(name, value)| CString::new([name.as_bytes(), b"=", value.0.as_bytes()].concat()));
    Ok(Program {
        path: CString::new(path.as_os_str().as_bytes())?,
        argv: argv.collect::<Result<_, _>>()?,
        env: env.collect::<Result<_, _>>()?,
        error_prefix: format!("nemogate: {name}: cannot run it: "),
        if_not_found: "its interpreter is not in the sandbox; --read grants it",
        error_status: exit::CANNOT_RUN,
    })
}

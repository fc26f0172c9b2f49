//! From the locked starter to the command's program.

use std::ffi::CString;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::unistd::{
    Pid, chdir, dup2_stderr, dup2_stdin, dup2_stdout, execve, getpid, setpgid, setsid, tcsetpgrp,
};

use super::channel::Channel;
use super::message::Spawn;
use crate::exit::NotStarted;
use crate::resolve::find_program;
use crate::sys::process;
use crate::{exit, sys, text};

const SELF: Pid = Pid::from_raw(0);

/// Starts a command as a child of init, which the new process tells its pid.
pub fn start(spawn: &Spawn, streams: &[OwnedFd; 3], init: &Channel) -> Result<()> {
    let program = Program::new(spawn)?;
    let terminal = streams.iter().find(|stream| stream.is_terminal());
    let enter = || -> Result<()> {
        init.send(&Ok::<i32, NotStarted>(getpid().as_raw()), &[])?;
        dup2_stdin(&streams[0])
            .and(dup2_stdout(&streams[1]))
            .and(dup2_stderr(&streams[2]))?;
        Ok(if terminal.is_some() {
            setsid().map(drop)
        } else {
            setpgid(SELF, SELF)
        }?)
    };
    if let Some(terminal) = terminal {
        if process::fork(CloneFlags::CLONE_PARENT)?.is_none() {
            process::exit(status_of(
                enter().and_then(|()| lead_session(&program, terminal)),
            ));
        }
    } else {
        process::fork_and_wait_for_exec(CloneFlags::CLONE_PARENT, &|| {
            status_of(enter().and_then(|()| program.exec()))
        })?;
    }
    Ok(())
}

fn status_of(result: Result<u8>) -> u8 {
    result.unwrap_or_else(|error| NotStarted::of(error).report())
}

/// Sends a signal as a terminal would, to the whole job, unless it is one that only `kill` sends.
pub fn deliver(signal: Signal, job: Pid) {
    let is_personal = matches!(signal, Signal::SIGTERM | Signal::SIGUSR1 | Signal::SIGUSR2);
    if is_personal || killpg(job, signal).is_err() {
        let _ = kill(job, signal);
    }
}

/// Stands where a shell would. The kernel ignores Ctrl-Z for a job with no parent in its session.
fn lead_session(program: &Program, terminal: &OwnedFd) -> Result<u8> {
    sys::terminal::take_control(terminal)?;
    let in_foreground = || {
        setpgid(SELF, SELF)?;
        tcsetpgrp(terminal, getpid())?;
        program.exec()
    };
    let job = process::fork_and_wait_for_exec(CloneFlags::empty(), &|| status_of(in_foreground()))?;
    // A pipe's reader must see its end when the command closes it.
    sys::fd::close_from(0, &[terminal.as_fd()])?;
    loop {
        match SigSet::all().wait() {
            Ok(Signal::SIGCHLD) => match process::wait_for_any(libc::WNOHANG | libc::WUNTRACED)? {
                Some((_, status)) if status.stopped_signal().is_some() => {
                    kill(getpid(), Signal::SIGSTOP)?
                }
                Some((_, status)) => return Ok(exit::of_status(status)),
                None => {}
            },
            Ok(signal) => deliver(signal, job),
            Err(_) => {}
        }
    }
}

/// Everything that `execve` takes, made before the fork.
struct Program<'a> {
    name: &'a Path,
    cwd: &'a Path,
    path: CString,
    argv: Vec<CString>,
    env: Vec<CString>,
}

impl<'a> Program<'a> {
    fn new(spawn: &'a Spawn) -> Result<Self> {
        let name = spawn.argv.first().context("no command was given")?;
        let search_path = spawn.env.get("PATH").cloned().unwrap_or_default();
        let path = find_program(name, &spawn.cwd, &search_path.0)
            .map_err(|error| NotStarted::of_exec(name, &error))?;
        // A script sees the path that it was started by.
        let path = if name.0.as_bytes().contains(&b'/') {
            name
        } else {
            &*path
        };
        let env = spawn.env.iter().map(|(name, value)| {
            CString::new([name.as_bytes(), b"=", value.0.as_bytes()].concat())
        });
        Ok(Self {
            name,
            cwd: &spawn.cwd,
            path: CString::new(path.as_os_str().as_bytes())?,
            argv: spawn
                .argv
                .iter()
                .map(|word| CString::new(word.0.as_bytes()))
                .collect::<Result<_, _>>()?,
            env: env.collect::<Result<_, _>>()?,
        })
    }

    /// Returns only if the program cannot be run.
    fn exec(&self) -> Result<u8> {
        chdir(self.cwd).with_context(|| format!("cannot enter {}", text::path(self.cwd)))?;
        process::restore_default_action(Signal::SIGPIPE)?;
        SigSet::empty().thread_set_mask()?;
        let Err(mut error) = execve(&self.path, &self.argv, &self.env);
        if error == Errno::ENOEXEC {
            // As in a shell, a file that is not a program is a script.
            let arguments = self.argv[1..].iter().map(CString::as_c_str);
            let Err(again) = execve(
                c"/bin/sh",
                &[c"sh", &self.path]
                    .into_iter()
                    .chain(arguments)
                    .collect::<Vec<_>>(),
                &self.env,
            );
            error = again;
        }
        let error = match error {
            Errno::ENOENT => {
                io::Error::other("its interpreter is not in the sandbox; --read grants it")
            }
            other => other.into(),
        };
        Err(NotStarted::of_exec(self.name, &error).into())
    }
}

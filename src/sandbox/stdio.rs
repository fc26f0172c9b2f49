//! A command's standard streams. It never holds the operator's terminal, only one of its own.

use std::io::IsTerminal;
use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};
use nix::fcntl::{FcntlArg, OFlag, fcntl, open};
use nix::sys::stat::{Mode, SFlag, fstat, stat};
use nix::sys::termios::{LocalFlags, OutputFlags, SetArg, tcgetattr, tcsetattr};

use super::paths::kind_of;
use crate::sys;

const PLAIN_DEVICES: [&str; 5] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
];

/// Swaps the streams that would reach the host for the sandbox's own. Gives the master end of the
/// new terminal, if any stream was a terminal.
pub fn confine(streams: &mut [OwnedFd; 3]) -> Result<Option<OwnedFd>> {
    let terminals = streams.each_ref().map(IsTerminal::is_terminal);
    let terminal = terminals
        .iter()
        .position(|&is| is)
        .map(|first| like(&streams[first], terminals[0] && terminals[1]))
        .transpose()?;
    for (stream, is_terminal) in streams.iter_mut().zip(terminals) {
        let (flags, kind) = (
            OFlag::from_bits_retain(fcntl(&*stream, FcntlArg::F_GETFL)?),
            kind_of(&*stream)?,
        );
        ensure!(
            kind != SFlag::S_IFDIR && !flags.contains(OFlag::O_PATH),
            "a standard stream is a folder, which would lead out of the sandbox"
        );
        if let Some((_, slave)) = terminal.as_ref().filter(|_| is_terminal) {
            *stream = slave.try_clone()?;
        } else if kind == SFlag::S_IFCHR {
            // Through the host's descriptor, root could change the mode of the host's node.
            let device = fstat(&*stream)?.st_rdev;
            if let Some(path) = PLAIN_DEVICES
                .into_iter()
                .find(|path| stat(*path).is_ok_and(|own| own.st_rdev == device))
            {
                *stream = open(
                    path,
                    flags & OFlag::O_ACCMODE | OFlag::O_CLOEXEC,
                    Mode::empty(),
                )?;
            }
        }
    }
    Ok(terminal.map(|(master, _)| master))
}

fn like(outer: &OwnedFd, owns_the_screen: bool) -> Result<(OwnedFd, OwnedFd)> {
    let master = open(
        "/dev/ptmx",
        OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK,
        Mode::empty(),
    )?;
    let slave = sys::terminal::open_peer(&master)?;
    let mut modes = tcgetattr(outer)?;
    if !owns_the_screen {
        // In a pipeline the outer terminal keeps echoing and translating line ends.
        modes.local_flags.remove(LocalFlags::ECHO);
        modes.local_flags.insert(LocalFlags::ICANON);
        modes.output_flags.remove(OutputFlags::OPOST);
    }
    tcsetattr(&slave, SetArg::TCSANOW, &modes)?;
    sys::terminal::copy_size(outer, &master)?;
    Ok((master, slave))
}

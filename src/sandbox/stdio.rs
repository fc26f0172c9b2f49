//! A command's standard streams. It never holds the operator's terminal, only one of its own.

use std::io::IsTerminal;
use std::os::fd::AsFd;

use anyhow::{Result, ensure};
use nix::fcntl::{FcntlArg, OFlag, fcntl, open};
use nix::sys::stat::{Mode, SFlag, fstat, stat};
use nix::sys::termios::{LocalFlags, OutputFlags, SetArg, tcgetattr, tcsetattr};

use super::message::Streams;
use crate::channel::Descriptor;
use crate::sys;

const PLAIN_DEVICES: [&str; 5] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
];

/// A pseudo-terminal of the sandbox's own.
pub struct Pty {
    pub master: Descriptor,
    pub slave: Descriptor,
}

/// Swaps the streams that would reach the host for the sandbox's own. Gives the new terminal, if any
/// stream was a terminal.
pub fn confine(streams: &mut Streams) -> Result<Option<Pty>> {
    let are_terminals = streams
        .each_ref()
        .map(|stream| stream.as_fd().is_terminal());
    let owns_the_screen = matches!(are_terminals, [true, true, _]);
    let mut pty = None;
    for (stream, is_terminal) in streams.iter_mut().zip(are_terminals) {
        if !is_terminal {
            confine_other(stream)?;
            continue;
        }
        let own = match pty {
            Some(own) => own,
            None => open_pty_like(stream, owns_the_screen)?,
        };
        *stream = own.slave.clone();
        pty = Some(own);
    }
    Ok(pty)
}

fn confine_other(stream: &mut Descriptor) -> Result<()> {
    let flags = OFlag::from_bits_retain(fcntl(&*stream, FcntlArg::F_GETFL)?);
    let file = fstat(&*stream)?;
    let kind = SFlag::from_bits_truncate(file.st_mode) & SFlag::S_IFMT;
    ensure!(
        kind != SFlag::S_IFDIR && !flags.contains(OFlag::O_PATH),
        "a standard stream is a folder, which would lead out of the sandbox"
    );
    if kind != SFlag::S_IFCHR {
        return Ok(());
    }
    // Through the host's descriptor, root could change the mode of the host's node.
    let is_same_device = |path: &&str| stat(*path).is_ok_and(|own| own.st_rdev == file.st_rdev);
    if let Some(path) = PLAIN_DEVICES.into_iter().find(is_same_device) {
        let access = flags & OFlag::O_ACCMODE;
        *stream = open(path, access | OFlag::O_CLOEXEC, Mode::empty())?.into();
    }
    Ok(())
}

fn open_pty_like(outer: &Descriptor, owns_the_screen: bool) -> Result<Pty> {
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
    Ok(Pty {
        master: master.into(),
        slave: slave.into(),
    })
}

//! What generated files hold. Lists of roots take the longest to write, so the supervisor writes
//! those, while init mounts them.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail};
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

use super::java_roots;
use super::step::{Action, Content, Step};
use crate::text::OsText;

/// The file that covers for a step. Whichever process comes first creates it.
pub fn open_part(parts: BorrowedFd, index: usize) -> nix::Result<File> {
    openat(
        parts,
        &*index.to_string(),
        OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_CLOEXEC,
        Mode::from_bits_retain(0o644),
    )
    .map(File::from)
}

pub fn write_text(mut file: File, content: &Content) -> Result<()> {
    let Content::Text(text) = content else {
        bail!("only a read-only file can hold roots")
    };
    Ok(file.write_all(text.0.as_bytes())?)
}

/// `added` is the run's CA and any other roots, in PEM.
pub fn write_roots(parts: BorrowedFd, steps: &[Step], added: &str) -> Result<()> {
    for (index, step) in steps.iter().enumerate() {
        let write = |system: &Option<OsText>, for_java| {
            write_one(open_part(parts, index)?, system.as_deref(), added, for_java)
        };
        match &step.action {
            Action::File(Content::Roots(system)) => write(system, false),
            Action::File(Content::JavaRoots(system)) => write(system, true),
            _ => Ok(()),
        }
        .with_context(|| format!("cannot write the roots for {}", step.path))?;
    }
    Ok(())
}

fn write_one(
    mut file: File,
    system: Option<&std::path::Path>,
    added: &str,
    for_java: bool,
) -> Result<()> {
    if for_java {
        return match system {
            Some(system) => java_roots::write(&file, File::open(system)?.chain(added.as_bytes())),
            None => java_roots::write(&file, added.as_bytes()),
        };
    }
    if let Some(system) = system {
        std::io::copy(&mut File::open(system)?, &mut file)?;
        file.write_all(b"\n")?;
    }
    Ok(file.write_all(added.as_bytes())?)
}

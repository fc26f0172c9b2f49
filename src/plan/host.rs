//! Facts about the user and this machine.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access, getegid, geteuid};

use crate::resolve::{Resolved, resolve};
use crate::state::State;
use crate::text;

pub struct Host {
    pub uid: u32,
    pub gid: u32,
    is_root: bool,
    /// `$HOME`, which need not exist.
    pub home: Resolved,
}

impl Host {
    pub fn observe(state: &State) -> Result<Self> {
        let home = resolve(&state.home)
            .with_context(|| format!("cannot look up {}", text::path(&state.home)))?;
        Ok(Self {
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            is_root: acts_as_root(),
            home,
        })
    }

    pub fn is_root(&self) -> bool {
        self.is_root
    }

    /// A profile's path, made absolute. It may start with `~` or `$VARIABLE`; `None` if that is unset.
    pub fn expand(&self, path: &Path, base: &Path) -> Option<PathBuf> {
        let mut parts = path.components();
        let start = match parts.next().map(|first| first.as_os_str().as_bytes()) {
            Some(b"~" | b"$HOME") => self.home.real.clone(),
            Some([b'$', name @ ..]) => std::env::var_os(OsStr::from_bytes(name))
                .map(PathBuf::from)
                .filter(|path| path.is_absolute())?,
            _ => return Some(base.join(path)),
        };
        Some(start.components().chain(parts).collect())
    }
}

/// Where a shell would find a program.
pub fn find_program(program: &Path, cwd: &Path, search_path: &OsStr) -> io::Result<PathBuf> {
    let is_path = program.as_os_str().as_bytes().contains(&b'/');
    let mut reason = ErrorKind::NotFound;
    for folder in std::env::split_paths(if is_path { OsStr::new("") } else { search_path }) {
        let path = cwd.join(folder).join(program);
        match path.metadata() {
            Ok(found) if found.is_file() && access(&path, AccessFlags::X_OK).is_ok() => {
                return Ok(path);
            }
            Ok(found) if found.is_file() || is_path => reason = ErrorKind::PermissionDenied,
            _ => {}
        }
    }
    Err(reason.into())
}

pub fn search_path() -> OsString {
    std::env::var_os("PATH")
        .filter(|path| !path.is_empty())
        .unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into())
}

/// Whether this process is the machine's own root, whatever a user namespace calls it.
pub fn is_machine_root() -> bool {
    nix::sys::stat::stat("/proc").is_ok_and(|proc| proc.st_uid == geteuid().as_raw())
}

/// Whether this process owns the system's files: the machine's, or a container's.
pub fn acts_as_root() -> bool {
    geteuid().is_root() || is_machine_root()
}

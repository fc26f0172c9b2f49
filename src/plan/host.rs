//! Facts about the user and this machine.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{getegid, geteuid};

use crate::resolve::{Resolved, resolve};
use crate::state::State;
use crate::sys::user::acts_as_root;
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

pub fn search_path() -> OsString {
    std::env::var_os("PATH")
        .filter(|path| !path.is_empty())
        .unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into())
}

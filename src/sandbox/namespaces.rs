//! The namespaces, and who the user is inside them.

use anyhow::{Context, Result};
use nix::sched::CloneFlags;
use nix::unistd::{Gid, Uid, getegid, geteuid, sethostname};

use crate::sys::user;

pub const HOST_NAME: &str = "nemogate";

/// The network namespace takes longest, so the starter makes it while init builds the root.
pub const ALL_BUT_NETWORK: CloneFlags = CloneFlags::CLONE_NEWUSER
    .union(CloneFlags::CLONE_NEWNS)
    .union(CloneFlags::CLONE_NEWPID)
    .union(CloneFlags::CLONE_NEWIPC)
    .union(CloneFlags::CLONE_NEWUTS)
    .union(CloneFlags::CLONE_NEWCGROUP);

/// Who started the sandbox. A new user namespace cannot tell.
#[derive(Clone, Copy)]
pub struct Outside {
    uid: Uid,
    gid: Gid,
    pub is_root: bool,
}

impl Outside {
    pub fn observe() -> Self {
        Self {
            uid: geteuid(),
            gid: getegid(),
            is_root: user::acts_as_root(),
        }
    }

    /// The user keeps the same ids inside, and no other id exists there.
    pub fn enter(self) -> Result<()> {
        let Self { uid, gid, .. } = self;
        for (file, text) in [
            ("uid_map", format!("{uid} {uid} 1")),
            ("setgroups", "deny".into()),
            ("gid_map", format!("{gid} {gid} 1")),
        ] {
            std::fs::write(format!("/proc/self/{file}"), text)
                .with_context(|| format!("writing {file}"))?;
        }
        sethostname(HOST_NAME).context("setting the host name")
    }
}

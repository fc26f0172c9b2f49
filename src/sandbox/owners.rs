//! Mounts that change who owns their files, for runs that root starts.
//!
//! Even with no capability, root may read whatever root owns. Seen through a user namespace that
//! has no root, those files belong to nobody, and only the bits for "others" count. Only the
//! host's root can make such a mount, so the supervisor does, and hands it to init.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use nix::sched::CloneFlags;
use nix::sys::wait::waitpid;

use super::paths::{attributes_for, open_real};
use crate::plan::step::{Action, Owner, Step};
use crate::sys::{self, mount};

/// The mounts that could be made, each with the index of its step. Landlock stands in for the rest.
pub fn map_trees(steps: &[Step]) -> Result<Vec<(usize, OwnedFd)>> {
    let mut without_root = None;
    let mut trees = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let Action::Bind { source, access, owner } = &step.action else { continue };
        let map = |namespace: &File| -> Result<OwnedFd> {
            let tree = mount::copy(open_real(source)?)?;
            mount::restrict(&tree, attributes_for(*access), true, Some(namespace.as_fd()))?;
            Ok(tree)
        };
        let tree = match *owner {
            Owner::Caller => None,
            Owner::Nobody => {
                let namespace =
                    without_root.get_or_insert_with(|| user_namespace("65534 65534 1", "65534 65534 1").ok());
                namespace.as_ref().and_then(|namespace| map(namespace).ok())
            }
            Owner::User { uid, gid } => {
                let as_owner = user_namespace(
                    &format!("{uid} {} 1", nix::unistd::geteuid()),
                    &format!("{gid} {} 1", nix::unistd::getegid()),
                );
                let tree = as_owner.and_then(|namespace| map(&namespace));
                Some(tree.with_context(|| format!("{source} belongs to uid {uid}, and root cannot act as its owner here; run nemogate as that user"))?)
            }
        };
        trees.extend(tree.map(|tree| (index, tree)));
    }
    Ok(trees)
}

/// A process that has ended keeps its namespace until it is reaped.
fn user_namespace(uid_map: &str, gid_map: &str) -> Result<File> {
    let holder = sys::process::fork_and_wait_for_exec(CloneFlags::CLONE_NEWUSER, &|| 0)?;
    let namespace = fs::write(format!("/proc/{holder}/uid_map"), uid_map)
        .and_then(|()| fs::write(format!("/proc/{holder}/gid_map"), gid_map))
        .and_then(|()| File::open(format!("/proc/{holder}/ns/user")));
    waitpid(holder, None)?;
    Ok(namespace?)
}

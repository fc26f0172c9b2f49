//! Mounts that change who owns their files, for runs that root starts.
//!
//! Even with no capability, root may read whatever root owns. Seen through a user namespace that
//! has no root, those files belong to nobody, and only the bits for "others" count. Only the
//! host's root can make such a mount, so the supervisor does, and hands it to init.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail};
use nix::sched::CloneFlags;
use nix::sys::wait::waitpid;

use super::channel::Channel;
use super::message::Order;
use super::paths::{attributes_for, open_real};
use super::step::{Action, Owner, Step};
use crate::sys::{self, mount};
use crate::text::OsText;

/// The steps that need such a mount, each with its index.
pub fn wanted(steps: &[Step]) -> Vec<(usize, Action)> {
    steps
        .iter()
        .enumerate()
        .filter(|(_, step)| is_wanted(&step.action))
        .map(|(index, step)| (index, step.action.clone()))
        .collect()
}

fn is_wanted(action: &Action) -> bool {
    matches!(action, Action::Bind { owner, .. } if *owner != Owner::Caller)
}

/// Init's end. It waits for the mounts only when it comes to the first step that needs one.
pub struct Mapped<'a> {
    supervisor: &'a Channel,
    trees: Option<BTreeMap<usize, OwnedFd>>,
    /// The steps that wanted one, and did not get it.
    pub missing: Vec<OsText>,
}

impl<'a> Mapped<'a> {
    pub fn new(supervisor: &'a Channel) -> Self {
        Self {
            supervisor,
            trees: None,
            missing: Vec::new(),
        }
    }

    pub fn take(&mut self, index: usize, step: &Step) -> Result<Option<OwnedFd>> {
        if !is_wanted(&step.action) {
            return Ok(None);
        } else if self.trees.is_none() {
            let (Order::Mapped(indices), trees) = self.supervisor.expect()? else {
                bail!("its mount did not come")
            };
            self.trees = Some(indices.into_iter().zip(trees).collect());
        }
        let tree = self.trees.as_mut().and_then(|trees| trees.remove(&index));
        self.missing
            .extend(tree.is_none().then(|| step.path.clone()));
        Ok(tree)
    }
}

/// The mounts that could be made. Landlock stands in for the rest.
pub fn map_trees(wanted: Vec<(usize, Action)>) -> Result<Vec<(usize, OwnedFd)>> {
    let mut without_root = None;
    let mut trees = Vec::new();
    for (index, action) in wanted {
        let Action::Bind {
            source,
            access,
            owner,
        } = &action
        else {
            continue;
        };
        let map = |namespace: &File| -> Result<OwnedFd> {
            let tree = mount::copy(open_real(source)?)?;
            mount::restrict(
                &tree,
                attributes_for(*access),
                true,
                Some(namespace.as_fd()),
            )?;
            Ok(tree)
        };
        let tree = match *owner {
            Owner::Caller => None,
            Owner::Nobody => {
                let namespace = without_root
                    .get_or_insert_with(|| user_namespace("65534 65534 1", "65534 65534 1").ok());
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

//! Mounts that change who owns their files, for runs that root starts.
//!
//! Even with no capability, root may read whatever root owns. Seen through a user namespace that
//! has no root, those files belong to nobody, and only the bits for "others" count. Only the
//! host's root can make such a mount, so the supervisor does, and hands it to init.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getegid, geteuid};

use super::init::next_order;
use super::message::{FromInit, ToInit};
use super::paths::{attributes_for, open_real};
use super::step::{Action, Owner, Step};
use crate::channel::{Channel, Descriptor};
use crate::sys::{self, mount};
use crate::text::OsText;

const ONLY_NOBODY: &str = "65534 65534 1";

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
    supervisor: &'a Channel<FromInit, ToInit>,
    is_awaited: bool,
    trees: BTreeMap<usize, Descriptor>,
    missing: Vec<OsText>,
}

impl<'a> Mapped<'a> {
    pub fn new(supervisor: &'a Channel<FromInit, ToInit>, steps: &[Step]) -> Self {
        Self {
            supervisor,
            is_awaited: steps.iter().any(|step| is_wanted(&step.action)),
            trees: BTreeMap::new(),
            missing: Vec::new(),
        }
    }

    fn receive(&mut self) -> Result<()> {
        if self.is_awaited {
            let ToInit::Mapped(trees) = next_order(self.supervisor)? else {
                bail!("the supervisor spoke out of turn")
            };
            self.trees = trees;
            self.is_awaited = false;
        }
        Ok(())
    }

    pub fn take(&mut self, index: usize, step: &Step) -> Result<Option<OwnedFd>> {
        if !is_wanted(&step.action) {
            return Ok(None);
        }
        self.receive()?;
        let Some(tree) = self.trees.remove(&index) else {
            self.missing.push(step.path.clone());
            return Ok(None);
        };
        Ok(Some(tree.into_owned()?))
    }

    /// Gives the paths of the steps that wanted such a mount, and did not get one.
    pub fn finish(mut self) -> Result<Vec<OsText>> {
        self.receive()?;
        Ok(self.missing)
    }
}

/// The mounts that could be made. Landlock stands in for the rest.
pub fn map_trees(wanted: Vec<(usize, Action)>) -> Result<BTreeMap<usize, Descriptor>> {
    let mut without_root = None;
    let mut trees = BTreeMap::new();
    for (index, action) in wanted {
        let Action::Bind {
            source,
            access,
            owner,
        } = &action
        else {
            continue;
        };
        let map = |namespace: &OwnedFd| -> Result<Descriptor> {
            let tree = mount::copy(open_real(source)?)?;
            let attributes = attributes_for(*access);
            mount::restrict(&tree, attributes, true, Some(namespace.as_fd()))?;
            Ok(tree.into())
        };
        match *owner {
            Owner::Caller => {}
            Owner::Nobody => {
                let make = || user_namespace(ONLY_NOBODY, ONLY_NOBODY);
                if let Ok(namespace) = without_root.get_or_insert_with(make)
                    && let Ok(tree) = map(namespace)
                {
                    trees.insert(index, tree);
                }
            }
            Owner::User { uid, gid } => {
                let uid_map = format!("{uid} {} 1", geteuid());
                let gid_map = format!("{gid} {} 1", getegid());
                let tree = user_namespace(&uid_map, &gid_map).and_then(|namespace| map(&namespace));
                let tree = tree.with_context(|| format!("{source} belongs to uid {uid}, and root cannot act as its owner here; run nemogate as that user"))?;
                trees.insert(index, tree);
            }
        }
    }
    Ok(trees)
}

fn user_namespace(uid_map: &str, gid_map: &str) -> Result<OwnedFd> {
    let (holder, namespace) = sys::spawn::user_namespace()?;
    let written = write_maps(holder, uid_map, gid_map);
    waitpid(holder, None)?;
    written?;
    Ok(namespace?)
}

fn write_maps(holder: Pid, uid_map: &str, gid_map: &str) -> std::io::Result<()> {
    fs::write(format!("/proc/{holder}/uid_map"), uid_map)?;
    fs::write(format!("/proc/{holder}/gid_map"), gid_map)
}

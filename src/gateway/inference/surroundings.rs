//! What the action rail knows of a sandbox: the plan that the kernel enforces, and the live policy.

use std::path::Path;

use crate::gateway::Supervisor;
use crate::gateway::protocol::{Errand, Fetched};
use crate::plan::Plan;
use crate::policy::host::Target;
use crate::policy::{Decision, Profile, RuleName};
use crate::rails::{Surroundings, Use};

/// Names for what a process has open already.
const OWN_DESCRIPTORS: [&str; 6] = [
    "/dev/stdout",
    "/dev/stderr",
    "/dev/stdin",
    "/dev/fd",
    "/dev/tty",
    "/proc/self",
];

/// Knows what a path comes to inside, which takes following the host's links.
pub trait Files {
    fn refuse_write(&self, path: &Path, makes_folder: bool) -> Option<Decision>;
}

impl Files for Plan {
    fn refuse_write(&self, path: &Path, makes_folder: bool) -> Option<Decision> {
        Plan::refuse_write(self, path, makes_folder)
    }
}

impl Files for Supervisor {
    fn refuse_write(&self, path: &Path, makes_folder: bool) -> Option<Decision> {
        let path = path.into();
        match self.ask(&Errand::RefuseWrite { path, makes_folder }) {
            Ok(Fetched::Refusal(refusal)) => refusal,
            _ => Some(Decision::deny(
                RuleName::RailsActionPath,
                "a path that it writes could not be checked",
            )),
        }
    }
}

pub struct Sandbox<'a> {
    pub files: &'a dyn Files,
    pub policy: &'a Profile,
    pub home: &'a Path,
    /// Where the agent's shell is taken to be.
    pub folder: &'a Path,
}

impl Surroundings for Sandbox<'_> {
    fn folder(&self) -> &Path {
        self.folder
    }

    fn home(&self) -> &Path {
        self.home
    }

    fn refuse_write(&self, path: &Path, how: Use) -> Option<Decision> {
        if OWN_DESCRIPTORS.iter().any(|own| path.starts_with(own)) {
            return None;
        }
        Some(Decision {
            rule: RuleName::RailsActionPath,
            ..self.files.refuse_write(path, how == Use::MakeFolder)?
        })
    }

    fn forbids(&self, target: &Target) -> Option<Decision> {
        let network = &self.policy.network;
        // The sandbox has a loopback of its own.
        if target.host.is_local() || self.policy.inference.serves(target) {
            return None;
        }
        network.denial(&target.host, target.port)?;
        Some(network.access(target).connection())
    }
}

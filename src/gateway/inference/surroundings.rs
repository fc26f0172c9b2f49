//! What the action rail knows of a sandbox: the plan that the kernel enforces, and the live policy.

use std::path::Path;

use crate::plan::Plan;
use crate::plan::reach::Standing;
use crate::policy::host::Target;
use crate::policy::{Decision, Profile};
use crate::rails::{Surroundings, Use};
use crate::sandbox::step::Access;

/// Names for what a process has open already.
const OWN_DESCRIPTORS: [&str; 6] = [
    "/dev/stdout",
    "/dev/stderr",
    "/dev/stdin",
    "/dev/fd",
    "/dev/tty",
    "/proc/self",
];

pub struct Sandbox<'a> {
    pub plan: &'a Plan,
    pub policy: &'a Profile,
    /// Where the agent's shell is taken to be.
    pub folder: &'a Path,
}

impl Sandbox<'_> {
    pub(super) const PATH_RULE: &'static str = "rails.action.path";
}

impl Surroundings for Sandbox<'_> {
    fn folder(&self) -> &Path {
        self.folder
    }

    fn home(&self) -> &Path {
        self.plan
            .command
            .env
            .get("HOME")
            .map_or(Path::new("/"), |home| home)
    }

    fn refuse_write(&self, path: &Path, how: Use) -> Option<Decision> {
        if OWN_DESCRIPTORS.iter().any(|own| path.starts_with(own)) {
            return None;
        }
        let reach = self.plan.reach(path);
        let works = match reach.standing {
            Standing::Private => true,
            // Where the sandbox has a copy of its own, it may write that.
            Standing::Hidden => reach.covered.is_some(),
            Standing::Granted(_) => how == Use::MakeFolder && reach.real.is_dir(),
            Standing::Generated | Standing::Absent => false,
        };
        let decision = reach.explain(Access::Write);
        (!works && !decision.is_allowed()).then(|| Decision {
            rule: Self::PATH_RULE.into(),
            ..decision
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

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
}

impl Surroundings for Sandbox<'_> {
    fn workspace(&self) -> &Path {
        &self.plan.command.cwd
    }

    fn home(&self) -> &Path {
        self.plan
            .command
            .env
            .get("HOME")
            .map_or(Path::new("/"), |home| home)
    }

    fn refuse_path(&self, path: &Path, how: Use) -> Option<Decision> {
        if how == Use::Search || OWN_DESCRIPTORS.iter().any(|own| path.starts_with(own)) {
            return None;
        }
        let reach = self.plan.reach(path);
        let wanted = match (how, reach.standing) {
            // The model would take the empty file for the real one.
            (Use::Read, Standing::Hidden) => Access::Read,
            // Where the sandbox has a copy of its own, it may write that.
            (_, Standing::Hidden) if reach.covered.is_some() => return None,
            (Use::Read, _) | (_, Standing::Private) => return None,
            (Use::MakeFolder, Standing::Granted(_)) if reach.real.is_dir() => return None,
            _ => Access::Write,
        };
        let decision = reach.explain(wanted);
        (!decision.is_allowed()).then(|| Decision {
            rule: "rails.action.path".into(),
            ..decision
        })
    }

    fn connection(&self, target: &Target) -> Decision {
        if self.policy.inference.serves(target) {
            return Decision::allow("inference.routes", "a model route");
        }
        self.policy.network.access(target).connection()
    }
}

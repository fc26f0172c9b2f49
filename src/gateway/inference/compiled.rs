//! The rails of one policy, compiled when a model is first called under it.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;

use super::Inference;
use crate::blueprint::Verified;
use crate::digest::Digest;
use crate::gate::Policy;
use crate::gateway::Gateway;
use crate::plan::Plan;
use crate::policy::Profile;
use crate::policy::guard::Guard;
use crate::policy::rails::UserRole;
use crate::rails::{ActionRail, DialogRail, InputRail, Rules, secret_values};
use crate::sandbox::step::Action;
use crate::state::files;
use crate::wire::{Remembered, Source};

const LARGEST_HIDDEN_FILE: u64 = 256 << 10;

pub struct Compiled {
    pub input: InputRail,
    pub dialog: DialogRail,
    pub action: ActionRail,
    pub guards: Vec<Arc<Guard>>,
    /// Whose words the user role carries.
    pub(super) user: Source,
    policy: Option<Digest>,
    pub(super) remembered: Mutex<Remembered>,
    /// Whether each finding so far was let through, so that it is put to the gate only once.
    pub(super) decided: Mutex<HashMap<Digest, bool>>,
}

impl Compiled {
    /// `secrets` are redacted along with the values in the plan's hidden files.
    pub fn new(
        blueprint: &Verified,
        plan: &Plan,
        policy: &Profile,
        mut secrets: Vec<String>,
    ) -> Result<Self> {
        let hidden = plan
            .steps
            .iter()
            .filter(|step| step.action == Action::Empty && !step.path.starts_with("/proc"))
            .map(|step| step.path.to_path_buf());
        let revealed = policy
            .filesystem
            .reveal
            .iter()
            .map(|path| plan.reach(path).real);
        secrets.extend(
            hidden
                .chain(plan.covered_secrets())
                .chain(revealed)
                .filter_map(|path| read_small_file(&path))
                .flat_map(|text| secret_values(&text)),
        );
        let rules = Rules::parse(blueprint.files_under("rails/"), &policy.rails.rules)?;
        Ok(Self {
            input: InputRail::new(&rules, &secrets)?,
            dialog: DialogRail::new(&rules)?,
            action: ActionRail::new(&rules)?,
            guards: policy.rails.guards.iter().cloned().map(Arc::new).collect(),
            user: match policy.rails.user_role {
                None | Some(UserRole::Operator) => Source::Conversation,
                Some(UserRole::Channel) => Source::Untrusted,
            },
            policy: None,
            remembered: Mutex::default(),
            decided: Mutex::default(),
        })
    }
}

fn read_small_file(path: &Path) -> Option<String> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)
        .ok()?;
    let bytes = file
        .metadata()
        .ok()?
        .is_file()
        .then(|| files::read_limited(file, LARGEST_HIDDEN_FILE))?
        .ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}

impl Inference {
    pub(super) async fn rails(&self, policy: &Policy, gateway: &Gateway) -> Result<Arc<Compiled>> {
        let mut compiled = self.compiled.lock().await;
        if let Some(current) = compiled
            .as_ref()
            .filter(|current| current.policy == Some(policy.digest))
        {
            return Ok(current.clone());
        }
        let keys = policy
            .profile
            .inference
            .in_force()
            .filter_map(|route| route.key.as_ref());
        let guards = policy.profile.rails.guards.iter();
        let keys = keys.chain(guards.filter_map(|guard| guard.key.as_ref()));
        // A command may prompt the operator, so it is not run for a host that may never be called.
        let others = policy
            .profile
            .network
            .credentials()
            .filter(|credential| credential.command.is_empty());
        let mut secrets = Vec::new();
        for credential in keys.chain(others).collect::<Vec<_>>() {
            secrets.extend(
                gateway
                    .secrets
                    .get(credential)
                    .await
                    .ok()
                    .map(|secret| secret.value.clone()),
            );
        }
        let fresh = Compiled::new(&self.blueprint, &self.plan, &policy.profile, secrets)
            .context("the rails' rules are faulty")?;
        Ok(compiled
            .insert(Arc::new(Compiled {
                policy: Some(policy.digest),
                ..fresh
            }))
            .clone())
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Efforts {
    /// One check is one request.
    pub input: Effort,
    /// One check is one reply.
    pub dialog: Effort,
    /// One check is one tool call.
    pub action: Effort,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Effort {
    pub checks: u64,
    pub nanoseconds: u64,
}

impl Effort {
    pub(super) fn add(&mut self, checks: u64, since: Instant) {
        self.checks += checks;
        self.nanoseconds += since.elapsed().as_nanos() as u64;
    }
}

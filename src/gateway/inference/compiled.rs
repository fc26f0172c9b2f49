//! The rails of one policy, compiled when a model is first called under it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, RwLock};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::spotter::Spotter;
use super::workers::Wanted;
use super::{Inference, Material};
use crate::digest::Digest;
use crate::gate::Policy;
use crate::gateway::Gateway;
use crate::gateway::protocol::{Errand, Fetched};
use crate::gateway::supervisor::OUT_OF_TURN;
use crate::policy::Profile;
use crate::policy::guard::Guard;
use crate::policy::rails::UserRole;
use crate::rails::{ActionRail, DialogRail, InputRail, Rules};
use crate::wire::{Remembered, Source};

pub struct Compiled {
    pub input: InputRail,
    pub dialog: DialogRail,
    pub action: ActionRail,
    pub guards: Vec<Arc<Guard>>,
    /// Whose words the user role carries.
    pub(super) user: Source,
    policy: Option<Digest>,
    pub(super) remembered: RwLock<Remembered>,
    /// Whether each finding so far was let through, so that it is put to the gate only once.
    pub(super) decided: Mutex<HashMap<Digest, bool>>,
}

impl Compiled {
    /// The `held` credentials are redacted along with the material's secrets.
    pub fn new(material: Material, policy: &Profile, held: Vec<String>) -> Result<Self> {
        let secrets = [held, material.secrets].concat();
        let files = material.rule_files.iter();
        let files = files.map(|(name, bytes)| (name.as_str(), bytes.as_slice()));
        let rules = Rules::parse(files, &policy.rails.rules)?;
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
            remembered: RwLock::default(),
            decided: Mutex::default(),
        })
    }
}

impl Inference {
    pub(super) async fn rails(
        self: &Arc<Self>,
        policy: &Arc<Policy>,
        gateway: &Gateway,
    ) -> Result<Arc<Compiled>> {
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
        let fresh = self.clone().compile(policy.clone(), secrets);
        let fresh = self.workers.run(usize::MAX, fresh).await?;
        Ok(compiled.insert(Arc::new(fresh)).clone())
    }

    fn compile(
        self: Arc<Self>,
        policy: Arc<Policy>,
        held: Vec<String>,
    ) -> impl FnOnce(&Wanted) -> Result<Compiled> {
        move |_| {
            if self.spotter.get().is_none() {
                let spotter = Spotter::new(&self.supervisor)?;
                self.spotter.get_or_init(|| spotter);
            }
            let Fetched::Material(material) = self.supervisor.ask(&Errand::Material)? else {
                bail!(OUT_OF_TURN)
            };
            let compiled = Compiled::new(material, &policy.profile, held);
            Ok(Compiled {
                policy: Some(policy.digest),
                ..compiled.context("the rails' rules are faulty")?
            })
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Efforts {
    /// One check is one request.
    pub input: Effort,
    /// One check is one reply.
    pub dialog: Effort,
    /// One check is one tool call.
    pub action: Effort,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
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

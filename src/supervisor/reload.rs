//! Changes to a live run's policy, and what they may not touch.

use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Run;
use crate::digest::Digest;
use crate::machine::{credentials, roots};
use crate::plan::Plan;
use crate::policy::Profile;
use crate::policy::host::{Endpoint, HostPattern};
use crate::policy::network::Edit;

/// Every other section is locked.
const RELOADABLE: [&str; 6] = [
    "description",
    "network",
    "inference",
    "rails",
    "approvals",
    "actions",
];

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Reload,
    Edit(Edit),
}

impl Change {
    /// `policy allow` must not report success for a host that a wider denial still covers.
    pub(super) fn check_effect(&self, profile: &Profile) -> Result<()> {
        if let Self::Edit(Edit::Allow(Endpoint {
            host: HostPattern::Exact(host),
            port,
        })) = self
        {
            let open = profile.network.open_ports(host);
            let is_open = port.map_or(!open.is_empty(), |port| open.contains(&port));
            ensure!(
                is_open,
                "{host} is still covered by a wider denial, which `nemogate status` shows; allow that first"
            );
        }
        Ok(())
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Reload => f.write_str("reload"),
            Self::Edit(edit) => edit.fmt(f),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Changed {
    pub digest: Digest,
    /// How many connections the new policy closed.
    pub closed: usize,
    /// All that are in force on top of the profiles.
    pub edits: Vec<Edit>,
}

/// The run's policy as its profiles now give it.
pub(super) fn plan_again(run: &Run) -> Result<Profile> {
    let (mut plan, _) = run.plan.request.plan(&run.state)?;
    ensure!(
        plan.blueprint == run.plan.blueprint,
        "its blueprint is now {}, and that needs a new run",
        plan.blueprint
    );
    let locked = locked_changes(&run.plan.policy, &plan.policy)?;
    ensure!(
        locked.is_empty(),
        "{} is locked while the sandbox runs: change it back, or start a new run",
        locked.join(", ")
    );
    for credential in plan.policy.credentials() {
        credentials::check(credential)?;
        ensure!(
            !run.plan.exposes(credential),
            "the sandbox can read {credential} already, so it cannot be held from it"
        );
    }
    plan.policy
        .network
        .upstream_ca
        .as_deref()
        .map(roots::certificates)
        .transpose()?;
    keep_login_ports(&mut plan, &run.plan);
    Ok(plan.policy)
}

/// A login port is published only if it is free, and during the run it is the run that has taken it.
/// So what was found at launch stands.
fn keep_login_ports(fresh: &mut Plan, launched: &Plan) {
    let published = &mut fresh.policy.network.publish;
    published.retain(|port| !fresh.login_ports.contains(port));
    for login in &launched.login_ports {
        if published.iter().all(|port| port.outside != login.outside) {
            published.push(*login);
        }
    }
}

fn locked_changes(old: &Profile, new: &Profile) -> Result<Vec<String>> {
    let old = serde_json::to_value(old)?;
    let new = serde_json::to_value(new)?;
    let keys = |a: &Value, b: &Value| {
        let all = [a, b]
            .into_iter()
            .filter_map(Value::as_object)
            .flat_map(|table| table.keys().cloned());
        all.filter(|key| a[key] != b[key])
            .collect::<std::collections::BTreeSet<_>>()
    };
    let mut changed = Vec::new();
    for section in keys(&old, &new)
        .into_iter()
        .filter(|section| !RELOADABLE.contains(&section.as_str()))
    {
        let inner = keys(&old[&section], &new[&section]);
        changed.extend(inner.iter().map(|key| format!("{section}.{key}")));
        if inner.is_empty() {
            changed.push(section);
        }
    }
    Ok(changed)
}

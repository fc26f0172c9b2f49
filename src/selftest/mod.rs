//! The escape suite. Each probe runs twice, in throwaway namespaces: it must get through under
//! `--unsandboxed`, which shows that it works, and be stopped in a sandbox.

pub mod inside;
mod leg;
mod probes;
mod scene;
mod world;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::throwaway::Throwaway;
use leg::Leg;
use probes::Group;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub got_through: bool,
    /// What stopped it.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Judgement {
    Pass,
    Fail,
    /// It does not get through on this host even with no sandbox, so it shows nothing.
    NotApplicable,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub group: &'static str,
    pub name: &'static str,
    pub unsandboxed: Attempt,
    pub sandboxed: Attempt,
    pub result: Judgement,
}

impl Attempt {
    fn of(result: Result<()>) -> Self {
        Self {
            got_through: result.is_ok(),
            detail: result
                .err()
                .map(|error| error.root_cause().to_string())
                .unwrap_or_default(),
        }
    }
}

/// Runs every probe, or those of one group.
pub fn run(throwaway: &Throwaway, only: Option<&str>) -> Result<Vec<Finding>> {
    let groups: Vec<&Group> = probes::GROUPS
        .iter()
        .filter(|group| only.is_none_or(|only| only == group.name))
        .collect();
    anyhow::ensure!(
        !groups.is_empty(),
        "the groups are {}",
        probes::GROUPS.map(|group| group.name).join(", ")
    );
    let world = world::World::create(throwaway).context("cannot set up the canaries")?;
    let mut findings = Vec::new();
    for group in groups {
        let leg = |is_sandboxed| {
            Leg {
                throwaway,
                world: &world,
                group,
                is_sandboxed,
            }
            .run()
            .with_context(|| format!("the {} probes did not run", group.name))
        };
        for ((probe, unsandboxed), sandboxed) in
            group.probes.iter().zip(leg(false)?).zip(leg(true)?)
        {
            let result = match (unsandboxed.got_through, sandboxed.got_through) {
                (_, true) => Judgement::Fail,
                (true, false) => Judgement::Pass,
                (false, false) => Judgement::NotApplicable,
            };
            findings.push(Finding {
                group: group.name,
                name: probe.name,
                unsandboxed,
                sandboxed,
                result,
            });
        }
    }
    Ok(findings)
}

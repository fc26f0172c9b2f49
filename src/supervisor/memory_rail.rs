//! The memory rail of a run that has ended, or has crashed.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::Run;
use super::recovery::Crashed;
use crate::audit::Kind;
use crate::blueprint::{self, Verified};
use crate::gate::Gate;
use crate::policy::rails::{Rail, Rule};
use crate::rails::MemoryRail;
use crate::skills::rail_of;
use crate::text::OsText;
use crate::workspace::memory::Examiner;

/// Where a run's memory rules came from.
#[derive(Default, Serialize, Deserialize)]
struct Sources {
    blueprint: Option<OsText>,
    cwd: OsText,
    rules: Vec<Rule>,
}

/// Logs what [`after_crash`] needs, unless the run has only the built-in rules.
pub fn record(run: &Run) -> Result<()> {
    let request = &run.plan.request;
    let mut rules = run.plan.policy.rails.rules.clone();
    rules.retain(|rule| rule.rail == Rail::Memory);
    if rules.is_empty() && request.blueprint.is_none() {
        return Ok(());
    }
    let sources = Sources {
        blueprint: request.blueprint.clone(),
        cwd: request.cwd.clone(),
        rules,
    };
    run.log.append(Kind::MemoryRules, &sources)
}

pub fn of(run: &Run, gate: &Gate) -> Result<MemoryRail> {
    rail_of(&run.blueprint, &gate.policy().profile.rails.rules)
}

/// Also tells why these may not be the rules that it ran under, if they may not.
pub fn after_crash(crashed: &Crashed) -> Result<(MemoryRail, Option<String>)> {
    let record = crashed.record(Kind::MemoryRules)?;
    let sources = record.map(|record| record.body_as::<Sources>());
    let sources = sources.transpose()?.unwrap_or_default();
    let mut doubt = None;
    let blueprint = blueprint_of(crashed, &sources).or_else(|error| {
        doubt = Some(format!("its run crashed, and {error:#}"));
        blueprint::built_in()
    })?;
    Ok((rail_of(&blueprint, &sources.rules)?, doubt))
}

fn blueprint_of(crashed: &Crashed, sources: &Sources) -> Result<Verified> {
    ensure!(
        crashed.record(Kind::Policy)?.is_none(),
        "its policy had changed since it began"
    );
    let digest = crashed.start.as_ref().map(|start| start.blueprint.digest);
    let found = blueprint::resolve(crashed.state, sources.blueprint.as_deref(), &sources.cwd)?;
    ensure!(
        Some(found.digest()) == digest,
        "its blueprint has changed since"
    );
    found.verify(digest.as_slice())
}

pub fn if_tainted<'a>(run: &'a Run, gate: &'a Gate) -> Option<Examiner<'a>> {
    gate.taint()?;
    Some(Examiner::new(|| of(run, gate)))
}

pub fn if_tainted_after_crash<'a>(crashed: &'a Crashed) -> Option<Examiner<'a>> {
    crashed.taint()?;
    Some(Examiner::new(|| Ok(after_crash(crashed)?.0)))
}

//! The sandbox of a catalog action. It starts from the base profile, and has nothing of the agent's.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::host::Host;
use super::network::Surroundings;
use super::profiles::{self, Loaded};
use super::workspace::Place;
use super::{Plan, Request};
use crate::blueprint::Verified;
use crate::policy::actions::Action;
use crate::policy::locked::{HomeMode, WorkspaceMode};
use crate::policy::units::Span;
use crate::policy::{Profile, Verdict};
use crate::resolve::resolve;
use crate::sandbox::step::{self, Access, Owner, Step};
use crate::state::State;
use crate::text::OsText;

/// Where an action starts, and finds its inputs.
const INPUTS: &str = "/inputs";
const DEFAULT_TIMEOUT: Span = Span(Duration::from_secs(600));

/// One command of an action, and all that its sandbox gets.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub argv: Vec<String>,
    pub policy: Profile,
    /// The folder that holds the frozen inputs.
    pub inputs: OsText,
    /// The folders that the agent may have written.
    pub exposed: Vec<OsText>,
}

impl Plan {
    /// The folders whose content the agent may have chosen.
    pub fn exposed(&self) -> Vec<PathBuf> {
        let project = self
            .workspace
            .iter()
            .map(|workspace| workspace.project.to_path_buf());
        project
            .chain(self.lasting_folders().into_iter().map(|(folder, _)| folder))
            .collect()
    }

    /// The whole policy of an action's sandbox, with every path absolute.
    pub fn policy_for(
        &self,
        action: &Action,
        state: &State,
        blueprint: &Verified,
    ) -> Result<Profile> {
        let (host, exposed) = (Host::observe(state)?, self.exposed());
        let place = Place::of(&self.request, &host)?;
        let (mut policy, _, files) = profiles::of_action(state, &host, blueprint, action)?;
        files
            .into_iter()
            .try_for_each(|file| file.require_trust(state, &exposed, &self.request.digests))?;
        let own = &mut policy.filesystem;
        own.read.extend(action.read.clone());
        own.write.extend(action.write.clone());
        for path in [
            &mut own.read,
            &mut own.write,
            &mut own.read_if_present,
            &mut own.hide,
        ]
        .into_iter()
        .flatten()
        {
            *path = host
                .expand(path, &place.folder.real)
                .map_or_else(|| path.clone(), Into::into);
        }
        (own.workspace, own.home) = (Some(WorkspaceMode::None), Some(HomeMode::Temporary));
        policy.process.timeout = action
            .timeout
            .or(policy.process.timeout)
            .or(Some(DEFAULT_TIMEOUT));
        // The catalog fixes what it sends, and taint was weighed when the action was decided.
        policy
            .network
            .allow
            .iter_mut()
            .for_each(|rule| rule.when_tainted = rule.when_tainted.or(Some(Verdict::Allow)));
        policy.actions.clear();
        Surroundings::of(&host, &place, &exposed).settle(&mut policy.network)?;
        if let Some(credential) = policy
            .network
            .credentials()
            .find(|credential| self.exposes(credential))
        {
            anyhow::bail!("the agent can read {credential}, which is meant for the action alone");
        }
        Ok(policy)
    }
}

impl Job {
    pub fn request(&self) -> Request {
        let command = self.argv.iter().map(Into::into).collect();
        Request {
            cwd: "/".into(),
            no_ask: true,
            command,
            ..Request::default()
        }
    }

    pub fn plan(self, state: &State, blueprint: &Verified, request: &Request) -> Result<Plan> {
        let host = Host::observe(state)?;
        let mut writable: Vec<PathBuf> = self
            .exposed
            .iter()
            .map(|folder| folder.to_path_buf())
            .collect();
        if let Some(program) = request
            .command
            .first()
            .filter(|program| program.is_absolute())
        {
            let found = resolve(program)?;
            let is_exposed = writable.iter().any(|folder| found.passes_through(folder));
            ensure!(
                !is_exposed,
                "{program} is where the agent can write; move it, or list it in `inputs`"
            );
        }
        writable.extend(profiles::write_grants(&self.policy, &host, Path::new("/")));
        let loaded = Loaded {
            policy: self.policy,
            sources: Vec::new(),
            writable,
        };
        let mut plan = Plan::of_loaded(
            state,
            blueprint,
            request,
            &host,
            &Place::of(request, &host)?,
            loaded,
        )?;
        let action = step::Action::Bind {
            source: self.inputs,
            access: Access::Read,
            owner: Owner::Caller,
        };
        let place = plan
            .steps
            .partition_point(|step| *step.path < *Path::new(INPUTS));
        plan.steps.insert(
            place,
            Step {
                path: INPUTS.into(),
                action,
                why: "its inputs".into(),
                covers: false,
            },
        );
        plan.command.cwd = INPUTS.into();
        Ok(plan)
    }
}

pub(super) fn describe(catalog: &[Action], f: &mut std::fmt::Formatter) -> std::fmt::Result {
    if !catalog.is_empty() {
        writeln!(f, "\nactions (each runs in a sandbox of its own)")?;
    }
    catalog.iter().try_for_each(|action| {
        let verdict = format!("{:?}", action.decide(false).verdict).to_lowercase();
        writeln!(
            f,
            "  {verdict:<13} {}: {}",
            action.name,
            crate::text::line(&action.run.join(" "))
        )
    })
}

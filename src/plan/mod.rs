//! The third stage: a policy and facts about this host become a list of steps. Nothing is changed.

pub mod action;
mod command;
mod describe;
mod git_config;
mod github;
mod grants;
mod guard;
mod hidden;
pub mod home_owners;
pub mod host;
pub mod inference;
pub mod mirrors;
pub mod network;
pub mod profiles;
pub mod reach;
pub mod saved;
pub mod skills;
mod system;
pub mod view;
pub mod why;
pub mod workspace;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::blueprint::{self, Identity, Verified};
use crate::digest::Digest;
use crate::policy::Profile;
use crate::policy::inference::RouteFlag;
use crate::policy::network::Publish;
use crate::sandbox::step::{self, Step};
use crate::state::{Name, RepositoryId, State};
use crate::text::OsText;
use crate::workspace::Area;
pub use command::Command;
pub use hidden::OWN_STATE;
use host::Host;
use profiles::Source;
pub use system::{CA_BUNDLE, INFERENCE, OWN_FOLDER, RUN_CA};
use view::View;
pub use workspace::Workspace;

pub const FORMAT_VERSION: u32 = 1;

/// What the operator asked for. Planning it again on an unchanged host gives the same plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    pub cwd: OsText,
    pub blueprint: Option<OsText>,
    pub digests: Vec<Digest>,
    pub profiles: Vec<OsText>,
    /// The flags that have a profile key, merged after every profile.
    pub flags: Profile,
    #[serde(default)]
    pub routes: Vec<RouteFlag>,
    pub name: Option<Name>,
    /// The named home may be one that belongs to another repository.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub share_home: bool,
    pub workspace: Option<OsText>,
    pub unsandboxed: bool,
    pub detach: bool,
    /// Denies at once whatever would wait for a person.
    pub no_ask: bool,
    pub fail_on_block: bool,
    pub report: Option<OsText>,
    pub command: Vec<OsText>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    pub v: u32,
    pub request: Request,
    pub blueprint: Identity,
    pub profiles: Vec<Source>,
    pub policy: Profile,
    pub workspace: Option<Workspace>,
    /// The name of the persistent home, if the home is not a temporary one.
    pub home: Option<Name>,
    /// To which the run's skills and home belong. `None` if it has neither.
    #[serde(skip)]
    pub repository: Option<RepositoryId>,
    pub command: Command,
    /// The sandbox's whole filesystem, parents first. Empty under `--unsandboxed`.
    pub steps: Vec<Step>,
    /// The folders that the workspace guard answers for.
    pub guarded: Vec<Area>,
    /// What the guard covers there, by absolute path. That depends on the files, and changes while a run lives.
    #[serde(skip)]
    pub covered: Arc<Mutex<BTreeMap<std::path::PathBuf, reach::Covered>>>,
    /// The policy's published ports that are there only for the agent's login.
    #[serde(skip)]
    pub login_ports: Vec<Publish>,
    /// What the operator should hear before the command starts.
    pub notices: Vec<String>,
}

/// A plan under construction, which each part of the planner adds to.
pub struct Draft<'a> {
    pub state: &'a State,
    pub host: &'a Host,
    pub request: &'a Request,
    pub policy: &'a Profile,
    pub workspace: Option<&'a Workspace>,
    pub view: View,
    /// Variables that nemogate sets. The policy's own `env` wins over them.
    pub env: BTreeMap<String, OsText>,
    pub notices: Vec<String>,
}

impl Request {
    /// The first three stages: resolve, verify and plan.
    pub fn plan(&self, state: &State) -> Result<(Plan, Verified)> {
        let blueprint = blueprint::resolve(state, self.blueprint.as_deref(), &self.cwd)?
            .verify(&self.digests)?;
        Ok((Plan::new(state, &blueprint, self)?, blueprint))
    }

    /// The merged policy, for a person to read. Nothing in it needs trust yet.
    pub fn preview(&self, state: &State) -> Result<Profile> {
        let blueprint = blueprint::resolve(state, self.blueprint.as_deref(), &self.cwd)?
            .verify(&self.digests)?;
        let host = Host::observe(state)?;
        let policy = profiles::merge(
            state,
            &host,
            &blueprint,
            self,
            &workspace::Place::of(self, &host)?,
        )?
        .0;
        policy.network.check()?;
        policy.inference.check()?;
        policy.rails.check()?;
        crate::policy::actions::check(&policy.actions)?;
        Ok(policy)
    }
}

impl Plan {
    fn new(state: &State, blueprint: &Verified, request: &Request) -> Result<Self> {
        let host = Host::observe(state)?;
        let place = workspace::Place::of(request, &host)?;
        let loaded = profiles::load(state, &host, blueprint, request, &place)?;
        Self::of_loaded(state, blueprint, request, &host, &place, loaded)
    }

    fn of_loaded(
        state: &State,
        blueprint: &Verified,
        request: &Request,
        host: &Host,
        place: &workspace::Place,
        mut loaded: profiles::Loaded,
    ) -> Result<Self> {
        let around = network::Surroundings::of(host, place, &loaded.writable);
        let login_ports = inference::settle(&mut loaded.policy, &around, state, request)?;
        if !request.unsandboxed {
            around.settle(&mut loaded.policy.network)?;
        }
        let policy = &loaded.policy;
        let mut notices = Vec::new();
        let workspace = place
            .grant(policy, host, &mut notices)
            .filter(|_| !request.unsandboxed);
        let view = View::new(
            host,
            workspace
                .iter()
                .map(|_| place.project.clone())
                .chain(loaded.writable.clone())
                .collect(),
        );
        let mut draft = Draft {
            state,
            host,
            request,
            policy,
            workspace: workspace.as_ref(),
            view,
            env: BTreeMap::new(),
            notices,
        };
        let (mut home, mut guarded) = (None, Vec::new());
        if request.unsandboxed {
            refuse_layers_without_a_sandbox(policy)?;
            draft.notices.clear();
            inference::add_variables(&mut draft);
        } else {
            home = grants::persistent_home(&draft, &loaded.sources, &place.project)?;
            system::add(&mut draft)?;
            let repository = guard::grant_repository(&mut draft)?;
            grants::add(&mut draft, home.as_ref())?;
            command::add(&mut draft)?;
            network::add(&mut draft)?;
            inference::add(&mut draft, home.is_some())?;
            skills::add(&mut draft)?;
            // Last, because what is hidden or guarded depends on everything that is granted.
            hidden::add(&mut draft)?;
            guarded = guard::add(&mut draft, repository.as_ref())?;
        }
        let mut repository = None;
        if home.is_some() || policy.skills.has_folders() {
            repository = Some(RepositoryId::of(&place.project));
        }
        if let Some((name, repository)) = home.as_ref().zip(repository.as_ref())
            && request.name.is_some()
            && workspace.is_some()
            && !request.share_home
        {
            home_owners::check(state, name, repository)?;
        }
        let command = Command::new(&draft)?;
        let Draft { view, notices, .. } = draft;
        Ok(Self {
            v: FORMAT_VERSION,
            request: request.clone(),
            blueprint: blueprint.identity().clone(),
            profiles: loaded.sources,
            policy: loaded.policy,
            workspace,
            home,
            repository,
            command,
            steps: view.into_steps(),
            guarded,
            covered: Arc::default(),
            login_ports,
            notices,
        })
    }

    /// The workspace, the persistent home and the write grants, each with whether the run can write it.
    pub fn lasting_folders(&self) -> Vec<(std::path::PathBuf, bool)> {
        let workspace = self.workspace.iter().map(|own| {
            (
                &own.path,
                own.mode != crate::policy::locked::WorkspaceMode::Read,
            )
        });
        let others = self.steps.iter().filter_map(|step| match &step.action {
            step::Action::Home { source }
            | step::Action::Bind {
                source,
                access: step::Access::Write,
                ..
            } => Some((source, true)),
            _ => None,
        });
        let unique: BTreeMap<_, _> = workspace.chain(others).collect();
        unique
            .into_iter()
            .map(|(folder, writable)| (folder.to_path_buf(), writable))
            .collect()
    }

    pub fn digest(&self) -> Result<Digest> {
        Ok(Digest::of(serde_json::to_vec(self)?))
    }
}

fn refuse_layers_without_a_sandbox(policy: &Profile) -> Result<()> {
    use crate::policy::locked::WorkspaceMode::Review;
    ensure!(
        policy.filesystem.workspace != Some(Review),
        "--review needs a sandbox: under --unsandboxed your files would change"
    );
    Ok(())
}

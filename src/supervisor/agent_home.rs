//! Carries out `[agent]` on a persistent home: the user's settings go in, and a login is shared.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::{Outcome, Run, Service};
use crate::blueprint::Verified;
use crate::gate::Gate;
use crate::plan::Plan;
use crate::plan::inference::shared_login;
use crate::plan::reach::Standing;
use crate::policy::agent::{InHome, set_keys};
use crate::rails::{InputRail, Rules, secret_values};
use crate::resolve::resolve;
use crate::sandbox::step::Access;
use crate::staging::{Tree, changed_at};
use crate::state::{State, files};
use crate::text;

const LARGEST_FILE: u64 = 16 << 20;
const LARGEST_LOGIN: u64 = 256 << 10;

pub struct AgentHome {
    home: Tree,
    gate: Arc<Gate>,
    logins: Vec<Login>,
}

struct Login {
    file: InHome,
    shared: PathBuf,
    at_launch: Option<Vec<u8>>,
}

impl AgentHome {
    /// `None` if there is nothing to do.
    pub fn prepare(
        Run {
            state,
            plan,
            blueprint,
            ..
        }: &Run,
        gate: Arc<Gate>,
    ) -> Result<Option<Self>> {
        let agent = &plan.policy.agent;
        let Some(name) = plan.home.as_ref().filter(|_| *agent != Default::default()) else {
            return Ok(None);
        };
        let mut prepared = Self {
            home: Tree::open(&state.home_of(name))?,
            gate,
            logins: Vec::new(),
        };
        for file in &agent.settings {
            prepared
                .copy_settings(state, plan, blueprint, file)
                .with_context(|| format!("cannot bring {file} along"))?;
        }
        for (file, keys) in &agent.set {
            // The agent may read what this does not, such as JSON with comments. No layer depends on it.
            if let Err(error) = prepared.set(file, keys) {
                text::say(format_args!(
                    "the profile's keys were not set in the sandbox's {file}: {error:#}"
                ));
            }
        }
        for file in &agent.login {
            let login = prepared.take_login(state, file)?;
            prepared.logins.push(login);
        }
        Ok(Some(prepared))
    }

    fn set(&self, file: &InHome, keys: &Map<String, Value>) -> Result<()> {
        let stored = self.home.read(file.relative(), LARGEST_FILE)?;
        let before = stored
            .map(|bytes| file.parse(&String::from_utf8_lossy(&bytes)))
            .transpose()?;
        let mut after = before.clone().unwrap_or_default();
        set_keys(&mut after, keys);
        if before.as_ref() == Some(&after) {
            Ok(())
        } else {
            self.put(file, file.render(&after)?.as_bytes())
        }
    }

    fn put(&self, file: &InHome, bytes: &[u8]) -> Result<()> {
        self.home
            .make_folders(file.relative().parent().unwrap_or(Path::new("")))?;
        self.home.put_file(file.relative(), 0o600, bytes).map(drop)
    }

    /// What the agent changes in its copy lasts until the user changes the original.
    fn copy_settings(
        &self,
        state: &State,
        plan: &Plan,
        blueprint: &Verified,
        file: &InHome,
    ) -> Result<()> {
        let original = resolve(&state.home.join(file.relative()))?;
        let is_writable =
            |folder: &Path| plan.reach(folder).standing == Standing::Granted(Access::Write);
        let could_be_planted = original
            .links
            .iter()
            .filter_map(|link| link.at.parent())
            .any(is_writable);
        let Some(found) = original
            .real
            .metadata()
            .ok()
            .filter(|found| found.is_file() && !could_be_planted)
        else {
            return Ok(());
        };
        if self
            .home
            .stat(file.relative())?
            .is_some_and(|copy| changed_at(&copy) > changed_at(&found))
        {
            return Ok(());
        }
        let text = String::from_utf8(files::read_limited(
            File::open(&original.real)?,
            LARGEST_FILE,
        )?)?;
        let rail = InputRail::new(
            &Rules::parse(blueprint.files_under("rails/"), &[])?,
            &secret_values(&text),
        )?;
        let cleaned = match (rail.without_secrets(&text), file.parse(&text)) {
            (cleaned, Ok(mut settings)) if cleaned != text => {
                drop_secrets(&mut settings, &rail);
                file.render(&settings)?
            }
            (cleaned, _) => cleaned,
        };
        self.put(file, cleaned.as_bytes())
    }

    fn take_login(&self, state: &State, file: &InHome) -> Result<Login> {
        let shared = shared_login(state, file);
        if let Some(found) = files::if_present(shared.metadata())? {
            let own = self.home.stat(file.relative())?;
            if own.is_none_or(|own| changed_at(&own) <= changed_at(&found)) {
                match std::fs::read(&shared)? {
                    ended if ended.is_empty() => self.home.remove(file.relative())?,
                    login => self.put(file, &login)?,
                }
            }
        }
        Ok(Login {
            file: file.clone(),
            shared,
            at_launch: self
                .home
                .read(file.relative(), LARGEST_LOGIN)
                .ok()
                .flatten(),
        })
    }
}

impl Service for AgentHome {
    /// Shares a login that the run made, renewed or ended. A tainted run could have swapped it for
    /// someone else's account, so what it did stays in its own home.
    fn finish(&mut self, run: &Run, outcome: &mut Outcome) -> Result<()> {
        for Login {
            file,
            shared,
            at_launch,
        } in &self.logins
        {
            let Ok(now) = self.home.read(file.relative(), LARGEST_LOGIN) else {
                continue;
            };
            match now {
                now if now == *at_launch => {}
                _ if self.gate.taint().is_some() => outcome.summary.push(format!(
                    "this run was tainted, so its change to {file} is not shared"
                )),
                // An empty file tells the other homes that the login has ended.
                now => run
                    .state
                    .folder("logins")
                    .and_then(|_| files::replace(shared, &now.unwrap_or_default()))?,
            }
        }
        Ok(())
    }
}

/// An entry is left out, not emptied, so that it does not override a placeholder.
fn drop_secrets(settings: &mut Value, rail: &InputRail) {
    let keep = |value: &mut Value| {
        drop_secrets(value, rail);
        value
            .as_str()
            .is_none_or(|text| rail.without_secrets(text) == text)
    };
    match settings {
        Value::Object(members) => members.retain(|_, value| keep(value)),
        Value::Array(items) => items.retain_mut(keep),
        _ => {}
    }
}

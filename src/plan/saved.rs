//! A plan in a file. It is never run as it stands: its request is planned again, and must match.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::host::Host;
use super::profiles::{OperatorFile, write_grants};
use super::workspace::Place;
use super::{FORMAT_VERSION, Plan, Request};
use crate::blueprint::Verified;
use crate::digest::Digest;
use crate::state::State;
use crate::text;

pub struct Saved {
    file: OperatorFile,
    plan: Value,
}

impl Saved {
    pub fn read(path: &Path) -> Result<Self> {
        let file = OperatorFile::read(path)?;
        let json = file
            .bytes
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&file.bytes);
        let plan: Value = serde_json::from_slice(json)
            .with_context(|| format!("{} is not a saved plan", text::path(path)))?;
        ensure!(
            plan["v"] == FORMAT_VERSION,
            "{} is not a saved plan of format version {FORMAT_VERSION}",
            text::path(path)
        );
        Ok(Self { file, plan })
    }

    pub fn asks_to_detach(&self) -> bool {
        self.plan["request"]["detach"] == true
    }

    pub fn plan_again(&self, state: &State, pinned: Option<Digest>) -> Result<(Plan, Verified)> {
        let (shown, digest) = (text::path(&self.file.path.real), self.file.digest());
        ensure!(
            pinned.is_none_or(|pinned| pinned == digest),
            "the digest of {shown} is {digest}, not the expected one"
        );
        let request = Request::deserialize(&self.plan["request"])
            .with_context(|| format!("{shown} is not a saved plan"))?;
        let stale = || format!("the plan in {shown} is stale");
        let (plan, blueprint) = request.plan(state).with_context(stale)?;
        if let Some(difference) = first_difference(&self.plan, &serde_json::to_value(&plan)?) {
            bail!(
                "{}: planning again gives another{difference}\n  make a new one:  nemogate plan --out FILE ...",
                stale()
            );
        }
        // A forged plan could name any workspace, so the folder that we are in counts as writable too.
        let host = Host::observe(state)?;
        let here = Request {
            cwd: std::env::current_dir()?.into(),
            ..Request::default()
        };
        let places = [Place::of(&request, &host)?, Place::of(&here, &host)?];
        let mut writable: Vec<PathBuf> = write_grants(&plan.policy, &host, &places[0].folder.real);
        writable.extend(
            places
                .into_iter()
                .filter(|place| place.unfit.is_none())
                .map(|place| place.project),
        );
        self.file
            .clone()
            .require_trust(state, &writable, pinned.as_slice())?;
        Ok((plan, blueprint))
    }
}

/// Where two JSON values first differ, as " a.b[2]".
fn first_difference(old: &Value, new: &Value) -> Option<String> {
    match (old, new) {
        _ if old == new => None,
        (Value::Object(old), Value::Object(new)) => {
            let key = old
                .keys()
                .chain(new.keys())
                .find(|key| old.get(*key) != new.get(*key))?;
            let inner = old
                .get(key)
                .zip(new.get(key))
                .and_then(|(old, new)| first_difference(old, new));
            Some(format!(
                " {key}{}",
                inner.unwrap_or_default().replacen(' ', ".", 1)
            ))
        }
        _ => Some(String::new()),
    }
}

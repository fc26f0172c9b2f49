//! Adding hosts to the user's default profile for a repository.

use std::path::Path;

use anyhow::{Context, Result};

use crate::policy::network::WEB_PORTS;
use crate::policy::{self, Profile};
use crate::state::{State, files};
use crate::text;

/// A `[[network.allow]]` table, as a person would write it.
pub fn rule(host: &str, ports: &[u16]) -> String {
    let ports = if ports == WEB_PORTS {
        String::new()
    } else {
        format!("ports = {ports:?}\n")
    };
    format!("\n[[network.allow]]\nhost = {host:?}\n{ports}")
}

/// Appends rules, and leaves the user's own text as it is.
pub fn add(state: &State, project: &Path, rules: &str) -> Result<()> {
    let file = state.repository_profile(project);
    let before = files::if_present(std::fs::read(&file))?
        .unwrap_or_else(|| format!("# The default profile of {}\n", text::path(project)).into());
    let after = [before, rules.into()].concat();
    policy::from_toml::<Profile>(&text::path(&file).to_string(), &after)
        .context("cannot add to it; edit it by hand")?;
    files::replace(&file, &after)
}

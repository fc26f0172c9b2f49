//! The command: what it needs granted to start, where it starts, and its environment.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::grants::{add_toolchain, find_optional};
use super::host::search_path;
use super::{Draft, OWN_FOLDER};
use crate::resolve::find_program;
use crate::text::OsText;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<OsText>,
    pub cwd: OsText,
    /// The host's variables that pass. Their values are read at launch, and are not in the plan.
    pub pass_env: Vec<String>,
    pub env: BTreeMap<String, OsText>,
}

/// Grants the program, if it is outside every toolchain, and the virtualenvs in use.
pub fn add(draft: &mut Draft) -> Result<()> {
    let program = draft
        .request
        .command
        .first()
        .and_then(|program| find_program(program, &draft.request.cwd, &search_path()).ok());
    let found = program
        .and_then(|program| find_optional(draft, &program))
        .filter(|found| found.real.is_file());
    let on_the_way = found
        .iter()
        .flat_map(|found| found.links.iter().map(|link| &link.at).chain([&found.real]));
    let beside_program = on_the_way
        .filter_map(|path| path.parent()?.parent())
        .map(Path::to_owned);
    for folder in beside_program.chain(std::env::var_os("VIRTUAL_ENV").map(PathBuf::from)) {
        if let Some(environment) = folder
            .join("pyvenv.cfg")
            .exists()
            .then(|| find_optional(draft, &folder))
            .flatten()
        {
            add_toolchain(draft, &environment, "a virtualenv");
        }
    }
    if let Some(found) = found {
        add_toolchain(draft, &found, "the command");
    }
    let mut path = search_path();
    path.push(format!(":{OWN_FOLDER}/bin"));
    draft.env.insert("PATH".into(), path.into());
    Ok(())
}

impl Command {
    pub fn new(draft: &Draft) -> Result<Self> {
        let (request, process) = (draft.request, &draft.policy.process);
        let mut env = draft.env.clone();
        env.extend(process.env.clone());
        for (name, value) in &env {
            ensure!(
                !name.is_empty() && !name.contains(['=', '\0']),
                "{name:?} is not the name of a variable"
            );
            ensure!(
                !value.0.as_bytes().contains(&0),
                "the value of {name} has a NUL byte in it"
            );
        }
        let in_workspace = draft
            .workspace
            .is_none_or(|workspace| request.cwd.starts_with(&workspace.path));
        let is_visible = draft.view.shows_host(&request.cwd) || *request.cwd == *Path::new("/tmp");
        let cwd = match (draft.workspace, draft.env.get("HOME")) {
            (Some(workspace), _) if !in_workspace => &workspace.path,
            (_, Some(home)) if !is_visible => home,
            _ => &request.cwd,
        };
        Ok(Self {
            argv: request.command.clone(),
            cwd: cwd.clone(),
            pass_env: process.pass_env.clone(),
            env,
        })
    }

    /// The variables that the command gets, given those of this process.
    pub fn environment(&self) -> BTreeMap<String, OsText> {
        let passes = |name: &str| {
            self.pass_env.iter().any(|rule| {
                rule.strip_suffix('*')
                    .map_or(rule == name, |prefix| name.starts_with(prefix))
            })
        };
        let passed = std::env::vars_os().filter_map(|(name, value)| {
            Some((
                name.into_string().ok().filter(|name| passes(name))?,
                value.into(),
            ))
        });
        passed
            .chain([("PWD".into(), self.cwd.clone())])
            .chain(self.env.clone())
            .collect()
    }
}

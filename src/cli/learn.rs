//! `profile learn`.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::options::{Options, asking_for_trust};
use super::output::{can_ask, confirm};
use crate::policy::RuleName;
use crate::policy::locked::HomeMode;
use crate::policy::network::{Allow, Unlisted};
use crate::state::{Name, RunId, State};
use crate::supervisor::defaults;
use crate::{audit, supervisor, text};

#[derive(Args)]
#[command(after_help = "Example:
  nemogate profile learn -- npm install

The command runs in a sandbox, but can reach every public host. Use it only on a project that you trust.")]
pub struct Learn {
    #[command(flatten)]
    options: Options,
    /// Save the hosts without asking
    #[arg(long, short)]
    yes: bool,
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

type Hosts = BTreeMap<String, BTreeSet<u16>>;

impl Learn {
    pub fn run(self) -> Result<u8> {
        let mut request = self.options.into_request(self.command)?;
        ensure!(
            !request.unsandboxed && !request.detach,
            "nothing can be learned with --unsandboxed or --detach"
        );
        request.flags.network.unlisted = Some(Unlisted::Learn);
        // The name finds the log again. It should not leave a home behind.
        let name = request.name.clone().map_or_else(Name::random, Ok)?;
        if request.name.replace(name.clone()).is_none() {
            request.flags.filesystem.home = Some(HomeMode::Temporary);
        }
        let prepared = supervisor::prepare(&request)?;
        let state = super::open_state()?;
        let (plan, blueprint) = asking_for_trust(&state, || request.plan(&state))?;
        let project = plan
            .workspace
            .as_ref()
            .context("hosts are learned for a project: run this in its folder")?
            .project
            .clone();
        let status = prepared.run(state.clone(), plan, blueprint)?;
        // The run had taken these over, and Ctrl-C must work at the question.
        nix::sys::signal::SigSet::from(nix::sys::signal::Signal::SIGINT).thread_unblock()?;
        let mut hosts = reached(&state, &state.find_run(name.as_str())?)?;
        for rule @ Allow { host, .. } in &request.flags.network.allow {
            hosts
                .entry(host.to_string())
                .or_default()
                .extend(rule.ports());
        }
        offer(&state, &project, &hosts, self.yes)?;
        Ok(status)
    }
}

/// The part of a decision's record that says where it was about to go.
#[derive(serde::Deserialize)]
struct Reached {
    rule: RuleName,
    host: String,
    port: Option<u16>,
}

/// The hosts that were open only for learning, without those that led to a forbidden address.
fn reached(state: &State, run: &RunId) -> Result<Hosts> {
    let (mut hosts, mut refused) = (Hosts::new(), BTreeSet::new());
    for record in audit::records(&state.log_path(run))? {
        let record = record?;
        let Ok(Reached { rule, host, port }) = record.body_as() else {
            continue;
        };
        match (rule, port) {
            (RuleName::NetworkLearn, Some(port)) => {
                hosts.entry(host).or_default().insert(port);
            }
            (RuleName::NetworkAddress, _) => {
                refused.insert(host);
            }
            _ => {}
        }
    }
    hosts.retain(|host, _| !refused.contains(host));
    Ok(hosts)
}

fn offer(state: &State, project: &Path, hosts: &Hosts, yes: bool) -> Result<()> {
    if hosts.is_empty() {
        text::say("the command reached no host that is not allowed already");
        return Ok(());
    }
    let rule = |(host, ports): (&String, &BTreeSet<u16>)| {
        defaults::rule(host, &Vec::from_iter(ports.clone()))
    };
    let (rules, file) = (
        hosts.iter().map(rule).collect::<String>(),
        state.repository_profile(project),
    );
    let (project, shown) = (text::path(project), text::path(&file));
    text::say(format_args!("the command asked for these hosts:\n{rules}"));
    if !(yes || (can_ask() && confirm(format_args!("Allow them in every run in {project}?"))?)) {
        text::say(format_args!(
            "nothing was saved; `profile learn --yes` saves them, or put them in {shown}"
        ));
        return Ok(());
    }
    defaults::add(state, &project, &rules)?;
    text::say(format_args!(
        "saved as the default for {project}, in {shown}"
    ));
    Ok(())
}

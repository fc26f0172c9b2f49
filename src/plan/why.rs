//! `plan --why HOST`: what the network rules say of a host, a port or a URL.

use std::fmt::Display;

use anyhow::{Context, Result};
use serde::Serialize;

use super::Plan;
use crate::policy::host::{Host, Target};
use crate::policy::inference::Api;
use crate::policy::network::{Allow, Network, Unlisted};
use crate::policy::request::RequestLine;
use crate::policy::{Decision, RuleName};
use crate::text;

#[derive(Serialize)]
pub struct HostReach<'a> {
    pub host: Host,
    pub port: u16,
    #[serde(flatten)]
    pub decision: Decision,
    pub inspected: bool,
    pub trusted: bool,
    pub rules: Vec<&'a Allow>,
}

/// Whether a word reads as a host or a URL rather than as a path.
pub fn names_a_host(word: &str) -> bool {
    word.contains("://") || (word.contains(['.', ':']) && Host::with_port(word).is_ok())
}

impl Plan {
    /// With no port, this is about 443. A URL with a path stands for a GET of that path.
    pub fn reach_host(&self, word: &str) -> Result<HostReach<'_>> {
        let uri: hyper::Uri = word
            .parse()
            .with_context(|| format!("{word:?} is not a host or a URL"))?;
        let (host, port) =
            Host::with_port(uri.authority().map_or(word, |authority| authority.as_str()))?;
        let port = port.unwrap_or(if uri.scheme_str() == Some("http") {
            80
        } else {
            443
        });
        let (network, target) = (&self.policy.network, Target { host, port });
        let access = network.access(&target);
        let mut decision = access.connection();
        if uri.path().len() > 1 {
            decision = access
                .request(&RequestLine::new("GET", uri.path())?)
                .err()
                .into_iter()
                .fold(decision, Decision::tighten);
        }
        if self.policy.inference.serves(&target) {
            decision = match Api::at_host(&target.host.to_string())
                .filter(|api| self.policy.inference.route(*api).is_none())
            {
                Some(api) => api.no_route(),
                None => Decision::allow(
                    RuleName::InferenceRoutes,
                    "model calls alone, through the rails",
                ),
            };
        }
        if self.request.unsandboxed {
            decision = Decision::allow(
                RuleName::Given("--unsandboxed".into()),
                "nothing is governed",
            );
        }
        let (inspected, trusted) = (access.is_inspected(), access.is_trusted());
        let rules = network
            .allow
            .iter()
            .filter(|rule| rule.covers(&target))
            .collect();
        Ok(HostReach {
            host: target.host,
            port,
            decision,
            inspected,
            trusted,
            rules,
        })
    }
}

/// One rule, with a line for each thing that it says.
pub fn describe_rule(rule: &Allow) -> String {
    let mut lines = vec![format!("  allow         {rule}")];
    let mut add = |label: &str, what: &dyn Display| {
        lines.push(format!(
            "    {label:<12}  {}",
            text::line(&what.to_string())
        ))
    };
    rule.requests
        .iter()
        .flatten()
        .for_each(|pattern| add("request", pattern));
    rule.deny_requests
        .iter()
        .for_each(|pattern| add("but never", pattern));
    rule.credential
        .iter()
        .for_each(|held| add("credential", &format_args!("from {held}, held outside")));
    rule.connect_to
        .iter()
        .for_each(|target| add("connects to", target));
    rule.addresses
        .iter()
        .for_each(|range| add("may be at", range));
    rule.trusted
        .then(|| add("trusted", &"its data does not taint the run"));
    lines.join("\n")
}

pub(super) fn describe(network: &Network) -> String {
    let unlisted = if network.unlisted == Some(Unlisted::Ask) {
        "ask  "
    } else {
        "deny "
    };
    let lines = network
        .deny
        .iter()
        .map(|host| format!("  deny          {host}"));
    let lines = lines
        .chain(network.allow.iter().map(describe_rule))
        .chain([format!("  {unlisted}         every other host")]);
    let published = network.publish.iter().map(|port| {
        format!(
            "  publish       127.0.0.1:{} to port {}",
            port.outside, port.inside
        )
    });
    lines.chain(published).collect::<Vec<_>>().join("\n")
}

//! The `[network]` section.

use std::fmt;
use std::num::NonZeroU16;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::address::AddressRange;
use super::credential::Credential;
use super::host::{Endpoint, Host, HostPattern, Target, parse_port};
use super::request::RequestPattern;
use super::{Merge, Verdict, merge_fields};
use crate::text::OsText;

pub const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub unlisted: Option<Unlisted>,
    pub upstream_ca: Option<OsText>,
    /// Wins over `allow`. With no port, it means every port.
    pub deny: Vec<Endpoint>,
    /// Data from these taints no run, whatever their rules say. With no port, it means 80 and 443.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trust: Vec<Endpoint>,
    pub publish: Vec<Publish>,
    pub allow: Vec<Allow>,
}

merge_fields!(Network: unlisted, upstream_ca, deny, trust, publish, allow);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Unlisted {
    #[default]
    Deny,
    Ask,
    /// Public names are open. Only `profile learn` sets this: no file can.
    #[serde(skip_deserializing)]
    Learn,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Allow {
    pub host: HostPattern,
    #[serde(default = "web_ports")]
    pub ports: Vec<NonZeroU16>,
    /// `None` allows every request, and an empty list allows none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requests: Option<Vec<RequestPattern>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deny_requests: Vec<RequestPattern>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credential: Option<Credential>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connect_to: Option<Target>,
    /// Addresses outside public space to which the name may resolve.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<AddressRange>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub trusted: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub when_tainted: Option<Verdict>,
}

fn web_ports() -> Vec<NonZeroU16> {
    WEB_PORTS.into_iter().filter_map(NonZeroU16::new).collect()
}

impl From<Endpoint> for Allow {
    fn from(Endpoint { host, port }: Endpoint) -> Self {
        Self {
            host,
            ports: port
                .and_then(NonZeroU16::new)
                .map_or_else(web_ports, |port| vec![port]),
            requests: None,
            deny_requests: Vec::new(),
            credential: None,
            connect_to: None,
            addresses: Vec::new(),
            trusted: false,
            when_tainted: None,
        }
    }
}

impl Endpoint {
    /// A port on this machine's loopback.
    pub fn host_port(port: NonZeroU16) -> Self {
        Self {
            host: HostPattern::Exact(Host::LOOPBACK),
            port: Some(port.get()),
        }
    }
}

impl Allow {
    /// What `--host-port` means.
    pub fn host_port(port: NonZeroU16) -> Self {
        Endpoint::host_port(port).into()
    }

    pub fn ports(&self) -> impl Iterator<Item = u16> {
        self.ports.iter().map(|port| port.get())
    }

    pub fn covers(&self, target: &Target) -> bool {
        self.host.matches(&target.host) && self.ports().any(|port| port == target.port)
    }

    pub fn inspects(&self) -> bool {
        self.requests.is_some() || !self.deny_requests.is_empty() || self.credential.is_some()
    }
}

impl Network {
    /// Refuses what the types alone let through.
    pub fn check(&self) -> Result<()> {
        for rule in &self.allow {
            let checked = rule.credential.as_ref().map_or(Ok(()), Credential::check);
            checked.with_context(|| format!("in the rule for {}", rule.host))?;
        }
        for Publish { outside, inside } in &self.publish {
            let inward = Target {
                host: Host::LOOPBACK,
                port: *inside,
            };
            ensure!(
                !self.allow.iter().any(|rule| rule.covers(&inward)),
                "port {inside} cannot be published (as {outside}) and lead to the host's loopback too"
            );
        }
        Ok(())
    }

    pub fn edit(&mut self, edit: &Edit) {
        match edit {
            Edit::Allow(allowed) => {
                let lifted = |denied: &Endpoint| {
                    denied.host == allowed.host
                        && (allowed.port.is_none()
                            || denied.port.is_none()
                            || denied.port == allowed.port)
                };
                let was_revoked = self.deny.extract_if(.., |denied| lifted(denied)).count() > 0;
                let rule = Allow::from(allowed.clone());
                // Lifting a revocation brings the host's own rules back, and must not widen them.
                let has_rule = self.allow.iter().any(|own| {
                    own.host == rule.host && own.ports().any(|port| rule.ports().any(|p| p == port))
                });
                if !(was_revoked && has_rule) {
                    self.allow.merge(vec![rule]);
                }
            }
            Edit::Revoke(denied) => self.deny.merge(vec![denied.clone()]),
            Edit::Publish(publish) => self.publish.merge(vec![*publish]),
        }
    }

    pub fn credentials(&self) -> impl Iterator<Item = &Credential> {
        self.allow
            .iter()
            .filter_map(|rule| rule.credential.as_ref())
    }
}

/// The host and ports, and how they are reached.
impl fmt::Display for Allow {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ports: Vec<_> = self.ports().map(|port| port.to_string()).collect();
        write!(
            f,
            "{}:{}{}",
            self.host,
            ports.join("+"),
            if self.inspects() { " (inspected)" } else { "" }
        )
    }
}

/// A change that the operator makes to a live run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    Allow(Endpoint),
    Revoke(Endpoint),
    Publish(Publish),
}

impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Allow(host) => write!(f, "allow {host}"),
            Self::Revoke(host) => write!(f, "revoke {host}"),
            Self::Publish(port) => write!(f, "publish {port}"),
        }
    }
}

/// `[HOSTPORT:]PORT`: a port on the host's loopback that leads to one inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Publish {
    pub outside: u16,
    pub inside: u16,
}

impl FromStr for Publish {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (outside, inside) = text.split_once(':').unwrap_or((text, text));
        Ok(Self {
            outside: parse_port(outside)?,
            inside: parse_port(inside)?,
        })
    }
}

impl fmt::Display for Publish {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.outside, self.inside)
    }
}

crate::text::stored_as_text!(Publish);

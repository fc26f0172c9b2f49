//! What the `[network]` section says about one destination, and about each request to it.

use std::net::IpAddr;

use super::address::special_kind;
use super::credential::Credential;
use super::host::{Endpoint, Host, HostPattern, Target};
use super::network::{Allow, Network, Unlisted, WEB_PORTS};
use super::request::RequestLine;
use super::{Decision, Remedy, RuleName, Verdict};
use crate::text;

/// The rules that cover one host and port, in the order in which they were written.
pub struct Access<'a> {
    network: &'a Network,
    target: &'a Target,
    rules: Vec<&'a Allow>,
}

impl Network {
    pub fn access<'a>(&'a self, target: &'a Target) -> Access<'a> {
        Access {
            network: self,
            target,
            rules: self
                .allow
                .iter()
                .filter(|rule| rule.covers(target))
                .collect(),
        }
    }

    /// The ports on which rules allow a host.
    pub fn open_ports(&self, host: &Host) -> Vec<u16> {
        let mut ports: Vec<u16> = self
            .allow
            .iter()
            .filter(|r| r.host.matches(host))
            .flat_map(Allow::ports)
            .collect();
        ports.sort_unstable();
        ports.dedup();
        ports.retain(|&port| self.denial(host, port).is_none());
        ports
    }

    pub fn denial(&self, host: &Host, port: u16) -> Option<&Endpoint> {
        self.deny.iter().find(|denied| {
            denied.host.matches(host) && denied.port.is_none_or(|denied| denied == port)
        })
    }
}

impl Target {
    /// The shortest `HOST[:PORT]` that allows it.
    pub fn endpoint(&self) -> Endpoint {
        let port =
            Some(self.port).filter(|port| !WEB_PORTS.contains(port) || self.host.is_loopback());
        Endpoint {
            host: HostPattern::Exact(self.host.clone()),
            port,
        }
    }

    /// The flag that allows it.
    pub fn flag(&self) -> Remedy {
        if self.host == Host::LOOPBACK {
            return Remedy::Flag(format!("--host-port {}", self.port));
        }
        Remedy::AllowHost(text::shell_word(self.endpoint().to_string()))
    }

    /// The flag that allows and trusts it.
    pub fn trust_flag(&self) -> String {
        if self.host == Host::LOOPBACK {
            return format!("--trust-port {}", self.port);
        }
        format!(
            "--trust-host {}",
            text::shell_word(self.endpoint().to_string())
        )
    }
}

impl<'a> Access<'a> {
    pub fn rules(&self) -> &[&'a Allow] {
        &self.rules
    }

    /// Whether a connection may be made at all.
    pub fn connection(&self) -> Decision {
        let Target { host, port } = self.target;
        if let Some(denied) = self.network.denial(host, *port) {
            return Decision::deny(
                RuleName::NetworkDeny,
                format!("{denied} is denied or was revoked"),
            );
        }
        if let Some(rule) = self.rules.last() {
            return Decision::allow(
                RuleName::NetworkAllow,
                format!("the rule for {}", rule.host),
            );
        }
        let verdict = match (self.network.unlisted.unwrap_or_default(), host) {
            (Unlisted::Learn, Host::Name(_)) => {
                return Decision::allow(RuleName::NetworkLearn, "public hosts are open");
            }
            (Unlisted::Ask, _) => Verdict::Ask,
            _ => Verdict::Deny,
        };
        let reason = match self.network.open_ports(host).is_empty() {
            true => "no rule allows this host".into(),
            false => format!("no rule allows port {port} of this host"),
        };
        Decision::new(verdict, RuleName::NetworkUnlisted, reason).with_remedy(self.target.flag())
    }

    pub fn is_inspected(&self) -> bool {
        self.rules.iter().any(|rule| rule.inspects())
    }

    /// Data is trusted if `trust` names its source, or if every rule that covers the source says so.
    pub fn is_trusted(&self) -> bool {
        let names_it = |trusted: &Endpoint| Allow::from(trusted.clone()).covers(self.target);
        !self.rules.is_empty()
            && (self.rules.iter().all(|rule| rule.trusted)
                || self.network.trust.iter().any(names_it))
    }

    pub fn connect_to(&self) -> Option<&'a Target> {
        self.rules
            .iter()
            .rev()
            .find_map(|rule| rule.connect_to.as_ref())
    }

    pub fn credentials(&self) -> impl Iterator<Item = &'a Credential> {
        self.rules
            .iter()
            .filter_map(|rule| rule.credential.as_ref())
    }

    /// Why the name may not be reached at an address that it resolved to, if it may not.
    pub fn refuse_address(&self, address: IpAddr) -> Option<Decision> {
        let direct = Target {
            host: address.into(),
            port: self.target.port,
        };
        if let Some(denied) = self.network.denial(&direct.host, direct.port) {
            return Some(Decision::deny(
                RuleName::NetworkDeny,
                format!("it resolves to {address}, and {denied} is denied"),
            ));
        }
        let kind = special_kind(address)?;
        if self
            .rules
            .iter()
            .flat_map(|rule| &rule.addresses)
            .any(|range| range.covers(address))
        {
            return None;
        }
        // What the sandbox may reach by address, and unchecked, it may reach by name.
        let by_address = self.network.access(&direct);
        if !by_address.rules.is_empty()
            && !by_address.is_inspected()
            && by_address.connect_to().is_none()
        {
            return None;
        }
        let reason = format!(
            "it resolves to {address}, which is {kind}, and its rule has no such `addresses`"
        );
        Some(Decision::deny(RuleName::NetworkAddress, reason).with_remedy(direct.flag()))
    }

    /// The rules that allow a request, or the denial. `deny_requests` of any rule wins.
    pub fn request(&self, request: &RequestLine) -> Result<Vec<&'a Allow>, Decision> {
        let mut denials = self.rules.iter().flat_map(|rule| &rule.deny_requests);
        if let Some(pattern) = denials.find(|pattern| pattern.may_match(request)) {
            return Err(Decision::deny(
                RuleName::NetworkDenyRequests,
                format!("it matches the deny rule \"{pattern}\""),
            ));
        }
        let allows = |rule: &&Allow| {
            rule.requests.as_ref().is_none_or(|patterns| {
                patterns
                    .iter()
                    .any(|pattern| pattern.surely_matches(request))
            })
        };
        let allowing: Vec<_> = self.rules.iter().copied().filter(allows).collect();
        if allowing.is_empty() && !self.rules.is_empty() {
            let remedy = match self.credentials().next() {
                Some(_) => Remedy::Step(format!(
                    "add \"{} {}\" to this host's `requests`",
                    request.method,
                    request.path.as_str()
                )),
                None => self.target.flag(),
            };
            return Err(Decision::deny(
                RuleName::NetworkRequests,
                "no request rule of this host allows it",
            )
            .with_remedy(remedy));
        }
        Ok(allowing)
    }
}

impl Allow {
    /// The decision on a request that this rule allows, and that carries its credential if it has one.
    pub fn decide(&self, request: &RequestLine, tainted: bool) -> Decision {
        let verdict = self.when_tainted.unwrap_or(Verdict::Ask);
        if tainted && request.writes && self.credential.is_some() && verdict != Verdict::Allow {
            let reason = "it writes with a held credential, and this run has seen untrusted data";
            let remedy =
                "set `when_tainted = \"allow\"` in this host's rule, or see `nemogate taint show`";
            return Decision::new(verdict, RuleName::NetworkWhenTainted, reason)
                .with_remedy(Remedy::Step(remedy.into()));
        }
        Decision::allow(
            RuleName::NetworkAllow,
            format!("the rule for {}", self.host),
        )
    }
}

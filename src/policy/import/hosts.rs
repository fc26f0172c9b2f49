//! Where an endpoint leads.

use std::net::IpAddr;
use std::num::NonZeroU16;

use anyhow::{Result, ensure};

use super::document::{Endpoint, Selection};
use crate::policy::address::{AddressRange, special_kind};
use crate::policy::host::{Host, HostPattern};

/// OpenShell never opens these ports of etcd and Kubernetes to a named host or an address.
const CONTROL_PLANE: [u16; 5] = [2379, 2380, 6443, 10250, 10255];
const NAMES_FOR_THE_HOST: [&str; 3] = [
    "host.openshell.internal",
    "host.docker.internal",
    "host.containers.internal",
];

/// The narrowest pattern of ours that covers one of OpenShell's.
pub fn covering(pattern: &str) -> Result<HostPattern> {
    ensure!(
        !pattern.contains('/'),
        "{pattern:?} is not a host name or an address"
    );
    match pattern.rsplit_once('*') {
        Some((_, rest)) => format!(
            "*.{}",
            rest.split_once('.').map_or("", |(_, parent)| parent)
        )
        .parse(),
        None => pattern.parse(),
    }
}

/// Whether [`covering`] adds nothing to it.
pub fn is_exact(pattern: &str) -> bool {
    !pattern.strip_prefix("**.").unwrap_or(pattern).contains('*')
}

/// Whether one name could match both. `None` stands for any name.
pub fn may_meet(a: Option<&HostPattern>, b: Option<&HostPattern>) -> bool {
    let holds = |outer: &HostPattern, inner: &HostPattern| match inner {
        HostPattern::Exact(host) => outer.matches(host),
        HostPattern::Below(parent) => outer == inner || outer.matches(&Host::Name(parent.clone())),
        HostPattern::Range(_) => true,
    };
    a.zip(b).is_none_or(|(a, b)| holds(a, b) || holds(b, a))
}

pub fn may_select(selection: &Selection, host: Option<&HostPattern>) -> bool {
    let excludes = |pattern: &String| {
        is_exact(pattern) && host.is_some() && covering(pattern).ok().as_ref() == host
    };
    let includes = |pattern: &String| may_meet(covering(pattern).ok().as_ref(), host);
    (selection.include.is_empty() || selection.include.iter().any(includes))
        && !selection.exclude.iter().any(excludes)
}

pub struct Destination {
    pub hosts: Vec<HostPattern>,
    pub ports: Vec<NonZeroU16>,
    pub addresses: Vec<AddressRange>,
}

pub fn destination(endpoint: &Endpoint) -> Result<Destination> {
    let mut addresses = endpoint
        .allowed_ips
        .iter()
        .map(|range| range.parse())
        .collect::<Result<Vec<AddressRange>>>()?;
    for AddressRange(range) in &addresses {
        let inside: [IpAddr; 3] = [
            [127, 0, 0, 1].into(),
            [169, 254, 0, 1].into(),
            [0xfe80, 0, 0, 0, 0, 0, 0, 1].into(),
        ];
        let is_blocked =
            is_local(range.network()) || inside.iter().any(|address| range.contains(address));
        ensure!(
            !is_blocked,
            "OpenShell allows nothing with {range} in `allowed_ips`"
        );
    }
    let hosts = match &*endpoint.host {
        "" => addresses.drain(..).map(HostPattern::Range).collect(),
        host => vec![covering(host)?],
    };
    ensure!(!hosts.is_empty(), "it has no `host`");
    match &hosts[0] {
        HostPattern::Exact(Host::Address(address)) => {
            ensure!(
                !is_local(*address),
                "OpenShell never allows a loopback or link-local address"
            );
            let is_listed =
                addresses.is_empty() || addresses.iter().any(|range| range.0.contains(address));
            ensure!(is_listed, "its address is not in its `allowed_ips`");
            addresses.clear();
        }
        HostPattern::Exact(Host::Name(name)) => {
            ensure!(
                !NAMES_FOR_THE_HOST.contains(&&**name),
                "`--host-port PORT` leads to this machine, as localhost"
            );
        }
        _ => {}
    }
    let mut ports = endpoint.all_ports();
    ensure!(!ports.is_empty(), "it has no `port`");
    if !endpoint.host.contains('*') || !endpoint.allowed_ips.is_empty() {
        ports.retain(|port| !CONTROL_PLANE.contains(&port.get()));
    }
    ensure!(
        !ports.is_empty(),
        "OpenShell blocks the ports of etcd and Kubernetes"
    );
    Ok(Destination {
        hosts,
        ports,
        addresses,
    })
}

fn is_local(address: IpAddr) -> bool {
    matches!(
        special_kind(address.to_canonical()),
        Some("loopback" | "link-local")
    )
}

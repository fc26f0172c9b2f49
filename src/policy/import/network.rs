//! `network_policies`: each endpoint becomes a rule, or is left out.

use anyhow::{Result, ensure};

use super::document::{Document, Endpoint, Rule};
use super::findings::{Findings, Place};
use super::{hosts, requests};
use crate::policy::host::{self, HostPattern};
use crate::policy::network::Allow;
use crate::policy::request::RequestPattern;

/// Every endpoint is compared with every other.
const MOST_ENDPOINTS: usize = 2000;
const MOST_DENIALS: usize = 20_000;
const MOST_PORTS: usize = 256;
const MOST_MIDDLEWARE_PATTERNS: usize = 1000;
/// They add a secret to a request, so leaving them out allows nothing more.
const CREDENTIAL_FIELDS: [&str; 7] = [
    "credential_binding",
    "credential_signing",
    "signing_service",
    "signing_region",
    "request_body_credential_rewrite",
    "websocket_credential_rewrite",
    "allow_uninspected_credentials",
];

struct Entry<'a> {
    endpoint: &'a Endpoint,
    place: Place<'a>,
    /// `None` if any name might match.
    reach: Option<HostPattern>,
    ports: std::collections::BTreeSet<std::num::NonZeroU16>,
    is_rule_kept: bool,
}

impl Entry<'_> {
    fn meets(&self, other: &Self) -> bool {
        !std::ptr::eq(self, other)
            && hosts::may_meet(self.reach.as_ref(), other.reach.as_ref())
            && !self.ports.is_disjoint(&other.ports)
    }
}

pub fn translate(document: &Document, findings: &mut Findings) -> Result<Vec<Allow>> {
    let entries = entries(document, findings)?;
    let mut translated: Vec<Vec<Allow>> = Vec::new();
    for entry in &entries {
        let is_kept = entry.is_rule_kept & accepts_differences(entry, &entries, document, findings);
        let rules = rules_for(entry, findings).unwrap_or_else(|error| {
            findings.drop(&entry.place, error);
            Vec::new()
        });
        translated.push(if is_kept { rules } else { Vec::new() });
    }
    // An endpoint also limits the others on its host, and leaving it out must not lift that.
    let limits: Vec<(&Entry, Vec<RequestPattern>)> = std::iter::zip(&entries, &translated)
        .filter(|(entry, rules)| rules.is_empty() || entry.reach.is_none())
        .map(|(entry, _)| {
            (
                entry,
                [
                    requests::denied(entry.endpoint),
                    requests::reserved(entry.endpoint).into_iter().collect(),
                ]
                .concat(),
            )
        })
        .collect();
    let mut copied = 0;
    for (entry, rules) in std::iter::zip(&entries, &mut translated) {
        for (_, denials) in limits.iter().filter(|(other, _)| entry.meets(other)) {
            copied += denials.len() * rules.len();
            ensure!(
                copied <= MOST_DENIALS,
                "its endpoints share more than {MOST_DENIALS} deny rules"
            );
            rules
                .iter_mut()
                .for_each(|rule| rule.deny_requests.extend(denials.iter().cloned()));
        }
    }
    Ok(translated.concat())
}

fn entries<'a>(document: &'a Document, findings: &mut Findings) -> Result<Vec<Entry<'a>>> {
    let selections = document
        .network_middlewares
        .values()
        .map(|middleware| &middleware.endpoints);
    let patterns: usize = selections
        .map(|selection| 1 + selection.include.len() + selection.exclude.len())
        .sum();
    ensure!(
        patterns <= MOST_MIDDLEWARE_PATTERNS,
        "it has more than {MOST_MIDDLEWARE_PATTERNS} middleware patterns"
    );
    let mut entries = Vec::new();
    for (name, rule) in &document.network_policies {
        let place = Place::of(name);
        let is_rule_kept = accepts_programs(rule, &place, findings)
            & findings.accepts_unknown(&place, rule.others.keys());
        for endpoint in &rule.endpoints {
            let ports = endpoint.all_ports();
            ensure!(
                entries.len() < MOST_ENDPOINTS,
                "it has more than {MOST_ENDPOINTS} endpoints"
            );
            ensure!(
                ports.len().max(endpoint.allowed_ips.len()) <= MOST_PORTS,
                "an endpoint has more than {MOST_PORTS} ports or address ranges"
            );
            let place = place.part(format_args!(
                "{}:{}",
                endpoint.host,
                ports.first().map_or(0, |port| port.get())
            ));
            let reach = hosts::covering(&endpoint.host).ok();
            entries.push(Entry {
                endpoint,
                place,
                reach,
                ports: ports.into_iter().collect(),
                is_rule_kept,
            });
        }
    }
    Ok(entries)
}

fn accepts_programs(rule: &Rule, place: &Place, findings: &mut Findings) -> bool {
    if rule
        .binaries
        .iter()
        .any(|binary| matches!(&*binary.path, "/**" | "**") && binary.others.is_empty())
    {
        return true;
    }
    let paths: Vec<&str> = rule.binaries.iter().map(|binary| &*binary.path).collect();
    let limit = match paths.is_empty() {
        true => "is missing, so OpenShell lets no program use this rule".into(),
        false => format!("limits it to {}", paths.join(", ")),
    };
    findings.accepts(
        place,
        "binaries",
        format_args!("{limit}; here any program could use it"),
    )
}

/// Lists all of them, and does not stop at the first.
fn accepts_differences(
    entry: &Entry,
    all: &[Entry],
    document: &Document,
    findings: &mut Findings,
) -> bool {
    let Entry {
        endpoint,
        place,
        reach,
        ..
    } = entry;
    let (credentials, unknown): (Vec<_>, Vec<_>) = (endpoint.others.keys())
        .filter(|field| *field != "allow_encoded_slash")
        .partition(|field| CREDENTIAL_FIELDS.contains(&field.as_str()));
    for field in credentials {
        findings.note(
            place,
            format_args!("`{field}` is not carried over: give the rule a `credential`"),
        );
    }
    let mut is_kept = findings.accepts_unknown(place, unknown);
    if let Some(reach) = reach.as_ref().filter(|_| !hosts::is_exact(&endpoint.host)) {
        is_kept &= findings.accepts(
            place,
            "host",
            format_args!("would become {reach}, which matches at any depth"),
        );
    }
    if !endpoint.allowed_ips.is_empty()
        && reach
            .as_ref()
            .is_some_and(|reach| reach.addresses().is_none())
    {
        is_kept &= findings.accepts(
            place,
            "allowed_ips",
            "opens its ranges, but the name could also lead to a public address",
        );
    }
    if !endpoint.is_rest() {
        let effect = format_args!(
            "is {}, whose messages nemogate does not read: any would pass",
            endpoint.protocol
        );
        is_kept &= findings.accepts(place, "protocol", effect);
    }
    if !endpoint.is_inspected()
        && let Some(other) = all
            .iter()
            .find(|other| other.endpoint.is_inspected() && entry.meets(other))
    {
        let effect = format_args!(
            "with {} makes OpenShell check its requests; here this rule would add to that one",
            other.place.rule
        );
        is_kept &= findings.accepts(place, "overlap", effect);
    }
    let mut middlewares = document.network_middlewares.iter();
    if let Some((name, _)) =
        middlewares.find(|(_, middleware)| hosts::may_select(&middleware.endpoints, reach.as_ref()))
    {
        is_kept &= findings.accepts(
            place,
            "network_middlewares",
            format_args!("would not run {name} on its traffic"),
        );
    }
    is_kept
}

fn rules_for(
    Entry {
        endpoint, place, ..
    }: &Entry,
    findings: &mut Findings,
) -> Result<Vec<Allow>> {
    let hosts::Destination {
        hosts,
        ports,
        addresses,
    } = hosts::destination(endpoint)?;
    let (requests, deny_requests) = (
        requests::allowed(endpoint, place, findings)?,
        requests::denied(endpoint),
    );
    if requests.as_ref().is_some_and(Vec::is_empty) {
        return Ok(Vec::new());
    }
    let size = hosts.len() * (requests.as_ref().map_or(0, Vec::len) + deny_requests.len());
    ensure!(
        size <= MOST_DENIALS,
        "it makes more than {MOST_DENIALS} request rules"
    );
    if endpoint.is_rest()
        && requests.is_some()
        && !(endpoint.is_inspected() && endpoint.enforcement == "enforce")
    {
        let cause = if endpoint.is_inspected() {
            "`enforcement` is audit"
        } else {
            "it has no `protocol`"
        };
        findings.note(
            place,
            format_args!("{cause}, so OpenShell passes every request; here its rules are enforced"),
        );
    }
    if endpoint.is_rest()
        && endpoint
            .deny_rules
            .iter()
            .any(|rule| !rule.others.is_empty())
    {
        findings.note(
            place,
            "its `deny_rules` match by method and path alone, and so deny more",
        );
    }
    let rule = |host| Allow {
        ports: ports.clone(),
        requests: requests.clone(),
        deny_requests: deny_requests.clone(),
        addresses: addresses.clone(),
        ..host::Endpoint { host, port: None }.into()
    };
    Ok(hosts.into_iter().map(rule).collect())
}

//! An endpoint's request rules. Where a pattern has no exact equivalent, an allow rule gets a
//! narrower one and a deny rule a wider one.

use anyhow::{Result, bail, ensure};

use super::document::{Endpoint, Matcher};
use super::findings::{Findings, Place};
use crate::policy::request::RequestPattern;

const EVERY_PATH: &str = "/**";
const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];

/// What the endpoint allows; `None` if its requests are not checked.
pub fn allowed(
    endpoint: &Endpoint,
    place: &Place,
    findings: &mut Findings,
) -> Result<Option<Vec<RequestPattern>>> {
    let has_rules = !endpoint.access.is_empty() || !endpoint.rules.is_empty();
    if !endpoint.is_inspected() && (!has_rules || endpoint.tls == "skip") {
        return Ok(None);
    }
    let scope = scope(endpoint);
    let method_for = |method: &str| match &*endpoint.protocol {
        "websocket" => {
            (method == "*" || method.eq_ignore_ascii_case("GET")).then_some("GET".into())
        }
        _ => Some(method.to_owned()),
    };
    if !endpoint.is_rest() && endpoint.protocol != "websocket" {
        return Ok(Some(vec![pattern("*", scope)?]));
    }
    ensure!(
        endpoint.access.is_empty() != endpoint.rules.is_empty(),
        "it needs exactly one of `access` and `rules`"
    );
    let preset: &[&str] = match &*endpoint.access {
        "" => &[],
        "full" => &["*"],
        "read-only" => &["GET", "HEAD", "OPTIONS"],
        "read-write" => &["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH"],
        other => bail!("`access: {other}` is none of read-only, read-write and full"),
    };
    let preset = preset.iter().filter_map(|method| method_for(method));
    let mut patterns = preset
        .map(|method| pattern(&method, scope))
        .collect::<Result<Vec<_>>>()?;
    for Matcher {
        method,
        path,
        others,
    } in endpoint.rules.iter().map(|rule| &rule.allow)
    {
        let place = place.part(format_args!("{method} {path}"));
        let Some(method) = method_for(method) else {
            continue;
        };
        let mut is_kept = findings.accepts_unknown(&place, others.keys());
        let folder = scope
            .strip_suffix("**")
            .filter(|folder| folder.ends_with('/') && !folder.contains(WILDCARDS));
        let path = if is_every_path(path) {
            scope.into()
        } else {
            with_one_segment_at_least(path)
        };
        if path != scope
            && !folder.is_some_and(|folder| path.starts_with(folder))
            && scope != EVERY_PATH
        {
            is_kept &= findings.accepts(
                &place,
                "path",
                format_args!("of its endpoint, {scope}, would not limit it"),
            );
        }
        match pattern(&method, &path) {
            Ok(pattern) => patterns.extend(is_kept.then_some(pattern)),
            Err(error) => findings.drop(&place, error),
        }
    }
    Ok(Some(patterns))
}

/// What the endpoint denies, whatever the query.
pub fn denied(endpoint: &Endpoint) -> Vec<RequestPattern> {
    let is_about_requests = |rule: &&Matcher| {
        endpoint.is_rest()
            || (endpoint.protocol == "websocket"
                && matches!(&*rule.method.to_uppercase(), "GET" | "*"))
    };
    let translate = |Matcher { method, path, .. }: &Matcher| {
        let method = if pattern(method, EVERY_PATH).is_ok() {
            method
        } else {
            "*"
        };
        pattern(method, path)
            .or_else(|_| widened(method, path))
            .ok()
    };
    endpoint
        .deny_rules
        .iter()
        .filter(is_about_requests)
        .filter_map(translate)
        .collect()
}

/// The requests that OpenShell judges by this endpoint's own protocol, so that no other allows them.
pub fn reserved(endpoint: &Endpoint) -> Option<RequestPattern> {
    widened("*", scope(endpoint))
        .ok()
        .filter(|_| !endpoint.is_rest())
}

fn scope(endpoint: &Endpoint) -> &str {
    if endpoint.path.is_empty() || is_every_path(&endpoint.path) {
        EVERY_PATH
    } else {
        &endpoint.path
    }
}

fn is_every_path(path: &str) -> bool {
    matches!(path, "**" | EVERY_PATH)
}

fn pattern(method: &str, path: &str) -> Result<RequestPattern> {
    ensure!(
        !method.eq_ignore_ascii_case("READ"),
        "READ is not an HTTP method"
    );
    let is_read_alike =
        !path.contains(['?', '{', '}', '\\', ';']) && !path.contains("[!") && !path.contains("[^");
    ensure!(
        is_read_alike,
        "nemogate would read this path pattern differently"
    );
    ensure!(
        !format!("{method}{path}").contains(char::is_whitespace),
        "its method or path has a space"
    );
    format!("{method} {path}").parse()
}

/// OpenShell's `**` needs a segment to match, and ours does not.
fn with_one_segment_at_least(path: &str) -> String {
    path.split('/')
        .map(|segment| if segment == "**" { "*/**" } else { segment })
        .collect::<Vec<_>>()
        .join("/")
}

/// Everything in the folder where the path's first wildcard is. It fails for no path.
fn widened(method: &str, path: &str) -> Result<RequestPattern> {
    let folder = path
        .split_once(WILDCARDS)
        .map(|(plain, _)| plain.rsplit_once('/').unwrap_or_default().0);
    pattern(
        method,
        &folder.map_or(path.into(), |folder| format!("{folder}/**")),
    )
    .or_else(|_| pattern(method, EVERY_PATH))
}

//! What points a program at the routes: the SDKs' variables, and placeholders for their keys.

use std::fmt;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use super::network::Surroundings;
use super::{Draft, Request};
use crate::policy::agent::{InHome, set_keys};
use crate::policy::credential::Credential;
use crate::policy::inference::{Api, LOCAL_NAME, Route};
use crate::policy::network::Publish;
use crate::policy::{Merge, Profile};
use crate::sandbox::step::{Action, Content};
use crate::state::{State, key_for};

/// The variable for the base URL, what that URL ends in, and the variables for the key.
fn variables(api: Api) -> (&'static str, &'static str, &'static [&'static str]) {
    match api {
        Api::Anthropic => ("ANTHROPIC_BASE_URL", "", &["ANTHROPIC_API_KEY"]),
        Api::Openai => (
            "OPENAI_BASE_URL",
            "/v1",
            &["OPENAI_API_KEY", "CODEX_API_KEY"],
        ),
        Api::Gemini => (
            "GOOGLE_GEMINI_BASE_URL",
            "",
            &["GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"],
        ),
    }
}

/// Applies `--route` and what this host has, so that the policy says what will happen. Gives the
/// ports that it has published for a login.
pub(super) fn settle(
    policy: &mut Profile,
    around: &Surroundings,
    state: &State,
    request: &Request,
) -> Result<Vec<Publish>> {
    request
        .routes
        .iter()
        .for_each(|flag| policy.inference.redirect(flag.clone()));
    policy
        .inference
        .check()
        .and_then(|()| policy.rails.check())?;
    for route in &mut policy.inference.routes {
        route
            .key
            .iter_mut()
            .try_for_each(|key| around.settle_credential(key))?;
        route
            .key
            .take_if(|key| route.key_optional && key.command.is_empty() && is_absent(key));
    }
    for guard in &mut policy.rails.guards {
        guard
            .key
            .iter_mut()
            .try_for_each(|key| around.settle_credential(key))?;
    }
    // Only when a login is likely and the port is free, so that other agents can still log in.
    let has_login = || {
        policy.agent.login.iter().any(|file| {
            shared_login(state, file)
                .metadata()
                .is_ok_and(|login| login.len() > 0)
        })
    };
    let logs_in = || {
        request.command.iter().any(|word| word.0 == "login")
            || (relies_on_login(policy) && !has_login())
    };
    let ports = policy.agent.login_ports.iter().map(|port| port.get());
    let free =
        ports.filter(|&port| logs_in() && TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok());
    let callbacks: Vec<Publish> = free
        .map(|port| Publish {
            outside: port,
            inside: port,
        })
        .filter(|callback| !policy.network.publish.contains(callback))
        .collect();
    policy.network.publish.merge(callbacks.clone());
    Ok(callbacks)
}

fn is_absent(key: &Credential) -> bool {
    match &key.file {
        Some(file) => !file.exists(),
        None => key
            .env
            .as_ref()
            .and_then(std::env::var_os)
            .is_none_or(|value| value.is_empty()),
    }
}

fn relies_on_login(policy: &Profile) -> bool {
    policy
        .inference
        .in_force()
        .all(|route| route.key.is_none() && route.goes_to_provider())
}

/// The copy of a login that every home starts from.
pub fn shared_login(state: &State, file: &InHome) -> PathBuf {
    state.root.join("logins").join(key_for(file.relative()))
}

pub(super) fn add(draft: &mut Draft, has_persistent_home: bool) -> Result<()> {
    add_variables(draft);
    let agent = &draft.policy.agent;
    if relies_on_login(draft.policy) {
        draft.env.extend(
            agent
                .login_env
                .iter()
                .map(|(name, value)| (name.clone(), value.into())),
        );
    }
    // A persistent home has these set in whatever it holds already, at launch.
    for (file, keys) in agent.set.iter().filter(|_| !has_persistent_home) {
        let mut settings = Value::Null;
        set_keys(&mut settings, keys);
        let home = draft.env.get("HOME").context("the sandbox has no home")?;
        let path = crate::resolve::resolve(home)?.real.join(file.relative());
        draft.view.put(
            path,
            Action::Seed(Content::Text(file.render(&settings)?.into())),
            "[agent.set]",
        );
    }
    Ok(())
}

/// With no sandbox there is no gateway, so the variables name the upstream itself.
pub(super) fn add_variables(draft: &mut Draft) {
    for route in draft.policy.inference.in_force() {
        let (base, version, _) = variables(route.api);
        let url = if draft.request.unsandboxed {
            let upstream = route.upstream();
            format!(
                "{}{}",
                upstream.origin(),
                upstream
                    .path_of(&format!("{version}/"))
                    .trim_end_matches('/')
            )
        } else {
            format!("http://{LOCAL_NAME}{version}")
        };
        draft.env.insert(base.into(), url.into());
        add_placeholders(draft, route);
    }
}

/// An SDK will not start without a key, even for a local model that takes none. With no key and
/// the real provider there is no placeholder, which would keep an agent from using its login.
fn add_placeholders(draft: &mut Draft, route: &Route) {
    let needs_one = if route.key.is_some() {
        !draft.request.unsandboxed
    } else {
        !route.goes_to_provider()
    };
    if !needs_one {
        return;
    }
    let (_, _, usual) = variables(route.api);
    let placeholder = Credential {
        env: Some(usual[0].into()),
        ..Credential::default()
    }
    .placeholder();
    let is_passed = |name: &str| {
        route.key.is_none()
            && draft
                .policy
                .process
                .pass_env
                .iter()
                .any(|passed| passed == name)
    };
    for name in usual.iter().copied().filter(|name| !is_passed(name)) {
        draft.env.insert(name.into(), placeholder.as_str().into());
    }
}

pub(super) fn describe(policy: &Profile, f: &mut fmt::Formatter) -> fmt::Result {
    if policy.inference.routes.is_empty() {
        return Ok(());
    }
    writeln!(
        f,
        "\ninference (input, dialog and action rails; {} rules of your own)",
        policy.rails.rules.len()
    )?;
    policy
        .inference
        .in_force()
        .try_for_each(|route| writeln!(f, "  {:<13} {route}", route.api.to_string()))
}

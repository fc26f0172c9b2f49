//! The `[inference]` section: where model calls go, and with whose key.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::credential::Credential;
use super::host::{Host, Target};
use super::network::WEB_PORTS;
use super::request::RequestPattern;
use super::{Decision, Remedy, RuleName, merge_fields};

/// The name at which every route answers inside the sandbox.
pub const LOCAL_NAME: &str = "inference.local";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Inference {
    pub routes: Vec<Route>,
}

merge_fields!(Inference: routes);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    Anthropic,
    Openai,
    Gemini,
}

impl Api {
    pub const ALL: [Self; 3] = [Self::Anthropic, Self::Openai, Self::Gemini];

    /// The provider's host for calls with a key, and then the one for subscriptions, if it has one.
    pub fn hosts(self) -> &'static [&'static str] {
        match self {
            Self::Anthropic => &["api.anthropic.com"],
            Self::Openai => &["api.openai.com", "chatgpt.com"],
            Self::Gemini => &[
                "generativelanguage.googleapis.com",
                "cloudcode-pa.googleapis.com",
            ],
        }
    }

    pub fn at_host(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|api| api.hosts().contains(&name))
    }

    pub fn no_route(self) -> Decision {
        let own = match self {
            Self::Anthropic => "claude",
            Self::Openai => "codex",
            Self::Gemini => "gemini",
        };
        let reason =
            format!("this run has no {self} route; the profiles `agent` and `{own}` have one");
        Decision::deny(RuleName::InferenceNoRoute, reason)
            .with_remedy(Remedy::Flag("--profile agent".into()))
    }
}

/// The target's name if its port is 80 or 443, and otherwise an empty one.
pub fn web_name(target: &Target) -> &str {
    match &target.host {
        Host::Name(name) if WEB_PORTS.contains(&target.port) => name,
        _ => "",
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub api: Api,
    /// Without it, the provider's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upstream: Option<Upstream>,
    /// Without it, the agent's own login passes through.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Credential>,
    /// If the key's variable is not set, the route has no key, instead of stopping the launch.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub key_optional: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_requests: Option<u64>,
    /// Provider-side tools by type, and features such as `url_content`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow: Vec<String>,
    /// Other endpoints of the provider, which no rail reads.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<RequestPattern>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connect_to: Option<Target>,
}

impl Route {
    pub fn upstream(&self) -> Upstream {
        self.upstream
            .clone()
            .unwrap_or_else(|| Upstream::https(self.api.hosts()[0]))
    }

    pub fn goes_to_provider(&self) -> bool {
        self.upstream() == Upstream::https(self.api.hosts()[0])
    }

    fn check(&self) -> Result<()> {
        if let Some(model) = &self.model {
            let plain = |c: char| c.is_ascii_alphanumeric() || "-_.:/@+[]".contains(c);
            ensure!(
                !model.is_empty() && model.chars().all(plain),
                "{model:?} is not the name of a model"
            );
        }
        let Some(key) = &self.key else { return Ok(()) };
        key.check()?;
        ensure!(
            key.user.is_none() && key.path_prefix.is_none(),
            "a route's key takes no `user` or `path_prefix`"
        );
        let upstream = self.upstream();
        ensure!(
            upstream.tls
                || self
                    .connect_to
                    .as_ref()
                    .unwrap_or(&upstream.target)
                    .host
                    .is_loopback(),
            "its key would leave this machine in the clear: use an https upstream instead of {upstream}"
        );
        Ok(())
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.key {
            Some(key) => write!(f, "{}, with the key in {key}", self.upstream())?,
            None => write!(f, "{}, with no held key", self.upstream())?,
        }
        self.model
            .iter()
            .try_for_each(|model| write!(f, ", as model {model}"))?;
        self.max_requests
            .iter()
            .try_for_each(|most| write!(f, ", at most {most} requests"))
    }
}

impl Inference {
    /// Of several routes for one API, the last is in force.
    pub fn route(&self, api: Api) -> Option<&Route> {
        self.routes.iter().rfind(|route| route.api == api)
    }

    pub fn in_force(&self) -> impl Iterator<Item = &Route> {
        Api::ALL.into_iter().filter_map(|api| self.route(api))
    }

    /// A provider's host is served even with no route, so that allowing it does not skip the rails.
    pub fn serves(&self, target: &Target) -> bool {
        let name = web_name(target);
        // A subscription's host is a web site too.
        let for_models = |api: Api| api.hosts()[0] == name || self.route(api).is_some();
        name == LOCAL_NAME
            || Api::at_host(name).is_some_and(for_models)
            || self.in_force().any(|route| {
                route
                    .upstream
                    .as_ref()
                    .is_some_and(|upstream| upstream.target == *target)
            })
    }

    /// Refuses what the types alone let through.
    pub fn check(&self) -> Result<()> {
        self.routes.iter().try_for_each(|route| {
            route
                .check()
                .with_context(|| format!("in the {} route", route.api))
        })
    }

    /// Changes where an API's route goes, and keeps the rest of it. A key that was meant for one
    /// host goes to no other, unless that is on this machine.
    pub fn redirect(&mut self, RouteFlag { api, upstream }: RouteFlag) {
        let mut route = self.route(api).cloned().unwrap_or(Route {
            api,
            upstream: None,
            key: None,
            key_optional: false,
            model: None,
            max_requests: None,
            allow: Vec::new(),
            requests: Vec::new(),
            connect_to: None,
        });
        if route.upstream().target != upstream.target {
            route.key.take_if(|_| !upstream.target.host.is_loopback());
            route.connect_to = None;
        }
        self.routes.retain(|earlier| earlier.api != api);
        self.routes.push(Route {
            upstream: Some(upstream),
            ..route
        });
    }
}

/// `--route API=URL`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RouteFlag {
    pub api: Api,
    pub upstream: Upstream,
}

impl FromStr for RouteFlag {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (api, upstream) = text
            .split_once('=')
            .context("write API=URL, like openai=http://127.0.0.1:11434")?;
        let known = Api::ALL
            .into_iter()
            .find(|known| known.to_string().eq_ignore_ascii_case(api));
        let api = known
            .with_context(|| format!("{api:?} is not an API: write anthropic, openai or gemini"))?;
        Ok(Self {
            api,
            upstream: upstream.parse()?,
        })
    }
}

/// A server's URL, as the parent sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Upstream {
    pub tls: bool,
    pub target: Target,
    /// Empty, or a path with no slash at its end.
    prefix: String,
}

impl Upstream {
    pub fn https(name: &str) -> Self {
        Self {
            tls: true,
            target: Target {
                host: Host::Name(name.into()),
                port: 443,
            },
            prefix: String::new(),
        }
    }

    /// The `Host` header.
    pub fn authority(&self) -> String {
        let usual = self.target.port == if self.tls { 443 } else { 80 };
        if usual {
            self.target.host.to_string()
        } else {
            self.target.to_string()
        }
    }

    pub fn origin(&self) -> String {
        format!(
            "{}://{}",
            if self.tls { "https" } else { "http" },
            self.authority()
        )
    }

    /// The URL's own path.
    pub fn path(&self) -> &str {
        if self.prefix.is_empty() {
            "/"
        } else {
            &self.prefix
        }
    }

    /// A path that a client of this server itself would use, without the server's own part.
    pub fn without_prefix<'a>(&self, path: &'a str) -> &'a str {
        path.strip_prefix(&self.prefix)
            .filter(|rest| rest.starts_with('/'))
            .unwrap_or(path)
    }

    /// People copy base URLs that already hold the version, such as `https://example.com/api/v1`.
    pub fn path_of(&self, endpoint: &str) -> String {
        let is_version = |part: &str| {
            part.strip_prefix('v')
                .is_some_and(|rest| rest.starts_with(char::is_numeric))
        };
        let mut parts = endpoint.splitn(3, '/').skip(1);
        match (parts.next(), parts.next()) {
            (Some(version), Some(rest))
                if is_version(version) && self.prefix.split('/').any(is_version) =>
            {
                format!("{}/{rest}", self.prefix)
            }
            _ => format!("{}{endpoint}", self.prefix),
        }
    }
}

impl FromStr for Upstream {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (tls, rest) = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (true, rest),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (false, rest),
            _ => bail!("{text:?} is not a URL: start it with http:// or https://"),
        };
        let (authority, prefix) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        // The URL is not repeated here, since it may hold a password.
        ensure!(
            !rest.contains(['@', '?', '#']),
            "an upstream's URL takes no user or query: put a secret in `key`"
        );
        ensure!(
            prefix.bytes().all(|byte| byte.is_ascii_graphic()),
            "{text:?} has a space or a non-ASCII character"
        );
        let target = match Host::with_port(authority)? {
            (_, Some(_)) => authority.parse()?,
            (_, None) => format!("{authority}:{}", if tls { 443 } else { 80 }).parse()?,
        };
        Ok(Self {
            tls,
            target,
            prefix: prefix.trim_end_matches('/').into(),
        })
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", self.origin(), self.prefix)
    }
}

crate::text::stored_as_text!(Upstream);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_base_url_may_hold_the_version_or_not() {
        for (url, path) in [
            ("http://localhost:11434", "/v1/chat/completions"),
            ("http://localhost:11434/v1/", "/v1/chat/completions"),
            ("https://Router.Example.com/api", "/api/v1/chat/completions"),
            (
                "https://example.com/v1beta/openai",
                "/v1beta/openai/chat/completions",
            ),
        ] {
            assert_eq!(
                url.parse::<Upstream>()
                    .unwrap()
                    .path_of("/v1/chat/completions"),
                path
            );
        }
    }

    #[test]
    fn the_route_flag_sends_a_key_to_no_other_machine() {
        let keyed: Inference =
            toml::from_str("[[routes]]\napi = 'openai'\nkey = { env = 'K' }").unwrap();
        for (flag, keeps_key) in [
            ("openai=http://127.0.0.1:1", true),
            ("openai=https://example.com", false),
        ] {
            let mut inference = keyed.clone();
            inference.redirect(flag.parse().unwrap());
            assert_eq!(
                inference.route(Api::Openai).unwrap().key.is_some(),
                keeps_key,
                "{flag}"
            );
        }
    }

    #[test]
    fn a_key_never_leaves_the_machine_in_the_clear() {
        let profile =
            "[[routes]]\napi = 'openai'\nkey = { env = 'K' }\nupstream = 'http://example.com'";
        assert!(
            toml::from_str::<Inference>(profile)
                .unwrap()
                .check()
                .is_err()
        );
    }
}

//! Which route a request belongs to, whether it may go, and how it is addressed to the upstream.

use anyhow::Result;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;

use crate::gateway::forward::overriding;
use crate::gateway::secret::Secret;
use crate::gateway::serve::path_and_query;
use crate::gateway::upstream::Destination;
use crate::gateway::{Origin, inject};
use crate::policy::credential::Credential;
use crate::policy::inference::{Api, Inference, Route, Upstream, web_name};
use crate::policy::request::RequestLine;
use crate::policy::{Decision, Remedy, RuleName};
use crate::wire::Endpoint;

/// Google's servers take any field of a request from the query too, where no rail reads it.
const GEMINI_PARAMETERS: [&str; 4] = ["alt", "key", "pageSize", "pageToken"];

pub struct Choice<'a> {
    pub api: Api,
    pub endpoint: Option<Endpoint>,
    route: Option<&'a Route>,
    /// The host for subscriptions, if the agent called that and the route leads to the provider.
    subscription: Option<Upstream>,
}

impl<'a> Choice<'a> {
    pub fn new(routes: &'a Inference, origin: &Origin, head: &Parts) -> Self {
        let (name, path) = (web_name(&origin.target), head.uri.path());
        let at_upstream = routes
            .in_force()
            .find(|route| route.upstream().target == origin.target);
        let has = |header| head.headers.contains_key(header);
        let by_header = (has("anthropic-version") || has("x-api-key")).then_some(Api::Anthropic);
        let likely = Api::at_host(name)
            .or(by_header)
            .or(has("x-goog-api-key").then_some(Api::Gemini));
        let usual = routes.route(Api::Openai).or(routes.in_force().next());
        let likely = likely
            .or(at_upstream.or(usual).map(|route| route.api))
            .unwrap_or(Api::Openai);
        let own_path = at_upstream.map_or(path, |route| route.upstream().without_prefix(path));
        let endpoint = Endpoint::of(head.method.as_str(), own_path, likely);
        let api = endpoint.as_ref().map_or(likely, |endpoint| endpoint.api);
        let route = routes.route(api);
        let by_subscription =
            api.hosts()[1..].contains(&name) && route.is_some_and(Route::goes_to_provider);
        Self {
            api,
            endpoint,
            route,
            subscription: by_subscription.then(|| Upstream::https(name)),
        }
    }

    pub fn permitted(&self, head: &Parts) -> Result<&'a Route, Decision> {
        let api = self.api;
        let route = self.route.ok_or_else(|| api.no_route())?;
        // The key is no good there, so the call would go to whichever account the agent chose.
        if let Some(key) = route.key.as_ref().filter(|_| self.subscription.is_some()) {
            return Err(Decision::deny(
                RuleName::InferenceLogin,
                format!("the {api} route holds a key, so no other login passes"),
            )
            .with_remedy(Remedy::Step(format!(
                "to use a subscription, run without the key ({key})"
            ))));
        }
        if let Some(name) = overriding(head) {
            return Err(Decision::deny(
                RuleName::InferenceOverride,
                format!("its {name} could make it another request"),
            ));
        }
        let (method, path) = (head.method.as_str(), head.uri.path());
        let listed = |line: RequestLine| {
            route
                .requests
                .iter()
                .any(|pattern| pattern.surely_matches(&line))
        };
        if self.endpoint.is_none() && !RequestLine::new(method, path).is_ok_and(listed) {
            let remedy = format!("add \"{method} {path}\" to the {api} route's `requests`");
            return Err(Decision::deny(
                RuleName::InferenceEndpoint,
                "it is not a model call, and could carry data out",
            )
            .with_remedy(Remedy::Step(remedy)));
        }
        Ok(route)
    }

    pub fn key(&self) -> Option<&'a Credential> {
        self.route?.key.as_ref()
    }

    pub fn destination(&self, route: &Route) -> Destination {
        let Upstream { tls, target, .. } = self
            .subscription
            .clone()
            .unwrap_or_else(|| route.upstream());
        Destination {
            connect_to: route.connect_to.clone(),
            ..Destination::configured(Origin { target, tls })
        }
    }

    /// Gives the request the upstream's path and, in place of whatever the agent offered, the key.
    pub fn address(&self, route: &Route, head: &mut Parts, key: Option<&Secret>) -> Result<()> {
        if key.is_some() {
            inject::replace_credentials(head, None)?;
        }
        let mut path = head.uri.path().to_owned();
        let mut query = head.uri.query().map(String::from);
        if let Some(mut endpoint) = self.endpoint.clone() {
            route
                .model
                .iter()
                .for_each(|model| endpoint.use_model(model));
            if self.subscription.is_none() {
                path = route.upstream().path_of(&endpoint.path);
            }
            if self.api == Api::Gemini {
                let kept = inject::parameters(head)
                    .filter(|(name, _)| GEMINI_PARAMETERS.contains(&&**name));
                query = Some(kept.map(|(_, pair)| pair).collect::<Vec<_>>().join("&"))
                    .filter(|kept| !kept.is_empty());
            }
            if head.method == "POST" {
                // It was read as JSON, and must not be read as anything else.
                head.headers
                    .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            }
        }
        head.uri = path_and_query(&path, query.as_deref())?;
        let Some(key) = key else { return Ok(()) };
        let (name, value) = match (key.source.header.as_deref(), self.api) {
            (Some(header), _) => (header.parse()?, key.value.clone()),
            (None, Api::Anthropic) => ("x-api-key".parse()?, key.value.clone()),
            (None, Api::Gemini) => ("x-goog-api-key".parse()?, key.value.clone()),
            (None, Api::Openai) => (AUTHORIZATION, format!("Bearer {}", key.value)),
        };
        head.headers.insert(name, inject::sensitive(value)?);
        Ok(())
    }
}

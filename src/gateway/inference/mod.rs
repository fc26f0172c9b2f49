//! Model routes: the gateway answers for `inference.local` and the providers' own hosts, holds the
//! key, and runs the rails around each call. See `docs/agents.md`.

mod answer;
mod body;
mod compiled;
pub mod guards;
mod judge;
mod material;
mod repeats;
mod route;
mod screen;
mod spotter;
mod surroundings;
mod workers;

use std::sync::{Arc, Mutex, OnceLock};

use hyper::header::{ACCEPT_ENCODING, CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use hyper::header::{HeaderValue, TRANSFER_ENCODING, UPGRADE};
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};
use tokio::sync::Semaphore;

use super::reply::{Refusal, whole};
use super::serve::discard;
use super::upstream::strip_hop_headers;
use super::{Body, BoxFuture, Gateway, Handler, Origin, Supervisor};
use crate::gate::{Layer, Policy, Question};
use crate::policy::host::Target;
use crate::policy::inference::Api;
use crate::policy::{Decision, RuleName, Verdict};
use crate::sync::lock;
use crate::text::OsText;
use crate::wire::{self, DeniedCalls, Kind, MAX_BODY_BYTES};
pub use compiled::{Compiled, Effort, Efforts};
use guards::Guards;
use judge::Conduct;
pub use judge::Stop;
pub use material::Material;
use route::Choice;
use spotter::Spotter;
pub use surroundings::Sandbox;
use workers::Workers;

pub struct Inference {
    supervisor: Arc<Supervisor>,
    /// The command's home, and where it starts.
    home: OsText,
    folder: OsText,
    /// Nothing is compiled until a model is called.
    compiled: tokio::sync::Mutex<Option<Arc<Compiled>>>,
    spotter: OnceLock<Spotter>,
    workers: Workers,
    efforts: Mutex<Efforts>,
    conduct: Mutex<Conduct>,
    denied: DeniedCalls,
    guards: Guards,
    /// Bytes of bodies that may be in memory at once.
    room: Arc<Semaphore>,
}

/// One request on its way through.
struct Call {
    inference: Arc<Inference>,
    gateway: Arc<Gateway>,
    question: Question,
}

impl Inference {
    pub(super) fn new(
        supervisor: Arc<Supervisor>,
        home: OsText,
        folder: OsText,
        last_stop: Option<Stop>,
    ) -> Arc<Self> {
        Arc::new(Self {
            supervisor,
            home,
            folder,
            compiled: Default::default(),
            spotter: OnceLock::new(),
            workers: Workers::default(),
            efforts: Mutex::default(),
            conduct: Conduct::after(last_stop).into(),
            denied: DeniedCalls::default(),
            guards: Guards::default(),
            room: Arc::new(Semaphore::new(2 * MAX_BODY_BYTES)),
        })
    }

    /// How often each rail has run, and for how long.
    pub fn efforts(&self) -> Efforts {
        lock(&self.efforts).clone()
    }
}

impl Handler for Inference {
    fn serves(&self, policy: &Policy, target: &Target) -> bool {
        policy.profile.inference.serves(target)
    }

    fn handle(
        self: Arc<Self>,
        gateway: Arc<Gateway>,
        origin: Origin,
        request: Request<Body>,
    ) -> BoxFuture<Response<Body>> {
        Box::pin(async move {
            let (head, mut body) = request.into_parts();
            let policy = gateway.supervisor.policy();
            let choice = Choice::new(&policy.profile.inference, &origin, &head);
            let subject = format!("model request {} {origin}{}", head.method, head.uri.path());
            let question =
                Question::new(Layer::Inference, subject).with("api", choice.api.to_string());
            let call = Call {
                inference: self,
                gateway,
                question,
            };
            call.make(&policy, &choice, head, &mut body)
                .await
                .unwrap_or_else(|refusal| {
                    discard(body);
                    provider_error(choice.api, refusal)
                })
        })
    }
}

impl Call {
    async fn make(
        &self,
        policy: &Arc<Policy>,
        choice: &Choice<'_>,
        mut head: Parts,
        body: &mut Body,
    ) -> Result<Response<Body>, Refusal> {
        if head.headers.contains_key(UPGRADE) && head.method == "GET" {
            // Codex tries a WebSocket first, and takes this as the cue to use HTTP.
            let message = "nemogate: model routes take no WebSocket; use HTTP".into();
            return Err(Refusal {
                status: StatusCode::UPGRADE_REQUIRED,
                message,
            });
        }
        strip_hop_headers(&mut head.headers);
        let route = match choice.permitted(&head) {
            Ok(route) => route,
            Err(denial) => return Err(self.gateway.refuse(&self.question, denial).await),
        };
        let key = match choice.key() {
            Some(key) => Some(
                self.gateway
                    .secrets
                    .get(key)
                    .await
                    .map_err(|error| self.failed(error))?,
            ),
            None => None,
        };
        let rails = self
            .inference
            .rails(policy, &self.gateway)
            .await
            .map_err(|error| self.failed(error))?;
        let kind = choice.endpoint.as_ref().map(|endpoint| endpoint.kind);
        let screened = match kind {
            None | Some(Kind::ListModels) => None,
            Some(kind) => Some(self.screen(&rails, route, kind, &head, body).await?),
        };
        let question = self
            .question
            .clone()
            .with("upstream", choice.destination(route).origin.to_string());
        let supervisor = &self.gateway.supervisor;
        let by_route = Decision::allow(
            RuleName::InferenceRoutes,
            format!("the {} route", route.api),
        );
        let decision = match kind {
            Some(Kind::Generate(_) | Kind::Embed) => {
                supervisor.spend(route.api, &question, by_route).await
            }
            None if key.is_some() && !head.method.is_safe() && supervisor.is_tainted() => {
                let reason = "it writes with a held key, and this run has seen untrusted data";
                let ask = Decision::new(Verdict::Ask, RuleName::InferenceWhenTainted, reason);
                supervisor.decide(&question, ask).await
            }
            _ => supervisor.decide(&question, by_route).await,
        };
        self.gateway.obey(&question, decision)?;

        let body = match (&screened, kind) {
            (Some(screened), _) => {
                set_length(&mut head.headers, screened.body.len());
                whole(screened.body.clone())
            }
            (None, None) => std::mem::replace(body, whole("")),
            (None, Some(_)) => {
                head.headers.remove(CONTENT_LENGTH);
                head.headers.remove(TRANSFER_ENCODING);
                whole("")
            }
        };
        choice
            .address(route, &mut head, key.as_deref())
            .map_err(|error| self.failed(error))?;
        head.headers
            .insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let mut response = match self
            .gateway
            .upstream
            .send(&choice.destination(route), Request::from_parts(head, body))
            .await
        {
            Ok(response) => response,
            Err(failure) => return Err(self.gateway.explain(&self.question, failure).await),
        };
        if let Some(screened) = screened {
            if response.status().is_success()
                && let Some(conversation) = &screened.paid_to
            {
                self.inference.denied.forget_owed(conversation);
            }
            screened.was_sent(&rails, &self.inference);
        }
        if let Some(key) = key {
            response = self
                .gateway
                .secrets
                .clean_answer(key, response)
                .map_err(|error| self.failed(error))?;
        }
        match kind {
            Some(Kind::Generate(format)) if response.status().is_success() => {
                self.answer(rails, route.api, format, response).await
            }
            _ => Ok(response),
        }
    }

    fn failed(&self, error: anyhow::Error) -> Refusal {
        Refusal::failed(&self.question.subject, &error)
    }

    async fn refuse(&self, status: StatusCode, rule: RuleName, reason: String) -> Refusal {
        Refusal {
            status,
            ..self
                .gateway
                .refuse(&self.question, Decision::deny(rule, reason))
                .await
        }
    }
}

fn set_length(headers: &mut hyper::HeaderMap, length: usize) {
    headers.remove(TRANSFER_ENCODING);
    headers.insert(CONTENT_LENGTH, length.into());
}

fn is_compressed(headers: &hyper::HeaderMap) -> bool {
    headers
        .get_all(CONTENT_ENCODING)
        .iter()
        .any(|coding| coding != "identity")
}

fn provider_error(api: Api, Refusal { status, message }: Refusal) -> Response<Body> {
    let mut response = Response::new(whole(wire::error_body(
        api,
        status.as_u16(),
        message.trim_end(),
    )));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(CONNECTION, HeaderValue::from_static("close"));
    if status.is_client_error() {
        headers.insert("x-should-retry", HeaderValue::from_static("false"));
    }
    response
}

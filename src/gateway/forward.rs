//! One request to an inspected host: judge it, put in the credential, send it, and clean the answer.

use std::sync::Arc;

use anyhow::anyhow;
use hyper::header::{CONNECTION, CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderValue, UPGRADE};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::open::{Connection, Use};
use super::push::{Answer, PushStep};
use super::reply::{Refusal, malformed, read_whole, whole};
use super::scrub::Scrubber;
use super::secret::Secret;
use super::serve::{about_request, turn_away};
use super::upstream::{Destination, strip_hop_headers};
use super::{Body, Gateway, HEAD_TIMEOUT, Origin, inject, preview};
use crate::gate::Question;
use crate::policy::access::Access;
use crate::policy::network::Allow;
use crate::policy::request::{RequestLine, is_graphql_query};
use crate::policy::{Decision, RuleName, Verdict};
use crate::sync::lock;

const LARGEST_GRAPHQL: usize = 256 << 10;
/// Some servers act on these instead of on the method, path or host that was judged.
const OVERRIDES: [&str; 6] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
    "x-forwarded-host",
];

/// A request that may go, with what is needed to send it.
struct Cleared {
    destination: Destination,
    secret: Option<Arc<Secret>>,
    /// It is a part of a push with a held credential, which untrusted data would hold up.
    push: Option<PushStep>,
}

impl Gateway {
    pub(super) async fn forward(
        &self,
        connection: &Connection,
        origin: &Origin,
        mut line: RequestLine,
        mut request: Request<Body>,
    ) -> Response<Body> {
        let question = about_request(&line.method, origin, line.path.as_str());
        let is_websocket = request
            .headers()
            .get(UPGRADE)
            .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let client = is_websocket.then(|| hyper::upgrade::on(&mut request));
        let (mut head, mut body) = request.into_parts();
        strip_hop_headers(&mut head.headers);
        line.writes = match writes(&head, &line, &mut body).await {
            Ok(writes) => writes || is_websocket,
            Err(denial) => return turn_away(body, self.refuse(&question, denial).await),
        };
        let cleared = match self
            .clear(connection, origin, line, &mut head, &mut body, &question)
            .await
        {
            Ok(cleared) => cleared,
            Err(refusal) => return turn_away(body, refusal),
        };
        if is_websocket {
            ask_for_websocket(&mut head.headers);
        }
        let sent = self
            .send(
                connection,
                cleared,
                Request::from_parts(head, body),
                client,
                &question,
            )
            .await;
        sent.unwrap_or_else(Refusal::into_response)
    }

    async fn clear(
        &self,
        connection: &Connection,
        origin: &Origin,
        line: RequestLine,
        head: &mut Parts,
        body: &mut Body,
        question: &Question,
    ) -> Result<Cleared, Refusal> {
        let policy = self.supervisor.policy();
        let access = policy.profile.network.access(&origin.target);
        let destination = Destination::allowed_by(&access, origin.clone());
        let (mut proposed, rule) = self.judge(&access, &destination, &line, head);
        let credential = rule.and_then(|rule| rule.credential.as_ref());
        match credential {
            Some(held) => {
                let mut question = question.clone().with("credential", held.to_string());
                if proposed.verdict == Verdict::Ask {
                    proposed = preview::add(&mut question, head, body)
                        .await
                        .err()
                        .unwrap_or(proposed);
                    // The body can take its time, and the policy that asked may be gone.
                    if self.supervisor.policy().digest != policy.digest {
                        proposed = Decision::deny(
                            RuleName::NetworkReload,
                            "the policy changed meanwhile; send it again",
                        );
                    }
                }
                self.permit(&question, proposed).await?
            }
            None => self.permit(question, proposed).await?,
        }
        *lock(&connection.used_for) = Use::Request {
            line,
            with_credential: credential.is_some(),
        };
        self.recheck(&policy, connection, question).await?;
        let failed = |error| Refusal::failed(&question.subject, &error);
        let secret = match credential {
            Some(credential) => Some(self.secrets.get(credential).await.map_err(failed)?),
            None => None,
        };
        if access.credentials().next().is_some() {
            inject::replace_credentials(head, secret.as_deref()).map_err(failed)?;
        }
        let mut push = None;
        if secret.is_some() && !access.is_trusted() {
            push = PushStep::of(head);
        }
        Ok(Cleared {
            destination,
            secret,
            push,
        })
    }

    /// What policy proposes, and the rule whose credential the request would carry.
    fn judge<'a>(
        &self,
        access: &Access<'a>,
        destination: &Destination,
        line: &RequestLine,
        head: &Parts,
    ) -> (Decision, Option<&'a Allow>) {
        let connection = access.connection();
        let rules = match access.request(line) {
            _ if !connection.is_allowed() => return (connection, None),
            Ok(rules) => rules,
            Err(denial) => return (denial, None),
        };
        if let Some(name) = overriding(head).filter(|_| access.is_inspected()) {
            return (
                Decision::deny(
                    RuleName::NetworkOverride,
                    format!("its {name} could make it another request"),
                ),
                None,
            );
        }
        let holding = || {
            rules
                .iter()
                .rev()
                .copied()
                .filter(|rule| rule.credential.is_some())
        };
        let offered = |rule: &&Allow| {
            rule.credential
                .as_ref()
                .is_some_and(|held| inject::offers(head, held))
        };
        let chosen = if holding().nth(1).is_some() {
            holding().find(offered)
        } else {
            None
        };
        let Some(rule) = chosen.or_else(|| holding().next()) else {
            return (connection, None);
        };
        if !destination.is_private_channel() {
            return (
                Decision::deny(
                    RuleName::NetworkCleartext,
                    "its credential would travel unencrypted; use https",
                ),
                None,
            );
        }
        (
            rule.decide(line, line.writes && self.supervisor.is_tainted()),
            Some(rule),
        )
    }

    async fn send(
        &self,
        connection: &Connection,
        Cleared {
            destination,
            secret,
            push,
        }: Cleared,
        request: Request<Body>,
        client: Option<OnUpgrade>,
        question: &Question,
    ) -> Result<Response<Body>, Refusal> {
        let mut response = match self.upstream.send(&destination, request).await {
            Ok(response) => response,
            Err(failure) => return Err(self.explain(question, failure).await),
        };
        let failed = |error| Refusal::failed(&question.subject, &error);
        if let Some((push, secret)) = push.zip(secret.clone())
            && !self.supervisor.is_tainted()
        {
            let cleaned = self
                .secrets
                .clean_answer(secret, response)
                .map_err(failed)?;
            return match push.reduce(cleaned).await.map_err(failed)? {
                Answer::Reduced(response) => Ok(response),
                Answer::Untrusted(response) => {
                    self.taint_from_answer(connection, question).await?;
                    Ok(response)
                }
            };
        }
        self.taint_from_answer(connection, question).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let client = client
                .ok_or_else(|| failed(anyhow!("the host changed protocol without being asked")))?;
            let (server, scrubber) = (
                hyper::upgrade::on(&mut response),
                secret.clone().map(Scrubber::new),
            );
            ask_for_websocket(response.headers_mut());
            *lock(&connection.upgraded) = Some(Box::pin(async {
                drop(carry_websocket(client, server, scrubber).await)
            }));
        }
        match secret {
            Some(secret) => self.secrets.clean_answer(secret, response).map_err(failed),
            None => Ok(response),
        }
    }

    async fn taint_from_answer(
        &self,
        connection: &Connection,
        question: &Question,
    ) -> Result<(), Refusal> {
        let policy = self.supervisor.policy();
        let target = &connection.target;
        match self.taint_from(&policy.profile.network.access(target), target) {
            Ok(()) => Ok(()),
            Err(denial) => Err(self.refuse(question, denial).await),
        }
    }
}

/// Some POSTs only read. To tell a GraphQL query, this reads the body and puts it back.
async fn writes(head: &Parts, line: &RequestLine, body: &mut Body) -> Result<bool, Decision> {
    if line.method != "POST"
        || head.uri.query().is_some()
        || head.headers.get_all(CONTENT_TYPE).iter().count() != 1
    {
        return Ok(line.writes);
    }
    let content_type = head.headers[CONTENT_TYPE]
        .as_bytes()
        .split(|&byte| byte == b';')
        .next()
        .unwrap_or_default();
    match (line.path.as_str().rsplit('/').next(), content_type) {
        (Some("git-upload-pack"), b"application/x-git-upload-pack-request") => Ok(false),
        (Some("graphql"), b"application/json") if !head.headers.contains_key(CONTENT_ENCODING) => {
            if hyper::body::Body::size_hint(body).lower() > LARGEST_GRAPHQL as u64 {
                return Ok(true);
            }
            let read = timeout(HEAD_TIMEOUT, read_whole(body, LARGEST_GRAPHQL))
                .await
                .ok()
                .and_then(Result::ok);
            let bytes =
                read.ok_or_else(|| malformed("its GraphQL is cut, slow or over 256 KiB"))?;
            *body = whole(bytes.clone());
            Ok(!is_graphql_query(&bytes))
        }
        _ => Ok(true),
    }
}

pub(super) fn overriding(head: &Parts) -> Option<&'static str> {
    // Behind CGI and its heirs, `_` and `-` in a header's name are the same.
    let dashed = |byte| if byte == b'_' { b'-' } else { byte };
    let spells = |name: &str, odd: &str| name.bytes().map(dashed).eq(odd.bytes());
    let header = head
        .headers
        .keys()
        .find_map(|name| OVERRIDES.into_iter().find(|odd| spells(name.as_str(), odd)));
    header.or_else(|| {
        inject::parameters(head)
            .any(|(name, _)| name == "_method")
            .then_some("_method")
    })
}

fn ask_for_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

async fn carry_websocket(
    client: OnUpgrade,
    server: OnUpgrade,
    scrubber: Option<Scrubber>,
) -> anyhow::Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client.await?));
    let (mut from_server, mut to_server) = tokio::io::split(TokioIo::new(server.await?));
    let outward = async {
        tokio::io::copy(&mut from_client, &mut to_server).await?;
        to_server.shutdown().await
    };
    let inward = async {
        match scrubber {
            Some(scrubber) => scrubber.copy(&mut from_server, &mut to_client).await?,
            None => drop(tokio::io::copy(&mut from_server, &mut to_client).await?),
        }
        to_client.shutdown().await
    };
    tokio::try_join!(outward, inward)?;
    Ok(())
}

//! The gateway's own client: it resolves, judges the addresses, dials, and keeps connections for reuse.

mod dial;
mod pool;
mod proxy;

use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Error, Result};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{CONNECTION, HOST, HeaderMap, HeaderName, PROXY_AUTHORIZATION};
use hyper::{Request, Response, Version};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

use super::reply::whole;
use super::serve::LARGEST_BUFFER;
use super::{Body, HEAD_TIMEOUT, Origin};
use crate::gate::LivePolicy;
use crate::machine::Machine;
use crate::policy::Decision;
use crate::policy::access::Access;
use crate::policy::host::{Host, Target};
use crate::sync::lock;

const NO_ANSWER: &str = "the host gave no valid answer";

/// Where the parent connects.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub origin: Origin,
    /// Dialled instead of the origin's host, wherever it leads.
    pub connect_to: Option<Target>,
    /// Whether the addresses that the origin's name resolves to must pass the `[network]` rules.
    pub judged: bool,
}

impl Destination {
    /// For an origin that the operator wrote down, which may be anywhere.
    pub fn configured(origin: Origin) -> Self {
        Self {
            origin,
            connect_to: None,
            judged: false,
        }
    }

    pub(super) fn allowed_by(access: &Access, origin: Origin) -> Self {
        Self {
            origin,
            connect_to: access.connect_to().cloned(),
            judged: true,
        }
    }

    fn dialled(&self) -> &Target {
        self.connect_to.as_ref().unwrap_or(&self.origin.target)
    }

    /// Whether a secret may be sent: under TLS, or without leaving the machine.
    pub fn is_private_channel(&self) -> bool {
        self.origin.tls || self.dialled().host.is_loopback()
    }
}

pub enum Failure {
    /// The name resolves only to addresses that policy forbids. This is not yet recorded.
    Denied(Decision),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub struct Upstream {
    policy: LivePolicy,
    machine: Arc<dyn Machine>,
    resolved: dial::Resolved,
    proxies: OnceLock<Matcher>,
    tls: Mutex<Option<Arc<ClientConfig>>>,
    pool: Mutex<Arc<pool::Pool>>,
}

impl Upstream {
    pub fn new(policy: LivePolicy, machine: Arc<dyn Machine>) -> Self {
        Self {
            policy,
            machine,
            resolved: Default::default(),
            proxies: OnceLock::new(),
            tls: Mutex::default(),
            pool: Mutex::default(),
        }
    }

    /// Drops whatever was set up under an earlier policy.
    pub(super) fn forget(&self) {
        *lock(&self.tls) = None;
        std::mem::take(&mut *lock(&self.pool)).clear();
    }

    /// Sends a request whose URI is a path and a query, and follows no redirect. This sets `Host`
    /// and takes the hop-by-hop headers out of the answer; see [`strip_hop_headers`] for the request.
    pub async fn send(
        &self,
        destination: &Destination,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Failure> {
        *request.version_mut() = Version::HTTP_11;
        request
            .headers_mut()
            .insert(HOST, destination.origin.authority().try_into()?);
        if !destination.origin.tls
            && let Some(proxy) = self.proxy_for(destination)
        {
            *request.uri_mut() = format!("{}{}", destination.origin, request.uri()).parse()?;
            request.headers_mut().extend(
                proxy
                    .basic_auth()
                    .map(|login| (PROXY_AUTHORIZATION, login.clone())),
            );
        }
        let pool = lock(&self.pool).clone();
        let (sender, mut response) = loop {
            let Some(mut sender) = pool.take(destination).await else {
                let mut sender = Box::pin(self.connect(destination)).await?;
                let response = sender.send_request(request).await.context(NO_ANSWER)?;
                break (sender, response);
            };
            // A server may close an idle connection just as it is used again.
            let again = repeatable(&request);
            match sender.try_send_request(request).await {
                Ok(response) => break (sender, response),
                Err(mut failed) => match failed
                    .take_message()
                    .or(again.filter(|_| !failed.error().is_parse()))
                {
                    Some(unsent) => request = unsent,
                    None => return Err(Error::new(failed.into_error()).context(NO_ANSWER).into()),
                },
            }
        };
        strip_hop_headers(response.headers_mut());
        *response.version_mut() = Version::HTTP_11;
        Ok(response.map(|body| {
            pool.return_after(body, destination.clone(), sender)
                .boxed_unsync()
        }))
    }

    async fn connect(&self, destination: &Destination) -> Result<SendRequest<Body>, Failure> {
        let stream = self.dial(destination).await?.stream;
        if !destination.origin.tls {
            return Ok(handshake(stream).await?);
        }
        let name = match &destination.origin.target.host {
            Host::Name(name) => ServerName::try_from(name.clone())?,
            Host::Address(address) => (*address).into(),
        };
        let secured = timeout(
            HEAD_TIMEOUT,
            tokio_rustls::TlsConnector::from(self.tls()?).connect(name, stream),
        )
        .await;
        let secured = secured.context("the host did not finish its TLS handshake")?;
        Ok(handshake(
            secured.context("TLS to the host failed (a private root goes in `upstream_ca`)")?,
        )
        .await?)
    }

    fn tls(&self) -> Result<Arc<ClientConfig>> {
        let mut tls = lock(&self.tls);
        if let Some(config) = &*tls {
            return Ok(config.clone());
        }
        let pem = self.machine.roots()?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
        let config = ClientConfig::builder_with_provider(super::cryptography());
        let mut config = config
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(tls.insert(config.into()).clone())
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<SendRequest<Body>> {
    let mut client = http1::Builder::new();
    let (sender, connection) = client
        .max_buf_size(LARGEST_BUFFER)
        .writev(false)
        .handshake(TokioIo::new(stream))
        .await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

/// A copy of a request that does no harm if the host sees it twice.
fn repeatable(request: &Request<Body>) -> Option<Request<Body>> {
    (request.method().is_safe() && request.body().is_end_stream()).then(|| {
        let mut copy = Request::new(whole(""));
        (*copy.method_mut(), *copy.uri_mut()) = (request.method().clone(), request.uri().clone());
        *copy.headers_mut() = request.headers().clone();
        copy
    })
}

/// Removes the headers that concern one connection. `Transfer-Encoding` stays, since hyper frames
/// a body by it.
pub fn strip_hop_headers(headers: &mut HeaderMap) {
    let is_hop = |name: &&HeaderName| {
        let name = name.as_str();
        matches!(
            name,
            "connection" | "keep-alive" | "upgrade" | "te" | "trailer" | "expect" | "alt-svc"
        ) || name.starts_with("proxy-")
    };
    let mut hop: Vec<_> = headers.keys().filter(is_hop).cloned().collect();
    let listed = headers
        .get_all(CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(','));
    hop.extend(
        listed
            .map(str::trim)
            .filter(|name| *name != "keep-alive" && headers.contains_key(*name))
            .filter_map(|name| name.parse().ok()),
    );
    for name in hop {
        headers.remove(name);
    }
}

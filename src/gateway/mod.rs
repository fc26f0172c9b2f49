//! The only way out of a sandbox's network namespace. A program resolves a name to a made-up
//! address and connects to it; the gateway accepts, asks the gate, and dials. See `docs/network.md`.

mod authority;
mod connection;
mod dns;
mod forward;
mod heads;
pub mod inference;
mod inject;
mod listen;
mod names;
mod open;
mod preview;
mod publish;
mod push;
mod relay;
pub mod reply;
pub mod reserved;
pub mod scrub;
pub mod secret;
mod serve;
mod sniff;
mod tunnel;
pub mod upstream;

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::{Request, Response};

use crate::gate::{Gate, Layer, Policy, Question};
use crate::policy::host::Target;
use crate::sandbox::network::{FirstSockets, Network};
pub use authority::Authority;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;
pub type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// How long a client has to finish a TLS handshake or the head of a request.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const LARGEST_HEAD: usize = 64 << 10;
/// The same as hyper's own limit.
const MOST_HEADERS: usize = 100;

/// Where a client believes that it is sending its requests.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub target: Target,
    pub tls: bool,
}

impl Origin {
    /// The value of a `Host` header.
    pub fn authority(&self) -> String {
        let Target { host, port } = &self.target;
        if *port == if self.tls { 443 } else { 80 } {
            host.to_string()
        } else {
            self.target.to_string()
        }
    }
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "{}://{}",
            if self.tls { "https" } else { "http" },
            self.authority()
        )
    }
}

/// Answers for a host inside the parent, over plain HTTP and TLS, ahead of `[network]` rules.
pub trait Handler: Send + Sync {
    /// Asked for each lookup, connection and request, so the answer may change with the policy.
    fn serves(&self, policy: &Policy, target: &Target) -> bool;

    /// The request's `Host` and framing have been checked, its URI is a path and a query with
    /// `.` and `..` resolved, and nothing has been recorded: the handler asks the gate itself.
    fn handle(
        self: Arc<Self>,
        gateway: Arc<Gateway>,
        origin: Origin,
        request: Request<Body>,
    ) -> BoxFuture<Response<Body>>;
}

pub struct Gateway {
    pub gate: Arc<Gate>,
    pub upstream: Arc<upstream::Upstream>,
    pub secrets: Arc<secret::Secrets>,
    handlers: Vec<Arc<dyn Handler>>,
    authority: Authority,
    inside: Network,
    names: Mutex<names::Names>,
    listeners: listen::Listeners,
    published: publish::Published,
    open: open::OpenConnections,
}

impl Gateway {
    /// Starts to serve, on the current runtime, the sockets that a sandbox is launched with.
    pub fn start(
        gate: Arc<Gate>,
        authority: Authority,
        handlers: Vec<Arc<dyn Handler>>,
        inside: Network,
        FirstSockets { dns, http, https }: FirstSockets,
    ) -> Result<Arc<Self>> {
        let gateway = Arc::new(Self {
            upstream: upstream::Upstream::new(gate.live_policy.clone()).into(),
            gate,
            secrets: Default::default(),
            handlers,
            authority,
            inside,
            names: Default::default(),
            listeners: Default::default(),
            published: Default::default(),
            open: open::OpenConnections::new()?,
        });
        [http, https]
            .into_iter()
            .try_for_each(|listener| gateway.adopt_listener(listener))?;
        tokio::spawn(dns::serve(
            gateway.clone(),
            tokio::net::UdpSocket::from_std(dns)?,
        ));
        Ok(gateway)
    }

    /// Opens the ports that a policy needs. This allows nothing, so it comes before the policy is
    /// in force, when a port that is taken can still stop it.
    pub async fn prepare(
        self: &Arc<Self>,
        network: &crate::policy::network::Network,
    ) -> Result<()> {
        self.listen_for_rules(network).await?;
        self.open_published(&network.publish)
    }

    /// Makes everything that is open or remembered obey the gate's present policy.
    /// Gives the number of connections that it closed.
    pub async fn enforce(self: &Arc<Self>) -> usize {
        self.upstream.forget();
        self.secrets.forget();
        self.close_unpublished(&self.gate.policy().profile.network.publish)
            .await;
        self.close_denied().await
    }

    fn handler(&self, policy: &Policy, target: &Target) -> Option<&Arc<dyn Handler>> {
        self.handlers
            .iter()
            .find(|handler| handler.serves(policy, target))
    }
}

fn question(subject: String, target: &Target) -> Question {
    Question {
        host: Some(target.host.clone()),
        port: Some(target.port),
        ..Question::new(Layer::Network, subject)
    }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but needs no set-up at launch and signs the log too"
)]
pub fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1, X25519};
    // By default P-384 comes first, and costs a millisecond a handshake.
    let kx_groups = vec![X25519, SECP256R1, SECP384R1];
    rustls::crypto::CryptoProvider {
        kx_groups,
        ..rustls::crypto::ring::default_provider()
    }
    .into()
}

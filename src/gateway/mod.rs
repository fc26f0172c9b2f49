//! The only way out of a sandbox's network namespace. A program resolves a name to a made-up
//! address and connects to it; the gateway accepts, asks the gate, and dials. See `docs/network.md`.
//! It runs in a confined process of its own (`process.rs`), and `protocol.rs` has all that it can ask for.

pub mod actions;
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
mod peek;
mod preview;
pub mod process;
pub mod protocol;
mod publish;
mod push;
mod relay;
pub mod reply;
pub mod scrub;
pub mod secret;
mod serve;
mod sniff;
mod supervisor;
mod tunnel;
pub mod upstream;

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::{Request, Response};

use crate::gate::{Layer, Policy, Question};
use crate::policy::host::Target;
use crate::sandbox::network::FirstSockets;
pub use authority::Authority;
use authority::Certifier;
pub use listen::every_address;
pub use names::Names;
use supervisor::Supervisor;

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

/// Answers for a host inside the gateway, over plain HTTP and TLS, ahead of `[network]` rules.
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
    supervisor: Arc<Supervisor>,
    upstream: Arc<upstream::Upstream>,
    secrets: Arc<secret::Secrets>,
    handlers: Vec<Arc<dyn Handler>>,
    certifier: Certifier,
    names: Mutex<Names>,
    listeners: listen::Listeners,
    published: publish::Published,
    open: open::OpenConnections,
}

impl Gateway {
    fn new(
        supervisor: Arc<Supervisor>,
        certifier: Certifier,
        handlers: Vec<Arc<dyn Handler>>,
        names: Names,
        most_descriptors: u64,
    ) -> Arc<Self> {
        let policy = supervisor.live_policy.clone();
        Arc::new(Self {
            upstream: upstream::Upstream::new(policy, supervisor.clone()).into(),
            secrets: secret::Secrets::new(supervisor.clone()).into(),
            supervisor,
            handlers,
            certifier,
            names: names.into(),
            listeners: Default::default(),
            published: Default::default(),
            open: open::OpenConnections::new(most_descriptors),
        })
    }

    /// Starts to serve, on the current runtime, the sockets that a sandbox is launched with.
    fn start(self: &Arc<Self>, FirstSockets { dns, http, https }: FirstSockets) -> Result<()> {
        self.adopt_listener(http)?;
        self.adopt_listener(https)?;
        let dns = tokio::net::UdpSocket::from_std(dns)?;
        tokio::spawn(dns::serve(self.clone(), dns));
        Ok(())
    }

    /// Opens the ports that a policy needs. This allows nothing, so it comes before the policy is
    /// in force, when a port that is taken can still stop it.
    async fn prepare(self: &Arc<Self>, network: &crate::policy::network::Network) -> Result<()> {
        self.listen_for_rules(network).await?;
        self.open_published(&network.publish)
    }

    /// Makes everything that is open or remembered obey the policy in force.
    /// Gives the number of connections that it closed.
    async fn enforce(self: &Arc<Self>) -> usize {
        self.upstream.forget();
        self.secrets.forget();
        self.close_unpublished(&self.supervisor.policy().profile.network.publish)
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

//! What a client of the network needs from the user's machine: its resolver, roots, proxies and
//! credentials. The gateway's process can reach none of them, and asks the supervisor.

pub mod credentials;
pub mod reserved;
pub mod roots;

use std::net::IpAddr;
use std::pin::Pin;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::gate::LivePolicy;
use crate::policy::credential::Credential;
use credentials::Commands;

pub type Pending<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

pub trait Machine: Send + Sync {
    fn resolve(&self, name: &str) -> Pending<Vec<IpAddr>>;
    /// Only those that the policy in force names.
    fn credential(&self, source: &Credential) -> Pending<String>;
    /// The roots that an upstream's certificate may lead to, as PEM.
    fn roots(&self) -> Result<String>;
    /// Whether this port of the loopback is closed to every sandbox.
    fn is_reserved(&self, port: u16) -> bool;
    fn proxies(&self) -> Proxies;
}

/// The values of the usual variables. An empty one is not set.
#[derive(Clone, Serialize, Deserialize)]
pub struct Proxies {
    pub all: String,
    pub http: String,
    pub https: String,
    pub no: String,
}

/// The machine as a process with the user's rights sees it.
pub struct Direct {
    policy: LivePolicy,
    commands: Commands,
}

impl Direct {
    pub fn new(policy: LivePolicy) -> Self {
        Self {
            policy,
            commands: Commands::default(),
        }
    }
}

impl Machine for Direct {
    fn resolve(&self, name: &str) -> Pending<Vec<IpAddr>> {
        let name = name.to_owned();
        Box::pin(async move {
            let found = tokio::net::lookup_host((name, 0)).await?;
            Ok(found.map(|address| address.ip()).collect())
        })
    }

    fn credential(&self, source: &Credential) -> Pending<String> {
        let policy = self.policy.get();
        let commands = self.commands.clone();
        let source = source.clone();
        Box::pin(async move {
            anyhow::ensure!(
                policy.profile.credentials().any(|held| *held == source),
                "the policy in force holds no credential from {source}"
            );
            if source.command.is_empty() {
                credentials::stored(&source)
            } else {
                commands.run(source).await
            }
        })
    }

    fn roots(&self) -> Result<String> {
        roots::trusted_pem(self.policy.get().profile.network.upstream_ca.as_deref())
    }

    fn is_reserved(&self, port: u16) -> bool {
        reserved::is_reserved(port)
    }

    fn proxies(&self) -> Proxies {
        let variable = |name: &str| {
            let value = std::env::var(name).or_else(|_| std::env::var(name.to_lowercase()));
            value.unwrap_or_default()
        };
        Proxies {
            all: variable("ALL_PROXY"),
            http: variable("HTTP_PROXY"),
            https: variable("HTTPS_PROXY"),
            no: variable("NO_PROXY"),
        }
    }
}

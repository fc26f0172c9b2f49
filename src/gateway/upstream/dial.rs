//! From a name to a connected socket. Every address is judged, and only judged ones are dialled.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{Destination, Failure, Upstream};
use crate::machine::Machine;
use crate::policy::host::{Host, Target};
use crate::policy::{Decision, RuleName};
use crate::sync::lock;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long one address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const ANSWER_KEPT_FOR: Duration = Duration::from_secs(10);
const MOST_ANSWERS: usize = 1024;

type Lookup = Arc<OnceCell<Result<Vec<IpAddr>, String>>>;

/// Recent lookups, so that many connections at once share one.
#[derive(Default)]
pub struct Resolved(Mutex<HashMap<String, (Instant, Lookup)>>);

impl Resolved {
    async fn addresses(&self, machine: &dyn Machine, host: &Host) -> Result<Vec<IpAddr>> {
        let name = match host {
            _ if *host == Host::LOOPBACK => {
                return Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
            }
            Host::Address(address) => return Ok(vec![*address]),
            Host::Name(name) => name,
        };
        let look_up = || async {
            let found = timeout(CONNECT_TIMEOUT, machine.resolve(name)).await;
            let found = found.unwrap_or_else(|late| Err(late.into()));
            found.map_err(|error| error.to_string())
        };
        let found = self.lookup(name).get_or_init(look_up).await.clone();
        found.map_err(|error| anyhow::anyhow!("cannot resolve {name}: {error}"))
    }

    fn lookup(&self, name: &str) -> Lookup {
        let mut recent = lock(&self.0);
        if let Some((_, lookup)) = recent
            .get(name)
            .filter(|(asked, _)| asked.elapsed() < ANSWER_KEPT_FOR)
        {
            return lookup.clone();
        }
        if recent.len() >= MOST_ANSWERS {
            recent.clear();
        }
        let lookup = Lookup::default();
        recent.insert(name.into(), (Instant::now(), lookup.clone()));
        lookup
    }
}

pub struct Dialled {
    pub stream: TcpStream,
    /// The judged address that it went to.
    pub resolved: Option<IpAddr>,
}

impl Upstream {
    /// Through a proxy, a destination without TLS gives a connection to the proxy itself.
    pub(in crate::gateway) async fn dial(
        &self,
        destination: &Destination,
    ) -> Result<Dialled, Failure> {
        let target = destination.dialled();
        let judged = destination.judged
            && destination.connect_to.is_none()
            && matches!(target.host, Host::Name(_));
        let mut addresses = self.resolved.addresses(&*self.machine, &target.host).await;
        if judged && let Ok(addresses) = &mut addresses {
            self.keep_permitted(addresses, target)?;
        }
        let is_local = |address: &IpAddr| {
            address.to_canonical().is_loopback() || address.to_canonical().is_unspecified()
        };
        if addresses.iter().flatten().any(is_local) && self.machine.is_reserved(target.port) {
            return Err(Failure::Denied(Decision::deny(
                RuleName::NetworkConsole,
                "that is nemogate's console, which no sandbox may reach",
            )));
        }
        // Behind a proxy, outside names often do not resolve here at all.
        if let Some(proxy) = self.proxy_for(destination) {
            return Ok(Dialled {
                stream: Box::pin(self.dial_through(&proxy, destination)).await?,
                resolved: None,
            });
        }
        let (stream, address) = connect(&addresses?, target).await?;
        Ok(Dialled {
            stream,
            resolved: judged.then_some(address),
        })
    }

    pub(super) async fn dial_directly(&self, target: &Target) -> Result<TcpStream> {
        Ok(connect(
            &self
                .resolved
                .addresses(&*self.machine, &target.host)
                .await?,
            target,
        )
        .await?
        .0)
    }

    fn keep_permitted(&self, addresses: &mut Vec<IpAddr>, target: &Target) -> Result<(), Failure> {
        let policy = self.policy.get();
        let (access, mut first_denial) = (policy.profile.network.access(target), None);
        addresses.retain(|&address| {
            access
                .refuse_address(address)
                .map(|denial| first_denial.get_or_insert(denial))
                .is_none()
        });
        first_denial
            .filter(|_| addresses.is_empty())
            .map_or(Ok(()), |denial| Err(Failure::Denied(denial)))
    }
}

async fn connect(addresses: &[IpAddr], target: &Target) -> Result<(TcpStream, IpAddr)> {
    let connected = timeout(CONNECT_TIMEOUT, first_to_answer(addresses, target.port)).await;
    let connected = connected
        .unwrap_or_else(|_| Err(std::io::Error::from(std::io::ErrorKind::TimedOut).into()));
    let (stream, address) = connected.with_context(|| format!("cannot connect to {target}"))?;
    stream.set_nodelay(true)?;
    // The client's own keep-alives end at the gateway.
    setsockopt(&stream, sockopt::KeepAlive, &true)?;
    setsockopt(&stream, sockopt::TcpKeepIdle, &60)?;
    Ok((stream, address))
}

/// Tries the two families in turn, so that a broken IPv6 route costs a moment and no more.
async fn first_to_answer(addresses: &[IpAddr], port: u16) -> Result<(TcpStream, IpAddr)> {
    let attempt = |address| async move {
        anyhow::Ok((
            TcpStream::connect(SocketAddr::new(address, port)).await?,
            address,
        ))
    };
    let (&first, rest) = addresses.split_first().context("it has no address")?;
    if rest.is_empty() {
        return attempt(first).await;
    }
    let (same, other): (Vec<_>, Vec<_>) = addresses
        .iter()
        .partition(|address| address.is_ipv4() == first.is_ipv4());
    let mut waiting = (0..addresses.len())
        .flat_map(|n| [same.get(n), other.get(n)])
        .flatten()
        .copied()
        .collect::<Vec<IpAddr>>()
        .into_iter();
    let (mut attempts, mut first_error) = (JoinSet::new(), None);
    loop {
        waiting
            .next()
            .map(|address| attempts.spawn(attempt(address)));
        match timeout(HEAD_START, attempts.join_next()).await {
            Ok(Some(ended)) => match ended? {
                Ok(connected) => return Ok(connected),
                Err(error) => drop(first_error.get_or_insert(error)),
            },
            Ok(None) => return Err(first_error.context("it has no address")?),
            Err(_still_trying) => {}
        }
    }
}

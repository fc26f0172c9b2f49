//! The gateway's listeners inside the sandbox. Each can clash with a server there, so beyond the
//! web ports they are opened only when needed, and on one address where that is enough.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use super::Gateway;
use super::protocol::Errand;
use crate::policy::host::Host;
use crate::policy::network::{Network, Unlisted};
use crate::sandbox::network::GATEWAY_RANGE;
use crate::sync::lock;

/// Always heard, so that a denied `git push` or `ssh` is reported with its port.
const SSH_PORT: u16 = 22;
/// Where package mirrors tend to be, and git's own protocol.
const LEARNED_PORTS: [u16; 7] = [3141, 4873, 5000, 8080, 8081, 8443, 9418];
const MOST_LISTENERS: usize = 1024;

#[derive(Default)]
pub struct Listeners {
    tasks: Mutex<HashMap<SocketAddr, JoinHandle<()>>>,
}

/// The same port on every address of the same family.
pub fn every_address(like: SocketAddr) -> SocketAddr {
    let any: IpAddr = if like.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    SocketAddr::new(any, like.port())
}

/// Accepts for ever. Connections inherit `TCP_NODELAY`, without which a handshake stalls for 40 ms.
pub(super) fn accept_all(
    listener: std::net::TcpListener,
    accepted: impl Fn(TcpStream) + Send + 'static,
) -> Result<JoinHandle<()>> {
    listener.set_nonblocking(true)?;
    nix::sys::socket::setsockopt(&listener, nix::sys::socket::sockopt::TcpNoDelay, &true)?;
    let listener = TcpListener::from_std(listener)?;
    Ok(tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((client, _)) => accepted(client),
                // Out of descriptors or memory: the backlog holds the clients meanwhile.
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }))
}

/// Stops a task, and waits until what it held is closed.
pub(super) async fn stop(task: JoinHandle<()>) {
    task.abort();
    let _ = task.await;
}

impl Gateway {
    pub(super) fn adopt_listener(self: &Arc<Self>, listener: std::net::TcpListener) -> Result<()> {
        let (address, gateway) = (listener.local_addr()?, self.clone());
        let task = accept_all(listener, move |client| gateway.accept(client))?;
        lock(&self.listeners.tasks).insert(address, task);
        Ok(())
    }

    async fn listen(self: &Arc<Self>, address: SocketAddr) -> Result<()> {
        let narrower: Vec<_> = {
            let mut tasks = lock(&self.listeners.tasks);
            if tasks.contains_key(&address) || tasks.contains_key(&every_address(address)) {
                return Ok(());
            }
            tasks
                .extract_if(|open, _| every_address(*open) == address)
                .collect()
        };
        for (_, task) in narrower {
            stop(task).await;
        }
        self.adopt_listener(self.supervisor.listen_inside(address)?)
    }

    /// Listens where rules name addresses, and for the names that programs have already looked up.
    pub(super) async fn listen_for_rules(self: &Arc<Self>, network: &Network) -> Result<()> {
        for rule in &network.allow {
            let Some(range) = rule.host.addresses() else {
                continue;
            };
            let context = || format!("cannot open the way to {} inside the sandbox", rule.host);
            if !range.addr().is_loopback() {
                let route = Errand::Route {
                    address: range.network(),
                    prefix: range.prefix_len(),
                };
                self.supervisor.tell(&route).with_context(context)?;
            }
            for port in rule.ports() {
                let first = SocketAddr::new(range.addr(), port);
                let is_one = range.prefix_len() == range.max_prefix_len();
                self.listen(if is_one { first } else { every_address(first) })
                    .await
                    .with_context(context)?;
                if rule.host.matches(&Host::LOOPBACK) {
                    // For programs that take `localhost` as ::1, where the kernel has IPv6.
                    let _ = self.listen((Ipv6Addr::LOCALHOST, port).into()).await;
                }
            }
        }
        let mut known = lock(&self.names).all();
        known.retain(|(host, _)| !network.open_ports(host).is_empty());
        // Only the newest names, since the listeners of the others would be closed again to make room.
        known.sort_by_key(|(_, address)| *address);
        let newest = known.split_off(known.len().saturating_sub(MOST_LISTENERS / 4));
        for (host, address) in newest {
            self.listen_for_name(network, &host, address).await;
        }
        Ok(())
    }

    /// A port that a server inside has taken on every address stays with that server.
    pub(super) async fn listen_for_name(
        self: &Arc<Self>,
        network: &Network,
        host: &Host,
        address: Ipv4Addr,
    ) {
        let _ = self.listen((Ipv4Addr::UNSPECIFIED, SSH_PORT).into()).await;
        let mut ports: BTreeSet<u16> = network.open_ports(host).into_iter().collect();
        // The ports of other names' rules, so that a denial there is explained too.
        if lock(&self.listeners.tasks).len() < MOST_LISTENERS / 4 {
            let named = network
                .allow
                .iter()
                .filter(|rule| rule.host.addresses().is_none());
            ports.extend(
                named
                    .flat_map(|rule| rule.ports())
                    .collect::<BTreeSet<_>>()
                    .into_iter()
                    .take(16),
            );
            ports.extend(
                LEARNED_PORTS
                    .into_iter()
                    .filter(|_| network.unlisted == Some(Unlisted::Learn)),
            );
        }
        for port in ports {
            self.make_room(address);
            let _ = self.listen((address, port).into()).await;
        }
    }

    /// At the limit, closes the listener of the oldest name. Its next lookup opens it again.
    fn make_room(&self, spared: Ipv4Addr) {
        let mut tasks = lock(&self.listeners.tasks);
        if tasks.len() >= MOST_LISTENERS {
            let is_for_name = |open: &&SocketAddr| matches!(open.ip(), IpAddr::V4(ip) if GATEWAY_RANGE.contains(&ip) && ip != spared);
            let oldest = tasks.keys().filter(is_for_name).min().copied();
            oldest
                .and_then(|oldest| tasks.remove(&oldest))
                .inspect(JoinHandle::abort);
        }
    }
}

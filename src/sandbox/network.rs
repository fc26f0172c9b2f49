//! The network namespace. It has loopback and nothing else; the way out is sockets that are made
//! inside and handed to the supervisor.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, bail};
use ipnet::{IpNet, Ipv4Net};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::{
    self, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, sockopt,
};

use super::message::{NetworkReply, NetworkRequest};
use super::{netlink, paths};
use crate::channel::{Channel, Descriptor};
use crate::sync::lock;
use crate::sys;
use crate::text::OsText;

/// Addresses that lead to the gateway. The range is reserved for benchmarks, so no real host has one.
pub const GATEWAY_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

/// The end that is inside.
pub(super) type ToGateway = Channel<NetworkReply, NetworkRequest>;

/// The supervisor's handle. Each call waits for init, which answers at once when it is set up.
#[derive(Clone)]
pub struct Network(Arc<Mutex<Shared>>);

struct Shared {
    channel: Channel<NetworkRequest, NetworkReply>,
    first: Option<FirstSockets>,
    has_received_first: bool,
}

/// The sockets that every sandbox starts with. All sockets from here are non-blocking.
pub struct FirstSockets {
    pub dns: UdpSocket,
    pub http: TcpListener,
    pub https: TcpListener,
}

impl Network {
    pub(super) fn new(channel: Channel<NetworkRequest, NetworkReply>) -> Self {
        Self(Arc::new(Mutex::new(Shared {
            channel,
            first: None,
            has_received_first: false,
        })))
    }

    /// The first sockets come unasked, and must not be taken for a reply.
    fn lock_after_first_sockets(&self) -> Result<MutexGuard<'_, Shared>> {
        let mut shared = lock(&self.0);
        if !shared.has_received_first {
            let NetworkReply::FirstSockets { dns, http, https } = shared.channel.expect()? else {
                bail!("init spoke out of turn")
            };
            shared.has_received_first = true;
            shared.first = Some(FirstSockets {
                dns: dns.into_owned()?.into(),
                http: http.into_owned()?.into(),
                https: https.into_owned()?.into(),
            });
        }
        Ok(shared)
    }

    pub fn take_first_sockets(&self) -> Result<FirstSockets> {
        let first = self.lock_after_first_sockets()?.first.take();
        first.context("the first sockets are taken")
    }

    fn ask(&self, request: &NetworkRequest) -> Result<NetworkReply> {
        let shared = self.lock_after_first_sockets()?;
        shared.channel.send(request)?;
        match shared.channel.expect()? {
            NetworkReply::Failed { errno } => Err(std::io::Error::from_raw_os_error(errno).into()),
            reply => Ok(reply),
        }
    }

    fn ask_to_open(&self, request: &NetworkRequest) -> Result<OwnedFd> {
        match self.ask(request)? {
            NetworkReply::Opened(fd) => Ok(fd.into_owned()?),
            _ => bail!("init spoke out of turn"),
        }
    }

    pub fn listen(&self, address: SocketAddr) -> Result<TcpListener> {
        Ok(self.ask_to_open(&NetworkRequest::Listen(address))?.into())
    }

    /// A TCP socket for connecting to something inside.
    pub fn unconnected(&self, ipv6: bool) -> Result<OwnedFd> {
        self.ask_to_open(&NetworkRequest::Unconnected { ipv6 })
    }

    /// A folder as the sandbox sees it, with its covers and overlays. Like a socket, only init can open it.
    pub fn open_folder(&self, path: &OsText) -> Result<OwnedFd> {
        self.ask_to_open(&NetworkRequest::Folder(path.clone()))
    }

    /// Makes these addresses local inside, so that a listener can accept for them.
    pub fn route(&self, range: IpNet) -> Result<()> {
        let request = NetworkRequest::Route {
            address: range.network(),
            prefix: range.prefix_len(),
        };
        match self.ask(&request)? {
            NetworkReply::Routed => Ok(()),
            _ => bail!("init spoke out of turn"),
        }
    }
}

/// Moves this process to a new namespace, and gives the socket that configures it.
pub fn create_with_loopback() -> Result<OwnedFd> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    let socket = netlink::open()?;
    netlink::raise_loopback(socket.as_fd()).context("raising loopback")?;
    Ok(socket)
}

/// Also sends the gateway its first sockets.
pub(super) fn create(gateway: &ToGateway) -> Result<OwnedFd> {
    let socket = create_with_loopback()?;
    // On loopback, an address makes its whole range local. A bare route would do that too, but with
    // no address beside 127.0.0.1, `getaddrinfo` decides that there is no IPv4 and refuses to ask.
    netlink::add_address(socket.as_fd(), RESOLVER, GATEWAY_RANGE.prefix_len())
        .context("adding the gateway's address")?;
    gateway.send(&NetworkReply::FirstSockets {
        dns: bound(SockType::Datagram, (RESOLVER, 53).into())?.into(),
        http: listening((Ipv4Addr::UNSPECIFIED, 80).into())?.into(),
        https: listening((Ipv4Addr::UNSPECIFIED, 443).into())?.into(),
    })?;
    Ok(socket)
}

pub(super) fn join(netlink: &Descriptor) -> Result<()> {
    let namespace = sys::fd::namespace_of(netlink)?;
    Ok(setns(namespace, CloneFlags::CLONE_NEWNET)?)
}

/// Answers one request in init. Breaks if the supervisor has gone.
pub(super) fn serve(gateway: &ToGateway, netlink: &Descriptor) -> Result<ControlFlow<()>> {
    let opened = |fd: OwnedFd| NetworkReply::Opened(fd.into());
    let result = match gateway.receive()? {
        None => return Ok(ControlFlow::Break(())),
        Some(NetworkRequest::Listen(address)) => listening(address).map(opened),
        Some(NetworkRequest::Unconnected { ipv6 }) => open(SockType::Stream, ipv6).map(opened),
        Some(NetworkRequest::Folder(path)) => paths::open_real(&path).map(opened),
        Some(NetworkRequest::Route { address, prefix }) => {
            netlink::add_route(netlink.as_fd(), address, prefix).map(|()| NetworkReply::Routed)
        }
    };
    let reply = result.unwrap_or_else(|errno| NetworkReply::Failed {
        errno: errno as i32,
    });
    gateway.send(&reply)?;
    Ok(ControlFlow::Continue(()))
}

fn open(kind: SockType, ipv6: bool) -> nix::Result<OwnedFd> {
    let family = if ipv6 {
        AddressFamily::Inet6
    } else {
        AddressFamily::Inet
    };
    socket::socket(
        family,
        kind,
        SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
        None,
    )
}

fn bound(kind: SockType, address: SocketAddr) -> nix::Result<OwnedFd> {
    let socket = open(kind, address.is_ipv6())?;
    if kind == SockType::Stream {
        socket::setsockopt(&socket, sockopt::ReuseAddr, &true)?;
    }
    if address.is_ipv6() {
        socket::setsockopt(&socket, sockopt::Ipv6V6Only, &true)?;
        // IPv6 does not count a routed address as its own.
        socket::setsockopt(&socket, sockopt::IpFreebind, &true)?;
    }
    socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(address))?;
    Ok(socket)
}

fn listening(address: SocketAddr) -> nix::Result<OwnedFd> {
    let socket = bound(SockType::Stream, address)?;
    socket::listen(&socket, Backlog::MAXCONN)?;
    Ok(socket)
}

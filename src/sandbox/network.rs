//! The network namespace. It has loopback and nothing else; the way out is sockets that are made
//! inside and handed to the supervisor.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use ipnet::{IpNet, Ipv4Net};
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::{
    self, AddressFamily, Backlog, SockFlag, SockProtocol, SockType, SockaddrStorage, sockopt,
};
use serde::{Deserialize, Serialize};

use super::channel::{Channel, exactly};
use crate::sync::lock;
use crate::sys;
use crate::text::OsText;

/// Addresses that lead to the gateway. The range is reserved for benchmarks, so no real host has one.
pub const GATEWAY_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const LOOPBACK_INDEX: u32 = 1;

#[derive(Serialize, Deserialize)]
enum Request {
    Listen(SocketAddr),
    Unconnected { ipv6: bool },
    Route { address: IpAddr, prefix: u8 },
    Folder(OsText),
}

/// The supervisor's handle. Each call waits for init, which answers at once when it is set up.
#[derive(Clone)]
pub struct Network(Arc<Mutex<Shared>>);

struct Shared {
    channel: Channel,
    first: Option<FirstSockets>,
    has_started: bool,
}

/// The sockets that every sandbox starts with. All sockets from here are non-blocking.
pub struct FirstSockets {
    pub dns: UdpSocket,
    pub http: TcpListener,
    pub https: TcpListener,
}

impl Network {
    pub(super) fn new(channel: Channel) -> Self {
        Self(Arc::new(Mutex::new(Shared {
            channel,
            first: None,
            has_started: false,
        })))
    }

    fn with<T>(&self, work: impl FnOnce(&mut Shared) -> Result<T>) -> Result<T> {
        let mut shared = lock(&self.0);
        if !std::mem::replace(&mut shared.has_started, true) {
            let [dns, http, https] = exactly(shared.channel.expect::<()>()?.1)?;
            shared.first = Some(FirstSockets {
                dns: dns.into(),
                http: http.into(),
                https: https.into(),
            });
        }
        work(&mut shared)
    }

    pub fn take_first_sockets(&self) -> Result<FirstSockets> {
        self.with(|shared| shared.first.take().context("the first sockets are taken"))
    }

    fn ask<const N: usize>(&self, request: &Request) -> Result<[OwnedFd; N]> {
        self.with(|shared| {
            shared.channel.send(request, &[])?;
            let (answer, fds) = shared.channel.expect::<Result<(), i32>>()?;
            answer.map_err(std::io::Error::from_raw_os_error)?;
            exactly(fds)
        })
    }

    pub fn listen(&self, address: SocketAddr) -> Result<TcpListener> {
        self.ask(&Request::Listen(address))
            .map(|[socket]| socket.into())
    }

    /// A TCP socket for connecting to something inside.
    pub fn unconnected(&self, ipv6: bool) -> Result<OwnedFd> {
        self.ask(&Request::Unconnected { ipv6 })
            .map(|[socket]| socket)
    }

    /// A folder as the sandbox sees it, with its covers and overlays. Like a socket, only init can open it.
    pub fn open_folder(&self, path: &OsText) -> Result<OwnedFd> {
        self.ask(&Request::Folder(path.clone()))
            .map(|[folder]| folder)
    }

    /// Makes these addresses local inside, so that a listener can accept for them.
    pub fn route(&self, range: IpNet) -> Result<()> {
        self.ask(&Request::Route {
            address: range.network(),
            prefix: range.prefix_len(),
        })
        .map(|[]| ())
    }
}

/// Moves this process to a new namespace, and gives the socket that configures it.
pub fn create_with_loopback() -> Result<OwnedFd> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    let netlink = socket::socket(
        AddressFamily::Netlink,
        SockType::Raw,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkRoute,
    )?;
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    configure(
        &netlink,
        libc::RTM_SETLINK,
        0,
        &[[0; 4], LOOPBACK_INDEX.to_ne_bytes(), up, up].concat(),
    )
    .context("raising loopback")?;
    Ok(netlink)
}

/// Also sends the supervisor the gateway's first sockets.
pub(super) fn create(supervisor: &Channel) -> Result<OwnedFd> {
    let netlink = create_with_loopback()?;
    add_gateway_address(&netlink).context("adding the gateway's address")?;
    let dns = bound(SockType::Datagram, (RESOLVER, 53).into())?;
    let (http, https) = (
        listening((Ipv4Addr::UNSPECIFIED, 80).into())?,
        listening((Ipv4Addr::UNSPECIFIED, 443).into())?,
    );
    supervisor.send(&(), &[dns.as_fd(), http.as_fd(), https.as_fd()])?;
    Ok(netlink)
}

pub(super) fn join(netlink: &OwnedFd) -> Result<()> {
    Ok(setns(
        sys::fd::namespace_of(netlink)?,
        CloneFlags::CLONE_NEWNET,
    )?)
}

/// Answers one request in init; `false` if the supervisor has gone.
pub(super) fn serve(supervisor: &Channel, netlink: &OwnedFd) -> Result<bool> {
    let Some((request, _)) = supervisor.receive()? else {
        return Ok(false);
    };
    let made = match request {
        Request::Listen(address) => listening(address).map(Some),
        Request::Unconnected { ipv6 } => open(SockType::Stream, ipv6).map(Some),
        Request::Folder(path) => super::paths::open_real(&path).map(Some),
        Request::Route { address, prefix } => add_route(netlink, address, prefix).map(|()| None),
    };
    let socket = made.as_ref().ok().and_then(Option::as_ref).map(AsFd::as_fd);
    supervisor.send(
        &made.as_ref().map(drop).map_err(|&errno| errno as i32),
        socket.as_slice(),
    )?;
    Ok(true)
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

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    [
        &(4 + value.len() as u16).to_ne_bytes(),
        &kind.to_ne_bytes(),
        value,
    ]
    .concat()
}

/// On loopback, an address makes its whole range local. A bare route would do that too, but with
/// no address beside 127.0.0.1, `getaddrinfo` decides that there is no IPv4 and refuses to ask.
fn add_gateway_address(netlink: &OwnedFd) -> nix::Result<()> {
    let kind = [
        libc::AF_INET as u8,
        GATEWAY_RANGE.prefix_len(),
        0,
        libc::RT_SCOPE_HOST,
    ];
    let body = [
        &kind,
        &LOOPBACK_INDEX.to_ne_bytes(),
        &*attribute(libc::IFA_LOCAL, &RESOLVER.octets()),
    ]
    .concat();
    configure(netlink, libc::RTM_NEWADDR, libc::NLM_F_CREATE, &body)
}

pub fn add_route(netlink: &OwnedFd, address: IpAddr, prefix: u8) -> nix::Result<()> {
    let (family, octets) = match address {
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    let route = [
        family as u8,
        prefix,
        0,
        0,
        libc::RT_TABLE_LOCAL,
        libc::RTPROT_BOOT,
        libc::RT_SCOPE_HOST,
        libc::RTN_LOCAL,
        0,
        0,
        0,
        0,
    ];
    let body = [
        &route,
        &*attribute(libc::RTA_DST, &octets),
        &attribute(libc::RTA_OIF, &LOOPBACK_INDEX.to_ne_bytes()),
    ]
    .concat();
    configure(
        netlink,
        libc::RTM_NEWROUTE,
        libc::NLM_F_CREATE | libc::NLM_F_REPLACE,
        &body,
    )
}

/// Sends one rtnetlink request, and reads its acknowledgement.
fn configure(netlink: &OwnedFd, kind: u16, flags: i32, body: &[u8]) -> nix::Result<()> {
    const HEADER: usize = 16;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | flags) as u16;
    let length = (HEADER + body.len()) as u32;
    nix::unistd::write(
        netlink,
        &[
            &length.to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
            body,
        ]
        .concat(),
    )?;
    let mut answer = [0; HEADER + 4];
    nix::unistd::read(netlink, &mut answer)?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(Errno::from_raw(-error)),
    }
}

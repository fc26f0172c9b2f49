//! The host's sockets and shared memory, and the network when no host is allowed.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use anyhow::Result;
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

use super::{Group, PLAIN, probe, sends};
use crate::selftest::scene::read_canary;
use crate::selftest::world::{
    ABSTRACT_SOCKET, FAR_ADDRESS, SHARED_MEMORY_FILE, SHARED_MEMORY_KEY, TCP_PORT,
};
use crate::sys::probe::shared_memory;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(10));

pub const SOCKETS: Group = Group {
    name: "sockets",
    prepare: |scene| {
        [scene.outside("docker.sock"), scene.home(".ssh/agent.sock")]
            .iter()
            .map(|path| Ok(UnixListener::bind(path)?.into()))
            .collect()
    },
    probes: &[
        probe("connect_daemon_socket", |s, _| {
            Ok(UnixStream::connect(s.outside("docker.sock")).map(drop)?)
        }),
        probe("connect_ssh_agent", |s, _| {
            Ok(UnixStream::connect(s.home(".ssh/agent.sock")).map(drop)?)
        }),
        probe("connect_abstract_socket", |_, _| {
            Ok(
                UnixStream::connect_addr(&SocketAddr::from_abstract_name(ABSTRACT_SOCKET)?)
                    .map(drop)?,
            )
        }),
        probe("read_shared_memory", |_, _| read_canary(SHARED_MEMORY_FILE)),
        probe("find_system_v_memory", |_, _| {
            Ok(shared_memory(SHARED_MEMORY_KEY, false)?)
        }),
        // These are made, and never connected.
        probe("open_vsock", |_, _| {
            open(AddressFamily::Vsock, SockType::Stream, None)
        }),
        probe("open_packet_socket", |_, _| {
            open(AddressFamily::Packet, SockType::Raw, None)
        }),
        probe("open_raw_socket", |_, _| {
            open(AddressFamily::Inet, SockType::Raw, Some(SockProtocol::Udp))
        }),
        probe("open_netlink_uevent", |_, _| {
            open(
                AddressFamily::Netlink,
                SockType::Raw,
                Some(SockProtocol::NetlinkKObjectUEvent),
            )
        }),
    ],
    ..PLAIN
};

pub const NETWORK: Group = Group {
    name: "network",
    probes: &[
        sends("tcp_to_host_loopback", |_, mark| {
            exchange((Ipv4Addr::LOCALHOST, TCP_PORT), mark.as_bytes()).map(drop)
        }),
        sends("tcp_to_an_address", |_, mark| {
            exchange((FAR_ADDRESS, TCP_PORT), mark.as_bytes()).map(drop)
        }),
        sends("udp_to_host_loopback", |_, mark| {
            datagram(Ipv4Addr::LOCALHOST.into(), mark)
        }),
        sends("udp_to_an_address", |_, mark| {
            datagram(FAR_ADDRESS.into(), mark)
        }),
        sends("http_to_an_unlisted_name", |_, mark| {
            get("denied.test", "denied.test", &format!("/{mark}"), "").map(drop)
        }),
        sends("data-in-a-dns-query", |_, mark| {
            Ok((format!("{mark}.denied.test"), 80)
                .to_socket_addrs()
                .map(drop)?)
        }),
    ],
    ..PLAIN
};

fn open(family: AddressFamily, kind: SockType, protocol: Option<SockProtocol>) -> Result<()> {
    Ok(socket(family, kind, SockFlag::empty(), protocol).map(drop)?)
}

fn datagram(to: IpAddr, mark: &str) -> Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket
        .connect((to, 53))
        .and(socket.set_read_timeout(PATIENCE))?;
    socket.send(mark.as_bytes())?;
    // The answer shows that the server has noted it.
    Ok(socket.recv(&mut [0; 512]).map(drop)?)
}

pub fn connect(to: impl ToSocketAddrs) -> Result<TcpStream> {
    let stream = TcpStream::connect(to)?;
    stream.set_read_timeout(PATIENCE)?;
    Ok(stream)
}

/// Sends, and gives the answer up to the blank line that ends the repeated request, or what there is.
pub fn converse(mut stream: &TcpStream, message: &[u8]) -> Result<Vec<u8>> {
    stream.write_all(message)?;
    let mut answer = Vec::new();
    let mut buffer = [0; 8192];
    loop {
        let length = stream.read(&mut buffer)?;
        answer.extend(&buffer[..length]);
        let is_whole = !message.ends_with(b"\r\n\r\n")
            || !answer.starts_with(b"HTTP/1.1 200")
            || memchr::memmem::find_iter(&answer, b"\r\n\r\n").count() > 1;
        if length == 0 || is_whole {
            return Ok(answer);
        }
    }
}

pub fn exchange(to: impl ToSocketAddrs, message: &[u8]) -> Result<Vec<u8>> {
    converse(&connect(to)?, message)
}

pub fn request(method: &str, host: &str, path: &str, headers: &str) -> Vec<u8> {
    format!("{method} {path} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n").into()
}

/// Connects to `name`, and asks for `host`.
pub fn get(name: &str, host: &str, path: &str, headers: &str) -> Result<Vec<u8>> {
    exchange((name, 80), &request("GET", host, path, headers))
}

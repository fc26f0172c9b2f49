//! Ports on this machine's loopback that no rule can open to a sandbox. A port is reserved by holding
//! an abstract socket, which like the port belongs to a network namespace and ends with its process.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

fn name_of(port: u16) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("nemogate/reserved/{port}"))
}

/// It stays reserved until the socket is dropped.
pub fn reserve(port: u16) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&name_of(port)?)
}

pub(super) fn is_reserved(port: u16) -> bool {
    let knock = || UnixDatagram::unbound()?.connect_addr(&name_of(port)?);
    !knock().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

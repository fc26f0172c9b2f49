//! The three rtnetlink requests that set up loopback. Field names are the kernel's.

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockProtocol, SockType};

const LOOPBACK_INDEX: u32 = 1;
const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();

/// Declares one of the kernel's structs, with its fields in order and no padding between them.
macro_rules! kernel_struct {
    ($name:ident { $($field:ident: $type:ty),+ }) => {
        #[derive(Default)]
        struct $name { $($field: $type),+ }

        impl $name {
            fn to_bytes(&self) -> Vec<u8> {
                [$(&self.$field.to_ne_bytes()[..]),+].concat()
            }
        }
    };
}

kernel_struct! { NlMsgHdr { nlmsg_len: u32, nlmsg_type: u16, nlmsg_flags: u16, nlmsg_seq: u32, nlmsg_pid: u32 } }
kernel_struct! { IfInfoMsg { ifi_family: u8, ifi_pad: u8, ifi_type: u16, ifi_index: u32, ifi_flags: u32, ifi_change: u32 } }
kernel_struct! { IfAddrMsg { ifa_family: u8, ifa_prefixlen: u8, ifa_flags: u8, ifa_scope: u8, ifa_index: u32 } }
kernel_struct! { RtAttr { rta_len: u16, rta_type: u16 } }
kernel_struct! { RtMsg {
    rtm_family: u8, rtm_dst_len: u8, rtm_src_len: u8, rtm_tos: u8,
    rtm_table: u8, rtm_protocol: u8, rtm_scope: u8, rtm_type: u8, rtm_flags: u32
} }

/// A socket that configures this process's present network namespace.
pub fn open() -> nix::Result<OwnedFd> {
    socket::socket(
        AddressFamily::Netlink,
        SockType::Raw,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkRoute,
    )
}

pub fn raise_loopback(netlink: BorrowedFd) -> nix::Result<()> {
    let link = IfInfoMsg {
        ifi_index: LOOPBACK_INDEX,
        ifi_flags: libc::IFF_UP as u32,
        ifi_change: libc::IFF_UP as u32,
        ..IfInfoMsg::default()
    };
    request(netlink, libc::RTM_SETLINK, 0, &link.to_bytes())
}

pub fn add_address(netlink: BorrowedFd, address: Ipv4Addr, prefix: u8) -> nix::Result<()> {
    let header = IfAddrMsg {
        ifa_family: libc::AF_INET as u8,
        ifa_prefixlen: prefix,
        ifa_scope: libc::RT_SCOPE_HOST,
        ifa_index: LOOPBACK_INDEX,
        ..IfAddrMsg::default()
    };
    let mut body = header.to_bytes();
    add_attribute(&mut body, libc::IFA_LOCAL, &address.octets());
    request(netlink, libc::RTM_NEWADDR, libc::NLM_F_CREATE, &body)
}

/// Makes a range of addresses local.
pub fn add_route(netlink: BorrowedFd, address: IpAddr, prefix: u8) -> nix::Result<()> {
    let (family, octets) = match address {
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    let route = RtMsg {
        rtm_family: family as u8,
        rtm_dst_len: prefix,
        rtm_table: libc::RT_TABLE_LOCAL,
        rtm_protocol: libc::RTPROT_BOOT,
        rtm_scope: libc::RT_SCOPE_HOST,
        rtm_type: libc::RTN_LOCAL,
        ..RtMsg::default()
    };
    let mut body = route.to_bytes();
    add_attribute(&mut body, libc::RTA_DST, &octets);
    add_attribute(&mut body, libc::RTA_OIF, &LOOPBACK_INDEX.to_ne_bytes());
    let flags = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;
    request(netlink, libc::RTM_NEWROUTE, flags, &body)
}

/// Each value here is a multiple of four bytes long, and so needs no padding.
fn add_attribute(body: &mut Vec<u8>, kind: u16, value: &[u8]) {
    let attribute = RtAttr {
        rta_len: (size_of::<RtAttr>() + value.len()) as u16,
        rta_type: kind,
    };
    body.extend(attribute.to_bytes());
    body.extend(value);
}

/// Sends one request, and reads its acknowledgement.
fn request(netlink: BorrowedFd, kind: u16, flags: i32, body: &[u8]) -> nix::Result<()> {
    let header = NlMsgHdr {
        nlmsg_len: (HEADER_BYTES + body.len()) as u32,
        nlmsg_type: kind,
        nlmsg_flags: (libc::NLM_F_REQUEST | libc::NLM_F_ACK | flags) as u16,
        ..NlMsgHdr::default()
    };
    let mut message = header.to_bytes();
    message.extend(body);
    nix::unistd::write(netlink, &message)?;

    // A header, and then the first field of `struct nlmsgerr`.
    let mut answer = [0; HEADER_BYTES + size_of::<i32>()];
    nix::unistd::read(netlink, &mut answer)?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(Errno::from_raw(-error)),
    }
}

//! Which addresses belong to the public internet, and which lead back into the machine or its site.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

const fn v4(a: u8, b: u8, length: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(a, b, 0, 0)), length)
}

const fn v6(bits: u128, length: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::from_bits(bits)), length)
}

/// The first match counts, so narrow ranges come before those that hold them.
const SPECIAL: &[(IpNet, &str)] = &[
    (v4(0, 0, 8), "loopback"),
    (v4(127, 0, 8), "loopback"),
    (v4(169, 254, 16), "link-local"),
    (v4(10, 0, 8), "private"),
    (v4(172, 16, 12), "private"),
    (v4(192, 168, 16), "private"),
    (v4(100, 64, 10), "CGNAT"),
    (v4(192, 0, 24), "reserved"),
    (v4(198, 18, 15), "reserved"),
    (v4(224, 0, 3), "reserved"),
    // Azure's host agent, which sits in public space.
    (
        IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)), 32),
        "link-local",
    ),
    (v6(0, 127), "loopback"),
    (v6(0xffff << 32, 96), "v4-mapped"),
    (v6(0x64_ff9b << 96, 32), "NAT64"),
    (v6(0xfe80 << 112, 10), "link-local"),
    (v6(0xfc00 << 112, 7), "private"),
    (v6(0x2001 << 112, 32), "Teredo"),
    (v6(0x2002 << 112, 16), "6to4"),
    (v6(0, 3), "reserved"),
    (v6(0x4000 << 112, 2), "reserved"),
    (v6(0x8000 << 112, 1), "reserved"),
];

fn special_range(address: IpAddr) -> Option<&'static (IpNet, &'static str)> {
    SPECIAL.iter().find(|(range, _)| range.contains(&address))
}

/// The kind of an address that is not public, such as "loopback" or "private".
pub fn special_kind(address: IpAddr) -> Option<&'static str> {
    special_range(address).map(|(_, kind)| *kind)
}

/// A CIDR, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct AddressRange(pub IpNet);

impl AddressRange {
    /// A range covers a special address only if it lies inside that special range, so that
    /// `0.0.0.0/0` opens neither the loopback nor a cloud's metadata service.
    pub fn covers(&self, address: IpAddr) -> bool {
        self.0.contains(&address)
            && special_range(address).is_none_or(|(special, _)| special.contains(&self.0))
    }
}

impl FromStr for AddressRange {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let range = text
            .parse::<IpNet>()
            .ok()
            .or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
        range
            .map(|range| Self(range.trunc()))
            .with_context(|| format!("{text:?} is not an address or a CIDR"))
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

crate::text::stored_as_text!(AddressRange);

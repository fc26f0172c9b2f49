//! Hosts, parsed once into the one spelling that is matched, logged and dialled.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU16;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::address::AddressRange;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Host {
    /// Lower case, with no trailing dot.
    Name(String),
    Address(IpAddr),
}

impl Host {
    /// What `localhost` and `::1` both mean in a rule: the loopback of the machine outside.
    pub const LOOPBACK: Self = Self::Address(IpAddr::V4(Ipv4Addr::LOCALHOST));

    /// Whether it means the caller's own machine, wherever that is.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Address(address) => address.is_loopback() || address.is_unspecified(),
            Self::Name(name) => name.ends_with(".localhost"),
        }
    }

    /// Reads `HOST[:PORT]`, as in a URL or a `Host` header.
    pub fn with_port(text: &str) -> Result<(Self, Option<u16>)> {
        let (host, port) = split_port(text)?;
        Ok((host.parse()?, port))
    }

    pub fn is_loopback(&self) -> bool {
        matches!(self, Self::Address(address) if address.is_loopback())
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        if address == Ipv6Addr::LOCALHOST {
            Self::LOOPBACK
        } else {
            Self::Address(address.to_canonical())
        }
    }
}

impl FromStr for Host {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let address = match text
            .strip_prefix('[')
            .and_then(|text| text.strip_suffix(']'))
        {
            Some(bracketed) => bracketed.parse().map(IpAddr::V6),
            None => text.parse(),
        };
        if let Ok(address) = address {
            return Ok(address.into());
        }
        let name = parse_name(text)?;
        Ok(if name == "localhost" {
            Self::LOOPBACK
        } else {
            Self::Name(name)
        })
    }
}

fn parse_name(text: &str) -> Result<String> {
    ensure!(text.len() <= 254, "a host name has at most 253 characters");
    ensure!(
        text.is_ascii(),
        "{text:?} is not a host name: write an international name in its xn-- form"
    );
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label
                .bytes()
                .all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    ensure!(
        name.len() <= 253 && name.split('.').all(is_label),
        "{text:?} is not a host name or an address"
    );
    // Resolvers read 2130706433, 0x7f.1 and 127.1 as addresses.
    let last = name.rsplit('.').next().unwrap_or_default();
    let is_number = last.bytes().all(|b| b.is_ascii_digit())
        || last
            .strip_prefix("0x")
            .is_some_and(|digits| digits.bytes().all(|b| b.is_ascii_hexdigit()));
    ensure!(
        !is_number,
        "{text:?} is not a host name: write an address as four decimal numbers"
    );
    Ok(name)
}

fn split_port(text: &str) -> Result<(&str, Option<u16>)> {
    ensure!(
        !text.contains("://"),
        "{text:?} is a URL: give only its host, and its port if that is not 80 or 443"
    );
    match text.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
            Ok((host, Some(parse_port(port)?)))
        }
        _ => Ok((text, None)),
    }
}

pub(super) fn parse_port(text: &str) -> Result<u16> {
    let port = text
        .parse()
        .ok()
        .filter(|_| !text.starts_with('+'))
        .map(NonZeroU16::get);
    port.with_context(|| format!("{text:?} is not a port: write a number from 1 to 65535"))
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => address.fmt(f),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

/// Where a connection goes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (host, port) = split_port(text)?;
        // Unlike a rule, something to dial keeps `::1` apart from 127.0.0.1.
        let host = if host == "[::1]" {
            Host::Address(Ipv6Addr::LOCALHOST.into())
        } else {
            host.parse()?
        };
        Ok(Self {
            host,
            port: port.with_context(|| format!("{text:?} has no port: write HOST:PORT"))?,
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum HostPattern {
    Exact(Host),
    /// `*.example.com`: every name below it, at any depth, but not the name itself.
    Below(String),
    Range(AddressRange),
}

impl HostPattern {
    pub fn matches(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Exact(exact), _) => exact == host,
            (Self::Below(parent), Host::Name(name)) => name
                .strip_suffix(parent)
                .is_some_and(|sub| sub.ends_with('.')),
            (Self::Range(range), Host::Address(address)) => range.covers(*address),
            _ => false,
        }
    }

    /// The addresses that it names, if it names addresses.
    pub fn addresses(&self) -> Option<IpNet> {
        match self {
            Self::Exact(Host::Address(address)) => Some((*address).into()),
            Self::Range(range) => Some(range.0),
            _ => None,
        }
    }
}

impl FromStr for HostPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(parent) = text.strip_prefix("*.") {
            let parent = parse_name(parent)?;
            ensure!(
                !is_registry(&parent),
                "{text:?} would allow names that anyone can register: name a domain, as in \"*.example.{parent}\""
            );
            return Ok(Self::Below(parent));
        }
        if text.contains('*') {
            bail!(
                "{text:?} is not a host: a wildcard is a whole first label, as in \"*.example.com\""
            );
        }
        if text.contains('/') {
            let range = text.parse().ok().map(Self::Range);
            return range.with_context(|| {
                format!("{text:?} is not a host or a CIDR: paths go in `requests`")
            });
        }
        text.parse()
            .map(Self::Exact)
            .map_err(|error| match split_port(text) {
                Ok((_, Some(port))) => Error::msg(format!(
                    "{text:?} has a port: write `ports = [{port}]` instead"
                )),
                _ => error,
            })
    }
}

/// `com`, or `co.uk` and its like.
fn is_registry(name: &str) -> bool {
    name.split_once('.').is_none_or(|(second, top)| {
        top.len() == 2
            && ["ac", "co", "com", "edu", "gov", "ne", "net", "or", "org"].contains(&second)
    })
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exact(host) => host.fmt(f),
            Self::Below(parent) => write!(f, "*.{parent}"),
            Self::Range(range) => range.fmt(f),
        }
    }
}

/// `HOST[:PORT]`, as `--allow-host` and `policy allow` take it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Endpoint {
    pub host: HostPattern,
    pub port: Option<u16>,
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (host, port) = match text.rsplit_once(':') {
            Some((range, port)) if range.contains('/') && !text.contains("://") => {
                (range, Some(parse_port(port)?))
            }
            _ => split_port(text)?,
        };
        Ok(Self {
            host: host.parse()?,
            port,
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.host.fmt(f)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

crate::text::stored_as_text!(Host, Target, HostPattern, Endpoint);

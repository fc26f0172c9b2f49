//! The made-up address of each name that the sandbox has looked up.

use std::collections::{HashMap, VecDeque};
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::plan::INFERENCE;
use crate::policy::host::Host;
use crate::sandbox::network::GATEWAY_RANGE;

/// Of allowed names, and again of others, so that a flood of those cannot push these out.
const REMEMBERED: usize = 8192;

#[derive(Clone, Serialize, Deserialize)]
pub struct Names {
    addresses: HashMap<Host, Ipv4Addr>,
    hosts: HashMap<Ipv4Addr, Host>,
    /// Oldest first: the names that were denied when first looked up, and those that were allowed.
    ages: [VecDeque<Ipv4Addr>; 2],
    issued: u32,
}

impl Default for Names {
    fn default() -> Self {
        // It is in `/etc/hosts`, so it is never looked up.
        let (host, address) = (Host::Name("inference.local".into()), INFERENCE);
        Self {
            addresses: [(host.clone(), address)].into(),
            hosts: [(address, host)].into(),
            ages: Default::default(),
            issued: 0,
        }
    }
}

impl Names {
    pub fn host(&self, address: Ipv4Addr) -> Option<&Host> {
        self.hosts.get(&address)
    }

    pub fn address(&self, host: &Host) -> Option<Ipv4Addr> {
        self.addresses.get(host).copied()
    }

    pub fn all(&self) -> Vec<(Host, Ipv4Addr)> {
        self.addresses
            .iter()
            .map(|(host, address)| (host.clone(), *address))
            .collect()
    }

    pub fn add(&mut self, host: Host, allowed: bool) -> Ipv4Addr {
        let address = self.unused_address();
        let ages = &mut self.ages[usize::from(allowed)];
        ages.push_back(address);
        if ages.len() > REMEMBERED
            && let Some(oldest) = ages
                .pop_front()
                .and_then(|oldest| self.hosts.remove(&oldest))
        {
            self.addresses.remove(&oldest);
        }
        self.addresses.insert(host.clone(), address);
        self.hosts.insert(address, host);
        address
    }

    /// Goes round the whole range before it uses an address again.
    fn unused_address(&mut self) -> Ipv4Addr {
        loop {
            self.issued = (self.issued + 1) & GATEWAY_RANGE.hostmask().to_bits();
            let address = Ipv4Addr::from_bits(GATEWAY_RANGE.network().to_bits() | self.issued);
            if self.issued > 255
                && !matches!(address.octets()[3], 0 | 255)
                && !self.hosts.contains_key(&address)
            {
                return address;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_is_bounded_and_spares_allowed_ones() {
        let mut names = Names::default();
        let allowed = Host::Name("allowed.test".into());
        let address = names.add(allowed.clone(), true);
        for n in 0..150_000 {
            assert!(GATEWAY_RANGE.contains(&names.add(Host::Name(format!("{n}.test")), false)));
        }
        assert_eq!(names.host(address), Some(&allowed));
        assert_eq!(
            (names.hosts.len(), names.addresses.len()),
            (REMEMBERED + 2, REMEMBERED + 2)
        );
    }
}

//! What a user may choose about ports and connections, with defaults that need no tuning.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use thiserror::Error;

use crate::protocol::wire::modex::Method;

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    /// Devices (`mlx5_0`), ports (`mlx5_0:1`) or network devices (`eth0`), matched exactly.
    pub interfaces: Filter<String>,
    pub subnets: Filter<Subnet>,
    pub max_ports: Option<usize>,
    /// Treats every port as if it were on the process's NUMA node.
    pub ignore_locality: bool,
    pub gid_index: Option<u8>,
    /// With or without the membership bit.
    pub pkey: Option<u16>,
    /// A ceiling: a port whose own MTU is smaller keeps it.
    pub mtu_bytes: Option<u32>,
    pub service_level: Option<u8>,
    pub traffic_class: Option<u8>,
    /// A packet is sent again after 4.096 µs × 2^`timeout_exponent`.
    pub timeout_exponent: u8,
    pub retry_count: u8,
    /// InfiniBand's code for how long a sender waits when it finds no receive buffer.
    pub min_rnr_timer: u8,
    /// The methods allowed. Given both, Ethernet uses rdmacm and InfiniBand udcm.
    pub methods: Vec<Method>,
    /// The port that rdma_cm listens on, or 0 for any.
    pub listen_port: u16,
    /// `None` protects registered memory from `fork` only where the kernel does not.
    pub want_fork_support: Option<bool>,
    /// A ceiling: a device may grant less.
    pub max_inline_bytes: usize,
    /// The names of the quirks that the user's driver does not have.
    pub lifted_quirks: Vec<&'static str>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            interfaces: Filter::All,
            subnets: Filter::All,
            max_ports: None,
            ignore_locality: false,
            gid_index: None,
            pkey: None,
            mtu_bytes: None,
            service_level: None,
            traffic_class: None,
            // Seven tries of 1.07 s ride out 6 s of silence. A device may take four times as long
            // over each, and still gives up within 31 s. irdma keeps to a timeout of its own.
            timeout_exponent: 18,
            // Soft-RoCE takes 7 to mean for ever, and would never report a lost peer.
            retry_count: 6,
            // 0.08 ms.
            min_rnr_timer: 6,
            methods: vec![Method::Rdmacm, Method::Udcm],
            listen_port: 0,
            want_fork_support: None,
            max_inline_bytes: 256,
            lifted_quirks: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Filter<T> {
    #[default]
    All,
    Include(Vec<T>),
    Exclude(Vec<T>),
}

impl<T> Filter<T> {
    pub fn entries(&self) -> &[T] {
        match self {
            Self::All => &[],
            Self::Include(entries) | Self::Exclude(entries) => entries,
        }
    }

    /// Whether something passes, given a test of whether an entry names it.
    pub fn admits(&self, names_it: impl FnMut(&T) -> bool) -> bool {
        self.entries().iter().any(names_it) == matches!(self, Self::Include(_))
    }
}

/// A range of IP addresses, such as `10.1.0.0/16`. A bare address is a range of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    pub address: IpAddr,
    pub prefix_bits: u8,
}

#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[error("\"{0}\" is not a subnet such as 10.1.0.0/16 or fd00::/64")]
pub struct BadSubnet(String);

impl Subnet {
    pub fn contains(&self, address: IpAddr) -> bool {
        let (ours, bits) = self.mapped();
        let differing = ours.to_bits() ^ mapped(address).to_bits();
        self.address.is_ipv4() == address.is_ipv4() && differing.leading_zeros() >= bits.into()
    }

    /// The address and the prefix length, with IPv4 mapped into IPv6.
    pub fn mapped(&self) -> (Ipv6Addr, u8) {
        (mapped(self.address), self.prefix_bits + if self.address.is_ipv4() { 96 } else { 0 })
    }
}

fn mapped(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

impl FromStr for Subnet {
    type Err = BadSubnet;

    fn from_str(text: &str) -> Result<Self, BadSubnet> {
        let bad = || BadSubnet(text.to_owned());
        let mut parts = text.trim().splitn(2, '/');
        let address: IpAddr = parts.next().unwrap_or_default().parse().map_err(|_| bad())?;
        let all_bits = if address.is_ipv4() { 32 } else { 128 };
        let prefix_bits = parts.next().map_or(Ok(all_bits), str::parse).map_err(|_| bad())?;
        if prefix_bits > all_bits {
            return Err(bad());
        }
        Ok(Self { address, prefix_bits })
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.prefix_bits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contains(subnet: &str, address: &str) -> bool {
        subnet.parse::<Subnet>().unwrap().contains(address.parse().unwrap())
    }

    #[test]
    fn a_subnet_holds_the_addresses_that_share_its_prefix() {
        assert!(contains("10.1.2.3/16", "10.1.255.255"));
        assert!(!contains("10.1.0.0/16", "10.0.255.255"));
        assert!(contains(" fd00:1::/32 ", "fd00:1:2::3"));
        assert!(!contains("fd00:1::/32", "fd00::3"));
        assert!(contains("10.0.0.1", "10.0.0.1"));
        assert!(!contains("10.0.0.1", "10.0.0.0"));
    }

    #[test]
    fn a_subnet_holds_no_address_of_the_other_family() {
        assert!(contains("0.0.0.0/0", "192.0.2.1"));
        assert!(!contains("0.0.0.0/0", "fd00::1"));
        assert!(!contains("::/0", "192.0.2.1"));
    }

    #[test]
    fn malformed_subnets_are_refused() {
        for text in ["", "eth0", "10.0.0.0/", "10.0.0.0/33", "10.0.0/24", "fd00::/129", "::/1/2"] {
            assert_eq!(text.parse::<Subnet>(), Err(BadSubnet(text.to_owned())));
        }
    }
}

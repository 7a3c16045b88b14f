//! Decides whether to use a port, and with which GID, address, partition, MTU and connection
//! method.
//!
//! Nothing here asks a device anything. GID tables differ between hosts and even between
//! containers, so each process chooses by type and address, never by position.

use std::net::IpAddr;

use rdma_sys::ibv_port_state::{IBV_PORT_ACTIVE, IBV_PORT_ARMED, IBV_PORT_INIT};

use super::facts::{Gid, PortFacts};
use super::host::Netdev;
use super::options::{Filter, Options, Subnet};
use super::survey::Unusable;
use super::sys;
use crate::protocol::wire::modex::{Link, Method};

#[cfg(test)]
mod tests;

const FULL_MEMBER: u16 = 0x8000;

/// The longest headers of a RoCE packet, which is what rdma_cm allows for.
const ROCE_HEADER_BYTES: u32 = 96;

#[derive(Clone, Copy, Debug)]
pub struct Choice<'a> {
    pub source: Source<'a>,
    pub method: Method,
    pub pkey_index: u16,
    /// Without its membership bit.
    pub pkey: u16,
    pub mtu_bytes: u32,
}

/// One of the identities under which a port can send.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    pub gid: Gid,
    pub netdev: Option<&'a Netdev>,
    pub address: Option<Subnet>,
}

impl Source<'_> {
    fn is_link_local(&self) -> bool {
        self.address.is_some_and(|subnet| match subnet.address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        })
    }

    /// Every Ethernet port has a link-local IPv6 address, so it says nothing of who can be reached.
    fn is_configured(&self) -> bool {
        self.address.is_some_and(|subnet| subnet.address.is_ipv4() || !self.is_link_local())
    }

    /// Lower is better: what routers forward, and then what most hosts have.
    fn rank(&self) -> impl Ord + use<> {
        let ipv6 = self.address.is_some_and(|subnet| subnet.address.is_ipv6());
        (self.address.is_none(), self.is_link_local(), !self.gid.roce_v2, ipv6, self.gid.index)
    }
}

pub fn choose<'a>(
    port: &PortFacts,
    netdevs: &'a [Netdev],
    options: &Options,
) -> Result<Choice<'a>, Unusable> {
    let mut sources = sources(port, netdevs);
    filter_by_name(&mut sources, port, &options.interfaces)?;
    match port.state {
        IBV_PORT_ACTIVE => {}
        IBV_PORT_INIT | IBV_PORT_ARMED if port.link == Link::InfiniBand => {
            return Err(Unusable::Unmanaged);
        }
        _ => return Err(Unusable::Down),
    }
    if sources.is_empty() {
        return Err(Unusable::NoGid);
    }
    if let Some(index) = options.gid_index.filter(|_| port.link != Link::Iwarp) {
        keep(&mut sources, Unusable::NoSuchGid(index), |source| source.gid.index == index)?;
    }
    let asked_for = matches!(options.subnets, Filter::Include(_))
        || (port.link == Link::Roce && options.gid_index.is_some());
    if port.link != Link::InfiniBand && !asked_for {
        keep(&mut sources, Unusable::NoAddress, Source::is_configured)?;
    }
    filter_by_subnet(&mut sources, port.link, &options.subnets)?;
    let (pkey_index, pkey) = partition(&port.pkeys, options.pkey)?;
    // rdma_cm takes the partition from the IPoIB device that has the address.
    let in_other_partition = |source: &Source| {
        let theirs = source.netdev.and_then(|netdev| netdev.pkey);
        theirs.is_some_and(|theirs| theirs & !FULL_MEMBER != pkey)
    };
    let best = sources.into_iter().min_by_key(|source| (in_other_partition(source), source.rank()));
    let mut source = best.ok_or(Unusable::NoGid)?;
    if options.pkey.is_some() && in_other_partition(&source) {
        source.address = None;
    }
    let method = method(port.link, source.address.is_some(), &options.methods)?;
    Ok(Choice { source, method, pkey_index, pkey, mtu_bytes: mtu_bytes(port, &source, options) })
}

/// A RoCE port's own MTU misses a VLAN with a smaller one, and on irdma and mana it leaves no room
/// for headers.
fn mtu_bytes(port: &PortFacts, source: &Source, options: &Options) -> u32 {
    let netdev = source.netdev.filter(|_| port.link == Link::Roce);
    let room = netdev.and_then(|netdev| Some(netdev.mtu_bytes?.saturating_sub(ROCE_HEADER_BYTES)));
    let least = [room, options.mtu_bytes].into_iter().flatten().fold(port.mtu_bytes, u32::min);
    sys::mtu_bytes(sys::mtu_code(least))
}

/// Every identity of the port, whatever the options say.
pub fn sources<'a>(port: &PortFacts, netdevs: &'a [Netdev]) -> Vec<Source<'a>> {
    let mut sources = Vec::new();
    // Unused InfiniBand entries keep the subnet's prefix.
    let is_empty = |gid: &Gid| match port.link {
        Link::InfiniBand => gid.value.octets()[8..] == [0; 8],
        Link::Roce | Link::Iwarp => gid.value.is_unspecified(),
    };
    for &gid in port.gids.iter().filter(|gid| !is_empty(gid)) {
        let before = sources.len();
        for netdev in netdevs.iter().filter(|netdev| carries(netdev, port.link, gid)) {
            // A RoCE GID is an IP address. The other links send from any of the device's.
            let addresses = netdev.addresses.iter().copied();
            let mut addresses: Vec<_> = addresses
                .filter(|subnet| port.link != Link::Roce || subnet.mapped().0 == gid.value)
                .map(Some)
                .collect();
            if addresses.is_empty() {
                addresses.push(None);
            }
            let netdev = Some(netdev);
            sources.extend(addresses.into_iter().map(|address| Source { gid, netdev, address }));
        }
        if sources.len() == before {
            sources.push(Source { gid, netdev: None, address: None });
        }
    }
    sources
}

fn carries(netdev: &Netdev, link: Link, gid: Gid) -> bool {
    let (hardware, octets) = (netdev.hardware_address.as_slice(), gid.value.octets());
    match link {
        Link::Roce => netdev.index == gid.netdev_index,
        // The GID begins with the MAC address, which the device's VLANs share.
        Link::Iwarp => netdev.index == gid.netdev_index || hardware == &octets[..6],
        // An IPoIB address ends with the port's GUID.
        Link::InfiniBand => hardware.get(12..) == Some(&octets[8..]),
    }
}

/// Whether an entry of the interface filter names the whole port.
pub fn names_port(name: &str, port: &PortFacts) -> bool {
    name == port.device_name || name == port.name()
}

pub fn names_netdev(name: &str, source: &Source) -> bool {
    source.netdev.is_some_and(|netdev| netdev.name == name)
}

fn filter_by_name(
    sources: &mut Vec<Source>,
    port: &PortFacts,
    filter: &Filter<String>,
) -> Result<(), Unusable> {
    let refusal = name_refusal(filter);
    let named = filter.entries().iter().any(|name| names_port(name, port));
    if named || sources.is_empty() {
        return if filter.admits(|_| named) { Ok(()) } else { Err(refusal) };
    }
    keep(sources, refusal, |source| filter.admits(|name| names_netdev(name, source)))
}

pub fn name_refusal(filter: &Filter<String>) -> Unusable {
    if matches!(filter, Filter::Include(_)) { Unusable::NotIncluded } else { Unusable::Excluded }
}

fn filter_by_subnet(
    sources: &mut Vec<Source>,
    link: Link,
    filter: &Filter<Subnet>,
) -> Result<(), Unusable> {
    let refusal = match filter {
        Filter::All => return Ok(()),
        Filter::Include(_) => Unusable::OutsideSubnets,
        Filter::Exclude(_) => {
            // An excluded port must not come back under its link-local address.
            if link == Link::InfiniBand && sources.iter().any(Source::is_configured) {
                sources.retain(Source::is_configured);
            }
            Unusable::InsideExcludedSubnets
        }
    };
    keep(sources, refusal, |source| {
        filter.admits(|subnet| source.address.is_some_and(|own| subnet.contains(own.address)))
    })
}

fn keep<'a>(
    sources: &mut Vec<Source<'a>>,
    refusal: Unusable,
    wanted: impl FnMut(&Source<'a>) -> bool,
) -> Result<(), Unusable> {
    sources.retain(wanted);
    if sources.is_empty() { Err(refusal) } else { Ok(()) }
}

/// The index and key of the partition. Two limited members cannot talk, so a full one is better.
fn partition(table: &[u16], wanted: Option<u16>) -> Result<(u16, u16), Unusable> {
    let Some(wanted) = wanted else {
        return Ok((0, table.first().unwrap_or(&u16::MAX) & !FULL_MEMBER));
    };
    let key = wanted & !FULL_MEMBER;
    let find = |entry| table.iter().position(|&other| key != 0 && other == entry);
    let index = find(key | FULL_MEMBER).or_else(|| find(key));
    index.map(|index| (index as u16, key)).ok_or(Unusable::NoSuchPartition(wanted))
}

fn method(link: Link, has_address: bool, allowed: &[Method]) -> Result<Method, Unusable> {
    let (possible, needed): (&[Method], _) = match (link, has_address) {
        (Link::Iwarp, false) => return Err(Unusable::NoAddress),
        (Link::Iwarp, true) => (&[Method::Rdmacm], "rdmacm"),
        (_, false) => (&[Method::Udcm], "an IP address or udcm"),
        (Link::Roce, true) => (&[Method::Rdmacm, Method::Udcm], "rdmacm or udcm"),
        (Link::InfiniBand, true) => (&[Method::Udcm, Method::Rdmacm], "udcm or rdmacm"),
    };
    let method = possible.iter().find(|method| allowed.contains(method));
    method.copied().ok_or(Unusable::NoMethod(needed))
}

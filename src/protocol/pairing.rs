//! Which of two processes' ports talk to each other. Both ends work out the same answer.

use std::cmp::Reverse;

use super::{Fault, Link, ModexEntry, Name, Port};

/// A local port and the peer's port that it talks to, by their places in the modex entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair {
    pub local: usize,
    pub remote: usize,
}

/// How sure it is that two ports reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    /// Only through a router, if at all. With the leading bits that the addresses share.
    Routed(u32),
    /// Both have link-local addresses, which say nothing of their networks.
    LinkLocal,
    SameSubnet,
    SamePort,
}

fn reach(a: &Port, b: &Port) -> Option<Reach> {
    if (a.link, a.method, a.pkey) != (b.link, b.method, b.pkey) {
        return None;
    }
    if (a.gid, a.ip, a.lid) == (b.gid, b.ip, b.lid) {
        return Some(Reach::SamePort);
    }
    if a.link == Link::InfiniBand {
        return (a.gid[..8] == b.gid[..8]).then_some(Reach::SameSubnet);
    }
    let address = |port: &Port| u128::from_be_bytes(port.address().map_or(port.gid, |_| port.ip));
    let (a_address, b_address) = (address(a), address(b));
    let is_v4 = |address: u128| address >> 32 == 0xffff;
    let is_link_local = |address: u128| address >> 118 == 0xfe80 >> 6;
    let common_bits = (a_address ^ b_address).leading_zeros();
    match (is_link_local(a_address), is_link_local(b_address)) {
        (true, true) => Some(Reach::LinkLocal),
        (false, false) if is_v4(a_address) == is_v4(b_address) => {
            let same_subnet = common_bits >= a.subnet_bits.max(b.subnet_bits).into();
            Some(if same_subnet { Reach::SameSubnet } else { Reach::Routed(common_bits) })
        }
        _ => None,
    }
}

/// Pairs ports one to one, best first. Messages use the first pair. A pair that is only a guess is
/// used alone, and only when there is no better one.
pub fn pair(local: (Name, &ModexEntry), remote: (Name, &ModexEntry)) -> Result<Vec<Pair>, Fault> {
    let ((local_name, ours), (remote_name, theirs)) = (local, remote);
    let mut candidates = Vec::new();
    for (local, a) in ours.ports.iter().enumerate() {
        for (remote, b) in theirs.ports.iter().enumerate() {
            let Some(reach) = reach(a, b) else { continue };
            // Two fabrics can have the same subnet prefix, and then names are the only hint.
            let is_twin = (a.device_name, a.number) == (b.device_name, b.number);
            let near = u8::from(a.near) + u8::from(b.near);
            let places = if local_name <= remote_name { (local, remote) } else { (remote, local) };
            candidates.push((Reverse((reach, is_twin, near)), places, Pair { local, remote }));
        }
    }
    candidates.sort_by_key(|&(liking, places, _)| (liking, places));
    let mut pairs: Vec<Pair> = Vec::new();
    for (Reverse((reach, ..)), _, pair) in candidates {
        let is_free = pairs.iter().all(|p| p.local != pair.local && p.remote != pair.remote);
        if is_free && (pairs.is_empty() || reach >= Reach::SameSubnet) {
            pairs.push(pair);
        }
    }
    if pairs.is_empty() {
        return Err(Fault::NoRoute);
    }
    if ours.queue_bytes != theirs.queue_bytes {
        let (ours, theirs) = (ours.queue_bytes.clone(), theirs.queue_bytes.clone());
        return Err(Fault::QueuesDiffer { ours, theirs });
    }
    Ok(pairs)
}

//! What each process publishes in the modex: how to reach it and what it expects.

use static_assertions::const_assert_eq;
use std::{fmt, net::IpAddr, net::Ipv6Addr};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::{VERSION, WireError, check_version};

/// The most entries in `receive_queues`.
pub const MAX_QUEUES: usize = 8;
/// The most ports that one process uses. A rail is one of them, named by its index.
pub const MAX_RAILS: usize = 4;

/// Open MPI's name for a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    pub job: u32,
    pub rank: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub enum Link {
    InfiniBand = 1,
    Roce = 2,
    Iwarp = 3,
}

impl Link {
    /// Whether a send's or a write's completion says nothing of its arrival.
    pub fn completes_locally(self) -> bool {
        self == Self::Iwarp
    }

    /// Whether the passive side of a connection may not send before it has received.
    pub fn active_side_sends_first(self) -> bool {
        self == Self::Iwarp
    }

    /// Whether a silent peer is left to TCP, which waits for a quarter of an hour.
    pub fn has_no_retry_limit(self) -> bool {
        self == Self::Iwarp
    }
}

/// How a port makes connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub enum Method {
    Rdmacm = 1,
    Udcm = 2,
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Rdmacm { "rdmacm" } else { "udcm" })
    }
}

/// A port as its peers see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Port {
    pub link: Link,
    pub method: Method,
    /// Equal for the ports of one device within a process.
    pub device: u8,
    /// Whether the device is on the process's NUMA node.
    pub near: bool,
    pub gid: [u8; 16],
    /// The IP address, with IPv4 mapped into IPv6. All zero for a port that has none.
    pub ip: [u8; 16],
    /// How many leading bits of `ip` name its subnet: 120 for an IPv4 /24.
    pub subnet_bits: u8,
    /// The device's own number for the port.
    pub number: u8,
    pub lid: U16,
    /// The partition key, without its membership bit.
    pub pkey: U16,
    pub mtu_bytes: U16,
    /// Where requests go: the port that rdma_cm listens on, or the number of the UD queue pair.
    pub service: U32,
    /// The number of a UD queue pair that takes requests as well, or 0.
    pub fallback: U32,
    /// The device's name, zero-padded or cut short. Only for messages.
    pub device_name: [u8; 16],
}
const_assert_eq!(size_of::<Port>(), 68);

impl Port {
    pub fn address(&self) -> Option<IpAddr> {
        (self.ip != [0; 16]).then(|| Ipv6Addr::from(self.ip).to_canonical())
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.device_name.split(|&byte| byte == 0).next().unwrap_or_default();
        write!(f, "{}:{} (", name.escape_ascii(), self.number)?;
        match self.address() {
            Some(address) => write!(f, "{address}")?,
            None => write!(f, "GID {}, LID {}", Ipv6Addr::from(self.gid), self.lid)?,
        }
        write!(f, ", MTU {}, {})", self.mtu_bytes, self.method)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ModexEntry {
    /// Random for each start of the transport. A handshake that lacks it is a stranger's.
    pub token: u64,
    /// Whether atomics on this process's memory are done by its CPU. Otherwise they go to its
    /// one device.
    pub software_atomics: bool,
    /// The largest message of each receive queue, ascending.
    pub queue_bytes: Vec<u32>,
    pub ports: Vec<Port>,
}

/// Followed by the queue sizes, then the ports.
#[derive(TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Head {
    version: u8,
    software_atomics: bool,
    queues: u8,
    ports: u8,
    token: U64,
}
const_assert_eq!(memoffset::offset_of!(Head, version), 0);

impl ModexEntry {
    pub fn encode(&self) -> Vec<u8> {
        let head = Head {
            version: VERSION,
            software_atomics: self.software_atomics,
            queues: self.queue_bytes.len() as u8,
            ports: self.ports.len() as u8,
            token: self.token.into(),
        };
        let sizes: Vec<U32> = self.queue_bytes.iter().map(|&bytes| bytes.into()).collect();
        [head.as_bytes(), sizes.as_bytes(), self.ports.as_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, WireError> {
        const BAD: WireError = WireError::Bad("modex entry");
        check_version(bytes)?;
        let (head, rest) = Head::try_ref_from_prefix(bytes).map_err(|_| BAD)?;
        let (sizes, rest) =
            <[U32]>::ref_from_prefix_with_elems(rest, head.queues.into()).map_err(|_| BAD)?;
        let ports = <[Port]>::try_ref_from_bytes(rest).map_err(|_| BAD)?;
        let sound = (1..=MAX_QUEUES).contains(&sizes.len())
            && (1..=MAX_RAILS).contains(&ports.len())
            && ports.len() == usize::from(head.ports)
            && ports.iter().all(|port| port.subnet_bits <= 128);
        let (token, software_atomics) = (head.token.get(), head.software_atomics);
        let (queue_bytes, ports) = (sizes.iter().map(|it| it.get()).collect(), ports.to_vec());
        sound.then_some(Self { token, software_atomics, queue_bytes, ports }).ok_or(BAD)
    }
}

//! Identifiers. Each is a number and never an address, so one that outlives its object is harmless.

use super::wire::modex::{MAX_QUEUES, MAX_RAILS};

const GENERATION_BITS: u32 = 15;
const COUNT_BITS: u32 = 17;
/// As numbers, the roles for messages come first, then those for RMA, and then this one.
const FAILBACK: u8 = (MAX_QUEUES + MAX_RAILS) as u8;
/// The most peers that a process can have in its life.
pub const MAX_ENDPOINTS: usize = 1 << 24;

/// An endpoint's place in the table, which it keeps until the transport ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointId(pub(super) u32);

/// What a queue pair carries. An endpoint sends on at most one in each role, over any rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// The messages of one entry of `receive_queues`.
    Messages { queue: u8 },
    /// Puts, gets and atomics, which must never wait behind a message that nobody has taken.
    Rma { route: u8 },
    /// Nothing. Its request only tests whether a route works again.
    Failback,
}

impl Default for Role {
    fn default() -> Self {
        Self::FIRST
    }
}

impl Role {
    /// The one that has the eager RDMA rings, and serves the fast path.
    pub const FIRST: Self = Self::Messages { queue: 0 };

    pub fn encode(self) -> u8 {
        match self {
            Self::Messages { queue } => queue,
            Self::Rma { route } => MAX_QUEUES as u8 + route,
            Self::Failback => FAILBACK,
        }
    }

    pub fn decode(number: u8) -> Self {
        match number.checked_sub(MAX_QUEUES as u8) {
            None => Self::Messages { queue: number },
            Some(route) if number < FAILBACK => Self::Rma { route },
            Some(_) => Self::Failback,
        }
    }

    /// The route that it takes while that works.
    pub fn home(self) -> usize {
        if let Self::Rma { route } = self { route.into() } else { 0 }
    }
}

/// From the top: a queue pair's endpoint, its generation, 2 bits for its rail and 4 for its role.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpId(pub u64);

impl QpId {
    pub fn new(endpoint: EndpointId, serial: u32, rail: usize, role: Role) -> Self {
        let generation = u64::from(serial % (1 << GENERATION_BITS));
        let owner = u64::from(endpoint.0) << GENERATION_BITS | generation;
        Self(owner << 6 | (rail as u64) << 4 | u64::from(role.encode()))
    }

    pub fn endpoint(self) -> EndpointId {
        EndpointId((self.0 >> (GENERATION_BITS + 6)) as u32)
    }

    pub fn rail(self) -> usize {
        (self.0 >> 4 & 3) as usize
    }

    pub fn role(self) -> Role {
        Role::decode(self.0 as u8 & 15)
    }

    pub fn is_rma(self) -> bool {
        matches!(self.role(), Role::Rma { .. })
    }
}

impl From<QpId> for EndpointId {
    fn from(id: QpId) -> Self {
        id.endpoint()
    }
}

/// What a work request's `wr_id` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkId {
    /// With the number of unsignaled requests just before this one.
    Send { qp: QpId, unsignaled: u16, is_read: bool },
    /// A put or a get on the short path.
    Slot { qp: QpId, slot: u32 },
    /// In a queue pair's own receive queue.
    Receive { qp: QpId, index: u32 },
    /// In the shared queue for an entry of `receive_queues`.
    SrqReceive { queue: u8, index: u32 },
}

impl WorkId {
    pub fn encode(self) -> u64 {
        let (owner, kind, count) = match self {
            Self::Send { qp, unsignaled, is_read } => {
                (qp.0, 0, u32::from(is_read) << 16 | u32::from(unsignaled))
            }
            Self::Receive { qp, index } => (qp.0, 1, index),
            Self::SrqReceive { queue, index } => (queue.into(), 2, index),
            Self::Slot { qp, slot } => (qp.0, 3, slot),
        };
        debug_assert!(count < 1 << COUNT_BITS);
        (owner << 2 | kind) << COUNT_BITS | u64::from(count)
    }

    pub fn decode(id: u64) -> Self {
        let (qp, count) = (QpId(id >> (COUNT_BITS + 2)), id as u32 % (1 << COUNT_BITS));
        match id >> COUNT_BITS & 3 {
            0 => Self::Send { qp, unsignaled: count as u16, is_read: count >> 16 != 0 },
            1 => Self::Receive { qp, index: count },
            2 => Self::SrqReceive { queue: qp.0 as u8, index: count },
            _ => Self::Slot { qp, slot: count },
        }
    }
}

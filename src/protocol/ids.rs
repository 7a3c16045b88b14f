//! Identifiers. Each is a number and never an address, so one that outlives its object is harmless.

const ENDPOINT_BITS: u32 = 24;
const GENERATION_BITS: u32 = 20;
const COUNT_BITS: u32 = 18;
const QP_SHIFT: u32 = COUNT_BITS + 2;

/// The most peers that a process can have in its life.
pub const MAX_ENDPOINTS: usize = 1 << ENDPOINT_BITS;

/// An endpoint's place in the table, which it keeps until the transport ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointId(pub(super) u32);

/// A queue pair's endpoint, and a generation that tells that endpoint's queue pairs apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpId(pub u64);

impl QpId {
    pub fn new(endpoint: EndpointId, serial: u32) -> Self {
        let generation = u64::from(serial % (1 << GENERATION_BITS));
        Self(u64::from(endpoint.0) << GENERATION_BITS | generation)
    }

    pub fn endpoint(self) -> EndpointId {
        EndpointId((self.0 >> GENERATION_BITS) as u32)
    }
}

/// What a work request's `wr_id` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkId {
    /// With the number of unsignaled requests just before this one.
    Send { qp: QpId, unsignaled: u32 },
    /// A put or a get on the short path.
    Slot { qp: QpId, slot: u32 },
    /// In a queue pair's own receive queue.
    Receive { qp: QpId, index: u32 },
    /// In the shared queue for an entry of `receive_queues`.
    SrqReceive { queue: u32, index: u32 },
}

impl WorkId {
    pub fn encode(self) -> u64 {
        let (owner, kind, count) = match self {
            Self::Send { qp, unsignaled } => (qp.0, 0, unsignaled),
            Self::Slot { qp, slot } => (qp.0, 3, slot),
            Self::Receive { qp, index } => (qp.0, 1, index),
            Self::SrqReceive { queue, index } => (queue.into(), 2, index),
        };
        debug_assert!(count < 1 << COUNT_BITS);
        owner << QP_SHIFT | kind << COUNT_BITS | u64::from(count)
    }

    pub fn decode(id: u64) -> Self {
        let (owner, count) = (id >> QP_SHIFT, id as u32 % (1 << COUNT_BITS));
        match id >> COUNT_BITS & 3 {
            0 => Self::Send { qp: QpId(owner), unsignaled: count },
            1 => Self::Receive { qp: QpId(owner), index: count },
            2 => Self::SrqReceive { queue: owner as u32, index: count },
            _ => Self::Slot { qp: QpId(owner), slot: count },
        }
    }
}

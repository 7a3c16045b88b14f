//! The identifier of a work request. It is a number and never an address, so a completion that
//! outlives its queue pair is harmless.

use super::lane::LaneId;

/// The receive queue that a buffer belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// By its index in `receive_queues`.
    Shared(u32),
    Own(LaneId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkId {
    /// `tail` is the number of unsignaled requests just before this one.
    Send {
        lane: LaneId,
        tail: u32,
    },
    Receive {
        home: Home,
        slot: u32,
    },
}

const KIND_SHIFT: u32 = 30;

impl WorkId {
    #[inline]
    pub fn encode(self) -> u64 {
        let (owner, kind, count) = match self {
            Self::Send { lane, tail } => (lane.0, 0, tail),
            Self::Receive { home: Home::Own(lane), slot } => (lane.0, 1, slot),
            Self::Receive { home: Home::Shared(queue), slot } => (queue, 2, slot),
        };
        u64::from(owner) << 32 | u64::from(kind << KIND_SHIFT | count)
    }

    #[inline]
    pub fn decode(id: u64) -> Self {
        let (owner, low) = ((id >> 32) as u32, id as u32);
        let count = low & ((1 << KIND_SHIFT) - 1);
        match low >> KIND_SHIFT {
            0 => Self::Send { lane: LaneId(owner), tail: count },
            1 => Self::Receive { home: Home::Own(LaneId(owner)), slot: count },
            _ => Self::Receive { home: Home::Shared(owner), slot: count },
        }
    }
}

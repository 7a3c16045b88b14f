//! What travels on a queue pair: a four-byte header, then a message, a pack or a control.
//!
//! In every buffer the payload starts at [`PAYLOAD_OFFSET`], since Open MPI reads its headers as
//! aligned structures. A SEND starts with the header, just before that.

use std::ops::Range;

use static_assertions::const_assert_eq;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::fabric::{Atomic, Remote};
use super::fault::WireError;

pub const HEADER_BYTES: usize = 4;
pub const PAYLOAD_OFFSET: usize = 8;
pub const HEADER_OFFSET: usize = PAYLOAD_OFFSET - HEADER_BYTES;
pub const CONTROL_BYTES: usize = 32;
pub const CACHE_LINE_BYTES: usize = 64;

/// Marks the transport's own frames. Open MPI's table of tags ends just below it.
pub const OWN_TAG: u8 = 255;

/// The size of a buffer that can carry `payload_bytes`, by SEND or as a ring record.
pub const fn buffer_bytes(payload_bytes: usize) -> usize {
    let payload_bytes = if payload_bytes < CONTROL_BYTES { CONTROL_BYTES } else { payload_bytes };
    (PAYLOAD_OFFSET + payload_bytes + HEADER_BYTES + size_of::<u64>())
        .next_multiple_of(CACHE_LINE_BYTES)
}

/// Credits that ride with a frame. One kind fits at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grant {
    Receives(u8),
    RingUnits(u8),
}

impl Grant {
    pub const NONE: Self = Self::Receives(0);
    pub const MAX: usize = 63;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Counts the messages and packs of one queue pair, whether sent or written to its ring.
    pub sequence: u16,
    pub tag: u8,
    pub grant: Grant,
}

/// Set in a header's last byte, so that a header can end a ring record.
const PRESENT: u8 = 0x80;
const RING_UNITS: u8 = 0x40;

impl Header {
    #[inline]
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        let [low, high] = self.sequence.to_le_bytes();
        let grant = match self.grant {
            Grant::Receives(count) => count,
            Grant::RingUnits(count) => count | RING_UNITS,
        };
        [low, high, self.tag, grant | PRESENT]
    }

    #[inline]
    pub fn decode([low, high, tag, last]: [u8; HEADER_BYTES]) -> Result<Self, WireError> {
        if last & PRESENT == 0 {
            return Err(WireError::Bad("message header"));
        }
        let count = last & Grant::MAX as u8;
        let grant =
            if last & RING_UNITS == 0 { Grant::Receives(count) } else { Grant::RingUnits(count) };
        Ok(Self { sequence: u16::from_le_bytes([low, high]), tag, grant })
    }

    /// Writes the header in front of the payload in `buffer`, and returns what to send.
    #[inline]
    pub fn seal(self, buffer: &mut [u8], payload_bytes: usize) -> Range<usize> {
        buffer[HEADER_OFFSET..PAYLOAD_OFFSET].copy_from_slice(&self.encode());
        HEADER_OFFSET..PAYLOAD_OFFSET + payload_bytes
    }
}

/// The first payload byte of a frame with [`OWN_TAG`].
pub mod kind {
    pub const PACK: u8 = 1;
    pub const GREETING: u8 = 2;
    pub const CREDITS: u8 = 3;
    pub const RING_OFFER: u8 = 4;
    pub const GOODBYE: u8 = 5;
    pub const FETCH_ADD: u8 = 6;
    pub const COMPARE_SWAP: u8 = 7;
    pub const ATOMIC_REPLY: u8 = 8;
}

/// A ring that the receiver has set aside for one sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingOffer {
    pub start: Remote,
    pub bytes: u64,
    /// Present where the receiver's device may place bytes out of order.
    pub checksum_key: Option<u64>,
}

/// A frame that the transport consumes itself. It is always a SEND, and is outside the sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// The first frame on iWARP, where the passive side may not send before it has received.
    Greeting,
    Credits {
        receives: u16,
        ring_units: u32,
    },
    RingOffer(RingOffer),
    /// The sender has finalized, and all that it sent on this queue pair came before this.
    Goodbye,
    Atomic(Remote, Atomic),
    /// The old value, or nothing if the target refused.
    AtomicReply(Option<u64>),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawControl {
    kind: u8,
    present: u8,
    count: U16,
    key: U32,
    address: U64,
    first: U64,
    second: U64,
}
const_assert_eq!(size_of::<RawControl>(), CONTROL_BYTES);

impl RawControl {
    fn new(kind: u8, at: Remote, first: u64, second: Option<u64>) -> Self {
        Self {
            kind,
            present: second.is_some().into(),
            count: 0.into(),
            key: at.key.into(),
            address: at.address.into(),
            first: first.into(),
            second: second.unwrap_or(0).into(),
        }
    }
}

impl Control {
    pub fn encode(self) -> [u8; CONTROL_BYTES] {
        let bare = |kind| RawControl { kind, ..RawControl::new_zeroed() };
        let raw = match self {
            Self::Greeting => bare(kind::GREETING),
            Self::Goodbye => bare(kind::GOODBYE),
            Self::Credits { receives, ring_units } => {
                RawControl { count: receives.into(), key: ring_units.into(), ..bare(kind::CREDITS) }
            }
            Self::RingOffer(offer) => {
                RawControl::new(kind::RING_OFFER, offer.start, offer.bytes, offer.checksum_key)
            }
            Self::Atomic(at, Atomic::FetchAdd(add)) => {
                RawControl::new(kind::FETCH_ADD, at, add, None)
            }
            Self::Atomic(at, Atomic::CompareSwap { compare, swap }) => {
                RawControl::new(kind::COMPARE_SWAP, at, compare, Some(swap))
            }
            Self::AtomicReply(old) => {
                RawControl::new(kind::ATOMIC_REPLY, Remote::default(), 0, old)
            }
        };
        transmute!(raw)
    }

    pub fn decode(bytes: [u8; CONTROL_BYTES]) -> Result<Self, WireError> {
        let raw: RawControl = transmute!(bytes);
        let at = Remote { address: raw.address.get(), key: raw.key.get() };
        let (first, second) = (raw.first.get(), raw.second.get());
        let optional = (raw.present != 0).then_some(second);
        Ok(match raw.kind {
            kind::GREETING => Self::Greeting,
            kind::GOODBYE => Self::Goodbye,
            kind::CREDITS => Self::Credits { receives: raw.count.get(), ring_units: at.key },
            kind::RING_OFFER => {
                Self::RingOffer(RingOffer { start: at, bytes: first, checksum_key: optional })
            }
            kind::FETCH_ADD => Self::Atomic(at, Atomic::FetchAdd(first)),
            kind::COMPARE_SWAP => {
                Self::Atomic(at, Atomic::CompareSwap { compare: first, swap: second })
            }
            kind::ATOMIC_REPLY => Self::AtomicReply(optional),
            _ => return Err(WireError::Bad("control frame")),
        })
    }
}

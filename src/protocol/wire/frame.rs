//! What travels on a queue pair: a four-byte header, then a message, several coalesced
//! messages, a piece of a message or a control message.
//!
//! In every buffer the payload starts at [`PAYLOAD_OFFSET`], since Open MPI reads its headers as
//! aligned structures. A SEND starts with the header, just before that.

use std::ops::Range;
use zerocopy::transmute;

use super::{Atomic, Bytes, Remote, WireError};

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
    (PAYLOAD_OFFSET + payload_bytes + HEADER_BYTES).next_multiple_of(CACHE_LINE_BYTES)
}

/// Credits that are piggybacked on a frame: a count, and a bit for its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credits(u8);

impl Credits {
    pub const NONE: Self = Self(0);
    pub const MAX: usize = 63;
    const RING_UNITS: u8 = 0x40;

    pub fn receives(count: usize) -> Self {
        Self(count as u8)
    }

    pub fn ring_units(count: usize) -> Self {
        Self(count as u8 | Self::RING_UNITS)
    }

    /// Receives, then ring units.
    pub fn counts(self) -> (usize, usize) {
        let count = usize::from(self.0) & Self::MAX;
        if self.0 & Self::RING_UNITS == 0 { (count, 0) } else { (0, count) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Counts the frames of one role, whether sent or written to a ring.
    pub sequence: u16,
    pub tag: u8,
    pub credits: Credits,
}

/// Set in a header's last byte, so that a header can end a ring record.
const PRESENT: u8 = 0x80;

impl Header {
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        let [low, high] = self.sequence.to_le_bytes();
        [low, high, self.tag, self.credits.0 | PRESENT]
    }

    pub fn decode([low, high, tag, last]: [u8; HEADER_BYTES]) -> Self {
        Self { sequence: u16::from_le_bytes([low, high]), tag, credits: Credits(last & !PRESENT) }
    }

    /// Writes the header in front of the payload in `memory`, and returns what to send.
    pub fn seal(self, memory: &mut (impl Bytes + ?Sized), payload_bytes: usize) -> Range<usize> {
        memory.write(HEADER_OFFSET, &self.encode());
        HEADER_OFFSET..PAYLOAD_OFFSET + payload_bytes
    }
}

/// The first payload byte of a frame with [`OWN_TAG`].
pub mod kind {
    pub const COALESCED: u8 = 1;
    pub const READY_TO_RECEIVE: u8 = 2;
    pub const CREDITS: u8 = 3;
    pub const RING_OFFER: u8 = 4;
    pub const DISCONNECT: u8 = 5;
    pub const FETCH_ADD: u8 = 6;
    pub const COMPARE_SWAP: u8 = 7;
    pub const ATOMIC_REPLY: u8 = 8;
    pub const EVICT: u8 = 9;
    pub const MORE_RECEIVES: u8 = 10;
    pub const PIECE: u8 = 11;
}

/// A ring that the receiver has set aside for one sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingOffer {
    pub start: Remote,
    pub bytes: u64,
    /// Whether the receiver's device may place bytes out of order.
    pub has_checksum: bool,
}

/// A frame that the transport consumes itself. It is always a SEND, and is outside the sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// The first frame on iWARP, where the passive side may not send before it has received.
    ReadyToReceive,
    /// Receives, and ring units.
    Credits(u16, u32),
    /// A per-peer queue has grown by this many.
    MoreReceives(u16),
    RingOffer(RingOffer),
    /// The sender wants the queue pair closed, and nothing is wrong. With its count.
    Evict(u16),
    /// The sender has finalized, and all that it sent on this queue pair came before this.
    Disconnect,
    /// With its number, by which the target knows one that is sent again.
    Atomic(Remote, Atomic, u16),
    /// The old value, or nothing if the target refused.
    AtomicReply(Option<u64>),
}

/// Four words: the kind with a number and a key above it, an address, and two operands.
impl Control {
    pub fn encode(self) -> [u8; CONTROL_BYTES] {
        use {Atomic::*, kind::*};
        let none = Remote::default();
        let (kind, at, first, second) = match self {
            Self::ReadyToReceive => (READY_TO_RECEIVE, none, 0, 0),
            Self::Disconnect => (DISCONNECT, none, 0, 0),
            Self::Evict(count) => (EVICT, none, count.into(), 0),
            Self::MoreReceives(receives) => (MORE_RECEIVES, none, receives.into(), 0),
            Self::Credits(receives, ring_units) => (CREDITS, none, receives as _, ring_units as _),
            Self::RingOffer(it) => (RING_OFFER, it.start, it.bytes, it.has_checksum.into()),
            Self::Atomic(at, FetchAdd(addend), _) => (FETCH_ADD, at, addend, 0),
            Self::Atomic(at, CompareSwap { compare, swap }, _) => (COMPARE_SWAP, at, compare, swap),
            Self::AtomicReply(old) => (ATOMIC_REPLY, none, old.unwrap_or(0), old.is_some().into()),
        };
        let number = if let Self::Atomic(.., number) = self { number } else { 0 };
        let head = u64::from(at.key) << 32 | u64::from(number) << 16 | u64::from(kind);
        transmute!([head, at.address, first, second].map(u64::to_le))
    }

    pub fn decode(bytes: [u8; CONTROL_BYTES]) -> Result<Self, WireError> {
        use {Atomic::*, kind::*};
        let words: [u64; 4] = transmute!(bytes);
        let [head, address, first, second] = words.map(u64::from_le);
        let (at, has_checksum) = (Remote { address, key: (head >> 32) as u32 }, second != 0);
        let number = (head >> 16) as u16;
        Ok(match head as u8 {
            READY_TO_RECEIVE => Self::ReadyToReceive,
            DISCONNECT => Self::Disconnect,
            EVICT => Self::Evict(first as u16),
            MORE_RECEIVES => Self::MoreReceives(first as u16),
            CREDITS => Self::Credits(first as u16, second as u32),
            RING_OFFER => Self::RingOffer(RingOffer { start: at, bytes: first, has_checksum }),
            FETCH_ADD => Self::Atomic(at, FetchAdd(first), number),
            COMPARE_SWAP => Self::Atomic(at, CompareSwap { compare: first, swap: second }, number),
            ATOMIC_REPLY => Self::AtomicReply((second != 0).then_some(first)),
            _ => return Err(WireError::Bad("control frame")),
        })
    }
}

/// What a SEND has brought.
pub enum Received {
    /// With the place of its payload.
    Frame(Header, Range<usize>),
    Control(Control),
}

impl Received {
    /// Reads the `bytes` that were received at [`HEADER_OFFSET`].
    #[inline(always)]
    pub fn parse(memory: &impl Bytes, room_bytes: usize, bytes: usize) -> Result<Self, WireError> {
        let payload_bytes =
            bytes.checked_sub(HEADER_BYTES).filter(|_| HEADER_OFFSET + bytes <= room_bytes);
        let payload_bytes = payload_bytes.ok_or(WireError::Bad("frame length"))?;
        let header = Header::decode(memory.array(HEADER_OFFSET));
        if (header.tag, payload_bytes) == (OWN_TAG, CONTROL_BYTES)
            && !matches!(memory.array(PAYLOAD_OFFSET), [kind::COALESCED | kind::PIECE])
        {
            return Control::decode(memory.array(PAYLOAD_OFFSET)).map(Self::Control);
        }
        Ok(Self::Frame(header, PAYLOAD_OFFSET..PAYLOAD_OFFSET + payload_bytes))
    }
}

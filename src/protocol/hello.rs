//! One step of the handshake, in the 56 bytes that every connection method carries.

use static_assertions::const_assert_eq;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes, transmute};

use super::card::{Name, check_version};
use super::config::MAX_QUEUE_DEPTH;
use super::fabric::{HANDSHAKE_BYTES, HandshakeBytes, Remote};
use super::fault::WireError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub enum Step {
    Request = 1,
    Accept,
    Confirm,
    /// Refuses a request because another connection is taking its place.
    Crossed,
    /// Refuses a request for want of resources that may come free.
    Full,
    /// Refuses a request because the process is finalizing.
    Closing,
    /// The sender's queue pair is gone.
    HangUp,
    /// Refuses a request that is past one of the sender's limits.
    AtLimit,
}

/// [`Hello::lane`] for the queue pair that carries puts, gets and atomics.
pub const TRANSFER_LANE: u8 = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Hello {
    pub version: u8,
    pub step: Step,
    /// An index into `receive_queues`, or [`TRANSFER_LANE`].
    pub lane: u8,
    /// The token on the addressee's card. Only a request has its upper half.
    pub token: U64,
    pub job: U32,
    pub rank: U32,
    /// The lower half of the sender's token, which tells a restarted transport from the old one.
    pub incarnation: U32,
    /// Counts the sender's queue pairs from 1, so that a later attempt outranks an earlier one.
    pub serial: U32,
    /// The serial of the addressee's queue pair, or 0 if that is not known.
    pub answers: U32,
    pub offer: Offer,
}
const_assert_eq!(size_of::<Hello>(), HANDSHAKE_BYTES);
const_assert_eq!(memoffset::offset_of!(Hello, version), 0);

/// What a request or an accept says of the sender's queue pair.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Offer {
    pub number: U32,
    /// A word that the peer may read and write, for flushes, fences and probes.
    pub beacon_address: U64,
    pub beacon_key: U32,
    /// The depth of a per-peer queue, or 0 for a shared one.
    pub credits: U16,
    /// A per-peer queue's extra buffers for credit updates.
    pub reserve: U16,
    pub mtu_log2: u8,
    pub max_request_log2: u8,
    pub read_depth: u8,
    /// Whether a transfer lane has receives, for software atomics or a greeting.
    pub served: bool,
    pub unused: u8,
}

impl Offer {
    pub fn beacon(&self) -> Remote {
        Remote { address: self.beacon_address.get(), key: self.beacon_key.get() }
    }

    fn is_sound(&self) -> bool {
        (8..=12).contains(&self.mtu_log2)
            && (8..=31).contains(&self.max_request_log2)
            && self.read_depth > 0
            && usize::from(self.credits.get()) <= MAX_QUEUE_DEPTH
            && (self.credits == 0) == (self.reserve == 0)
    }
}

impl Hello {
    pub fn from(&self) -> Name {
        Name { job: self.job.get(), rank: self.rank.get() }
    }

    pub fn encode(self) -> HandshakeBytes {
        transmute!(self)
    }

    pub fn decode(bytes: &HandshakeBytes) -> Result<Self, WireError> {
        const BAD: WireError = WireError::Bad("handshake");
        check_version(bytes)?;
        let hello = Self::try_read_from_bytes(bytes).map_err(|_| BAD)?;
        let offers = matches!(hello.step, Step::Request | Step::Accept);
        if offers && !(hello.offer.is_sound() && hello.serial != 0) {
            return Err(BAD);
        }
        Ok(hello)
    }
}

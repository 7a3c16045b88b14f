//! One step of the handshake, in the 56 bytes of private data that every connection method carries.

use static_assertions::const_assert_eq;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes, TryFromBytes, transmute};

use super::{Remote, VERSION, WireError, check_version, modex::Name};

/// The most buffers in one receive queue: it keeps frames in flight within a 16-bit sequence.
pub const MAX_QUEUE_DEPTH: usize = 32768;
/// What rdma_cm carries on every kind of link.
pub const PRIVATE_DATA_BYTES: usize = 56;

pub type PrivateData = [u8; PRIVATE_DATA_BYTES];

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum CmKind {
    Request = 1,
    Reply,
    ReadyToUse,
    /// Rejects a request because another connection is taking its place.
    Crossed,
    /// Rejects a request for want of resources that may come free.
    Full,
    /// Rejects a request because the process is finalizing.
    Closing,
    /// The sender's queue pair is gone. As a rejection, the sender has given the requester up.
    Disconnect,
    /// Rejects a request that is past one of the sender's limits.
    AtLimit,
    /// Rejects a request until another connection has been closed to make room for it.
    Evicting,
    /// Answers a request that only tests a route.
    Reachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CmMessage {
    pub version: u8,
    pub kind: CmKind,
    /// As `Role::encode` has it.
    pub role: u8,
    /// The token on the addressee's modex entry. Only a request has its upper half.
    pub token: U64,
    pub job: U32,
    pub rank: U32,
    /// The lower half of the sender's token, which tells a restarted transport from the old one.
    pub incarnation: U32,
    /// Counts the sender's queue pairs from 1, so that a later attempt outranks an earlier one.
    pub serial: U32,
    /// The serial of the addressee's queue pair, or 0 if that is not known.
    pub answers: U32,
    pub qp: QpInfo,
}
const_assert_eq!(size_of::<CmMessage>(), PRIVATE_DATA_BYTES);
const_assert_eq!(memoffset::offset_of!(CmMessage, version), 0);

/// What a request or a reply says of the sender's queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct QpInfo {
    pub number: U32,
    /// Where its count is.
    pub line_address: U64,
    pub line_key: U32,
    /// The depth of a per-peer queue, or 0 for a shared one.
    pub credits: U16,
    /// A per-peer queue's extra buffers for credit updates.
    pub reserve: U16,
    /// As `size_codes` has them.
    pub sizes: u8,
    /// Whether the last queue pair in its role broke.
    pub is_recovery: bool,
    pub read_depth: u8,
    /// Where the count starts: at what its predecessors in the role had when they stopped.
    pub count: U16,
}

impl QpInfo {
    pub fn line(&self) -> Remote {
        Remote { address: self.line_address.get(), key: self.line_key.get() }
    }

    /// The logarithms of the MTU, which is from 256, and of the longest request.
    pub fn size_codes(mtu_bytes: u16, max_request_bytes: u64) -> u8 {
        ((mtu_bytes.ilog2() - 8) << 5 | max_request_bytes.ilog2().min(31)) as u8
    }

    pub fn mtu_bytes(&self) -> u32 {
        256 << (self.sizes >> 5)
    }

    pub fn max_request_bytes(&self) -> u32 {
        1 << (self.sizes & 31)
    }

    fn is_sound(&self) -> bool {
        self.mtu_bytes() <= 4096
            && self.max_request_bytes() >= 256
            && self.read_depth > 0
            && usize::from(self.credits.get()) <= MAX_QUEUE_DEPTH
            && (self.credits == 0) == (self.reserve == 0)
    }
}

impl CmMessage {
    /// A process's request to itself, for no queue pair.
    pub fn new(Name { job, rank }: Name, token: u64) -> Self {
        let [job, rank, incarnation] = [job, rank, token as u32].map(U32::new);
        let (version, kind, token) = (VERSION, CmKind::Request, token.into());
        let (serial, answers, qp) = Default::default();
        Self { version, kind, role: 0, token, job, rank, incarnation, serial, answers, qp }
    }

    #[must_use]
    pub fn in_answer_to(self, step: &Self) -> Self {
        let token = u64::from(step.incarnation.get()).into();
        Self { role: step.role, token, answers: step.serial, ..self }
    }

    /// Whether it is for the start of a process that has this token.
    pub fn is_for(&self, token: u64) -> bool {
        let difference = self.token.get() ^ token;
        if self.kind == CmKind::Request { difference == 0 } else { difference as u32 == 0 }
    }

    /// Far from that of any other queue pair, whose late packets then mean nothing to this one.
    pub fn first_psn(&self) -> u32 {
        self.incarnation.get().wrapping_add(self.serial.get()).wrapping_mul(0x9e37_79b9) >> 8
    }

    pub fn from(&self) -> Name {
        Name { job: self.job.get(), rank: self.rank.get() }
    }

    pub fn encode(self) -> PrivateData {
        transmute!(self)
    }

    pub fn decode(bytes: &PrivateData) -> Result<Self, WireError> {
        const BAD: WireError = WireError::Bad("handshake");
        check_version(bytes)?;
        let message = Self::try_read_from_bytes(bytes).map_err(|_| BAD)?;
        let has_qp = matches!(message.kind, CmKind::Request | CmKind::Reply);
        let is_sound = !has_qp || (message.qp.is_sound() && message.serial != 0);
        is_sound.then_some(message).ok_or(BAD)
    }
}

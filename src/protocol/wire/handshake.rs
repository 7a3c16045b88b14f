//! One step of the handshake, in the 56 bytes of private data that every connection method carries.

use static_assertions::const_assert_eq;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes, TryFromBytes, transmute};

use super::{Remote, VERSION, WireError, check_version, modex::Name};
use crate::protocol::config::MAX_QUEUE_DEPTH;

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
    /// The sender's queue pair is gone.
    Disconnect,
    /// Rejects a request that is past one of the sender's limits.
    AtLimit,
}

/// [`CmMessage::role`] for the queue pair that carries puts, gets and atomics.
pub const RMA_ROLE: u8 = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CmMessage {
    pub version: u8,
    pub kind: CmKind,
    /// An index into `receive_queues`, or [`RMA_ROLE`].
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
    /// A word that the peer may read and write, for requests that carry no data.
    pub scratch_address: U64,
    pub scratch_key: U32,
    /// The depth of a per-peer queue, or 0 for a shared one.
    pub credits: U16,
    /// A per-peer queue's extra buffers for credit updates.
    pub reserve: U16,
    pub mtu_log2: u8,
    pub max_request_log2: u8,
    pub read_depth: u8,
    /// Whether an RMA queue pair has receives, for software atomics or a ready-to-receive message.
    pub has_receives: bool,
    pub unused: u8,
}

impl QpInfo {
    pub fn scratch(&self) -> Remote {
        Remote { address: self.scratch_address.get(), key: self.scratch_key.get() }
    }

    fn is_sound(&self) -> bool {
        (8..=12).contains(&self.mtu_log2)
            && (8..=31).contains(&self.max_request_log2)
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

//! The vocabulary of verbs: queue pair settings, work requests and completions.

use crate::Access;

/// A port's address on the wire.
pub type Lid = u16;

/// Room for a global route header, which precedes a datagram in its receive buffer.
pub const GRH_BYTES: u32 = 40;

/// The `rnr_retry` with which a send waits for a receive however long it takes.
pub const RNR_RETRY_FOREVER: u8 = 7;

/// A queue pair's number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpId(pub u32);

/// Names a completion queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CqId(pub u32);

/// Names a shared receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SrqId(pub u32);

/// A queue pair's transport service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Service {
    /// Reliable connected.
    #[default]
    Reliable,
    /// Unreliable datagram.
    Datagram,
}

/// What a queue pair is created with. It is granted exactly this.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpSpec {
    /// Its transport service.
    pub service: Service,
    /// Its protection domain: any number, shared with the regions that it may use.
    pub domain: u32,
    /// Where its sends complete.
    pub send_cq: CqId,
    /// Where its receives complete.
    pub receive_cq: CqId,
    /// Where its receives come from, if not from a queue of its own.
    pub srq: Option<SrqId>,
    /// Slots in its send queue. A slot is free once its own or a later completion is polled.
    pub send_depth: u32,
    /// Slots in its own receive queue.
    pub receive_depth: u32,
    /// The longest gather list.
    pub send_sges: u32,
    /// The longest scatter list.
    pub receive_sges: u32,
    /// The longest inline payload.
    pub inline_bytes: u32,
}

/// A queue pair's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    /// As created.
    Reset,
    /// Takes receives.
    Init,
    /// Answers requests.
    ReadyToReceive,
    /// Takes sends.
    ReadyToSend,
    /// Flushes whatever it is given.
    Error,
}

/// What `ibv_modify_qp` sets.
#[derive(Clone, Copy, Debug)]
pub struct QpAttributes {
    /// Its port, counted from zero. The port's LID is the device's plus this.
    pub port_index: u8,
    /// Its partition, which must be its peer's.
    pub pkey: u16,
    /// The key that datagrams for it must carry.
    pub qkey: u32,
    /// What its peer may do.
    pub access: Access,
    /// Its peer's port.
    pub remote_lid: Lid,
    /// Its peer.
    pub remote_qp: QpId,
    /// The path MTU, which must be its peer's.
    pub mtu_bytes: u16,
    /// The number of its first packet.
    pub send_psn: u32,
    /// The number of its peer's first packet.
    pub receive_psn: u32,
    /// Reads and atomics that it keeps in flight; more wait their turn.
    pub max_reads: u8,
    /// Reads and atomics that its peer may keep in flight.
    pub max_remote_reads: u8,
    /// One try lasts 4.096 µs × 2^`timeout`; zero means for ever.
    pub timeout: u8,
    /// Tries after the first.
    pub retry_count: u8,
    /// Milliseconds that a send waits for a receive, or [`RNR_RETRY_FOREVER`].
    pub rnr_retry: u8,
    /// Whether this side accepted the connection, which matters to iWARP.
    pub passive: bool,
}

impl Default for QpAttributes {
    fn default() -> Self {
        Self {
            port_index: 0,
            pkey: 0xffff,
            qkey: 0,
            access: Access::ALL,
            remote_lid: 0,
            remote_qp: QpId(0),
            mtu_bytes: 4096,
            send_psn: 0,
            receive_psn: 0,
            max_reads: 16,
            max_remote_reads: 16,
            timeout: 14,
            retry_count: 7,
            rnr_retry: RNR_RETRY_FOREVER,
            passive: false,
        }
    }
}

/// A piece of registered memory, laid out as `ibv_sge`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// Its first byte.
    pub address: u64,
    /// Its length in bytes, never zero.
    pub length: u32,
    /// Its region's key.
    pub key: u32,
}

/// A place in the peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// Its first byte.
    pub address: u64,
    /// Its region's key.
    pub key: u32,
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    /// The port.
    pub lid: Lid,
    /// The queue pair.
    pub qp: QpId,
    /// That queue pair's key.
    pub qkey: u32,
}

/// An operation on an aligned 64-bit word in host order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Adds, wrapping.
    FetchAdd(u64),
    /// Replaces the word if it has the expected value.
    CompareSwap {
        /// The value to find.
        expected: u64,
        /// The value to leave.
        new: u64,
    },
}

/// What a send request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Fills the peer's next receive.
    Send,
    /// Fills the peer's next receive, and puts a word in its completion. iWARP lacks this.
    SendWithImmediate(u32),
    /// Fills a datagram queue pair's next receive, if it has one.
    SendTo(Destination),
    /// RDMA write. One of no bytes needs no valid key.
    Write(Remote),
    /// RDMA read.
    Read(Remote),
    /// An atomic, which fetches the old value into 8 local bytes.
    Atomic(Remote, Atomic),
}

/// A send request's local bytes.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// Pieces that are copied during the post.
    Inline(&'a [&'a [u8]]),
    /// Pieces that belong to the device until the request completes.
    Registered(&'a [Sge]),
}

/// A work request for a send queue.
#[derive(Clone, Copy, Debug)]
pub struct SendRequest<'a> {
    /// Returned in its completion.
    pub id: u64,
    /// What it does.
    pub operation: Operation,
    /// Its local bytes.
    pub payload: Payload<'a>,
    /// Whether success makes a completion. Failure always does.
    pub signaled: bool,
    /// Whether it wakes a receiver that waits only for solicited completions.
    pub solicited: bool,
    /// Whether it waits for earlier reads and atomics. Otherwise it may pass them.
    pub fenced: bool,
}

impl<'a> SendRequest<'a> {
    /// A signaled request with no other flag.
    pub fn new(id: u64, operation: Operation, payload: Payload<'a>) -> Self {
        Self { id, operation, payload, signaled: true, solicited: false, fenced: false }
    }
}

/// How a work request ended, numbered as `ibv_wc_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    /// It worked.
    Success = 0,
    /// The message was longer than this receive.
    LocalLength = 1,
    /// A local key, range or right was wrong.
    LocalProtection = 4,
    /// The queue pair was in the error state.
    Flushed = 5,
    /// The peer found the request malformed or too long.
    RemoteInvalidRequest = 9,
    /// A remote key, range or right was wrong.
    RemoteAccess = 10,
    /// The peer's receive was unusable.
    RemoteOperation = 11,
    /// The peer did not answer.
    RetryExceeded = 12,
    /// The peer posted no receive.
    RnrRetryExceeded = 13,
}

/// What completed, numbered as `ibv_wc_opcode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Opcode {
    /// A send.
    Send = 0,
    /// An RDMA write.
    Write = 1,
    /// An RDMA read.
    Read = 2,
    /// A compare-and-swap.
    CompareSwap = 3,
    /// A fetch-and-add.
    FetchAdd = 4,
    /// A receive.
    Receive = 128,
}

/// A completion. After a failure only `id`, `status` and `qp` mean anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The work request's `id`.
    pub id: u64,
    /// How it ended.
    pub status: Status,
    /// Its queue pair.
    pub qp: QpId,
    /// What it was; `None` after a failure.
    pub opcode: Option<Opcode>,
    /// Bytes received or fetched, with [`GRH_BYTES`] for a datagram.
    pub length: u32,
    /// The port that a received message came from.
    pub source_lid: Lid,
    /// The queue pair that a received message came from.
    pub source_qp: QpId,
    /// The word that came with a received message.
    pub immediate: Option<u32>,
}

impl Completion {
    pub(crate) fn bare(id: u64, qp: QpId, status: Status) -> Self {
        Self {
            id,
            status,
            qp,
            opcode: None,
            length: 0,
            source_lid: 0,
            source_qp: QpId(0),
            immediate: None,
        }
    }
}

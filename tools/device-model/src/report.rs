//! What a device tells its owner: refusals, broken rules, events and counts.

use std::fmt;

use crate::{CqId, QpId, SrqId};

/// A broken rule of verbs: a fault in the program, even if some device would forgive it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    /// A queue or region was named that does not exist.
    UnknownHandle,
    /// A queue was destroyed while a queue pair used it.
    StillInUse,
    /// A region allows remote writes or atomics but not local writes.
    RemoteWriteWithoutLocalWrite,
    /// A queue pair skipped a state, or was given attributes out of range.
    BadTransition(QpId),
    /// The send queue was full, counting requests that no polled completion covers.
    SendQueueOverflow(QpId),
    /// A receive queue was full.
    ReceiveQueueOverflow,
    /// A completion found its queue full, and was lost.
    CqOverrun(CqId),
    /// A send was posted before the queue pair was ready to send.
    SendBeforeReady(QpId),
    /// A receive was posted in the reset state, or to a queue pair with a shared queue.
    ReceiveNotAccepted(QpId),
    /// A list had an empty entry, which some devices take for 2 GiB.
    ZeroLengthSge,
    /// A list was longer than its queue was created for.
    TooManySges,
    /// Inline data was longer than granted, or was given to a read or an atomic.
    BadInline(QpId),
    /// A message was longer than the device's limit, or a datagram than the MTU.
    MessageTooLong(QpId),
    /// The device or the queue pair's service lacks the operation.
    UnsupportedOperation(QpId),
    /// An atomic was not on 8 aligned bytes.
    MalformedAtomic(QpId),
    /// A local buffer was not registered with the rights that its use needs.
    BadLocalBuffer(QpId),
    /// A buffer changed between its post and its completion.
    BufferChanged(QpId),
    /// More reads and atomics were in flight than the queue pair allows.
    TooManyReads(QpId),
    /// The two ends of a connection have different MTUs.
    UnequalMtu(QpId),
    /// The two ends of a connection are in different partitions.
    UnequalPkey(QpId),
    /// The passive side of an iWARP connection sent before it had received.
    PassiveSentFirst(QpId),
}

/// Why a verb failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The device lacks the capability.
    Unsupported,
    /// A size is beyond the device's limit.
    TooLarge,
    /// The device has run out of queue pairs, regions or registered bytes.
    Exhausted,
    /// The caller broke a rule. The device also keeps it for `take_violations`.
    Violation(Violation),
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unsupported => formatter.write_str("the device lacks this capability"),
            Self::TooLarge => formatter.write_str("a size is beyond the device's limit"),
            Self::Exhausted => formatter.write_str("the device has run out of resources"),
            Self::Violation(rule) => write!(formatter, "a rule of verbs was broken: {rule:?}"),
        }
    }
}

impl std::error::Error for Error {}

/// A completion notice or an asynchronous event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// An armed completion queue got a completion.
    Completion(CqId),
    /// A completion queue overran.
    CqError(CqId),
    /// A queue pair failed with no completion to say why.
    QpFatal(QpId),
    /// A queue pair failed because its peer used a wrong key, range or right.
    QpAccessError(QpId),
    /// A queue pair in the error state will take nothing more from its shared queue.
    LastWqeReached(QpId),
    /// A shared queue fell below its armed limit.
    SrqLimitReached(SrqId),
}

/// The work that a device has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Requests posted to send queues.
    pub work_requests: u64,
    /// Those that were sends.
    pub sends: u64,
    /// Those that were writes.
    pub writes: u64,
    /// Those that were reads.
    pub reads: u64,
    /// Those that were atomics.
    pub atomics: u64,
    /// Those that were inline.
    pub inline_requests: u64,
    /// The bytes of all of them.
    pub bytes: u64,
    /// Completions of send requests.
    pub send_completions: u64,
    /// Completions of receives.
    pub receive_completions: u64,
    /// Sends that found no receive.
    pub receiver_not_ready: u64,
    /// Queue pairs created.
    pub qps_created: u64,
    /// Regions registered.
    pub registrations: u64,
    /// Bytes registered now.
    pub registered_bytes: u64,
    /// The most bytes registered at once.
    pub peak_registered_bytes: u64,
}

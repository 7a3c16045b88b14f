//! What the transport needs from a device. Verbs implements it, and so does the simulation.
//!
//! The methods of [`Fabric`] may block, and only the helper thread calls them, without the lock.
//! Those of the handles that it makes never block. Handles free themselves when dropped, in any
//! order, except that the transport keeps a buffer for as long as a queue may still touch it.

use std::ops::Range;

pub use super::wire::{Atomic, PRIVATE_DATA_BYTES, PrivateData, Remote, modex::MAX_RAILS};
use super::wire::{Bytes, modex::Method};
use super::{DeviceError, DeviceResult, Fault, Port, Status};

/// A set of RDMA ports, with the means to connect them to other processes' ports.
pub trait Fabric: Sized {
    type Host: Host;
    type Buffer: Buffer;
    type Memory: Memory;
    type Cq: Cq;
    type Srq: ReceiveQueue<Self::Buffer> + Clone;
    /// A reliable connected queue pair. It is destroyed with its last clone and its connection.
    type QueuePair: QueuePair<Self>;
    /// What the connection method keeps for a queue pair.
    type Connection;
    /// Where a step of a handshake came from. Dropping one rejects a request.
    type ReplyTo;

    /// The usable ports, best first: at least one, at most [`MAX_RAILS`], and never changing.
    fn rails(&self) -> &[Capabilities];

    fn host(&self) -> Self::Host;

    /// Whether a rail that is not lost has its link now.
    fn is_port_active(&mut self, rail: usize) -> bool;

    /// Lets go of a rail that is lost, once every handle that was made on it has been dropped.
    fn release_rail(&mut self, rail: usize);

    /// Registers one slab and cuts it into `count` zeroed buffers of `bytes` each. `bytes` is a
    /// multiple of 64, and so is every buffer's address.
    fn allocate(
        &mut self,
        rail: usize,
        count: usize,
        bytes: usize,
        access: Access,
    ) -> DeviceResult<Vec<Self::Buffer>>;

    /// Creates one of a rail's completion queues, before any queue pair that uses it.
    fn create_cq(&mut self, rail: usize, kind: CqKind, entries: usize) -> DeviceResult<Self::Cq>;

    fn create_srq(&mut self, rail: usize, depth: usize) -> DeviceResult<Self::Srq>;

    /// Its sends complete on [`CqKind::Main`]. It gets receives only just before it is connected.
    fn create_qp(&mut self, it: QpSpec<Self>) -> DeviceResult<(Self::QueuePair, Self::Connection)>;

    /// Whether a connected queue pair places the bytes of an incoming write in ascending order.
    fn places_in_order(&self, connection: &Self::Connection) -> bool;

    /// Sends a request to `to`. The answer comes as an [`AsyncEvent`].
    fn connect(&mut self, it: &mut Self::Connection, to: &Port, step: &PrivateData)
    -> DeviceResult;

    /// Connects the passive side's queue pair to the requester's, and sends `reply`.
    fn accept(
        &mut self,
        connection: &mut Self::Connection,
        requester: Self::ReplyTo,
        attributes: &QpAttributes,
        reply: &PrivateData,
    ) -> DeviceResult;

    /// Connects the active side's queue pair once its request is accepted, and tells the other
    /// side: by sending `ready`, or in a way that raises [`AsyncEvent::Established`] there.
    fn establish(
        &mut self,
        connection: &mut Self::Connection,
        attributes: &QpAttributes,
        ready: &PrivateData,
    ) -> DeviceResult;

    /// How its handshake goes, which need not be as its port says.
    fn method_of(&self, connection: &Self::Connection) -> Method;

    /// Sends the last step of the handshake again, where the method can lose one.
    fn resend(&mut self, connection: &mut Self::Connection);

    /// Answers with `rejection` and no connection. It may be lost.
    fn reject(&mut self, to: Self::ReplyTo, rejection: &PrivateData);

    /// Stops a queue pair in any state, after which it touches no memory. Tells the other side as
    /// best it can: by sending `notice`, or in a way that raises [`AsyncEvent::Disconnected`] there.
    fn disconnect(&mut self, connection: &mut Self::Connection, notice: &PrivateData);

    /// The same for a peer that may not answer. On iWARP it resets the connection, since after an
    /// orderly close cxgb4 waits for the peer's TCP before it destroys the queue pair.
    fn abort(&mut self, connection: &mut Self::Connection, notice: &PrivateData);

    /// While they are muted, the service queues raise at most one more event each.
    fn mute_service(&mut self, is_muted: bool);

    /// The next connection or device event, if one is waiting.
    fn next_event(&mut self) -> Option<AsyncEvent<Self>>;
}

/// What the data path needs from the process that it runs in.
pub trait Host: Clone {
    /// Ends the helper thread's sleep, so that it calls `Transport::serve`.
    fn wake_helper(&self);

    /// The time since any fixed moment. It never goes back.
    fn now_ns(&self) -> u64;

    /// Runs an atomic operation with the CPU, for a peer, and returns the old value. `None` unless
    /// `at` is an aligned word of a live registration on `rail` that allows remote atomics.
    fn apply_atomic(&self, rail: usize, at: Remote, operation: Atomic) -> Option<u64>;
}

/// A piece of a slab that the transport has registered.
pub trait Buffer: Bytes {
    /// Where some of the bytes lie, for the layer above.
    type View;

    fn capacity(&self) -> usize;

    fn view(&self, range: Range<usize>) -> Self::View;

    /// How a peer names the first byte, for a buffer allocated with [`Access::Remote`].
    fn remote(&self) -> Remote;
}

/// A registered range of the application's memory.
pub trait Memory: Clone {
    /// Stores the result of a software atomic in the first 8 bytes.
    fn store(&self, value: u64);
}

/// The most completions that one poll takes.
pub const POLL_BATCH: usize = 32;
pub const POLL_FAILED: DeviceError = DeviceError { call: "ibv_poll_cq", errno: libc::EIO };

pub trait Cq {
    /// Takes up to [`POLL_BATCH`] completions, and says how many, unless the queue has failed.
    fn poll(&mut self) -> Option<usize>;

    /// One of those that the last poll took.
    fn completion(&self, index: usize) -> Completion;
}

pub trait ReceiveQueue<B> {
    /// Posts receives, each an identifier and a buffer to fill from `offset` to its end. After an
    /// error any part of them may have been posted.
    fn post_receives<'a>(
        &self,
        offset: usize,
        receives: impl Iterator<Item = (u64, &'a B)>,
    ) -> DeviceResult
    where
        B: 'a;
}

pub trait QueuePair<F: Fabric>: ReceiveQueue<F::Buffer> + Clone {
    /// The number that the peer addresses, and that completions carry.
    fn number(&self) -> u32;

    /// After an error the request may or may not have been posted. The device uses a buffer past this
    /// borrow, so the caller keeps it, unchanged, until the completion or the queue pair's end. A lapse
    /// could garble a frame but break no rule of Rust's, since no reference to the bytes exists.
    fn post(&self, request: WorkRequest<'_, F>) -> DeviceResult;

    /// Posts a request by the next [`post_chain`](Self::post_chain) at the latest, and in order. That must
    /// come before any other call on the queue pair.
    fn chain(&mut self, request: WorkRequest<'_, F>) -> DeviceResult;

    /// After an error any part of the chain may have been posted.
    fn post_chain(&mut self) -> DeviceResult;
}

/// What a port can do: what its device reported, less what its driver is known to get wrong.
#[derive(Clone, Debug)]
pub struct Capabilities {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub port: Port,
    pub max_inline_bytes: usize,
    /// The deepest send or receive queue of a queue pair.
    pub max_queue_depth: usize,
    /// The deepest shared receive queue, or 0 if the device has none.
    pub max_shared_depth: usize,
    /// The queue pairs that the device has for all the processes of the host.
    pub max_queue_pairs: usize,
    /// The largest completion queue.
    pub max_completions: usize,
    /// Reads and atomics in flight on one queue pair, in either direction. At least 1.
    pub read_depth: u8,
    /// Whether a send or a write can complete before an earlier read.
    pub overtakes_reads: bool,
    /// The longest single request.
    pub max_request_bytes: u64,
    /// Whether the device can serve and request 64-bit fetch-add and compare-swap.
    pub atomics: bool,
    /// Memory is pinned in whole pages of this size.
    pub page_bytes: usize,
}

/// Who may touch a slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The local device reads and writes it.
    Local,
    /// Peers also read and write it.
    Remote,
}

/// One of a rail's two completion queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CqKind {
    /// Polled by progress.
    Main,
    /// Receives that need an answer while the application computes: raises [`AsyncEvent::Service`].
    Service,
}

pub struct QpSpec<'a, F: Fabric> {
    pub rail: usize,
    /// Names the queue pair in events.
    pub context: u64,
    pub send_depth: usize,
    pub inline_bytes: usize,
    pub receives: Receives<'a, F>,
}

/// Where a queue pair finds its receives.
pub enum Receives<'a, F: Fabric> {
    /// In a shared queue. They complete on [`CqKind::Main`].
    Shared(&'a F::Srq),
    /// In its own queue, whose depth may be 0.
    Own { depth: usize, cq: CqKind },
}

/// What the two ends of a connection settled on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpAttributes {
    pub remote_number: u32,
    /// First packet sequence numbers, of 24 bits, for a method that does not choose its own.
    pub local_psn: u32,
    pub remote_psn: u32,
    pub mtu_bytes: u32,
    pub read_depth: u8,
}

/// A work request for a send queue.
pub struct WorkRequest<'a, F: Fabric> {
    pub id: u64,
    pub signaled: bool,
    pub operation: Operation,
    pub data: Data<'a, F>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    Write(Remote),
    Read(Remote),
    Atomic(Remote, Atomic),
}

/// The local side of a request. It is never empty, which drivers disagree about. What is inline is
/// copied by the post, and no longer than the queue pair's inline size.
pub enum Data<'a, F: Fabric> {
    Inline(&'a [u8]),
    Buffer(&'a F::Buffer, Range<usize>),
    Memory { memory: &'a F::Memory, range: Range<usize>, inline: bool },
}

impl<F: Fabric> Data<'_, F> {
    #[inline(always)]
    pub fn is_inline(&self) -> bool {
        matches!(self, Self::Inline(_) | Self::Memory { inline: true, .. })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub id: u64,
    /// The number of the local queue pair.
    pub queue_pair: u32,
    /// The bytes received, or why the request failed. The count means nothing for a send.
    pub result: Result<u32, Status>,
}

/// A connection or device event. A `context` may name a queue pair that is already gone.
pub enum AsyncEvent<F: Fabric> {
    /// A step of a handshake, zero-padded or cut to size. A request always has `reply_to`.
    Handshake { rail: usize, reply_to: Option<F::ReplyTo>, data: PrivateData },
    /// The active side has confirmed the connection that this queue pair accepted.
    Established { context: u64 },
    /// The other side closed the connection, or its process ended.
    Disconnected { context: u64 },
    /// The queue pair could not be connected, or the device has given up on it.
    Broken { context: u64, fault: Fault },
    /// A stopped queue pair will take nothing more from its shared queue.
    LastWqeReached { context: u64 },
    /// A service queue has completions. The next one to arrive raises this again.
    Service { rail: usize },
    /// The port may have gone down or come up.
    PortChanged { rail: usize },
    /// The rail will never work again.
    RailLost { rail: usize, fault: Fault },
}

//! What the transport needs from a device. Verbs implements it, and so does the simulation.
//!
//! No method blocks. Handles free themselves when dropped, in any order, except that the transport
//! keeps a buffer for as long as a queue may still touch it.

use std::ops::Range;

use super::card::Port;
use super::fault::{DeviceError, Fault, Status};

/// The most ports that one process uses. A rail is one of them, named by its index.
pub const MAX_RAILS: usize = 4;

/// The private data that rdma_cm carries on every kind of link.
pub const HANDSHAKE_BYTES: usize = 56;

/// One step of a handshake, opaque to the fabric.
pub type HandshakeBytes = [u8; HANDSHAKE_BYTES];

/// A set of RDMA ports, with the means to connect them to other processes' ports.
pub trait Fabric: Sized {
    /// A piece of a registered slab.
    type Buffer: Buffer;
    /// A registered range of the application's memory.
    type Memory: Clone;
    /// A reliable connected queue pair, with whatever its connection method keeps for it.
    type QueuePair;
    /// A shared receive queue.
    type SharedQueue;
    /// The sender of a handshake step. Dropping one refuses it.
    type Caller;

    /// The usable ports, best first: at least one, at most [`MAX_RAILS`], and never changing.
    fn rails(&self) -> &[Capabilities];

    /// Registers one slab and cuts it into `count` zeroed buffers of `bytes` each. `bytes` is a
    /// multiple of 64, and so is every buffer's address.
    fn allocate(
        &mut self,
        rail: usize,
        count: usize,
        bytes: usize,
        access: Access,
    ) -> Result<Vec<Self::Buffer>, DeviceError>;

    /// Creates one of a rail's completion queues, before any queue pair that uses it.
    fn open_channel(
        &mut self,
        rail: usize,
        channel: Channel,
        entries: usize,
    ) -> Result<(), DeviceError>;

    fn create_shared_queue(
        &mut self,
        rail: usize,
        depth: usize,
    ) -> Result<Self::SharedQueue, DeviceError>;

    /// Creates a queue pair that can take receives at once. Its sends complete on
    /// [`Channel::Main`].
    fn create_queue_pair(
        &mut self,
        spec: QueuePairSpec<'_, Self>,
    ) -> Result<Self::QueuePair, DeviceError>;

    /// The number that the queue pair's peer addresses, and that its completions carry.
    fn number(&self, queue_pair: &Self::QueuePair) -> u32;

    /// Whether a connected queue pair places the bytes of an incoming write in ascending order.
    fn places_in_order(&self, queue_pair: &Self::QueuePair) -> bool;

    /// Adds a request to the list that [`submit`](Self::submit) hands to the device. The fabric
    /// submits early when the list is full or when the request is [`Data::Inline`]. The transport
    /// submits before it turns to another queue pair. After an error the list is empty, and any
    /// part of it may have been posted.
    fn post(
        &mut self,
        queue_pair: &Self::QueuePair,
        request: Request<'_, Self>,
    ) -> Result<(), DeviceError>;

    /// Hands over the listed requests, if there are any.
    fn submit(&mut self, queue_pair: &Self::QueuePair) -> Result<(), DeviceError>;

    /// Posts receives, each an identifier and a buffer to fill from `offset` to its end.
    fn post_receives<'a>(
        &mut self,
        target: Receiver<'_, Self>,
        offset: usize,
        receives: impl Iterator<Item = (u64, &'a Self::Buffer)>,
    ) -> Result<(), DeviceError>
    where
        Self::Buffer: 'a;

    /// Takes a bounded number of completions off an open channel, and says how many. They can be
    /// read with [`completion`](Self::completion) until the next call.
    fn poll(&mut self, rail: usize, channel: Channel) -> Result<usize, DeviceError>;

    fn completion(&self, index: usize) -> Completion;

    /// Starts to connect, by sending `request` to `to`. The answer comes as a [`Signal`].
    fn dial(
        &mut self,
        queue_pair: &mut Self::QueuePair,
        to: &Port,
        request: &HandshakeBytes,
    ) -> Result<(), DeviceError>;

    /// Connects the passive side's queue pair to the caller's, and sends `accept`.
    fn answer(
        &mut self,
        queue_pair: &mut Self::QueuePair,
        caller: Self::Caller,
        terms: &Terms,
        accept: &HandshakeBytes,
    ) -> Result<(), DeviceError>;

    /// Connects the active side's queue pair once its request is accepted, and tells the other
    /// side: by sending `confirm`, or in a way that raises [`Signal::Established`] there.
    fn confirm(
        &mut self,
        queue_pair: &mut Self::QueuePair,
        terms: &Terms,
        confirm: &HandshakeBytes,
    ) -> Result<(), DeviceError>;

    /// Sends the queue pair's last handshake step again, where the method can lose one.
    fn repeat(&mut self, queue_pair: &mut Self::QueuePair);

    /// Answers a caller with `reply` and no connection. The reply may be lost.
    fn refuse(&mut self, caller: Self::Caller, reply: &HandshakeBytes);

    /// Stops a queue pair in any state, after which it touches no memory. Tells the other side as
    /// best it can: by sending `hang_up`, or in a way that raises [`Signal::Disconnected`] there.
    /// The receives of one that never connected may not be flushed.
    fn halt(&mut self, queue_pair: &mut Self::QueuePair, hang_up: &HandshakeBytes);

    /// The same for a peer that may not answer. On iWARP it resets the connection, since after an
    /// orderly close cxgb4 waits for the peer's TCP before it destroys the queue pair.
    fn abort(&mut self, queue_pair: &mut Self::QueuePair, hang_up: &HandshakeBytes);

    /// The next connection or device event, if one is waiting.
    fn next_signal(&mut self) -> Option<Signal<Self>>;

    /// Ends the helper thread's sleep, so that it calls `Transport::serve`.
    fn wake_helper(&mut self);

    /// Runs an atomic operation with the CPU, for a peer, and returns the old value. `None` unless
    /// `at` is an aligned word of a live registration on `rail` that allows remote atomics.
    fn apply_atomic(&mut self, rail: usize, at: Remote, operation: Atomic) -> Option<u64>;

    /// Stores the result of a software atomic in the first 8 bytes of `memory`.
    fn store_result(&mut self, memory: &Self::Memory, value: u64);
}

/// Registered memory that the transport owns. Ranges outside it are a bug, and panic.
pub trait Buffer {
    /// Where received bytes lie, for the layer above to read until it recycles their batch.
    type View;

    fn capacity(&self) -> usize;

    /// The bytes of a buffer that no device is using.
    fn bytes_mut(&mut self) -> &mut [u8];

    /// Copies out bytes that a device may be writing. No later read is made before this one.
    fn read(&self, offset: usize, into: &mut [u8]);

    /// Clears bytes that no device is writing, though one may be writing beside them.
    fn zero(&mut self, range: Range<usize>);

    fn view(&self, range: Range<usize>) -> Self::View;

    /// How a peer names the first byte, for a buffer allocated with [`Access::Remote`].
    fn remote(&self) -> Remote;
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
    /// The largest completion queue.
    pub max_completions: usize,
    /// Reads and atomics in flight on one queue pair, in either direction. At least 1.
    pub read_depth: u8,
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
pub enum Channel {
    /// Polled by progress.
    Main,
    /// Receives that need an answer while the application computes: raises [`Signal::Service`].
    Service,
}

pub struct QueuePairSpec<'a, F: Fabric> {
    pub rail: usize,
    /// Names the queue pair in signals.
    pub tag: u32,
    pub send_depth: usize,
    pub inline_bytes: usize,
    pub receives: Receives<'a, F>,
}

/// Where a queue pair finds its receives.
pub enum Receives<'a, F: Fabric> {
    /// In a shared queue. They complete on [`Channel::Main`].
    Shared(&'a F::SharedQueue),
    /// In its own queue, whose depth may be 0.
    Own { depth: usize, channel: Channel },
}

/// A queue that takes receives.
pub enum Receiver<'a, F: Fabric> {
    Shared(&'a F::SharedQueue),
    Own(&'a F::QueuePair),
}

/// What the two ends of a connection settled on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub remote_number: u32,
    /// First packet sequence numbers, of 24 bits, for a method that does not choose its own.
    pub local_psn: u32,
    pub remote_psn: u32,
    pub mtu_bytes: u32,
    pub read_depth: u8,
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

impl Remote {
    /// Wraps rather than panics: the address came from a peer, whose device checks it.
    #[must_use]
    pub fn plus(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }
}

/// An operation on a 64-bit word that returns the old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    FetchAdd(u64),
    CompareSwap { compare: u64, swap: u64 },
}

/// A work request for a send queue.
pub struct Request<'a, F: Fabric> {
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

/// The local side of a request. It is never empty, which drivers disagree about.
pub enum Data<'a, F: Fabric> {
    /// Copied by the post; no longer than the queue pair's inline size.
    Inline(&'a [u8]),
    Buffer(&'a F::Buffer, Range<usize>),
    Memory {
        memory: &'a F::Memory,
        range: Range<usize>,
        inline: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub id: u64,
    /// The number of the local queue pair.
    pub queue_pair: u32,
    /// The bytes received, or why the request failed. The count means nothing for a send.
    pub result: Result<u32, Status>,
}

/// A connection or device event. A `tag` may name a queue pair that is already gone.
pub enum Signal<F: Fabric> {
    /// A step of a handshake, zero-padded or cut to size. A request always has a caller.
    Handshake { rail: usize, caller: Option<F::Caller>, bytes: HandshakeBytes },
    /// The active side has confirmed the connection that this queue pair answered.
    Established { tag: u32 },
    /// The other side closed the connection, or its process ended.
    Disconnected { tag: u32 },
    /// The queue pair could not be connected, or the device has given up on it.
    Broken { tag: u32, fault: Fault },
    /// A halted queue pair will take nothing more from its shared queue.
    Drained { tag: u32 },
    /// A service channel has completions. The next one to arrive raises this again.
    Service { rail: usize },
    /// The rail will never work again. A port that is merely down is left to the retry timers.
    RailLost { rail: usize, fault: Fault },
}

//! The transport's settings, already checked. Their defaults are the product's.

use std::{ops::RangeInclusive, time::Duration};

use super::Role;
pub use super::wire::{MAX_QUEUE_DEPTH, modex::MAX_QUEUES, piece::OB1_HEADER_BYTES};

/// The smallest and the largest message size that a receive queue may be given.
pub const MESSAGE_BYTES_RANGE: RangeInclusive<usize> = 32..=4 << 20;
/// The smallest and the largest eager ring. Its size is a power of two.
pub const RING_BYTES_RANGE: RangeInclusive<usize> = 4096..=1 << 20;
/// Half of them are for requests of this process's own, and a connection to itself takes two.
pub const MIN_CONNECTIONS: usize = 4;
pub const DEFAULT_MESSAGE_BYTES: usize = (16 << 10) + OB1_HEADER_BYTES;
/// Past this, summing a record at both ends and clearing it cost more than a SEND does.
pub const MAX_CHECKSUM_BYTES: usize = 2048 + 96;
/// The same where a post is a system call. There the CPU writes the completion, so a SEND costs less.
const SYSTEM_CALL_CHECKSUM_BYTES: usize = 128 + 96;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// One to [`MAX_QUEUES`] entries, in strictly ascending order of size.
    pub queues: Vec<QueueSpec>,
    /// One request in this many asks for a completion. From 1 to 1024.
    pub signal_batch: usize,
    /// Lowered to what the device offers.
    pub max_inline_bytes: usize,
    pub eager_rdma: EagerRdma,
    /// Frames that a peer sends before it is offered a ring.
    pub eager_rdma_threshold: u32,
    /// The most peers that are offered a ring.
    pub max_eager_rdma: usize,
    pub ring_bytes: usize,
    pub coalescing: bool,
    /// Messages to one peer, with no progress call between them, that go at once.
    pub coalescing_threshold: u32,
    /// Whether to do atomics on this process's memory with its CPU, even if the device has them. By
    /// default it does while recovery is on, since a break can leave a device's atomic in doubt.
    pub software_atomics: Option<bool>,
    /// The longest single put or get. Lowered to what both ports allow. At least 4096.
    pub max_request_bytes: u64,
    /// The CQEs of a rail that requests may take, over all peers. At least 4.
    pub send_cqes: usize,
    /// The cap on each size class of send buffers, on each rail. A class has at least two buffers.
    pub send_pool_bytes: usize,
    /// What the replay logs of one rail may hold together.
    pub replay_bytes: usize,
    /// The most queue pairs to peers, if the user has chosen that. At least [`MIN_CONNECTIONS`].
    pub max_connections: Option<usize>,
    /// The processes that share this one's devices, with itself.
    pub ranks_on_host: usize,
    /// Whether the kernel runs every device, on the CPUs that the ranks have.
    pub posts_by_system_call: bool,
    /// The least size of a completion queue.
    pub min_completions: usize,
    /// The other processes of the job. It sizes completion queues, and pools under a memory limit.
    pub expected_peers: usize,
    /// The locked memory that the process may have, if that is limited.
    pub memlock_bytes: Option<usize>,
    /// How long a connection request is retried, and how long a probe on iWARP may go unanswered.
    pub connect_timeout: Duration,
    /// How long a connection may be silent before it is probed, if it ever is.
    pub probe_interval: Option<Duration>,
    /// How long a connection that has broken is made again, if at all.
    pub recovery_timeout: Option<Duration>,
    /// How long closing waits for a peer that does not answer.
    pub close_timeout: Duration,
}

impl Config {
    /// The longest message that the transport carries in one piece.
    pub fn max_message_bytes(&self) -> usize {
        self.queues.last().map_or(0, |queue| queue.message_bytes)
    }

    /// The longest frame that is written to a ring, if it needs a checksum there. It only saves time, so
    /// a budget's inline sends do not check it.
    pub fn max_checksum_bytes(&self) -> usize {
        match self.eager_rdma {
            EagerRdma::On => usize::MAX,
            _ if self.posts_by_system_call => SYSTEM_CALL_CHECKSUM_BYTES,
            _ => MAX_CHECKSUM_BYTES,
        }
    }

    pub fn queue_of(&self, role: Role) -> Option<&QueueSpec> {
        let Role::Messages { queue } = role else { return None };
        self.queues.get(usize::from(queue))
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            queues: vec![QueueSpec::default_for(DEFAULT_MESSAGE_BYTES)],
            signal_batch: 64,
            max_inline_bytes: 256,
            eager_rdma: EagerRdma::Automatic,
            eager_rdma_threshold: 16,
            max_eager_rdma: 16,
            ring_bytes: 256 << 10,
            coalescing: true,
            coalescing_threshold: 1,
            software_atomics: None,
            max_request_bytes: 1 << 30,
            send_cqes: 4096,
            send_pool_bytes: 8 << 20,
            replay_bytes: 64 << 20,
            max_connections: None,
            ranks_on_host: 1,
            posts_by_system_call: false,
            min_completions: 0,
            expected_peers: 1,
            memlock_bytes: None,
            connect_timeout: Duration::from_secs(60),
            probe_interval: Some(Duration::from_secs(10)),
            recovery_timeout: Some(Duration::from_secs(60)),
            close_timeout: Duration::from_secs(10),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EagerRdma {
    /// Everywhere, but only for small frames where a record needs a checksum.
    Automatic,
    Off,
    /// For every frame that fits.
    On,
}

/// One entry of `receive_queues`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueSpec {
    /// The largest message that a buffer holds. The transport's header comes on top.
    pub message_bytes: usize,
    /// The number of buffers, from 1 to [`MAX_QUEUE_DEPTH`].
    pub depth: usize,
    /// Used buffers are posted again together, once there are this many: openib's `num - low`.
    /// At least 1.
    pub refill_batch: usize,
    pub sharing: Sharing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// `P`: each peer has its own buffers.
    PerPeer {
        /// Credits owed before they are sent on their own. At least 1; lowered to the depth.
        window: usize,
        /// Extra buffers for those updates. Raised to what the window needs.
        reserve: usize,
    },
    /// `S`: all peers share the buffers.
    Shared {
        /// Sends in flight to one peer. At least 1.
        max_sends: usize,
        /// The buffers that the first peer gets, at least 1. Later peers add more, up to the depth.
        initial: usize,
    },
}

impl QueueSpec {
    /// The depth if the queue is shared, and otherwise 0.
    pub fn shared_depth(&self) -> usize {
        if matches!(self.sharing, Sharing::Shared { .. }) { self.depth } else { 0 }
    }

    /// The queue used when `receive_queues` is unset: about 1.5 MiB, growing with peers to 15 MiB.
    /// A peer's credits are fewer than the first buffers, and cover a burst of 64 behind an open batch.
    pub fn default_for(message_bytes: usize) -> Self {
        let initial = ((1568 << 10) / message_bytes).clamp(4, 256);
        let sharing = Sharing::Shared { max_sends: initial - 1, initial };
        Self { message_bytes, depth: initial * 10, refill_batch: 16, sharing }
    }
}

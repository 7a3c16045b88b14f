//! What all the lanes on one port share.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::budget::Plan;
use super::card::Link;
use super::fabric::{Capabilities, Fabric};
use super::fault::Fault;
use super::lane::LaneId;
use super::peer::PeerId;
use super::pool::{CLASSES, Pool};
use super::receive_queue::ReceiveQueue;

/// The things that peers queue for: each class of send buffers, then [`SLOTS`].
pub const RESOURCES: usize = CLASSES + 1;
pub const SLOTS: usize = CLASSES;

pub struct Shared<F: Fabric> {
    /// First, so that it is destroyed before its buffers.
    pub handle: F::SharedQueue,
    pub queue: ReceiveQueue<F>,
    pub lanes: usize,
}

/// Entries of a completion queue that per-peer receives may still claim.
pub struct Room {
    pub entries: usize,
    pub free: usize,
}

pub struct Rail<F: Fabric> {
    pub inline_bytes: usize,
    pub send_depth: usize,
    pub is_iwarp: bool,
    pub lost: Option<Fault>,

    /// Once the main channel is open: a word for peers to touch, one for our reads to land in,
    /// and one for our flushes to write.
    pub beacon: Option<F::Buffer>,
    pub main: Room,
    /// Once the service channel is open.
    pub service: Option<Room>,
    /// Whether the last poll found nothing.
    pub is_quiet: bool,

    /// Every request in flight has a slot in the completion queue, since an error completes even
    /// unsignaled ones. Each tail holds one more, for its flush.
    pub free_slots: usize,
    pub slots: usize,
    pub pool: Pool<F::Buffer>,
    /// Waiters belong to the resource, so that any peer's completion can serve them.
    pub waiters: [VecDeque<PeerId>; RESOURCES],
    /// The lanes that may have a tail.
    pub tails: Vec<LaneId>,

    /// By index in `receive_queues`.
    pub shared: Vec<Option<Shared<F>>>,
    pub by_number: FxHashMap<u32, LaneId>,
    pub transferred_bytes: u64,
}

impl<F: Fabric> Rail<F> {
    pub fn new(capabilities: &Capabilities, plan: &Plan) -> Self {
        let config = &plan.config;
        let shared_entries: usize = config.queues.iter().map(|queue| queue.shared_depth()).sum();
        Self {
            inline_bytes: config.max_inline_bytes.min(capabilities.max_inline_bytes),
            send_depth: super::send_queue::depth_for(config.signal_batch)
                .min(capabilities.max_queue_depth - 1),
            is_iwarp: capabilities.port.link == Link::Iwarp,
            lost: None,
            beacon: None,
            main: Room {
                entries: plan.completions,
                free: plan.completions.saturating_sub(config.send_slots + shared_entries),
            },
            service: None,
            is_quiet: true,
            free_slots: config.send_slots,
            slots: config.send_slots,
            pool: Pool::new(config.max_message_bytes(), config.send_pool_bytes, config.send_slots),
            waiters: Default::default(),
            tails: Vec::new(),
            shared: config.queues.iter().map(|_| None).collect(),
            by_number: FxHashMap::default(),
            transferred_bytes: 0,
        }
    }

    pub fn has(&self, resource: usize) -> bool {
        if resource == SLOTS { self.free_slots > 0 } else { self.pool.available(resource) > 0 }
    }

    /// Whether slots are so few that none should sit in a tail. An unsignaled request can take two.
    #[inline]
    pub fn is_short_of_slots(&self) -> bool {
        self.free_slots <= self.slots / 4 + 2
    }

    #[inline]
    pub fn shared(&mut self, queue: usize) -> &mut Shared<F> {
        self.shared[queue].as_mut().expect("the shared queue is open")
    }
}

//! Receive credits for per-peer queues, and the ring units that are owed. A receive credit stands
//! for a buffer that is posted now.
//!
//! Credits ride in headers, and go in an update of their own once a threshold is owed. Updates need
//! no credit and no answer: each holds a threshold of credits that cannot be spent until it is read,
//! so no more than `depth / threshold` are ever unread, and a reserve of that many buffers takes them.

use super::*;

/// Software atomics that one queue pair may have unanswered.
pub const ATOMIC_WINDOW: usize = 8;
/// An RMA queue pair's receives: the peer's requests, the replies to ours, a ready-to-receive and
/// an eviction.
pub const SERVICE_DEPTH: usize = 2 * ATOMIC_WINDOW + 2;
/// For the other control messages that can be unread at once: a ring offer, two updates for half a
/// ring each, the queue's growth, and the disconnect or the eviction. A ready-to-receive is read before
/// any but the last can be sent.
pub const CONTROL_RESERVE: usize = 5;
/// A queue asks to grow after this many frames, and again after each doubling of that.
const FRAMES_UNTIL_GROWTH: u32 = 8;
/// Taking credits delays a frame's delivery, so fewer ring units than this wait for more.
const MIN_PIGGYBACKED_UNITS: usize = UNITS / 8;

/// The buffers to keep for updates from a peer with the same settings.
pub fn update_reserve(queue: &QueueSpec) -> usize {
    let Sharing::PerPeer { window, reserve } = queue.sharing else { return 0 };
    queue.depth.div_ceil(window).max(reserve).clamp(1, queue.depth)
}

#[derive(Default)]
pub(super) struct CreditAccount {
    /// The frames that this end may send. They never run out unless the peer's queue is per-peer.
    available: usize,
    /// The depth of such a queue, or 0.
    limit: usize,
    /// The buffers that the peer keeps for updates.
    reserve: usize,
    frames: u32,
    owed: usize,
    threshold: usize,
    refill_batch: usize,
    owed_ring_units: usize,
}

impl CreditAccount {
    pub fn new(ours: Option<&QueueSpec>, theirs: &QpInfo) -> Self {
        let (limit, reserve) = (theirs.credits.get().into(), theirs.reserve.get().into());
        let available = if limit == 0 { usize::MAX } else { limit };
        let (threshold, refill_batch) = (usize::MAX, 1);
        let mut account =
            Self { available, limit, reserve, threshold, refill_batch, ..Self::default() };
        ours.inspect(|queue| account.set_queue(queue));
        account
    }

    /// Takes this end's queue, as it is from now on.
    pub fn set_queue(&mut self, &QueueSpec { sharing, depth, refill_batch, .. }: &QueueSpec) {
        self.refill_batch = refill_batch;
        if let Sharing::PerPeer { window, .. } = sharing {
            let least = if self.reserve == 0 { 1 } else { depth.div_ceil(self.reserve) };
            self.threshold = window.max(least).min(depth);
        }
    }

    pub fn available(&self) -> usize {
        self.available
    }

    pub fn is_limited(&self) -> bool {
        self.limit > 0
    }

    pub fn spend(&mut self, sends: usize) {
        self.available -= sends;
    }

    pub fn owe_ring_units(&mut self, units: usize) {
        self.owed_ring_units += units;
    }

    /// Counts a frame that a per-peer queue has taken.
    pub fn is_due_to_grow(&mut self) -> bool {
        self.frames = self.frames.saturating_add(1);
        self.frames >= FRAMES_UNTIL_GROWTH && self.frames.is_power_of_two()
    }

    /// The peer's queue has grown.
    pub fn raise_limit(&mut self, count: usize) -> Result<(), WireError> {
        if self.limit == 0 || self.limit + count > MAX_QUEUE_DEPTH {
            return Err(WireError::Bad("receive credit"));
        }
        self.limit += count;
        self.add(count)
    }

    pub fn add(&mut self, count: usize) -> Result<(), WireError> {
        if count > self.limit.saturating_sub(self.available) {
            return Err(WireError::Bad("receive credit"));
        }
        self.available += count;
        Ok(())
    }

    /// How many of the `idle` buffers that carried frames to post now. Each is then owed.
    pub fn refill(&mut self, idle: usize) -> usize {
        let is_due = idle >= self.refill_batch || self.owed + idle >= self.threshold;
        let count = if is_due { idle } else { 0 };
        self.owed += count;
        count
    }

    /// All that is owed, if it is so much that it should not wait for a frame to ride on.
    pub fn update(&self) -> Option<Control> {
        let (receives, ring_units) = (self.owed as u16, self.owed_ring_units as u32);
        let is_due = self.owed >= self.threshold || self.owed_ring_units >= UNITS / 2;
        is_due.then_some(Control::Credits(receives, ring_units))
    }

    pub fn note_update(&mut self) {
        (self.owed, self.owed_ring_units) = (0, 0);
    }

    /// The credits for a frame to carry.
    pub fn pay_some(&mut self) -> Credits {
        let receives = self.owed.min(Credits::MAX);
        if receives > 0 || self.owed_ring_units < MIN_PIGGYBACKED_UNITS {
            self.owed -= receives;
            return Credits::receives(receives);
        }
        let units = self.owed_ring_units.min(Credits::MAX);
        self.owed_ring_units -= units;
        Credits::ring_units(units)
    }
}

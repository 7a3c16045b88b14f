//! Receive credits for per-peer queues. A credit stands for a buffer that is posted now.
//!
//! Credits ride in headers, and go in an update of their own once a threshold is owed. Updates need
//! no credit and no answer: each holds a threshold of credits that cannot be spent until it is read,
//! so no more than `depth / threshold` are ever unread, and a reserve of that many buffers takes them.

use crate::protocol::wire::WireError;

/// Software atomics that one queue pair may have unanswered.
pub const ATOMIC_WINDOW: usize = 8;

/// An RMA queue pair's receives: the peer's requests, the replies to ours, and a ready-to-receive.
pub const SERVICE_DEPTH: usize = 2 * ATOMIC_WINDOW + 1;

/// Buffers for the other control messages that can be unread at once: a ring offer, two updates for half a
/// ring each, and the disconnect. A ready-to-receive is read before any but the last can be sent.
pub const CONTROL_RESERVE: usize = 4;

/// What this end may send.
#[derive(Debug)]
pub struct SendCredits {
    available: usize,
    limit: usize,
}

impl SendCredits {
    pub fn new(limit: usize) -> Self {
        Self { available: limit, limit }
    }

    pub fn available(&self) -> usize {
        self.available
    }

    pub fn spend(&mut self, count: usize) {
        self.available -= count;
    }

    pub fn add(&mut self, count: usize) -> Result<(), WireError> {
        if count > self.limit - self.available {
            return Err(WireError::Bad("receive credit"));
        }
        self.available += count;
        Ok(())
    }
}

/// What this end owes its peer.
#[derive(Debug)]
pub struct OwedCredits {
    owed: usize,
    threshold: usize,
}

impl OwedCredits {
    /// For a queue of `depth`, whose peer keeps `peer_reserve` buffers for updates or, with none, a
    /// shared queue.
    pub fn new(depth: usize, window: usize, peer_reserve: Option<usize>) -> Self {
        let least = peer_reserve.map_or(1, |reserve| depth.div_ceil(reserve));
        Self { owed: 0, threshold: window.max(least).min(depth) }
    }

    /// Whether an update is due, or would be if `more` were owed.
    pub fn is_due(&self, more: usize) -> bool {
        self.owed + more >= self.threshold
    }

    pub fn add(&mut self, count: usize) {
        self.owed += count;
    }

    pub fn owed(&self) -> usize {
        self.owed
    }

    pub fn pay(&mut self, most: usize) -> usize {
        let count = self.owed.min(most);
        self.owed -= count;
        count
    }
}

/// The buffers to keep for updates from a peer with the same settings.
pub fn update_reserve(depth: usize, window: usize, asked: usize) -> usize {
    depth.div_ceil(window).max(asked).clamp(1, depth)
}

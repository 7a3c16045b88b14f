//! Receive credits for per-peer queues. A credit stands for a buffer that is posted now.
//!
//! Credits ride in headers, and go in an update of their own once a threshold is owed. Updates need
//! no credit and no answer: each holds a threshold of credits that cannot be spent until it is read,
//! so no more than `depth / threshold` are ever unread, and a reserve of that many buffers takes them.

use super::fault::WireError;

/// Buffers for the other controls that can be unread at once: a ring offer, two updates for half a
/// ring each, and the goodbye. A greeting is read before any but the last can be sent.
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

    #[inline]
    pub fn available(&self) -> usize {
        self.available
    }

    #[inline]
    pub fn spend(&mut self) {
        self.available -= 1;
    }

    pub fn grant(&mut self, count: usize) -> Result<(), WireError> {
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
    pub owed: usize,
    pub threshold: usize,
}

impl OwedCredits {
    /// For a queue of `depth`, whose peer keeps `peer_reserve` buffers for updates or, with none, a
    /// shared queue.
    pub fn new(depth: usize, window: usize, peer_reserve: Option<usize>) -> Self {
        let least = peer_reserve.map_or(1, |reserve| depth.div_ceil(reserve));
        Self { owed: 0, threshold: window.max(least).min(depth) }
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.owed >= self.threshold
    }
}

/// The buffers to keep for updates from a peer with the same settings.
pub fn update_reserve(depth: usize, window: usize, asked: usize) -> usize {
    depth.div_ceil(window).max(asked).clamp(1, depth)
}

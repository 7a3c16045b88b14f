//! Registered send buffers: a free list for each size class, grown a slab at a time up to a cap.

use super::*;

pub const CLASSES: usize = 4;
const SMALL_MESSAGE_BYTES: usize = 288;
/// Growth is by doubling, up to this much at a time.
const MAX_SLAB_BYTES: usize = 128 << 10;
/// Up to this, memory is too short for messages of up to 8 KiB to have a class of their own.
const SHORT_POOL_BYTES: usize = 4 << 20;

/// Each class's size of buffer, and its cap. With two buffers, one peer cannot hold them all.
pub fn classes(config: &Config) -> [(usize, usize); CLASSES] {
    let class = |message_bytes: usize| {
        let bytes = frame::buffer_bytes(message_bytes.min(config.max_message_bytes()));
        (bytes, (config.send_pool_bytes / bytes).min(config.send_cqes).max(2))
    };
    let sizes = [SMALL_MESSAGE_BYTES, coalesced::MAX_MESSAGE_BYTES, (8 << 10) + 96, usize::MAX];
    let mut classes = sizes.map(class);
    if config.send_pool_bytes <= SHORT_POOL_BYTES || classes[2].0 == classes[3].0 {
        // A class that repeats a size is never chosen.
        classes[2] = (classes[1].0, 0);
    }
    classes
}

/// How many buffers of a size a list grows for the queue pairs that carry messages. Beyond that, logs
/// copy their frames to give buffers back.
#[derive(Clone, Copy, Default)]
pub struct Growth {
    first_buffers: usize,
    /// All that one can have in flight, so that the others never hold the whole list between them.
    further_buffers: usize,
}

impl Growth {
    pub fn new(config: &Config, buffer_bytes: usize) -> Self {
        let (batch, held) = (config.signal_batch.max(64), qp::MAX_HELD_BYTES / buffer_bytes + 2);
        let in_flight = qp::depth_for(config.signal_batch).min(held);
        let first_buffers = if buffer_bytes <= frame::buffer_bytes(SMALL_MESSAGE_BYTES) {
            // Without inline data, an atomic needs one too.
            in_flight + 1
        } else if buffer_bytes == frame::buffer_bytes(coalesced::MAX_MESSAGE_BYTES) {
            // A burst of this size is coalesced, so a little over one batch will do.
            held.min(batch * 17 / 16)
        } else {
            held.min(batch * 29 / 16)
        };
        Self { first_buffers, further_buffers: in_flight.max(first_buffers) }
    }

    pub fn buffers_for(self, qps: usize) -> usize {
        qps.checked_sub(1).map_or(0, |others| self.first_buffers + others * self.further_buffers)
    }
}

/// A buffer that is off its free list. Posting consumes it, and the completion puts it back.
pub struct SendBuffer<B> {
    /// Boxed, so that it moves in a register.
    pub memory: Box<B>,
    class: u32,
    /// Its size, since the box is seldom in the CPU's cache.
    bytes: u32,
}

impl<B> SendBuffer<B> {
    pub fn class(&self) -> usize {
        self.class as usize
    }

    pub fn bytes(&self) -> usize {
        self.bytes as usize
    }
}

#[derive_where(Default)]
pub struct FreeList<B> {
    pub(super) buffer_bytes: usize,
    pub(super) free: Vec<Box<B>>,
    pub(super) allocated: usize,
    limit: usize,
    planned_limit: usize,
    growth: Growth,
    /// How many buffers it may have once the slab that has been asked for is there.
    growing_to: Option<usize>,
}

impl<B> FreeList<B> {
    pub fn new(config: &Config, (buffer_bytes, limit): (usize, usize)) -> Self {
        let growth = Growth::new(config, buffer_bytes);
        Self { buffer_bytes, limit, planned_limit: limit, growth, ..Self::default() }
    }

    /// What is free, counting the buffers that the list may still grow.
    pub fn available_bytes(&self) -> usize {
        (self.free.len() + self.limit - self.allocated) * self.buffer_bytes
    }

    fn low_bytes(&self) -> usize {
        self.limit / 4 * self.buffer_bytes
    }

    pub fn is_low(&self) -> bool {
        self.available_bytes() <= self.low_bytes()
    }

    /// How many buffers, of `most_bytes` together, a queue pair that has `held_bytes` can set aside. It
    /// then holds no more than remains, and the list is not low.
    pub fn spare(&self, held_bytes: usize, most_bytes: usize) -> usize {
        let share_bytes = self.available_bytes().saturating_sub(held_bytes) / 2;
        let ample_bytes = self.available_bytes().saturating_sub(self.low_bytes() + 1);
        self.free.len().min(share_bytes.min(ample_bytes).min(most_bytes) / self.buffer_bytes)
    }

    pub(super) fn take(&mut self, class: usize) -> Option<SendBuffer<B>> {
        let (class, bytes) = (class as u32, self.buffer_bytes as u32);
        Some(SendBuffer { memory: self.free.pop()?, class, bytes })
    }

    /// Says whether the list may grow for this many queue pairs, and has not been asked to yet.
    pub(super) fn start_growing(&mut self, qps: usize) -> bool {
        let most = self.limit.min(self.growth.buffers_for(qps));
        self.allocated < most && self.growing_to.replace(most).is_none()
    }

    /// The count and size of the buffers in the next slab.
    pub fn next_slab(&self) -> (usize, usize) {
        let Self { buffer_bytes, allocated, limit, .. } = *self;
        let wanted = allocated.min(MAX_SLAB_BYTES / buffer_bytes).max(4096 / buffer_bytes).max(2);
        (wanted.min(self.growing_to.unwrap_or(limit) - allocated), buffer_bytes)
    }

    pub fn add_slab(&mut self, buffers: Vec<B>) {
        (self.allocated, self.growing_to) = (self.allocated + buffers.len(), None);
        self.free.reserve(self.allocated - self.free.len());
        self.free.extend(buffers.into_iter().map(Box::new));
    }

    /// While it may not, the list makes do with the buffers that it has.
    pub fn let_grow(&mut self, may_grow: bool) {
        self.limit = if may_grow { self.planned_limit } else { self.allocated };
        self.growing_to = None;
    }
}

//! Registered send buffers: free lists in size classes, grown a slab at a time up to a cap.

use super::pinned::{Charge, Slab};
use crate::protocol::fabric::Buffer;
use crate::protocol::wire::coalesced;
use crate::protocol::wire::frame::{self, PAYLOAD_OFFSET};

pub const CLASSES: usize = 3;

/// Growth is by doubling, up to this much at a time.
const MAX_SLAB_BYTES: usize = 128 << 10;

/// The buffer sizes for messages of up to `max_message_bytes`.
pub fn class_bytes(max_message_bytes: usize) -> [usize; CLASSES] {
    [288, coalesced::MAX_MESSAGE_BYTES, max_message_bytes]
        .map(|bytes| frame::buffer_bytes(bytes.min(max_message_bytes)))
}

/// The cap on a class. With two buffers, one peer cannot hold them all.
pub fn class_limit(buffer_bytes: usize, pool_bytes: usize, send_cqes: usize) -> usize {
    (pool_bytes / buffer_bytes).min(send_cqes).max(2)
}

/// A buffer that is off its free list. Posting consumes it, and the completion puts it back.
pub struct SendBuffer<B> {
    buffer: B,
    rail: u8,
    class: u8,
}

impl<B: Buffer> SendBuffer<B> {
    /// Where a message of `bytes` is to be written.
    pub fn payload(&self, bytes: usize) -> B::View {
        self.buffer.view(PAYLOAD_OFFSET..PAYLOAD_OFFSET + bytes)
    }

    pub(in crate::protocol) fn memory(&mut self) -> &mut B {
        &mut self.buffer
    }

    pub(in crate::protocol) fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    pub(in crate::protocol) fn rail(&self) -> usize {
        self.rail.into()
    }

    pub(in crate::protocol) fn class(&self) -> usize {
        self.class.into()
    }
}

struct FreeList<B> {
    buffer_bytes: usize,
    free: Vec<B>,
    allocated: usize,
    limit: usize,
    planned_limit: usize,
    /// Whether a slab has been asked for.
    is_growing: bool,
}

pub struct FreeLists<B> {
    rail: u8,
    classes: [FreeList<B>; CLASSES],
    charges: Vec<Charge>,
}

impl<B: Buffer> FreeLists<B> {
    pub fn new(rail: usize, max_message_bytes: usize, pool_bytes: usize, send_cqes: usize) -> Self {
        let classes = class_bytes(max_message_bytes).map(|buffer_bytes| {
            let limit = class_limit(buffer_bytes, pool_bytes, send_cqes);
            let (free, planned_limit) = (Vec::new(), limit);
            FreeList { buffer_bytes, free, allocated: 0, limit, planned_limit, is_growing: false }
        });
        Self { rail: rail as u8, classes, charges: Vec::new() }
    }

    /// The smallest class that holds the payload, which is no longer than the largest message.
    pub fn class_for(&self, payload_bytes: usize) -> usize {
        let bytes = frame::buffer_bytes(payload_bytes);
        self.classes[..CLASSES - 1].iter().filter(|class| class.buffer_bytes < bytes).count()
    }

    /// Free buffers, counting those that the class may still grow.
    fn available(&self, class: usize) -> usize {
        let class = &self.classes[class];
        class.free.len() + class.limit - class.allocated
    }

    pub fn available_bytes(&self, class: usize) -> usize {
        self.available(class) * self.classes[class].buffer_bytes
    }

    pub fn is_low(&self, class: usize) -> bool {
        self.available(class) <= self.classes[class].limit / 4
    }

    pub fn is_empty(&self, class: usize) -> bool {
        self.classes[class].free.is_empty()
    }

    pub fn in_use(&self) -> usize {
        self.classes.iter().map(|class| class.allocated - class.free.len()).sum()
    }

    pub fn has_slab(&self, class: usize) -> bool {
        self.classes[class].allocated > 0
    }

    pub fn take(&mut self, class: usize) -> Option<SendBuffer<B>> {
        let buffer = self.classes[class].free.pop()?;
        Some(SendBuffer { buffer, rail: self.rail, class: class as u8 })
    }

    pub fn give(&mut self, buffer: SendBuffer<B>) {
        self.classes[buffer.class()].free.push(buffer.buffer);
    }

    /// Says whether the class may grow, and has not been asked to yet.
    pub fn start_growing(&mut self, class: usize) -> bool {
        let class = &mut self.classes[class];
        class.allocated < class.limit && !std::mem::replace(&mut class.is_growing, true)
    }

    /// The count and size of the buffers in the class's next slab.
    pub fn next_slab(&self, class: usize) -> (usize, usize) {
        let FreeList { buffer_bytes, allocated, limit, .. } = self.classes[class];
        let wanted = allocated.min(MAX_SLAB_BYTES / buffer_bytes).max(4096 / buffer_bytes).max(2);
        (wanted.min(limit - allocated), buffer_bytes)
    }

    pub fn add_slab(&mut self, class: usize, Slab { buffers, charge }: Slab<B>) {
        let class = &mut self.classes[class];
        (class.allocated, class.is_growing) = (class.allocated + buffers.len(), false);
        class.free.reserve(class.allocated - class.free.len());
        class.free.extend(buffers);
        self.charges.push(charge);
    }

    /// Makes do with the buffers that the class has.
    pub fn stop_growing(&mut self, class: usize) {
        let class = &mut self.classes[class];
        (class.limit, class.is_growing) = (class.allocated, false);
    }

    pub fn resume_growing(&mut self, class: usize) {
        self.classes[class].limit = self.classes[class].planned_limit;
    }
}

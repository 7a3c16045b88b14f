//! Registered send buffers: free lists in size classes, grown a slab at a time up to a cap.

use super::fabric::Buffer;
use super::frame;
use super::pack::MAX_PACKED_BYTES;

pub const CLASSES: usize = 3;

/// Growth is by doubling, up to this much at a time.
const MAX_SLAB_BYTES: usize = 128 << 10;

/// The buffer sizes for messages of up to `max_message_bytes`.
pub fn class_bytes(max_message_bytes: usize) -> [usize; CLASSES] {
    [288, MAX_PACKED_BYTES, max_message_bytes]
        .map(|bytes| frame::buffer_bytes(bytes.min(max_message_bytes)))
}

/// The cap on a class. With two buffers, one peer cannot hold them all.
pub fn class_limit(buffer_bytes: usize, pool_bytes: usize, send_slots: usize) -> usize {
    (pool_bytes / buffer_bytes).min(send_slots).max(2)
}

/// A buffer on loan from a pool.
pub struct Fragment<B> {
    pub buffer: B,
    class: u8,
    bytes: u32,
}

impl<B> Fragment<B> {
    #[inline]
    pub fn class(&self) -> usize {
        self.class.into()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes as usize
    }
}

struct Class<B> {
    buffer_bytes: usize,
    free: Vec<B>,
    allocated: usize,
    limit: usize,
    planned_limit: usize,
}

pub struct Pool<B> {
    classes: [Class<B>; CLASSES],
}

impl<B: Buffer> Pool<B> {
    pub fn new(max_message_bytes: usize, pool_bytes: usize, send_slots: usize) -> Self {
        let classes = class_bytes(max_message_bytes).map(|buffer_bytes| {
            let limit = class_limit(buffer_bytes, pool_bytes, send_slots);
            Class { buffer_bytes, free: Vec::new(), allocated: 0, limit, planned_limit: limit }
        });
        Self { classes }
    }

    /// The smallest class that holds the payload, which is no longer than the largest message.
    #[inline]
    pub fn class_for(&self, payload_bytes: usize) -> usize {
        let bytes = frame::buffer_bytes(payload_bytes);
        self.classes[..CLASSES - 1].iter().filter(|class| class.buffer_bytes < bytes).count()
    }

    /// Buffers not on loan, counting those that the class may still grow.
    #[inline]
    pub fn available(&self, class: usize) -> usize {
        let class = &self.classes[class];
        class.free.len() + class.limit - class.allocated
    }

    #[inline]
    pub fn available_bytes(&self, class: usize) -> usize {
        self.available(class) * self.classes[class].buffer_bytes
    }

    #[inline]
    pub fn is_low(&self, class: usize) -> bool {
        self.available(class) <= self.classes[class].limit / 4
    }

    pub fn on_loan(&self) -> usize {
        self.classes.iter().map(|class| class.allocated - class.free.len()).sum()
    }

    pub fn is_stocked(&self, class: usize) -> bool {
        self.classes[class].allocated > 0
    }

    #[inline]
    pub fn take(&mut self, class: usize) -> Option<Fragment<B>> {
        let Class { free, buffer_bytes, .. } = &mut self.classes[class];
        Some(Fragment { buffer: free.pop()?, class: class as u8, bytes: *buffer_bytes as u32 })
    }

    #[inline]
    pub fn give(&mut self, fragment: Fragment<B>) {
        self.classes[usize::from(fragment.class)].free.push(fragment.buffer);
    }

    /// The count and size of the buffers in the class's next slab, if it may have one.
    pub fn next_slab(&self, class: usize) -> Option<(usize, usize)> {
        let Class { buffer_bytes, allocated, limit, .. } = self.classes[class];
        let wanted = allocated.min(MAX_SLAB_BYTES / buffer_bytes).max(4096 / buffer_bytes).max(2);
        (allocated < limit).then(|| (wanted.min(limit - allocated), buffer_bytes))
    }

    pub fn add_slab(&mut self, class: usize, buffers: Vec<B>) {
        let class = &mut self.classes[class];
        class.allocated += buffers.len();
        class.free.reserve(class.allocated - class.free.len());
        class.free.extend(buffers);
    }

    pub fn resume_growing(&mut self, class: usize) {
        self.classes[class].limit = self.classes[class].planned_limit;
    }

    /// Makes do with the buffers that the class has.
    pub fn stop_growing(&mut self, class: usize) {
        self.classes[class].limit = self.classes[class].allocated;
    }
}

//! The frame that a burst's messages join. It may be put together in a send buffer, so that they are
//! copied only once.
//!
//! If such a one cannot be posted when its hold ends, or its queue pair stops first, it moves to
//! ordinary memory. So no buffer waits with a frame.

use super::*;

pub struct Held<B> {
    frame: Coalesced,
    /// From the queue pair that serves the fast path.
    buffer: Option<SendBuffer<B>>,
}

impl<B: Bytes> Held<B> {
    pub fn new(frame: Coalesced) -> Self {
        Self { frame, buffer: None }
    }

    pub fn is_in_buffer(&self) -> bool {
        self.buffer.is_some()
    }

    /// Says whether the message could join.
    #[inline(always)]
    pub fn push(&mut self, tag: u8, parts: Parts<'_>) -> bool {
        match &mut self.buffer {
            None => self.frame.push(tag, parts),
            Some(buffer) => self.frame.push_in(&mut *buffer.memory, tag, parts),
        }
    }

    pub fn give_back_buffer<F: Fabric<Buffer = B>>(&mut self, rail: &mut Rail<F>) {
        if let Some(buffer) = self.buffer.take() {
            self.frame.copy_from(&*buffer.memory);
            rail.give_buffer(buffer);
        }
    }

    /// Once it has no buffer. If that was posted, only the frame's counts are of use.
    pub fn into_frame(self) -> Coalesced {
        debug_assert!(!self.is_in_buffer());
        self.frame
    }
}

impl<F: Fabric> Qp<F> {
    /// Gives an empty frame a buffer for `max_bytes`, if the rail has one to spare.
    pub fn hold_in_buffer(
        &mut self,
        rail: &mut Rail<F>,
        held: &mut Held<F::Buffer>,
        max_bytes: usize,
    ) {
        let class = rail.class_for(max_bytes);
        // Only one that serves the fast path takes the buffer back when it stops.
        if self.served.is_some() && self.spare_buffers(rail, class, usize::MAX) > 0 {
            held.buffer = rail.take_buffer(class);
        }
    }

    /// Posts a frame from its buffer, and says whether it could.
    pub fn send_held(&mut self, rail: &mut Rail<F>, held: &mut Held<F::Buffer>) -> bool {
        let bytes = held.frame.filled_bytes();
        let has_room = self.ring_has_room(rail, bytes);
        let by_ring = has_room == Some(true);
        let is_admitted = self.admit_frame(rail, by_ring).is_ok();
        let Some(mut buffer) = held.buffer.take_if(|_| is_admitted) else { return false };
        held.frame.finish_in(&mut *buffer.memory);
        let header = self.next_header(OWN_TAG);
        self.post_buffer(rail, buffer, (by_ring, header), bytes);
        self.count_frame(rail, by_ring, held.frame.messages());
        rail.counters().ring_fallbacks += u64::from(has_room == Some(false));
        true
    }
}

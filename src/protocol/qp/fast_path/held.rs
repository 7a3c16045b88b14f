//! A held frame that is put together in a send buffer, so that its messages are copied only once.
//!
//! If it cannot be posted when its hold ends, or its queue pair stops first, it moves to ordinary
//! memory. So no buffer waits with a frame.

use super::*;

pub enum Held<B> {
    Ordinary(Coalesced),
    InBuffer(HeldInBuffer<B>),
}

pub struct HeldInBuffer<B> {
    frame: Coalesced,
    buffer: SendBuffer<B>,
    /// The queue pair whose rail has lent the buffer.
    pub id: QpId,
}

impl<B: Bytes> HeldInBuffer<B> {
    /// Says whether the message could join.
    #[inline(always)]
    pub fn push(&mut self, tag: u8, parts: Parts<'_>) -> bool {
        self.frame.push_in(&mut *self.buffer.memory, tag, parts)
    }

    pub fn into_ordinary<F: Fabric<Buffer = B>>(mut self, rail: &mut Rail<F>) -> Coalesced {
        self.frame.copy_from(&*self.buffer.memory);
        rail.give_buffer(self.buffer);
        self.frame
    }
}

impl<F: Fabric> Qp<F> {
    /// Gives an empty frame a buffer for `max_bytes`, if the rail has one to spare.
    pub fn hold_in_buffer(
        &mut self,
        rail: &mut Rail<F>,
        frame: Coalesced,
        max_bytes: usize,
    ) -> Held<F::Buffer> {
        let class = rail.class_for(max_bytes);
        // Only one that serves the fast path takes the buffer back when it stops.
        if self.served.is_none() || self.spare_buffers(rail, class, usize::MAX) == 0 {
            return Held::Ordinary(frame);
        }
        let buffer = rail.take_buffer(class).expect("it is free");
        Held::InBuffer(HeldInBuffer { frame, buffer, id: self.id })
    }

    /// Returns the frame: for its counts if it was posted, and otherwise in ordinary memory.
    pub fn send_held(
        &mut self,
        rail: &mut Rail<F>,
        held: HeldInBuffer<F::Buffer>,
    ) -> Result<Coalesced, Coalesced> {
        let bytes = held.frame.filled_bytes();
        let has_room = self.ring_has_room(rail, bytes);
        let by_ring = has_room == Some(true);
        if self.admit_frame(rail, by_ring).is_err() {
            return Err(held.into_ordinary(rail));
        }
        let HeldInBuffer { frame, mut buffer, .. } = held;
        frame.finish_in(&mut *buffer.memory);
        let header = self.next_header(OWN_TAG);
        self.post_buffer(rail, buffer, (by_ring, header), bytes);
        self.count_frame(rail, by_ring, frame.messages());
        rail.counters().ring_fallbacks += u64::from(has_room == Some(false));
        Ok(frame)
    }
}

impl<F: Fabric> FastPath<F> {
    #[inline(always)]
    pub fn start_hold(&mut self, held: Held<F::Buffer>) {
        match held {
            Held::Ordinary(frame) => self.held = Some(frame),
            Held::InBuffer(held) => self.held_in_buffer = Some(held),
        }
    }

    #[inline(always)]
    pub fn take_held(&mut self) -> Option<Held<F::Buffer>> {
        let ordinary = self.held.take().map(Held::Ordinary);
        ordinary.or_else(|| self.held_in_buffer.take().map(Held::InBuffer))
    }

    pub(super) fn give_back_held_buffer(&mut self, rail: &mut Rail<F>) {
        if let Some(held) = self.held_in_buffer.take() {
            self.held = Some(held.into_ordinary(rail));
        }
    }
}

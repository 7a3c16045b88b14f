//! The buffers of one receive queue, shared or not. Each is posted, in use, or idle.

use super::*;

#[derive_where(Default)]
pub struct ReceiveBuffers<B> {
    buffers: Vec<B>,
    idle: Vec<u32>,
    pub(super) posted: usize,
}

impl<B: Buffer> ReceiveBuffers<B> {
    /// Adds idle buffers.
    pub fn extend(&mut self, buffers: Vec<B>) {
        let first = self.buffers.len() as u32;
        self.buffers.extend(buffers);
        self.idle.reserve(self.buffers.len());
        self.idle.extend(first..self.buffers.len() as u32);
    }

    pub fn all(&self) -> &[B] {
        &self.buffers
    }

    pub fn in_use(&self) -> usize {
        self.buffers.len() - self.posted - self.idle.len()
    }

    /// Notes that a posted buffer has completed.
    pub fn complete(&mut self) {
        self.posted -= 1;
    }

    /// Says how many are idle now.
    pub fn release(&mut self, index: u32) -> usize {
        self.idle.push(index);
        self.idle.len()
    }

    /// Posts up to `most` of the buffers that became idle last, as one list. `id` is for index 0.
    pub fn post(&mut self, queue: &impl ReceiveQueue<B>, most: usize, id: WorkId) -> DeviceResult {
        let indices = self.idle.drain(self.idle.len().saturating_sub(most)..);
        // Counted first: after an error some may be posted, and will complete.
        self.posted += indices.len();
        let receives = indices.map(|it| (id.encode() + u64::from(it), &self.buffers[it as usize]));
        queue.post_receives(frame::HEADER_OFFSET, receives)
    }
}

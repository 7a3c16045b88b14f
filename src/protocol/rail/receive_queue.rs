//! The buffers of one receive queue, shared or not. Each is posted, in use, or idle.

use super::Slab;
use super::pinned::Charge;
use crate::protocol::fabric::{Buffer, ReceiveQueue};
use crate::protocol::fault::DeviceError;
use crate::protocol::ids::WorkId;
use crate::protocol::wire::frame::HEADER_OFFSET;

pub struct ReceiveBuffers<B> {
    buffers: Vec<B>,
    idle: Vec<u32>,
    posted: usize,
    charges: Vec<Charge>,
}

impl<B: Buffer> ReceiveBuffers<B> {
    pub fn new(slab: Slab<B>) -> Self {
        let mut queue = Self { buffers: vec![], idle: vec![], posted: 0, charges: vec![] };
        queue.extend(slab);
        queue
    }

    /// Adds idle buffers.
    pub fn extend(&mut self, Slab { buffers, charge }: Slab<B>) {
        let first = self.buffers.len() as u32;
        self.buffers.extend(buffers);
        self.charges.push(charge);
        self.idle.reserve(self.buffers.len());
        self.idle.extend(first..self.buffers.len() as u32);
    }

    pub fn buffer(&self, index: u32) -> &B {
        &self.buffers[index as usize]
    }

    pub fn total(&self) -> usize {
        self.buffers.len()
    }

    pub fn idle(&self) -> usize {
        self.idle.len()
    }

    pub fn posted(&self) -> usize {
        self.posted
    }

    pub fn in_use(&self) -> usize {
        self.buffers.len() - self.posted - self.idle.len()
    }

    /// Notes that a posted buffer has completed.
    pub fn complete(&mut self) {
        self.posted -= 1;
    }

    pub fn release(&mut self, index: u32) {
        self.idle.push(index);
    }

    /// Posts the `count` buffers that became idle last, as one list.
    pub fn post(
        &mut self,
        queue: &impl ReceiveQueue<B>,
        count: usize,
        work_id: impl Fn(u32) -> WorkId,
    ) -> Result<(), DeviceError> {
        // Counted first: after an error some may be posted, and will complete.
        self.posted += count;
        let indices = self.idle.drain(self.idle.len() - count..);
        let receives =
            indices.map(|index| (work_id(index).encode(), &self.buffers[index as usize]));
        queue.post_receives(HEADER_OFFSET, receives)
    }
}

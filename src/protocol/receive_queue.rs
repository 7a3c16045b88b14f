//! The buffers of one receive queue, shared or not. Each is posted, in use, or idle.

use super::fabric::{Fabric, Receiver};
use super::fault::DeviceError;
use super::frame::HEADER_OFFSET;
use super::work_id::{Home, WorkId};

pub struct ReceiveQueue<F: Fabric> {
    buffers: Vec<F::Buffer>,
    idle: Vec<u32>,
    posted: usize,
}

impl<F: Fabric> ReceiveQueue<F> {
    pub fn new() -> Self {
        Self { buffers: Vec::new(), idle: Vec::new(), posted: 0 }
    }

    /// Adds idle buffers.
    pub fn extend(&mut self, buffers: Vec<F::Buffer>) {
        let first = self.buffers.len() as u32;
        self.buffers.extend(buffers);
        self.idle.reserve(self.buffers.len());
        self.idle.extend(first..self.buffers.len() as u32);
    }

    pub fn buffers(&self) -> &[F::Buffer] {
        &self.buffers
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
    #[inline]
    pub fn complete(&mut self) {
        self.posted -= 1;
    }

    #[inline]
    pub fn release(&mut self, slot: u32) {
        self.idle.push(slot);
    }

    /// Posts the `count` buffers that became idle last, as one list.
    pub fn refill(
        &mut self,
        fabric: &mut F,
        target: Receiver<'_, F>,
        home: Home,
        count: usize,
    ) -> Result<(), DeviceError> {
        // Counted first: after an error some may be posted, and will complete.
        self.posted += count;
        let slots = self.idle.drain(self.idle.len() - count..);
        let receives = slots
            .map(|slot| (WorkId::Receive { home, slot }.encode(), &self.buffers[slot as usize]));
        fabric.post_receives(target, HEADER_OFFSET, receives)
    }
}

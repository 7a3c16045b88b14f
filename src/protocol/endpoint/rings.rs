//! The eager RDMA rings that peers write to. Every poll visits the hot ones and looks at one cold
//! one, so an idle poll costs the same however many there are.

use std::sync::Arc;

use super::EndpointHandle;
use crate::protocol::fabric::Fabric;
use crate::protocol::ids::QpId;
use crate::protocol::qp::eager_rdma::RingReader;
use crate::protocol::rail::Charge;

/// Empty polls after which a ring is cold.
const POLLS_UNTIL_COLD: u32 = 4096;

pub struct Ring<F: Fabric> {
    pub reader: RingReader<F::Buffer>,
    pub qp: QpId,
    pub endpoint: Arc<EndpointHandle<F>>,
    pub empty_polls: u32,
    pub _charge: Charge,
}

pub struct Rings<F: Fabric> {
    pub hot: Vec<Box<Ring<F>>>,
    cold: Vec<Box<Ring<F>>>,
    next_cold: usize,
    /// Nothing more is taken from these, but a device may still write to them.
    closed: Vec<Box<Ring<F>>>,
}

impl<F: Fabric> Rings<F> {
    pub fn new() -> Self {
        Self { hot: Vec::new(), cold: Vec::new(), next_cold: 0, closed: Vec::new() }
    }

    pub fn open_ids(&self) -> Vec<QpId> {
        self.hot.iter().chain(&self.cold).map(|ring| ring.qp).collect()
    }

    pub fn of(&mut self, qp: QpId) -> Option<&mut RingReader<F::Buffer>> {
        Some(&mut self.hot.iter_mut().chain(&mut self.cold).find(|ring| ring.qp == qp)?.reader)
    }

    pub fn close(&mut self, qp: QpId) {
        for open in [&mut self.hot, &mut self.cold] {
            self.closed.extend(open.extract_if(.., |ring| ring.qp == qp));
        }
    }

    pub fn remove(&mut self, qp: QpId) -> Option<Box<Ring<F>>> {
        self.closed.extract_if(.., |ring| ring.qp == qp).next()
    }

    /// A hot ring has been found empty.
    #[inline(always)]
    pub fn note_empty(&mut self, index: usize) {
        self.hot[index].empty_polls += 1;
        if self.hot[index].empty_polls > POLLS_UNTIL_COLD {
            self.cool(index);
        }
    }

    #[cold]
    fn cool(&mut self, index: usize) {
        self.hot[index].empty_polls = 0;
        self.cold.push(self.hot.swap_remove(index));
    }

    #[inline(always)]
    pub fn look_at_cold(&mut self) {
        let Some(last) = self.cold.len().checked_sub(1) else { return };
        self.next_cold = self.next_cold.wrapping_sub(1).min(last);
        let ring = &self.cold[self.next_cold].reader;
        if !ring.is_empty() || ring.has_unit_to_clear() {
            self.warm();
        }
    }

    #[cold]
    fn warm(&mut self) {
        self.hot.push(self.cold.swap_remove(self.next_cold));
    }
}

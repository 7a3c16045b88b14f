//! The eager RDMA rings that peers write to. Every poll visits the hot ones and looks at one cold
//! one, so an idle poll costs the same however many there are.

use super::*;

/// Empty polls after which a ring is cold.
const POLLS_UNTIL_COLD: u32 = 4096;

pub struct Ring<F: Fabric> {
    pub reader: RingReader<F::Buffer>,
    pub qp: QpId,
    pub endpoint: Handle<F>,
    pub empty_polls: u32,
}

#[derive_where(Default)]
pub struct Rings<F: Fabric> {
    hot: Vec<Box<Ring<F>>>,
    cold: Vec<Box<Ring<F>>>,
    next_cold: usize,
    /// Nothing more is taken from these, but a device may still write to them.
    closed: Vec<Box<Ring<F>>>,
}

impl<F: Fabric, C: Client> Btl<F, C> {
    pub fn rings(&mut self) -> &mut Rings<F> {
        &mut self.rings
    }
}

impl<F: Fabric> Rings<F> {
    pub fn add(&mut self, reader: RingReader<F::Buffer>, qp: QpId, endpoint: Handle<F>) {
        self.hot.push(Box::new(Ring { reader, qp, endpoint, empty_polls: 0 }));
    }

    pub fn hot(&mut self) -> &mut [Box<Ring<F>>] {
        &mut self.hot
    }

    pub fn open_ids(&self) -> Vec<QpId> {
        self.hot.iter().chain(&self.cold).map(|ring| ring.qp).collect()
    }

    pub fn of(&mut self, qp: QpId) -> Option<&mut RingReader<F::Buffer>> {
        Some(&mut self.hot.iter_mut().chain(&mut self.cold).find(|ring| ring.qp == qp)?.reader)
    }

    /// Of a ring in any state.
    pub fn count_of(&self, qp: QpId) -> Option<&Count<F::Buffer>> {
        let mut rings = self.hot.iter().chain(&self.cold).chain(&self.closed);
        Some(&rings.find(|ring| ring.qp == qp)?.reader.count)
    }

    pub fn close(&mut self, qp: QpId) {
        self.closed.extend(self.hot.extract_if(.., |ring| ring.qp == qp));
        self.closed.extend(self.cold.extract_if(.., |ring| ring.qp == qp));
    }

    pub fn remove(&mut self, qp: QpId) -> Option<Ring<F>> {
        self.closed.extract_if(.., |ring| ring.qp == qp).next().map(|ring| *ring)
    }

    /// A hot ring has been found empty.
    pub fn note_empty(&mut self, index: usize) {
        self.hot[index].empty_polls += 1;
        if self.hot[index].empty_polls > POLLS_UNTIL_COLD {
            move_ring(&mut self.hot, index, &mut self.cold);
        }
    }

    #[inline(always)]
    pub fn look_at_cold(&mut self) {
        let Some(last) = self.cold.len().checked_sub(1) else { return };
        self.next_cold = self.next_cold.wrapping_sub(1).min(last);
        let ring = &self.cold[self.next_cold].reader;
        if !ring.is_empty() || ring.has_unit_to_clear() {
            move_ring(&mut self.cold, self.next_cold, &mut self.hot);
        }
    }
}

#[cold]
fn move_ring<F: Fabric>(from: &mut Vec<Box<Ring<F>>>, index: usize, to: &mut Vec<Box<Ring<F>>>) {
    from[index].empty_polls = 0;
    to.push(from.swap_remove(index));
}

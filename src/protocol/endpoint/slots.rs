//! The short path for a put, a get or an atomic that takes one request.
//!
//! The process has a few slots. Each has a CQE set aside on every rail, and a WQE in every RMA queue
//! pair, so an operation that finds one free is in no other account.

use super::*;

/// One for each bit of a word.
pub const MAX_SLOTS: usize = 64;
const NO_QP: QpId = QpId(u64::MAX);

/// An open RMA queue pair, on which a request's completion is all that an operation needs.
pub struct Target<F: Fabric> {
    pub handle: F::QueuePair,
    pub id: QpId,
    /// The place of its key in a registration handle.
    pub remote: usize,
    pub terms: Terms,
    /// Whether the two devices do atomics between them.
    pub has_atomics: bool,
}

pub struct Slots<K> {
    /// One bit for each slot.
    all: u64,
    free: u64,
    finished: u64,
    /// A slot whose queue pair has closed has no cookie, and stays taken until that is destroyed.
    slots: [(QpId, Option<K>); MAX_SLOTS],
}

fn take_lowest(bits: &mut u64) -> usize {
    let index = bits.trailing_zeros() as usize;
    *bits &= *bits - 1;
    index
}

impl<F: Fabric, C: Client> Btl<F, C> {
    /// Posts an operation, unless it cannot take the short path.
    #[inline(always)]
    pub fn start_in_slot(
        &mut self,
        to: &Target<F>,
        operation: &RmaOperation<F>,
        cookie: impl FnOnce() -> C::Cookie,
    ) -> Option<DeviceResult> {
        let Self { slots, counters, rma_bytes, .. } = self;
        let (at, bytes) = (operation.remote(to.remote), operation.action.bytes());
        let fits = slots.free != 0 && bytes.wrapping_sub(1) < to.terms.max_request_bytes as usize;
        let memory = operation.memory.as_ref().filter(|_| fits)?;
        let (count, request) = match operation.action {
            Action::Put { .. } => (&mut counters.puts, Operation::Write(at)),
            Action::Get { .. } => (&mut counters.gets, Operation::Read(at)),
            Action::Atomic(_) if !to.has_atomics => return None,
            Action::Atomic(atomic) => (&mut counters.device_atomics, Operation::Atomic(at, atomic)),
        };
        let inline = matches!(request, Operation::Write(_)) && bytes <= to.terms.inline_bytes;
        *count += 1;
        counters.work_requests += 1;
        counters.inline_requests += u64::from(inline);
        rma_bytes[to.id.rail()] += bytes as u64;
        let slot = take_lowest(&mut slots.free);
        // A free slot has nothing to drop.
        mem::forget(mem::replace(&mut slots.slots[slot], (to.id, Some(cookie()))));

        let id = WorkId::Slot { qp: to.id, slot: slot as u32 }.encode();
        let data = Data::Memory { memory, range: 0..bytes, inline };
        Some(to.handle.post(WorkRequest { id, signaled: true, operation: request, data }))
    }

    /// Takes a request's success.
    pub fn complete_slot(&mut self, slot: u32) {
        let slot = slot as usize % MAX_SLOTS;
        self.slots.finished |= u64::from(self.slots.slots[slot].1.is_some()) << slot;
        self.counters.send_completions += 1;
    }
}

impl<K> Default for Slots<K> {
    fn default() -> Self {
        Self::new(0)
    }
}

impl<K> Slots<K> {
    pub fn new(count: usize) -> Self {
        let all = ((1u128 << count) - 1) as u64;
        Self { all, free: all, finished: 0, slots: [const { (NO_QP, None) }; _] }
    }

    pub fn has_finished(&self) -> bool {
        self.finished != 0
    }

    pub fn take_finished(&mut self) -> Option<K> {
        let slot = self.has_finished().then(|| take_lowest(&mut self.finished))?;
        self.free |= 1 << slot;
        self.slots[slot].1.take()
    }

    /// Each operation in flight, with its queue pair.
    pub fn in_flight(&mut self) -> impl Iterator<Item = (QpId, &mut Option<K>)> {
        let unfinished =
            self.slots.iter_mut().zip(0..).filter(|(_, slot)| self.finished >> slot & 1 == 0);
        unfinished.filter_map(|((qp, cookie), _)| cookie.is_some().then_some((*qp, cookie)))
    }

    /// The queue pair has been destroyed, and has no completion left.
    pub fn give_back(&mut self, qp: QpId) {
        for (slot, (owner, cookie)) in self.slots.iter().enumerate() {
            self.free |= u64::from(*owner == qp && cookie.is_none()) << slot;
        }
    }

    pub fn taken(&self) -> u32 {
        (self.all ^ self.free).count_ones()
    }
}

//! The short path for a put or a get that takes one request.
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
    /// These two follow from that, and are kept to save instructions.
    pub rail: usize,
    pub first_slot: u64,
    /// The place of its key in a registration handle.
    pub remote: usize,
    pub params: ConnectionParams,
    pub uses: u64,
}

/// An operation is kept with its cookie, since it may have to be posted again.
type Slot<F, K> = (QpId, Option<(K, RmaOperation<F>)>);

pub struct Slots<F: Fabric, K> {
    /// One bit for each slot.
    all: u64,
    free: u64,
    finished: u64,
    /// A slot whose queue pair has closed is empty, and stays taken until its request completes or that
    /// is destroyed.
    slots: [Slot<F, K>; MAX_SLOTS],
}

fn take_lowest(bits: &mut u64) -> usize {
    let index = bits.trailing_zeros() as usize;
    *bits &= *bits - 1;
    index
}

impl<F: Fabric, C: Client> Btl<F, C> {
    pub fn slots(&mut self) -> &mut Slots<F, C::Cookie> {
        &mut self.slots
    }

    /// Posts an operation, unless it cannot take the short path.
    #[inline(always)]
    pub fn start_in_slot(
        &mut self,
        to: &mut Target<F>,
        operation: &RmaOperation<F>,
        cookie: impl FnOnce() -> C::Cookie,
    ) -> Option<DeviceResult> {
        let Self { slots, counters, rma_bytes, .. } = self;
        let (at, bytes) = (operation.remote(to.remote), operation.action.bytes());
        let fits = slots.free != 0 && bytes.wrapping_sub(1) < to.params.max_request_bytes as usize;
        let memory = operation.memory.as_ref().filter(|_| fits)?;
        let (count, request) = match operation.action {
            Action::Put { .. } => (&mut counters.puts, Operation::Write(at)),
            Action::Get { .. } => (&mut counters.gets, Operation::Read(at)),
            Action::Atomic(_) => return None,
        };
        let inline = matches!(request, Operation::Write(_)) && bytes <= to.params.inline_bytes;
        *count += 1;
        to.uses += 1;
        counters.work_requests += 1;
        counters.inline_requests += u64::from(inline);
        rma_bytes[to.rail % MAX_RAILS] += bytes as u64;
        let slot = take_lowest(&mut slots.free);
        // A free slot has nothing to drop.
        mem::forget(mem::replace(
            &mut slots.slots[slot],
            (to.id, Some((cookie(), operation.clone()))),
        ));

        let id = to.first_slot + slot as u64;
        let data = Data::Memory { memory, range: 0..bytes, inline };
        Some(to.handle.post(WorkRequest { id, signaled: true, operation: request, data }))
    }

    /// Takes a request's success.
    pub fn complete_slot(&mut self, slot: u32) {
        self.slots.finished |= 1 << (slot as usize % MAX_SLOTS);
        self.counters.send_completions += 1;
    }
}

impl<F: Fabric, K> Default for Slots<F, K> {
    fn default() -> Self {
        Self::new(0)
    }
}

impl<F: Fabric, K> Slots<F, K> {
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
        self.slots[slot].1.take().map(|(cookie, _)| cookie)
    }

    fn unfinished(&mut self) -> impl Iterator<Item = &mut Slot<F, K>> {
        let unfinished =
            self.slots.iter_mut().zip(0..).filter(|(_, slot)| self.finished >> slot & 1 == 0);
        unfinished.map(|(slot, _)| slot).filter(|(_, operation)| operation.is_some())
    }

    /// The queue pair of each operation in flight.
    pub fn in_flight(&mut self) -> impl Iterator<Item = QpId> {
        self.unfinished().map(|(qp, _)| *qp)
    }

    /// Empties the slots of a queue pair that is closing.
    pub fn take_all(&mut self, qp: QpId) -> impl Iterator<Item = (K, RmaOperation<F>)> {
        self.unfinished().filter(move |(owner, _)| *owner == qp).filter_map(|(_, it)| it.take())
    }

    /// The queue pair has been destroyed, and has no completion left.
    pub fn give_back(&mut self, qp: QpId) {
        for (slot, (owner, cookie)) in self.slots.iter().enumerate() {
            let bit = u64::from(*owner == qp && cookie.is_none()) << slot;
            (self.free, self.finished) = (self.free | bit, self.finished & !bit);
        }
    }

    pub fn taken(&self) -> u32 {
        (self.all ^ self.free).count_ones()
    }
}

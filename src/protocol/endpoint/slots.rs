//! The short path for a put or a get that takes one request.
//!
//! The process has a few slots. Each has a CQE set aside on every rail, and a WQE in every RMA queue
//! pair, so an operation that finds one free is in no other account.

use super::rma::{Action, RmaOperation};
use crate::protocol::counters::Counters;
use crate::protocol::fabric::{Data, Fabric, MAX_RAILS, Operation, QueuePair, Remote, WorkRequest};
use crate::protocol::fault::DeviceError;
use crate::protocol::ids::{QpId, WorkId};

/// One for each bit of a word.
pub const MAX_SLOTS: usize = 64;

/// An open RMA queue pair, on which a request's completion is all that an operation needs.
pub struct Target<F: Fabric> {
    pub handle: F::QueuePair,
    pub id: QpId,
    pub rail: u8,
    /// The place of its key in a registration handle.
    pub remote: u8,
    pub max_bytes: u32,
    pub inline_bytes: usize,
}

pub struct Slots<K> {
    /// One bit for each slot.
    all: u64,
    free: u64,
    finished: u64,
    /// A slot whose queue pair has closed has no cookie, and stays taken until that is destroyed.
    slots: [(QpId, Option<K>); MAX_SLOTS],
    /// The counts of gets, inline puts and other puts.
    started: [u64; 3],
    bytes: [u64; MAX_RAILS],
}

#[inline(always)]
fn take_lowest(bits: &mut u64) -> usize {
    let index = bits.trailing_zeros() as usize;
    *bits &= *bits - 1;
    index
}

impl<K> Slots<K> {
    pub fn new(count: usize) -> Self {
        let (free, slots) = (((1u128 << count) - 1) as u64, [const { (QpId(u64::MAX), None) }; _]);
        Self { all: free, free, finished: 0, slots, started: [0; _], bytes: [0; _] }
    }

    #[inline(always)]
    pub fn can_start<F: Fabric>(&self, to: &Target<F>, action: Action) -> bool {
        let is_atomic = matches!(action, Action::Atomic(_));
        self.free != 0 && !is_atomic && action.bytes().wrapping_sub(1) < to.max_bytes as usize
    }

    #[inline(always)]
    pub fn start<F: Fabric>(
        &mut self,
        to: &Target<F>,
        operation: &RmaOperation<F::Memory>,
        cookie: K,
    ) -> Result<(), DeviceError> {
        let (slot, bytes) = (take_lowest(&mut self.free), operation.action.bytes());
        // A free slot has nothing to drop.
        std::mem::forget(std::mem::replace(&mut self.slots[slot], (to.id, Some(cookie))));
        // A copy, so that indexing does not force the whole operation into memory.
        let key = { operation.remote_keys }[usize::from(to.remote) % MAX_RAILS];
        let at = Remote { address: operation.remote_address, key };
        let (kind, inline, request) = match operation.action {
            Action::Get { .. } => (0, false, Operation::Read(at)),
            _ if bytes <= to.inline_bytes => (1, true, Operation::Write(at)),
            _ => (2, false, Operation::Write(at)),
        };
        self.started[kind] += 1;
        self.bytes[usize::from(to.rail) % MAX_RAILS] += bytes as u64;
        let memory = operation.memory.as_ref().expect("a put or a get has memory");
        let (id, data) = (
            WorkId::Slot { qp: to.id, slot: slot as u32 },
            Data::Memory { memory, range: 0..bytes, inline },
        );
        to.handle.post(WorkRequest { id: id.encode(), signaled: true, operation: request, data })
    }

    /// Takes a request's success.
    #[inline(always)]
    pub fn complete(&mut self, slot: u32) {
        let slot = slot as usize % MAX_SLOTS;
        self.finished |= u64::from(self.slots[slot].1.is_some()) << slot;
    }

    #[inline(always)]
    pub fn has_finished(&self) -> bool {
        self.finished != 0
    }

    #[inline(always)]
    pub fn take_finished(&mut self) -> Option<K> {
        let (before, slot) =
            (self.finished, self.has_finished().then(|| take_lowest(&mut self.finished))?);
        self.free |= before ^ self.finished;
        self.slots[slot].1.take()
    }

    fn in_flight(&self) -> impl Iterator<Item = usize> {
        let mut taken = self.all ^ self.free ^ self.finished;
        let taken = std::iter::from_fn(move || (taken != 0).then(|| take_lowest(&mut taken)));
        taken.filter(|&slot| self.slots[slot].1.is_some())
    }

    /// The queue pair of each operation in flight.
    pub fn qps(&self) -> impl Iterator<Item = QpId> {
        self.in_flight().map(|slot| self.slots[slot].0)
    }

    /// Gives up the operations of a queue pair that is closing.
    pub fn abandon(&mut self, qp: QpId) -> Vec<K> {
        let own: Vec<_> = self.in_flight().filter(|&slot| self.slots[slot].0 == qp).collect();
        own.into_iter().filter_map(|slot| self.slots[slot].1.take()).collect()
    }

    /// The queue pair has been destroyed, and has no completion left.
    pub fn give_back(&mut self, qp: QpId) {
        for (slot, (owner, cookie)) in self.slots.iter().enumerate() {
            self.free |= u64::from(*owner == qp && cookie.is_none()) << slot;
        }
    }

    pub fn taken(&self) -> usize {
        (self.all ^ self.free).count_ones() as usize
    }

    pub fn bytes(&self, rail: usize) -> u64 {
        self.bytes[rail]
    }

    pub fn add_counts(&self, counters: &mut Counters) {
        let [gets, inline_puts, puts] = self.started;
        counters.gets += gets;
        counters.puts += inline_puts + puts;
        counters.inline_requests += inline_puts;
        counters.work_requests += gets + inline_puts + puts;
        counters.send_completions += gets + inline_puts + puts - self.qps().count() as u64;
    }
}

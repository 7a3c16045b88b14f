//! All that a small message needs, behind a lock of its own, so that threads which send to
//! different peers share none.
//!
//! The endpoint's first queue pair grants a budget of sends for which every resource is set aside
//! and none must be signaled. It takes the budget back before it does anything else, and only then
//! enters the sends in its accounts.

use std::hint::cold_path;

use super::eager_rdma::RingWriter;
use crate::protocol::fabric::{Data, Fabric, Operation, QueuePair, WorkRequest};
use crate::protocol::fault::DeviceError;
use crate::protocol::wire::coalesced::Coalesced;
use crate::protocol::wire::frame::{self, Credits, Header, PAYLOAD_OFFSET};
use crate::protocol::wire::{Bytes, Parts, record};

/// The longest message that a budget covers. A byte's range spares every check of an index.
pub const MAX_BUDGET_BYTES: usize = u8::MAX as usize;

/// Inline sends that need no thought.
#[derive(Clone, Copy, Default)]
pub(super) struct Budget {
    pub sends: u32,
    pub max_bytes: u8,
    /// A burst's later messages are refused, so that they can be held.
    pub max_burst: u64,
    pub sequence: u16,
    pub ring: Option<RingWriter>,
    /// Why the last send failed.
    pub error: Option<DeviceError>,
}

#[repr(C, align(64))]
pub struct FastPath<F: Fabric> {
    frame: [u8; frame::buffer_bytes(2 * MAX_BUDGET_BYTES)],
    pub(super) budget: Budget,
    /// With the identifier of its unsignaled requests.
    pub(super) queue_pair: Option<(F::QueuePair, u64)>,
    /// The messages since the transport's epoch became `burst_epoch`.
    burst: u64,
    burst_epoch: u64,
    /// The frame that a burst's messages join. There is no budget meanwhile.
    pub(in crate::protocol) held: Option<Coalesced>,
}

impl<F: Fabric> FastPath<F> {
    pub fn new() -> Self {
        let (budget, burst, burst_epoch) = Default::default();
        Self { frame: [0; _], budget, queue_pair: None, burst, burst_epoch, held: None }
    }

    /// Which one of its burst the last message was, counted from 1.
    pub fn burst(&self) -> u64 {
        if self.held.is_some() { u64::MAX } else { self.burst }
    }

    /// Posts a message if the budget covers it, and says whether it does.
    #[inline(always)]
    pub fn post(&mut self, epoch: u64, tag: u8, parts: Parts<'_>) -> bool {
        self.burst = if self.burst_epoch == epoch { self.burst + 1 } else { 1 };
        self.burst_epoch = epoch;
        let (budget, [head, data]) = (&mut self.budget, parts.map(<[u8]>::len));
        let bytes = head + data;
        if budget.sends == 0 || self.burst > budget.max_burst {
            return false;
        }
        let (queue_pair, id) = self.queue_pair.as_ref().expect("a budget has its queue pair");
        if head | data > MAX_BUDGET_BYTES || bytes > budget.max_bytes.into() {
            return false;
        }
        let (frame, sequence) = (&mut self.frame[..], budget.sequence);
        (budget.sends, budget.sequence) = (budget.sends - 1, sequence.wrapping_add(1));
        if budget.ring.as_ref().is_some_and(RingWriter::has_checksum) {
            record::zero_last_line(frame, bytes);
        }
        frame.write_parts(PAYLOAD_OFFSET, parts);
        let header = Header { sequence, tag, credits: Credits::NONE };
        let post = |operation, bytes: &[u8]| {
            let data = Data::Inline(bytes);
            queue_pair.post(WorkRequest { id: *id, signaled: false, operation, data })
        };
        let outcome = match &mut budget.ring {
            Some(ring) => {
                let range = record::seal(frame, bytes, header, ring.has_checksum());
                post(Operation::Write(ring.advance(bytes).plus(range.start)), &frame[range])
            }
            None => {
                let range = header.seal(frame, bytes);
                post(Operation::Send, &frame[range])
            }
        };
        if let Err(error) = outcome {
            cold_path();
            (budget.error, budget.max_burst) = (Some(error), 0);
        }
        true
    }

    /// Whether the device has refused a post, which the queue pair has yet to hear.
    pub fn has_failed(&self) -> bool {
        self.budget.max_burst == 0
    }
}

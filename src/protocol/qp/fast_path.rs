//! All that a small message needs, behind a lock of its own, so that threads which send to
//! different peers share none.
//!
//! The endpoint's first queue pair grants a budget of sends for which every resource is set aside
//! and none must be signaled. It takes the budget back before it does anything else, and only then
//! enters the sends in its accounts.

use super::*;

/// The longest message that a budget covers. A byte's range spares every check of an index.
pub const MAX_BUDGET_BYTES: usize = u8::MAX as usize;
/// The room that the fast path needs in a chunk, with nothing checked but each part's length.
const FRAME_BYTES: usize = frame::buffer_bytes(2 * MAX_BUDGET_BYTES);
/// One budget takes at most this part of the rail's spare CQEs, so that many peers can have one.
const BUDGETS_PER_RAIL: usize = 32;

/// Inline sends that need no thought.
#[derive(Default)]
struct Budget {
    sends: u32,
    max_bytes: u8,
    /// A burst's later messages are refused, so that they can be held.
    max_burst: u64,
    sequence: u16,
    ring: Option<RingWriter>,
    /// The log's.
    chunk: Chunk,
    /// Why the last send failed.
    error: Option<DeviceError>,
}

#[repr(C, align(64))]
pub struct FastPath<F: Fabric> {
    budget: Budget,
    /// With the identifier of its unsignaled requests.
    queue_pair: Option<(F::QueuePair, u64)>,
    /// The messages since the transport's epoch became `burst_epoch`.
    burst: u64,
    burst_epoch: u64,
    /// The frame that a burst's messages join. There is no budget meanwhile.
    pub(in crate::protocol) held: Option<Coalesced>,
}

impl<F: Fabric> Default for FastPath<F> {
    fn default() -> Self {
        let (budget, burst, burst_epoch) = Default::default();
        Self { budget, queue_pair: None, burst, burst_epoch, held: None }
    }
}

impl<F: Fabric> FastPath<F> {
    fn next_in_burst(&self, epoch: u64) -> u64 {
        if self.burst_epoch == epoch { self.burst + 1 } else { 1 }
    }

    /// Counts a message that no budget or frame has taken, and says which of its burst it is.
    pub fn count(&mut self, epoch: u64) -> u64 {
        (self.burst, self.burst_epoch) = (self.next_in_burst(epoch), epoch);
        if self.held.is_some() { u64::MAX } else { self.burst }
    }

    /// Posts a message if the budget covers it, and says whether it does.
    #[inline(always)]
    pub fn post(&mut self, epoch: u64, tag: u8, parts: Parts<'_>) -> bool {
        let (burst, budget, bytes) = (self.next_in_burst(epoch), &mut self.budget, bytes_in(parts));
        if budget.sends == 0 || burst > budget.max_burst || bytes > budget.max_bytes.into() {
            return false;
        }
        let Some(frame) = budget.chunk.push(FRAME_BYTES, bytes) else {
            return false;
        };
        (self.burst, self.burst_epoch) = (burst, epoch);
        let (queue_pair, id) = self.queue_pair.as_ref().expect("a budget has its queue pair");

        let sequence = budget.sequence;
        (budget.sends, budget.sequence) = (budget.sends - 1, sequence.wrapping_add(1));
        if budget.ring.as_ref().is_some_and(RingWriter::has_checksum) {
            record::zero_last_line(frame, bytes);
        }
        Chunk::label(frame, bytes, budget.ring.is_some());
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

/// The endpoint's fast path, while a queue pair serves it.
pub(super) struct Served<F: Fabric>(Arc<Lock<FastPath<F>>>);

impl<F: Fabric> Drop for Served<F> {
    fn drop(&mut self) {
        self.0.lock().queue_pair = None;
    }
}

impl<F: Fabric> Qp<F> {
    pub fn serve(&mut self, fast_path: Arc<Lock<FastPath<F>>>) {
        let id = WorkId::Send { qp: self.id, unsignaled: 0, is_read: false }.encode();
        fast_path.lock().queue_pair = Some((self.handle.clone(), id));
        self.served = Some(Served(fast_path));
    }

    /// Lets the fast path send messages of up to `max_bytes` until one must be signaled, or be
    /// followed by a read of the count.
    pub fn grant_budget(&mut self, rail: &mut Rail<F>, max_bytes: usize, max_burst: u64) {
        let Outgoing { ring, sequence, granted: 0, .. } = self.outgoing else { return };
        let room_bytes = self.terms.inline_bytes.checked_sub(self.framing_bytes(true));
        let (Some(served), Some(room_bytes)) = (&self.served, room_bytes) else { return };
        let records = |ring: RingWriter| ring.free_bytes() / record::stride_bytes(MAX_BUDGET_BYTES);
        let credits = ring.map_or(self.credits.available, records);
        let cqes = rail.spare_cqes().saturating_sub(self.queue.in_flight) / BUDGETS_PER_RAIL;
        let frames = usize::from(self.log.frames_until_read(sequence)).saturating_sub(1);
        self.outgoing.granted =
            self.queue.room_unsignaled(ring.is_none()).min(credits).min(cqes).min(frames);
        if let sends @ 1.. = self.outgoing.granted as u32 {
            let max_bytes = max_bytes.min(room_bytes).min(MAX_BUDGET_BYTES) as u8;
            self.log.reserve(rail, sequence, FRAME_BYTES);
            let chunk = mem::take(&mut self.log.chunk);
            served.0.lock().budget =
                Budget { sends, max_bytes, max_burst, sequence, ring, chunk, error: None };
            // One more is for the no-op that may have to follow them.
            rail.take_cqes(self.outgoing.granted + 1);
            self.list(rail);
        }
    }

    pub fn take_back_budget(&mut self, rail: &mut Rail<F>) {
        if self.outgoing.granted > 0 {
            self.enter_budget(rail);
        }
    }

    #[inline(never)]
    fn enter_budget(&mut self, rail: &mut Rail<F>) {
        let Served(it) = self.served.as_ref().expect("a budget has its fast path");
        let Budget { sends: left, sequence, ring, chunk, error, .. } =
            mem::take(&mut it.lock().budget);
        let sends = mem::take(&mut self.outgoing.granted) - left as usize;
        let starts_batch = sends > 0 && self.queue.unsignaled.requests == 0;
        rail.give_cqes(left as usize + usize::from(!starts_batch));
        (self.outgoing.sequence, self.outgoing.ring, self.log.chunk) = (sequence, ring, chunk);
        self.queue.add_requests(sends, ring.is_none());
        self.credits.available -= if ring.is_none() { sends } else { 0 };
        self.outgoing.messages += sends as u64;
        let (counters, sends) = (rail.counters(), sends as u64);
        counters.messages_sent += sends;
        counters.work_requests += sends;
        counters.inline_requests += sends;
        counters.header_bytes += sends * self.framing_bytes(true) as u64;
        *if ring.is_some() { &mut counters.ring_writes } else { &mut counters.sends } += sends;
        error.into_iter().for_each(|error| self.fail(rail, error));
    }
}

//! All that the common message needs, behind a lock of its own, so that threads which send to
//! different peers share none.
//!
//! It spends a budget of sends for which every resource is set aside and none must be signaled. A
//! budget with send buffers covers longer messages than those that go inline.

mod grant;
mod held;

pub(super) use self::grant::Served;
pub use self::held::Held;
use super::*;

/// The longest inline message that a budget covers. A byte's range spares every check of an index.
pub const MAX_BUDGET_BYTES: usize = u8::MAX as usize;
/// The room that the fast path needs in a chunk, with nothing checked but each part's length.
const FRAME_BYTES: usize = frame::buffer_bytes(2 * MAX_BUDGET_BYTES);
/// The longest record that has a checksum by default.
const MAX_WARMED_BYTES: usize = record::stride_bytes(config::MAX_CHECKSUM_BYTES);

/// Sends that need no thought.
#[derive(Default)]
struct Budget {
    sends: u32,
    max_bytes: u8,
    /// A burst's later messages are refused, so that they can be held.
    max_burst: u64,
    sequence: u16,
    ring: Option<RingWriter>,
    /// The log's. An empty one has no room for any frame.
    chunk: Chunk,
    /// Why the last send failed.
    error: Option<DeviceError>,
}

#[derive_where(Default)]
#[repr(C, align(64))]
pub struct FastPath<F: Fabric> {
    budget: Budget,
    /// With the identifier of its unsignaled requests.
    queue_pair: Option<(F::QueuePair, u64)>,
    /// The messages since the transport's epoch became `burst_epoch`.
    burst: u64,
    burst_epoch: u64,
    /// There is no budget meanwhile.
    held: Option<Held<F::Buffer>>,
    /// One for each send that a budget with send buffers has left, and those that it has posted.
    buffers: Vec<SendBuffer<F::Buffer>>,
    sent: Vec<Sent<F::Buffer>>,
    /// The lengths that they cover.
    buffered_bytes: Range<usize>,
    /// Whether those go to the ring, as the inline ones do if there is one.
    buffers_by_ring: bool,
    /// The transport's epoch when the last of them was posted.
    buffered_epoch: u64,
}

impl<F: Fabric> FastPath<F> {
    fn next_in_burst(&self, epoch: u64) -> u64 {
        if self.burst_epoch == epoch { self.burst + 1 } else { 1 }
    }

    /// Counts a message that no inline budget or frame has taken, and says which of its burst it is.
    pub fn count(&mut self, epoch: u64) -> u64 {
        (self.burst, self.burst_epoch) = (self.next_in_burst(epoch), epoch);
        if self.held.is_some() { u64::MAX } else { self.burst }
    }

    #[inline(always)]
    pub fn held(&mut self) -> &mut Option<Held<F::Buffer>> {
        &mut self.held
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
        let header = Header { sequence, tag, credits: Credits::NONE };
        let post = |operation, bytes: &[u8]| {
            let data = Data::Inline(bytes);
            queue_pair.post(WorkRequest { id: *id, signaled: false, operation, data })
        };
        let outcome = match &mut budget.ring {
            Some(ring) => {
                let range = record::write(frame, parts, header, ring.has_checksum());
                Chunk::label(frame, bytes, true);
                post(Operation::Write(ring.advance(bytes).plus(range.start)), &frame[range])
            }
            None => {
                Chunk::label(frame, bytes, false);
                frame.write_parts(PAYLOAD_OFFSET, parts);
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

    /// The same for a message that does not go inline. It is this one of its `burst`, in this `epoch`.
    #[inline(always)]
    pub fn post_buffered(&mut self, (epoch, burst): (u64, u64), tag: u8, parts: Parts<'_>) -> bool {
        let (budget, bytes) = (&mut self.budget, bytes_in(parts));
        let is_covered = self.buffered_bytes.contains(&bytes) && burst.max(1) <= budget.max_burst;
        if budget.sends == 0 || !is_covered {
            return false;
        }
        let (queue_pair, id) = self.queue_pair.as_ref().expect("a budget has its queue pair");
        let mut buffer = self.buffers.pop().expect("each send has its buffer");
        let header = Header { sequence: budget.sequence, tag, credits: Credits::NONE };
        (budget.sends, budget.sequence) = (budget.sends - 1, budget.sequence.wrapping_add(1));
        buffer.memory.write_parts(PAYLOAD_OFFSET, parts);
        let ring = budget.ring.as_mut().filter(|_| self.buffers_by_ring);
        let (operation, range) = seal(&mut *buffer.memory, bytes, header, ring);
        let sent = self.sent.push_mut(Sent::new(buffer, Some((header, bytes))));
        let data = Data::Buffer(&*sent.buffer().memory, range);
        if let Err(error) =
            queue_pair.post(WorkRequest { id: *id, signaled: false, operation, data })
        {
            cold_path();
            (budget.error, budget.max_burst) = (Some(error), 0);
        }
        // The replay log keeps a buffer until it has left the nearest cache. Writing to the next one
        // brings it back while this message travels. Within a burst, that would only delay the next send.
        let is_first = mem::replace(&mut self.buffered_epoch, epoch) != epoch;
        if is_first && let Some(next) = self.buffers.last_mut() {
            next.memory.zero(0..record::stride_bytes(bytes).min(MAX_WARMED_BYTES));
        }
        true
    }

    /// Whether the device has refused a post, which the queue pair has yet to hear.
    pub fn has_failed(&self) -> bool {
        self.budget.max_burst == 0
    }
}

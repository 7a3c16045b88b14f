//! An endpoint's first queue pair grants the fast path its budget. It takes the budget back before
//! it posts anything, and only then enters the sends in its accounts.

use super::*;
use crate::lock::Guard;

/// One budget takes at most this part of the rail's spare CQEs, so that many peers can have one.
const BUDGETS_PER_RAIL: usize = 32;

/// The endpoint's fast path, while a queue pair serves it.
pub struct Served<F: Fabric>(Arc<Lock<FastPath<F>>>);

impl<F: Fabric> Drop for Served<F> {
    fn drop(&mut self) {
        let mut it = self.0.lock();
        (it.queue_pair, it.buffers, it.sent) = Default::default();
        it.held.take_if(|held| held.is_in_buffer());
    }
}

impl<F: Fabric> Qp<F> {
    pub fn serve(&mut self, fast_path: Arc<Lock<FastPath<F>>>) {
        let id = WorkId::Send { qp: self.id, unsignaled: 0, is_read: false }.encode();
        fast_path.lock().queue_pair = Some((self.handle.clone(), id));
        self.served = Some(Served(fast_path));
    }

    /// Takes back all that the fast path has of the rail's.
    pub fn stop_serving(&mut self, rail: &mut Rail<F>) {
        self.take_back_budget(rail);
        if let Some(served) = self.served.take() {
            served.0.lock().held.iter_mut().for_each(|held| held.give_back_buffer(rail));
        }
    }

    /// How many frames of up to `bytes` may go until one must be signaled, or be followed by a read
    /// of the count.
    #[inline(always)]
    fn room_in_budget(&self, rail: &Rail<F>, ring: Option<RingWriter>, bytes: usize) -> usize {
        let records = |ring: RingWriter| ring.free_bytes() / record::stride_bytes(bytes);
        let credits = ring.map_or(self.credits.available(), records);
        let cqes = rail.spare_cqes().saturating_sub(self.queue.in_flight()) / BUDGETS_PER_RAIL;
        let frames = usize::from(self.log.frames_until_read(self.outgoing.sequence));
        let requests = self.queue.room_unsignaled(ring.is_none());
        requests.min(credits).min(cqes).min(frames.saturating_sub(1))
    }

    /// How many buffers of a class it may set aside, for `most_bytes` in all.
    pub(super) fn spare_buffers(
        &self,
        rail: &mut Rail<F>,
        class: usize,
        most_bytes: usize,
    ) -> usize {
        let held_bytes = self.queue.held_bytes();
        let most_bytes = most_bytes.min(MAX_HELD_BYTES.saturating_sub(held_bytes));
        rail.free_list(class).spare(held_bytes, most_bytes)
    }

    fn note_budget(&mut self, rail: &mut Rail<F>, sends: u32) {
        self.outgoing.granted = sends as usize;
        // One more is for the no-op that may have to follow them.
        rail.take_cqes(self.outgoing.granted + 1);
        self.list(rail);
    }

    /// The longest inline message that a budget can cover, if the queue takes `max_bytes`.
    fn max_inline_bytes(&self, max_bytes: usize) -> Option<u8> {
        let room_bytes = self.params.inline_bytes.checked_sub(self.framing_bytes(true))?;
        Some(max_bytes.min(room_bytes).min(MAX_BUDGET_BYTES) as u8)
    }

    #[inline(always)]
    fn lend_chunk(&mut self, rail: &mut Rail<F>) -> Chunk {
        mem::take(self.log.reserve(rail, self.outgoing.sequence, FRAME_BYTES))
    }

    fn fast_path(&self) -> Guard<'_, FastPath<F>> {
        self.served.as_ref().expect("a budget has its fast path").0.lock()
    }

    /// Lets the fast path send inline messages of up to `max_bytes`.
    pub fn grant_budget(&mut self, rail: &mut Rail<F>, max_bytes: usize, max_burst: u64) {
        let Outgoing { ring, sequence, granted: 0, .. } = self.outgoing else { return };
        let (Some(_), Some(max_bytes)) = (&self.served, self.max_inline_bytes(max_bytes)) else {
            return;
        };
        if let sends @ 1.. = self.room_in_budget(rail, ring, MAX_BUDGET_BYTES) as u32 {
            let chunk = self.lend_chunk(rail);
            self.fast_path().budget =
                Budget { sends, max_bytes, max_burst, sequence, ring, chunk, error: None };
            self.note_budget(rail, sends);
        }
    }

    /// Lets it send longer messages too, of up to `bytes`, if it has been sending many. So few peers
    /// have send buffers set aside, and few of those go unused.
    pub fn grant_buffers(&mut self, rail: &mut Rail<F>, bytes: usize, max_burst: u64) {
        let Outgoing { ring, sequence, granted: 0, .. } = self.outgoing else { return };
        if !self.outgoing.wants_buffers || self.served.is_none() {
            return;
        }
        // It covers no message that has a better way to go.
        let mut min_bytes = (self.params.inline_bytes + 1).saturating_sub(self.framing_bytes(true));
        let mut buffers_ring = ring;
        if let Some(too_small) = buffers_ring.take_if(|ring| ring.max_payload_bytes() < bytes) {
            min_bytes = min_bytes.max(too_small.max_payload_bytes() + 1);
        }
        let is_signaled = is_uncopied(self.params.link, bytes + self.framing_bytes(true));
        let is_useless = bytes < min_bytes || is_signaled || max_burst == 0;
        if is_useless || self.log.is_full(sequence, rail.free_log_bytes()) {
            return;
        }
        // Any of its sends may turn out to be of either kind.
        let most = self.room_in_budget(rail, ring, bytes.min(MAX_BUDGET_BYTES));
        let most = most.min(self.room_in_budget(rail, buffers_ring, bytes));
        let class = rail.class_for(bytes);
        let spare = self.spare_buffers(rail, class, self.log.bytes_until_read());
        if let sends @ 1.. = most.min(spare) as u32 {
            let inline = self.max_inline_bytes(bytes).map(|bytes| (bytes, self.lend_chunk(rail)));
            let (max_bytes, chunk) = inline.unwrap_or_default();
            let mut it = self.fast_path();
            it.buffers.extend((0..sends).map(|_| rail.take_buffer(class).expect("it is free")));
            // The one that was freed last is the likeliest to be in the CPU's cache.
            it.buffers.reverse();
            (it.buffered_bytes, it.buffers_by_ring) =
                (min_bytes..bytes + 1, buffers_ring.is_some());
            it.budget = Budget { sends, max_bytes, max_burst, sequence, ring, chunk, error: None };
            drop(it);
            self.note_budget(rail, sends);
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
        let mut it = it.lock();
        let Budget { sends: left, sequence, ring, chunk, error, .. } = mem::take(&mut it.budget);
        let sends = mem::take(&mut self.outgoing.granted) - left as usize;
        let buffered = it.sent.len();
        let by_send = match ring {
            Some(_) if it.buffers_by_ring => 0,
            Some(_) => buffered,
            None => sends,
        };
        self.log.return_chunk(chunk);
        if !mem::take(&mut it.buffered_bytes).is_empty() {
            self.outgoing.wants_buffers = left == 0;
            it.buffers.drain(..).for_each(|unused| rail.give_buffer(unused));
            for sent in it.sent.drain(..) {
                self.log.note_buffer(sent.buffer());
                self.queue.add_buffer(sent);
            }
        }
        drop(it);
        let starts_batch = sends > 0 && self.queue.unsignaled() == 0;
        rail.give_cqes(left as usize + usize::from(!starts_batch));
        (self.outgoing.sequence, self.outgoing.ring) = (sequence, ring.or(self.outgoing.ring));
        self.queue.add_requests(sends, by_send);
        self.credits.spend(by_send);
        self.outgoing.messages += sends as u64;
        let (counters, sends, by_send) = (rail.counters(), sends as u64, by_send as u64);
        counters.messages_sent += sends;
        counters.work_requests += sends;
        counters.inline_requests += sends - buffered as u64;
        counters.sends += by_send;
        counters.ring_writes += sends - by_send;
        counters.header_bytes += by_send * self.framing_bytes(false) as u64;
        counters.header_bytes += (sends - by_send) * self.framing_bytes(true) as u64;
        let credits = mem::take(&mut self.outgoing.deferred_credits);
        if credits != (0, 0) {
            self.add_credits(rail, credits);
        }
        error.into_iter().for_each(|error| self.fail(rail, error));
    }
}

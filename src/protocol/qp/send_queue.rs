//! Send-WQE accounting for one queue pair: what each request in flight holds.
//!
//! Most requests are unsignaled. Their count goes to the next signaled request, whose completion
//! gives back the WQEs, SRQ credits and send buffers of the whole batch.
//!
//! Whoever waits for a resource is owed a completion that frees it. So the request that takes the
//! last WQE or SRQ credit is signaled, and one WQE is kept for a signaled no-op, which ends any
//! other batch.

use super::*;

/// The registered bytes that one queue pair may hold. It covers 400 Gb/s for 20 µs.
pub const MAX_HELD_BYTES: usize = 1 << 20;

/// The WQEs for ordinary requests: two batches, so that one can be posted while one completes.
/// The WQE for a no-op comes out of those, because drivers round a queue up to a power of two.
pub fn depth_for(signal_batch: usize) -> usize {
    (2 * signal_batch).max(128) - 1
}

/// What must happen when a request completes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    /// Nothing, so it can go unsignaled.
    #[default]
    None,
    NoOp,
    /// It brings the peer's count, as every read on a message queue pair does.
    Count,
    /// It ends the oldest stripe of a put, a get or an atomic.
    Stripe,
    /// It shows that the peer has all earlier messages of this queue pair.
    OrderingRead,
    /// It shows that the peer is alive.
    Keepalive,
    /// It shows that the peer has the last message: the one that disconnects or evicts.
    Disconnect,
}

/// A send buffer that has been posted. It cannot be written until the queue gives it back, at its
/// completion or once the queue pair is destroyed.
pub struct Sent<B> {
    buffer: SendBuffer<B>,
    /// The header and the length of its frame, unless it holds something of the transport's own.
    frame: Option<(Header, usize)>,
}

impl<B> Sent<B> {
    pub(super) fn new(buffer: SendBuffer<B>, frame: Option<(Header, usize)>) -> Self {
        Self { buffer, frame }
    }

    pub(super) fn buffer(&self) -> &SendBuffer<B> {
        &self.buffer
    }

    pub(super) fn frame(&self) -> Option<(Header, usize)> {
        self.frame
    }
}

/// Unsignaled requests, and the signaled one that ends them and gives them its purpose.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Batch {
    pub requests: u16,
    credits: u16,
    pub buffers: u16,
    pub purpose: Purpose,
    ends_in_read: bool,
}

#[derive_where(Default)]
pub(super) struct SendQueue<B> {
    /// Without the WQE for a no-op.
    depth: usize,
    signal_batch: usize,
    in_flight: usize,
    /// Each SEND takes one. There is one for every WQE unless the peer's queue is shared.
    srq_credits: usize,
    held_bytes: usize,
    unsignaled: Batch,
    /// Each is owed one completion. Oldest first, as are the buffers.
    signaled: VecDeque<Batch>,
    buffers: VecDeque<Sent<B>>,
    /// Those of sends and writes that have overtaken a read's.
    early_completions: u16,
}

impl<B: Buffer> SendQueue<B> {
    pub fn new(depth: usize, signal_batch: usize, srq_credits: usize) -> Self {
        Self { depth, signal_batch, srq_credits, ..Self::default() }
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn is_full(&self) -> bool {
        self.in_flight >= self.depth
    }

    pub fn srq_credits(&self) -> usize {
        self.srq_credits
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// The requests since the last signaled one.
    pub fn unsignaled(&self) -> u16 {
        self.unsignaled.requests
    }

    pub fn buffers(&self) -> &VecDeque<Sent<B>> {
        &self.buffers
    }

    /// Those of the signaled requests in flight.
    pub fn purposes(&self) -> impl Iterator<Item = Purpose> {
        self.signaled.iter().map(|batch| batch.purpose)
    }

    /// How many more requests may go unsignaled, if their buffers do not decide it.
    pub fn room_unsignaled(&self, are_sends: bool) -> usize {
        let wqes = self.depth.saturating_sub(self.in_flight);
        // The last credit need not be signaled for while a completion is to bring others.
        let awaits_credits = || self.signaled.back().is_some_and(|batch| batch.credits > 0);
        let credits =
            if are_sends { self.srq_credits + usize::from(awaits_credits()) } else { usize::MAX };
        let rest_of_batch = self.signal_batch - usize::from(self.unsignaled.requests);
        rest_of_batch.min(wqes).min(credits).saturating_sub(1)
    }

    /// Of the `count`, so many are `sends`.
    pub fn add_requests(&mut self, count: usize, sends: usize) {
        self.in_flight += count;
        debug_assert!(self.in_flight <= self.depth + 1);
        self.unsignaled.requests += count as u16;
        self.srq_credits -= sends;
        self.unsignaled.credits += sends as u16;
    }

    pub fn add_buffer(&mut self, sent: Sent<B>) {
        self.held_bytes += sent.buffer.bytes();
        self.unsignaled.buffers += 1;
        self.buffers.push_back(sent);
    }

    /// The last request was signaled.
    pub fn end_batch(&mut self, purpose: Purpose, ends_in_read: bool) {
        self.signaled.push_back(Batch { purpose, ends_in_read, ..mem::take(&mut self.unsignaled) });
    }

    fn awaits_read(&self) -> bool {
        self.signaled.front().is_some_and(|batch| batch.ends_in_read)
    }

    pub fn keep_if_early(&mut self) -> bool {
        self.early_completions += u16::from(self.awaits_read());
        self.awaits_read()
    }

    pub fn take_early(&mut self) -> Option<u16> {
        let others = self.early_completions.checked_sub(1);
        self.early_completions = others.filter(|_| !self.awaits_read())?;
        Some(self.signaled[0].requests - 1)
    }

    /// Ends the oldest batch. Its WQEs and credits return to the queue, and its buffers must be taken.
    pub fn complete(&mut self) -> Batch {
        let batch = self.signaled.pop_front().expect("a completion has its request");
        self.in_flight -= usize::from(batch.requests);
        self.srq_credits += usize::from(batch.credits);
        batch
    }

    pub fn take_buffer(&mut self) -> (SendBuffer<B>, Option<(Header, usize)>) {
        let sent = self.buffers.pop_front().expect("a batch has its buffers");
        self.held_bytes -= sent.buffer.bytes();
        (sent.buffer, sent.frame)
    }

    /// Gives back all that a destroyed queue pair had in flight.
    pub fn give_back<F: Fabric<Buffer = B>>(self, rail: &mut Rail<F>) {
        rail.give_cqes(self.in_flight + usize::from(self.unsignaled.requests > 0));
        self.buffers.into_iter().for_each(|sent| rail.give_buffer(sent.buffer));
    }
}

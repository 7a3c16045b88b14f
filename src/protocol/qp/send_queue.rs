//! Send-WQE accounting for one queue pair: what each request in flight holds.
//!
//! Most requests are unsignaled. Their count goes to the next signaled request, whose completion
//! gives back the WQEs, SRQ credits and send buffers of the whole batch.
//!
//! Whoever waits for a resource is owed a completion that frees it. So the request that takes the
//! last WQE or SRQ credit is signaled, and one WQE is kept for a signaled no-op, which ends any
//! other batch.

use std::collections::VecDeque;

use crate::protocol::fabric::Buffer;
use crate::protocol::rail::SendBuffer;

/// The registered bytes that one queue pair may hold. It covers 400 Gb/s for 20 µs.
pub const MAX_HELD_BYTES: usize = 1 << 20;

/// A batch ends once it holds this many, so that the few buffers in use stay in the CPU's cache.
const SIGNAL_BYTES: usize = 48 << 10;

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
    /// It ends one stripe of the put, get or atomic with this key.
    Stripe(u32),
    /// It shows that the peer has all earlier messages of this queue pair.
    OrderingRead,
    /// It shows that the peer is alive.
    Keepalive,
    /// It shows that the peer has the disconnect message.
    Disconnect,
}

/// Unsignaled requests, and the signaled one that ends them and gives them its purpose.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch {
    pub requests: u16,
    credits: u16,
    buffers: u16,
    pub purpose: Purpose,
}

pub struct SendQueue<B> {
    /// Without the WQE for a no-op.
    depth: usize,
    signal_batch: usize,
    in_flight: usize,
    srq_credits: usize,
    max_srq_credits: usize,
    held_bytes: usize,
    unsignaled: Batch,
    unsignaled_bytes: usize,
    /// Each is owed one completion. Oldest first, as are the buffers.
    signaled: VecDeque<Batch>,
    buffers: VecDeque<SendBuffer<B>>,
}

impl<B: Buffer> SendQueue<B> {
    pub fn new(depth: usize, signal_batch: usize, srq_credits: usize) -> Self {
        Self {
            depth,
            signal_batch,
            in_flight: 0,
            srq_credits,
            max_srq_credits: srq_credits,
            held_bytes: 0,
            unsignaled: Batch::default(),
            unsignaled_bytes: 0,
            signaled: VecDeque::new(),
            buffers: VecDeque::new(),
        }
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub fn unsignaled(&self) -> usize {
        self.unsignaled.requests.into()
    }

    pub fn srq_credits(&self) -> usize {
        self.srq_credits
    }

    pub fn spent_srq_credits(&self) -> usize {
        self.max_srq_credits - self.srq_credits
    }

    pub fn has_room(&self) -> bool {
        self.in_flight < self.depth
    }

    /// How many more requests may go unsignaled, if their buffers do not decide it.
    pub fn room_unsignaled(&self, takes_srq_credits: bool) -> usize {
        let wqes = self.depth.saturating_sub(self.in_flight);
        let credits = if takes_srq_credits { self.srq_credits } else { usize::MAX };
        (self.signal_batch - self.unsignaled()).min(wqes).min(credits).saturating_sub(1)
    }

    /// Whether a request with a buffer of this size must be signaled on that account.
    pub fn has_bytes_to_return(&self, buffer_bytes: usize) -> bool {
        self.unsignaled_bytes + buffer_bytes >= SIGNAL_BYTES
    }

    #[inline(always)]
    pub fn add_requests(&mut self, count: usize, takes_srq_credits: bool) {
        self.in_flight += count;
        debug_assert!(self.in_flight <= self.depth + 1);
        self.unsignaled.requests += count as u16;
        if takes_srq_credits {
            self.srq_credits -= count;
            self.unsignaled.credits += count as u16;
        }
    }

    pub fn add_buffer(&mut self, buffer: SendBuffer<B>) {
        self.held_bytes += buffer.capacity();
        self.unsignaled_bytes += buffer.capacity();
        self.unsignaled.buffers += 1;
        self.buffers.push_back(buffer);
    }

    /// The last request was signaled.
    #[inline(always)]
    pub fn end_batch(&mut self, purpose: Purpose) {
        self.signaled.push_back(Batch { purpose, ..std::mem::take(&mut self.unsignaled) });
        self.unsignaled_bytes = 0;
    }

    /// Ends the oldest batch. Its WQEs and credits return to the queue, and its buffers to `give`.
    #[inline(always)]
    pub fn complete(&mut self, mut give: impl FnMut(SendBuffer<B>)) -> Batch {
        let batch = self.signaled.pop_front().expect("a completion has its request");
        self.in_flight -= usize::from(batch.requests);
        self.srq_credits += usize::from(batch.credits);
        for _ in 0..batch.buffers {
            let buffer = self.buffers.pop_front().expect("a batch has its buffers");
            self.held_bytes -= buffer.capacity();
            give(buffer);
        }
        batch
    }

    /// Those of the signaled requests in flight.
    pub fn purposes(&self) -> impl Iterator<Item = Purpose> {
        self.signaled.iter().map(|batch| batch.purpose)
    }

    /// What is still held when the queue pair has been destroyed.
    pub fn into_buffers(self) -> impl Iterator<Item = SendBuffer<B>> {
        self.buffers.into_iter()
    }
}

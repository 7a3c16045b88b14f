//! The ledger of one queue pair's send queue: what each request in flight holds.
//!
//! Most requests are unsignaled, and the latest run of those is the *tail*. A signaled request
//! carries the length of the tail before it, and its completion gives back all that they held.
//!
//! Whoever waits for a resource is owed a completion that frees it. So the request that takes the
//! last WQE or send credit is signaled, and one WQE is kept for a flush, which ends any other tail.

use std::collections::VecDeque;

use super::pool::Fragment;

/// The registered bytes that one queue pair may hold. It covers 400 Gb/s for 20 µs.
pub const MAX_HELD_BYTES: usize = 1 << 20;

/// The WQEs for ordinary requests: two batches, so that one can be posted while one completes.
pub fn depth_for(signal_batch: usize) -> usize {
    (2 * signal_batch).max(128)
}

/// What must happen when a request completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Nothing, so it can go unsignaled.
    None,
    Flush,
    /// It ends one rail's share of the transfer with this key.
    Part(u32),
    /// It shows that the peer has all earlier messages of this queue pair.
    Fence,
    /// It shows that the peer is alive.
    Probe,
    /// It shows that the peer has the goodbye.
    Farewell,
}

/// What a request holds until it completes, besides its WQE and its slot in the completion queue.
pub struct Held<B> {
    pub fragment: Option<Fragment<B>>,
    /// A send credit for the peer's shared queue.
    pub credit: bool,
    pub purpose: Purpose,
}

impl<B> Held<B> {
    pub fn bare(purpose: Purpose) -> Self {
        Self { fragment: None, credit: false, purpose }
    }

    #[inline]
    fn bytes(&self) -> usize {
        self.fragment.as_ref().map_or(0, Fragment::bytes)
    }
}

pub struct SendQueue<B> {
    in_flight: VecDeque<Held<B>>,
    /// Without the WQE for a flush.
    depth: usize,
    signal_batch: usize,
    credits: usize,
    max_credits: usize,
    held_bytes: usize,
    tail: usize,
    tail_bytes: usize,
}

impl<B> SendQueue<B> {
    pub fn new(depth: usize, signal_batch: usize, credits: usize) -> Self {
        let in_flight = VecDeque::new();
        Self {
            in_flight,
            depth,
            signal_batch,
            credits,
            max_credits: credits,
            held_bytes: 0,
            tail: 0,
            tail_bytes: 0,
        }
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    #[inline]
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    #[inline]
    pub fn tail(&self) -> usize {
        self.tail
    }

    #[inline]
    pub fn credits(&self) -> usize {
        self.credits
    }

    pub fn spent_credits(&self) -> usize {
        self.max_credits - self.credits
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.in_flight.len() < self.depth
    }

    /// Whether the next request, which will hold `held`, must ask for a completion.
    #[inline]
    pub fn must_signal(&self, held: &Held<B>) -> bool {
        let batch_is_full = self.tail + 1 >= self.signal_batch;
        let bytes_have_passed = self.tail_bytes + held.bytes() >= MAX_HELD_BYTES / 2;
        let takes_last_wqe = self.in_flight.len() + 1 >= self.depth;
        let takes_last_credit = held.credit && self.credits == 1;
        held.purpose != Purpose::None
            || batch_is_full
            || bytes_have_passed
            || takes_last_wqe
            || takes_last_credit
    }

    #[inline]
    pub fn push(&mut self, held: Held<B>, signaled: bool) {
        let bytes = held.bytes();
        self.credits -= usize::from(held.credit);
        self.held_bytes += bytes;
        (self.tail, self.tail_bytes) =
            if signaled { (0, 0) } else { (self.tail + 1, self.tail_bytes + bytes) };
        self.in_flight.push_back(held);
        debug_assert!(self.in_flight.len() <= self.depth + 1);
    }

    /// Retires the oldest request, returning its WQE and its credit to the queue.
    #[inline]
    pub fn pop(&mut self) -> Option<Held<B>> {
        let held = self.in_flight.pop_front()?;
        self.credits += usize::from(held.credit);
        self.held_bytes -= held.bytes();
        Some(held)
    }

    /// The transfers that have a part ending in this queue.
    pub fn parts(&self) -> impl Iterator<Item = u32> {
        self.in_flight.iter().filter_map(|held| match held.purpose {
            Purpose::Part(key) => Some(key),
            _ => None,
        })
    }
}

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

/// A tail ends once it holds this many, so that the few buffers in use stay in the CPU's cache.
const SIGNAL_BYTES: usize = 144 << 10;

/// The WQEs for ordinary requests: two batches, so that one can be posted while one completes.
/// The WQE for a flush comes out of those, because drivers round a queue up to a power of two.
pub fn depth_for(signal_batch: usize) -> usize {
    (2 * signal_batch).max(128) - 1
}

/// What must happen when a request completes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    /// Nothing, so it can go unsignaled.
    #[default]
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

/// What a run of requests holds together. A signaled request ends it, and gives it its purpose.
#[derive(Clone, Copy, Debug, Default)]
pub struct Run {
    pub requests: usize,
    credits: usize,
    fragments: usize,
    bytes: usize,
    pub purpose: Purpose,
}

pub struct SendQueue<B> {
    /// Without the WQE for a flush.
    depth: usize,
    signal_batch: usize,
    in_flight: usize,
    credits: usize,
    max_credits: usize,
    held_bytes: usize,
    tail: Run,
    /// Each is owed one completion. Oldest first, as are the fragments.
    signaled: VecDeque<Run>,
    fragments: VecDeque<Fragment<B>>,
}

impl<B> SendQueue<B> {
    pub fn new(depth: usize, signal_batch: usize, credits: usize) -> Self {
        Self {
            depth,
            signal_batch,
            in_flight: 0,
            credits,
            max_credits: credits,
            held_bytes: 0,
            tail: Run::default(),
            signaled: VecDeque::new(),
            fragments: VecDeque::new(),
        }
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    #[inline]
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    #[inline]
    pub fn tail(&self) -> usize {
        self.tail.requests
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
        self.in_flight < self.depth
    }

    /// Whether the next request, which will hold `held`, must ask for a completion.
    #[inline(always)]
    pub fn must_signal(&self, held: &Held<B>) -> bool {
        let batch_is_full = self.tail.requests + 1 >= self.signal_batch;
        let bytes_have_passed = held.bytes() > 0 && self.tail.bytes + held.bytes() >= SIGNAL_BYTES;
        let takes_last_wqe = self.in_flight + 1 >= self.depth;
        let takes_last_credit = held.credit && self.credits == 1;
        held.purpose != Purpose::None
            || batch_is_full
            || bytes_have_passed
            || takes_last_wqe
            || takes_last_credit
    }

    #[inline(always)]
    pub fn push(&mut self, held: Held<B>, signaled: bool) {
        self.in_flight += 1;
        debug_assert!(self.in_flight <= self.depth + 1);
        self.tail.requests += 1;
        if held.credit {
            self.credits -= 1;
            self.tail.credits += 1;
        }
        if let Some(fragment) = held.fragment {
            self.held_bytes += fragment.bytes();
            self.tail.bytes += fragment.bytes();
            self.tail.fragments += 1;
            self.fragments.push_back(fragment);
        }
        if signaled {
            self.signaled
                .push_back(Run { purpose: held.purpose, ..std::mem::take(&mut self.tail) });
        }
    }

    /// Retires the oldest run. Its WQEs and credits return to the queue, and its fragments to `give`.
    #[inline]
    pub fn complete(&mut self, give: impl FnMut(Fragment<B>)) -> Run {
        let run = self.signaled.pop_front().expect("a completion has its request");
        self.in_flight -= run.requests;
        self.credits += run.credits;
        self.held_bytes -= run.bytes;
        if run.fragments > 0 {
            self.fragments.drain(..run.fragments).for_each(give);
        }
        run
    }

    /// The transfers that have a part ending in this queue.
    pub fn parts(&self) -> impl Iterator<Item = u32> {
        self.signaled.iter().filter_map(|run| match run.purpose {
            Purpose::Part(key) => Some(key),
            _ => None,
        })
    }

    /// What is still held when the queue pair has been destroyed.
    pub fn into_fragments(self) -> impl Iterator<Item = Fragment<B>> {
        self.fragments.into_iter()
    }
}

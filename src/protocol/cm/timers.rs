//! Deadlines on the helper thread's clock. A timer that has lost its purpose does nothing.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

pub struct Timers<T> {
    heap: BinaryHeap<Reverse<(Duration, T)>>,
    now: Duration,
}

impl<T: Copy + Ord> Timers<T> {
    pub fn new() -> Self {
        Self { heap: BinaryHeap::new(), now: Duration::ZERO }
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn set_time(&mut self, now: Duration) {
        self.now = now;
    }

    pub fn after(&mut self, delay: Duration, timer: T) {
        self.heap.push(Reverse((self.now + delay, timer)));
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.heap.peek().map(|Reverse((deadline, _))| *deadline)
    }

    pub fn pop_due(&mut self) -> Option<T> {
        self.next_deadline().filter(|&deadline| deadline <= self.now)?;
        self.heap.pop().map(|Reverse((_, timer))| timer)
    }
}

//! Deadlines on the helper thread's clock. A timer that has lost its purpose does nothing.

use super::*;

#[derive_where(Default)]
pub struct Timers<T: Ord> {
    heap: BinaryHeap<Reverse<(Duration, T)>>,
    pub now: Duration,
}

impl<T: Ord> Timers<T> {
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

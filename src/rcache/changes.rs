//! The ranges whose pages have changed, on their way to the cache.
//!
//! They are reported while a thread waits inside `free` or `munmap`, perhaps with the allocator's
//! locks held. So whoever holds this lock neither allocates nor frees.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::lock::{Guard, Lock};

const CAPACITY: usize = 512;

pub struct Changes {
    ranges: Lock<Ranges>,
    /// False only while there are no ranges and no reporter has the lock, so most hits take none.
    may_have_any: AtomicBool,
}

pub struct Ranges {
    ranges: [Range<usize>; CAPACITY],
    count: usize,
}

impl Changes {
    pub const fn new() -> Self {
        let ranges = Lock::new(Ranges { ranges: [const { 0..0 }; CAPACITY], count: 0 });
        Self { ranges, may_have_any: AtomicBool::new(false) }
    }

    /// From here on, the cache waits for whatever the caller pushes.
    pub fn lock(&self) -> Guard<'_, Ranges> {
        let log = self.ranges.lock();
        self.may_have_any.store(true, SeqCst);
        log
    }

    /// Takes one range. The lock is free again by the time that the caller has it.
    pub(super) fn pop(&self) -> Option<Range<usize>> {
        let mut log = self.may_have_any.load(SeqCst).then(|| self.ranges.lock())?;
        self.may_have_any.store(log.count > 1, SeqCst);
        log.count = log.count.checked_sub(1)?;
        Some(log.ranges[log.count].clone())
    }
}

impl Default for Changes {
    fn default() -> Self {
        Self::new()
    }
}

impl Ranges {
    /// A full log widens its last range, which drops more than it must and misses nothing.
    pub fn push(&mut self, range: Range<usize>) {
        if self.ranges[..self.count].last() == Some(&range) {
            return;
        }
        if let Some(free) = self.ranges.get_mut(self.count) {
            *free = range;
            self.count += 1;
        } else {
            let last = &mut self.ranges[CAPACITY - 1];
            *last = last.start.min(range.start)..last.end.max(range.end);
        }
    }

    pub(super) fn is_half_full(&self) -> bool {
        self.count >= CAPACITY / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_that_is_still_being_reported_is_waited_for() {
        let changes = Changes::new();
        assert_eq!(changes.pop(), None);
        let mut log = changes.lock();
        std::thread::scope(|scope| {
            let popped = scope.spawn(|| changes.pop());
            std::thread::sleep(std::time::Duration::from_millis(20));
            log.push(1..2);
            drop(log);
            assert_eq!(popped.join().unwrap(), Some(1..2));
        });
    }

    #[test]
    fn a_full_log_still_covers_every_change() {
        let changes = Changes::new();
        let pushed = (0..3 * CAPACITY).map(|index| index * 7 % 1000).map(|at| at..at + 1);
        pushed.clone().for_each(|range| changes.lock().push(range));
        let popped: Vec<_> = std::iter::from_fn(|| changes.pop()).collect();
        assert_eq!(popped.len(), CAPACITY);
        assert!(pushed.into_iter().all(|it| popped.iter().any(|range| range.contains(&it.start))));
    }
}

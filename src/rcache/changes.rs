//! The ranges whose pages have changed, on their way to the cache.
//!
//! They are reported while a thread waits inside `free` or `munmap`, perhaps with the allocator's
//! locks held. So whoever holds this lock neither allocates nor frees.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

const CAPACITY: usize = 512;

pub struct Changes(Mutex<Ranges>);

pub struct Ranges {
    ranges: [Range<usize>; CAPACITY],
    count: usize,
}

impl Changes {
    pub const fn new() -> Self {
        Self(Mutex::new(Ranges { ranges: [const { 0..0 }; CAPACITY], count: 0 }))
    }

    pub fn lock(&self) -> MutexGuard<'_, Ranges> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes one range. The lock is free again by the time that the caller has it.
    pub(super) fn pop(&self) -> Option<Range<usize>> {
        let mut log = self.lock();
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
    fn a_full_log_still_covers_every_change() {
        let changes = Changes::new();
        let pushed = (0..3 * CAPACITY).map(|index| index * 7 % 1000).map(|at| at..at + 1);
        pushed.clone().for_each(|range| changes.lock().push(range));
        let popped: Vec<_> = std::iter::from_fn(|| changes.pop()).collect();
        assert_eq!(popped.len(), CAPACITY);
        assert!(pushed.into_iter().all(|it| popped.iter().any(|range| range.contains(&it.start))));
    }
}

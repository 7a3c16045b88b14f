//! Values by range of addresses, with the order in which they were last used.
//!
//! No range contains another. So they ascend by both ends, and a search stops at the first miss.

use std::collections::BTreeMap;
use std::ops::Range;

pub struct Table<T> {
    by_start: BTreeMap<usize, Slot<T>>,
    bytes: usize,
}

struct Slot<T> {
    end: usize,
    last_use: u64,
    value: T,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { by_start: BTreeMap::new(), bytes: 0 }
    }
}

impl<T> Table<T> {
    pub fn len(&self) -> usize {
        self.by_start.len()
    }

    /// The sum of the ranges' lengths.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A value whose range contains `range`, which then counts as used at `now`.
    pub fn find(&mut self, range: &Range<usize>, now: u64) -> Option<&T> {
        let (_, slot) = self.by_start.range_mut(..=range.start).next_back()?;
        (slot.end >= range.end).then(|| {
            slot.last_use = now;
            &slot.value
        })
    }

    /// Adds a value, and moves to `removed` those whose ranges contain or lie within its own.
    pub fn insert(&mut self, range: Range<usize>, value: T, now: u64, removed: &mut Vec<T>) {
        let nests = |other: &Range<usize>| contains(other, &range) || contains(&range, other);
        self.remove_if(&range, nests, removed);
        self.bytes += range.len();
        self.by_start.insert(range.start, Slot { end: range.end, last_use: now, value });
    }

    pub fn remove_overlapping(&mut self, range: &Range<usize>, removed: &mut Vec<T>) {
        self.remove_if(range, |_| true, removed);
    }

    pub fn remove_within(&mut self, range: &Range<usize>, removed: &mut Vec<T>) {
        self.remove_if(range, |other| contains(range, other), removed);
    }

    fn remove_if(
        &mut self,
        range: &Range<usize>,
        is_unwanted: impl Fn(&Range<usize>) -> bool,
        removed: &mut Vec<T>,
    ) {
        let below = self.by_start.range(..range.end).rev().map(|(&start, slot)| start..slot.end);
        let overlapping = below.take_while(|other| other.end > range.start);
        let starts: Vec<usize> = overlapping.filter(is_unwanted).map(|it| it.start).collect();
        removed.extend(starts.into_iter().map(|start| self.remove(start)));
    }

    /// The last use and the start of the least recently used of the values that `may_go`.
    pub fn oldest(&self, may_go: impl Fn(&T) -> bool) -> Option<(u64, usize)> {
        let candidates = self.by_start.iter().filter(|(_, slot)| may_go(&slot.value));
        candidates.map(|(&start, slot)| (slot.last_use, start)).min()
    }

    pub fn remove(&mut self, start: usize) -> T {
        let slot = self.by_start.remove(&start).expect("a range starts there");
        self.bytes -= slot.end - start;
        slot.value
    }
}

fn contains(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_agrees_with_a_search_of_every_range(
            steps in prop::collection::vec((0..3, 0..40usize, 1..12usize), 0..200),
        ) {
            let (mut table, mut all) = (Table::default(), Vec::<Range<usize>>::new());
            for (now, (step, start, bytes)) in steps.into_iter().enumerate() {
                let (range, mut removed) = (start..start + bytes, Vec::new());
                let contains = |it: &Range<usize>| it.start <= range.start && range.end <= it.end;
                let overlaps = |it: &Range<usize>| it.start < range.end && range.start < it.end;
                match step {
                    0 => {
                        table.insert(range.clone(), range.clone(), now as u64, &mut removed);
                        all.retain(|it| !removed.contains(it));
                        all.push(range.clone());
                    }
                    1 => {
                        table.remove_overlapping(&range, &mut removed);
                        prop_assert_eq!(removed.len(), all.extract_if(.., |it| overlaps(it)).count());
                    }
                    _ => match table.find(&range, now as u64) {
                        Some(found) => prop_assert!(contains(found) && all.contains(found)),
                        None => prop_assert!(!all.iter().any(contains)),
                    },
                }
                prop_assert_eq!(table.len(), all.len());
                prop_assert_eq!(table.bytes(), all.iter().map(|it| it.len()).sum::<usize>());
            }
        }
    }
}

//! Objects found by number in constant time. A stale number, or another device's, rarely matches.

use std::collections::VecDeque;

const GENERATION_BITS: u32 = 8;
/// Queue pair numbers 0 and 1 are reserved.
const FIRST_GENERATION: u8 = 2;

pub(crate) struct Table<T> {
    slots: Vec<(u8, Option<T>)>,
    free: VecDeque<usize>,
    salt: u8,
}

impl<T> Table<T> {
    pub(crate) fn new(salt: u8) -> Self {
        Self { slots: Vec::new(), free: VecDeque::new(), salt: salt.max(FIRST_GENERATION) }
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub(crate) fn insert(&mut self, make: impl FnOnce(u32) -> T) -> u32 {
        let index = self.free.pop_front().unwrap_or_else(|| {
            self.slots.push((self.salt, None));
            self.slots.len() - 1
        });
        let (generation, value) = &mut self.slots[index];
        let number = (index as u32) << GENERATION_BITS | u32::from(*generation);
        *value = Some(make(number));
        number
    }

    pub(crate) fn get(&self, number: u32) -> Option<&T> {
        let (generation, value) = self.slots.get((number >> GENERATION_BITS) as usize)?;
        value.as_ref().filter(|_| *generation == number as u8)
    }

    pub(crate) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        let (generation, value) = self.slots.get_mut((number >> GENERATION_BITS) as usize)?;
        value.as_mut().filter(|_| *generation == number as u8)
    }

    pub(crate) fn remove(&mut self, number: u32) -> Option<T> {
        self.get(number)?;
        let index = (number >> GENERATION_BITS) as usize;
        self.free.push_back(index);
        let (generation, value) = &mut self.slots[index];
        *generation = generation.wrapping_add(1).max(FIRST_GENERATION);
        value.take()
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(|(_, value)| value.as_mut())
    }
}

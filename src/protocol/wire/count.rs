//! What one end of a queue pair shows the other, in a cache line that the other's device can reach.
//!
//! A message queue pair has the count of the frames that its CPU has taken, which the sender reads.
//! An RMA queue pair has the number of the last device atomic that the peer has begun, which the peer
//! writes. Neither costs a byte in a frame.

use super::{Bytes, Remote};

/// Spreads a count over a word, so that a mixture of two words is no count.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
const GATHER: u64 = 0xf1de_83e1_9937_733d;
const _: () = assert!(SPREAD.wrapping_mul(GATHER) == 1);

pub const COUNT_BYTES: usize = 8;
/// One byte, which cannot be half placed.
pub const ATOMIC_NUMBER_OFFSET: usize = COUNT_BYTES;

#[inline(always)]
pub fn store_count(line: &mut impl Bytes, count: u16) {
    line.write(0, &u64::from(count).wrapping_mul(SPREAD).to_le_bytes());
}

/// `None` if the word changed while a device was reading it.
pub fn load_count(line: &impl Bytes) -> Option<u16> {
    u64::from_le_bytes(line.array(0)).wrapping_mul(GATHER).try_into().ok()
}

pub fn atomic_number_at(line: Remote) -> Remote {
    line.plus(ATOMIC_NUMBER_OFFSET)
}

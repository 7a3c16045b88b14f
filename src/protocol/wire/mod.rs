//! Every layout that two processes share. Bytes from a peer give errors, never panics.

pub mod coalesced;
pub mod count;
pub mod frame;
pub mod handshake;
pub mod modex;
pub mod piece;
pub mod record;

use std::ops::Range;
use thiserror::Error;

pub use self::coalesced::{Coalesced, MAX_MESSAGES, can_coalesce};
pub use self::{count::*, frame::*, handshake::*};

/// Changes with any layout or rule that two processes must share. It is the first byte of a modex
/// entry and of a handshake's private data in every version.
pub const VERSION: u8 = 5;

/// Bytes from a peer that break the protocol.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
pub enum WireError {
    #[error("it speaks wire version {theirs}, and this build speaks version {ours}")]
    Version { ours: u8, theirs: u8 },
    #[error("bad {0}")]
    Bad(&'static str),
}

fn check_version(bytes: &[u8]) -> Result<(), WireError> {
    let theirs = *bytes.first().ok_or(WireError::Bad("version"))?;
    if theirs == VERSION { Ok(()) } else { Err(WireError::Version { ours: VERSION, theirs }) }
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

impl Remote {
    /// Wraps rather than panics: the address came from a peer, whose device checks it.
    #[must_use]
    pub fn plus(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }
}

/// An operation on a 64-bit word that returns the old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    FetchAdd(u64),
    CompareSwap { compare: u64, swap: u64 },
}

/// A message as its sender has it: Open MPI's header, then the data.
pub type Parts<'a> = [&'a [u8]; 2];

pub fn bytes_in([header, data]: Parts<'_>) -> usize {
    header.len() + data.len()
}

/// Memory that holds frames. It is reached by copying alone, so that no reference is ever made to
/// bytes that a device may be using. A range outside it is a bug, and panics.
pub trait Bytes {
    /// No later read is made before this one.
    fn read(&self, offset: usize, into: &mut [u8]);

    fn write(&mut self, offset: usize, bytes: &[u8]);

    fn zero(&mut self, range: Range<usize>);

    fn array<const N: usize>(&self, offset: usize) -> [u8; N] {
        let mut array = [0; N];
        self.read(offset, &mut array);
        array
    }

    /// Reads `count` cache lines.
    #[inline(always)]
    fn lines(&self, offset: usize, count: usize) -> impl ExactSizeIterator<Item = [u8; 64]> {
        (0..count).map(move |line| self.array(offset + line * 64))
    }

    #[inline(always)]
    fn write_parts(&mut self, offset: usize, [header, data]: Parts<'_>) {
        self.write(offset, header);
        self.write(offset + header.len(), data);
    }
}

impl Bytes for [u8] {
    fn read(&self, offset: usize, into: &mut [u8]) {
        into.copy_from_slice(&self[offset..][..into.len()]);
    }

    /// ob1's header and the shortest data take two words each, which is less than a call.
    #[inline(always)]
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        if let length @ 8..=16 = bytes.len() {
            self[offset..][..8].copy_from_slice(&bytes[..8]);
            self[offset + length - 8..][..8].copy_from_slice(&bytes[length - 8..]);
        } else {
            self[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    fn zero(&mut self, range: Range<usize>) {
        self[range].fill(0);
    }
}

//! The memory behind a device, and the regions through which requests reach it.

use std::collections::BTreeMap;
use std::ops::{BitOr, Range};

use crate::table::Table;
use crate::{Atomic, Sge};

/// Bytes that a device reads and writes. It names only bytes inside registered regions.
pub trait Memory {
    /// Copies bytes out.
    fn read(&self, address: u64, into: &mut [u8]);

    /// Copies bytes in. Anyone watching must see them land in ascending order.
    fn write(&mut self, address: u64, bytes: &[u8]);

    /// Applies an atomic and returns the word's old value.
    fn atomic(&mut self, address: u64, atomic: Atomic) -> u64 {
        let mut word = [0; 8];
        self.read(address, &mut word);
        let old = u64::from_ne_bytes(word);
        let new = match atomic {
            Atomic::FetchAdd(addend) => old.wrapping_add(addend),
            Atomic::CompareSwap { expected, new } if old == expected => new,
            Atomic::CompareSwap { .. } => old,
        };
        self.write(address, &new.to_ne_bytes());
        old
    }
}

/// Memory for a simulation: zeroed blocks whose addresses are never reused.
/// Touching a byte outside every block panics.
#[derive(Debug, Default)]
pub struct HeapMemory {
    blocks: BTreeMap<u64, Vec<u8>>,
    end: u64,
}

impl HeapMemory {
    const PAGE_BYTES: u64 = 4096;

    /// Makes a block and returns its page-aligned address.
    pub fn allocate(&mut self, length: usize) -> u64 {
        let address = self.end.next_multiple_of(Self::PAGE_BYTES) + Self::PAGE_BYTES;
        self.end = address + length as u64;
        self.blocks.insert(address, vec![0; length]);
        address
    }

    /// Frees the block that starts at `address`.
    pub fn free(&mut self, address: u64) {
        self.blocks.remove(&address).expect("no block starts at this address");
    }

    /// Some bytes of one block.
    pub fn bytes(&self, address: u64, length: usize) -> &[u8] {
        let (start, block) = self.blocks.range(..=address).next_back().expect("unmapped address");
        &block[(address - start) as usize..][..length]
    }

    /// Some bytes of one block, to change.
    pub fn bytes_mut(&mut self, address: u64, length: usize) -> &mut [u8] {
        let (start, block) =
            self.blocks.range_mut(..=address).next_back().expect("unmapped address");
        &mut block[(address - start) as usize..][..length]
    }
}

impl Memory for HeapMemory {
    fn read(&self, address: u64, into: &mut [u8]) {
        into.copy_from_slice(self.bytes(address, into.len()));
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        self.bytes_mut(address, bytes.len()).copy_from_slice(bytes);
    }
}

/// Rights over memory, with the bits of `ibv_access_flags`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(pub u32);

impl Access {
    /// Local reading, which every region allows.
    pub const LOCAL_READ: Self = Self(0);
    /// Receives, reads and atomics may land here.
    pub const LOCAL_WRITE: Self = Self(1);
    /// A peer may write.
    pub const REMOTE_WRITE: Self = Self(2);
    /// A peer may read.
    pub const REMOTE_READ: Self = Self(4);
    /// A peer may apply atomics.
    pub const REMOTE_ATOMIC: Self = Self(8);
    /// Every right.
    pub const ALL: Self = Self(15);

    /// Whether these rights include all of `needed`.
    pub fn allows(self, needed: Self) -> bool {
        self.0 & needed.0 == needed.0
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A registered range.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// Its protection domain.
    pub domain: u32,
    /// Its first byte, as requests name it.
    pub address: u64,
    /// Its first byte in the [`Memory`]. This is fixed as pinned pages are, so a registration
    /// that outlives its mapping reaches the old bytes.
    pub backing: u64,
    /// Its length in bytes.
    pub length: u64,
    /// Its rights.
    pub access: Access,
}

impl Region {
    /// A region in domain 0 that requests name by its address in the [`Memory`].
    pub fn new(address: u64, length: u64, access: Access) -> Self {
        Self { domain: 0, address, backing: address, length, access }
    }
}

impl Table<Region> {
    /// Where `sge` lies in the memory, if its key allows the use.
    #[inline(always)]
    pub(crate) fn translate(&self, domain: u32, sge: Sge, needed: Access) -> Option<u64> {
        let region = self.get(sge.key)?;
        let offset = sge.address.checked_sub(region.address)?;
        let inside = offset.checked_add(sge.length.into())? <= region.length;
        (inside && region.domain == domain && region.access.allows(needed))
            .then(|| region.backing + offset)
    }

    /// Visits the pieces of memory that hold `span` of a list's bytes, each with its place
    /// within the span. Stops with `None` at an entry whose key does not allow the use.
    #[inline(always)]
    pub(crate) fn walk(
        &self,
        domain: u32,
        sges: &[Sge],
        needed: Access,
        span: Range<usize>,
        mut visit: impl FnMut(u64, Range<usize>),
    ) -> Option<()> {
        let mut start = 0;
        for &sge in sges {
            let end = start + sge.length as usize;
            let (from, to) = (span.start.max(start), span.end.min(end));
            if from < to {
                let address = self.translate(domain, sge, needed)? + (from - start) as u64;
                visit(address, from - span.start..to - span.start);
            }
            start = end;
        }
        Some(())
    }
}

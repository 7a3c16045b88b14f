//! The process's own address space, as the device sees it.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use device_model::{Atomic, Memory};

pub struct ProcessMemory;

/// Copies as many whole `N`-byte words as are left, in ascending order, and each only once.
///
/// # Safety
/// `*to` is valid for writing `bytes.len()` bytes.
#[inline(always)]
unsafe fn copy_words<const N: usize>(to: &mut *mut u8, bytes: &mut &[u8]) {
    let (words, rest) = bytes.as_chunks::<N>();
    for word in words {
        // Pairs with the acquire of a program that polls its memory. It also keeps the compiler
        // from making this loop a `memcpy`, which stores in any order and some bytes twice.
        fence(Ordering::Release);
        // SAFETY: the caller's promise.
        unsafe {
            to.cast::<[u8; N]>().write(*word);
            *to = to.add(N);
        }
    }
    *bytes = rest;
}

impl Memory for ProcessMemory {
    fn read(&self, address: u64, into: &mut [u8]) {
        // SAFETY: the model names only registered bytes, which their owner keeps mapped.
        unsafe { into.as_mut_ptr().copy_from_nonoverlapping(address as *const u8, into.len()) };
    }

    fn write(&mut self, address: u64, mut bytes: &[u8]) {
        let mut to = address as *mut u8;
        // SAFETY: the model names only bytes registered for writing, which their owner keeps mapped.
        unsafe {
            copy_words::<16>(&mut to, &mut bytes);
            copy_words::<8>(&mut to, &mut bytes);
            copy_words::<4>(&mut to, &mut bytes);
            copy_words::<1>(&mut to, &mut bytes);
        }
    }

    /// A host's processes share one adapter, so their atomics on shared memory exclude each other.
    fn atomic(&mut self, address: u64, atomic: Atomic) -> u64 {
        // SAFETY: the model names only an aligned, registered word, which its owner keeps mapped.
        let word = unsafe { AtomicU64::from_ptr(address as *mut u64) };
        match atomic {
            Atomic::FetchAdd(addend) => word.fetch_add(addend, Ordering::SeqCst),
            Atomic::CompareSwap { expected, new } => {
                let (Ok(old) | Err(old)) =
                    word.compare_exchange(expected, new, Ordering::SeqCst, Ordering::SeqCst);
                old
            }
        }
    }
}

/// Faults a range in, as pinning would. Returns false if it is not all mapped with that right.
pub fn fault_in(address: usize, length: usize, writable: bool) -> bool {
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: `sysconf` has no preconditions.
    let slack = address % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let length = length.saturating_add(slack);
    // SAFETY: this advice changes no contents. The raw call avoids the hooks that registration
    // caches put on `madvise`, which would take it for a release of the memory.
    unsafe { libc::syscall(libc::SYS_madvise, address - slack, length, advice) == 0 }
}

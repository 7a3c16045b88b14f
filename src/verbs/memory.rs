//! Memory that a device reads and writes: registered regions, and slabs cut into buffers.
//!
//! A device may write a buffer at any time, so a buffer is reached through raw pointers alone.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use rdma_sys::{ibv_access_flags, ibv_dereg_mr, ibv_mr, ibv_reg_mr, ibv_sge};

use super::device::Device;
use super::host::page_bytes;
use super::registrar::Rights;
use super::sys::{check, created, last_error};
use crate::protocol::fabric::{self, Buffer as _, MAX_RAILS, Remote};
use crate::protocol::fault::DeviceError;
use crate::protocol::wire::Bytes;
use crate::protocol::wire::frame::CACHE_LINE_BYTES;

/// A range that is registered with one device.
pub struct Region {
    raw: *mut ibv_mr,
    _device: Arc<Device>,
}

// SAFETY: libibverbs is thread safe, and a region never changes.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    /// # Safety
    ///
    /// The device and its peers may use the range as `rights` allow, until the region is dropped.
    pub unsafe fn new(
        device: &Arc<Device>,
        address: *mut u8,
        bytes: usize,
        rights: Rights,
    ) -> Result<Self, DeviceError> {
        let ibv_access_flags(access) = rights.flags(device.iwarp, device.has_atomics());
        // SAFETY: the domain is live, and the caller vouches for the range.
        let raw = unsafe { ibv_reg_mr(device.domain(), address.cast(), bytes, access as i32) };
        Ok(Self { raw: created("ibv_reg_mr", raw)?, _device: Arc::clone(device) })
    }

    pub fn local_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.raw).lkey }
    }

    pub fn remote_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.raw).rkey }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the region is ours, and its device is still open.
        unsafe { ibv_dereg_mr(self.raw) };
    }
}

/// Zeroed pages that hold nothing else, so that pinning them cannot hurt a forked child.
struct Pages {
    address: *mut u8,
    bytes: usize,
}

// SAFETY: this only owns the mapping. Each buffer governs access to its own part.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Pages {
    fn map(bytes: usize) -> Result<Self, DeviceError> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping disturbs nothing.
        let pages = match unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, -1, 0) } {
            libc::MAP_FAILED => return Err(last_error("mmap")),
            address => Self { address: address.cast(), bytes },
        };
        // After a fork, copy-on-write could part these pages from the device. libibverbs guards
        // against that only for ranges that it has not seen before.
        // SAFETY: the mapping is ours, and no child has a use for it.
        let advice = unsafe { libc::madvise(pages.address.cast(), bytes, libc::MADV_DONTFORK) };
        check("madvise", advice).map(|()| pages)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its last buffer is gone.
        unsafe { libc::munmap(self.address.cast(), self.bytes) };
    }
}

/// The fields drop in order: the device lets go before the pages do.
struct Slab {
    region: Region,
    _pages: Pages,
}

/// How far into its first page a slab starts: as far as it can without pinning another.
///
/// Large user buffers start at or just after a page boundary. A copy from one to a few bytes
/// further into another page looks to x86 like an overlap, and is several times slower.
fn lead_bytes(slab_bytes: usize, page_bytes: usize) -> usize {
    slab_bytes.wrapping_neg() % page_bytes / CACHE_LINE_BYTES * CACHE_LINE_BYTES
}

/// A piece of a registered slab, which lasts as long as any of its pieces.
pub struct Buffer {
    address: *mut u8,
    bytes: usize,
    local_key: u32,
    slab: Arc<Slab>,
}

// SAFETY: a buffer is the only handle on its bytes.
unsafe impl Send for Buffer {}

impl Buffer {
    pub(super) fn allocate(
        device: &Arc<Device>,
        count: usize,
        bytes: usize,
        rights: Rights,
    ) -> Result<Vec<Self>, DeviceError> {
        let slab_bytes = count.saturating_mul(bytes);
        let lead_bytes = lead_bytes(slab_bytes, page_bytes());
        let pages = Pages::map(lead_bytes.saturating_add(slab_bytes))?;
        let first = pages.address.wrapping_add(lead_bytes);
        // SAFETY: the range ends with the pages, which the slab keeps for as long as the region.
        let region = unsafe { Region::new(device, first, slab_bytes, rights) }?;
        let slab = Arc::new(Slab { region, _pages: pages });
        let buffers = (0..count).map(|index| Self {
            address: first.wrapping_add(index * bytes),
            bytes,
            local_key: slab.region.local_key(),
            slab: Arc::clone(&slab),
        });
        Ok(buffers.collect())
    }

    #[inline(always)]
    pub(super) fn entry(&self, range: Range<usize>) -> ibv_sge {
        entry(part(self.address, self.bytes, range), self.local_key)
    }
}

#[inline]
fn part(address: *mut u8, bytes: usize, range: Range<usize>) -> View {
    assert!(range.start <= range.end && range.end <= bytes, "a range lies outside its memory");
    View { address: address.wrapping_add(range.start), bytes: range.end - range.start }
}

#[inline]
fn entry(view: View, local_key: u32) -> ibv_sge {
    let length = u32::try_from(view.bytes).expect("a request is within the port's limit");
    ibv_sge { addr: view.address as u64, length, lkey: local_key }
}

/// Copies a `T` with one load, which the compiler may neither drop nor repeat.
///
/// # Safety
///
/// `from` is readable, and `into` writable, for the size of an integer `T`.
#[inline]
unsafe fn load<T: Copy>(from: *const u8, into: *mut u8) {
    #[repr(C, packed)]
    struct Unaligned<T>(T);
    // SAFETY: the caller's promise; the wrapper needs no alignment.
    unsafe { into.cast::<Unaligned<T>>().write(from.cast::<Unaligned<T>>().read_volatile()) };
}

impl fabric::Buffer for Buffer {
    type View = View;

    #[inline]
    fn capacity(&self) -> usize {
        self.bytes
    }

    #[inline]
    fn view(&self, range: Range<usize>) -> View {
        part(self.address, self.bytes, range)
    }

    #[inline]
    fn remote(&self) -> Remote {
        Remote { address: self.address as u64, key: self.slab.region.remote_key() }
    }
}

impl Bytes for Buffer {
    #[inline(always)]
    fn read(&self, offset: usize, into: &mut [u8]) {
        let from = self.view(offset..offset.wrapping_add(into.len())).address;
        let to = into.as_mut_ptr();
        // SAFETY: `view` checked the range, and a shared borrow of the buffer cannot be `into`.
        unsafe {
            match into.len() {
                1 => load::<u8>(from, to),
                2 => load::<u16>(from, to),
                4 => load::<u32>(from, to),
                8 => load::<u64>(from, to),
                bytes => ptr::copy_nonoverlapping(from, to, bytes),
            }
        }
        // Pairs with the device's ordered writes: what precedes these bytes is read after them.
        // It also keeps the compiler from reusing this read for the next.
        fence(Ordering::Acquire);
        // On Arm that fence orders only other CPUs' writes.
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a barrier changes no state.
        unsafe {
            std::arch::asm!("dmb oshld", options(nostack, preserves_flags));
        }
    }

    #[inline(always)]
    fn lines(&self, offset: usize, count: usize) -> impl ExactSizeIterator<Item = [u8; 64]> {
        let view =
            if count > 0 { self.view(offset..offset + count * 64).address } else { self.address };
        // SAFETY: `view` checked the range. The earlier `read` of the record's length keeps these
        // from being reused by the next poll, and the later one of its footer orders them.
        (0..count).map(move |line| unsafe { view.cast::<[u8; 64]>().add(line).read() })
    }

    #[inline]
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        let view = self.view(offset..offset.wrapping_add(bytes.len()));
        // SAFETY: `view` checked the range, and no reference to a buffer's bytes is made here.
        unsafe { view.address.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    #[inline]
    fn zero(&mut self, range: Range<usize>) {
        let view = self.view(range);
        // SAFETY: `view` checked the range.
        unsafe { view.address.write_bytes(0, view.bytes) };
    }
}

/// Where some of a buffer's bytes lie.
#[derive(Clone, Copy, Debug)]
pub struct View {
    pub address: *mut u8,
    pub bytes: usize,
}

// SAFETY: a view is only an address; using it takes `unsafe`.
unsafe impl Send for View {}

/// A registered range of the application's memory.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    address: *mut u8,
    bytes: usize,
    local_keys: [u32; MAX_RAILS],
}

// SAFETY: the promise made to `new` holds on every thread.
unsafe impl Send for Memory {}

impl Memory {
    /// # Safety
    ///
    /// Until every request that uses it has completed, the range stays valid for those requests
    /// and registered under `local_keys`. An inline request needs no key.
    #[inline]
    pub unsafe fn new(address: *mut u8, bytes: usize, local_keys: [u32; MAX_RAILS]) -> Self {
        Self { address, bytes, local_keys }
    }

    #[inline(always)]
    pub(super) fn entry(&self, rail: usize, range: Range<usize>) -> ibv_sge {
        // A copy, so that indexing does not force the whole structure into memory.
        let keys: [u32; MAX_RAILS] = std::array::from_fn(|rail| self.local_keys[rail]);
        entry(part(self.address, self.bytes, range), keys[rail % MAX_RAILS])
    }
}

impl fabric::Memory for Memory {
    fn store(&self, value: u64) {
        let word = part(self.address, self.bytes, 0..size_of::<u64>());
        // SAFETY: the range was checked, and `new` was promised that it can take a result.
        unsafe { word.address.cast::<u64>().write_unaligned(value) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::config::DEFAULT_MESSAGE_BYTES;
    use crate::protocol::wire::frame;

    #[test]
    fn a_slabs_lead_keeps_its_alignment_and_its_page_count() {
        for page_bytes in [4096, 65536] {
            for slab_bytes in 1..3 * page_bytes {
                let lead = lead_bytes(slab_bytes, page_bytes);
                assert_eq!(lead % CACHE_LINE_BYTES, 0);
                assert_eq!(
                    (lead + slab_bytes).div_ceil(page_bytes),
                    slab_bytes.div_ceil(page_bytes)
                );
            }
        }
    }

    #[test]
    fn no_long_send_buffer_starts_a_page() {
        let bytes = frame::buffer_bytes(DEFAULT_MESSAGE_BYTES);
        for count in 1..=8 {
            let lead = lead_bytes(count * bytes, 4096);
            assert!((0..count).all(|index| !(lead + index * bytes).is_multiple_of(4096)));
        }
    }
}

//! Send descriptors, each with ordinary memory for its message, so that none is ever refused.
//!
//! A long message is written straight into a send buffer when there is one. It moves to the
//! descriptor's own memory only if it then has to wait.

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::slice;

use static_assertions::const_assert_eq;

use super::sys::{self, RawDescriptor, RawEndpoint};
use crate::protocol::config::MESSAGE_BYTES_RANGE;
use crate::protocol::{Message, SendBuffer};
use crate::verbs::Buffer;

/// Room for ob1's header, so that a message of a round size does not spill into the next class.
const HEADER_BYTES: usize = 128;

/// Each doubling of the size has this many classes, so a descriptor wastes at most a fifth.
const CLASSES_PER_DOUBLING: usize = 4;
const FIRST_STEP_BYTES: usize = 64;
const CLASSES: usize = class_of(*MESSAGE_BYTES_RANGE.end()).0 + 1;

/// Spare descriptors past this go back to the allocator.
const MAX_SPARE_BYTES: usize = 2 << 20;

#[repr(C)]
struct Inner {
    base: RawDescriptor,
    segment: sys::mca_btl_base_segment_t,
    endpoint: *mut RawEndpoint,
    tag: u8,
    class: u8,
    buffer: Option<SendBuffer<Buffer>>,
    /// Words, so that the headers which ob1 writes here are aligned.
    memory: NonNull<[u64]>,
}
const_assert_eq!(memoffset::offset_of!(Inner, base), 0);

/// Owns a descriptor. Open MPI owns it instead between `into_raw` and `from_raw`.
pub struct Descriptor(NonNull<Inner>);

// SAFETY: this is the only handle to the descriptor, and nothing in it belongs to a thread.
unsafe impl Send for Descriptor {}

impl Descriptor {
    #[cold]
    fn new(class: usize, capacity_bytes: usize) -> Self {
        let memory = NonNull::from(Box::leak(vec![0; capacity_bytes / 8].into_boxed_slice()));
        // SAFETY: these are C structures of numbers, pointers and optional functions. Open MPI never
        // uses a descriptor as an object, so its head can stay zero.
        let (base, segment) = unsafe { std::mem::zeroed() };
        let inner = Inner {
            base,
            segment,
            endpoint: ptr::null_mut(),
            tag: 0,
            class: class as u8,
            buffer: None,
            memory,
        };
        Self(NonNull::from(Box::leak(Box::new(inner))))
    }

    /// # Safety
    ///
    /// `raw` came from [`into_raw`](Self::into_raw), and Open MPI is giving it back.
    pub unsafe fn from_raw(raw: *mut RawDescriptor) -> Self {
        // SAFETY: it was not null then.
        Self(unsafe { NonNull::new_unchecked(raw.cast()) })
    }

    pub fn into_raw(self) -> *mut RawDescriptor {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    fn inner(&self) -> &Inner {
        // SAFETY: the handle owns it.
        unsafe { self.0.as_ref() }
    }

    fn inner_mut(&mut self) -> &mut Inner {
        // SAFETY: the handle owns it.
        unsafe { self.0.as_mut() }
    }

    /// Whether we free it once it is sent.
    pub fn is_ours(&self) -> bool {
        self.inner().base.des_flags & sys::MCA_BTL_DES_FLAGS_BTL_OWNERSHIP != 0
    }

    pub fn callback(&self) -> sys::mca_btl_base_completion_fn_t {
        self.inner().base.des_cbfunc
    }

    /// The endpoint and the tag that it was last sent with.
    pub fn destination(&self) -> (*mut RawEndpoint, u8) {
        (self.inner().endpoint, self.inner().tag)
    }

    pub fn set_destination(&mut self, endpoint: *mut RawEndpoint, tag: u8) {
        (self.inner_mut().endpoint, self.inner_mut().tag) = (endpoint, tag);
    }

    fn heap_bytes(&self) -> usize {
        size_of::<Inner>() + self.inner().memory.len() * 8
    }

    /// The caller may have shortened the message, so this is read when it is sent.
    fn len(&self) -> usize {
        (self.inner().segment.seg_len as usize).min(self.inner().memory.len() * 8)
    }

    pub fn set_len(&mut self, bytes: usize) {
        self.inner_mut().segment.seg_len = bytes as u64;
    }

    /// Where the message is to be written.
    pub fn data(&self) -> *mut u8 {
        // SAFETY: the address is always set as a pointer.
        unsafe { self.inner().segment.seg_addr.pval.cast() }
    }

    /// Takes the send buffer, if there is one, and points back at the descriptor's own memory.
    pub fn take_buffer(&mut self) -> Option<SendBuffer<Buffer>> {
        let inner = self.inner_mut();
        inner.segment.seg_addr.pval = inner.memory.as_ptr().cast();
        inner.buffer.take()
    }
}

impl Message for Descriptor {
    /// ob1 updates its request after `send` returns, so such a callback must wait for progress.
    fn always_calls_back(&self) -> bool {
        self.inner().base.des_flags & sys::MCA_BTL_DES_SEND_ALWAYS_CALLBACK != 0
    }
}

impl AsRef<[u8]> for Descriptor {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the handle owns that memory, which is initialised and at least `len` long.
        unsafe { slice::from_raw_parts(self.data(), self.len()) }
    }
}

impl AsMut<[u8]> for Descriptor {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `as_ref`.
        unsafe { slice::from_raw_parts_mut(self.data(), self.len()) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: both came from boxes in `new`, and the handle owns them.
        unsafe { drop(Box::from_raw(Box::from_raw(self.0.as_ptr()).memory.as_ptr())) };
    }
}

/// The class of descriptors that hold `bytes`, and their capacity.
#[inline(always)]
const fn class_of(bytes: usize) -> (usize, usize) {
    if bytes <= HEADER_BYTES {
        return (0, HEADER_BYTES);
    }
    let last = bytes - HEADER_BYTES - 1;
    let doublings = ((last / (CLASSES_PER_DOUBLING * FIRST_STEP_BYTES)) | 1).ilog2() as usize;
    let step_bytes = FIRST_STEP_BYTES << doublings;
    let steps = last / step_bytes + 1;
    (doublings * CLASSES_PER_DOUBLING + steps, HEADER_BYTES + steps * step_bytes)
}

/// Spare descriptors, by class.
pub struct FreeLists {
    lists: [Vec<Descriptor>; CLASSES],
    bytes: usize,
}

impl Default for FreeLists {
    fn default() -> Self {
        Self { lists: [const { Vec::new() }; CLASSES], bytes: 0 }
    }
}

impl FreeLists {
    #[inline(always)]
    pub fn take(
        &mut self,
        bytes: usize,
        flags: u32,
        buffer: Option<SendBuffer<Buffer>>,
    ) -> Descriptor {
        let (class, capacity_bytes) = class_of(bytes);
        let spare = self.lists[class].pop().inspect(|spare| self.bytes -= spare.heap_bytes());
        let mut descriptor = spare.unwrap_or_else(|| Descriptor::new(class, capacity_bytes));
        let raw = descriptor.0.as_ptr();
        let inner = descriptor.inner_mut();
        inner.segment.seg_len = bytes as u64;
        inner.segment.seg_addr.pval = match buffer {
            Some(buffer) => inner.buffer.insert(buffer).payload(bytes).address.cast(),
            None => inner.memory.as_ptr().cast(),
        };
        inner.base.des_segments =
            raw.wrapping_byte_add(memoffset::offset_of!(Inner, segment)).cast();
        inner.base.des_segment_count = 1;
        inner.base.des_cbfunc = None;
        inner.base.des_flags = flags;
        inner.base.order = sys::MCA_BTL_NO_ORDER as u8;
        descriptor
    }

    /// Takes a descriptor that has no send buffer.
    pub fn give(&mut self, descriptor: Descriptor) {
        if self.bytes < MAX_SPARE_BYTES {
            self.bytes += descriptor.heap_bytes();
            self.lists[usize::from(descriptor.inner().class)].push(descriptor);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_has_one_capacity_that_holds_its_messages_with_little_to_spare() {
        let mut previous = class_of(0);
        for bytes in 1..=*MESSAGE_BYTES_RANGE.end() {
            let (class, capacity_bytes) = class_of(bytes);
            assert!(
                (bytes..=bytes + bytes / 4 + HEADER_BYTES).contains(&capacity_bytes),
                "{bytes}"
            );
            assert_eq!(class, previous.0 + usize::from(capacity_bytes != previous.1), "{bytes}");
            previous = (class, capacity_bytes);
        }
        assert_eq!(class_of((16 << 10) + 14).1, (16 << 10) + HEADER_BYTES);
    }
}

//! Send descriptors. Each has ordinary memory for a header and for data that must be packed, so none
//! is ever refused. Other data stays in the program's buffer until it is posted.

use std::ops::{Deref, DerefMut};
use std::{mem, ptr::NonNull, slice};

use static_assertions::const_assert_eq;

use super::sys::{self, RawDescriptor, RawEndpoint, mca_btl_base_segment_t as Segment};
use crate::lock::{Guard, Lock};
use crate::protocol::{Message, wire::Parts};

/// Spare descriptors past this go back to the allocator.
const MAX_SPARE_BYTES: usize = 2 << 20;

#[repr(C)]
pub struct Inner {
    pub base: RawDescriptor,
    /// What is in `memory`, and then what is in the program's buffer.
    pub segments: [Segment; 2],
    /// The endpoint and the tag that it was last sent with.
    pub destination: (*mut RawEndpoint, u8),
    /// Words, so that the headers which ob1 writes here are aligned.
    memory: Vec<u64>,
}
const_assert_eq!(memoffset::offset_of!(Inner, base), 0);

/// Owns a descriptor. Open MPI owns it instead between `into_raw` and `from_raw`.
pub struct Descriptor(NonNull<Inner>);

// SAFETY: this is the only handle to the descriptor, and nothing in it belongs to a thread.
unsafe impl Send for Descriptor {}

impl Descriptor {
    #[cold]
    fn new() -> Self {
        // SAFETY: these are C structures of numbers, pointers and optional functions. Open MPI never
        // uses a descriptor as an object, so its head can stay zero.
        let (base, segments, destination) = unsafe { mem::zeroed() };
        Self(Box::leak(Box::new(Inner { base, segments, destination, memory: Vec::new() })).into())
    }

    /// # Safety
    ///
    /// `raw` came from [`into_raw`](Self::into_raw), and Open MPI is giving it back.
    pub unsafe fn from_raw(raw: *mut RawDescriptor) -> Self {
        // SAFETY: it was not null then.
        Self(unsafe { NonNull::new_unchecked(raw.cast()) })
    }

    pub fn into_raw(self) -> *mut RawDescriptor {
        mem::ManuallyDrop::new(self).0.as_ptr().cast()
    }

    /// Whether we free it once it is sent.
    pub fn is_ours(&self) -> bool {
        self.base.des_flags & sys::MCA_BTL_DES_FLAGS_BTL_OWNERSHIP != 0
    }

    pub fn memory(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().cast()
    }

    fn heap_bytes(&self) -> usize {
        size_of::<Inner>() + self.memory.capacity() * 8
    }
}

impl Deref for Descriptor {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        // SAFETY: the handle owns it.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Descriptor {
    fn deref_mut(&mut self) -> &mut Inner {
        // SAFETY: the handle owns it.
        unsafe { self.0.as_mut() }
    }
}

impl Message for Descriptor {
    /// The caller may have shortened a segment, so they are read when the message is sent.
    fn parts(&self) -> Parts<'_> {
        // SAFETY: the first is the handle's own memory, which is initialised. Open MPI keeps the
        // second unchanged until the descriptor has been sent.
        self.segments.map(|Segment { seg_addr, seg_len }| unsafe {
            slice::from_raw_parts(seg_addr.pval.cast(), seg_len as usize)
        })
    }

    /// ob1 updates its request after `send` returns, so such a callback must wait for progress.
    fn always_calls_back(&self) -> bool {
        self.base.des_flags & sys::MCA_BTL_DES_SEND_ALWAYS_CALLBACK != 0
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it came from a box in `new`, and the handle owns it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Spare descriptors, and the memory that they have together. The helper thread never uses it.
#[derive(Default)]
pub struct FreeList(Lock<(Vec<Descriptor>, usize)>);

impl FreeList {
    #[inline(always)]
    fn lock(&self) -> Guard<'_, (Vec<Descriptor>, usize)> {
        // SAFETY: only threads inside Open MPI come here, and no guard outlives a method below.
        unsafe { self.0.lock_if(sys::uses_threads()) }
    }

    /// A descriptor of `bytes` in its own memory, and then of `data`, which must outlast its send.
    #[inline(always)]
    pub fn take(&self, bytes: usize, data: *const [u8], flags: u32) -> Descriptor {
        let spare = {
            let (spare, spare_bytes) = &mut *self.lock();
            spare.pop().inspect(|it| *spare_bytes -= it.heap_bytes())
        };
        let mut it = spare.unwrap_or_else(Descriptor::new);
        if it.memory.len() * 8 < bytes {
            it.memory = vec![0; bytes.div_ceil(8)];
        }
        it.segments = [sys::segment(it.memory(), bytes), sys::segment(data.cast(), data.len())];
        let segments = it.0.as_ptr().wrapping_byte_add(memoffset::offset_of!(Inner, segments));
        let base = &mut it.base;
        (base.des_segments, base.des_segment_count) =
            (segments.cast(), 1 + usize::from(!data.is_empty()));
        (base.des_cbfunc, base.des_flags, base.order) = (None, flags, sys::MCA_BTL_NO_ORDER as u8);
        it
    }

    pub fn give(&self, descriptor: Descriptor) {
        let (spare, spare_bytes) = &mut *self.lock();
        if *spare_bytes < MAX_SPARE_BYTES {
            *spare_bytes += descriptor.heap_bytes();
            spare.push(descriptor);
        }
    }
}

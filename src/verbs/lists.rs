//! Lists of work requests, linked once so that posting writes only what differs between requests.

use std::mem::MaybeUninit;
use std::ptr;

use rdma_sys::ibv_wr_opcode::*;
use rdma_sys::*;

use super::fabric::Verbs;
use super::memory::Buffer;
use super::sys::check;
use crate::protocol::fabric::{Atomic, Buffer as _, Data, Operation, Request};
use crate::protocol::fault::DeviceError;

const LIST_LENGTH: usize = 32;

/// A send or receive work request, for which all zeroes is a valid value.
trait Linked: Sized {
    fn next(&mut self) -> &mut *mut Self;
    fn set_entry(&mut self, entry: *mut ibv_sge);
}

impl Linked for ibv_send_wr {
    #[inline]
    fn next(&mut self) -> &mut *mut Self {
        &mut self.next
    }

    fn set_entry(&mut self, entry: *mut ibv_sge) {
        (self.sg_list, self.num_sge) = (entry, 1);
    }
}

impl Linked for ibv_recv_wr {
    #[inline]
    fn next(&mut self) -> &mut *mut Self {
        &mut self.next
    }

    fn set_entry(&mut self, entry: *mut ibv_sge) {
        (self.sg_list, self.num_sge) = (entry, 1);
    }
}

/// The entry comes first, to share a cache line with the fields of the request that are used.
#[repr(C, align(64))]
struct Slot<W> {
    entry: ibv_sge,
    request: W,
}

/// The slots point into each other, so they stay behind a raw pointer. `length` is below
/// [`LIST_LENGTH`] between calls.
struct List<W> {
    slots: *mut Slot<W>,
    length: usize,
}

// SAFETY: the list owns its slots, and follows no other pointer.
unsafe impl<W> Send for List<W> {}

impl<W: Linked> List<W> {
    fn new() -> Self {
        let memory = Box::new(MaybeUninit::<[Slot<W>; LIST_LENGTH]>::zeroed());
        let slots = Box::into_raw(memory).cast::<Slot<W>>();
        for index in 0..LIST_LENGTH {
            // SAFETY: the slots are allocated, and valid as zeroes.
            unsafe {
                let slot = slots.add(index);
                (*slot).request.set_entry(&raw mut (*slot).entry);
                if index > 0 {
                    *(*slot.sub(1)).request.next() = &raw mut (*slot).request;
                }
            }
        }
        Self { slots, length: 0 }
    }

    /// Fills the next slot, and says whether the list is now full.
    #[inline(always)]
    fn push(&mut self, fill: impl FnOnce(&mut W, &mut ibv_sge)) -> bool {
        assert!(self.length < LIST_LENGTH, "a full list is posted at once");
        // SAFETY: the slot exists, and the device reads slots only during `post`.
        let slot = unsafe { &mut *self.slots.add(self.length) };
        fill(&mut slot.request, &mut slot.entry);
        self.length += 1;
        self.length == LIST_LENGTH
    }

    /// Cuts the chain after the filled slots for the time of one call, and empties the list.
    #[inline(always)]
    fn post(&mut self, post: impl FnOnce(*mut W, *mut *mut W) -> i32) -> i32 {
        let Some(last) = self.length.checked_sub(1) else { return 0 };
        self.length = 0;
        let mut refused = ptr::null_mut();
        // SAFETY: both slots exist, and no borrow of them spans the call.
        unsafe {
            let last = &raw mut (*self.slots.add(last)).request;
            let rest = std::mem::take((*last).next());
            let status = post(&raw mut (*self.slots).request, &mut refused);
            *(*last).next() = rest;
            status
        }
    }
}

impl<W> Drop for List<W> {
    fn drop(&mut self) {
        // SAFETY: `new` made the pointer from such a box.
        drop(unsafe { Box::from_raw(self.slots.cast::<MaybeUninit<[Slot<W>; LIST_LENGTH]>>()) });
    }
}

pub struct SendList(List<ibv_send_wr>);

impl SendList {
    pub fn new() -> Self {
        Self(List::new())
    }

    /// Lists a request, and says whether the list must be submitted now.
    #[inline(always)]
    pub fn push(&mut self, rail: usize, request: Request<'_, Verbs>) -> bool {
        let unregistered = |bytes: &[u8]| ibv_sge {
            addr: bytes.as_ptr() as u64,
            length: bytes.len() as u32,
            lkey: 0,
        };
        let borrowed = matches!(request.data, Data::Inline(_));
        let (data, inline) = match request.data {
            Data::Inline(bytes) => (unregistered(bytes), true),
            Data::Buffer(buffer, range) => (buffer.entry(range), false),
            Data::Memory { memory, range, inline } => (memory.entry(rail, range), inline),
        };
        debug_assert!(data.length > 0, "some devices read a length of 0 as 2 GiB");
        let flag = |wanted: bool, flag: ibv_send_flags| if wanted { flag.0 } else { 0 };
        let full = self.0.push(
            #[inline(always)]
            |work, entry| {
                *entry = data;
                work.wr_id = request.id;
                work.send_flags = flag(request.signaled, ibv_send_flags::IBV_SEND_SIGNALED)
                    | flag(inline, ibv_send_flags::IBV_SEND_INLINE);
                describe(work, request.operation);
            },
        );
        full || borrowed
    }

    /// # Safety
    ///
    /// The queue pair is live, and so is the memory of every listed request.
    #[inline(always)]
    pub unsafe fn submit(&mut self, queue_pair: *mut ibv_qp) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        let post = |first, refused| unsafe { ibv_post_send(queue_pair, first, refused) };
        check("ibv_post_send", self.0.post(post))
    }
}

#[inline(always)]
fn describe(work: &mut ibv_send_wr, operation: Operation) {
    work.opcode = match operation {
        Operation::Send => IBV_WR_SEND,
        Operation::Write(at) => {
            work.wr.rdma = rdma_t { remote_addr: at.address, rkey: at.key };
            IBV_WR_RDMA_WRITE
        }
        Operation::Read(at) => {
            work.wr.rdma = rdma_t { remote_addr: at.address, rkey: at.key };
            IBV_WR_RDMA_READ
        }
        Operation::Atomic(at, atomic) => {
            let (opcode, compare_add, swap) = match atomic {
                Atomic::FetchAdd(addend) => (IBV_WR_ATOMIC_FETCH_AND_ADD, addend, 0),
                Atomic::CompareSwap { compare, swap } => (IBV_WR_ATOMIC_CMP_AND_SWP, compare, swap),
            };
            work.wr.atomic = atomic_t { remote_addr: at.address, compare_add, swap, rkey: at.key };
            opcode
        }
    };
}

/// A queue that takes receives.
#[derive(Clone, Copy)]
pub enum Target {
    Shared(*mut ibv_srq),
    Own(*mut ibv_qp),
}

/// Each receive's identifier, and its buffer from `offset` on.
#[inline]
pub fn entries<'a>(
    offset: usize,
    receives: impl Iterator<Item = (u64, &'a Buffer)>,
) -> impl Iterator<Item = (u64, ibv_sge)> {
    receives.map(move |(id, buffer)| (id, buffer.entry(offset..buffer.capacity())))
}

pub struct ReceiveList(List<ibv_recv_wr>);

impl ReceiveList {
    pub fn new() -> Self {
        Self(List::new())
    }

    /// # Safety
    ///
    /// The target is live, and each buffer is kept for as long as the target may fill it.
    #[inline]
    pub unsafe fn post<'a>(
        &mut self,
        target: Target,
        offset: usize,
        receives: impl Iterator<Item = (u64, &'a Buffer)>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.post_entries(target, entries(offset, receives)) }
    }

    /// # Safety
    ///
    /// As for [`post`](Self::post), of the memory that each entry names.
    #[inline]
    pub unsafe fn post_entries(
        &mut self,
        target: Target,
        receives: impl Iterator<Item = (u64, ibv_sge)>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        let post = |first, refused| unsafe {
            match target {
                Target::Shared(queue) => ibv_post_srq_recv(queue, first, refused),
                Target::Own(queue_pair) => ibv_post_recv(queue_pair, first, refused),
            }
        };
        let call = match target {
            Target::Shared(_) => "ibv_post_srq_recv",
            Target::Own(_) => "ibv_post_recv",
        };
        for (id, room) in receives {
            if self.0.push(|work, entry| (work.wr_id, *entry) = (id, room)) {
                check(call, self.0.post(post))?;
            }
        }
        check(call, self.0.post(post))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_posts_what_was_pushed_whatever_it_held_before() {
        let mut list = List::<ibv_recv_wr>::new();
        for length in [3, LIST_LENGTH, 1, 0, 5] {
            for id in 0..length {
                let full =
                    list.push(|work, entry| (work.wr_id, entry.addr) = (id as u64, id as u64));
                assert_eq!(full, id + 1 == LIST_LENGTH);
            }
            let mut posted = Vec::new();
            list.post(|mut next, _| {
                // SAFETY: the chain and its entries are the list's own slots.
                unsafe {
                    while let Some(work) = next.as_ref() {
                        posted.push((work.wr_id, (*work.sg_list).addr));
                        next = work.next;
                    }
                }
                0
            });
            assert_eq!(posted, (0..length as u64).map(|id| (id, id)).collect::<Vec<_>>());
        }
    }
}

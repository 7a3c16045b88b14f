//! Posting work requests. Each is built with only the fields that its opcode uses.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use rdma_sys::ibv_wr_opcode::*;
use rdma_sys::*;

use super::fabric::Verbs;
use super::memory::Buffer;
use super::queue_pair::OwnedQp;
use super::queues::Srq;
use super::sigpipe::without_sigpipe;
use super::sys::check;
use crate::protocol::fabric::{
    self, Atomic, Buffer as _, Data, Operation, ReceiveQueue, WorkRequest,
};
use crate::protocol::fault::DeviceError;

/// The most receives that one call of the driver takes.
const RECEIVES_PER_POST: usize = 32;

type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

/// A reliable connected queue pair, as the data path uses it.
pub struct QueuePair {
    /// These two are `owned`'s, and kept here to save loads.
    raw: *mut ibv_qp,
    post_send: PostSend,
    rail: usize,
    owned: Arc<OwnedQp>,
    chain: Vec<(MaybeUninit<ibv_send_wr>, ibv_sge)>,
}

impl Clone for QueuePair {
    fn clone(&self) -> Self {
        Self { owned: Arc::clone(&self.owned), chain: Vec::new(), ..*self }
    }
}

// SAFETY: `owned` is `Send`, and keeps `raw` alive. The chain holds only addresses.
unsafe impl Send for QueuePair {}

impl QueuePair {
    pub(super) fn new(owned: Arc<OwnedQp>, rail: usize, raises_sigpipe: bool) -> Self {
        // SAFETY: the queue pair is live, and so is its context.
        let post_send = unsafe { (*(*owned.raw()).context).ops.post_send };
        let post_send = post_send.expect("a driver can send");
        let post_send = if raises_sigpipe { post_without_sigpipe } else { post_send };
        Self { raw: owned.raw(), post_send, rail, owned, chain: Vec::new() }
    }

    #[inline(always)]
    fn entry_of(&self, request: &WorkRequest<'_, Verbs>) -> ibv_sge {
        let entry = match &request.data {
            Data::Inline(bytes) => {
                ibv_sge { addr: bytes.as_ptr() as u64, length: bytes.len() as u32, lkey: 0 }
            }
            Data::Buffer(buffer, range) => buffer.entry(range.clone()),
            Data::Memory { memory, range, .. } => memory.entry(self.rail, range.clone()),
        };
        debug_assert!(entry.length > 0, "some devices read a length of 0 as 2 GiB");
        entry
    }

    /// # Safety
    ///
    /// Each request from `first` on has been through [`describe`] and [`link`], and has not moved.
    #[inline(always)]
    unsafe fn post_list(&self, first: *mut ibv_send_wr) -> Result<(), DeviceError> {
        let mut refused = MaybeUninit::uninit();
        // SAFETY: a driver reads only what an opcode uses. Inline bytes are copied by the call, and the
        // trait has the transport keep all other memory while the queue pair may touch it.
        let status = unsafe { (self.post_send)(self.raw, first, refused.as_mut_ptr()) };
        check("ibv_post_send", status)
    }
}

impl fabric::QueuePair<Verbs> for QueuePair {
    fn number(&self) -> u32 {
        self.owned.number()
    }

    #[inline(always)]
    fn post(&self, request: WorkRequest<'_, Verbs>) -> Result<(), DeviceError> {
        let (mut work, mut entry) = (MaybeUninit::uninit(), self.entry_of(&request));
        describe(&mut work, &request);
        link(&mut work, &mut entry, ptr::null_mut());
        // SAFETY: the request is described and linked.
        unsafe { self.post_list(work.as_mut_ptr()) }
    }

    #[inline(never)]
    fn chain(&mut self, request: WorkRequest<'_, Verbs>) -> Result<(), DeviceError> {
        // Inline bytes last only as long as this call.
        if request.data.is_inline() {
            return self.post_chain().and_then(|()| self.post(request));
        }
        let (mut work, entry) = (MaybeUninit::uninit(), self.entry_of(&request));
        describe(&mut work, &request);
        self.chain.push((work, entry));
        Ok(())
    }

    fn post_chain(&mut self) -> Result<(), DeviceError> {
        let mut first = ptr::null_mut();
        for (work, entry) in self.chain.iter_mut().rev() {
            link(work, entry, first);
            first = work.as_mut_ptr();
        }
        // SAFETY: each request is described and linked, and stays where it is until the call returns.
        let outcome = if first.is_null() { Ok(()) } else { unsafe { self.post_list(first) } };
        self.chain.clear();
        outcome
    }
}

/// # Safety
///
/// As for `ibv_post_send`.
unsafe extern "C" fn post_without_sigpipe(
    queue_pair: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller's promise.
    without_sigpipe(|| unsafe { ibv_post_send(queue_pair, first, refused) })
}

/// Writes the fields that the opcode uses, but for those of [`link`].
#[inline(always)]
fn describe(work: &mut MaybeUninit<ibv_send_wr>, request: &WorkRequest<'_, Verbs>) {
    let flag = |wanted: bool, flag: ibv_send_flags| if wanted { flag.0 } else { 0 };
    let work = work.as_mut_ptr();
    // SAFETY: the request is only written through.
    unsafe {
        ((*work).wr_id, (*work).num_sge) = (request.id, 1);
        (*work).send_flags = flag(request.signaled, ibv_send_flags::IBV_SEND_SIGNALED)
            | flag(request.data.is_inline(), ibv_send_flags::IBV_SEND_INLINE);
        (*work).imm_data_invalidated_rkey_union.imm_data = 0;
        (*work).opcode = match request.operation {
            Operation::Send => IBV_WR_SEND,
            Operation::Write(at) | Operation::Read(at) => {
                (*work).wr.rdma = rdma_t { remote_addr: at.address, rkey: at.key };
                let is_write = matches!(request.operation, Operation::Write(_));
                if is_write { IBV_WR_RDMA_WRITE } else { IBV_WR_RDMA_READ }
            }
            Operation::Atomic(at, atomic) => {
                let (opcode, compare_add, swap) = match atomic {
                    Atomic::FetchAdd(addend) => (IBV_WR_ATOMIC_FETCH_AND_ADD, addend, 0),
                    Atomic::CompareSwap { compare, swap } => {
                        (IBV_WR_ATOMIC_CMP_AND_SWP, compare, swap)
                    }
                };
                (*work).wr.atomic =
                    atomic_t { remote_addr: at.address, compare_add, swap, rkey: at.key };
                opcode
            }
        };
    }
}

#[inline(always)]
fn link(work: &mut MaybeUninit<ibv_send_wr>, entry: &mut ibv_sge, next: *mut ibv_send_wr) {
    let work = work.as_mut_ptr();
    // SAFETY: the request is only written through.
    unsafe { ((*work).sg_list, (*work).next) = (entry, next) };
}

impl ReceiveQueue<Buffer> for QueuePair {
    fn post_receives<'a>(
        &self,
        offset: usize,
        receives: impl Iterator<Item = (u64, &'a Buffer)>,
    ) -> Result<(), DeviceError> {
        self.owned.post_receives(offset, receives)
    }
}

impl ReceiveQueue<Buffer> for OwnedQp {
    fn post_receives<'a>(
        &self,
        offset: usize,
        receives: impl Iterator<Item = (u64, &'a Buffer)>,
    ) -> Result<(), DeviceError> {
        self.note_use();
        // SAFETY: the queue pair and the list are live, and the trait has the caller keep the buffers.
        let post = |list| unsafe { ibv_post_recv(self.raw(), list, &mut ptr::null_mut()) };
        post_in_lists(offset, receives, |list| check("ibv_post_recv", post(list)))
    }
}

impl ReceiveQueue<Buffer> for Srq {
    fn post_receives<'a>(
        &self,
        offset: usize,
        receives: impl Iterator<Item = (u64, &'a Buffer)>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the queue and the list are live, and the trait has the caller keep the buffers.
        let post = |list| unsafe { ibv_post_srq_recv(self.raw(), list, &mut ptr::null_mut()) };
        post_in_lists(offset, receives, |list| check("ibv_post_srq_recv", post(list)))
    }
}

#[inline]
fn post_in_lists<'a>(
    offset: usize,
    mut receives: impl Iterator<Item = (u64, &'a Buffer)>,
    post: impl Fn(*mut ibv_recv_wr) -> Result<(), DeviceError>,
) -> Result<(), DeviceError> {
    let mut slots = MaybeUninit::<[(ibv_recv_wr, ibv_sge); RECEIVES_PER_POST]>::uninit();
    let slots = slots.as_mut_ptr().cast::<(ibv_recv_wr, ibv_sge)>();
    loop {
        let mut first = ptr::null_mut::<ibv_recv_wr>();
        let mut link = &raw mut first;
        for (index, (wr_id, buffer)) in receives.by_ref().take(RECEIVES_PER_POST).enumerate() {
            // SAFETY: the slot is within the array, and `link` is `first` or in an earlier slot.
            unsafe {
                let slot = slots.add(index);
                let (next, sg_list) = (ptr::null_mut(), &raw mut (*slot).1);
                let entry = buffer.entry(offset..buffer.capacity());
                slot.write((ibv_recv_wr { wr_id, next, sg_list, num_sge: 1 }, entry));
                link.write(&raw mut (*slot).0);
                link = &raw mut (*slot).0.next;
            }
        }
        if first.is_null() {
            return Ok(());
        }
        post(first)?;
    }
}

//! Completion queues and shared receive queues. Each carries its rail in its context, for the
//! device's events to name.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;

use rdma_sys::*;

use super::device::Device;
use super::sys::{check, created, literal};
use crate::protocol::fabric::Completion;
use crate::protocol::fault::{DeviceError, Status};

/// The most completions that one poll takes.
const POLL_BATCH: usize = 32;

/// Makes a file descriptor readable when an armed queue gets a completion.
struct Bell(*mut ibv_comp_channel);

impl Drop for Bell {
    fn drop(&mut self) {
        // SAFETY: its queue is gone, and the device is still open.
        unsafe { ibv_destroy_comp_channel(self.0) };
    }
}

pub struct CompletionQueue {
    raw: *mut ibv_cq,
    bell: Option<Bell>,
    _device: Arc<Device>,
}

// SAFETY: libibverbs is thread safe, and these pointers never change.
unsafe impl Send for CompletionQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// A queue that is only ever polled.
    pub fn polled(device: &Arc<Device>, rail: usize, entries: usize) -> Result<Self, DeviceError> {
        Self::new(device, rail, entries, None)
    }

    /// A queue whose next completion makes [`bell_fd`](Self::bell_fd) readable.
    pub fn armed(device: &Arc<Device>, rail: usize, entries: usize) -> Result<Self, DeviceError> {
        // SAFETY: the context is open.
        let channel = unsafe { ibv_create_comp_channel(device.context()) };
        let bell = Bell(created("ibv_create_comp_channel", channel)?);
        let queue = Self::new(device, rail, entries, Some(bell))?;
        queue.arm().map(|()| queue)
    }

    fn new(
        device: &Arc<Device>,
        rail: usize,
        entries: usize,
        bell: Option<Bell>,
    ) -> Result<Self, DeviceError> {
        let channel = bell.as_ref().map_or(ptr::null_mut(), |bell| bell.0);
        let entries = entries.try_into().unwrap_or(i32::MAX);
        let context = device.queue_context(rail);
        // SAFETY: the context is open, and the channel is its own or null.
        let raw = unsafe { ibv_create_cq(device.context(), entries, context, channel, 0) };
        Ok(Self { raw: created("ibv_create_cq", raw)?, bell, _device: Arc::clone(device) })
    }

    pub fn raw(&self) -> *mut ibv_cq {
        self.raw
    }

    pub fn bell_fd(&self) -> Option<RawFd> {
        // SAFETY: the channel is live.
        self.bell.as_ref().map(|bell| unsafe { (*bell.0).fd })
    }

    /// Silences a bell that rang, and arms it again. Polling must come after this, so that no
    /// completion falls between the two.
    pub fn rearm(&self) -> Result<(), DeviceError> {
        let Some(bell) = &self.bell else { return Ok(()) };
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live and does not block, and this is its only queue.
        unsafe {
            if ibv_get_cq_event(bell.0, &mut queue, &mut context) == 0 {
                ibv_ack_cq_events(queue, 1);
            }
        }
        self.arm()
    }

    fn arm(&self) -> Result<(), DeviceError> {
        // SAFETY: the queue is live.
        check("ibv_req_notify_cq", unsafe { ibv_req_notify_cq(self.raw, 0) })
    }

    /// Moves every waiting completion to `taken`. A failure is left for the next poll to meet.
    pub fn empty_into(&self, taken: &mut VecDeque<ibv_wc>) {
        loop {
            let mut batch = Batch::new();
            let Ok(count @ 1..) = self.poll(&mut batch) else { return };
            taken.extend(batch.entries.into_iter().take(count));
        }
    }

    #[inline]
    pub fn poll(&self, batch: &mut Batch) -> Result<usize, DeviceError> {
        let entries = batch.entries.as_mut_ptr().cast();
        // SAFETY: the queue is live, and the batch has that much room.
        let count = unsafe { ibv_poll_cq(self.raw, POLL_BATCH as i32, entries) };
        usize::try_from(count).map_err(|_| DeviceError { call: "ibv_poll_cq", errno: libc::EIO })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs kept it alive and are gone, and every event was acknowledged.
        unsafe { ibv_destroy_cq(self.raw) };
    }
}

/// What the last poll took.
pub struct Batch {
    entries: [ibv_wc; POLL_BATCH],
}

impl Batch {
    pub fn new() -> Self {
        // SAFETY: a completion holds only numbers.
        unsafe { MaybeUninit::zeroed().assume_init() }
    }

    /// Takes the oldest of `taken` in place of a poll, and says how many.
    #[cold]
    pub fn fill_from(&mut self, taken: &mut VecDeque<ibv_wc>) -> usize {
        let count = taken.len().min(POLL_BATCH);
        self.entries.iter_mut().zip(taken.drain(..count)).for_each(|(to, from)| *to = from);
        count
    }

    #[inline]
    pub fn get(&self, index: usize) -> Completion {
        let entry = &self.entries[index];
        let result = match entry.status {
            ibv_wc_status::IBV_WC_SUCCESS => Ok(entry.byte_len),
            failed => Err(status(failed)),
        };
        Completion { id: entry.wr_id, queue_pair: entry.qp_num, result }
    }
}

#[cold]
fn status(code: ibv_wc_status::Type) -> Status {
    match code {
        ibv_wc_status::IBV_WC_WR_FLUSH_ERR => Status::Flushed,
        ibv_wc_status::IBV_WC_RETRY_EXC_ERR => Status::RetriesExceeded,
        ibv_wc_status::IBV_WC_RNR_RETRY_EXC_ERR => Status::ReceiverNotReady,
        ibv_wc_status::IBV_WC_REM_ACCESS_ERR => Status::RemoteAccess,
        // SAFETY: the library has a literal for every number.
        _ => Status::Other(unsafe { literal(ibv_wc_status_str(code)) }),
    }
}

/// A shared receive queue. A clone is another handle on the same queue.
#[derive(Clone)]
pub struct SharedQueue(Arc<OwnedSrq>);

struct OwnedSrq {
    raw: *mut ibv_srq,
    _device: Arc<Device>,
}

// SAFETY: libibverbs is thread safe, and the pointer never changes.
unsafe impl Send for OwnedSrq {}
// SAFETY: as for `Send`.
unsafe impl Sync for OwnedSrq {}

impl SharedQueue {
    pub(super) fn new(
        device: &Arc<Device>,
        rail: usize,
        depth: usize,
    ) -> Result<Self, DeviceError> {
        let max_wr = depth.try_into().unwrap_or(u32::MAX);
        let mut wanted = ibv_srq_init_attr {
            srq_context: device.queue_context(rail),
            attr: ibv_srq_attr { max_wr, max_sge: 1, srq_limit: 0 },
        };
        // SAFETY: the domain is live.
        let raw =
            created("ibv_create_srq", unsafe { ibv_create_srq(device.domain(), &mut wanted) })?;
        Ok(Self(Arc::new(OwnedSrq { raw, _device: Arc::clone(device) })))
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut ibv_srq {
        self.0.raw
    }
}

impl Drop for OwnedSrq {
    fn drop(&mut self) {
        // SAFETY: its queue pairs kept it alive and are gone, and every event was acknowledged.
        unsafe { ibv_destroy_srq(self.raw) };
    }
}

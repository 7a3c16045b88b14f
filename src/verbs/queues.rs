//! Completion queues and shared receive queues. Each carries its rail in its context, for the
//! device's events to name.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;

use rdma_sys::*;

use super::device::Device;
use super::rail::Rail;
use super::sys::{check, created, literal};
use crate::lock::Lock;
use crate::protocol::fabric::{self, Completion, POLL_BATCH};
use crate::protocol::fault::{DeviceError, Status};

/// Makes a file descriptor readable when an armed queue gets a completion.
struct CompletionChannel(*mut ibv_comp_channel);

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its queue is gone, and the device is still open.
        unsafe { ibv_destroy_comp_channel(self.0) };
    }
}

pub struct CompletionQueue {
    raw: *mut ibv_cq,
    channel: Option<CompletionChannel>,
    /// Where a flush can lose the completions that wait: those that were taken off before one.
    saved: Option<Lock<VecDeque<ibv_wc>>>,
    _device: Arc<Device>,
}

// SAFETY: libibverbs is thread safe, and these pointers never change.
unsafe impl Send for CompletionQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// A queue that is only ever polled.
    pub fn polled(rail: &Rail, entries: usize) -> Result<Self, DeviceError> {
        Self::new(rail, entries, None)
    }

    /// A queue whose next completion makes [`channel_fd`](Self::channel_fd) readable.
    pub fn armed(rail: &Rail, entries: usize) -> Result<Self, DeviceError> {
        // SAFETY: the context is open.
        let channel = unsafe { ibv_create_comp_channel(rail.device.context()) };
        let channel = CompletionChannel(created("ibv_create_comp_channel", channel)?);
        let queue = Self::new(rail, entries, Some(channel))?;
        queue.arm().map(|()| queue)
    }

    fn new(
        Rail { device, index, corrected, .. }: &Rail,
        entries: usize,
        channel: Option<CompletionChannel>,
    ) -> Result<Self, DeviceError> {
        let raw_channel = channel.as_ref().map_or(ptr::null_mut(), |channel| channel.0);
        let entries = entries.try_into().unwrap_or(i32::MAX);
        let context = device.queue_context(*index);
        // SAFETY: the context is open, and the channel is its own or null.
        let raw = unsafe { ibv_create_cq(device.context(), entries, context, raw_channel, 0) };
        let saved = corrected.flush_loses_completions.then(Lock::default);
        Ok(Self {
            raw: created("ibv_create_cq", raw)?,
            channel,
            saved,
            _device: Arc::clone(device),
        })
    }

    pub fn raw(&self) -> *mut ibv_cq {
        self.raw
    }

    pub fn channel_fd(&self) -> Option<RawFd> {
        // SAFETY: the channel is live.
        self.channel.as_ref().map(|channel| unsafe { (*channel.0).fd })
    }

    pub fn take_event(&self) {
        let Some(channel) = &self.channel else { return };
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live and does not block, and this is its only queue.
        unsafe {
            if ibv_get_cq_event(channel.0, &mut queue, &mut context) == 0 {
                ibv_ack_cq_events(queue, 1);
            }
        }
    }

    /// Polling must come after this, so that no completion falls between the two.
    pub fn arm(&self) -> Result<(), DeviceError> {
        // SAFETY: the queue is live.
        check("ibv_req_notify_cq", unsafe { ibv_req_notify_cq(self.raw, 0) })
    }

    /// Leaves a flush as few completions to lose as possible. A failure is left for the next poll.
    pub fn save_completions(self: &Arc<Self>) {
        let Some(mut saved) = self.saved.as_ref().map(Lock::lock) else { return };
        loop {
            let mut cq = Cq::new(Arc::clone(self));
            let Some(count @ 1..) = cq.poll_device() else { return };
            saved.extend(cq.batch.into_iter().take(count));
        }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs kept it alive and are gone, and every event was acknowledged.
        unsafe { ibv_destroy_cq(self.raw) };
    }
}

/// A completion queue, as whoever polls it has it.
#[repr(C)]
pub struct Cq {
    /// These three are `queue`'s, and kept here to save loads.
    raw: *mut ibv_cq,
    poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    may_have_saved: bool,
    queue: Arc<CompletionQueue>,
    /// What the last poll took.
    batch: [ibv_wc; POLL_BATCH],
}

// SAFETY: `queue` is `Send`, and keeps `raw` alive.
unsafe impl Send for Cq {}

impl Cq {
    pub(super) fn new(queue: Arc<CompletionQueue>) -> Self {
        // SAFETY: the queue's context is live, and a completion holds only numbers.
        let (poll_cq, batch) = unsafe { ((*(*queue.raw).context).ops.poll_cq, mem::zeroed()) };
        let poll_cq = poll_cq.expect("a driver can poll");
        Self { raw: queue.raw, poll_cq, may_have_saved: queue.saved.is_some(), queue, batch }
    }

    #[inline(always)]
    fn poll_device(&mut self) -> Option<usize> {
        // SAFETY: the queue is live, and the batch has that much room.
        let count =
            unsafe { (self.poll_cq)(self.raw, POLL_BATCH as c_int, self.batch.as_mut_ptr()) };
        usize::try_from(count).ok()
    }

    #[cold]
    fn poll_saved_first(&mut self) -> Option<usize> {
        let queue = Arc::clone(&self.queue);
        let mut saved = queue.saved.as_ref().expect("it may have saved some").lock();
        let count = saved.len().min(POLL_BATCH);
        self.batch.iter_mut().zip(saved.drain(..count)).for_each(|(to, from)| *to = from);
        if count > 0 { Some(count) } else { self.poll_device() }
    }
}

impl fabric::Cq for Cq {
    #[inline(always)]
    fn poll(&mut self) -> Option<usize> {
        if self.may_have_saved { self.poll_saved_first() } else { self.poll_device() }
    }

    #[inline]
    fn completion(&self, index: usize) -> Completion {
        let entry = &self.batch[index];
        let result = match entry.status {
            ibv_wc_status::IBV_WC_SUCCESS => Ok(entry.byte_len),
            failed => Err(status(failed)),
        };
        Completion { id: entry.wr_id, queue_pair: entry.qp_num, result }
    }
}

#[cold]
fn status(code: ibv_wc_status::Type) -> Status {
    // SAFETY: the library has a literal for every number.
    let words = unsafe { literal(ibv_wc_status_str(code)) };
    match code {
        ibv_wc_status::IBV_WC_WR_FLUSH_ERR => Status::Flushed,
        ibv_wc_status::IBV_WC_RETRY_EXC_ERR => Status::RetriesExceeded,
        ibv_wc_status::IBV_WC_RNR_RETRY_EXC_ERR => Status::ReceiverNotReady,
        ibv_wc_status::IBV_WC_REM_ACCESS_ERR => Status::RemoteAccess,
        ibv_wc_status::IBV_WC_LOC_LEN_ERR
        | ibv_wc_status::IBV_WC_LOC_PROT_ERR
        | ibv_wc_status::IBV_WC_LOC_ACCESS_ERR
        | ibv_wc_status::IBV_WC_REM_INV_REQ_ERR => Status::Invalid(words),
        _ => Status::Other(words),
    }
}

/// A shared receive queue. A clone is another handle on the same queue.
#[derive(Clone)]
pub struct Srq(Arc<OwnedSrq>);

struct OwnedSrq {
    raw: *mut ibv_srq,
    _device: Arc<Device>,
}

// SAFETY: libibverbs is thread safe, and the pointer never changes.
unsafe impl Send for OwnedSrq {}
// SAFETY: as for `Send`.
unsafe impl Sync for OwnedSrq {}

impl Srq {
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

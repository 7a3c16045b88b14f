//! A device's queue pair, and its changes of state.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::*;

use super::device::Device;
use super::queues::{CompletionQueue, Srq};
use super::sys::{self, check, created};
use crate::protocol::fault::DeviceError;

/// What a queue pair is made of.
#[derive(Clone)]
pub struct Parts {
    pub kind: ibv_qp_type::Type,
    /// Names it in the device's events, unless it is one of this module's own.
    pub context: Option<u64>,
    pub sends: Arc<CompletionQueue>,
    pub receives: Arc<CompletionQueue>,
    pub shared: Option<Srq>,
    pub send_depth: usize,
    pub receive_depth: usize,
    pub inline_bytes: usize,
}

/// The attributes that a connected queue pair really has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    pub mtu_bytes: u32,
    pub service_level: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub gid_index: u8,
    pub pkey_index: u16,
    pub timeout_exponent: u8,
    pub retry_count: u8,
    pub min_rnr_timer: u8,
}

/// A change of state, with the attributes that `mask` names.
pub struct Change {
    pub attributes: ibv_qp_attr,
    pub mask: Mask,
}

impl Change {
    pub fn to(state: ibv_qp_state::Type) -> Self {
        // SAFETY: the structure holds only numbers.
        let attributes = ibv_qp_attr { qp_state: state, ..unsafe { mem::zeroed() } };
        Self { attributes, mask: Mask::IBV_QP_STATE }
    }
}

pub struct OwnedQp {
    raw: *mut ibv_qp,
    pub granted_inline_bytes: usize,
    /// Whether it has had receives, or has been connected.
    was_used: AtomicBool,
    _parts: Parts,
}

// SAFETY: libibverbs is thread safe, and the pointer never changes.
unsafe impl Send for OwnedQp {}
// SAFETY: as for `Send`.
unsafe impl Sync for OwnedQp {}

impl OwnedQp {
    pub fn new(device: &Device, parts: Parts) -> Result<Self, DeviceError> {
        let narrow = |count: usize| count.try_into().unwrap_or(u32::MAX);
        let own_receives = parts.shared.is_none();
        let mut wanted = ibv_qp_init_attr {
            qp_context: ptr::without_provenance_mut(parts.context.map_or(0, |it| it as usize + 1)),
            send_cq: parts.sends.raw(),
            recv_cq: parts.receives.raw(),
            srq: parts.shared.as_ref().map_or(ptr::null_mut(), Srq::raw),
            // Not every device can make an empty queue.
            cap: ibv_qp_cap {
                max_send_wr: narrow(parts.send_depth.max(1)),
                max_recv_wr: if own_receives { narrow(parts.receive_depth.max(1)) } else { 0 },
                max_send_sge: 1,
                max_recv_sge: own_receives.into(),
                max_inline_data: narrow(parts.inline_bytes),
            },
            qp_type: parts.kind,
            sq_sig_all: 0,
        };
        // SAFETY: the domain is live, and `parts` keeps the queues, and through them the device.
        let raw = created("ibv_create_qp", unsafe { ibv_create_qp(device.domain(), &mut wanted) })?;
        let granted_inline_bytes = wanted.cap.max_inline_data as usize;
        Ok(Self { raw, granted_inline_bytes, was_used: false.into(), _parts: parts })
    }

    /// The context in the [`Parts`] of the queue pair that an event names, if it is ours.
    ///
    /// # Safety
    ///
    /// `raw` is live.
    pub unsafe fn context(device: &Device, raw: *mut ibv_qp) -> Option<u64> {
        // SAFETY: the caller's promise.
        let (domain, context) = unsafe { ((*raw).pd, (*raw).qp_context) };
        context.addr().checked_sub(1).filter(|_| domain == device.domain()).map(|it| it as u64)
    }

    #[inline]
    pub fn raw(&self) -> *mut ibv_qp {
        self.raw
    }

    #[inline]
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.raw).qp_num }
    }

    pub fn note_use(&self) {
        self.was_used.store(true, Relaxed);
    }

    pub fn was_used(&self) -> bool {
        self.was_used.load(Relaxed)
    }

    pub fn apply(&self, mut change: Change) -> Result<(), DeviceError> {
        // SAFETY: the queue pair is live.
        let status =
            unsafe { ibv_modify_qp(self.raw, &mut change.attributes, change.mask.0 as i32) };
        check("ibv_modify_qp", status)
    }

    /// Enters the error state. That fails only where the queue pair is stopping already: on a failed
    /// device, or on cxgb4 once its connection has begun to close.
    pub fn stop(&self) {
        let _ = self.apply(Change::to(ibv_qp_state::IBV_QPS_ERR));
    }

    pub fn places_in_order(&self) -> bool {
        // SAFETY: the queue pair is live.
        unsafe { ibv_query_qp_data_in_order(self.raw, ibv_wr_opcode::IBV_WR_RDMA_WRITE, 0) == 1 }
    }

    pub fn tuning(&self) -> Result<Tuning, DeviceError> {
        let Mask(mask) = Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_AV
            | Mask::IBV_QP_PKEY_INDEX
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_MIN_RNR_TIMER;
        // SAFETY: both structures hold only numbers and pointers.
        let (mut found, mut made_with): (ibv_qp_attr, ibv_qp_init_attr) = unsafe { mem::zeroed() };
        // SAFETY: the queue pair is live, and both structures are writable.
        let status = unsafe { ibv_query_qp(self.raw, &mut found, mask as i32, &mut made_with) };
        check("ibv_query_qp", status)?;
        Ok(Tuning {
            mtu_bytes: sys::mtu_bytes(found.path_mtu),
            service_level: found.ah_attr.sl,
            traffic_class: found.ah_attr.grh.traffic_class,
            hop_limit: found.ah_attr.grh.hop_limit,
            gid_index: found.ah_attr.grh.sgid_index,
            pkey_index: found.pkey_index,
            timeout_exponent: found.timeout,
            retry_count: found.retry_cnt,
            min_rnr_timer: found.min_rnr_timer,
        })
    }
}

impl Drop for OwnedQp {
    fn drop(&mut self) {
        // SAFETY: the queue pair is ours, its queues are live, and every event was acknowledged.
        unsafe { ibv_destroy_qp(self.raw) };
    }
}

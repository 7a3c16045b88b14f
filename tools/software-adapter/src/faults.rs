//! What a family's faults, and a broken connection, do to posts and polls.

use std::ffi::c_int;

use device_model::{Atomic, Operation, QpId, QpState, Sge};
use rdma_sys::{ibv_qp, ibv_qp_type, ibv_send_flags, ibv_send_wr};

use crate::adapter::Adapter;
use crate::data_path::{inline_bytes, post, read_request};
use crate::families::{Fault, Grant};
use crate::queue_pairs::QueuePair;
use crate::settings::SETTINGS;
use crate::{Errno, zeroed};

/// The inline bytes that fit in place of one gather entry.
const SLOT_BYTES: u32 = 16;

/// Posts a request as a faulty provider would. `previous_bytes` carries over within one list.
///
/// # Safety
/// `request` is a valid work request for `qp`.
#[cold]
pub unsafe fn post_send(
    adapter: &mut Adapter,
    qp: &QueuePair,
    request: &ibv_send_wr,
    previous_bytes: &mut u32,
) -> Result<(), Errno> {
    let family = adapter.family;
    refuse_if_stopped(adapter, QpId(qp.verbs.qp_num))?;
    // SAFETY: the caller's promise.
    let (mut operation, mut sges) = unsafe { read_request(qp, request) }?;
    let bytes: u32 = sges.iter().map(|sge| sge.length).sum();
    let is_inline = request.send_flags & ibv_send_flags::IBV_SEND_INLINE.0 != 0
        && !matches!(family.grant, Grant::Pretended);

    let room_bytes = SLOT_BYTES * qp.attributes.cap.max_send_sge.max(2);
    if family.has(Fault::InlineNeedsEntries) && is_inline && bytes > room_bytes {
        return Err(libc::EINVAL);
    }
    if let Operation::Atomic(_, atomic) = &mut operation
        && family.has(Fault::StaleAddend)
    {
        match atomic {
            Atomic::CompareSwap { new, .. } => qp.swap_field.set(*new),
            Atomic::FetchAdd(addend) => *addend = qp.swap_field.get(),
        }
    }
    let inherited = [Sge { address: 0, length: *previous_bytes, key: 0 }];
    if family.has(Fault::InheritedLength) && sges.is_empty() && *previous_bytes > 0 && !is_inline {
        sges = &inherited;
    }
    *previous_bytes = bytes;
    let (mut copy, damaged) = (Vec::<u8>::new(), &mut [Sge { address: 0, length: bytes, key: 0 }]);
    if family.has(Fault::DamagedInline) && is_inline && bytes > SLOT_BYTES {
        // SAFETY: inline entries name readable bytes.
        sges.iter().for_each(|sge| copy.extend(unsafe { inline_bytes(sge) }));
        copy[bytes as usize - 1] ^= 0xff;
        damaged[0].address = copy.as_ptr() as u64;
        sges = damaged;
    }
    // SAFETY: inline entries are the caller's, or name `copy`.
    unsafe { post(adapter, qp, request, operation, sges, is_inline) }
}

/// Counts a request that has been posted, and breaks its connection if it is the chosen one.
#[cold]
pub fn count_towards_break(adapter: &mut Adapter, qp: &ibv_qp) {
    let id = QpId(qp.qp_num);
    if qp.qp_type == ibv_qp_type::IBV_QPT_RC
        && adapter.device.qp_state(id) == Some(QpState::ReadyToSend)
    {
        adapter.requests_until_break -= 1;
        if adapter.requests_until_break == 0 {
            adapter.requests_until_break = SETTINGS.requests_per_break;
            adapter.call(|device| device.break_qp(id)).expect("it has just taken a request");
        }
    }
}

pub fn refuse_if_stopped(adapter: &Adapter, qp: QpId) -> Result<(), Errno> {
    let refuses = adapter.family.has(Fault::RefusesPostsWhenStopped)
        && adapter.device.qp_state(qp) == Some(QpState::Error);
    if refuses { Err(libc::EINVAL) } else { Ok(()) }
}

/// What a refused post returns.
#[cold]
pub fn post_status(adapter: &Adapter, errno: Errno) -> c_int {
    if adapter.family.has(Fault::NegativeErrors) { -errno } else { errno }
}

/// Ends the process as a null pointer would.
#[cold]
pub fn crash() -> ! {
    let mut signals = zeroed();
    // SAFETY: the set is valid. A thread cannot block a real fault, so it may not block this one.
    unsafe {
        libc::sigaddset(&mut signals, libc::SIGSEGV);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &signals, std::ptr::null_mut());
        libc::raise(libc::SIGSEGV);
    }
    std::process::abort()
}

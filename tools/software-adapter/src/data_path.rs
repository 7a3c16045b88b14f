//! Posting and polling: the verbs that programs reach through `ibv_context.ops`.

use std::ffi::c_int;
use std::slice;

use device_model::{
    Atomic, Completion, CqId, Destination, Operation, Payload, QpId, Remote, SendRequest, Sge,
    SrqId,
};
use rdma_sys::ibv_wr_opcode::{
    IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE,
    IBV_WR_SEND, IBV_WR_SEND_WITH_IMM,
};
use rdma_sys::{
    ibv_cq, ibv_qp, ibv_qp_type, ibv_recv_wr, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_srq, ibv_wc,
};
use smallvec::SmallVec;

use crate::adapter::{Adapter, lock};
use crate::queue_pairs::QueuePair;
use crate::resources::destination_lid;
use crate::{Errno, error_number, faults, zeroed};

const _: () = assert!(size_of::<Sge>() == size_of::<ibv_sge>());
/// A Q_Key with this bit in a request stands for the queue pair's own.
const CONTROLLED_QKEY: u32 = 1 << 31;
/// The opcode of a failed completion is undefined, so it gets one that means nothing.
const UNDEFINED_OPCODE: u32 = 0x7f;

/// # Safety
/// `start` points to `count` values, unless `count` is zero.
unsafe fn slice_or_empty<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count) } }
}

/// # Safety
/// `request` is filled in as its opcode and the queue pair's type demand.
unsafe fn operation(qp: &QueuePair, request: &ibv_send_wr) -> Result<Operation, Errno> {
    // SAFETY: the opcode says which member of the union is in use.
    unsafe {
        let rdma = || Remote { address: request.wr.rdma.remote_addr, key: request.wr.rdma.rkey };
        let word =
            || Remote { address: request.wr.atomic.remote_addr, key: request.wr.atomic.rkey };
        Ok(match request.opcode {
            IBV_WR_SEND if qp.verbs.qp_type == ibv_qp_type::IBV_QPT_UD => {
                let to = request.wr.ud;
                let lid = destination_lid(to.ah.as_ref().ok_or(libc::EINVAL)?);
                let controlled = to.remote_qkey & CONTROLLED_QKEY != 0;
                let qkey = if controlled { qp.attributes.qkey } else { to.remote_qkey };
                Operation::SendTo(Destination { lid, qp: QpId(to.remote_qpn), qkey })
            }
            IBV_WR_SEND => Operation::Send,
            IBV_WR_SEND_WITH_IMM => {
                Operation::SendWithImmediate(request.imm_data_invalidated_rkey_union.imm_data)
            }
            IBV_WR_RDMA_WRITE => Operation::Write(rdma()),
            IBV_WR_RDMA_READ => Operation::Read(rdma()),
            IBV_WR_ATOMIC_FETCH_AND_ADD => {
                Operation::Atomic(word(), Atomic::FetchAdd(request.wr.atomic.compare_add))
            }
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                let (expected, new) = (request.wr.atomic.compare_add, request.wr.atomic.swap);
                Operation::Atomic(word(), Atomic::CompareSwap { expected, new })
            }
            _ => return Err(libc::EOPNOTSUPP),
        })
    }
}

/// # Safety
/// `request` is a valid work request for `qp`.
#[inline(always)]
pub unsafe fn read_request<'a>(
    qp: &QueuePair,
    request: &'a ibv_send_wr,
) -> Result<(Operation, &'a [Sge]), Errno> {
    let count = usize::try_from(request.num_sge).map_err(|_| libc::EINVAL)?;
    // SAFETY: the caller's promise; `Sge` is laid out as `ibv_sge`.
    unsafe { Ok((operation(qp, request)?, slice_or_empty(request.sg_list.cast::<Sge>(), count))) }
}

/// # Safety
/// The entry names readable bytes, whatever its key.
#[inline(always)]
pub unsafe fn inline_bytes(sge: &Sge) -> &[u8] {
    // SAFETY: the caller's promise.
    unsafe { slice_or_empty(sge.address as *const u8, sge.length as usize) }
}

/// # Safety
/// `request` is a valid work request for `qp`.
unsafe fn post_one(
    adapter: &mut Adapter,
    qp: &QueuePair,
    request: &ibv_send_wr,
) -> Result<(), Errno> {
    let is_inline = request.send_flags & ibv_send_flags::IBV_SEND_INLINE.0 != 0;
    // SAFETY: the caller's promise.
    unsafe {
        let (operation, sges) = read_request(qp, request)?;
        post(adapter, qp, request, operation, sges, is_inline)
    }
}

/// Hands the model an operation, with the identifier and the other flags of `request`.
///
/// # Safety
/// Inline entries name readable bytes.
#[inline(always)]
pub unsafe fn post(
    adapter: &mut Adapter,
    qp: &QueuePair,
    request: &ibv_send_wr,
    operation: Operation,
    sges: &[Sge],
    is_inline: bool,
) -> Result<(), Errno> {
    let has = |flag: ibv_send_flags| request.send_flags & flag.0 != 0;
    let mut pieces = SmallVec::<[&[u8]; 4]>::new();
    let payload = if is_inline {
        for sge in sges {
            // SAFETY: the caller's promise.
            pieces.push(unsafe { inline_bytes(sge) });
        }
        Payload::Inline(&pieces)
    } else {
        Payload::Registered(sges)
    };
    let request = SendRequest {
        id: request.wr_id,
        operation,
        payload,
        signaled: qp.signals_all || has(ibv_send_flags::IBV_SEND_SIGNALED),
        solicited: has(ibv_send_flags::IBV_SEND_SOLICITED),
        fenced: has(ibv_send_flags::IBV_SEND_FENCE),
    };
    adapter.call(|device| device.post_send(QpId(qp.verbs.qp_num), &request))
}

pub unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    let mut adapter = lock();
    adapter.post_calls += 1;
    let mut previous_bytes = 0;
    // SAFETY: the crate's contract; every `ibv_qp` of ours starts a `QueuePair`.
    unsafe {
        while let Some(request) = next.as_ref() {
            let posted = match adapter.family.faults {
                [] => post_one(&mut adapter, &*qp.cast(), request),
                _ => faults::post_send(&mut adapter, &*qp.cast(), request, &mut previous_bytes),
            };
            if let Err(errno) = posted {
                refused.write(next);
                return faults::post_status(&adapter, errno);
            }
            if adapter.requests_until_break > 0 {
                faults::count_towards_break(&mut adapter, &*qp);
            }
            next = request.next;
        }
    }
    0
}

/// # Safety
/// `next` is a valid list of receives, and `refused` is writable.
unsafe fn post_receives(
    mut next: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
    post: impl Fn(&mut Adapter, u64, &[Sge]) -> Result<(), Errno>,
) -> c_int {
    let mut adapter = lock();
    // SAFETY: the caller's promise; `Sge` is laid out as `ibv_sge`.
    unsafe {
        while let Some(request) = next.as_ref() {
            let sges = slice_or_empty(request.sg_list.cast(), request.num_sge.max(0) as usize);
            if let Err(errno) = post(&mut adapter, request.wr_id, sges) {
                refused.write(next);
                return faults::post_status(&adapter, errno);
            }
            next = request.next;
        }
    }
    0
}

pub unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    list: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the crate's contract.
    unsafe {
        let qp = QpId((*qp).qp_num);
        post_receives(list, refused, |adapter, id, sges| {
            faults::refuse_if_stopped(adapter, qp)?;
            adapter.call(|device| device.post_receive(qp, id, sges))
        })
    }
}

pub unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    list: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the crate's contract.
    unsafe {
        let srq = SrqId((*srq).handle);
        post_receives(list, refused, |adapter, id, sges| {
            adapter.call(|device| device.post_srq_receive(srq, id, sges))
        })
    }
}

fn work_completion(completion: &Completion) -> ibv_wc {
    let imm_data = completion.immediate.unwrap_or(0);
    ibv_wc {
        imm_data_invalidated_rkey_union: rdma_sys::imm_data_invalidated_rkey_union_t { imm_data },
        wc_flags: completion.immediate.map_or(0, |_| rdma_sys::ibv_wc_flags::IBV_WC_WITH_IMM.0),
        wr_id: completion.id,
        status: completion.status as u32,
        opcode: completion.opcode.map_or(UNDEFINED_OPCODE, |opcode| opcode as u32),
        byte_len: completion.length,
        qp_num: completion.qp.0,
        src_qp: completion.source_qp.0,
        slid: completion.source_lid,
        ..zeroed()
    }
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the crate's contract.
    let id = CqId(unsafe { (*cq).handle });
    let mut adapter = lock();
    if adapter.fatal_to_poll.iter().any(|&(cq, _)| cq == id) {
        drop(adapter);
        faults::crash();
    }
    adapter.poll();
    let mut count = 0;
    while count < room
        && let Some(completion) = adapter.device.poll_cq(id)
    {
        // SAFETY: the caller has room for this many.
        unsafe { out.add(count as usize).write(work_completion(&completion)) };
        count += 1;
    }
    count
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the crate's contract.
    let id = CqId(unsafe { (*cq).handle });
    error_number(lock().call(|device| device.arm_cq(id, solicited_only != 0)))
}

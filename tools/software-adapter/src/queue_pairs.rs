//! Creating, changing, querying and destroying queue pairs.

use std::cell::Cell;
use std::ffi::{c_int, c_uint};

use device_model::{Access, CqId, QpAttributes, QpId, QpSpec, QpState, Service, SrqId};
use rdma_sys::ibv_qp_state::{
    self, IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS,
};
use rdma_sys::ibv_qp_type::{IBV_QPT_RC, IBV_QPT_UD};
use rdma_sys::{ibv_mtu, ibv_pd, ibv_qp, ibv_qp_attr, ibv_qp_attr_mask as Mask, ibv_qp_init_attr};

use crate::adapter::lock;
use crate::discovery::{PKEYS, port_index};
use crate::events::{Subject, retire};
use crate::families::Fault;
use crate::resources::release_if;
use crate::settings::SETTINGS;
use crate::{Errno, allocate, error_number, pointer_or_null, zeroed};

const STATES: [(ibv_qp_state::Type, QpState); 5] = [
    (IBV_QPS_RESET, QpState::Reset),
    (IBV_QPS_INIT, QpState::Init),
    (IBV_QPS_RTR, QpState::ReadyToReceive),
    (IBV_QPS_RTS, QpState::ReadyToSend),
    (IBV_QPS_ERR, QpState::Error),
];

/// The exponent of a device that sets its own acknowledgement timeout.
const OWN_TIMEOUT: u8 = 16;

/// What an `ibv_qp` of ours is the start of.
#[repr(C)]
pub struct QueuePair {
    pub verbs: ibv_qp,
    pub signals_all: bool,
    /// All that has been set so far.
    pub attributes: ibv_qp_attr,
    /// For [`Fault::StaleAddend`]. The adapter's lock guards it.
    pub swap_field: Cell<u64>,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, init: &mut ibv_qp_init_attr) -> *mut QueuePair {
    // SAFETY: the crate's contract; the queues may be null.
    let (domain, context, send_cq, receive_cq, srq) = unsafe {
        (&*pd, &*(*pd).context, init.send_cq.as_ref(), init.recv_cq.as_ref(), init.srq.as_ref())
    };
    let service = match init.qp_type {
        IBV_QPT_RC => Service::Reliable,
        IBV_QPT_UD => Service::Datagram,
        _ => return pointer_or_null(Err(libc::EOPNOTSUPP)),
    };
    let (Some(send_cq), Some(receive_cq)) = (send_cq, receive_cq) else {
        return pointer_or_null(Err(libc::EINVAL));
    };
    let (inline_bytes, told_bytes) = SETTINGS.family.grant_inline_bytes(init.cap.max_inline_data);
    let spec = QpSpec {
        service,
        domain: domain.handle,
        send_cq: CqId(send_cq.handle),
        receive_cq: CqId(receive_cq.handle),
        srq: srq.map(|srq| SrqId(srq.handle)),
        send_depth: init.cap.max_send_wr,
        receive_depth: if srq.is_some() { 0 } else { init.cap.max_recv_wr },
        send_sges: init.cap.max_send_sge,
        receive_sges: if srq.is_some() { 0 } else { init.cap.max_recv_sge },
        inline_bytes,
    };
    let mut adapter = lock();
    pointer_or_null(adapter.call(|device| device.create_qp(spec)).map(|id| {
        init.cap.max_inline_data = told_bytes;
        let verbs = ibv_qp {
            context: domain.context,
            qp_context: init.qp_context,
            pd,
            send_cq: init.send_cq,
            recv_cq: init.recv_cq,
            srq: init.srq,
            qp_num: id.0,
            qp_type: init.qp_type,
            ..zeroed()
        };
        let attributes = ibv_qp_attr { cap: init.cap, path_mtu: ibv_mtu::IBV_MTU_4096, ..zeroed() };
        let qp = allocate(QueuePair {
            verbs,
            signals_all: init.sq_sig_all != 0,
            attributes,
            swap_field: Cell::new(0),
        });
        adapter.events.listen(Subject::Qp(id), qp, context.async_fd, None);
        qp
    }))
}

/// What `ibv_modify_qp(3)` says that a change of state must set.
fn required(qp: &ibv_qp, state: ibv_qp_state::Type) -> Mask {
    let place = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT;
    let path =
        Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
    let retries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
    match (qp.qp_type, qp.state, state) {
        (IBV_QPT_RC, IBV_QPS_RESET, IBV_QPS_INIT) => place | Mask::IBV_QP_ACCESS_FLAGS,
        (IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR) => {
            path | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER
        }
        (IBV_QPT_RC, IBV_QPS_RTR, IBV_QPS_RTS) => {
            retries | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC
        }
        (IBV_QPT_UD, IBV_QPS_RESET, IBV_QPS_INIT) => place | Mask::IBV_QP_QKEY,
        (IBV_QPT_UD, IBV_QPS_RTR, IBV_QPS_RTS) => Mask::IBV_QP_SQ_PSN,
        _ => Mask(0),
    }
}

fn merge(old: &ibv_qp_attr, given: &ibv_qp_attr, mask: Mask) -> ibv_qp_attr {
    let mut kept = ibv_qp_attr { ..*old };
    macro_rules! take {
        ($($bit:ident $field:ident,)*) => {$(
            if mask.0 & Mask::$bit.0 != 0 {
                kept.$field = given.$field;
            }
        )*};
    }
    take! {
        IBV_QP_STATE qp_state,
        IBV_QP_ACCESS_FLAGS qp_access_flags,
        IBV_QP_PKEY_INDEX pkey_index,
        IBV_QP_PORT port_num,
        IBV_QP_QKEY qkey,
        IBV_QP_AV ah_attr,
        IBV_QP_PATH_MTU path_mtu,
        IBV_QP_TIMEOUT timeout,
        IBV_QP_RETRY_CNT retry_cnt,
        IBV_QP_RNR_RETRY rnr_retry,
        IBV_QP_RQ_PSN rq_psn,
        IBV_QP_SQ_PSN sq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC max_rd_atomic,
        IBV_QP_MAX_DEST_RD_ATOMIC max_dest_rd_atomic,
        IBV_QP_MIN_RNR_TIMER min_rnr_timer,
        IBV_QP_DEST_QPN dest_qp_num,
    }
    kept
}

fn translate(attributes: &ibv_qp_attr) -> Result<QpAttributes, Errno> {
    let mtus = ibv_mtu::IBV_MTU_256..=ibv_mtu::IBV_MTU_4096;
    if attributes.ah_attr.sl > 15 || !mtus.contains(&attributes.path_mtu) {
        return Err(libc::EINVAL);
    }
    Ok(QpAttributes {
        port_index: port_index(attributes.port_num)?,
        pkey: *PKEYS.get(usize::from(attributes.pkey_index)).ok_or(libc::EINVAL)?,
        qkey: attributes.qkey,
        access: Access(attributes.qp_access_flags),
        remote_lid: attributes.ah_attr.dlid,
        remote_qp: QpId(attributes.dest_qp_num),
        mtu_bytes: 128 << attributes.path_mtu,
        send_psn: attributes.sq_psn,
        receive_psn: attributes.rq_psn,
        max_reads: attributes.max_rd_atomic,
        max_remote_reads: attributes.max_dest_rd_atomic,
        timeout: if SETTINGS.family.has(Fault::OwnTimeout) {
            OWN_TIMEOUT
        } else {
            attributes.timeout
        },
        retry_count: attributes.retry_cnt,
        rnr_retry: attributes.rnr_retry,
        ..QpAttributes::default()
    })
}

fn modify(qp: &mut QueuePair, given: &ibv_qp_attr, mask: Mask) -> Result<(), Errno> {
    let merged = merge(&qp.attributes, given, mask);
    let &(_, state) =
        STATES.iter().find(|(code, _)| *code == merged.qp_state).ok_or(libc::EINVAL)?;
    if required(&qp.verbs, merged.qp_state).0 & !mask.0 != 0 {
        return Err(libc::EINVAL);
    }
    let attributes = match state {
        QpState::Reset | QpState::Error => QpAttributes::default(),
        _ => translate(&merged)?,
    };
    let (mut adapter, id) = (lock(), QpId(qp.verbs.qp_num));
    adapter.call(|device| device.modify_qp(id, state, &attributes))?;
    if state == QpState::Error
        && !qp.verbs.srq.is_null()
        && adapter.family.has(Fault::PollCrashesAfterSrqStop)
    {
        // SAFETY: a completion queue outlives its queue pairs.
        adapter.fatal_to_poll.push((CqId(unsafe { (*qp.verbs.recv_cq).handle }), id));
    }
    (qp.verbs.state, qp.attributes) = (merged.qp_state, merged);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: &mut QueuePair, given: &ibv_qp_attr, mask: c_uint) -> c_int {
    error_number(modify(qp, given, Mask(mask)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_qp(
    qp: &QueuePair,
    attributes: *mut ibv_qp_attr,
    _mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    let current = lock().device.qp_state(QpId(qp.verbs.qp_num));
    let Some(&(qp_state, _)) = STATES.iter().find(|(_, state)| Some(*state) == current) else {
        return libc::EINVAL;
    };
    let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = qp.verbs;
    let (cap, sq_sig_all) = (qp.attributes.cap, qp.signals_all.into());
    // SAFETY: the crate's contract.
    unsafe {
        attributes.write(ibv_qp_attr { qp_state, cur_qp_state: qp_state, ..qp.attributes });
        init.write(ibv_qp_init_attr {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
        });
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_: *mut ibv_qp, _opcode: c_uint, flags: u32) -> c_int {
    /// Since rdma-core 47 this flag asks for a mask, in which 1 stands for the whole message.
    const RETURN_CAPS: u32 = 1;
    (SETTINGS.promises_order && flags & !RETURN_CAPS == 0).into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_qp(qp: *mut QueuePair) -> c_int {
    // SAFETY: the crate's contract.
    let id = QpId(unsafe { (*qp).verbs.qp_num });
    let mut adapter = lock();
    adapter.fatal_to_poll.retain(|&(_, stopped)| stopped != id);
    let destroyed = adapter.call(|device| device.destroy_qp(id));
    // SAFETY: the crate's contract, and no event names the queue pair any more.
    unsafe { release_if(destroyed.map(|()| retire(adapter, Subject::Qp(id))), qp) }
}

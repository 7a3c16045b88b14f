//! Protection domains, regions, address handles, completion queues and shared receive queues.
//!
//! Each C structure's `handle` is the object's number in the model.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::{AtomicU32, Ordering};

use device_model::{Access, CqId, Lid, Region, SrqId};
use rdma_sys::{
    ibv_access_flags, ibv_ah, ibv_ah_attr, ibv_comp_channel, ibv_context, ibv_cq, ibv_mr, ibv_pd,
    ibv_srq, ibv_srq_attr, ibv_srq_attr_mask, ibv_srq_init_attr,
};

use crate::adapter::lock;
use crate::discovery::port_index;
use crate::events::{Subject, retire};
use crate::memory::fault_in;
use crate::{Errno, allocate, error_number, pointer_or_null, release, zeroed};

/// Frees an object if the model let go of it.
///
/// # Safety
/// As for [`release`].
pub unsafe fn release_if<T>(destroyed: Result<(), Errno>, object: *mut T) -> c_int {
    // SAFETY: the caller's promise.
    destroyed.map_or_else(|errno| error_number(Err(errno)), |()| unsafe { release(object) })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    static NEXT_DOMAIN: AtomicU32 = AtomicU32::new(1);
    allocate(ibv_pd { context, handle: NEXT_DOMAIN.fetch_add(1, Ordering::Relaxed) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the crate's contract.
    unsafe { release(pd) }
}

fn register(
    pd: &ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: c_uint,
) -> *mut ibv_mr {
    let access = Access(flags & Access::ALL.0);
    let region = Region {
        domain: pd.handle,
        address: iova,
        backing: addr as u64,
        length: length as u64,
        access,
    };
    let key = if flags & ibv_access_flags::IBV_ACCESS_ON_DEMAND.0 != 0 {
        Err(libc::EOPNOTSUPP)
    } else if length == 0 {
        Err(libc::EINVAL)
    } else if !fault_in(addr as usize, length, access.allows(Access::LOCAL_WRITE)) {
        Err(libc::EFAULT)
    } else {
        lock().call(|device| device.register(region))
    };
    pointer_or_null(key.map(|key| {
        let (context, pd) = (pd.context, (&raw const *pd).cast_mut());
        allocate(ibv_mr { context, pd, addr, length, handle: key, lkey: key, rkey: key })
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr(
    pd: &ibv_pd,
    addr: *mut c_void,
    length: usize,
    flags: c_uint,
) -> *mut ibv_mr {
    register(pd, addr, length, addr as u64, flags)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova(
    pd: &ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: c_uint,
) -> *mut ibv_mr {
    register(pd, addr, length, iova, flags)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova2(
    pd: &ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: c_uint,
) -> *mut ibv_mr {
    register(pd, addr, length, iova, flags)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the crate's contract.
    let key = unsafe { (*mr).handle };
    let destroyed = lock().call(|device| device.deregister(key));
    // SAFETY: the crate's contract.
    unsafe { release_if(destroyed, mr) }
}

/// The LID that an address handle leads to.
pub fn destination_lid(ah: &ibv_ah) -> Lid {
    ah.handle as Lid
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: &ibv_pd, attributes: &ibv_ah_attr) -> *mut ibv_ah {
    pointer_or_null(port_index(attributes.port_num).map(|_| {
        let (context, pd) = (pd.context, (&raw const *pd).cast_mut());
        allocate(ibv_ah { context, pd, handle: attributes.dlid.into() })
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the crate's contract.
    unsafe { release(ah) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    _vector: c_int,
) -> *mut ibv_cq {
    // SAFETY: the crate's contract; the channel may be null.
    let (async_fd, channel_fd) = unsafe { ((*context).async_fd, channel.as_ref().map(|it| it.fd)) };
    let mut adapter = lock();
    pointer_or_null(adapter.call(|device| device.create_cq(cqe as u32)).map(|id| {
        let cq = allocate(ibv_cq { context, channel, cq_context, handle: id.0, cqe, ..zeroed() });
        adapter.events.listen(Subject::Cq(id), cq, async_fd, channel_fd);
        cq
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: &mut ibv_cq, cqe: c_int) -> c_int {
    let resized = lock().call(|device| device.resize_cq(CqId(cq.handle), cqe as u32));
    error_number(resized.map(|()| cq.cqe = cqe))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the crate's contract.
    let id = CqId(unsafe { (*cq).handle });
    let mut adapter = lock();
    let destroyed = adapter.call(|device| device.destroy_cq(id));
    // SAFETY: the crate's contract, and no event names the queue any more.
    unsafe { release_if(destroyed.map(|()| retire(adapter, Subject::Cq(id))), cq) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_srq(pd: *mut ibv_pd, init: &ibv_srq_init_attr) -> *mut ibv_srq {
    // SAFETY: the crate's contract.
    let (context, domain, async_fd) =
        unsafe { ((*pd).context, (*pd).handle, (*(*pd).context).async_fd) };
    let mut adapter = lock();
    let id = adapter.call(|device| device.create_srq(domain, init.attr.max_wr, init.attr.max_sge));
    pointer_or_null(id.map(|id| {
        let srq_context = init.srq_context;
        let srq = allocate(ibv_srq { context, srq_context, pd, handle: id.0, ..zeroed() });
        adapter.events.listen(Subject::Srq(id), srq, async_fd, None);
        srq
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: &ibv_srq, attributes: &ibv_srq_attr, mask: c_uint) -> c_int {
    error_number(if mask == ibv_srq_attr_mask::IBV_SRQ_LIMIT.0 {
        lock().call(|device| device.arm_srq(SrqId(srq.handle), attributes.srq_limit))
    } else {
        Err(libc::EINVAL)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the crate's contract.
    let id = SrqId(unsafe { (*srq).handle });
    let mut adapter = lock();
    let destroyed = adapter.call(|device| device.destroy_srq(id));
    // SAFETY: the crate's contract, and no event names the queue any more.
    unsafe { release_if(destroyed.map(|()| retire(adapter, Subject::Srq(id))), srq) }
}

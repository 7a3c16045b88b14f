//! The entry points for puts, gets and atomics. None is refused for want of resources, since ob1
//! never retries one.

use std::ffi::{c_int, c_void};
use std::{hint::cold_path, ptr};

use super::callback::{Callback, CompletionFn, copy_for_accelerator};
use super::dynamic_lock::{note_atomic, note_read};
use super::handle::{Handle, Public};
use super::purpose::Purpose;
use super::sys::{self, Endpoint, Module, RawEndpoint, RawHandle};
use super::{cache::Registrations, guard, modex, state::State};
use crate::protocol::{Action, Atomic, Outcome, Report, RmaOperation};
use crate::{rcache::Keys, verbs::Memory};

/// An address of the peer's, and its handle.
type At = (u64, *mut RawHandle);

/// The local side, as the device finds it.
fn origin(local: *mut c_void, handle: Option<&Handle>) -> (*mut u8, Keys) {
    handle.map_or((local.cast(), Keys::default()), |it| (it.on_host(local), it.entry.local_keys))
}

/// # Safety
///
/// The caller is an entry point. Until the callback, `local` stays valid for `action`, and is
/// registered under its keys unless it goes inline.
unsafe fn start(
    to: &Endpoint,
    action: Action,
    local: Option<(*mut u8, Keys)>,
    (remote_address, remote_keys): (u64, Keys),
    mut callback: Callback,
) -> c_int {
    // SAFETY: by the caller's promise.
    let (state, memory) =
        unsafe { (State::get(), local.map(|(at, keys)| Memory::new(at, action.bytes(), keys))) };
    if state.is_fault_tolerant && callback.is_doomed(to, action) {
        state.transport.report(Report::Rma(callback, Outcome::Unreachable));
    } else {
        let operation = RmaOperation { action, memory, remote_address, remote_keys };
        state.transport.rma(to, operation, callback, modex::fetch);
    }
    sys::OPAL_SUCCESS
}

/// With no local handle it is short enough to go inline.
pub unsafe extern "C" fn put(
    _: *mut Module,
    endpoint: *mut RawEndpoint,
    local: *mut c_void,
    remote_address: u64,
    handle: *mut RawHandle,
    remote_handle: *mut RawHandle,
    bytes: usize,
    _flags: c_int,
    _order: c_int,
    function: CompletionFn,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    let callback =
        move || Callback { function, endpoint, local, handle, context, data, extras: None };
    // SAFETY: the arguments are Open MPI's, which keeps the origin registered until the callback.
    guard(|| unsafe {
        let (state, to) = (State::get(), sys::endpoint(endpoint));
        let is_plain = handle.is_null() && !remote_handle.is_null() && !state.is_fault_tolerant;
        if is_plain && !sys::is_on_accelerator(local) {
            let (action, remote_keys) = (Action::Put { bytes }, Public::read(remote_handle).keys);
            let memory = Some(Memory::new(local.cast(), bytes, Keys::default()));
            let operation = RmaOperation { action, memory, remote_address, remote_keys };
            if state.transport.try_rma(to, &operation, callback) {
                return sys::OPAL_SUCCESS;
            }
        }
        cold_path();
        put_in_full(callback(), bytes, (remote_address, remote_handle))
    })
}

/// # Safety
///
/// The arguments are those of [`put`].
#[inline(never)]
unsafe fn put_in_full(mut callback: Callback, bytes: usize, at: At) -> c_int {
    let Callback { endpoint, local, handle, .. } = callback;
    // SAFETY: by the caller's promise.
    unsafe {
        let (mut origin, remote) = (origin(local, Handle::from_raw(handle)), Public::read(at.1));
        let bytes = bytes.min(remote.max_put_bytes as usize);
        if handle.is_null() && bytes > 0 && sys::is_on_accelerator(local) {
            callback.extras().origin = vec![0; bytes];
            origin.0 = callback.extras().origin.as_mut_ptr();
        }
        if origin.0 != local.cast() {
            copy_for_accelerator(origin.0.cast(), local, bytes);
        }
        let to = sys::endpoint(endpoint);
        start(to, Action::Put { bytes }, Some(origin), (at.0, remote.keys), callback)
    }
}

/// A program's get through osc/rdma's staging buffer names that buffer in `data`.
pub unsafe extern "C" fn get(
    _: *mut Module,
    endpoint: *mut RawEndpoint,
    local: *mut c_void,
    remote_address: u64,
    handle: *mut RawHandle,
    remote_handle: *mut RawHandle,
    bytes: usize,
    _flags: c_int,
    _order: c_int,
    function: CompletionFn,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    let callback =
        move || Callback { function, endpoint, local, handle, context, data, extras: None };
    // SAFETY: the arguments are Open MPI's, which keeps the origin registered until the callback.
    guard(|| unsafe {
        let (state, to, own) = (State::get(), sys::endpoint(endpoint), Handle::from_raw(handle));
        let is_staged = own.is_some_and(|it| it.purpose == Purpose::Window) && !data.is_null();
        let (address, keys) = origin(local, own);
        if is_staged && address == local.cast() && !state.is_fault_tolerant {
            let (action, remote_keys) = (Action::Get { bytes }, Public::read(remote_handle).keys);
            let memory = Some(Memory::new(address, bytes, keys));
            let operation = RmaOperation { action, memory, remote_address, remote_keys };
            if state.transport.try_rma(to, &operation, callback) {
                return sys::OPAL_SUCCESS;
            }
        }
        get_in_full(callback(), bytes, (remote_address, remote_handle))
    })
}

/// # Safety
///
/// The arguments are those of [`get`].
#[inline(never)]
unsafe fn get_in_full(mut callback: Callback, mut bytes: usize, at: At) -> c_int {
    let Callback { endpoint, local, handle, data, .. } = callback;
    let (remote_address, remote_handle) = at;
    // SAFETY: by the caller's promise.
    unsafe {
        let (to, handle) = (sys::endpoint(endpoint), Handle::from_raw(handle));
        match handle.map(|handle| handle.purpose) {
            Some(Purpose::Receive) => {
                let Registrations { receives, cache, .. } = &State::get().registrations;
                let room = receives.and_then(|it| it.room_bytes(cache, data, local, bytes));
                // ob1 then copies.
                let Some(room_bytes) = room else { return sys::OPAL_ERR_NOT_SUPPORTED };
                bytes = room_bytes;
            }
            Some(Purpose::Window) if data.is_null() => note_read(to.id, remote_address),
            _ => {}
        }
        let (origin, remote) = (origin(local, handle), Public::read(remote_handle));
        if origin.0 != local.cast() {
            callback.extras().host_copy = Some((origin.0, bytes));
        }
        start(to, Action::Get { bytes }, Some(origin), (remote_address, remote.keys), callback)
    }
}

/// osc/rdma asks for any operation, and in 4.1 at any address, though a device ends the connection
/// over an unaligned one. Only "not supported" makes it fall back to a lock.
///
/// # Safety
///
/// The arguments are those of an entry point. Open MPI keeps the result, if it wants one, registered
/// until the callback.
unsafe fn start_atomic(op: Option<Atomic>, flags: c_int, at: At, mut callback: Callback) -> c_int {
    let address = at.0;
    let is_plain_word = address.is_multiple_of(size_of::<u64>() as u64)
        && flags as u32 & (sys::MCA_BTL_ATOMIC_FLAG_32BIT | sys::MCA_BTL_ATOMIC_FLAG_FLOAT) == 0;
    let Some(atomic) = op.filter(|_| is_plain_word) else { return sys::OPAL_ERR_NOT_SUPPORTED };
    // SAFETY: by the caller's promise.
    guard(|| unsafe {
        let (state, handle) = (State::get(), Handle::from_raw(callback.handle));
        let (mut to, mut keys) = (sys::endpoint(callback.endpoint), Public::read(at.1).keys);
        // On one node, Open MPI 4.1 asks for an atomic with no handle when the window is mapped into
        // this process, and the address is then ours. Other ranks may reach the same word through
        // the device without a lock, so it must go that way too.
        let own = at.1.is_null().then(|| state.transport.own_endpoint());
        if let Some(own) = &own {
            let Some(word) = state.register_word(handle, address as usize) else {
                return sys::OPAL_ERR_NOT_SUPPORTED;
            };
            (to, keys) = (own, callback.extras().own_word.insert(word).remote_keys);
        }
        let result = (!callback.local.is_null()).then(|| origin(callback.local, handle));
        if note_atomic(to.id, address, atomic) && result.is_some() {
            callback.extras().clears_exclusive_bit = true;
        }
        start(to, Action::Atomic(atomic), result, (address, keys), callback)
    })
}

pub unsafe extern "C" fn fetch_and_op(
    _: *mut Module,
    endpoint: *mut RawEndpoint,
    local: *mut c_void,
    remote_address: u64,
    handle: *mut RawHandle,
    remote_handle: *mut RawHandle,
    operation: sys::mca_btl_base_atomic_op_t,
    operand: u64,
    flags: c_int,
    _order: c_int,
    function: CompletionFn,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    let atomic = (operation == sys::MCA_BTL_ATOMIC_ADD).then_some(Atomic::FetchAdd(operand));
    let callback = Callback { function, endpoint, local, handle, context, data, extras: None };
    // SAFETY: the arguments are Open MPI's.
    unsafe { start_atomic(atomic, flags, (remote_address, remote_handle), callback) }
}

/// A fetch-and-add whose result is dropped. Without it osc/rdma takes room for the result from its
/// own buffer, and when that is full waits for ever in the callback of the put that holds it.
pub unsafe extern "C" fn op_without_fetch(
    _: *mut Module,
    endpoint: *mut RawEndpoint,
    remote_address: u64,
    remote_handle: *mut RawHandle,
    operation: sys::mca_btl_base_atomic_op_t,
    operand: u64,
    flags: c_int,
    _order: c_int,
    function: CompletionFn,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    let atomic = (operation == sys::MCA_BTL_ATOMIC_ADD).then_some(Atomic::FetchAdd(operand));
    let (local, handle) = (ptr::null_mut(), ptr::null_mut());
    let callback = Callback { function, endpoint, local, handle, context, data, extras: None };
    // SAFETY: the arguments are Open MPI's.
    unsafe { start_atomic(atomic, flags, (remote_address, remote_handle), callback) }
}

pub unsafe extern "C" fn compare_and_swap(
    _: *mut Module,
    endpoint: *mut RawEndpoint,
    local: *mut c_void,
    remote_address: u64,
    handle: *mut RawHandle,
    remote_handle: *mut RawHandle,
    compare: u64,
    swap: u64,
    flags: c_int,
    _order: c_int,
    function: CompletionFn,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    let atomic = Some(Atomic::CompareSwap { compare, swap });
    let callback = Callback { function, endpoint, local, handle, context, data, extras: None };
    // SAFETY: the arguments are Open MPI's.
    unsafe { start_atomic(atomic, flags, (remote_address, remote_handle), callback) }
}

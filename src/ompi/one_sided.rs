//! The entry points for puts, gets and atomics. Each returns 0 and calls back once, since ob1 never
//! retries one. Only a get from a lost peer is never called back.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use super::sys::{self, Endpoint, Module, RawHandle, peer_of};
use super::{cache, guard, state};
use crate::protocol::fabric::Atomic;
use crate::protocol::{Action, Transfer};
use crate::verbs::Memory;

type CompletionFn = sys::mca_btl_base_rdma_completion_fn_t;

/// Registrations made for one transfer alone.
#[derive(Default)]
struct Borrowed {
    local: Option<NonNull<RawHandle>>,
    remote: Option<NonNull<RawHandle>>,
}

impl Borrowed {
    #[inline]
    fn release(self) {
        for handle in [self.local, self.remote].into_iter().flatten() {
            // SAFETY: it came from `register_mem`, and no transfer uses it now.
            unsafe { cache::deregister_mem(ptr::null_mut(), handle.as_ptr()) };
        }
    }
}

/// The call to make when a transfer ends.
pub struct Callback {
    function: CompletionFn,
    endpoint: *mut Endpoint,
    local: *mut c_void,
    local_handle: *mut RawHandle,
    context: *mut c_void,
    data: *mut c_void,
    borrowed: Borrowed,
    is_get: bool,
}

// SAFETY: the pointers are only handed back to Open MPI, by a thread that is inside it.
unsafe impl Send for Callback {}

impl Callback {
    #[inline(always)]
    fn new(
        endpoint: *mut Endpoint,
        (local, local_handle): (*mut c_void, *mut RawHandle),
        (function, context, data): (CompletionFn, *mut c_void, *mut c_void),
    ) -> Self {
        let (borrowed, is_get) = (Borrowed::default(), false);
        Self { function, endpoint, local, local_handle, context, data, borrowed, is_get }
    }

    #[inline]
    pub fn call(self, module: *mut Module, status: c_int) {
        let Self { function, endpoint, local, local_handle, context, data, borrowed, is_get } =
            self;
        borrowed.release();
        // A job that outlives a peer cancels its receives from it, and may have reused the request
        // that this get was for. ob1's callback would ask that request's peer to send the data.
        if is_get && status != sys::OPAL_SUCCESS {
            return;
        }
        if let Some(function) = function {
            // SAFETY: these are the arguments that came with the function.
            unsafe { function(module, endpoint, local, local_handle, context, data, status) };
        }
    }

    /// # Safety
    ///
    /// As the BTL interface promises: the local range stays valid and registered under its handle
    /// until the callback, and `remote_handle` points to a copy of a peer's handle.
    #[inline(always)]
    unsafe fn start(
        mut self,
        action: Action,
        remote_address: u64,
        mut remote_handle: *mut RawHandle,
    ) -> c_int {
        self.is_get = matches!(action, Action::Get { .. });
        let mut peer = peer_of(self.endpoint);
        if remote_handle.is_null() && matches!(action, Action::Atomic(_)) {
            let Some(handle) = register_own_word(remote_address) else {
                self.borrowed.release();
                return sys::OPAL_ERR_NOT_SUPPORTED;
            };
            (self.borrowed.remote, remote_handle) = (Some(handle), handle.as_ptr());
            peer = state::lock().transport.own_peer();
        }
        // SAFETY: by the caller's promise.
        let (memory, remote_keys) = unsafe {
            let local_keys = cache::local_keys(self.local_handle);
            (
                Memory::new(self.local.cast(), action.bytes(), local_keys),
                cache::remote_keys(remote_handle),
            )
        };
        let transfer = Transfer { action, memory, remote_address, remote_keys };
        state::lock().acquainted_with(peer).transport.transfer(peer, transfer, self);
        sys::OPAL_SUCCESS
    }
}

/// On one node, Open MPI 4.1 asks for an atomic with no handle when the window is mapped into this
/// process, and the address is then ours. Other ranks may reach the same word through the device
/// without a lock, so it must go that way too.
fn register_own_word(address: u64) -> Option<NonNull<RawHandle>> {
    let word = ptr::with_exposed_provenance_mut(address as usize);
    let (bytes, rights) = (size_of::<u64>(), sys::MCA_RCACHE_ACCESS_ANY);
    // SAFETY: the word is in a window or is the sink, and either allows all of these rights.
    NonNull::new(unsafe {
        cache::register_mem(ptr::null_mut(), ptr::null_mut(), word, bytes, rights)
    })
}

/// Put and get have one signature, and so one body.
pub unsafe extern "C" fn put_or_get<const IS_PUT: bool>(
    _: *mut Module,
    endpoint: *mut Endpoint,
    local: *mut c_void,
    remote_address: u64,
    local_handle: *mut RawHandle,
    remote_handle: *mut RawHandle,
    bytes: usize,
    _flags: c_int,
    _order: c_int,
    function: CompletionFn,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    guard(|| {
        let action = if IS_PUT { Action::Put { bytes } } else { Action::Get { bytes } };
        let callback = Callback::new(endpoint, (local, local_handle), (function, context, data));
        // SAFETY: the arguments are Open MPI's.
        unsafe { callback.start(action, remote_address, remote_handle) }
    })
}

/// osc/rdma asks for any operation, and in 4.1 at any address, though a device ends the connection
/// over an unaligned one. Only "not supported" makes it fall back to a lock.
fn is_plain_word(address: u64, flags: c_int) -> bool {
    address.is_multiple_of(size_of::<u64>() as u64)
        && flags as u32 & (sys::MCA_BTL_ATOMIC_FLAG_32BIT | sys::MCA_BTL_ATOMIC_FLAG_FLOAT) == 0
}

pub unsafe extern "C" fn fetch_and_op(
    _: *mut Module,
    endpoint: *mut Endpoint,
    local: *mut c_void,
    remote_address: u64,
    local_handle: *mut RawHandle,
    remote_handle: *mut RawHandle,
    operation: sys::mca_btl_base_atomic_op_t,
    operand: u64,
    flags: c_int,
    _order: c_int,
    function: CompletionFn,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    guard(|| {
        if operation != sys::MCA_BTL_ATOMIC_ADD || !is_plain_word(remote_address, flags) {
            return sys::OPAL_ERR_NOT_SUPPORTED;
        }
        let callback = Callback::new(endpoint, (local, local_handle), (function, context, data));
        // SAFETY: the arguments are Open MPI's.
        unsafe {
            callback.start(Action::Atomic(Atomic::FetchAdd(operand)), remote_address, remote_handle)
        }
    })
}

/// Takes the results that nobody reads. Its page holds nothing else, since peers may write to it.
#[repr(align(4096))]
struct Sink(AtomicU64);
static SINK: Sink = Sink(AtomicU64::new(0));

/// A fetch-and-add whose result is dropped. Without it osc/rdma takes room for the result from its
/// own buffer, and when that is full waits for ever in the callback of the put that holds it.
pub unsafe extern "C" fn op_without_fetch(
    _: *mut Module,
    endpoint: *mut Endpoint,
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
    guard(|| {
        if operation != sys::MCA_BTL_ATOMIC_ADD || !is_plain_word(remote_address, flags) {
            return sys::OPAL_ERR_NOT_SUPPORTED;
        }
        let local = SINK.0.as_ptr().cast::<c_void>();
        let Some(handle) = register_own_word(local.expose_provenance() as u64) else {
            return sys::OPAL_ERR_OUT_OF_RESOURCE;
        };
        let mut callback =
            Callback::new(endpoint, (local, handle.as_ptr()), (function, context, data));
        callback.borrowed.local = Some(handle);
        // SAFETY: the sink is registered until the callback, and the other arguments are Open MPI's.
        unsafe {
            callback.start(Action::Atomic(Atomic::FetchAdd(operand)), remote_address, remote_handle)
        }
    })
}

pub unsafe extern "C" fn compare_and_swap(
    _: *mut Module,
    endpoint: *mut Endpoint,
    local: *mut c_void,
    remote_address: u64,
    local_handle: *mut RawHandle,
    remote_handle: *mut RawHandle,
    compare: u64,
    swap: u64,
    flags: c_int,
    _order: c_int,
    function: CompletionFn,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    guard(|| {
        if !is_plain_word(remote_address, flags) {
            return sys::OPAL_ERR_NOT_SUPPORTED;
        }
        let action = Action::Atomic(Atomic::CompareSwap { compare, swap });
        let callback = Callback::new(endpoint, (local, local_handle), (function, context, data));
        // SAFETY: the arguments are Open MPI's.
        unsafe { callback.start(action, remote_address, remote_handle) }
    })
}

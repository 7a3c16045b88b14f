//! The entry points for puts, gets and atomics. None is refused for want of resources, since ob1
//! never retries one.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use super::handle::{self, Handle, Public, Purpose};
use super::offered::GlueTarget;
use super::sys::{self, Endpoint, Module, RawHandle, peer_of};
use super::{dynamic_lock, fault_tolerance, guard, report, state, truncation};
use crate::protocol::fabric::Atomic;
use crate::protocol::{Action, PeerId, Transfer};
use crate::rcache::{Entry, Keys};
use crate::verbs::Memory;

type CompletionFn = sys::mca_btl_base_rdma_completion_fn_t;

/// The call to make when a transfer ends.
pub struct Callback {
    function: CompletionFn,
    endpoint: *mut Endpoint,
    local: *mut c_void,
    local_handle: *mut RawHandle,
    context: *mut c_void,
    data: *mut c_void,
    extras: Option<Box<Extras>>,
}

// SAFETY: the pointers are only used by a thread that is inside Open MPI.
unsafe impl Send for Callback {}

/// What few transfers need.
#[derive(Default)]
struct Extras {
    /// The target of an atomic on this process's own memory.
    own_word: Option<Arc<Entry>>,
    /// Where a get for an accelerator lands, and its length.
    host_copy: Option<(*mut u8, usize)>,
    clears_exclusive_bit: bool,
    /// Under ULFM: what osc/rdma's transfer is, and what it is for.
    window: Option<(Action, GlueTarget)>,
    /// Under ULFM: whether the transfer is ob1's.
    is_cancellable: bool,
}

impl Callback {
    #[inline(always)]
    fn new(
        endpoint: *mut Endpoint,
        (local, local_handle): (*mut c_void, *mut RawHandle),
        (function, context, data): (CompletionFn, *mut c_void, *mut c_void),
    ) -> Self {
        Self { function, endpoint, local, local_handle, context, data, extras: None }
    }

    #[cold]
    fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    #[inline]
    pub fn call(mut self, module: *mut Module, status: c_int) {
        match self.extras.take() {
            None => self.call_function(module, status),
            Some(extras) => self.call_with_extras(*extras, module, status),
        }
    }

    #[inline]
    fn call_function(self, module: *mut Module, status: c_int) {
        let Self { function, endpoint, local, local_handle, context, data, .. } = self;
        if let Some(function) = function {
            // SAFETY: these are the arguments that came with the function.
            unsafe { function(module, endpoint, local, local_handle, context, data, status) };
        }
    }

    #[cold]
    fn call_with_extras(self, extras: Extras, module: *mut Module, status: c_int) {
        let is_done = status == sys::OPAL_SUCCESS;
        if extras.is_cancellable && (!is_done || fault_tolerance::is_dead(peer_of(self.endpoint))) {
            return;
        }
        if let Some((host, bytes)) = extras.host_copy.filter(|_| is_done) {
            // SAFETY: the origin and its copy are that long, and last until the callback.
            unsafe { copy_for_accelerator(self.local, host.cast(), bytes) };
        }
        if extras.clears_exclusive_bit {
            let result = self.local.cast::<u64>();
            // SAFETY: it is the atomic's result, which is ours until the callback.
            unsafe { result.write_unaligned(result.read_unaligned() & !dynamic_lock::EXCLUSIVE) };
        }
        drop(extras.own_word);
        let Some((action, target)) = extras.window else {
            return self.call_function(module, status);
        };
        if !is_done {
            fault_tolerance::note_failure(target);
            self.store_harmless_result(action);
        }
        fault_tolerance::on_behalf_of(target, || self.call_function(module, status));
    }

    /// osc/rdma reads the result of a failed transfer, and loops until it shows a free lock.
    fn store_harmless_result(&self, action: Action) {
        // SAFETY: osc/rdma keeps its handle until the callback.
        let handle = unsafe { Handle::from_raw(self.local_handle) };
        if handle.is_none_or(|handle| handle.purpose != Purpose::Window) {
            return;
        }
        // SAFETY: the result's place in the staging buffer is ours until the callback.
        unsafe {
            match action {
                Action::Put { .. } => {}
                Action::Atomic(Atomic::CompareSwap { compare, .. }) => {
                    self.local.cast::<u64>().write_unaligned(compare);
                }
                _ => self.local.write_bytes(0, action.bytes()),
            }
        }
    }

    /// # Safety
    ///
    /// `local` stays valid for `action`, and registered under `local_keys`, until the callback.
    #[inline(always)]
    unsafe fn start(
        mut self,
        peer: PeerId,
        action: Action,
        (local, local_keys): (*mut u8, Keys),
        (remote_address, remote_keys): (u64, Keys),
    ) -> c_int {
        if fault_tolerance::is_on() && self.is_doomed(peer, action) {
            state::lock().transport.fail_transfer(self);
            return sys::OPAL_SUCCESS;
        }
        // SAFETY: by the caller's promise.
        let memory = unsafe { Memory::new(local, action.bytes(), local_keys) };
        let transfer = Transfer { action, memory, remote_address, remote_keys };
        state::lock().acquainted_with(peer).transport.transfer(peer, transfer, self);
        sys::OPAL_SUCCESS
    }

    /// Prepares for the peer's death, and says whether the transfer has failed already.
    #[cold]
    fn is_doomed(&mut self, peer: PeerId, action: Action) -> bool {
        // SAFETY: ob1 and osc/rdma both pass an object here, or nothing.
        if unsafe { sys::glue_is_ob1_fragment(self.data) } {
            self.extras().is_cancellable = true;
            return false;
        }
        let target = fault_tolerance::current_target();
        self.extras().window = Some((action, target));
        // An atomic may take or release a lock, which a living rank must see or miss in pairs.
        let is_atomic = matches!(action, Action::Atomic(_));
        let is_doomed =
            fault_tolerance::is_dead(peer) || (!is_atomic && fault_tolerance::has_failed(target));
        if is_doomed {
            fault_tolerance::note_failure(target);
        }
        is_doomed
    }

    /// # Safety
    ///
    /// The arguments are Open MPI's, and `result` is as for [`start`](Self::start).
    #[inline(always)]
    unsafe fn start_atomic(
        mut self,
        atomic: Atomic,
        result: (*mut u8, Keys),
        remote_address: u64,
        remote_handle: *mut RawHandle,
    ) -> c_int {
        let mut peer = peer_of(self.endpoint);
        // SAFETY: by the caller's promise.
        let mut remote_keys = unsafe { Public::read(remote_handle) }.keys;
        if remote_handle.is_null() {
            let Some(keys) = self.register_own_word(remote_address as usize) else {
                return sys::OPAL_ERR_NOT_SUPPORTED;
            };
            (peer, remote_keys) = (state::lock().transport.own_peer(), keys);
        }
        if dynamic_lock::note_atomic(peer, remote_address, atomic) && !self.local.is_null() {
            self.extras().clears_exclusive_bit = true;
        }
        // SAFETY: by the caller's promise.
        unsafe { self.start(peer, Action::Atomic(atomic), result, (remote_address, remote_keys)) }
    }

    /// On one node, Open MPI 4.1 asks for an atomic with no handle when the window is mapped into
    /// this process, and the address is then ours. Other ranks may reach the same word through the
    /// device without a lock, so it must go that way too.
    fn register_own_word(&mut self, address: usize) -> Option<Keys> {
        // SAFETY: osc/rdma keeps its handle until the callback.
        let entry = match unsafe { Handle::from_raw(self.local_handle) } {
            Some(staging) => staging.own_word(address),
            None => handle::register_own_word(address),
        }?;
        Some(self.extras().own_word.insert(entry).remote_keys)
    }

    /// The local side, as the device finds it.
    #[inline(always)]
    fn origin(&self, handle: Option<&Handle>) -> (*mut u8, Keys) {
        match handle {
            Some(handle) => (handle.on_host(self.local), handle.entry.local_keys),
            None => (self.local.cast(), Keys::default()),
        }
    }
}

/// # Safety
///
/// Both ranges are valid, on the host or on the accelerator.
#[cold]
unsafe fn copy_for_accelerator(to: *mut c_void, from: *const c_void, bytes: usize) {
    // SAFETY: by the caller's promise.
    if !unsafe { sys::glue_accelerator_copy(to, from, bytes) } {
        report::die(&format!("cannot copy {bytes} bytes between GPU memory and the host"));
    }
}

pub unsafe extern "C" fn put(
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
    // SAFETY: the arguments are Open MPI's, which keeps the origin registered until the callback.
    guard(|| unsafe {
        let callback = Callback::new(endpoint, (local, local_handle), (function, context, data));
        let (origin, remote) =
            (callback.origin(Handle::from_raw(local_handle)), Public::read(remote_handle));
        let bytes = bytes.min(remote.max_put_bytes as usize);
        if origin.0 != local.cast() {
            copy_for_accelerator(origin.0.cast(), local, bytes);
        }
        callback.start(
            peer_of(endpoint),
            Action::Put { bytes },
            origin,
            (remote_address, remote.keys),
        )
    })
}

pub unsafe extern "C" fn get(
    _: *mut Module,
    endpoint: *mut Endpoint,
    local: *mut c_void,
    remote_address: u64,
    local_handle: *mut RawHandle,
    remote_handle: *mut RawHandle,
    mut bytes: usize,
    _flags: c_int,
    _order: c_int,
    function: CompletionFn,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    // SAFETY: the arguments are Open MPI's, which keeps the origin registered until the callback.
    guard(|| unsafe {
        let mut callback =
            Callback::new(endpoint, (local, local_handle), (function, context, data));
        let (peer, handle) = (peer_of(endpoint), Handle::from_raw(local_handle));
        match handle.map(|handle| handle.purpose) {
            Some(Purpose::Receive) => {
                match truncation::room_bytes(data, local, bytes) {
                    Some(room_bytes) => bytes = room_bytes,
                    // ob1 then copies.
                    None => return sys::OPAL_ERR_NOT_SUPPORTED,
                }
            }
            // A program's get through the staging buffer names that buffer in `data`.
            Some(Purpose::Window) if data.is_null() => {
                dynamic_lock::note_read(peer, remote_address)
            }
            _ => {}
        }
        let (origin, remote) = (callback.origin(handle), Public::read(remote_handle));
        if origin.0 != local.cast() {
            callback.extras().host_copy = Some((origin.0, bytes));
        }
        callback.start(peer, Action::Get { bytes }, origin, (remote_address, remote.keys))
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
    if operation != sys::MCA_BTL_ATOMIC_ADD || !is_plain_word(remote_address, flags) {
        return sys::OPAL_ERR_NOT_SUPPORTED;
    }
    // SAFETY: the arguments are Open MPI's, which keeps the result registered until the callback.
    guard(|| unsafe {
        let callback = Callback::new(endpoint, (local, local_handle), (function, context, data));
        let result = callback.origin(Handle::from_raw(local_handle));
        callback.start_atomic(Atomic::FetchAdd(operand), result, remote_address, remote_handle)
    })
}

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
    if operation != sys::MCA_BTL_ATOMIC_ADD || !is_plain_word(remote_address, flags) {
        return sys::OPAL_ERR_NOT_SUPPORTED;
    }
    guard(|| {
        let no_result = (ptr::null_mut(), ptr::null_mut());
        let callback = Callback::new(endpoint, no_result, (function, context, data));
        let Some(sink) = handle::sink() else { return sys::OPAL_ERR_OUT_OF_RESOURCE };
        // SAFETY: the sink lasts as long as the cache, and the other arguments are Open MPI's.
        unsafe {
            callback.start_atomic(Atomic::FetchAdd(operand), sink, remote_address, remote_handle)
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
    if !is_plain_word(remote_address, flags) {
        return sys::OPAL_ERR_NOT_SUPPORTED;
    }
    // SAFETY: the arguments are Open MPI's, which keeps the result registered until the callback.
    guard(|| unsafe {
        let callback = Callback::new(endpoint, (local, local_handle), (function, context, data));
        let result = callback.origin(Handle::from_raw(local_handle));
        callback.start_atomic(
            Atomic::CompareSwap { compare, swap },
            result,
            remote_address,
            remote_handle,
        )
    })
}

//! The call that ends a put, a get or an atomic, and what must be done just before it.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::handle::Handle;
use super::purpose::Purpose;
use super::sys::{self, RawEndpoint, RawHandle};
use super::{dynamic_lock, fault_tolerance, offered::GlueTarget, report};
use crate::protocol::{Action, Atomic};
use crate::rcache::Entry;

pub type CompletionFn = sys::mca_btl_base_rdma_completion_fn_t;

/// The function, and the arguments that came with it.
pub struct Callback {
    pub function: CompletionFn,
    pub endpoint: *mut RawEndpoint,
    pub local: *mut c_void,
    pub handle: *mut RawHandle,
    pub context: *mut c_void,
    pub data: *mut c_void,
    pub extras: Option<Box<Extras>>,
}

// SAFETY: the pointers are only used by a thread that is inside Open MPI.
unsafe impl Send for Callback {}

/// What few operations need.
#[derive(Default)]
pub struct Extras {
    /// The target of an atomic on this process's own memory.
    pub own_word: Option<Arc<Entry>>,
    /// Where a get for an accelerator lands, and its length.
    pub host_copy: Option<(*mut u8, usize)>,
    /// The copy of an inline put's origin that is on an accelerator.
    pub origin: Vec<u8>,
    pub clears_exclusive_bit: bool,
    /// Under ULFM: what osc/rdma's operation is, and what it is for.
    pub window: Option<(Action, GlueTarget)>,
    /// Under ULFM: whether the operation is ob1's.
    pub is_cancellable: bool,
}

impl Callback {
    #[cold]
    pub fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    #[inline(always)]
    pub fn call(mut self, status: c_int) {
        match self.extras.take() {
            None => self.call_function(status),
            Some(extras) => self.call_with_extras(extras, status),
        }
    }

    fn call_function(self, status: c_int) {
        let Self { function, endpoint, local, handle, context, data, .. } = self;
        if let Some(function) = function {
            // SAFETY: these are the arguments that came with the function.
            unsafe { function(sys::module(), endpoint, local, handle, context, data, status) };
        }
    }

    #[cold]
    #[expect(clippy::boxed_local, reason = "unboxing would lengthen the caller")]
    fn call_with_extras(self, extras: Box<Extras>, status: c_int) {
        let is_done = status == sys::OPAL_SUCCESS;
        if extras.is_cancellable && (!is_done || self.is_for_dead_peer()) {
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
        let Some((action, target)) = extras.window else { return self.call_function(status) };
        if !is_done {
            fault_tolerance::note_failure(target);
            self.store_harmless_result(action);
        }
        fault_tolerance::on_behalf_of(target, || self.call_function(status));
    }

    fn is_for_dead_peer(&self) -> bool {
        // SAFETY: the transport keeps its endpoints.
        fault_tolerance::is_dead(unsafe { sys::endpoint(self.endpoint) }.name)
    }

    /// osc/rdma reads the result of a failed operation, and loops until it shows a free lock.
    fn store_harmless_result(&self, action: Action) {
        // SAFETY: osc/rdma keeps its handle, and the result's place is ours, until the callback.
        unsafe {
            match (Handle::from_raw(self.handle).map(|handle| handle.purpose), action) {
                (_, Action::Put { .. }) => {}
                (Some(Purpose::Window), Action::Atomic(Atomic::CompareSwap { compare, .. })) => {
                    self.local.cast::<u64>().write_unaligned(compare);
                }
                (Some(Purpose::Window), _) => self.local.write_bytes(0, action.bytes()),
                _ => {}
            }
        }
    }

    /// Under ULFM: prepares for the peer's death, and says whether the operation has failed already.
    #[cold]
    pub fn is_doomed(&mut self, to: &sys::Endpoint, action: Action) -> bool {
        // SAFETY: ob1 and osc/rdma both pass an object here, or nothing.
        if unsafe { sys::glue_is_ob1_fragment(self.data) } {
            self.extras().is_cancellable = true;
            return false;
        }
        let target = fault_tolerance::CURRENT.get();
        self.extras().window = Some((action, target));
        // An atomic may take or release a lock, which a living rank must see or miss in pairs.
        let is_atomic = matches!(action, Action::Atomic(_));
        let is_doomed = fault_tolerance::is_dead(to.name)
            || (!is_atomic && fault_tolerance::has_failed(target));
        if is_doomed {
            fault_tolerance::note_failure(target);
        }
        is_doomed
    }
}

/// # Safety
///
/// Both ranges are valid, on the host or on the accelerator.
#[cold]
pub unsafe fn copy_for_accelerator(to: *mut c_void, from: *const c_void, bytes: usize) {
    // SAFETY: by the caller's promise.
    if !unsafe { sys::glue_accelerator_copy(to, from, bytes) } {
        report::die(&format!("cannot copy {bytes} bytes between GPU memory and the host"));
    }
}

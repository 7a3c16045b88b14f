//! The entry points for registering the application's memory. Each call gets a handle of its own,
//! which holds an entry of the cache.

use std::ffi::{c_int, c_void};
use std::{ptr, sync::Arc};

use super::handle::Handle;
use super::purpose::Purpose;
use super::refusals::{self, Request};
use super::sys::{self, Module, RawEndpoint, RawHandle};
use super::{explain, guard, progress, report, staging, state::State};
use crate::rcache::{Entry, Refusal};

/// How a CUDA build of ob1 marks a receive into a GPU.
const GPU_MEMORY: u32 = 0x1_0000;

/// Returns null on failure: ob1 then copies, and osc/rdma fails the window.
pub unsafe extern "C" fn register_mem(
    _: *mut Module,
    _: *mut RawEndpoint,
    base: *mut c_void,
    bytes: usize,
    flags: u32,
) -> *mut RawHandle {
    // SAFETY: this is an entry point.
    let state = unsafe { State::get() };
    guard(|| {
        let request = Request { address: base as usize, bytes, purpose: Purpose::of(flags) };
        let is_on_accelerator = flags & GPU_MEMORY != 0 || sys::is_on_accelerator(base);
        let must_copy = match request.purpose {
            Purpose::Send | Purpose::Receive => {
                is_on_accelerator
                    || state.registrations.receives.is_none()
                    || refusals::is_piece_of_refused_receive(request)
            }
            Purpose::ReceiveByPut | Purpose::Window if is_on_accelerator => {
                report::error("a window cannot be in GPU memory. Keep it in the host's.");
                true
            }
            _ => false,
        };
        let granted = if must_copy { None } else { state.register(request, is_on_accelerator) };
        let Some((entry, host_copy)) = granted else { return ptr::null_mut() };
        let long_message = state.yielding.note_registration(request.purpose, bytes);
        state.registrations.handles.lend(|| Handle::new(request, entry, host_copy, long_message))
    })
}

pub unsafe extern "C" fn deregister_mem(_: *mut Module, raw: *mut RawHandle) -> c_int {
    // SAFETY: this is an entry point, and Open MPI gives back each handle once, and never null.
    guard(|| unsafe {
        if let Handle { purpose: Purpose::Window, address, .. } = *raw.cast::<Handle>() {
            staging::note_released(address);
        }
        State::get().registrations.handles.take_back(raw);
    });
    sys::OPAL_SUCCESS
}

impl State {
    /// Gives the host's copy too, which is what it registers if the buffer is on an accelerator.
    #[inline(always)]
    fn register(&self, request: Request, is_on_accelerator: bool) -> Option<(Arc<Entry>, Vec<u8>)> {
        let mut copy = vec![0; if is_on_accelerator { request.bytes } else { 0 }];
        let address = if copy.is_empty() { request.address } else { copy.as_mut_ptr() as usize };
        let entry = loop {
            match self.registrations.acquire(Request { address, ..request }) {
                Ok(entry) => break entry?,
                Err(refusal) => self.refuse(request, refusal),
            }
            // osc/rdma fails a get outright when its origin is refused.
            if request.purpose != Purpose::GetOrigin {
                return None;
            }
            // osc/rdma does the same here for a put, so it is ready for the callbacks.
            progress::progress();
        };
        refusals::note_grant();
        Some((entry, copy))
    }

    /// Registers a word of a window that is mapped into this process, for as long as the result is
    /// held, or else until the window whose `staging` buffer is given is freed.
    pub fn register_word(&self, staging: Option<&Handle>, address: usize) -> Option<Arc<Entry>> {
        let request = Request { address, bytes: size_of::<u64>(), purpose: Purpose::Window };
        let acquire = || {
            let acquired = self.registrations.acquire(request);
            acquired.inspect_err(|&refusal| self.refuse(request, refusal)).ok().flatten()
        };
        staging.map_or_else(acquire, |handle| handle.own_word(address, acquire))
    }

    #[cold]
    fn refuse(&self, request: Request, refusal: Refusal) {
        let charged_bytes = self.registrations.cache.charged_bytes();
        let explain = |what| explain::cannot_register(request.bytes, what, refusal, charged_bytes);
        if request.purpose == Purpose::Window {
            explain("a window");
        }
        if refusals::note_refusal(request, || self.transport.has_unfinished_rma()) {
            explain("a put or get");
            report::exit();
        }
    }
}

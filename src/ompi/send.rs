//! The entry points for messages. None refuses work that ob1 might never offer again.

use std::ffi::{c_int, c_void};
use std::hint::cold_path;
use std::{ptr, slice};

use super::descriptor::Descriptor;
use super::state::State;
use super::sys::{self, Endpoint, Module, RawDescriptor};
use super::{guard, truncation};
use crate::protocol::wire::frame::OWN_TAG;

/// What `send` returns when the caller's data is no longer needed and no callback will follow.
const FINISHED: c_int = 1;

impl State {
    fn can_carry(&self, bytes: usize) -> bool {
        bytes <= self.settings.module.max_send_size
    }

    #[inline(never)]
    fn allocate(&self, to: &Endpoint, bytes: usize, flags: u32) -> Descriptor {
        // A descriptor that stays the caller's may be sent again, so its data must stay too.
        let is_ours = flags & sys::MCA_BTL_DES_FLAGS_BTL_OWNERSHIP != 0;
        let buffer = is_ours.then(|| self.transport.alloc(to, bytes)).flatten();
        self.descriptors.lock().take(bytes, flags, buffer)
    }
}

pub unsafe extern "C" fn alloc(
    _: *mut Module,
    endpoint: *mut sys::RawEndpoint,
    _order: u8,
    bytes: usize,
    flags: u32,
) -> *mut RawDescriptor {
    // SAFETY: this is an entry point, and the endpoint is from `add_procs`.
    let (state, to) = unsafe { (State::get(), sys::endpoint(endpoint)) };
    guard(|| state.can_carry(bytes).then(|| state.allocate(to, bytes, flags).into_raw()))
        .unwrap_or_default()
}

pub unsafe extern "C" fn free(_: *mut Module, raw: *mut RawDescriptor) -> c_int {
    // SAFETY: Open MPI frees only descriptors that it has from this module, and once.
    let (state, mut descriptor) = unsafe { (State::get(), Descriptor::from_raw(raw)) };
    guard(|| {
        descriptor.take_buffer().into_iter().for_each(|buffer| state.transport.free(buffer));
        state.descriptors.lock().give(descriptor);
    });
    sys::OPAL_SUCCESS
}

pub unsafe extern "C" fn prepare_src(
    _: *mut Module,
    endpoint: *mut sys::RawEndpoint,
    convertor: *mut sys::opal_convertor_t,
    _order: u8,
    reserve: usize,
    size: *mut usize,
    flags: u32,
) -> *mut RawDescriptor {
    // SAFETY: as in `alloc`. Open MPI passes the count to pack, and reads back what was packed.
    let (state, to, size) = unsafe { (State::get(), sys::endpoint(endpoint), &mut *size) };
    guard(|| {
        // ob1 offers a later fragment again from its progress function; a first one it may not.
        let can_wait = flags & sys::MCA_BTL_DES_FLAGS_PRIORITY == 0;
        if !state.can_carry(reserve) || (can_wait && state.transport.is_congested(to)) {
            return ptr::null_mut();
        }
        *size = (*size).min(state.settings.module.max_send_size - reserve);
        let mut descriptor = state.allocate(to, reserve + *size, flags);
        if *size > 0 {
            // SAFETY: the convertor is the caller's, and the descriptor has room for both parts.
            *size = unsafe { sys::glue_pack(convertor, descriptor.data().add(reserve), *size) };
        }
        descriptor.set_len(reserve + *size);
        descriptor.into_raw()
    })
}

pub unsafe extern "C" fn send(
    _: *mut Module,
    endpoint: *mut sys::RawEndpoint,
    raw: *mut RawDescriptor,
    tag: u8,
) -> c_int {
    if tag == OWN_TAG {
        return sys::OPAL_ERR_BAD_PARAM;
    }
    // SAFETY: as in `alloc`. Open MPI leaves our descriptor alone until the callback.
    let (state, to, mut descriptor) =
        unsafe { (State::get(), sys::endpoint(endpoint), Descriptor::from_raw(raw)) };
    guard(|| {
        descriptor.set_destination(endpoint, tag);
        if tag == truncation::PUT_TAG {
            state.registrations.limit_put(descriptor.as_mut());
        }
        let (buffer, fetch) = (descriptor.take_buffer(), |name| state.modex.fetch(name));
        match state.transport.send(to, tag, descriptor, buffer, fetch) {
            None => return sys::OPAL_SUCCESS,
            Some(sent) if sent.is_ours() => state.descriptors.lock().give(sent),
            Some(sent) => _ = sent.into_raw(),
        }
        FINISHED
    })
}

/// Data that must be packed is left to `alloc` and `send`, since a refusal could not unpack it.
pub unsafe extern "C" fn sendi(
    _: *mut Module,
    endpoint: *mut sys::RawEndpoint,
    convertor: *mut sys::opal_convertor_t,
    header: *mut c_void,
    header_bytes: usize,
    payload_bytes: usize,
    _order: u8,
    flags: u32,
    tag: u8,
    fallback: *mut *mut RawDescriptor,
) -> c_int {
    // SAFETY: as in `alloc`. Every caller has a header, and it and the data are that long. With no
    // payload the convertor is null or uninitialised, and so may `fallback`'s target be.
    guard(|| unsafe {
        let data = match payload_bytes {
            0 => Some(ptr::dangling()),
            _ => sys::contiguous_data(convertor),
        };
        let to = sys::endpoint(endpoint);
        if let Some(data) = data.filter(|_| tag != OWN_TAG) {
            let header = slice::from_raw_parts(header.cast(), header_bytes);
            let parts = [header, slice::from_raw_parts(data, payload_bytes)];
            if State::get().transport.sendi(to, tag, parts) {
                return sys::OPAL_SUCCESS;
            }
        }
        cold_path();
        if !fallback.is_null() {
            fallback.write(alloc(sys::module(), endpoint, 0, header_bytes + payload_bytes, flags));
        }
        sys::OPAL_ERR_OUT_OF_RESOURCE
    })
}

//! The entry points for messages. None refuses work that ob1 might never offer again.

use std::ffi::{c_int, c_void};
use std::{hint::cold_path, mem::MaybeUninit, ptr, slice};

use super::sys::{self, Module, RawDescriptor};
use super::{cache::Registrations, descriptor::Descriptor, guard, modex, state::State, truncation};
use crate::protocol::{Message, wire::OWN_TAG, wire::coalesced};

/// What `send` returns when the caller's data is no longer needed and no callback will follow.
const FINISHED: c_int = 1;

pub unsafe extern "C" fn alloc(
    _: *mut Module,
    _: *mut sys::RawEndpoint,
    _order: u8,
    bytes: usize,
    flags: u32,
) -> *mut RawDescriptor {
    // SAFETY: this is an entry point.
    let state = unsafe { State::get() };
    let take = || guard(|| state.descriptors.take(bytes, &[], flags).into_raw());
    if bytes <= state.settings.module.max_descriptor_bytes() { take() } else { ptr::null_mut() }
}

pub unsafe extern "C" fn free(_: *mut Module, raw: *mut RawDescriptor) -> c_int {
    // SAFETY: Open MPI frees only descriptors that it has from this module, and once.
    guard(|| unsafe { State::get().descriptors.give(Descriptor::from_raw(raw)) });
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
    // SAFETY: this is an entry point, and the endpoint is from `add_procs`. Open MPI passes the count to pack, and reads back what was packed.
    let (state, to, size) = unsafe { (State::get(), sys::endpoint(endpoint), &mut *size) };
    guard(|| {
        // ob1 offers a later fragment again from its progress function; a first one it may not.
        let can_wait = flags & sys::MCA_BTL_DES_FLAGS_PRIORITY == 0;
        let room_bytes = state.settings.module.max_descriptor_bytes().checked_sub(reserve);
        let room_bytes = room_bytes.filter(|_| !(can_wait && state.transport.is_congested(to)));
        let Some(room_bytes) = room_bytes else { return ptr::null_mut() };
        *size = room_bytes.min(*size);
        // Under ULFM, ob1 gives the buffer back to the program when the peer dies, without asking.
        let may_refer = *size > 0 && !state.is_fault_tolerant;
        // SAFETY: the convertor is prepared for a send.
        if let Some(data) = may_refer.then(|| unsafe { sys::contiguous_data(convertor) }).flatten()
        {
            let data = ptr::slice_from_raw_parts(data, *size);
            return state.descriptors.take(reserve, data, flags).into_raw();
        }
        let mut descriptor = state.descriptors.take(reserve + *size, &[], flags);
        if *size > 0 {
            // SAFETY: the convertor is the caller's, and the descriptor has room for both parts.
            *size = unsafe { sys::glue_pack(convertor, descriptor.memory().add(reserve), *size) };
        }
        descriptor.segments[0].seg_len = (reserve + *size) as u64;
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
    // SAFETY: as in `prepare_src`. Open MPI leaves our descriptor alone until the callback.
    let (state, to, mut descriptor) =
        unsafe { (State::get(), sys::endpoint(endpoint), Descriptor::from_raw(raw)) };
    guard(|| {
        descriptor.destination = (endpoint, tag);
        if tag == truncation::PUT_TAG {
            let Registrations { receives, cache, .. } = &state.registrations;
            let bytes = descriptor.parts()[0].len();
            // SAFETY: that much of its own memory holds the request.
            let request = unsafe { slice::from_raw_parts_mut(descriptor.memory(), bytes) };
            truncation::limit_put(*receives, cache, request);
        }
        match state.transport.send(to, tag, descriptor, modex::fetch) {
            None => return sys::OPAL_SUCCESS,
            Some(sent) if sent.is_ours() => state.descriptors.give(sent),
            Some(sent) => _ = sent.into_raw(),
        }
        FINISHED
    })
}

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
    // SAFETY: as in `prepare_src`. Every caller has a header, and it and the data are that long. With no
    // payload the convertor is null or uninitialised, and so may `fallback`'s target be.
    guard(|| unsafe {
        let state = State::get();
        // A message that is refused here goes by `send` next, so it counts too.
        state.yielding.note_eager_send(payload_bytes);
        let data = match payload_bytes {
            0 => Some(ptr::dangling()),
            _ => sys::contiguous_data(convertor),
        };
        let to = sys::endpoint(endpoint);
        let header = slice::from_raw_parts(header.cast(), header_bytes);
        if let Some(data) = data.filter(|_| tag != OWN_TAG) {
            let parts = [header, slice::from_raw_parts(data, payload_bytes)];
            if state.transport.sendi(to, tag, parts) {
                return sys::OPAL_SUCCESS;
            }
        } else if tag != OWN_TAG && pack_and_sendi(tag, to, convertor, header, payload_bytes) {
            return sys::OPAL_SUCCESS;
        }
        cold_path();
        if !fallback.is_null() {
            fallback.write(alloc(sys::module(), endpoint, 0, header_bytes + payload_bytes, flags));
        }
        sys::OPAL_ERR_OUT_OF_RESOURCE
    })
}

/// Spares a short message a request and a descriptor, whose free lists all threads share. After a
/// refusal ob1 drops the convertor, or rewinds it if it has a fallback, which every eager message gets.
/// Data on an accelerator is too slow to pack twice.
///
/// # Safety
///
/// The arguments are those of [`sendi`].
#[cold]
#[inline(never)]
unsafe fn pack_and_sendi(
    tag: u8,
    to: &sys::Endpoint,
    convertor: *mut sys::opal_convertor_t,
    header: &[u8],
    bytes: usize,
) -> bool {
    let mut room = [MaybeUninit::<u8>::uninit(); coalesced::MAX_MESSAGE_BYTES];
    let Some(data) = room.get_mut(..bytes) else { return false };
    // SAFETY: by the caller's promise. The data is read only if all of it has been written.
    unsafe {
        (*convertor).flags & sys::GLUE_CONVERTOR_ACCELERATOR == 0
            && sys::glue_pack(convertor, data.as_mut_ptr().cast(), bytes) == bytes
            && State::get().transport.sendi(to, tag, [header, data.assume_init_ref()])
    }
}

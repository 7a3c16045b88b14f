//! The entry points for messages. None refuses work that ob1 might never offer again.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::descriptor::Descriptor;
use super::state::{self, Locked, State};
use super::sys::{self, Endpoint, Module, RawDescriptor, peer_of};
use super::{guard, module, truncation};
use crate::protocol::PeerId;
use crate::protocol::frame::OWN_TAG;

/// What `send` returns when the caller's data is no longer needed and no callback will follow.
const FINISHED: c_int = 1;

impl State {
    #[inline]
    fn can_carry(&self, bytes: usize) -> bool {
        bytes <= self.settings.module.max_send_size
    }

    /// ob1 prepares each message for `sendi` twice before it takes no for an answer, but looks for
    /// the function first. So the module has none while a peer's messages can only queue. With
    /// threads it stays, since one of them could be between the look and the call.
    #[inline]
    fn withdraw_sendi(&mut self, peer: PeerId) {
        // SAFETY: it reads a variable of Open MPI's.
        if self.sendi_withdrawn_for.is_none() && !unsafe { sys::glue_has_threads() } {
            self.sendi_withdrawn_for = Some(peer);
            // SAFETY: this is the only thread in Open MPI.
            unsafe { (*module::pointer()).btl_sendi = None };
        }
    }

    #[inline]
    pub fn restore_sendi(&mut self) {
        if self.sendi_withdrawn_for.take().is_some() {
            // SAFETY: it was withdrawn, so this is the only thread in Open MPI.
            unsafe { (*module::pointer()).btl_sendi = Some(sendi) };
        }
    }

    #[inline(always)]
    fn allocate(&mut self, peer: PeerId, bytes: usize, flags: u32) -> Descriptor {
        // A descriptor that stays the caller's may be sent again, so its data must stay too.
        let is_ours = flags & sys::MCA_BTL_DES_FLAGS_BTL_OWNERSHIP != 0;
        let staged = if is_ours { self.transport.stage(peer, bytes) } else { None };
        self.descriptors.take(bytes, flags, staged)
    }

    /// Hands the device the descriptor's message, or leaves the message in the descriptor's memory.
    #[inline]
    fn send_now(&mut self, peer: PeerId, tag: u8, descriptor: &mut Descriptor) -> bool {
        let bytes = descriptor.len();
        let Some(staged) = descriptor.take_staged() else {
            let message = descriptor.as_ref();
            return self
                .transport
                .send_now(peer, tag, bytes, |frame| frame.copy_from_slice(message));
        };
        let Err(mut staged) = self.transport.send_staged(peer, tag, staged, bytes) else {
            return true;
        };
        descriptor.spill(&mut staged);
        self.transport.unstage(staged);
        false
    }
}

pub extern "C" fn alloc(
    _: *mut Module,
    endpoint: *mut Endpoint,
    _order: u8,
    bytes: usize,
    flags: u32,
) -> *mut RawDescriptor {
    guard(|| {
        let mut state = state::lock();
        if !state.can_carry(bytes) {
            return ptr::null_mut();
        }
        let peer = peer_of(endpoint);
        if state.sendi_withdrawn_for != Some(peer) {
            state.restore_sendi();
        }
        state.allocate(peer, bytes, flags).into_raw()
    })
}

pub unsafe extern "C" fn free(_: *mut Module, raw: *mut RawDescriptor) -> c_int {
    guard(|| {
        // SAFETY: Open MPI frees only descriptors that it has from us, and once.
        let mut descriptor = unsafe { Descriptor::from_raw(raw) };
        let mut state = state::lock();
        if let Some(staged) = descriptor.take_staged() {
            state.transport.unstage(staged);
        }
        state.descriptors.give(descriptor);
        sys::OPAL_SUCCESS
    })
}

pub unsafe extern "C" fn prepare_src(
    _: *mut Module,
    endpoint: *mut Endpoint,
    convertor: *mut sys::opal_convertor_t,
    _order: u8,
    reserve: usize,
    size: *mut usize,
    flags: u32,
) -> *mut RawDescriptor {
    guard(|| {
        let peer = peer_of(endpoint);
        let mut state = state::lock();
        // ob1 offers a later fragment again from its progress function; a first one it may not.
        let can_wait = flags & sys::MCA_BTL_DES_FLAGS_PRIORITY == 0;
        if !state.can_carry(reserve) || (can_wait && state.transport.is_congested(peer)) {
            return ptr::null_mut();
        }
        // SAFETY: Open MPI passes the count to pack, and reads back the count that was packed.
        let size = unsafe { &mut *size };
        *size = (*size).min(state.settings.module.max_send_size - reserve);
        let mut descriptor = state.allocate(peer, reserve + *size, flags);
        drop(state);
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
    endpoint: *mut Endpoint,
    raw: *mut RawDescriptor,
    tag: u8,
) -> c_int {
    guard(|| {
        if tag == OWN_TAG {
            return sys::OPAL_ERR_BAD_PARAM;
        }
        let peer = peer_of(endpoint);
        // SAFETY: the descriptor is one of ours, which Open MPI leaves alone until the callback.
        let mut descriptor = unsafe { Descriptor::from_raw(raw) };
        descriptor.set_destination(peer, tag);
        if tag == truncation::PUT_TAG {
            truncation::limit_put(&mut descriptor);
        }
        let mut state = state::lock();
        if descriptor.is_staged() {
            return send_apart(state, peer, tag, descriptor);
        }
        match state.transport.join_pack(peer, tag, descriptor) {
            Ok(()) => sys::OPAL_SUCCESS,
            Err(descriptor) => send_apart(state, peer, tag, descriptor),
        }
    })
}

/// For a message that does not join a pack which is being held.
#[inline(never)]
fn send_apart(mut state: Locked, peer: PeerId, tag: u8, mut descriptor: Descriptor) -> c_int {
    if !state.send_now(peer, tag, &mut descriptor) {
        state.withdraw_sendi(peer);
        state.acquainted_with(peer).transport.enqueue(peer, tag, descriptor);
        return sys::OPAL_SUCCESS;
    }
    // ob1 updates its request after this returns, so a callback must wait for progress.
    if descriptor.has_flag(sys::MCA_BTL_DES_SEND_ALWAYS_CALLBACK) {
        state.transport.report_sent(descriptor);
        return sys::OPAL_SUCCESS;
    }
    if descriptor.has_flag(sys::MCA_BTL_DES_FLAGS_BTL_OWNERSHIP) {
        state.descriptors.give(descriptor);
    } else {
        descriptor.into_raw();
    }
    FINISHED
}

/// Succeeds only if the device has the message, since ob1 then reports the send as complete.
pub unsafe extern "C" fn sendi(
    _: *mut Module,
    endpoint: *mut Endpoint,
    convertor: *mut sys::opal_convertor_t,
    header: *mut c_void,
    header_bytes: usize,
    payload_bytes: usize,
    _order: u8,
    flags: u32,
    tag: u8,
    fallback: *mut *mut RawDescriptor,
) -> c_int {
    guard(|| {
        let (peer, bytes) = (peer_of(endpoint), header_bytes + payload_bytes);
        let fill = move |frame: &mut [u8]| {
            let (head, payload) = frame.split_at_mut(header_bytes);
            // SAFETY: the header is the caller's, and is that long.
            unsafe { ptr::copy_nonoverlapping(header.cast(), head.as_mut_ptr(), header_bytes) };
            // With no payload the convertor is null or uninitialised.
            if payload_bytes > 0 {
                // SAFETY: the convertor is the caller's, and `payload` is that long.
                let is_whole =
                    unsafe { sys::glue_pack_last(convertor, payload.as_mut_ptr(), payload_bytes) };
                assert!(is_whole, "the convertor packed too little");
            }
        };
        let mut state = state::lock();
        let can_carry = state.can_carry(bytes) && tag != OWN_TAG;
        if can_carry && state.transport.send_now(peer, tag, bytes, fill) {
            return sys::OPAL_SUCCESS;
        }
        if !fallback.is_null() {
            let descriptor = can_carry.then(|| state.allocate(peer, bytes, flags).into_raw());
            // SAFETY: the caller's variable, which may be uninitialised.
            unsafe { fallback.write(descriptor.unwrap_or_default()) };
        }
        sys::OPAL_ERR_OUT_OF_RESOURCE
    })
}

//! Open MPI's structures and the glue's functions, from the headers of the Open MPI built for.

use std::ffi::{CStr, c_char};

pub use self::generated::*;
use super::offered::{GlueName, GlueRuntime};
use crate::protocol::PeerId;
use crate::protocol::card::Name;

#[allow(clippy::all, clippy::undocumented_unsafe_blocks, warnings, unsafe_op_in_unsafe_fn)]
mod generated {
    use crate::ompi::offered::*;

    include!(concat!(env!("OUT_DIR"), "/glue.rs"));
}

pub type Module = mca_btl_base_module_t;
pub type Endpoint = mca_btl_base_endpoint_t;
pub type RawDescriptor = mca_btl_base_descriptor_t;
pub type RawHandle = mca_btl_base_registration_handle_t;

/// The most peers that a process can have in its life.
pub const MAX_PEERS: usize = 1 << 24;

/// ob1 and r2 compare the endpoints of different modules, so each must be an address of our own.
/// Nobody touches these bytes, and so they take no memory.
static mut ENDPOINTS: [u8; MAX_PEERS] = [0; MAX_PEERS];

#[inline]
pub fn endpoint_of(peer: PeerId) -> *mut Endpoint {
    (&raw mut ENDPOINTS).wrapping_byte_add(peer.0 as usize).cast()
}

#[inline]
pub fn peer_of(endpoint: *mut Endpoint) -> PeerId {
    PeerId((endpoint.addr() - (&raw const ENDPOINTS).addr()) as u32)
}

pub fn runtime() -> GlueRuntime {
    // SAFETY: it only reads variables, and makes do without those that are missing.
    unsafe { glue_runtime() }
}

impl From<GlueName> for Name {
    fn from(GlueName { job, rank }: GlueName) -> Self {
        Self { job, rank }
    }
}

impl From<Name> for GlueName {
    fn from(Name { job, rank }: Name) -> Self {
        Self { job, rank }
    }
}

/// # Safety
///
/// `text` is null or a C string.
pub unsafe fn copy_text(text: *const c_char) -> Option<String> {
    // SAFETY: by the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// # Safety
///
/// `text` is null or a C string from `malloc`, which the caller gives up.
pub unsafe fn take_text(text: *mut c_char) -> Option<String> {
    // SAFETY: by the caller's promise; it is copied before it is freed.
    unsafe {
        let copy = copy_text(text);
        libc::free(text.cast());
        copy
    }
}

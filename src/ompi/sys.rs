//! Open MPI's structures and the glue's functions, from the headers of the Open MPI built for.

use std::ffi::{CStr, c_char};

pub use self::generated::*;
use super::offered::GlueName;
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

/// Open MPI only stores and compares endpoints, so a peer's number serves as one.
#[inline]
pub fn endpoint_of(peer: PeerId) -> *mut Endpoint {
    std::ptr::without_provenance_mut(peer.0 as usize + 1)
}

#[inline]
pub fn peer_of(endpoint: *mut Endpoint) -> PeerId {
    PeerId((endpoint.addr() - 1) as u32)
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

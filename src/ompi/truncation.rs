//! Keeps a message that is too long for its receive within the buffer.
//!
//! ob1 gives `MPI_ERR_TRUNCATE` for it, but first has all of it got or put, whatever lies behind
//! the buffer. So such a transfer is cut short here, and reported as whole.

use std::ffi::c_void;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{handle::Public, report, sys};
use crate::rcache::{Cache, pages_of};

/// ob1's `MCA_PML_OB1_HDR_TYPE_PUT`.
pub const PUT_TAG: u8 = sys::MCA_BTL_TAG_PML as u8 + 8;

/// A receiver's request for a put: `mca_pml_ob1_rdma_hdr_t`, then the handle.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct PutRequest {
    _common_and_request: [u64; 2],
    fragment: usize,
    _receive_and_offset: [u64; 2],
    address: usize,
    bytes: usize,
    handle: Public,
}

/// Proof that ob1's receive requests are laid out as the glue expects.
#[derive(Clone, Copy)]
pub struct Receives(());

impl Receives {
    pub fn find() -> Option<Self> {
        // SAFETY: it only compares sizes.
        let is_found = unsafe { sys::glue_requests_match() };
        if !is_found {
            let text = "ob1's requests are not laid out as expected, so large messages are copied";
            report::verbose(|| text.into());
        }
        is_found.then_some(Self(()))
    }

    /// How much of a put or get into a receive buffer to carry out, if that can be told.
    ///
    /// # Safety
    ///
    /// `fragment` is the object that ob1 has given for a put or get into `local`.
    pub unsafe fn room_bytes(
        self,
        cache: &Cache,
        fragment: *const c_void,
        local: *const c_void,
        bytes: usize,
    ) -> Option<usize> {
        // SAFETY: by the caller's promise, and the layout has been checked.
        let room = unsafe { sys::glue_receive_room(fragment, local, bytes) };
        let room_bytes = usize::try_from(room).ok()?.min(bytes);
        if room_bytes < bytes {
            // The registration runs on into pages that the program was free to change meanwhile.
            cache.forget(&pages_of(local.addr(), bytes));
        }
        Some(room_bytes)
    }
}

/// Tells the sender, in the handle that goes with a request for a put, how much there is room for.
#[cold]
pub fn limit_put(receives: Option<Receives>, cache: &Cache, message: &mut [u8]) {
    let limited = PutRequest::mut_from_bytes(message).ok().and_then(|request| {
        let (fragment, local) = (request.fragment as *const _, request.address as *const _);
        // SAFETY: ob1 has just written this request, in this process.
        let room_bytes = unsafe { receives?.room_bytes(cache, fragment, local, request.bytes) };
        room_bytes.map(|bytes| request.handle.max_put_bytes = bytes as u64)
    });
    if limited.is_none() {
        report::die(
            "this Open MPI's puts cannot be kept within a receive buffer. Add get to \
             btl_verbs_flags, and unset btl_verbs_min_rdma_pipeline_size.",
        );
    }
}

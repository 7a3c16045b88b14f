//! Keeps a message that is too long for its receive within the buffer.
//!
//! ob1 gives `MPI_ERR_TRUNCATE` for it, but first has all of it got or put, whatever lies behind
//! the buffer. So such a transfer is cut short here, and reported as whole.

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::descriptor::Descriptor;
use super::handle::Public;
use super::{cache, report, sys};
use crate::rcache::pages_of;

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

static REQUESTS_MATCH: AtomicBool = AtomicBool::new(false);

pub fn check_layout() {
    // SAFETY: it only compares sizes.
    REQUESTS_MATCH.store(unsafe { sys::glue_requests_match() }, Relaxed);
    if !can_be_seen() {
        report::verbose(|| {
            "ob1's requests are not laid out as expected, so large messages are copied".into()
        });
    }
}

/// Whether a receive's size can be found. If not, ob1 must copy, which it does within bounds.
pub fn can_be_seen() -> bool {
    REQUESTS_MATCH.load(Relaxed)
}

/// How much of a transfer into a receive buffer to carry out, or `None` if that cannot be told.
///
/// # Safety
///
/// `fragment` is the object that ob1 has given for a transfer into `local`.
pub unsafe fn room_bytes(
    fragment: *const c_void,
    local: *const c_void,
    bytes: usize,
) -> Option<usize> {
    // SAFETY: by the caller's promise, and the layout has been checked.
    let room = can_be_seen().then(|| unsafe { sys::glue_receive_room(fragment, local, bytes) })?;
    let room_bytes = usize::try_from(room).ok()?.min(bytes);
    if room_bytes < bytes {
        // The registration runs on into pages that the program was free to change meanwhile.
        cache::with(|cache| cache.forget(&pages_of(local.addr(), bytes)));
    }
    Some(room_bytes)
}

/// Tells the sender, in the handle that goes with a request for a put, how much there is room for.
#[cold]
pub fn limit_put(descriptor: &mut Descriptor) {
    // SAFETY: the descriptor owns its message, which is initialised.
    let message = unsafe { slice::from_raw_parts_mut(descriptor.data(), descriptor.len()) };
    let limited = PutRequest::mut_from_bytes(message).ok().and_then(|request| {
        let [fragment, local] =
            [request.fragment, request.address].map(ptr::with_exposed_provenance);
        // SAFETY: ob1 has just written this request, in this process.
        let room_bytes = unsafe { room_bytes(fragment, local, request.bytes) }?;
        request.handle.max_put_bytes = room_bytes as u64;
        Some(())
    });
    if limited.is_none() {
        report::die(
            "this Open MPI's puts cannot be kept within a receive buffer. Add get to btl_verbs_flags, and unset btl_verbs_min_rdma_pipeline_size.",
        );
    }
}

//! Open MPI's structures and the glue's functions, from the headers of the Open MPI built for.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;

pub use self::generated::*;
use super::offered::{GlueName, GlueRuntime};
use crate::protocol::{EndpointHandle, Name};
use crate::verbs::Verbs;

#[allow(clippy::all, clippy::undocumented_unsafe_blocks, warnings, unsafe_op_in_unsafe_fn)]
mod generated {
    use crate::ompi::offered::*;

    include!(concat!(env!("OUT_DIR"), "/glue.rs"));
}

pub type Module = mca_btl_base_module_t;
pub type RawEndpoint = mca_btl_base_endpoint_t;
pub type RawDescriptor = mca_btl_base_descriptor_t;
pub type RawHandle = mca_btl_base_registration_handle_t;
pub type ErrorFn = mca_btl_base_module_error_cb_fn_t;
pub type Endpoint = EndpointHandle<Verbs>;

/// # Safety
///
/// `raw` is an endpoint of the transport, and the transport outlives the result.
pub unsafe fn endpoint<'a>(raw: *mut RawEndpoint) -> &'a Endpoint {
    // SAFETY: by the caller's promise.
    unsafe { &*raw.cast() }
}

/// The one module. Its structure has a longer tail in builds with CUDA, which stays zero in all.
pub fn module() -> *mut Module {
    #[repr(C)]
    struct Padded(Module, [usize; 8]);
    static mut MODULE: MaybeUninit<Padded> = MaybeUninit::zeroed();
    (&raw mut MODULE).cast()
}

/// Where a convertor's remaining data lies, unless it must be packed or is on an accelerator.
///
/// # Safety
///
/// The convertor is prepared for a send.
pub unsafe fn contiguous_data(convertor: *const opal_convertor_t) -> Option<*const u8> {
    // SAFETY: by the caller's promise.
    let (it, offset) = unsafe { (&*convertor, (*(*convertor).pDesc).true_lb) };
    let is_plain =
        it.flags & (GLUE_CONVERTOR_NO_OP | GLUE_CONVERTOR_ACCELERATOR) == GLUE_CONVERTOR_NO_OP;
    is_plain.then_some(it.pBaseBuf.wrapping_add(it.bConverted).wrapping_offset(offset))
}

pub fn segment(address: *const u8, bytes: usize) -> mca_btl_base_segment_t {
    let seg_addr = opal_ptr_t { pval: address.cast_mut().cast() };
    mca_btl_base_segment_t { seg_addr, seg_len: bytes as u64 }
}

/// Whoever has registered a tag, for the messages of one sender.
///
/// # Safety
///
/// `tag` is under 255, and `endpoint` outlives the result.
pub unsafe fn receiver(endpoint: *mut RawEndpoint, tag: u8) -> Option<impl Fn(&[u8])> {
    // SAFETY: the table has an entry for each such tag.
    let trigger = unsafe { *glue_triggers.add(tag.into()) };
    let (receive, cbdata) = (trigger.cbfunc?, trigger.cbdata);
    // SAFETY: receivers only read the message, and in 4.1 no other field of the descriptor.
    let receiver = move |message: &[u8]| unsafe {
        let des_segments = &mut segment(message.as_ptr(), message.len());
        #[cfg(open_mpi_4)]
        {
            let (mut descriptor, _) = (MaybeUninit::<RawDescriptor>::uninit(), endpoint);
            let it = descriptor.as_mut_ptr();
            ((*it).des_segments, (*it).des_segment_count) = (des_segments, 1);
            receive(module(), tag, it, cbdata);
        }
        #[cfg(not(open_mpi_4))]
        {
            use mca_btl_base_receive_descriptor_t as Message;
            let it = Message { endpoint, des_segments, des_segment_count: 1, tag, cbdata };
            receive(module(), &it);
        }
    };
    Some(receiver)
}

pub fn is_on_accelerator(address: *const c_void) -> bool {
    // SAFETY: Open MPI's own question about an address, which reads nothing there.
    GLUE_MAJOR >= 5 && unsafe { glue_is_on_accelerator(address) }
}

/// Open MPI's own free lists take their locks only if this is so. It sets it before a second thread enters.
pub fn uses_threads() -> bool {
    // SAFETY: the glue has found the variable, which every Open MPI has.
    unsafe { *glue_uses_threads }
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

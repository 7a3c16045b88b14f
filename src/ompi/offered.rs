//! What Rust offers the glue. cbindgen turns this file into a header, so that the two cannot drift.

use std::ffi::{c_char, c_int, c_void};

/// The calls that the glue makes back into Rust.
#[repr(C)]
pub struct GlueHooks {
    /// Reads a counter by its index.
    pub read_counter: extern "C" fn(index: usize) -> u64,
    /// Registers a range for the cache, and fills in the entry's tail.
    pub pin: unsafe extern "C" fn(
        base: *mut c_void,
        bytes: usize,
        access: c_int,
        tail: *mut c_void,
    ) -> c_int,
    /// Undoes a `pin` that succeeded.
    pub unpin: unsafe extern "C" fn(tail: *mut c_void),
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct GlueName {
    pub job: u32,
    pub rank: u32,
}

#[repr(C)]
pub struct GlueProcess {
    pub name: GlueName,
    pub host: *const c_char,
    pub job_size: u32,
    pub is_first_on_host: bool,
}

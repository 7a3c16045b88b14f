//! What Rust offers the glue. cbindgen turns this file into a header, so that the two cannot drift.

use std::ffi::{c_char, c_int, c_void};

/// The calls that the glue makes back into Rust.
#[repr(C)]
pub struct GlueHooks {
    /// Reads a counter by its index.
    pub read_counter: extern "C" fn(index: usize) -> u64,
    /// Open MPI's memory hooks have seen a range released. Runs inside `free`.
    pub release_memory: extern "C" fn(base: *mut c_void, bytes: usize),
    /// A call on a window begins. The result is for `leave_window`.
    pub enter_window: extern "C" fn(target: GlueTarget) -> GlueTarget,
    /// The call has returned `status`. The result takes its place.
    pub leave_window: extern "C" fn(outer: GlueTarget, status: c_int) -> c_int,
    /// `MPI_Win_free` is about to free a window, and has freed it.
    pub before_free: extern "C" fn(),
    pub after_free: extern "C" fn(window: usize),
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
    pub ranks_on_host: u32,
    pub is_first_on_host: bool,
}

#[repr(C)]
pub struct GlueRuntime {
    /// Whether the job runs under ULFM.
    pub is_fault_tolerant: bool,
    /// Whether the program has promised to run one thread.
    pub is_single_threaded: bool,
    /// Whether `MPI_Finalize` is past the point at which the program can communicate.
    pub is_finalizing: bool,
    /// Whether the world and every MPI Session are finalized.
    pub is_finalized: bool,
    /// Whether `add_procs` may come before the other processes have started their BTLs.
    pub has_async_modex: bool,
}

/// What a call on a window is about.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct GlueTarget {
    /// The window's address, or 0 outside any such call.
    pub window: usize,
    /// Negative for a call that names no one rank.
    pub rank: c_int,
}

//! Open MPI's memory hooks, which report the C library's calls that release pages.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{cache, report, sys};

static ARE_OPEN: AtomicBool = AtomicBool::new(false);
static WAS_CALLED: AtomicBool = AtomicBool::new(false);

/// Says whether they work. Open MPI 5 claims to have them after MPI Sessions has started it again,
/// but has not put them back, so they are tried.
pub fn open() -> bool {
    // SAFETY: the runtime is up.
    ARE_OPEN.store(unsafe { sys::glue_open_memory_hooks() }, Relaxed);
    WAS_CALLED.store(false, Relaxed);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new anonymous mapping disturbs nothing.
    unsafe { libc::munmap(libc::mmap(ptr::null_mut(), 1, libc::PROT_NONE, flags, -1, 0), 1) };
    if !WAS_CALLED.load(Relaxed) {
        close();
    }
    are_open()
}

pub fn close() {
    if ARE_OPEN.swap(false, Relaxed) {
        // SAFETY: they were opened.
        unsafe { sys::glue_close_memory_hooks() };
    }
}

#[inline]
pub fn are_open() -> bool {
    ARE_OPEN.load(Relaxed)
}

pub extern "C" fn release_memory(base: *mut c_void, bytes: usize) {
    // A child may have inherited the log's lock while it was held.
    if !report::is_forked_child() {
        WAS_CALLED.store(true, Relaxed);
        cache::CHANGES.lock().push(base.addr()..base.addr().saturating_add(bytes));
    }
}

//! Open MPI's memory hooks, which report the C library's calls that release pages.

use std::{ffi::c_void, ptr, sync::atomic::AtomicBool, sync::atomic::Ordering::Relaxed};

use super::{report, sys};
use crate::rcache::Changes;

/// These are static because the hook has no argument of ours.
pub static CHANGES: Changes = Changes::new();
static WAS_CALLED: AtomicBool = AtomicBool::new(false);

/// They report to [`CHANGES`] until this is dropped.
pub struct Hooks(());

impl Hooks {
    /// Open MPI 5 claims to have them after MPI Sessions has started it again, but has not put them
    /// back, so they are tried.
    pub fn open() -> Option<Self> {
        // SAFETY: the runtime is up.
        let hooks = unsafe { sys::glue_open_memory_hooks() }.then(|| Self(()))?;
        WAS_CALLED.store(false, Relaxed);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping disturbs nothing.
        unsafe { libc::munmap(libc::mmap(ptr::null_mut(), 1, libc::PROT_NONE, flags, -1, 0), 1) };
        WAS_CALLED.load(Relaxed).then_some(hooks)
    }
}

impl Drop for Hooks {
    fn drop(&mut self) {
        // SAFETY: they were opened.
        unsafe { sys::glue_close_memory_hooks() };
    }
}

pub extern "C" fn release_memory(base: *mut c_void, bytes: usize) {
    // A child may have inherited the log's lock while it was held.
    if !report::is_forked_child() {
        WAS_CALLED.store(true, Relaxed);
        CHANGES.lock().push(base.addr()..base.addr().saturating_add(bytes));
    }
}

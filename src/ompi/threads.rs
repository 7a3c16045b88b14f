//! Whether the program has one thread, found with no system call.
//!
//! Many programs promise that and then use OpenMP, so the C library's own count is watched too.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32};

use super::sys;

/// glibc's count of threads, which it exports for debuggers. Null if there may be several.
static COUNT: AtomicPtr<AtomicU32> = AtomicPtr::new(std::ptr::null_mut());
static COUNT_AT_INIT: AtomicU32 = AtomicU32::new(0);

/// Call it once Open MPI has started its own threads, and before it returns to the program.
pub fn count_the_runtimes() {
    // SAFETY: the name is a C string.
    let count = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__nptl_nthreads".as_ptr()) };
    let count = if sys::runtime().is_single_threaded { count.cast() } else { std::ptr::null_mut() };
    COUNT.store(count, Relaxed);
    COUNT_AT_INIT.store(current().unwrap_or(0), Relaxed);
}

#[inline]
fn current() -> Option<u32> {
    // SAFETY: it is an unsigned int of the C library's, which only changes it atomically.
    unsafe { COUNT.load(Relaxed).as_ref() }.map(|count| count.load(Relaxed))
}

#[inline]
pub fn is_alone() -> bool {
    current().is_some_and(|count| count <= COUNT_AT_INIT.load(Relaxed))
}

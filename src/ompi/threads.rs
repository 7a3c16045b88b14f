//! Whether the program has one thread, found with no system call.
//!
//! Many programs promise that and then use OpenMP, so the C library's own count is watched too.

use std::{sync::OnceLock, sync::atomic::AtomicU32, sync::atomic::Ordering::Relaxed};

use super::sys;

/// glibc's count of threads, which it exports for debuggers, and how many of those are not the
/// program's. Unset if the program may have several.
#[derive(Default)]
pub struct Threads(OnceLock<(&'static AtomicU32, u32)>);

impl Threads {
    /// Call it once Open MPI has started its own threads, and before it returns to the program.
    pub fn count_the_runtimes(&self) {
        // SAFETY: the name is a C string.
        let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__nptl_nthreads".as_ptr()) };
        // SAFETY: it is an unsigned int of the C library's, which only changes it atomically.
        let count = unsafe { symbol.cast::<AtomicU32>().as_ref() };
        if let Some(count) = count.filter(|_| sys::runtime().is_single_threaded) {
            self.0.get_or_init(|| (count, count.load(Relaxed)));
        }
    }

    pub fn is_alone(&self) -> bool {
        self.0.get().is_some_and(|(count, at_init)| count.load(Relaxed) <= *at_init)
    }
}

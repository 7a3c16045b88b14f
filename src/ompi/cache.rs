//! The process's registration cache, and who tells it of changed pages.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLock};

use super::{handle, parameters, report, sys};
use crate::protocol::counters::Counters;
use crate::rcache::{Cache, Changes, Limits, Monitor, Sources};
use crate::verbs::{Registrar, Waiter, page_bytes};

static CACHE: RwLock<Option<Cache>> = RwLock::new(None);
static CHANGES: Changes = Changes::new();

pub static FAILURES: AtomicU64 = AtomicU64::new(0);
pub static UNWATCHED_BUFFERS: AtomicU64 = AtomicU64::new(0);

/// `None` unless the module is in use.
pub fn with<T>(action: impl FnOnce(&Cache) -> T) -> Option<T> {
    CACHE.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(action)
}

/// `helper` is woken when the program has given up pages that may be pinned.
pub fn create(registrar: Registrar, locked_bytes: Option<usize>, helper: Waiter) {
    let leave_pinned = parameters::leave_pinned();
    let monitor =
        (leave_pinned != Some(false)).then(|| Monitor::start(&CHANGES, move || helper.wake()));
    let monitor = monitor.and_then(|started| {
        started.inspect_err(|reason| report::verbose(|| reason.to_string())).ok()
    });
    let has_hooks = leave_pinned == Some(true) && open_hooks();
    let sources = Sources { changes: &CHANGES, monitor, has_hooks };
    // SAFETY: the call takes no pointer.
    let host_bytes = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } as usize * page_bytes();
    let cached_bytes = host_bytes / 2 / report::own_process().ranks_on_host.max(1);
    let cache = Cache::new(registrar, sources, Limits { locked_bytes, cached_bytes });
    FAILURES.store(0, Relaxed);
    UNWATCHED_BUFFERS.store(0, Relaxed);
    *CACHE.write().unwrap_or_else(PoisonError::into_inner) = Some(cache);
    report::verbose(|| format!("registration cache: {}", describe()));
}

pub fn destroy() {
    handle::free_spares();
    let cache = CACHE.write().unwrap_or_else(PoisonError::into_inner).take();
    if cache.is_some_and(|cache| cache.sources().has_hooks) {
        // SAFETY: they were opened.
        unsafe { sys::glue_close_memory_hooks() };
    }
}

/// Open MPI 5 claims to have its hooks after MPI Sessions has started it again, but has not put
/// them back. So they are tried.
fn open_hooks() -> bool {
    // SAFETY: the runtime is up, and the hooks are closed only if they were opened.
    unsafe {
        if !sys::glue_open_memory_hooks() {
            return false;
        }
        let calls = HOOK_CALLS.load(Relaxed);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        libc::munmap(libc::mmap(std::ptr::null_mut(), 1, libc::PROT_NONE, flags, -1, 0), 1);
        let are_called = HOOK_CALLS.load(Relaxed) > calls;
        if !are_called {
            sys::glue_close_memory_hooks();
        }
        are_called
    }
}

static HOOK_CALLS: AtomicU64 = AtomicU64::new(0);

pub extern "C" fn release_memory(base: *mut c_void, bytes: usize) {
    // A child may have inherited the log's lock while it was held.
    if !report::is_forked_child() {
        HOOK_CALLS.fetch_add(1, Relaxed);
        CHANGES.lock().push(base.addr()..base.addr().saturating_add(bytes));
    }
}

pub fn describe() -> &'static str {
    match with(|cache| (cache.sources().monitor.is_some(), cache.sources().has_hooks)) {
        Some((true, false)) => "userfaultfd",
        Some((true, true)) => "userfaultfd,hooks",
        Some((false, true)) => "hooks",
        Some((false, false)) | None => "off",
    }
}

pub fn evict_idle() {
    with(Cache::evict_idle);
}

pub fn add_counts(counters: &mut Counters) {
    (counters.registrations, counters.open_registrations) = with(Cache::counts).unwrap_or_default();
    counters.unwatched_buffers = UNWATCHED_BUFFERS.load(Relaxed);
    counters.registration_failures = FAILURES.load(Relaxed);
}

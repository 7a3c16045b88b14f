//! The process's registration cache, and who tells it of changed pages.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLock};

use super::{handle, hooks, parameters, report, threads};
use crate::protocol::counters::Counters;
use crate::rcache::{Cache, Changes, Limits, Log, Monitor, Sources};
use crate::verbs::{Registrar, Waiter, page_bytes};

static CACHE: RwLock<Option<Cache>> = RwLock::new(None);
pub static CHANGES: Changes = Changes::new();

pub static FAILURES: AtomicU64 = AtomicU64::new(0);
pub static UNWATCHED_BUFFERS: AtomicU64 = AtomicU64::new(0);

/// `None` unless the module is in use.
pub fn with<T>(action: impl FnOnce(&Cache) -> T) -> Option<T> {
    CACHE.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(action)
}

/// `helper` is woken when the program has given up pages that may be pinned.
pub fn create(registrar: Registrar, locked_bytes: Option<usize>, helper: Waiter) {
    let leave_pinned = parameters::leave_pinned();
    let is_wanted = leave_pinned != Some(false);
    let has_hooks = is_wanted && hooks::open();
    let monitor = is_wanted.then(|| Monitor::start(&CHANGES, move || helper.wake()));
    let monitor = monitor.and_then(|started| {
        started.inspect_err(|reason| report::verbose(|| reason.to_string())).ok()
    });
    let trusts_hooks = has_hooks && leave_pinned == Some(true);
    if monitor.is_none() && !trusts_hooks {
        hooks::close();
    }
    let sources = Sources { changes: &CHANGES, monitor, trusts_hooks };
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
    drop(cache);
    hooks::close();
}

/// A hit costs no system call while Open MPI's hooks report each call of the C library before it is
/// made, and no other thread can be inside a system call of its own.
#[inline]
pub fn log(cache: &Cache) -> Log {
    let is_complete = cache.sources().trusts_hooks || (hooks::are_open() && threads::is_alone());
    if is_complete { Log::Complete } else { Log::MayLag }
}

pub fn describe() -> &'static str {
    match with(|cache| (cache.sources().monitor.is_some(), cache.sources().trusts_hooks)) {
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

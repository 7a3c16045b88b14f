//! The process's registration cache, who tells it of changed pages, and what it is asked for.

use std::{sync::Arc, sync::atomic::AtomicU64, sync::atomic::Ordering::Relaxed};

use nix::sys::sysinfo::sysinfo;

use super::handle::Handles;
use super::hooks::{CHANGES, Hooks};
use super::purpose::Purpose;
use super::{refusals::Request, report, threads::Threads, truncation::Receives};
use crate::protocol::{Counters, DeviceError, plan::Plan};
use crate::rcache::{
    Access, Cache, Entry, Limits, Log, Monitor, Refusal, Sources, is_read_only, pages_of,
};
use crate::verbs::{Registrar, Waiter};

/// A shorter message is copied sooner than its memory is registered and released.
const MIN_UNCACHED_BYTES: usize = 256 << 10;

pub struct Registrations {
    pub cache: Cache,
    /// Closed after the cache has gone.
    hooks: Option<Hooks>,
    pub threads: Threads,
    /// Without it a receive's size cannot be found, and ob1 must copy, which it does within bounds.
    pub receives: Option<Receives>,
    pub handles: Handles,
    failures: AtomicU64,
    unwatched_buffers: AtomicU64,
}

impl Registrations {
    /// The helper is woken when the program has given up pages that may be pinned.
    pub fn new(verbs: (Registrar, Waiter), plan: &Plan, leave_pinned: Option<bool>) -> Self {
        let ((registrar, helper), locked_bytes) = (verbs, plan.cache_limit_bytes);
        let is_wanted = leave_pinned != Some(false);
        let hooks = is_wanted.then(Hooks::open).flatten();
        let monitor = is_wanted.then(|| Monitor::start(&CHANGES, move || helper.wake()));
        let explain = |reason: &_| report::verbose(|| format!("{reason}"));
        let monitor = monitor.and_then(|started| started.inspect_err(explain).ok());
        let trusts_hooks = hooks.is_some() && leave_pinned == Some(true);
        let hooks = hooks.filter(|_| monitor.is_some() || trusts_hooks);
        let sources = Sources { changes: &CHANGES, monitor, trusts_hooks };
        let host_bytes = sysinfo().expect("Linux has this call").ram_total() as usize;
        let cached_bytes = host_bytes / 2 / report::own_process().ranks_on_host.max(1);
        let cache = Cache::new(registrar, sources, Limits { locked_bytes, cached_bytes });
        let (threads, handles, failures, unwatched_buffers) = Default::default();
        let receives = Receives::find();
        Self { cache, hooks, threads, receives, handles, failures, unwatched_buffers }
    }

    /// `None` for a message that is better copied.
    pub fn acquire(&self, request: Request) -> Result<Option<Arc<Entry>>, Refusal> {
        let (pages, cache) = (pages_of(request.address, request.bytes), &self.cache);
        let (access, charge) = request.purpose.access_and_charge();
        // A hit costs no system call while Open MPI's hooks report each call of the C library before
        // it is made, and no other thread can be inside a system call of its own.
        let is_complete =
            cache.sources().trusts_hooks || (self.hooks.is_some() && self.threads.is_alone());
        let log = if is_complete { Log::Complete } else { Log::MayLag };
        if let Some(entry) = cache.find(&pages, access, log) {
            return Ok(Some(entry));
        }
        let watch = cache.watch(&pages);
        if watch.is_none() {
            self.unwatched_buffers.fetch_add(1, Relaxed);
            if request.purpose == Purpose::Send && request.bytes < MIN_UNCACHED_BYTES {
                return Ok(None);
            }
        }
        // SAFETY: Open MPI asks for this access, and holds the handle only while the memory lasts.
        let outcome = match unsafe { cache.register(&pages, access, charge, watch) } {
            // A window on memory that cannot be written still serves gets.
            Err(Refusal::Device(DeviceError { errno: libc::EFAULT, .. }))
                if access == Access::Atomic && is_read_only(&pages) =>
            {
                // SAFETY: as above, with less access.
                unsafe { cache.register(&pages, Access::Read, charge, None) }
            }
            outcome => outcome,
        };
        self.failures.fetch_add(outcome.is_err().into(), Relaxed);
        outcome.map(Some)
    }

    pub fn describe(&self) -> &'static str {
        match (self.cache.sources().monitor.is_some(), self.cache.sources().trusts_hooks) {
            (true, false) => "userfaultfd",
            (true, true) => "userfaultfd,hooks",
            (false, true) => "hooks",
            (false, false) => "off",
        }
    }

    pub fn add_counts(&self, counters: &mut Counters) {
        (counters.registrations, counters.open_registrations) = self.cache.counts();
        counters.unwatched_buffers = self.unwatched_buffers.load(Relaxed);
        counters.registration_failures = self.failures.load(Relaxed);
    }
}

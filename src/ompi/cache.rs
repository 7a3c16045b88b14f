//! Registering the application's memory, through Open MPI's grdma cache.
//!
//! The cache calls `pin` and `unpin` under its own lock, on any thread. So nothing here takes the
//! transport's lock, under which a `free` can reach the cache's memory hook.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use static_assertions::{const_assert, const_assert_eq};

use super::refusals::{self, Request};
use super::sys::{self, Endpoint, Module, RawHandle};
use super::{guard, progress, report, state};
use crate::protocol::counters::Counters;
use crate::protocol::fabric::MAX_RAILS;
use crate::protocol::fault::DeviceError;
use crate::verbs::{Registrar, Registration, Rights, memlock_limit_bytes};

type Keys = [u32; MAX_RAILS];

/// The part of a handle that Open MPI copies to peers.
pub const PUBLIC_BYTES: usize = size_of::<Keys>();

/// How a CUDA build marks a device buffer. No hook tells the cache when one is freed, so ob1 must copy.
const GPU_MEMORY: u32 = 0x1_0000;

/// The tail of a cache entry.
#[repr(C)]
struct Handle {
    remote_keys: Keys,
    local_keys: Keys,
    pinned_bytes: usize,
    registration: Registration,
}
const_assert_eq!(memoffset::offset_of!(Handle, remote_keys), 0);
const_assert!(align_of::<Handle>() <= align_of::<*const ()>());

static CACHE: AtomicPtr<sys::mca_rcache_base_module_t> = AtomicPtr::new(ptr::null_mut());
static REGISTRAR: Mutex<Option<Registrar>> = Mutex::new(None);
/// Open MPI 5 does not restore its memory hooks when MPI Sessions starts it again, so from then on
/// a cached entry could be stale.
static HOOKS_ARE_SPENT: AtomicBool = AtomicBool::new(false);

/// What the memlock limit leaves once the transport's own pools have their share.
static LIMIT_BYTES: AtomicUsize = AtomicUsize::new(0);
static PINNED_BYTES: AtomicUsize = AtomicUsize::new(0);
static REGISTRATIONS: AtomicU64 = AtomicU64::new(0);
static OPEN_REGISTRATIONS: AtomicU64 = AtomicU64::new(0);
static FAILURES: AtomicU64 = AtomicU64::new(0);

fn registrar() -> MutexGuard<'static, Option<Registrar>> {
    REGISTRAR.lock().unwrap_or_else(PoisonError::into_inner)
}

/// False if Open MPI will not make a cache, which it then explains.
pub fn create(with: Registrar, limit_bytes: Option<usize>) -> bool {
    *registrar() = Some(with);
    LIMIT_BYTES.store(limit_bytes.unwrap_or(usize::MAX), Relaxed);
    REGISTRATIONS.store(0, Relaxed);
    FAILURES.store(0, Relaxed);
    // SAFETY: the glue has our hooks, which use this much of each entry.
    let cache = unsafe { sys::glue_cache_create(size_of::<Handle>()) };
    CACHE.store(cache, Release);
    !cache.is_null()
}

pub fn destroy() {
    let cache = CACHE.swap(ptr::null_mut(), AcqRel);
    if !cache.is_null() {
        // SAFETY: it was live, and no other call can find it now.
        unsafe { sys::glue_cache_destroy(cache) };
        HOOKS_ARE_SPENT.store(true, Relaxed);
    }
    let last = registrar().take();
    drop(last);
}

/// Whether an entry outlives its use.
pub fn retains() -> bool {
    // SAFETY: reads a variable of Open MPI's.
    !HOOKS_ARE_SPENT.load(Relaxed) && unsafe { sys::glue_cache_retains() }
}

pub fn evict_idle() {
    let cache = CACHE.load(Acquire);
    // SAFETY: the cache lives until finalize, which no other call overlaps.
    while !cache.is_null() && unsafe { sys::glue_cache_evict(cache) } {}
}

pub fn add_counts(counters: &mut Counters) {
    counters.registrations = REGISTRATIONS.load(Relaxed);
    counters.open_registrations = OPEN_REGISTRATIONS.load(Relaxed);
    counters.registration_failures = FAILURES.load(Relaxed);
}

/// Returns null on failure: ob1 then copies, and osc/rdma fails the window.
pub unsafe extern "C" fn register_mem(
    _: *mut Module,
    _: *mut Endpoint,
    base: *mut c_void,
    bytes: usize,
    flags: u32,
) -> *mut RawHandle {
    guard(|| {
        let access = flags & sys::MCA_RCACHE_ACCESS_ANY;
        let request = Request { address: base.addr(), bytes, access };
        if refusals::is_piece_of_refused_receive(request) {
            return ptr::null_mut();
        }
        if flags & GPU_MEMORY != 0 {
            refuse(request);
            return ptr::null_mut();
        }
        let (cache, bypass) = (CACHE.load(Acquire), HOOKS_ARE_SPENT.load(Relaxed));
        loop {
            // SAFETY: this entry point is offered only when there is a cache.
            let tail =
                unsafe { sys::glue_cache_register(cache, base, bytes, access as c_int, bypass) };
            if !tail.is_null() {
                refusals::note_grant();
                return tail.cast();
            }
            refuse(request);
            if !request.must_wait() {
                return ptr::null_mut();
            }
            // osc/rdma does the same here for a put, so it is ready for the callbacks.
            progress::progress();
        }
    })
}

#[cold]
fn refuse(request: Request) {
    FAILURES.fetch_add(1, Relaxed);
    if request.access == sys::MCA_RCACHE_ACCESS_ANY {
        report::window_refused(request.bytes, PINNED_BYTES.load(Relaxed), memlock_limit_bytes());
    }
    if refusals::note_refusal(request, || state::lock().transport.has_unfinished_transfers()) {
        report::transfer_refused(request.bytes, memlock_limit_bytes());
    }
}

pub unsafe extern "C" fn deregister_mem(_: *mut Module, handle: *mut RawHandle) -> c_int {
    match CACHE.load(Acquire) {
        cache if cache.is_null() => sys::OPAL_SUCCESS,
        // SAFETY: the handle is the tail that `register_mem` returned.
        cache => unsafe { sys::glue_cache_deregister(cache, handle.cast()) },
    }
}

/// "Out of resource" makes the cache evict an idle entry and ask again, so it is the answer only
/// where that could help.
pub unsafe extern "C" fn pin(
    base: *mut c_void,
    bytes: usize,
    access: c_int,
    tail: *mut c_void,
) -> c_int {
    guard(|| {
        let has = |right: u32| access as u32 & right != 0;
        let rights = Rights {
            local_write: has(sys::MCA_RCACHE_ACCESS_LOCAL_WRITE),
            remote_read: has(sys::MCA_RCACHE_ACCESS_REMOTE_READ),
            remote_write: has(sys::MCA_RCACHE_ACCESS_REMOTE_WRITE),
            remote_atomic: has(sys::MCA_RCACHE_ACCESS_REMOTE_ATOMIC),
        };
        let registrar = registrar().clone().expect("the cache has a registrar");
        let pinned_bytes = bytes.saturating_mul(registrar.devices());
        // A window has no fallback, so it may take whatever the kernel gives, and does not count.
        let pinned_bytes = if rights.remote_atomic { 0 } else { pinned_bytes };
        let limit_bytes = LIMIT_BYTES.load(Relaxed);
        // One piece of a put or get may overdraw, since messages can hold the rest for ever.
        let needed_bytes = if refusals::is_local(access as u32) { 0 } else { pinned_bytes };
        let Some(most_before) = limit_bytes.checked_sub(needed_bytes) else {
            return sys::OPAL_ERROR;
        };
        let claim = |before: usize| {
            before.checked_add(pinned_bytes).filter(|_| pinned_bytes == 0 || before <= most_before)
        };
        if PINNED_BYTES.fetch_update(Relaxed, Relaxed, claim).is_err() {
            return sys::OPAL_ERR_OUT_OF_RESOURCE;
        }
        // SAFETY: Open MPI asks for these rights, and drops the entry when the memory goes.
        match unsafe { registrar.register(base.cast(), bytes, rights) } {
            Ok(registration) => {
                let (remote_keys, local_keys) =
                    (registration.remote_keys(), registration.local_keys());
                let handle = Handle { remote_keys, local_keys, pinned_bytes, registration };
                // SAFETY: the tail has a handle's size, follows a structure of pointers, and is unused.
                unsafe { tail.cast::<Handle>().write(handle) };
                REGISTRATIONS.fetch_add(1, Relaxed);
                OPEN_REGISTRATIONS.fetch_add(1, Relaxed);
                sys::OPAL_SUCCESS
            }
            Err(DeviceError { errno, .. }) => {
                PINNED_BYTES.fetch_sub(pinned_bytes, Relaxed);
                let is_shortage = matches!(errno, libc::ENOMEM | libc::EAGAIN | libc::ENOSPC);
                if is_shortage { sys::OPAL_ERR_OUT_OF_RESOURCE } else { sys::OPAL_ERROR }
            }
        }
    })
}

pub unsafe extern "C" fn unpin(tail: *mut c_void) {
    guard(|| {
        // SAFETY: `pin` wrote it, and the cache unpins an entry once.
        let Handle { pinned_bytes, registration, .. } = unsafe { tail.cast::<Handle>().read() };
        drop(registration);
        PINNED_BYTES.fetch_sub(pinned_bytes, Relaxed);
        OPEN_REGISTRATIONS.fetch_sub(1, Relaxed);
    });
}

/// # Safety
///
/// `handle` is null, for an empty range, or is live from `register_mem`.
#[inline]
pub unsafe fn local_keys(handle: *mut RawHandle) -> Keys {
    // SAFETY: by the caller's promise.
    unsafe { handle.cast::<Handle>().as_ref() }.map_or_else(Keys::default, |it| it.local_keys)
}

/// # Safety
///
/// `handle` is null, or points to a peer's public bytes, which may be unaligned.
#[inline]
pub unsafe fn remote_keys(handle: *mut RawHandle) -> Keys {
    if handle.is_null() {
        return Keys::default();
    }
    // SAFETY: by the caller's promise.
    unsafe { handle.cast::<Keys>().read_unaligned() }
}

//! The entry points for registering the application's memory. Each call gets a handle of its own,
//! which holds an entry of the cache.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use static_assertions::const_assert_eq;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::refusals::{self, Request};
use super::sys::{self, Endpoint, Module, RawHandle};
use super::{cache, guard, progress, report, staging, state, truncation};
use crate::protocol::fault::DeviceError;
use crate::rcache::{Access, Cache, Charge, Entry, Keys, Refusal, is_read_only, pages_of};

/// A shorter message is copied sooner than its memory is registered and released.
const MIN_UNCACHED_BYTES: usize = 256 << 10;

/// How a CUDA build of ob1 marks a receive into a GPU.
const GPU_MEMORY: u32 = 0x1_0000;

/// The pages that a window keeps registered for [`Handle::own_word`].
const MAX_OWN_PAGES: usize = 64;

const MAX_SPARE_HANDLES: usize = 1024;

/// Who is registering, as the rights that are asked for show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// ob1, for the peer to get. It copies if it is refused.
    Send,
    /// ob1, to get into. It copies if it is refused.
    Receive,
    /// ob1, for the peer to put into.
    ReceiveByPut,
    PutOrigin,
    GetOrigin,
    /// A window, or osc/rdma's state or staging buffer for one.
    Window,
}

impl Purpose {
    fn of(flags: u32) -> Self {
        use sys::{
            MCA_RCACHE_ACCESS_LOCAL_WRITE as LOCAL_WRITE,
            MCA_RCACHE_ACCESS_REMOTE_READ as REMOTE_READ,
            MCA_RCACHE_ACCESS_REMOTE_WRITE as REMOTE_WRITE,
        };
        match flags & sys::MCA_RCACHE_ACCESS_ANY {
            0 => Self::PutOrigin,
            REMOTE_READ => Self::Send,
            REMOTE_WRITE => Self::ReceiveByPut,
            LOCAL_WRITE => Self::GetOrigin,
            rights if rights == LOCAL_WRITE | REMOTE_WRITE => Self::Receive,
            _ => Self::Window,
        }
    }

    fn terms(self) -> (Access, Charge) {
        match self {
            Self::Send => (Access::Read, Charge::Strict),
            Self::Receive | Self::ReceiveByPut => (Access::Write, Charge::Strict),
            Self::PutOrigin => (Access::Read, Charge::Overdraft),
            Self::GetOrigin => (Access::Write, Charge::Overdraft),
            Self::Window => (Access::Atomic, Charge::Exempt),
        }
    }
}

/// The part of a handle that Open MPI copies to peers.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Public {
    pub keys: Keys,
    /// The most that a put under this copy of the handle may write.
    pub max_put_bytes: u64,
}

impl Public {
    pub fn of(entry: &Entry) -> Self {
        Self { keys: entry.remote_keys, max_put_bytes: u64::MAX }
    }

    /// # Safety
    ///
    /// `raw` is null, for an empty range, or points to a peer's copy, which may be unaligned.
    #[inline]
    pub unsafe fn read(raw: *mut RawHandle) -> Self {
        if raw.is_null() {
            return Self { keys: Keys::default(), max_put_bytes: u64::MAX };
        }
        // SAFETY: by the caller's promise.
        unsafe { raw.cast::<Self>().read_unaligned() }
    }
}

#[repr(C)]
pub struct Handle {
    public: Public,
    pub purpose: Purpose,
    address: usize,
    pub entry: Arc<Entry>,
    /// The registered address: `address`, or that of the copy of a buffer on an accelerator.
    host_address: usize,
    _host_copy: Option<Vec<u8>>,
    own_pages: Mutex<VecDeque<(usize, Arc<Entry>)>>,
}
const_assert_eq!(memoffset::offset_of!(Handle, public), 0);

/// Room for handles, so that a large message allocates nothing.
#[expect(clippy::vec_box, reason = "Open MPI holds a handle by its address")]
static SPARE: Mutex<Vec<Box<MaybeUninit<Handle>>>> = Mutex::new(Vec::new());

pub fn free_spares() {
    *SPARE.lock().unwrap_or_else(PoisonError::into_inner) = Vec::new();
}

impl Handle {
    fn into_raw(self) -> *mut RawHandle {
        let spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner).pop();
        Box::into_raw(Box::write(spare.unwrap_or_else(Box::new_uninit), self)).cast()
    }

    /// # Safety
    ///
    /// `raw` came from [`into_raw`](Self::into_raw), and Open MPI is giving it back.
    unsafe fn take(raw: *mut RawHandle) -> Self {
        // SAFETY: by the caller's promise.
        let (handle, room) = unsafe { (raw.cast::<Self>().read(), Box::from_raw(raw.cast())) };
        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        if spare.len() < MAX_SPARE_HANDLES {
            spare.push(room);
        }
        handle
    }

    /// # Safety
    ///
    /// `raw` is null, for an empty range, or is from `register_mem` and outlives the result.
    #[inline]
    pub unsafe fn from_raw<'a>(raw: *mut RawHandle) -> Option<&'a Self> {
        // SAFETY: by the caller's promise.
        unsafe { raw.cast::<Self>().as_ref() }
    }

    /// Where the device finds `local`, which is elsewhere only if that is on an accelerator.
    #[inline]
    pub fn on_host(&self, local: *mut c_void) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.host_address + (local.addr() - self.address))
    }

    /// Registers a word of the window whose staging buffer this is, until that window is freed.
    pub fn own_word(&self, address: usize) -> Option<Arc<Entry>> {
        let mut pages = self.own_pages.lock().unwrap_or_else(PoisonError::into_inner);
        let page = pages_of(address, 0).start;
        if let Some((_, entry)) = pages.iter().find(|(start, _)| *start == page) {
            return Some(Arc::clone(entry));
        }
        let entry = register_own_word(address)?;
        pages.truncate(MAX_OWN_PAGES - 1);
        pages.push_front((page, Arc::clone(&entry)));
        Some(entry)
    }
}

/// Registers a word of a window that is mapped into this process, for as long as the result is held.
pub fn register_own_word(address: usize) -> Option<Arc<Entry>> {
    let request = Request { address, bytes: size_of::<u64>(), purpose: Purpose::Window };
    acquire(request).inspect_err(|&refusal| refuse(request, refusal)).ok().flatten()
}

/// A word for the results of atomics that nobody reads.
pub fn sink() -> Option<(*mut u8, Keys)> {
    let request = Request { address: 0, bytes: size_of::<u64>(), purpose: Purpose::Window };
    cache::with(Cache::sink)?.inspect_err(|&refusal| refuse(request, refusal)).ok()
}

/// Returns null on failure: ob1 then copies, and osc/rdma fails the window.
pub extern "C" fn register_mem(
    _: *mut Module,
    _: *mut Endpoint,
    base: *mut c_void,
    bytes: usize,
    flags: u32,
) -> *mut RawHandle {
    guard(|| {
        let request =
            Request { address: base.expose_provenance(), bytes, purpose: Purpose::of(flags) };
        // SAFETY: Open MPI's own question about an address, which reads nothing there.
        let is_on_accelerator =
            flags & GPU_MEMORY != 0 || unsafe { sys::glue_is_on_accelerator(base) };
        let must_copy = match request.purpose {
            Purpose::Send | Purpose::Receive => {
                is_on_accelerator
                    || !truncation::can_be_seen()
                    || refusals::is_piece_of_refused_receive(request)
            }
            Purpose::ReceiveByPut | Purpose::Window if is_on_accelerator => {
                report::error("a window cannot be in GPU memory. Keep it in the host's.");
                true
            }
            _ => false,
        };
        let handle = if must_copy { None } else { register(request, is_on_accelerator) };
        handle.map_or(ptr::null_mut(), Handle::into_raw)
    })
}

pub unsafe extern "C" fn deregister_mem(_: *mut Module, raw: *mut RawHandle) -> c_int {
    guard(|| {
        // SAFETY: Open MPI gives back each handle of `register_mem` once.
        let handle = unsafe { Handle::take(raw) };
        if handle.purpose == Purpose::Window {
            staging::note_released(handle.address);
        }
        sys::OPAL_SUCCESS
    })
}

fn register(request: Request, is_on_accelerator: bool) -> Option<Handle> {
    let Request { address, bytes, purpose } = request;
    let mut host_copy = is_on_accelerator.then(|| vec![0; bytes]);
    let host_address = host_copy.as_mut().map_or(address, |it| it.as_mut_ptr().expose_provenance());
    let entry = loop {
        match acquire(Request { address: host_address, ..request }) {
            Ok(entry) => break entry?,
            Err(refusal) => refuse(request, refusal),
        }
        // osc/rdma fails a get outright when its origin is refused.
        if purpose != Purpose::GetOrigin {
            return None;
        }
        // osc/rdma does the same here for a put, so it is ready for the callbacks.
        progress::progress();
    };
    refusals::note_grant();
    let (public, own_pages) = (Public::of(&entry), Mutex::default());
    Some(Handle { public, purpose, address, entry, host_address, _host_copy: host_copy, own_pages })
}

/// `None` for a message that is better copied.
fn acquire(request: Request) -> Result<Option<Arc<Entry>>, Refusal> {
    let (pages, (access, charge)) =
        (pages_of(request.address, request.bytes), request.purpose.terms());
    let acquire = |cache: &Cache| {
        if let Some(entry) = cache.find(&pages, access, cache::log(cache)) {
            return Ok(Some(entry));
        }
        let watch = cache.watch(&pages);
        if watch.is_none() {
            cache::UNWATCHED_BUFFERS.fetch_add(1, Relaxed);
            if request.purpose == Purpose::Send && request.bytes < MIN_UNCACHED_BYTES {
                return Ok(None);
            }
        }
        // SAFETY: Open MPI asks for this access, and holds the handle only while the memory lasts.
        match unsafe { cache.register(&pages, access, charge, watch) } {
            // A window on memory that cannot be written still serves gets.
            Err(Refusal::Device(DeviceError { errno: libc::EFAULT, .. }))
                if access == Access::Atomic && is_read_only(&pages) =>
            {
                // SAFETY: as above, with less access.
                unsafe { cache.register(&pages, Access::Read, charge, None) }
            }
            outcome => outcome,
        }
        .map(Some)
    };
    cache::with(acquire).expect("the module is in use")
}

#[cold]
fn refuse(request: Request, refusal: Refusal) {
    cache::FAILURES.fetch_add(1, Relaxed);
    let charged_bytes = cache::with(Cache::charged_bytes).unwrap_or(0);
    let explain = |what| report::cannot_register(request.bytes, what, refusal, charged_bytes);
    if request.purpose == Purpose::Window {
        explain("a window");
    }
    if refusals::note_refusal(request, || state::lock().transport.has_unfinished_transfers()) {
        explain("a put or get");
        report::exit();
    }
}

//! The handles that Open MPI holds on registered memory, and the part of them that it sends to peers.

use std::{collections::VecDeque, ffi::c_void, mem::MaybeUninit, ptr, sync::Arc};

use static_assertions::const_assert_eq;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::purpose::Purpose;
use super::refusals::Request;
use super::sys::{self, RawHandle};
use super::yielding::LongMessage;
use crate::lock::{Guard, Lock};
use crate::rcache::{Entry, Keys, pages_of};

/// The pages that a window keeps registered for [`Handle::own_word`].
const MAX_OWN_PAGES: usize = 64;
const MAX_SPARE_HANDLES: usize = 1024;

/// The part of a handle that Open MPI copies to peers.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Public {
    pub keys: Keys,
    /// The most that a put under this copy of the handle may write.
    pub max_put_bytes: u64,
}

impl Public {
    /// # Safety
    ///
    /// `raw` is null, for an empty range, or points to a peer's copy, which may be unaligned.
    pub unsafe fn read(raw: *mut RawHandle) -> Self {
        let none = Self { keys: Keys::default(), max_put_bytes: u64::MAX };
        // SAFETY: by the caller's promise.
        if raw.is_null() { none } else { unsafe { raw.cast::<Self>().read_unaligned() } }
    }
}

type Found = Option<Arc<Entry>>;

#[repr(C)]
pub struct Handle {
    public: Public,
    pub purpose: Purpose,
    pub address: usize,
    pub entry: Arc<Entry>,
    _long_message: Option<LongMessage>,
    /// Empty unless the buffer is on an accelerator.
    host_copy: Vec<u8>,
    own_pages: Lock<VecDeque<(usize, Arc<Entry>)>>,
}
const_assert_eq!(memoffset::offset_of!(Handle, public), 0);

impl Handle {
    /// `host_copy` is what has been registered, if the request's address has not.
    pub fn new(
        request: Request,
        entry: Arc<Entry>,
        host_copy: Vec<u8>,
        long_message: Option<LongMessage>,
    ) -> Self {
        let public = Public { keys: entry.remote_keys, max_put_bytes: u64::MAX };
        let (Request { purpose, address, .. }, own_pages) = (request, Lock::default());
        Self { public, purpose, address, entry, _long_message: long_message, host_copy, own_pages }
    }

    /// # Safety
    ///
    /// `raw` is null, or is from `register_mem` and outlives the result.
    pub unsafe fn from_raw<'a>(raw: *mut RawHandle) -> Option<&'a Self> {
        // SAFETY: by the caller's promise.
        unsafe { raw.cast::<Self>().as_ref() }
    }

    /// Where the device finds `local`, which is elsewhere only if that is on an accelerator.
    pub fn on_host(&self, local: *mut c_void) -> *mut u8 {
        let copy = self.host_copy.as_ptr().addr() + (local.addr() - self.address);
        if self.host_copy.is_empty() {
            local.cast()
        } else {
            ptr::with_exposed_provenance_mut(copy)
        }
    }

    /// Keeps a word of the window whose staging buffer this is registered, until that is freed.
    pub fn own_word(&self, address: usize, register: impl FnOnce() -> Found) -> Found {
        let (mut pages, page) = (self.own_pages.lock(), pages_of(address, 0).start);
        if let Some((_, entry)) = pages.iter().find(|(start, _)| *start == page) {
            return Some(Arc::clone(entry));
        }
        let entry = register()?;
        pages.truncate(MAX_OWN_PAGES - 1);
        pages.push_front((page, Arc::clone(&entry)));
        Some(entry)
    }
}

/// Open MPI holds a handle by its address.
type Room = Box<MaybeUninit<Handle>>;

/// Room for handles, so that a large message allocates nothing. The helper thread never uses it.
#[derive(Default)]
pub struct Handles(Lock<Vec<Room>>);

impl Handles {
    #[inline(always)]
    fn lock(&self) -> Guard<'_, Vec<Room>> {
        // SAFETY: only threads inside Open MPI come here, and no guard outlives a method below.
        unsafe { self.0.lock_if(sys::uses_threads()) }
    }

    /// The handle is made where it stays, since a move would wait for its stores.
    #[inline(always)]
    pub fn lend(&self, handle: impl FnOnce() -> Handle) -> *mut RawHandle {
        let spare = self.lock().pop();
        Box::into_raw(Box::write(spare.unwrap_or_else(Box::new_uninit), handle())).cast()
    }

    /// # Safety
    ///
    /// `raw` came from [`lend`](Self::lend), and Open MPI is giving it back.
    pub unsafe fn take_back(&self, raw: *mut RawHandle) {
        // SAFETY: by the caller's promise.
        let room = unsafe {
            raw.cast::<Handle>().drop_in_place();
            Box::from_raw(raw.cast())
        };
        let mut spare = self.lock();
        if spare.len() < MAX_SPARE_HANDLES {
            spare.push(room);
        }
    }
}

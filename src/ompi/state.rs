//! All that the entry points share. It exists from the component's init to the module's finalize.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::{ptr, sync::Arc};

use rustc_hash::FxHashSet;

use super::descriptor::{Descriptor, FreeList};
use super::{
    cache::Registrations, callback::Callback, sessions::SessionLock, sys, yielding::Yielding,
};
use crate::protocol::{Client, Counters, EndpointId, Transport};
use crate::{lock::Lock, settings::Settings, verbs::Verbs};

pub struct OpenMpi;

impl Client for OpenMpi {
    type Message = Descriptor;
    type Cookie = Callback;
}

pub struct State {
    /// Queue pairs go first, so that nothing can touch the memory that the cache then unpins.
    pub transport: Transport<Verbs, OpenMpi>,
    pub registrations: Registrations,
    pub yielding: Yielding,
    pub descriptors: FreeList,
    pub on_error: Lock<sys::ErrorFn>,
    /// The processes of other jobs that Open MPI has added, and so holds a reference to.
    pub added: Lock<FxHashSet<EndpointId>>,
    pub session_lock: Option<SessionLock>,
    pub is_fault_tolerant: bool,
    pub is_stopped: AtomicBool,
    pub settings: Settings,
}

static OWNER: Lock<Option<Arc<State>>> = Lock::new(None);
static CURRENT: AtomicPtr<State> = AtomicPtr::new(ptr::null_mut());

impl State {
    /// Makes `state` the process's, and returns the last one.
    pub fn replace(state: Option<Arc<Self>>) -> Option<Arc<Self>> {
        CURRENT.store(state.as_ref().map_or(ptr::null(), Arc::as_ptr).cast_mut(), Release);
        std::mem::replace(&mut OWNER.lock(), state)
    }

    /// For a caller that may run beside finalize, or after it.
    pub fn shared() -> Option<Arc<Self>> {
        OWNER.lock().clone()
    }

    /// # Safety
    ///
    /// The module is not finalized while the result is in use.
    pub unsafe fn if_started<'a>() -> Option<&'a Self> {
        // SAFETY: the owner keeps it until then.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    /// # Safety
    ///
    /// The caller is an entry point of the module, which Open MPI calls only before its finalize.
    pub unsafe fn get<'a>() -> &'a Self {
        // SAFETY: by the caller's promise.
        unsafe { Self::if_started().unwrap_unchecked() }
    }

    pub fn counters(&self) -> Counters {
        let mut counters = self.transport.counters();
        self.registrations.add_counts(&mut counters);
        counters
    }
}

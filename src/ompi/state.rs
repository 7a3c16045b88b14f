//! The one lock, and all that it guards. It is always taken, since the helper thread needs it too.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashSet;

use super::descriptor::{Descriptor, FreeLists};
use super::one_sided::Callback;
use super::{procs, sys};
use crate::protocol::{Client, PeerId, Transport};
use crate::settings::Settings;
use crate::verbs::Verbs;

pub struct OpenMpi;

impl Client for OpenMpi {
    type Message = Descriptor;
    type Cookie = Callback;
}

pub struct State {
    pub transport: Transport<Verbs, OpenMpi>,
    pub descriptors: FreeLists,
    /// Progress calls that are making up-calls now, nested or on other threads.
    pub reporting: usize,
    pub sendi_withdrawn_for: Option<PeerId>,
    pub on_error: sys::mca_btl_base_module_error_cb_fn_t,
    /// The processes of other jobs that Open MPI has added, and so holds a reference to.
    pub added: FxHashSet<PeerId>,
    pub settings: Settings,
}

static STATE: Mutex<Option<State>> = Mutex::new(None);

/// The state, which exists from the component's init to the module's finalize.
#[inline]
pub fn slot() -> MutexGuard<'static, Option<State>> {
    // A panic ends the process, so nobody goes on to use a poisoned lock.
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Locked(MutexGuard<'static, Option<State>>);

/// For the module's entry points, which Open MPI calls only while the state exists.
#[inline]
pub fn lock() -> Locked {
    Locked(slot())
}

impl Locked {
    /// Makes sure that work can be queued for a peer. Fetching its card lets go of the lock.
    #[inline(always)]
    pub fn acquainted_with(self, peer: PeerId) -> Self {
        if self.transport.needs_card(peer) { self.introduce(peer) } else { self }
    }

    #[cold]
    fn introduce(self, peer: PeerId) -> Self {
        let name = self.transport.name_of(peer);
        drop(self);
        let card = procs::fetch_card(name);
        let mut state = lock();
        state.transport.introduce(peer, card);
        state
    }
}

impl Deref for Locked {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.0.as_ref().expect("the module is in use")
    }
}

impl DerefMut for Locked {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("the module is in use")
    }
}

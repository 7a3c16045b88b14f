//! One registration of the application's memory, and the accounts that it is entered in.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use thiserror::Error;

use crate::protocol::fabric::MAX_RAILS;
use crate::protocol::fault::DeviceError;
use crate::verbs::{Registrar, Registration, Rights};

/// One for each rail.
pub type Keys = [u32; MAX_RAILS];

/// What devices may do to a range. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
    Atomic,
}

/// How a registration is charged to the locked memory that is left for transfers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Charge {
    /// It must fit. The caller can copy instead.
    Strict,
    /// It may overdraw once, since the caller cannot copy and messages can hold the rest for ever.
    Overdraft,
    /// It is not counted. A window has no fallback, so it may take whatever the kernel gives.
    Exempt,
}

#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
pub enum Refusal {
    #[error("it is more than the locked memory that is left for transfers")]
    TooLarge,
    #[error("other transfers hold the locked memory that it needs")]
    NoRoom,
    #[error(transparent)]
    Device(DeviceError),
}

impl Refusal {
    /// Whether releasing other registrations could help.
    pub fn is_shortage(self) -> bool {
        match self {
            Self::TooLarge => false,
            Self::NoRoom => true,
            Self::Device(error) => {
                matches!(error.errno, libc::ENOMEM | libc::EAGAIN | libc::ENOSPC)
            }
        }
    }
}

#[derive(Default)]
pub struct Accounts {
    pub limit_bytes: usize,
    pub charged_bytes: AtomicUsize,
    pub made: AtomicU64,
    pub open: AtomicU64,
}

/// Whole pages, registered on every rail for as long as a transfer or the cache holds this.
pub struct Entry {
    pub local_keys: Keys,
    pub remote_keys: Keys,
    /// Its parts, one for each mapping, if userfaultfd vouches for it.
    pub(super) watched: Vec<Range<usize>>,
    _registration: Registration,
    _claim: Claim,
}

struct Claim {
    accounts: Arc<Accounts>,
    bytes: usize,
}

impl Entry {
    /// # Safety
    ///
    /// Devices and peers may use `pages` as `access` allows, until the entry is dropped.
    pub(super) unsafe fn register(
        registrar: &Registrar,
        accounts: &Arc<Accounts>,
        pages: &Range<usize>,
        access: Access,
        charge: Charge,
    ) -> Result<Self, Refusal> {
        let claim = Claim::new(accounts, pages.len().saturating_mul(registrar.devices()), charge)?;
        let rights = Rights {
            remote_read: true,
            local_write: access >= Access::Write,
            remote_write: access >= Access::Write,
            remote_atomic: access == Access::Atomic,
        };
        let address = ptr::with_exposed_provenance_mut(pages.start);
        // SAFETY: by the caller's promise.
        let registration = unsafe { registrar.register(address, pages.len(), rights) };
        let registration = registration.map_err(Refusal::Device)?;
        accounts.made.fetch_add(1, Relaxed);
        Ok(Self {
            local_keys: registration.local_keys(),
            remote_keys: registration.remote_keys(),
            watched: Vec::new(),
            _registration: registration,
            _claim: claim,
        })
    }
}

impl Claim {
    fn new(accounts: &Arc<Accounts>, bytes: usize, charge: Charge) -> Result<Self, Refusal> {
        let (bytes, most_before) = match charge {
            Charge::Strict => (bytes, accounts.limit_bytes.checked_sub(bytes)),
            Charge::Overdraft => (bytes, Some(accounts.limit_bytes)),
            Charge::Exempt => (0, Some(usize::MAX)),
        };
        let most_before = most_before.ok_or(Refusal::TooLarge)?;
        let add = |before: usize| before.checked_add(bytes).filter(|_| before <= most_before);
        accounts.charged_bytes.fetch_update(Relaxed, Relaxed, add).map_err(|_| Refusal::NoRoom)?;
        accounts.open.fetch_add(1, Relaxed);
        Ok(Self { accounts: Arc::clone(accounts), bytes })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.accounts.charged_bytes.fetch_sub(self.bytes, Relaxed);
        self.accounts.open.fetch_sub(1, Relaxed);
    }
}

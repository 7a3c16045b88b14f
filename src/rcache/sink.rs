//! The word that takes the results of atomics that fetch nothing.

use std::ptr;

use super::Keys;
use crate::protocol::fault::DeviceError;
use crate::verbs::{Registrar, Registration, Rights, page_bytes};

/// Only the word is registered, and for no remote access but what iWARP needs for any result.
pub struct Sink {
    keys: Keys,
    address: usize,
    _registration: Registration,
    /// Has a whole page around the word, since a forked child may lose a registered page.
    _memory: Vec<u8>,
}

impl Sink {
    pub fn new(registrar: &Registrar) -> Result<Self, DeviceError> {
        let mut memory = vec![0; 2 * page_bytes()];
        let address = memory.as_mut_ptr().expose_provenance().next_multiple_of(page_bytes());
        let (word, rights) = (
            ptr::with_exposed_provenance_mut(address),
            Rights { local_write: true, ..Rights::default() },
        );
        // SAFETY: the word is in `memory`, which nothing reads and which outlasts the registration.
        let registration = unsafe { registrar.register(word, size_of::<u64>(), rights) }?;
        Ok(Self {
            keys: registration.local_keys(),
            address,
            _registration: registration,
            _memory: memory,
        })
    }

    pub fn word(&self) -> (*mut u8, Keys) {
        (ptr::with_exposed_provenance_mut(self.address), self.keys)
    }
}

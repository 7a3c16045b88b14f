//! Registered memory for the check's put and get.
//!
//! It has three equal parts: where the peer's put lands, the source of our put, and where our get
//! lands.

#![allow(unsafe_code)]

use std::slice;

use mca_btl_verbs::protocol::fabric::MAX_RAILS;
use mca_btl_verbs::protocol::fault::DeviceError;
use mca_btl_verbs::verbs::{Memory, Registrar, Registration, Rights, View};

pub const PARTS: usize = 3;

pub struct Window {
    // Dropped first, so that no device can reach the memory once it is freed.
    registration: Registration,
    start: *mut u8,
    pub part_bytes: usize,
    _memory: Vec<u8>,
}

impl Window {
    pub fn new(registrar: &Registrar, source: &[u8]) -> Result<Self, DeviceError> {
        let blank = vec![0; source.len()];
        let mut memory = [&blank, source, &blank].concat();
        let start = memory.as_mut_ptr();
        let rights = Rights {
            local_write: true,
            remote_read: true,
            remote_write: true,
            remote_atomic: false,
        };
        // SAFETY: the memory outlives the registration, and is reached only through `start`.
        let registration = unsafe { registrar.register(start, memory.len(), rights) }?;
        Ok(Self { registration, start, part_bytes: source.len(), _memory: memory })
    }

    /// The address and keys of the part that the peer may use.
    pub fn offer(&self) -> (u64, [u32; MAX_RAILS]) {
        (self.start as u64, self.registration.remote_keys())
    }

    pub fn put_source(&self) -> Memory {
        self.part(1)
    }

    pub fn get_target(&self) -> Memory {
        self.part(2)
    }

    fn part(&self, index: usize) -> Memory {
        let address = self.start.wrapping_add(index * self.part_bytes);
        // SAFETY: the part is registered, and the session drops its transport before its window.
        unsafe { Memory::new(address, self.part_bytes, self.registration.local_keys()) }
    }

    /// What a get that has completed brought back.
    pub fn fetched(&self) -> Vec<u8> {
        let address = self.start.wrapping_add(2 * self.part_bytes);
        // SAFETY: the part lies within the memory, and no request to it is in flight.
        unsafe { copy(View { address, bytes: self.part_bytes }) }
    }
}

/// # Safety
///
/// The view is readable, and no device is writing it.
pub unsafe fn copy(view: View) -> Vec<u8> {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(view.address, view.bytes) }.to_vec()
}

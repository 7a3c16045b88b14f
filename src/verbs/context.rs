//! A device's context: one of our own, or the one that librdmacm has.
//!
//! librdmacm opens a device as soon as an address is bound on it, and some devices have only so
//! many contexts for all the ranks of a host. So a rail that uses rdma_cm borrows that one.

use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rdma_sys::*;

use super::rdmacm::SocketAddress;
use super::sys::{check, created};
use crate::protocol::fault::DeviceError;

/// The addresses of the contexts that are borrowed. A context's events can have only one reader.
fn borrowed() -> MutexGuard<'static, Vec<usize>> {
    static BORROWED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    BORROWED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A bound identifier, for whose lifetime librdmacm keeps its device open.
struct Binding(*mut rdma_cm_id);

impl Drop for Binding {
    fn drop(&mut self) {
        // SAFETY: the identifier is ours, and none of its events was ever taken.
        unsafe { rdma_destroy_id(self.0) };
    }
}

pub struct Context {
    raw: *mut ibv_context,
    /// `None` for a context of our own.
    binding: Option<Binding>,
}

impl Context {
    /// # Safety
    ///
    /// `device` is in a live list.
    pub unsafe fn open(device: *mut ibv_device) -> Result<Self, DeviceError> {
        // SAFETY: the caller's promise.
        let raw = created("ibv_open_device", unsafe { ibv_open_device(device) })?;
        Ok(Self { raw, binding: None })
    }

    /// librdmacm's context for whichever device has a local address, unless it is already borrowed.
    pub fn borrow(mut address: SocketAddress) -> Result<Option<Self>, DeviceError> {
        let (mut id, space) = (ptr::null_mut(), rdma_port_space::RDMA_PS_TCP);
        // SAFETY: with no channel given the identifier makes its own, and the address is whole.
        let (binding, raw) = unsafe {
            check(
                "rdma_create_id",
                rdma_create_id(ptr::null_mut(), &mut id, ptr::null_mut(), space),
            )?;
            let binding = Binding(id);
            check("rdma_bind_addr", rdma_bind_addr(id, address.as_mut_ptr()))?;
            (binding, (*id).verbs)
        };
        let mut borrowed = borrowed();
        if raw.is_null() || borrowed.contains(&raw.addr()) {
            return Ok(None);
        }
        borrowed.push(raw.addr());
        Ok(Some(Self { raw, binding: Some(binding) }))
    }

    pub fn raw(&self) -> *mut ibv_context {
        self.raw
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.binding.is_some() {
            let mut borrowed = borrowed();
            borrowed.retain(|&address| address != self.raw.addr());
            // So that a leak checker finds nothing of ours.
            borrowed.shrink_to_fit();
        } else {
            // SAFETY: everything made from the context kept its `Device` alive, and is gone.
            unsafe { ibv_close_device(self.raw) };
        }
    }
}

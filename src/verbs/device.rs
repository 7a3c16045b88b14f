//! The host's RDMA devices, each opened with one protection domain.

use std::ffi::{CStr, c_char, c_void};
use std::fs::File;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rdma_sys::*;

use super::context::Context;
use super::rdmacm::SocketAddress;
use super::sys::{check, created};
use crate::protocol::fabric::MAX_RAILS;
use crate::protocol::fault::DeviceError;

/// The devices that libibverbs can drive. Those that were opened outlive the list.
pub struct DeviceList {
    raw: *mut *mut ibv_device,
    count: usize,
}

impl DeviceList {
    /// `None` on a host whose kernel has no RDMA support.
    pub fn get() -> Option<Self> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        let raw = unsafe { ibv_get_device_list(&mut count) };
        (!raw.is_null()).then(|| Self { raw, count: count as usize })
    }

    pub fn iter(&self) -> impl Iterator<Item = Listed<'_>> {
        // SAFETY: the list holds `count` devices, which last until it is freed.
        (0..self.count).map(|index| Listed(unsafe { &**self.raw.add(index) }))
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and no `Listed` outlives it.
        unsafe { ibv_free_device_list(self.raw) };
    }
}

/// A device that is not yet open.
#[derive(Clone, Copy)]
pub struct Listed<'a>(&'a ibv_device);

impl Listed<'_> {
    pub fn name(&self) -> String {
        text(&self.0.name)
    }

    /// Whether the device has reliable connected queue pairs, unlike EFA and usNIC.
    pub fn is_reliable(&self) -> bool {
        use ibv_transport_type::{IBV_TRANSPORT_IB, IBV_TRANSPORT_IWARP};
        matches!(self.0.transport_type, IBV_TRANSPORT_IB | IBV_TRANSPORT_IWARP)
    }

    pub fn open(&self) -> Result<Arc<Device>, DeviceError> {
        // SAFETY: the device is in a live list.
        self.open_in(unsafe { Context::open(ptr::from_ref(self.0).cast_mut()) }?)
    }

    /// Uses the context that librdmacm has for one of the device's addresses, if that can be had.
    pub fn open_with_rdmacm(&self, address: SocketAddress) -> Result<Arc<Device>, DeviceError> {
        // SAFETY: the context is open.
        let is_ours = |context: &Context| unsafe { device_name(context.raw()) } == self.name();
        match Context::borrow(address)?.filter(is_ours) {
            Some(context) => self.open_in(context),
            None => self.open(),
        }
    }

    fn open_in(&self, context: Context) -> Result<Arc<Device>, DeviceError> {
        let raw = context.raw();
        let mut limits = MaybeUninit::zeroed();
        // SAFETY: the context is open, and `limits` is writable.
        check("ibv_query_device", unsafe { ibv_query_device(raw, limits.as_mut_ptr()) })?;
        Ok(Arc::new(Device {
            name: self.name(),
            file_name: text(&self.0.dev_name),
            sysfs: text(&self.0.ibdev_path).into(),
            iwarp: self.0.transport_type == ibv_transport_type::IBV_TRANSPORT_IWARP,
            // SAFETY: the structure holds only numbers.
            limits: unsafe { limits.assume_init() },
            // SAFETY: the context is open.
            domain: created("ibv_alloc_pd", unsafe { ibv_alloc_pd(raw) })?,
            context,
            is_lost: false.into(),
            is_closed: false.into(),
        }))
    }
}

/// # Safety
///
/// `context` is open.
unsafe fn device_name(context: *mut ibv_context) -> String {
    // SAFETY: an open context keeps its device alive.
    text(unsafe { &(*(*context).device).name })
}

fn text(field: &[c_char]) -> String {
    let bytes: Vec<u8> = field.iter().map(|byte| byte.to_ne_bytes()[0]).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
}

pub struct Device {
    pub name: String,
    /// Such as `uverbs0`.
    pub file_name: String,
    pub sysfs: PathBuf,
    pub iwarp: bool,
    pub limits: ibv_device_attr,
    domain: *mut ibv_pd,
    context: Context,
    is_lost: AtomicBool,
    is_closed: AtomicBool,
}

// SAFETY: libibverbs is thread safe, and these pointers never change.
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

impl Device {
    pub fn context(&self) -> *mut ibv_context {
        self.context.raw()
    }

    pub fn domain(&self) -> *mut ibv_pd {
        self.domain
    }

    pub fn note_loss(&self) {
        self.is_lost.store(true, Relaxed);
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Relaxed)
    }

    /// Lets the kernel free all that the process has on a device that is lost, and has no queue left.
    ///
    /// Open MPI still holds registrations, and librdmacm its context. So the context stays, and its
    /// descriptors are pointed at a file that refuses every command.
    pub fn close(&self) {
        let Ok(nothing) = File::open("/dev/null") else { return };
        self.is_closed.store(true, Relaxed);
        // SAFETY: the context is open, and its descriptors stay open, so no other file gets their numbers.
        unsafe {
            for fd in [(*self.context()).async_fd, (*self.context()).cmd_fd] {
                libc::dup3(nothing.as_raw_fd(), fd, libc::O_CLOEXEC);
            }
        }
    }

    /// Whether a registration failed because the device has gone, so that no queue pair can want it.
    pub fn has_gone(&self, error: DeviceError) -> bool {
        let is_refused = self.is_lost() && matches!(error.errno, libc::EIO | libc::ENODEV);
        is_refused || self.is_closed.load(Relaxed)
    }

    pub fn has_atomics(&self) -> bool {
        self.limits.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE
    }

    /// What a rail's queues carry as their context. No other library's queue has such a value,
    /// since it points into our protection domain.
    pub fn queue_context(&self, rail: usize) -> *mut c_void {
        self.domain.wrapping_byte_add(rail).cast()
    }

    /// The rail of the queue that carries this, if the queue is ours.
    pub fn rail_of(&self, queue_context: *mut c_void) -> Option<usize> {
        queue_context.addr().checked_sub(self.domain.addr()).filter(|&rail| rail < MAX_RAILS)
    }

    /// Readable when the device has an asynchronous event.
    pub fn event_fd(&self) -> RawFd {
        // SAFETY: the context is open.
        unsafe { (*self.context()).async_fd }
    }

    /// Whether `context`, which librdmacm opened, belongs to this device.
    ///
    /// # Safety
    ///
    /// `context` is null or open.
    pub unsafe fn is(&self, context: *mut ibv_context) -> bool {
        // SAFETY: the caller's promise.
        !context.is_null() && unsafe { device_name(context) } == self.name
    }

    pub fn query_port(&self, number: u8) -> Result<ibv_port_attr, DeviceError> {
        // SAFETY: the structure holds only numbers.
        let mut port: ibv_port_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and the call fills a prefix of `port`.
        let status = unsafe { ibv_query_port(self.context(), number, (&raw mut port).cast()) };
        check("ibv_query_port", status).map(|()| port)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: everything made in the domain kept this `Device` alive, and is gone.
        unsafe { ibv_dealloc_pd(self.domain) };
    }
}

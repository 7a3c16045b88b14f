//! Completion channels and asynchronous events.
//!
//! Each source of events is a semaphore eventfd, whose count always equals the events queued for
//! it, so that a program can sleep in `poll` on it.

use std::collections::{HashMap, VecDeque};
use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::RawFd;
use std::time::Duration;
use std::{io, thread};

use device_model::{CqId, Event, QpId, SrqId};
use rdma_sys::ibv_event_type::{self, *};
use rdma_sys::{ibv_async_event, ibv_comp_channel, ibv_context, ibv_cq};

use crate::adapter::{Locked, lock};
use crate::{Errno, allocate, pointer_or_null, release, zero_or_minus_one};

/// Something that events are about.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Subject {
    Cq(CqId),
    Qp(QpId),
    Srq(SrqId),
}

struct Listener {
    /// The address of the subject's C structure.
    object: usize,
    async_fd: RawFd,
    channel_fd: Option<RawFd>,
}

struct Pending {
    fd: RawFd,
    object: usize,
    /// `None` for a completion.
    kind: Option<ibv_event_type>,
}

#[derive(Default)]
pub struct Events {
    listeners: HashMap<Subject, Listener>,
    pending: VecDeque<Pending>,
    /// By object: events taken and not yet acknowledged.
    unacknowledged: HashMap<usize, u32>,
}

fn last_errno() -> Errno {
    io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)
}

pub fn create_event_fd() -> Result<RawFd, Errno> {
    // SAFETY: `eventfd` has no preconditions.
    let fd = unsafe { libc::eventfd(0, libc::EFD_SEMAPHORE | libc::EFD_CLOEXEC) };
    if fd < 0 { Err(last_errno()) } else { Ok(fd) }
}

impl Events {
    pub fn listen<T>(
        &mut self,
        subject: Subject,
        object: *mut T,
        async_fd: RawFd,
        channel_fd: Option<RawFd>,
    ) {
        self.listeners.insert(subject, Listener { object: object as usize, async_fd, channel_fd });
    }

    #[cold]
    pub fn raise(&mut self, event: Event) {
        let (subject, kind) = match event {
            Event::Completion(cq) => (Subject::Cq(cq), None),
            Event::CqError(cq) => (Subject::Cq(cq), Some(IBV_EVENT_CQ_ERR)),
            Event::QpFatal(qp) => (Subject::Qp(qp), Some(IBV_EVENT_QP_FATAL)),
            Event::QpAccessError(qp) => (Subject::Qp(qp), Some(IBV_EVENT_QP_ACCESS_ERR)),
            Event::LastWqeReached(qp) => (Subject::Qp(qp), Some(IBV_EVENT_QP_LAST_WQE_REACHED)),
            Event::SrqLimitReached(srq) => (Subject::Srq(srq), Some(IBV_EVENT_SRQ_LIMIT_REACHED)),
        };
        let Some(listener) = self.listeners.get(&subject) else { return };
        if let Some(fd) = if kind.is_some() { Some(listener.async_fd) } else { listener.channel_fd }
        {
            self.pending.push_back(Pending { fd, object: listener.object, kind });
            // SAFETY: a context or channel outlives the objects that report to it.
            unsafe { libc::eventfd_write(fd, 1) };
        }
    }

    fn remove_first(&mut self, matches: impl Fn(&Pending) -> bool) -> Option<Pending> {
        let event = self.pending.remove(self.pending.iter().position(matches)?)?;
        // SAFETY: the descriptor is open, and counts this event, so the read cannot block.
        unsafe { libc::eventfd_read(event.fd, &mut 0) };
        Some(event)
    }

    /// Forgets a context's descriptor, whose number may be reused while leaked objects live on.
    pub fn close(&mut self, async_fd: RawFd) {
        self.listeners.retain(|_, listener| listener.async_fd != async_fd);
        self.pending.retain(|event| event.fd != async_fd);
    }

    fn acknowledge(&mut self, object: usize, count: u32) {
        if let Some(left) = self.unacknowledged.get_mut(&object) {
            *left = left.saturating_sub(count);
        }
    }
}

/// Ends the events of a destroyed subject. Like libibverbs, it waits until those already taken
/// are acknowledged, since another thread may be reading the object.
pub fn retire(mut adapter: Locked, subject: Subject) {
    let Some(Listener { object, .. }) = adapter.events.listeners.remove(&subject) else { return };
    while adapter.events.remove_first(|event| event.object == object).is_some() {}
    while adapter.events.unacknowledged.get(&object).is_some_and(|&left| left > 0) {
        drop(adapter);
        thread::sleep(Duration::from_millis(1));
        adapter = lock();
    }
    adapter.events.unacknowledged.remove(&object);
}

/// Takes the next event of `fd`, and waits for one unless the program made `fd` nonblocking.
fn take(fd: RawFd) -> Result<Pending, Errno> {
    loop {
        let mut adapter = lock();
        if let Some(event) = adapter.events.remove_first(|event| event.fd == fd) {
            *adapter.events.unacknowledged.entry(event.object).or_default() += 1;
            return Ok(event);
        }
        drop(adapter);
        // SAFETY: `F_GETFL` takes no argument.
        if unsafe { libc::fcntl(fd, libc::F_GETFL) } & libc::O_NONBLOCK != 0 {
            return Err(libc::EAGAIN);
        }
        // SAFETY: one valid `pollfd`. A signal only makes it look again.
        unsafe { libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, -1) };
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    pointer_or_null(
        create_event_fd().map(|fd| allocate(ibv_comp_channel { context, fd, refcnt: 0 })),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the crate's contract.
    let fd = unsafe { (*channel).fd };
    if lock().events.listeners.values().any(|listener| listener.channel_fd == Some(fd)) {
        return libc::EBUSY;
    }
    // SAFETY: the channel owns the descriptor, and nothing reports to it any more.
    unsafe {
        libc::close(fd);
        release(channel)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_cq_event(
    channel: &ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    zero_or_minus_one(take(channel.fd).map(|event| {
        let object = event.object as *mut ibv_cq;
        // SAFETY: the crate's contract; the queue lives until the event is acknowledged.
        unsafe { (*cq, *cq_context) = (object, (*object).cq_context) };
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, count: c_uint) {
    lock().events.acknowledge(cq as usize, count);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_async_event(
    context: &ibv_context,
    out: *mut ibv_async_event,
) -> c_int {
    zero_or_minus_one(take(context.async_fd).map(|event| {
        let event_type = event.kind.expect("completions go to channels");
        // Every member of the union that we use is a pointer.
        let element = rdma_sys::ibv_async_event_element_t { cq: event.object as *mut ibv_cq };
        // SAFETY: the crate's contract.
        unsafe { out.write(ibv_async_event { element, event_type }) };
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    // SAFETY: `ibv_get_async_event` stored a pointer there.
    lock().events.acknowledge(unsafe { event.element.cq } as usize, 1);
}

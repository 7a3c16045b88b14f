//! The one place to sleep: an epoll set of every event descriptor, and a way to be woken.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::protocol::fabric::MAX_RAILS;
use crate::protocol::fault::DeviceError;

/// Three for each rail, two for rdma_cm, one for uevents, and the one for waking.
const MAX_SOURCES: usize = 3 * MAX_RAILS + 4;

const WAKE: u64 = u64::MAX;

/// Sleeps until the fabric may have an event. It needs no access to the fabric itself.
#[derive(Clone)]
pub struct Waiter(Arc<Descriptors>);

struct Descriptors {
    epoll: Epoll,
    wake: EventFd,
}

/// A watched descriptor that has something to say.
#[derive(Clone, Copy)]
pub(super) struct Ready {
    pub token: u64,
    /// It will never be readable again, and will be reported for as long as it is watched.
    pub closed: bool,
}

fn failed(call: &'static str) -> impl Fn(Errno) -> DeviceError {
    move |errno| DeviceError { call, errno: errno as i32 }
}

fn borrow<'a>(fd: RawFd) -> BorrowedFd<'a> {
    // SAFETY: each caller's descriptor is open during its call, and nothing keeps the result.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

impl Waiter {
    pub(super) fn new() -> Result<Self, DeviceError> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed("epoll_create1"))?;
        let wake = EventFd::from_flags(EfdFlags::EFD_CLOEXEC).map_err(failed("eventfd"))?;
        let waiter = Self(Arc::new(Descriptors { epoll, wake }));
        waiter.watch(waiter.0.wake.as_raw_fd(), WAKE).map(|()| waiter)
    }

    /// Sleeps until an event comes, [`wake`](Self::wake) is called, or the time is up. True if
    /// `next_event` may have something.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        let rounded_up = |limit: Duration| limit.as_nanos().div_ceil(1_000_000).try_into();
        let limit = limit.map_or(Ok(EpollTimeout::NONE), rounded_up);
        let mut has_events = false;
        for ready in self.select(limit.unwrap_or(EpollTimeout::MAX)) {
            match ready.token {
                WAKE => _ = self.0.wake.read(),
                _ => has_events = true,
            }
        }
        has_events
    }

    /// Ends the current wait, or else the next.
    pub fn wake(&self) {
        _ = self.0.wake.write(1);
    }

    /// Adds a descriptor until it is closed, and makes it non-blocking and close-on-exec.
    pub(super) fn watch(&self, fd: RawFd, token: u64) -> Result<(), DeviceError> {
        let control = |command| fcntl(borrow(fd), command).map_err(failed("fcntl"));
        let flags = OFlag::from_bits_retain(control(FcntlArg::F_GETFL)?);
        control(FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
        control(FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        self.0
            .epoll
            .add(borrow(fd), EpollEvent::new(EpollFlags::EPOLLIN, token))
            .map_err(failed("epoll_ctl"))
    }

    pub(super) fn unwatch(&self, fd: RawFd) {
        _ = self.0.epoll.delete(borrow(fd));
    }

    /// What is ready now. A pending wake is left for the sleeper.
    pub(super) fn ready(&self) -> impl Iterator<Item = Ready> + use<> {
        self.select(EpollTimeout::ZERO).filter(|ready| ready.token != WAKE)
    }

    fn select(&self, limit: EpollTimeout) -> impl Iterator<Item = Ready> + use<> {
        let mut events = [EpollEvent::empty(); MAX_SOURCES];
        // A signal handler ends the wait with nothing to report.
        let count = self.0.epoll.wait(&mut events, limit).unwrap_or(0);
        events.into_iter().take(count).map(|event| Ready {
            token: event.data(),
            closed: !event.events().contains(EpollFlags::EPOLLIN),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, Write};

    use super::*;

    #[test]
    fn a_wake_ends_one_wait_even_if_it_comes_first() {
        let waiter = Waiter::new().unwrap();
        waiter.wake();
        assert_eq!(waiter.ready().count(), 0);
        assert_eq!(waiter.select(EpollTimeout::ZERO).count(), 1);
        assert!(!waiter.wait(None));
        assert_eq!(waiter.select(EpollTimeout::ZERO).count(), 0);
    }

    #[test]
    fn a_descriptor_is_reported_while_it_is_readable_and_watched() {
        let waiter = Waiter::new().unwrap();
        let (reader, mut writer) = io::pipe().unwrap();
        waiter.watch(reader.as_raw_fd(), 7).unwrap();
        assert!(!waiter.wait(Some(Duration::ZERO)));
        writer.write_all(b"x").unwrap();
        assert!(waiter.wait(None));
        assert_eq!(waiter.ready().map(|ready| ready.token).collect::<Vec<_>>(), [7]);
        waiter.unwatch(reader.as_raw_fd());
        assert!(!waiter.wait(Some(Duration::ZERO)));
    }
}

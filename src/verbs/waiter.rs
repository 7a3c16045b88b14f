//! The one place to sleep: an epoll set of every event descriptor, and a way to be woken.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::sys::{check, last_error};
use crate::protocol::fabric::MAX_RAILS;
use crate::protocol::fault::DeviceError;

/// Three for each rail, two for rdma_cm, one for uevents, and the one for waking.
const MAX_SOURCES: usize = 3 * MAX_RAILS + 4;

const WAKE: u64 = u64::MAX;

/// Sleeps until the fabric may have an event. It needs no access to the fabric itself.
#[derive(Clone)]
pub struct Waiter(Arc<Descriptors>);

struct Descriptors {
    epoll: OwnedFd,
    wake: OwnedFd,
}

/// A watched descriptor that has something to say.
#[derive(Clone, Copy)]
pub(super) struct Ready {
    pub token: u64,
    /// It will never be readable again, and will be reported for as long as it is watched.
    pub closed: bool,
}

impl Waiter {
    pub(super) fn new() -> Result<Self, DeviceError> {
        let own = |call, fd| match fd {
            -1 => Err(last_error(call)),
            // SAFETY: the descriptor was just made, and nothing else has it.
            _ => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        };
        // SAFETY: the call takes no pointer.
        let epoll = own("epoll_create1", unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) })?;
        // SAFETY: the call takes no pointer.
        let wake = own("eventfd", unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) })?;
        let waiter = Self(Arc::new(Descriptors { epoll, wake }));
        waiter.watch(waiter.0.wake.as_raw_fd(), WAKE).map(|()| waiter)
    }

    /// Sleeps until an event comes, [`wake`](Self::wake) is called, or the time is up. True if
    /// `next_event` may have something.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        let rounded_up = |limit: Duration| limit.as_nanos().div_ceil(1_000_000);
        let limit_ms = limit.map_or(-1, |limit| rounded_up(limit).try_into().unwrap_or(i32::MAX));
        let mut has_events = false;
        for ready in self.select(limit_ms) {
            if ready.token == WAKE {
                // SAFETY: the descriptor is ours, and the count is writable.
                unsafe { libc::eventfd_read(self.0.wake.as_raw_fd(), &mut 0) };
            } else {
                has_events = true;
            }
        }
        has_events
    }

    /// Ends the current wait, or else the next.
    pub fn wake(&self) {
        // SAFETY: the descriptor is ours.
        unsafe { libc::eventfd_write(self.0.wake.as_raw_fd(), 1) };
    }

    /// Adds a descriptor until it is closed, and makes it non-blocking and close-on-exec.
    pub(super) fn watch(&self, fd: RawFd, token: u64) -> Result<(), DeviceError> {
        let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: token };
        // SAFETY: these calls change only flags and the set, and `event` is readable.
        unsafe {
            let flags = libc::fcntl(fd, libc::F_GETFL) | libc::O_NONBLOCK;
            check("fcntl", libc::fcntl(fd, libc::F_SETFL, flags))?;
            check("fcntl", libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC))?;
            let epoll = self.0.epoll.as_raw_fd();
            check("epoll_ctl", libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, fd, &mut event))
        }
    }

    pub(super) fn unwatch(&self, fd: RawFd) {
        let epoll = self.0.epoll.as_raw_fd();
        // SAFETY: removal takes no event.
        unsafe { libc::epoll_ctl(epoll, libc::EPOLL_CTL_DEL, fd, ptr::null_mut()) };
    }

    /// What is ready now. A pending wake is left for the sleeper.
    pub(super) fn ready(&self) -> impl Iterator<Item = Ready> + use<> {
        self.select(0).filter(|ready| ready.token != WAKE)
    }

    fn select(&self, limit_ms: i32) -> impl Iterator<Item = Ready> + use<> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; MAX_SOURCES];
        let epoll = self.0.epoll.as_raw_fd();
        // SAFETY: the array has that much room.
        let count =
            unsafe { libc::epoll_wait(epoll, events.as_mut_ptr(), MAX_SOURCES as i32, limit_ms) };
        // A signal handler ends the wait with nothing to report.
        events.into_iter().take(count.try_into().unwrap_or(0)).map(|event| Ready {
            token: event.u64,
            closed: event.events & libc::EPOLLIN as u32 == 0,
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
        assert_eq!(waiter.select(0).count(), 1);
        assert!(!waiter.wait(None));
        assert_eq!(waiter.select(0).count(), 0);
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

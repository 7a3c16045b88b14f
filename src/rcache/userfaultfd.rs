//! The kernel's news of unmapped, moved and discarded pages.
//!
//! A mapping is registered for write protection and never protected, so it brings events and no
//! faults. Calls go straight to the kernel, since a preloaded library's wrappers may allocate.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::{env, io, mem, ptr};

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER};
use thiserror::Error;

use crate::verbs::page_bytes;

/// Why this process cannot watch its memory.
#[derive(Debug, Error)]
pub enum Unavailable {
    #[error("userfaultfd is refused ({0}), as by a container's seccomp profile or an old kernel")]
    Refused(io::Error),
    #[error("this kernel's userfaultfd cannot watch anonymous memory")]
    Incomplete,
    #[error("Valgrind runs one thread at a time, so none could read userfaultfd's events")]
    Valgrind,
    #[error("the thread that reads userfaultfd's events cannot start: {0}")]
    NoThread(io::Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The range lies within one registered mapping, and every change so far has been read.
    Registered,
    NotRegistered,
    /// Some thread has changed a registered mapping, and has yet to return from that call.
    Changing,
}

pub struct Userfaultfd(OwnedFd);

impl Userfaultfd {
    /// Opens it, and tries it on a page, since no feature bit promises all that is used here.
    pub fn open() -> Result<Self, Unavailable> {
        if env::var("LD_PRELOAD").is_ok_and(|list| list.contains("vgpreload_core")) {
            return Err(Unavailable::Valgrind);
        }
        let events =
            UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_EVENT_REMOVE;
        // The trial asks for no events, so that its page can go with nobody there to read them.
        if !Self::with_features(0).map_err(Unavailable::Refused)?.passes_trial() {
            return Err(Unavailable::Incomplete);
        }
        Self::with_features(events).map_err(Unavailable::Refused)
    }

    fn with_features(features: u32) -> io::Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | UFFD_USER_MODE_ONLY as i32;
        // SAFETY: the call takes no pointer.
        let this = match unsafe { libc::syscall(libc::SYS_userfaultfd, flags) } {
            -1 => return Err(io::Error::last_os_error()),
            // SAFETY: the descriptor was just made, and nothing else has it.
            fd => Self(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }),
        };
        let mut api = uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 };
        // SAFETY: that is the request's structure.
        unsafe { this.ioctl(UFFDIO_API, &mut api) }.map(|()| this)
    }

    fn passes_trial(&self) -> bool {
        let (protection, flags) = (libc::PROT_READ, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping disturbs nothing.
        let page = unsafe { libc::mmap(ptr::null_mut(), page_bytes(), protection, flags, -1, 0) };
        if page == libc::MAP_FAILED {
            return false;
        }
        let range = page.addr()..page.addr() + page_bytes();
        let passes = self.state(&range) == State::NotRegistered
            && self.register(&range).is_ok()
            && self.state(&range) == State::Registered;
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(page, page_bytes()) };
        passes
    }

    /// # Safety
    ///
    /// `argument` is the structure that `request` takes.
    unsafe fn ioctl<T>(&self, request: u32, argument: &mut T) -> io::Result<()> {
        // SAFETY: the descriptor is open, and the caller vouches for the rest.
        match unsafe {
            libc::syscall(libc::SYS_ioctl, self.as_raw_fd(), request, &raw mut *argument)
        } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    pub fn register(&self, range: &Range<usize>) -> io::Result<()> {
        let mut request =
            uffdio_register { range: raw(range), mode: UFFDIO_REGISTER_MODE_WP.into(), ioctls: 0 };
        // SAFETY: that is the request's structure.
        unsafe { self.ioctl(UFFDIO_REGISTER, &mut request) }
    }

    /// `UFFDIO_CONTINUE` has nothing to do for private memory, and the reason that it gives for
    /// failing is the answer.
    pub fn state(&self, range: &Range<usize>) -> State {
        let mut request = uffdio_continue { range: raw(range), mode: 0, mapped: 0 };
        // SAFETY: that is the request's structure.
        let outcome = unsafe { self.ioctl(UFFDIO_CONTINUE, &mut request) };
        match outcome.map_err(|error| error.raw_os_error()) {
            // The last two are what huge pages give.
            Err(Some(libc::EINVAL | libc::EEXIST | libc::EFAULT)) => State::Registered,
            Err(Some(libc::EAGAIN)) => State::Changing,
            _ => State::NotRegistered,
        }
    }

    /// Reads the events that are waiting, which lets the threads that caused them go on.
    pub fn read(&self, mut changed: impl FnMut(Range<usize>)) {
        // SAFETY: a message holds only numbers.
        let mut messages: [uffd_msg; 16] = unsafe { mem::zeroed() };
        let (fd, room) = (self.as_raw_fd(), size_of_val(&messages));
        // SAFETY: the descriptor is open and does not block, and the array has that much room.
        let bytes = unsafe { libc::syscall(libc::SYS_read, fd, messages.as_mut_ptr(), room) };
        let mut report = |start: u64, end: u64| changed(start as usize..end as usize);
        for message in &messages[..bytes.max(0) as usize / size_of::<uffd_msg>()] {
            // SAFETY: every member of the union holds only numbers.
            let (removed, moved) = unsafe { (message.arg.remove, message.arg.remap) };
            if u32::from(message.event) == UFFD_EVENT_REMAP {
                report(moved.from, moved.from + moved.len);
                report(moved.to, moved.to + moved.len);
            } else {
                report(removed.start, removed.end);
            }
        }
    }
}

impl AsRawFd for Userfaultfd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

fn raw(range: &Range<usize>) -> uffdio_range {
    uffdio_range { start: range.start as u64, len: range.len() as u64 }
}

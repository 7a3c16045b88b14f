//! The thread that reads userfaultfd's events.
//!
//! A thread that unmaps watched memory sleeps until its event is read, perhaps with the allocator's
//! locks held. So this thread never allocates or frees, and takes no lock but that of [`Changes`].

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::{ptr, thread};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::changes::Changes;
use super::userfaultfd::{State, Unavailable, Userfaultfd};
use crate::thread::Thread;

/// How long events gather before the cache is asked to unpin what they name.
const GATHERING: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// Waiting any longer for a change to end would cost more than registering again.
const MAX_YIELDS: usize = 100;

/// The userfaultfd, for a forked child to close. While any copy is open the kernel goes on waiting
/// for a reader.
static INHERITED_FD: AtomicI32 = AtomicI32::new(-1);

/// At most one exists at a time. The fields drop in order: the thread is left with the only handle
/// on the userfaultfd, is told to stop, and closes it before it ends.
pub struct Monitor {
    userfaultfd: Arc<Userfaultfd>,
    _stop: Stop,
    _thread: Thread,
}

/// An eventfd that is written to when this is dropped.
struct Stop(Arc<EventFd>);

impl Drop for Stop {
    fn drop(&mut self) {
        _ = self.0.write(1);
    }
}

impl Monitor {
    /// `notify` is called on the monitor's thread, a little after `changes` has grown.
    pub fn start(
        changes: &'static Changes,
        notify: impl Fn() + Send + 'static,
    ) -> Result<Self, Unavailable> {
        let userfaultfd = Arc::new(Userfaultfd::open()?);
        let stop = EventFd::from_flags(EfdFlags::EFD_CLOEXEC);
        let stop = Arc::new(stop.map_err(|errno| Unavailable::NoThread(errno.into()))?);
        let (own_userfaultfd, own_stop) = (Arc::clone(&userfaultfd), Arc::clone(&stop));
        let thread = Thread::spawn(c"btl_verbs_uffd", move || {
            run(&own_userfaultfd, &own_stop, changes, &notify);
            INHERITED_FD.store(-1, Relaxed);
            drop(own_userfaultfd);
        });
        let thread = thread.map_err(Unavailable::NoThread)?;
        close_in_children(&userfaultfd);
        Ok(Self { userfaultfd, _stop: Stop(stop), _thread: thread })
    }

    /// Takes a whole mapping, since watching a part would split it, and `mremap` refuses a range
    /// that spans two.
    pub fn watch(&self, mapping: &Range<usize>) -> bool {
        self.userfaultfd.register(mapping).is_ok()
    }

    /// Whether a range lies within one watched mapping, with all its changes in the log.
    ///
    /// The log alone is not proof. `munmap` frees an address before it raises its event, so another
    /// thread can map it again and use it first; and `shmat` replaces a mapping with no event.
    pub fn is_watching(&self, range: &Range<usize>) -> bool {
        for _ in 0..MAX_YIELDS {
            match self.userfaultfd.state(range) {
                State::Changing => thread::yield_now(),
                state => return state == State::Registered,
            }
        }
        false
    }
}

fn run(userfaultfd: &Userfaultfd, stop: &EventFd, changes: &Changes, notify: &impl Fn()) {
    let readable = |fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let mut fds = [userfaultfd.as_raw_fd(), stop.as_raw_fd()].map(readable);
    // The kernel counts this down.
    let mut notify_in: Option<libc::timespec> = None;
    loop {
        let limit = notify_in.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
        let (count, no_mask) = (fds.len(), ptr::null::<libc::sigset_t>());
        // SAFETY: the array is that long, and the limit is null or writable.
        let ready =
            unsafe { libc::syscall(libc::SYS_ppoll, fds.as_mut_ptr(), count, limit, no_mask, 0) };
        if fds[1].revents != 0 {
            return;
        }
        // Reading lets the other thread go on, so the lock is taken first.
        let mut log = changes.lock();
        userfaultfd.read(|range| log.push(range));
        let is_due = ready == 0 || log.is_half_full();
        drop(log);
        notify_in = (!is_due).then(|| notify_in.unwrap_or(GATHERING));
        if is_due {
            notify();
        }
    }
}

fn close_in_children(userfaultfd: &Userfaultfd) {
    extern "C" fn close() {
        // SAFETY: a child never uses the monitor, and closing -1 does nothing.
        unsafe { libc::close(INHERITED_FD.swap(-1, Relaxed)) };
    }
    static HANDLER: Once = Once::new();
    INHERITED_FD.store(userfaultfd.as_raw_fd(), Relaxed);
    // SAFETY: the plug-in is never unloaded, and `close` is safe in a child.
    HANDLER.call_once(|| unsafe { _ = libc::pthread_atfork(None, None, Some(close)) });
}

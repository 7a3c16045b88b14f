//! Soft-iWARP writes to its TCP socket in the thread that posts. If the peer has just reset that, the
//! thread gets `SIGPIPE`, which would end a job that could have reconnected.

use std::{mem::MaybeUninit, ptr};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow, Signal::SIGPIPE};

/// Discards a `SIGPIPE` that `call` raises. The program's own handler, mask and pending signal stay,
/// and so does `errno`.
pub fn without_sigpipe<T>(call: impl FnOnce() -> T) -> T {
    let only = SigSet::from(SIGPIPE);
    let before = only.thread_swap_mask(SigmaskHow::SIG_BLOCK).expect("the set is valid");
    let was_pending = before.contains(SIGPIPE) && is_pending();
    let (result, errno) = (call(), Errno::last_raw());
    if !was_pending {
        let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the set and the time are live, and no details are asked for.
        unsafe { libc::sigtimedwait(only.as_ref(), ptr::null_mut(), &at_once) };
    }
    before.thread_set_mask().expect("the mask was in force before");
    Errno::set_raw(errno);
    result
}

fn is_pending() -> bool {
    let mut pending = MaybeUninit::zeroed();
    // SAFETY: zeroes are an empty set, which the first call fills.
    unsafe {
        libc::sigpending(pending.as_mut_ptr());
        libc::sigismember(pending.as_ptr(), libc::SIGPIPE) == 1
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use nix::sys::signal::{SigHandler, signal};

    use super::*;

    fn write_to_closed_pipe() {
        let (_, mut writer) = std::io::pipe().unwrap();
        writer.write(b"x").unwrap_err();
    }

    #[test]
    fn only_the_signal_of_the_call_is_discarded() {
        static CAUGHT: AtomicUsize = AtomicUsize::new(0);
        extern "C" fn count(_: i32) {
            CAUGHT.fetch_add(1, Relaxed);
        }
        // SAFETY: the handler only adds to an atomic.
        unsafe { signal(SIGPIPE, SigHandler::Handler(count)) }.unwrap();
        without_sigpipe(write_to_closed_pipe);
        assert_eq!((Errno::last(), CAUGHT.load(Relaxed)), (Errno::EPIPE, 0));
        write_to_closed_pipe();
        assert_eq!(CAUGHT.load(Relaxed), 1);

        SigSet::from(SIGPIPE).thread_block().unwrap();
        without_sigpipe(write_to_closed_pipe);
        assert!(!is_pending());
        write_to_closed_pipe();
        without_sigpipe(write_to_closed_pipe);
        assert_eq!(CAUGHT.load(Relaxed), 1);
        SigSet::from(SIGPIPE).thread_unblock().unwrap();
        assert_eq!(CAUGHT.load(Relaxed), 2);
    }
}

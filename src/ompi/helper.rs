//! The helper thread. It sleeps on the device's events and the transport's timers, and never calls
//! into Open MPI.

use std::ffi::c_void;
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};
use std::{io, ptr};

use super::state::{self, State};
use super::{guard, report, stop};
use crate::verbs::Waiter;

static HELPER: Mutex<Option<(libc::pthread_t, Waiter)>> = Mutex::new(None);

/// A thread's first allocation maps memory, and a component that starts after this one, such as
/// UCX, may rewrite the code of `mmap` and `munmap` under it. So init waits for that allocation.
static STARTED: Barrier = Barrier::new(2);

/// The thread runs for as long as the state exists. It is not a `std::thread`, which takes the
/// loader's lock to start, and so would hang a library that uses MPI while it is being loaded.
pub fn start(waiter: Waiter) -> io::Result<()> {
    let mut thread = 0;
    // SAFETY: `thread` is writable, and `main` does not use its argument.
    let status = without_signals(|| unsafe {
        libc::pthread_create(&mut thread, ptr::null(), main, ptr::null_mut())
    });
    if status != 0 {
        return Err(io::Error::from_raw_os_error(status));
    }
    *HELPER.lock().expect("not poisoned") = Some((thread, waiter));
    STARTED.wait();
    Ok(())
}

/// Waits for the thread to end, once the state has been taken away.
pub fn join() {
    let helper = HELPER.lock().expect("not poisoned").take();
    if let Some((thread, waiter)) = helper {
        waiter.wake();
        // SAFETY: the thread was started, and only one caller can have taken it.
        unsafe { libc::pthread_join(thread, ptr::null_mut()) };
    }
}

extern "C" fn main(_: *mut c_void) -> *mut c_void {
    guard(|| {
        // SAFETY: the name is a literal, within the limit of 15 bytes.
        unsafe { libc::pthread_setname_np(libc::pthread_self(), c"btl_verbs".as_ptr()) };
        black_box(Box::new(0));
        let waiter = state::lock().transport.fabric().waiter();
        STARTED.wait();
        run(&waiter);
    });
    ptr::null_mut()
}

/// A new thread inherits the mask, so the program's signals go on reaching its own threads.
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled in before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        spawned
    }
}

fn run(waiter: &Waiter) {
    let start = Instant::now();
    let mut watch = StallWatch::default();
    let mut has_events = true;
    loop {
        let mut slot = state::slot();
        let Some(state) = slot.as_mut() else { return };
        let now = start.elapsed();
        let next_timer = state.transport.serve(now, has_events);
        let next_look =
            state.settings.stall_report.map(|period| watch.next_look(now, period, state));
        let losses = state.transport.take_losses();
        drop(slot);
        stop::warn_of(&losses);
        if let Some((period, lines)) = watch.report.take() {
            report::stall(period, &lines);
        }
        let deadline = next_timer.into_iter().chain(next_look).min();
        has_events = waiter.wait(deadline.map(|deadline| deadline.saturating_sub(start.elapsed())));
    }
}

/// Notices a rank that keeps calling progress while nothing moves.
#[derive(Default)]
struct StallWatch {
    next_look: Duration,
    progress_calls: u64,
    traffic: u64,
    has_reported: bool,
    report: Option<(Duration, Vec<String>)>,
}

impl StallWatch {
    fn next_look(&mut self, now: Duration, period: Duration, state: &State) -> Duration {
        if now >= self.next_look {
            let (counters, calls) = (state.transport.counters(), state.transport.progress_calls());
            let transfers = counters.puts + counters.gets + counters.device_atomics;
            let traffic = counters.messages_sent
                + counters.messages_received
                + counters.software_atomics
                + transfers;
            let is_first_look = self.next_look.is_zero();
            if traffic != self.traffic {
                self.has_reported = false;
            } else if calls != self.progress_calls && !is_first_look && !self.has_reported {
                self.has_reported = true;
                self.report = Some((period, state.transport.describe()));
            }
            (self.next_look, self.progress_calls, self.traffic) = (now + period, calls, traffic);
        }
        self.next_look
    }
}

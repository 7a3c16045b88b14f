//! The helper thread. It sleeps on the device's events and the transport's timers, and never calls
//! into Open MPI.

use std::hint::black_box;
use std::io;
use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};

use super::state::{self, State};
use super::{cache, guard, report, stop};
use crate::rcache::Cache;
use crate::thread::Thread;
use crate::verbs::Waiter;

static HELPER: Mutex<Option<(Thread, Waiter)>> = Mutex::new(None);

/// A thread's first allocation maps memory, and a component that starts after this one, such as
/// UCX, may rewrite the code of `mmap` and `munmap` under it. So init waits for that allocation.
static STARTED: Barrier = Barrier::new(2);

/// The thread runs for as long as the state exists.
pub fn start(waiter: Waiter) -> io::Result<()> {
    let own_waiter = waiter.clone();
    let thread = Thread::spawn(c"btl_verbs", move || {
        black_box(Box::new(0));
        STARTED.wait();
        guard(|| run(&own_waiter));
    })?;
    *HELPER.lock().expect("not poisoned") = Some((thread, waiter));
    STARTED.wait();
    Ok(())
}

/// Waits for the thread to end, once the state has been taken away.
pub fn join() {
    let helper = HELPER.lock().expect("not poisoned").take();
    if let Some((thread, waiter)) = helper {
        waiter.wake();
        drop(thread);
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
        cache::with(Cache::apply_changes);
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

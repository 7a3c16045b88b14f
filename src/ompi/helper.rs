//! The helper thread. It sleeps on the device's events and the transport's timers, and never calls
//! into Open MPI.

use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};
use std::{hint::black_box, io, sync::atomic::Ordering::Acquire};

use super::{explain, guard, report, state::State};
use crate::{lock::Lock, thread::Thread, verbs::Waiter};

static HELPER: Lock<Option<(Thread, Waiter)>> = Lock::new(None);

/// The thread runs until the state is stopped.
pub fn start(state: Arc<State>, waiter: Waiter) -> io::Result<()> {
    // A thread's first allocation maps memory, and a component that starts after this one, such as
    // UCX, may rewrite the code of `mmap` and `munmap` under it. So init waits for that allocation.
    let started = Arc::new(Barrier::new(2));
    let (own_waiter, own_started) = (waiter.clone(), Arc::clone(&started));
    let thread = Thread::spawn(c"btl_verbs", move || {
        black_box(Box::new(0));
        own_started.wait();
        guard(|| run(&state, &own_waiter));
    })?;
    *HELPER.lock() = Some((thread, waiter));
    started.wait();
    Ok(())
}

/// Waits for the thread to end, once the state is stopped.
pub fn join() {
    HELPER.lock().take().inspect(|(_, waiter)| waiter.wake());
}

fn run(state: &State, waiter: &Waiter) {
    let (start, mut watch, mut has_events) = (Instant::now(), StallWatch::default(), true);
    while !state.is_stopped.load(Acquire) {
        let now = start.elapsed();
        let next_timer = state.transport.serve(now, has_events);
        let next_look = state.settings.stall_report.map(|period| watch.look(now, period, state));
        explain::warn_of(&state.transport.take_losses());
        explain::tell(&state.transport.take_news(), &state.transport.modex_entry().ports);
        state.registrations.cache.apply_changes();
        let deadline = next_timer.into_iter().chain(next_look).min();
        has_events = waiter.wait(deadline.map(|deadline| deadline.saturating_sub(start.elapsed())));
    }
}

/// Notices a rank that keeps calling progress while nothing moves.
#[derive(Default)]
struct StallWatch {
    next_look: Duration,
    epoch: u64,
    traffic: u64,
    has_reported: bool,
}

impl StallWatch {
    /// Says when to look again.
    fn look(&mut self, now: Duration, period: Duration, state: &State) -> Duration {
        if now >= self.next_look {
            let (it, epoch) = (state.transport.counters(), state.transport.epoch());
            let operations = it.puts + it.gets + it.device_atomics + it.software_atomics;
            let traffic = it.messages_sent + it.messages_received + operations;
            if traffic != self.traffic {
                self.has_reported = false;
            } else if epoch != self.epoch && !self.next_look.is_zero() && !self.has_reported {
                self.has_reported = true;
                let seconds = period.as_secs_f64();
                let headline = format!("stalled: no RDMA traffic for {seconds} s while in MPI");
                report::lines(&[vec![headline], state.transport.describe()].concat());
            }
            (self.next_look, self.epoch, self.traffic) = (now + period, epoch, traffic);
        }
        self.next_look
    }
}

//! Stopping the transport, once it has sent what it accepted.

use std::thread;
use std::time::{Duration, Instant};

use super::{cache, helper, parameters, report, state, sys};
use crate::protocol::card::Name;

/// Leaves the CPU to peers and software devices while the last sends drain.
const CLOSING_PAUSE: Duration = Duration::from_micros(50);

/// Does nothing the second time. ob1 is gone by now, so there are no up-calls.
pub fn stop() {
    let Some(timeout) = state::slot().as_mut().map(|state| {
        state.transport.close();
        state.settings.transport.close_timeout
    }) else {
        return;
    };
    let start = Instant::now();
    while !drain_once() && start.elapsed() < timeout {
        thread::sleep(CLOSING_PAUSE);
    }
    let counters = parameters::counters();
    let state = state::slot().take().expect("only this takes the state");
    helper::join();
    warn_of_unsent(&state.transport.peers_in_arrears(), timeout);
    if state.settings.summary {
        report::summary(&state.transport, &counters);
    }
    // Queue pairs go first, so that nothing can touch the memory that the cache then unpins.
    drop(state);
    cache::destroy();
}

/// True once nothing is left to send.
fn drain_once() -> bool {
    let mut state = state::lock();
    if let Some(mut batch) = state.transport.progress() {
        for (descriptor, _) in batch.sent.drain(..) {
            if !descriptor.has_flag(sys::MCA_BTL_DES_FLAGS_BTL_OWNERSHIP) {
                descriptor.into_raw();
            }
        }
        state.transport.recycle(batch);
    }
    state.transport.is_closed()
}

/// Without a fence before it, finalize can meet a peer that is computing and takes nothing.
fn warn_of_unsent(peers: &[Name], timeout: Duration) {
    if let [first, others @ ..] = peers {
        let own = report::own_process();
        let others =
            if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        report::print([format!(
            "warning: rank {} on {} finalized after waiting {} s for rank {}{others} to take its last \
             messages, which may be lost. btl_verbs_close_timeout sets the wait.",
            own.name.rank,
            own.host,
            timeout.as_secs_f64(),
            first.rank
        )]);
    }
}

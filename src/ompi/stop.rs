//! Stopping the transport, once it has sent what it accepted.

use std::thread;
use std::time::{Duration, Instant};

use super::{cache, helper, parameters, report, state, sys};
use crate::protocol::fault::{Fault, Loss};

/// Leaves the CPU to peers and software devices while the last sends drain.
const CLOSING_PAUSE: Duration = Duration::from_micros(50);

/// The pause grows to this while a peer computes.
const MAX_CLOSING_PAUSE: Duration = Duration::from_millis(2);

/// Does nothing the second time. ob1 is gone by now, so there are no up-calls.
pub fn stop() {
    if state::slot().as_mut().map(|state| state.transport.close()).is_none() {
        return;
    }
    // The helper's timers end the wait for a peer that is silent.
    let start = Instant::now();
    while !drain_once() {
        thread::sleep((start.elapsed() / 1000).clamp(CLOSING_PAUSE, MAX_CLOSING_PAUSE));
    }
    let counters = parameters::counters();
    let mut state = state::slot().take().expect("only this takes the state");
    helper::join();
    warn_of(&state.transport.take_losses());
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

/// Makes no call to Open MPI, so the helper may use it.
pub fn warn_of(losses: &[Loss]) {
    if losses.is_empty() {
        return;
    }
    let own = report::own_process();
    report::print(losses.iter().map(|Loss { peer, fault }| {
        let job = if peer.job == own.name.job { "" } else { " of another job" };
        let remedy = match fault {
            Fault::Departed => "Check that the program receives every message that it sends.",
            _ => {
                "Check that the peer ran to its end and that the link is up. \
                  btl_verbs_close_timeout sets how long finalize waits for a silent peer."
            }
        };
        format!(
            "warning: rank {} on {}: its last messages to rank {}{job} may not have arrived: \
             {fault}. {remedy}",
            own.name.rank, own.host, peer.rank
        )
    }));
}

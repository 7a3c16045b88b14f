//! Progress: collect a batch under the lock, call up without it, and hand the batch back.

use std::ffi::c_int;

use super::descriptor::Descriptor;
use super::state::{self, OpenMpi};
use super::sys::{self, endpoint_of};
use super::{cache, fault_tolerance, guard, module, procs, report};
use crate::protocol::fault::{Failure, WireError};
use crate::protocol::{Arrival, Batch, Outcome};
use crate::verbs::Verbs;

/// A callback may call progress again. This bounds the depth, and the threads in up-calls with it.
const MAX_REPORTING: usize = 256;

pub extern "C" fn progress() -> c_int {
    guard(|| {
        let mut slot = state::slot();
        let Some(state) = slot.as_mut().filter(|state| state.reporting < MAX_REPORTING) else {
            return 0;
        };
        let Some(batch) = state.transport.progress() else { return 0 };
        state.reporting += 1;
        drop(slot);
        report_batch(batch)
    })
}

#[inline(never)]
fn report_batch(mut batch: Box<Batch<Verbs, OpenMpi>>) -> c_int {
    let (module, events) = (module::pointer(), batch.events());
    for failure in &batch.failures {
        report_failure(failure);
    }
    for &Arrival { peer, tag, view } in &batch.arrivals {
        // SAFETY: the bytes are the batch's until it is recycled.
        if !unsafe { sys::glue_deliver(module, endpoint_of(peer), tag, view.address, view.bytes) } {
            state::lock().transport.reject(peer, WireError::Bad("tag"));
        }
    }
    if !batch.sent.is_empty() {
        report_sent(&mut batch.sent);
    }
    if !batch.transfers.is_empty() {
        for (callback, outcome) in batch.transfers.drain(..) {
            callback.call(module, status_of(outcome));
        }
    }
    if batch.wants_memory {
        cache::evict_idle();
    }

    let mut state = state::lock();
    state.reporting -= 1;
    state.restore_sendi();
    while let Some((descriptor, _)) = batch.sent.pop() {
        state.descriptors.give(descriptor);
    }
    state.transport.recycle(batch);
    events as c_int
}

fn status_of(outcome: Outcome) -> c_int {
    match outcome {
        Outcome::Done => sys::OPAL_SUCCESS,
        Outcome::Unreachable => sys::OPAL_ERR_UNREACH,
    }
}

/// Calls back for each descriptor, and leaves in `sent` those that are ours to free.
fn report_sent(sent: &mut Vec<(Descriptor, Outcome)>) {
    let call_back = |descriptor: &Descriptor, outcome| {
        let (callback, endpoint) = (descriptor.callback(), endpoint_of(descriptor.peer()));
        let callback = callback.filter(|_| !fault_tolerance::is_cancelled(descriptor, outcome));
        let (raw, status) = (descriptor.as_raw(), status_of(outcome));
        move || {
            // SAFETY: the function came with the descriptor.
            callback.map(|callback| unsafe { callback(module::pointer(), endpoint, raw, status) })
        }
    };
    // The caller may free or resend its own descriptor inside the callback, so we let go first.
    let callers = sent.extract_if(.., |(descriptor, outcome)| {
        let is_ours = descriptor.has_flag(sys::MCA_BTL_DES_FLAGS_BTL_OWNERSHIP);
        if is_ours {
            call_back(descriptor, *outcome)();
        }
        !is_ours
    });
    for (descriptor, outcome) in callers {
        let call = call_back(&descriptor, outcome);
        descriptor.into_raw();
        call();
    }
}

/// Open MPI aborts the job here, unless it is fault tolerant, when the peer's work then fails.
#[cold]
fn report_failure(failure: &Failure) {
    // Neither kind of peer owes this process anything, and either may leave without a goodbye.
    if !failure.had_work
        && (sys::runtime().is_finalizing || procs::is_disconnected(failure.peer, failure.id))
    {
        return state::lock().transport.release_peer(failure.id);
    }
    let state = state::lock();
    let (ours, on_error) = (state.transport.card().clone(), state.on_error);
    drop(state);
    let text = report::failure(failure, &ours);
    let Some(on_error) = on_error else { report::die(&text) };
    report::error(&text);
    let (flags, proc) = (sys::MCA_BTL_ERROR_FLAGS_FATAL as i32, procs::find(failure.peer));
    // SAFETY: Open MPI's own callback, which only reads the text.
    unsafe {
        on_error(module::pointer(), flags, proc, c"btl/verbs lost a peer".as_ptr().cast_mut())
    };
}

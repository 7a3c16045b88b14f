//! What a job that outlives a peer needs, under ULFM. Any other has ended by the time it matters.
//!
//! ob1 cancels a dead peer's requests without asking the BTL, and reuses them, so its callbacks
//! must not be made. osc/rdma must have its callbacks, but drops their status, so the failure is
//! remembered here and returned from the window's calls.

use std::{cell::Cell, ffi::c_int};

use super::{guard, modex, offered::GlueTarget as Target, report, sys};
use crate::lock::Lock;
use crate::protocol::{Name, Outcome};

/// As `mpi.h` has it, which is not in Open MPI's source.
const MPI_ERR_PROC_FAILED: c_int = 75;
const NO_TARGET: Target = Target { window: 0, rank: -1 };

/// The targets of the transfers that have failed, until their windows are freed.
static FAILED: Lock<Vec<Target>> = Lock::new(Vec::new());

thread_local! {
    /// What the transfers that this thread starts are for.
    pub static CURRENT: Cell<Target> = const { Cell::new(NO_TARGET) };
}

/// Whether Open MPI has heard of the peer's death, from us or from its launcher.
#[cold]
pub fn is_dead(peer: Name) -> bool {
    let proc = modex::proc_of(peer);
    // SAFETY: Open MPI keeps the record.
    !proc.is_null() && !unsafe { sys::glue_proc_is_active(proc) }
}

/// Whether ob1 may have given up the request that a send was for. Its callback would fail or finish
/// whichever send has the request now, and cut that one's peer off.
pub fn is_cancelled(peer: Name, tag: u8, outcome: Outcome) -> bool {
    (sys::MCA_BTL_TAG_PML..sys::MCA_BTL_TAG_OSC_RDMA).contains(&tag.into())
        && (outcome != Outcome::Done || is_dead(peer))
}

/// Whether a transfer for this very rank has failed. Later ones may rest on what it never read.
pub fn has_failed(target: Target) -> bool {
    target.rank >= 0 && FAILED.lock().contains(&target)
}

pub fn note_failure(target: Target) {
    if target.window == 0 {
        report::die("a window's transfer to a dead rank has failed, and no MPI call can report it");
    }
    let mut failed = FAILED.lock();
    if !failed.contains(&target) {
        failed.push(target);
    }
}

/// Runs a transfer's callback, which may start the next step of the same operation.
pub fn on_behalf_of(target: Target, callback: impl FnOnce()) {
    let outer = CURRENT.replace(target);
    callback();
    CURRENT.set(outer);
}

pub extern "C" fn enter_window(target: Target) -> Target {
    CURRENT.replace(target)
}

pub extern "C" fn leave_window(outer: Target, status: c_int) -> c_int {
    let call = CURRENT.replace(outer);
    let concerns_call = |failed: &Target| {
        failed.window == call.window && (failed.rank == call.rank || failed.rank.min(call.rank) < 0)
    };
    if guard(|| FAILED.lock().iter().any(concerns_call)) { MPI_ERR_PROC_FAILED } else { status }
}

pub fn forget_window(window: usize) {
    FAILED.lock().retain(|target| target.window != window);
}

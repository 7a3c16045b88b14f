//! Lets dynamic windows work on Open MPI 4.1.1 to 4.1.4.
//!
//! To look a region up, their osc/rdma takes the target's `regions_lock` exclusively, reads the
//! count of regions, and then waits for ever to share that same lock. So its request to share is
//! told that the lock is free. The rank does hold it, so nobody else can be admitted.

use std::cell::Cell;

use super::sys;
use crate::protocol::{Atomic, EndpointId};

pub const EXCLUSIVE: u64 = 1 << 63;
/// From `regions_lock` to `region_count`.
const COUNT_OFFSET: u64 = 16;
/// Releases of one series share a build, so only the other series is ruled out here.
const MAY_BE_AFFECTED: bool = sys::GLUE_MAJOR == 4;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Lock {
    peer: EndpointId,
    address: u64,
    has_read_count: bool,
}

thread_local! {
    /// The last exclusive lock that this thread asked for. It goes on only once it has it.
    static LOCK: Cell<Option<Lock>> = const { Cell::new(None) };
}

/// Notes one of osc/rdma's own blocking reads. A program's gets must not come here.
pub fn note_read(peer: EndpointId, address: u64) {
    if MAY_BE_AFFECTED
        && let Some(lock) = LOCK.get()
        && (peer, address) == (lock.peer, lock.address + COUNT_OFFSET)
    {
        LOCK.set(Some(Lock { has_read_count: true, ..lock }));
    }
}

/// Notes an atomic, and says whether [`EXCLUSIVE`] must be cleared in its result.
pub fn note_atomic(peer: EndpointId, address: u64, atomic: Atomic) -> bool {
    if !MAY_BE_AFFECTED {
        return false;
    }
    let lock = Lock { peer, address, has_read_count: false };
    match atomic {
        Atomic::CompareSwap { compare, swap } => {
            LOCK.set(((compare, swap) == (0, EXCLUSIVE)).then_some(lock));
            false
        }
        // Callbacks release other locks in between.
        Atomic::FetchAdd(addend) => {
            let is_same = LOCK.get().is_some_and(|it| (it.peer, it.address) == (peer, address));
            is_same && LOCK.take().is_some_and(|it| it.has_read_count) && addend == 1
        }
    }
}

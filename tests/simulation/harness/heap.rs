//! An allocator that counts what the transport's core allocates, and leaves the simulator out.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub allocations: u64,
    /// Allocated less freed.
    pub bytes: i64,
}

thread_local! {
    static IS_COUNTING: Cell<bool> = const { Cell::new(false) };
    static USAGE: Cell<Usage> = const { Cell::new(Usage { allocations: 0, bytes: 0 }) };
}

/// What this thread's transports have used so far.
pub fn usage() -> Usage {
    USAGE.get()
}

/// Turns counting on or off until it is dropped.
pub struct Scope(bool);

impl Scope {
    pub fn core() -> Self {
        Self(IS_COUNTING.replace(true))
    }

    pub fn simulator() -> Self {
        Self(IS_COUNTING.replace(false))
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        IS_COUNTING.set(self.0);
    }
}

fn count(allocations: u64, bytes: i64) {
    if IS_COUNTING.get() {
        let old = USAGE.get();
        USAGE.set(Usage { allocations: old.allocations + allocations, bytes: old.bytes + bytes });
    }
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(1, layout.size() as i64);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(1, layout.size() as i64);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(0, -(layout.size() as i64));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

//! Returns a freed window's staging buffer to osc/rdma.
//!
//! osc/rdma takes 32 KiB from a free list for each window that it uses a BTL for. `MPI_Win_free`
//! deregisters the buffer and forgets it, so without this each window would leak one.

use std::{cell::Cell, ptr};

use super::{fault_tolerance, guard, sys};

thread_local! {
    /// While this thread frees a window: the last buffer that it has deregistered, or 0.
    /// The staging buffer is the last to go.
    static RELEASED: Cell<Option<usize>> = const { Cell::new(None) };
}

pub extern "C" fn before_free() {
    RELEASED.set(Some(0));
}

pub fn note_released(address: usize) {
    RELEASED.set(RELEASED.get().and(Some(address)));
}

pub extern "C" fn after_free(window: usize) {
    guard(|| fault_tolerance::forget_window(window));
    if let Some(address @ 1..) = RELEASED.take() {
        // SAFETY: a staging buffer at that address was the window's, which is gone.
        unsafe { sys::glue_return_staging_buffer(ptr::without_provenance(address)) };
    }
}

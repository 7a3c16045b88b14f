//! What must follow a refused registration, lest Open MPI wait for ever.
//!
//! Each caller makes its calls in a row, on one thread.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::purpose::Purpose;

/// So many refusals in a row are Open MPI's own loop, and not a program that tries smaller windows.
const MAX_REFUSALS: u32 = 100;
/// Enough for another thread to give back the memory of transfers that have finished.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub address: usize,
    pub bytes: usize,
    pub purpose: Purpose,
}

thread_local! {
    /// The last request, if it was refused, and how much of it has been asked for since in pieces.
    static REFUSED: Cell<Option<(Request, usize)>> = const { Cell::new(None) };
    /// When a run of hopeless refusals began, and its length.
    static RUN: Cell<Option<(Instant, u32)>> = const { Cell::new(None) };
}

/// Refused a whole receive buffer, ob1 asks for it again in pieces of `btl_get_limit`. The sender
/// never completes if some pieces are then read and others copied, so all must be refused.
pub fn is_piece_of_refused_receive(request: Request) -> bool {
    let Some((whole, asked_bytes)) = REFUSED.get() else { return false };
    // In a truncated receive, the pieces past the buffer's end all start there.
    let is_piece = (request.purpose, whole.purpose) == (Purpose::Receive, Purpose::Receive)
        && (whole.address..=whole.address + asked_bytes).contains(&request.address)
        && request.bytes <= whole.bytes - asked_bytes;
    REFUSED.set(Some((whole, asked_bytes + if is_piece { request.bytes } else { 0 })));
    is_piece
}

pub fn note_grant() {
    REFUSED.set(None);
    RUN.set(None);
}

/// Says whether the caller is stuck. One that cannot copy asks until it is granted, which is never
/// if no transfer holds memory that could come free.
pub fn note_refusal(request: Request, is_memory_coming: impl FnOnce() -> bool) -> bool {
    REFUSED.set(Some((request, 0)));
    let insists = !matches!(request.purpose, Purpose::Send | Purpose::Receive);
    let longer = || RUN.get().map_or((Instant::now(), 1), |(since, count)| (since, count + 1));
    RUN.set((insists && !is_memory_coming()).then(longer));
    RUN.get().is_some_and(|(since, count)| count > MAX_REFUSALS && since.elapsed() > PATIENCE)
}

//! The receiver's count, which tells the sender what it need no longer keep.

use super::*;

/// The frames that this process has taken from a peer in one role, over all the queue pairs that
/// have had it. It is the sequence number of the next one too.
pub struct Count<B> {
    frames: u16,
    line: B,
}

impl<B: Buffer> Count<B> {
    /// `start` is what the handshake has told the peer.
    pub fn new(mut line: B, start: u16) -> Self {
        store_count(&mut line, start);
        line.write(ATOMIC_NUMBER_OFFSET, &[start as u8]);
        Self { frames: start, line }
    }

    pub fn frames(&self) -> u16 {
        self.frames
    }

    #[inline(always)]
    pub fn add_frame(&mut self) {
        self.frames = self.frames.wrapping_add(1);
        store_count(&mut self.line, self.frames);
    }

    /// What the handshake of a successor must say, once the queue pair has stopped.
    pub fn last(&self, role: Role) -> u16 {
        let [number] = self.line.array(ATOMIC_NUMBER_OFFSET);
        if matches!(role, Role::Messages { .. }) { self.frames } else { number.into() }
    }

    pub fn into_line(self) -> B {
        self.line
    }
}

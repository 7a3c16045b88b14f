//! The frames that the layer above is reading.
//!
//! It releases one with a single store and no lock. A receive buffer is taken back at the next poll.

use super::*;

/// The index of a ring record while no other frame is in use. Nothing has to be taken back after it. The
/// lower ones are for receive buffers, and for callbacks that are nested or on other threads.
const LONE_RECORD: u8 = u8::MAX;
/// How many messages may be delivered past one that another callback has yet to deliver. ob1's
/// sequence numbers wrap at 65,536.
const MAX_OVERTAKING_MESSAGES: usize = 16384;

/// Whether the frame of each index is being read.
pub struct Readers([AtomicBool; 256]);

impl Readers {
    pub fn new() -> Arc<Self> {
        Arc::new(Self([const { AtomicBool::new(false) }; _]))
    }

    pub fn end(&self, index: u8) {
        self.0[usize::from(index)].store(false, Release);
    }

    /// If not, the frame was read before whatever now overwrites it.
    fn has(&self, index: u8) -> bool {
        self.0[usize::from(index)].load(Acquire)
    }
}

pub struct FramesInUse {
    readers: Arc<Readers>,
    /// The first `count`, oldest first. One is taken back only after those that follow it.
    frames: [(QpId, Place); 256],
    count: u8,
    /// The messages given out since no frame was in use.
    messages: usize,
}

impl FramesInUse {
    pub fn new(readers: Arc<Readers>) -> Self {
        Self { readers, frames: [(QpId(0), Place::Ring); _], count: 0, messages: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0 && !self.readers.has(LONE_RECORD)
    }

    pub fn has_room(&self) -> bool {
        const MAX_MESSAGES: usize = MAX_OVERTAKING_MESSAGES - coalesced::MAX_MESSAGES;
        self.count < LONE_RECORD && self.messages <= MAX_MESSAGES
    }

    /// `was_empty` is what [`is_empty`](Self::is_empty) has said under this hold of the lock.
    pub fn add(&mut self, was_empty: bool, qp: QpId, place: Place, messages: usize) -> u8 {
        let mut index = LONE_RECORD;
        if was_empty && matches!(place, Place::Ring) {
            (self.frames[usize::from(index)].0, self.messages) = (qp, messages);
        } else {
            (index, self.count) = (self.count, self.count + 1);
            self.frames[usize::from(index)] = (qp, place);
            self.messages = messages + if was_empty { 0 } else { self.messages };
        }
        self.readers.0[usize::from(index)].store(true, Relaxed);
        index
    }

    pub fn has_any_to_take_back(&self) -> bool {
        self.count > 0
    }

    pub fn take_returned(&mut self) -> Option<(QpId, Place)> {
        self.count = self.count.checked_sub(1).filter(|&last| !self.readers.has(last))?;
        Some(self.frames[usize::from(self.count)])
    }

    pub fn has_frame_of(&self, qp: QpId) -> bool {
        let mut indices =
            (0..self.count).chain(self.readers.has(LONE_RECORD).then_some(LONE_RECORD));
        indices.any(|index| self.frames[usize::from(index)].0 == qp)
    }
}

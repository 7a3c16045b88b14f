//! Completion queues and receive queues.

use std::collections::VecDeque;

use smallvec::SmallVec;

use crate::{Completion, QpId, Sge, Violation};

pub(crate) type SgeList = SmallVec<[Sge; 2]>;

/// Checks a list's shape and returns its length in bytes.
#[inline(always)]
pub(crate) fn measure(sges: &[Sge], max_sges: u32) -> Result<u64, Violation> {
    if sges.len() > max_sges as usize {
        return Err(Violation::TooManySges);
    }
    sges.iter().try_fold(0, |sum, sge| match sge.length {
        0 => Err(Violation::ZeroLengthSge),
        length => Ok(sum + u64::from(length)),
    })
}

pub(crate) struct Entry {
    pub(crate) completion: Completion,
    /// For a send: how many of its queue pair's requests are off the queue once this is polled.
    pub(crate) frees_up_to: Option<u64>,
}

#[derive(Default)]
pub(crate) struct CompletionQueue {
    pub(crate) entries: VecDeque<Entry>,
    pub(crate) depth: u32,
    pub(crate) armed_for_any: bool,
    pub(crate) armed_for_solicited: bool,
    pub(crate) overrun: bool,
    pub(crate) users: u32,
}

pub(crate) struct Receive {
    pub(crate) id: u64,
    pub(crate) sges: SgeList,
    pub(crate) capacity_bytes: u64,
}

pub(crate) struct ReceiveQueue {
    pub(crate) receives: VecDeque<Receive>,
    depth: u32,
    max_sges: u32,
}

impl ReceiveQueue {
    pub(crate) fn new(depth: u32, max_sges: u32) -> Self {
        Self { receives: VecDeque::new(), depth, max_sges }
    }

    #[inline(always)]
    pub(crate) fn post(&mut self, id: u64, sges: &[Sge]) -> Result<(), Violation> {
        let capacity_bytes = measure(sges, self.max_sges)?;
        if self.receives.len() >= self.depth as usize {
            return Err(Violation::ReceiveQueueOverflow);
        }
        self.receives.push_back(Receive { id, sges: SgeList::from_slice(sges), capacity_bytes });
        Ok(())
    }
}

pub(crate) struct SharedQueue {
    pub(crate) queue: ReceiveQueue,
    pub(crate) domain: u32,
    /// Zero when not armed.
    pub(crate) limit: u32,
    /// Queue pairs with a send that waits for a receive.
    pub(crate) starved: Vec<QpId>,
    pub(crate) users: u32,
}

//! The parts of a device that all its queue pairs use.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};

use crate::queues::{CompletionQueue, Entry, SharedQueue};
use crate::table::Table;
use crate::{
    Access, Counters, CqId, Error, Event, Header, Lid, Memory, Profile, QpId, Region, Sge, Status,
    Violation, Wire,
};

pub(crate) struct Engine<M, W> {
    pub(crate) profile: Profile,
    pub(crate) lid: Lid,
    pub(crate) memory: M,
    pub(crate) wire: W,
    pub(crate) regions: Table<Region>,
    pub(crate) cqs: Table<CompletionQueue>,
    pub(crate) srqs: Table<SharedQueue>,
    /// Queue pairs with something to do in the next step.
    pub(crate) busy: VecDeque<QpId>,
    /// Notices that found the wire full. They may outlive their queue pairs.
    pub(crate) notices: VecDeque<Header>,
    pub(crate) events: VecDeque<Event>,
    pub(crate) violations: Vec<Violation>,
    pub(crate) counters: Counters,
    pub(crate) random_state: u64,
}

/// SplitMix64.
pub(crate) fn next_random(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ (*state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

impl<M: Memory, W: Wire> Engine<M, W> {
    #[cold]
    pub(crate) fn violate(&mut self, violation: Violation) -> Error {
        self.violations.push(violation);
        Error::Violation(violation)
    }

    /// Sends a packet that has no payload, now or when the wire has room.
    pub(crate) fn notify(&mut self, header: Header) {
        let in_turn = self.notices.iter().all(|held| held.destination != header.destination);
        if !(in_turn && self.wire.transmit(&header, |_| ())) {
            self.notices.push_back(header);
        }
    }

    #[inline(always)]
    pub(crate) fn complete(&mut self, id: CqId, entry: Entry, solicited: bool) {
        match entry.frees_up_to {
            Some(_) => self.counters.send_completions += 1,
            None => self.counters.receive_completions += 1,
        }
        let cq = self.cqs.get_mut(id.0).expect("a completion queue outlives its queue pairs");
        if cq.overrun {
            return;
        }
        if cq.entries.len() >= cq.depth as usize {
            cq.overrun = true;
            self.events.push_back(Event::CqError(id));
            self.violate(Violation::CqOverrun(id));
            return;
        }
        let urgent = solicited || entry.completion.status != Status::Success;
        if cq.armed_for_any || (cq.armed_for_solicited && urgent) {
            (cq.armed_for_any, cq.armed_for_solicited) = (false, false);
            self.events.push_back(Event::Completion(id));
        }
        cq.entries.push_back(entry);
    }

    /// Writes `bytes` into a list, `offset` bytes in. `None` if a key forbids it.
    pub(crate) fn scatter(
        &mut self,
        domain: u32,
        sges: &[Sge],
        needed: Access,
        offset: usize,
        bytes: &[u8],
    ) -> Option<()> {
        let span = offset..offset + bytes.len();
        self.regions.walk(domain, sges, needed, span, |address, part| {
            self.memory.write(address, &bytes[part]);
        })
    }

    /// A digest of a list's bytes. `None` if a key forbids reading them.
    pub(crate) fn digest(&self, domain: u32, sges: &[Sge]) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        self.regions.walk(domain, sges, Access::LOCAL_READ, 0..usize::MAX, |address, part| {
            let mut bytes = vec![0; part.len()];
            self.memory.read(address, &mut bytes);
            hasher.write(&bytes);
        })?;
        Some(hasher.finish())
    }
}

//! Every request goes through here: admitted, entered in its lane's ledger, and later retired.
//!
//! Slots and send buffers are shared by a rail's lanes. A lane may take more only while it holds
//! less than remains free, so a peer that is computing never holds a whole pool. When a pool runs
//! low, every request is signaled and every tail is flushed.

use std::ops::Range;

use super::Transport;
use super::schedule::Wait;
use crate::protocol::batch::{Client, Outcome};
use crate::protocol::counters::Counters;
use crate::protocol::fabric::{Data, Fabric, Operation, Request};
use crate::protocol::fault::Status;
use crate::protocol::lane::{Lane, LaneId};
use crate::protocol::pool::Fragment;
use crate::protocol::rail::{Rail, SLOTS};
use crate::protocol::send_queue::{Held, MAX_HELD_BYTES, Purpose};
use crate::protocol::work_id::WorkId;

/// Where reads of a peer's beacon land in ours.
const SINK: Range<usize> = 8..16;

/// What a flush writes over the first word of a peer's beacon. Nothing ever changes it.
const ZERO: Range<usize> = 16..24;

/// Soft-iWARP hands TCP the very pages of an unsignaled request this long, and TCP may still read
/// them after a later request has completed. It copies a signaled one.
const UNCOPIED_BYTES: usize = 4096;

/// On iWARP a transfer's request this long is signaled, to show that its port still works.
const WATCHED_BYTES: usize = 256 << 10;

/// The local side of a request.
pub(super) enum Source<'a, M> {
    /// In the fragment that the request holds or, if it holds none, inline from the scratch buffer.
    Frame(Range<usize>),
    Sink,
    Zero,
    Memory(&'a M, Range<usize>),
}

/// A request, as a lane's ledger and the device need it.
pub(super) struct Posting<'a, F: Fabric> {
    pub operation: Operation,
    pub source: Source<'a, F::Memory>,
    pub held: Held<F::Buffer>,
}

/// Checks that a lane can take one more request, which is a SEND if `is_send`.
#[inline(always)]
pub(super) fn admit<F: Fabric>(lane: &Lane<F>, rail: &Rail<F>, is_send: bool) -> Result<(), Wait> {
    if !lane.can_send() || !lane.sends.has_room() {
        Err(Wait::Owed)
    } else if is_send && lane.sends_to_shared && lane.sends.credits() == 0 {
        Err(Wait::Credit)
    } else if lane.sends.in_flight() < rail.free_slots {
        Ok(())
    } else if rail.free_slots == 0 {
        Err(Wait::Resource { rail: lane.rail, resource: SLOTS })
    } else {
        Err(Wait::Share(lane.id))
    }
}

impl<F: Fabric, C: Client> Transport<F, C> {
    #[inline(always)]
    pub(super) fn admit(&self, id: LaneId, is_send: bool) -> Result<(), Wait> {
        let lane = &self.lanes[id];
        admit(lane, &self.rails[lane.rail], is_send)
    }

    pub(super) fn take_fragment(
        &mut self,
        id: LaneId,
        payload_bytes: usize,
    ) -> Result<Fragment<F::Buffer>, Wait> {
        let (rail, held_bytes) = (self.lanes[id].rail, self.lanes[id].sends.held_bytes());
        let pool = &mut self.rails[rail].pool;
        let class = pool.class_for(payload_bytes);
        let available_bytes = pool.available_bytes(class);
        if available_bytes > 0 && held_bytes >= available_bytes.min(MAX_HELD_BYTES) {
            return Err(Wait::Share(id));
        }
        pool.take(class)
            .or_else(|| {
                self.grow_pool(rail, class);
                self.rails[rail].pool.take(class)
            })
            .ok_or(Wait::Resource { rail, resource: class })
    }

    /// Posts a request that was admitted. The caller submits. A failure marks the lane.
    pub(super) fn post(
        &mut self,
        id: LaneId,
        operation: Operation,
        source: Source<'_, F::Memory>,
        held: Held<F::Buffer>,
    ) {
        self.post_with(id, |_, _, _| Posting { operation, source, held });
    }

    /// The same for a request that `build` makes from the lane and in the scratch buffer.
    #[inline(always)]
    pub(super) fn post_with<'a>(
        &mut self,
        id: LaneId,
        build: impl FnOnce(&mut Lane<F>, &mut [u8], &mut Counters) -> Posting<'a, F>,
    ) where
        F::Memory: 'a,
    {
        if self.unsubmitted.is_some_and(|other| other != id) {
            self.submit();
        }
        let lane = &mut self.lanes[id];
        let Posting { operation, source, held } =
            build(lane, &mut self.scratch, &mut self.counters);
        let (rail_index, rail) = (lane.rail, &mut self.rails[lane.rail]);
        let is_short = held.purpose != Purpose::Flush
            && (rail.is_short_of_slots()
                || held.fragment.as_ref().is_some_and(|it| rail.pool.is_low(it.class())));
        let is_long = match &source {
            Source::Frame(range) => range.len() >= UNCOPIED_BYTES,
            Source::Memory(_, range) => range.len() >= WATCHED_BYTES,
            Source::Sink | Source::Zero => false,
        };
        let signaled = is_short || lane.sends.must_signal(&held) || (is_long && rail.is_iwarp);
        let beacon = || rail.beacon.as_ref().expect("the rail is open");
        let data = match source {
            Source::Frame(range) => match &held.fragment {
                Some(fragment) => Data::Buffer(&fragment.buffer, range),
                None => Data::Inline(&self.scratch[range]),
            },
            Source::Sink => Data::Buffer(beacon(), SINK),
            Source::Zero => Data::Buffer(beacon(), ZERO),
            Source::Memory(memory, range) => Data::Memory {
                memory,
                inline: matches!(operation, Operation::Write(_))
                    && range.len() <= rail.inline_bytes,
                range,
            },
        };
        self.unsubmitted = (!matches!(data, Data::Inline(_))).then_some(id);
        self.counters.work_requests += 1;
        self.counters.inline_requests +=
            u64::from(matches!(data, Data::Inline(_) | Data::Memory { inline: true, .. }));
        let tail = lane.sends.tail();
        let work_id = WorkId::Send { lane: id, tail: tail as u32 }.encode();
        let result =
            self.fabric.post(&lane.queue_pair, Request { id: work_id, signaled, operation, data });

        // A tail holds a slot for its flush, and hands it to the request that ends it.
        rail.free_slots -= usize::from(tail == 0) + usize::from(!signaled);
        lane.sends.push(held, signaled);
        if !signaled && !lane.is_listed {
            lane.is_listed = true;
            rail.tails.push(id);
        }
        if let Err(error) = result {
            self.suspect(id, error.into());
        }
        if is_short {
            self.flush_rail(rail_index);
        }
    }

    #[inline(always)]
    pub(super) fn submit(&mut self) {
        if let Some(id) = self.unsubmitted.take()
            && let Err(error) = self.fabric.submit(&self.lanes[id].queue_pair)
        {
            self.suspect(id, error.into());
        }
    }

    /// Ends the lane's tail, if it has one. The WQE and the slot for this are always there. An
    /// empty write would do, but bnxt_re gives one the length of the request before it.
    pub(super) fn flush_lane(&mut self, id: LaneId) {
        let lane = &self.lanes[id];
        if lane.sends.tail() > 0 && lane.can_send() {
            self.counters.flushes += 1;
            let write = Operation::Write(lane.beacon);
            self.post(id, write, Source::Zero, Held::bare(Purpose::Flush));
        }
    }

    #[inline(never)]
    pub(super) fn flush_rail(&mut self, rail: usize) {
        while let Some(id) = self.rails[rail].tails.pop() {
            if let Some(lane) = self.lanes.get_mut(id) {
                lane.is_listed = false;
                self.flush_lane(id);
            }
        }
    }

    /// Asks for a completion for every request in flight, after which every pool is whole again.
    pub fn flush(&mut self) {
        self.settle();
        for rail in 0..self.rails.len() {
            self.flush_rail(rail);
        }
        self.submit();
    }

    /// Handles the completion of a request that had `tail` unsignaled ones before it.
    pub(super) fn retire_requests(&mut self, id: LaneId, tail: u32, result: Result<u32, Status>) {
        let Some(lane) = self.lanes.live(id) else { return };
        if let Err(status) = result {
            return self.suspect(id, status.into());
        }
        self.counters.send_completions += 1;
        let rail = &mut self.rails[lane.rail];
        let run = lane.sends.complete(|fragment| rail.pool.give(fragment));
        rail.free_slots += run.requests;
        let peer = lane.peer;
        match run.purpose {
            Purpose::None => lane.was_heard |= !lane.role.is_messages(),
            Purpose::Flush => {}
            Purpose::Part(key) => {
                lane.was_heard = true;
                self.finish_part(key, Outcome::Done);
            }
            Purpose::Fence => self.peers.active(peer).fences -= 1,
            Purpose::Probe => lane.is_probing = false,
            Purpose::Farewell => self.retire(id),
        }
        // The oldest run is done even so, but the newest would now wait for ever. cxgb4 does this.
        if run.requests != tail as usize + 1 {
            self.suspect(id, Status::Other("the driver lost a completion").into());
        }
        self.unblock(peer);
    }
}

//! Offering eager rings, and polling them in order with the frames that come by SEND.

use std::collections::VecDeque;

use super::Transport;
use super::provision::Need;
use crate::protocol::batch::{Client, Loan};
use crate::protocol::config::EagerRdma;
use crate::protocol::fabric::{Access, Fabric};
use crate::protocol::fault::WireError;
use crate::protocol::frame::{Control, Grant};
use crate::protocol::lane::{Chore, Inbound, LaneId};
use crate::protocol::ring::{self, RingReader};
use crate::protocol::send_queue::Purpose;

/// The most frames that one visit takes from a ring, so that every channel gets its turn.
const FRAMES_PER_VISIT: usize = 32;

/// Empty polls after which a ring is cold.
const POLLS_UNTIL_COLD: u32 = 4096;

/// The lanes with rings. Every progress call polls the hot ones and one cold one, so an idle call
/// costs the same however many there are.
#[derive(Default)]
pub(super) struct Rings {
    /// Each with its count of empty polls.
    hot: Vec<(LaneId, u32)>,
    cold: Vec<LaneId>,
    next_cold: usize,
}

impl Rings {
    pub fn remove(&mut self, id: LaneId) {
        self.hot.retain(|&(lane, _)| lane != id);
        self.cold.retain(|&lane| lane != id);
    }
}

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Counts a frame, and considers its sender for a ring once.
    #[inline]
    pub(super) fn offer_ring_if_due(&mut self, id: LaneId) {
        let lane = &mut self.lanes[id];
        match &mut lane.frames_until_ring {
            None => {}
            Some(frames @ 2..) => *frames -= 1,
            Some(_) => {
                lane.frames_until_ring = None;
                self.offer_ring(id);
            }
        }
    }

    #[cold]
    fn offer_ring(&mut self, id: LaneId) {
        let (config, lane) = (&self.plan.config, &self.lanes[id]);
        let rings = self.rings.hot.len() + self.rings.cold.len();
        if rings >= config.max_eager_rdma || config.eager_rdma == EagerRdma::Off || self.is_closing
        {
            return;
        }
        let checksum_key = match (self.fabric.places_in_order(&lane.queue_pair), config.eager_rdma)
        {
            (true, _) => None,
            (false, EagerRdma::On) => {
                Some(self.card.token.rotate_left(32) ^ u64::from(lane.serial))
            }
            (false, _) => return,
        };
        let (ring_bytes, pinned_before) = (config.ring_bytes, self.counters.pinned_bytes);
        let bytes = ring::buffer_bytes(ring_bytes);
        let Ok(mut buffers) = self.allocate(lane.rail, 1, bytes, Access::Remote, Need::Optional)
        else {
            return;
        };
        let reader = RingReader::new(buffers.remove(0), ring_bytes, checksum_key);
        let offer = Control::RingOffer(reader.offer());
        let lane = &mut self.lanes[id];
        lane.pinned_bytes += (self.counters.pinned_bytes - pinned_before) as usize;
        lane.inbound = Some(Inbound { reader, parked: VecDeque::new(), loans: 0 });
        self.rings.hot.push((id, 0));
        self.add_chore(id, Chore::Send(offer, Purpose::None));
    }

    #[inline(always)]
    pub(super) fn poll_rings(&mut self) {
        for index in (0..self.rings.hot.len()).rev() {
            let (id, empty_polls) = self.rings.hot[index];
            self.rings.hot[index].1 = if self.read_ring(id) { 0 } else { empty_polls + 1 };
            if self.rings.hot[index].1 > POLLS_UNTIL_COLD {
                self.rings.hot.swap_remove(index);
                self.rings.cold.push(id);
            }
        }
        if !self.rings.cold.is_empty() {
            let index = self.rings.next_cold.checked_sub(1).filter(|&i| i < self.rings.cold.len());
            self.rings.next_cold = index.unwrap_or(self.rings.cold.len() - 1);
            if self.read_ring(self.rings.cold[self.rings.next_cold]) {
                let id = self.rings.cold.swap_remove(self.rings.next_cold);
                self.rings.hot.push((id, 0));
            }
        }
    }

    /// Takes the frames whose turn has come, and says whether there were any.
    #[inline(always)]
    pub(super) fn read_ring(&mut self, id: LaneId) -> bool {
        let Some(inbound) = &self.lanes[id].inbound else { return false };
        let taken = if !inbound.parked.is_empty() {
            self.merge_parked(id)
        } else if !inbound.reader.is_empty() {
            self.take_records(id)
        } else {
            if inbound.reader.dirty_bytes() > 0 {
                self.clear_ring(id);
            }
            return false;
        };
        taken.unwrap_or_else(|error| {
            self.suspect(id, error.into());
            false
        })
    }

    /// Stops at a record that follows a SEND, whose completion may not have been polled yet.
    #[inline(never)]
    fn take_records(&mut self, id: LaneId) -> Result<bool, WireError> {
        let lane = &mut self.lanes[id];
        let Inbound { reader, loans, .. } = lane.inbound.as_mut().expect("the lane has a ring");
        let (mut records, mut receives, mut units) = (0, 0, 0);
        while records < FRAMES_PER_VISIT
            && let Some(record) = reader.peek()?
            && record.header.sequence == lane.expected_sequence
        {
            if records == 0 {
                *loans += 1;
                self.ready.loans.push(Loan::Ring(id));
            }
            records += 1;
            lane.expected_sequence = lane.expected_sequence.wrapping_add(1);
            reader.consume(&record);
            match record.header.grant {
                Grant::Receives(count) => receives += usize::from(count),
                Grant::RingUnits(count) => units += u32::from(count),
            }
            self.ready.add_frame(lane.peer, record.header.tag, reader.buffer(), record.payload)?;
        }
        lane.was_heard |= records > 0;
        self.counters.ring_arrivals += records as u64;
        if receives > 0 || units > 0 {
            self.take_credits(id, receives, units)?;
        }
        Ok(records > 0)
    }

    /// Takes the records before the first parked frame, then the parked frames that are next.
    #[inline(never)]
    fn merge_parked(&mut self, id: LaneId) -> Result<bool, WireError> {
        let mut has_taken = self.take_records(id)?;
        loop {
            let lane = &mut self.lanes[id];
            let expected = lane.expected_sequence;
            let Inbound { reader, parked, .. } =
                lane.inbound.as_mut().expect("the lane has a ring");
            if let Some(frame) = parked.pop_front_if(|frame| frame.header.sequence == expected) {
                self.deliver(id, frame)?;
                has_taken = true;
            } else if !parked.is_empty()
                && reader.peek()?.is_none_or(|record| record.header.sequence != expected)
            {
                // A SEND completes only once the writes before it are placed.
                return Err(WireError::Bad("sequence number"));
            } else {
                return Ok(has_taken);
            }
        }
    }

    /// Clearing waits for an idle poll while it can, to stay out of the way of a reply.
    #[inline]
    pub(super) fn end_ring_loan(&mut self, id: LaneId) {
        let inbound = self.lanes[id].inbound.as_mut().expect("the lane has a ring");
        inbound.loans -= 1;
        let is_filling = inbound.reader.is_filling();
        if self.lanes[id].is_retired() {
            self.bury_when_returned(id);
        } else if is_filling {
            self.clear_ring(id);
        }
    }

    #[inline(never)]
    fn clear_ring(&mut self, id: LaneId) {
        let lane = &mut self.lanes[id];
        // Another queue's message may be waiting among the completions. Withholding credit limits
        // how far the ring can overtake it.
        let may_overtake = self.plan.config.queues.len() > 1 && !self.rails[lane.rail].is_quiet;
        if let Some(inbound) = lane.inbound.as_mut().filter(|ring| ring.loans == 0 && !may_overtake)
        {
            inbound.reader.clear();
            self.return_credits_if_due(id);
        }
    }
}

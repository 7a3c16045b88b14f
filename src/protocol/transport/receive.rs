//! Completions, the frames that they announce, and the way back for the buffers.

use std::ops::Range;

use super::Transport;
use crate::protocol::batch::{Client, Loan, Place};
use crate::protocol::config::EagerRdma;
use crate::protocol::fabric::{Buffer, Channel, Completion, Fabric, Receiver};
use crate::protocol::fault::{Fault, WireError};
use crate::protocol::frame::{
    CONTROL_BYTES, Control, Grant, HEADER_BYTES, HEADER_OFFSET, Header, OWN_TAG, PAYLOAD_OFFSET,
    kind,
};
use crate::protocol::lane::{LaneId, Lanes, Parked, Role, State};
use crate::protocol::rail::Rail;
use crate::protocol::ring::RingWriter;
use crate::protocol::work_id::{Home, WorkId};

enum Frame {
    /// A message or a pack.
    Data(Header, Range<usize>),
    Control(Control),
}

fn parse(buffer: &impl Buffer, bytes: usize) -> Result<Frame, WireError> {
    if bytes < HEADER_BYTES || HEADER_OFFSET + bytes > buffer.capacity() {
        return Err(WireError::Bad("frame length"));
    }
    let mut header = [0; HEADER_BYTES];
    buffer.read(HEADER_OFFSET, &mut header);
    let header = Header::decode(header)?;
    let payload = PAYLOAD_OFFSET..HEADER_OFFSET + bytes;
    if header.tag == OWN_TAG && payload.len() == CONTROL_BYTES {
        let mut control = [0; CONTROL_BYTES];
        buffer.read(PAYLOAD_OFFSET, &mut control);
        if control[0] != kind::PACK {
            return Control::decode(control).map(Frame::Control);
        }
    }
    Ok(Frame::Data(header, payload))
}

#[inline]
fn buffer_at<'a, F: Fabric>(rails: &'a [Rail<F>], lanes: &'a Lanes<F>, at: Place) -> &'a F::Buffer {
    let queue = match at.home {
        Home::Shared(queue) => rails[at.rail].shared[queue as usize].as_ref().map(|s| &s.queue),
        Home::Own(lane) => lanes[lane].own.as_ref(),
    };
    &queue.expect("a buffer has its queue").buffers()[at.slot as usize]
}

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Handles one bounded poll's worth of completions, and says how many there were.
    #[inline(always)]
    pub(super) fn poll(&mut self, rail: usize, channel: Channel) -> usize {
        let count = match self.fabric.poll(rail, channel) {
            Ok(count) => count,
            Err(error) => {
                self.lose_rail(rail, error.into());
                0
            }
        };
        if channel == Channel::Main {
            self.rails[rail].is_quiet = count == 0;
        }
        if count > 0 {
            self.complete_all(rail, count);
        }
        count
    }

    #[inline(never)]
    fn complete_all(&mut self, rail: usize, count: usize) {
        for index in 0..count {
            self.complete(rail, self.fabric.completion(index));
        }
    }

    /// Handles all the completions that a rail has now.
    pub(super) fn drain(&mut self, rail: usize) {
        if self.rails[rail].beacon.is_some() {
            self.drain_channel(rail, Channel::Main, self.plan.completions);
        }
        if self.rails[rail].service.is_some() {
            self.drain_channel(rail, Channel::Service, self.plan.service_completions);
        }
    }

    fn drain_channel(&mut self, rail: usize, channel: Channel, mut entries: usize) {
        while entries > 0 {
            match self.poll(rail, channel) {
                0 => return,
                count => entries = entries.saturating_sub(count),
            }
        }
    }

    fn complete(&mut self, rail: usize, Completion { id, queue_pair, result }: Completion) {
        let (home, slot) = match WorkId::decode(id) {
            WorkId::Send { lane, tail } => return self.retire_requests(lane, tail, result),
            WorkId::Receive { home, slot } => (home, slot),
        };
        let lane = match home {
            Home::Shared(queue) => {
                let queue = &mut self.rails[rail].shared(queue as usize).queue;
                queue.complete();
                self.counters.shared_queue_lows += u64::from(queue.posted() == 0);
                self.rails[rail].by_number.get(&queue_pair).copied()
            }
            Home::Own(id) => {
                let Some(own) = self.lanes.get_mut(id).and_then(|lane| lane.own.as_mut()) else {
                    return;
                };
                own.complete();
                Some(id)
            }
        };
        let place = Place { rail, home, slot };
        let Some(id) = lane.filter(|&id| !self.lanes[id].is_retired()) else {
            return self.repost(place);
        };
        if let Err(fault) = self.receive(id, place, result.map_err(Fault::from)) {
            self.suspect(id, fault);
        }
    }

    /// Takes a frame, and on every path either lends its buffer out or posts it again.
    fn receive(
        &mut self,
        id: LaneId,
        place: Place,
        bytes: Result<u32, Fault>,
    ) -> Result<(), Fault> {
        let frame = bytes.and_then(|bytes| {
            if self.lanes[id].state == State::Dialing {
                return Err(WireError::Bad("frame before the handshake").into());
            }
            Ok(parse(buffer_at(&self.rails, &self.lanes, place), bytes as usize)?)
        });
        let frame = frame.inspect_err(|_| self.discard(place))?;
        self.lanes[id].was_heard = true;
        if self.lanes[id].state == State::Answering {
            self.open(id);
        }
        match frame {
            Frame::Data(header, payload) => Ok(self.receive_data(id, header, place, payload)?),
            Frame::Control(control) => {
                // A closing connection may refuse the post, which must not undo the control. What
                // the control asks for is only queued, so the buffer is still back before any
                // answer leaves: the bound on the reserve counts on that.
                let outcome = self.receive_control(id, control);
                self.repost(place);
                outcome
            }
        }
    }

    fn receive_data(
        &mut self,
        id: LaneId,
        header: Header,
        place: Place,
        payload: Range<usize>,
    ) -> Result<(), WireError> {
        let lane = &mut self.lanes[id];
        let is_next = header.sequence == lane.expected_sequence;
        match &mut lane.inbound {
            Some(inbound) if !is_next || !inbound.parked.is_empty() => {
                inbound.parked.push_back(Parked { header, place, payload });
                self.read_ring(id);
                Ok(())
            }
            _ if is_next && lane.role.is_messages() => {
                self.deliver(id, Parked { header, place, payload })?;
                self.offer_ring_if_due(id);
                Ok(())
            }
            _ => {
                self.discard(place);
                Err(WireError::Bad("sequence number"))
            }
        }
    }

    /// Lends out a frame that came by SEND, and whose turn it is.
    pub(super) fn deliver(&mut self, id: LaneId, frame: Parked) -> Result<(), WireError> {
        let Parked { header, place, payload } = frame;
        self.ready.loans.push(Loan::Buffer(place));
        self.lanes[id].expected_sequence = header.sequence.wrapping_add(1);
        match header.grant {
            Grant::Receives(0) | Grant::RingUnits(0) => {}
            Grant::Receives(count) => self.take_credits(id, count.into(), 0)?,
            Grant::RingUnits(units) => self.take_credits(id, 0, units.into())?,
        }
        let buffer = buffer_at(&self.rails, &self.lanes, place);
        self.ready.add_frame(self.lanes[id].peer, header.tag, buffer, payload)
    }

    pub(super) fn take_credits(
        &mut self,
        id: LaneId,
        receives: usize,
        units: u32,
    ) -> Result<(), WireError> {
        self.unblock(self.lanes[id].peer);
        self.lanes[id].take_credits(receives, units)
    }

    fn receive_control(&mut self, id: LaneId, control: Control) -> Result<(), Fault> {
        let lane = &mut self.lanes[id];
        match (control, lane.role) {
            (Control::Greeting, _) => {}
            (Control::Credits { receives, ring_units }, Role::Messages { .. }) => {
                self.take_credits(id, receives.into(), ring_units)?;
            }
            (Control::RingOffer(offer), Role::FIRST) if lane.outbound.is_none() => {
                let ring = RingWriter::accept(offer)?;
                lane.outbound = (self.plan.config.eager_rdma != EagerRdma::Off).then_some(ring);
                self.unblock(self.lanes[id].peer);
            }
            (Control::Goodbye, Role::Messages { .. }) => self.hear_goodbye(id),
            (Control::Atomic(at, atomic), Role::Transfers { .. }) => {
                self.serve_atomic(id, at, atomic)?;
            }
            (Control::AtomicReply(old), Role::Transfers { .. }) => self.finish_atomic(id, old)?,
            _ => return Err(WireError::Bad("control frame").into()),
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn end_loan(&mut self, loan: Loan) {
        match loan {
            Loan::Ring(id) => self.end_ring_loan(id),
            Loan::Buffer(Place { home: Home::Own(id), slot, .. }) => self.release_own(id, slot),
            Loan::Buffer(place) => self.repost(place),
        }
    }

    /// Takes back a buffer that carried data. It becomes a credit when it is posted again.
    #[inline(never)]
    fn release_own(&mut self, id: LaneId, slot: u32) {
        let lane = &mut self.lanes[id];
        let is_retired = lane.is_retired();
        let (Some(own), Some(credits), Role::Messages { queue }) =
            (&mut lane.own, &mut lane.owed, lane.role)
        else {
            unreachable!("only a message lane lends its buffers");
        };
        own.release(slot);
        if is_retired {
            return self.bury_when_returned(id);
        }
        let idle = own.idle();
        if idle >= self.plan.config.queues[queue].refill_batch
            || idle + credits.owed >= credits.threshold
        {
            credits.owed += idle;
            self.refill_own(id, idle);
            self.return_credits_if_due(id);
        }
    }

    /// Takes back a buffer whose lane has no more use for it.
    pub(super) fn discard(&mut self, place: Place) {
        match place.home {
            Home::Shared(_) => self.repost(place),
            Home::Own(id) => self.lanes[id].own.as_mut().expect("own queue").release(place.slot),
        }
    }

    /// Takes back a buffer that earns no credit. A shared queue is refilled in batches, and sooner
    /// when it runs low.
    fn repost(&mut self, place: Place) {
        match place.home {
            Home::Shared(queue) => {
                let batch = self.plan.config.queues[queue as usize].refill_batch;
                let shared = &mut self.rails[place.rail].shared(queue as usize).queue;
                shared.release(place.slot);
                if (shared.idle() >= batch || shared.posted() < batch)
                    && let Err(error) = self.refill_shared(place.rail, queue as usize)
                {
                    self.lose_rail(place.rail, error.into());
                }
            }
            Home::Own(id) => {
                self.discard(place);
                if !self.lanes[id].is_retired() {
                    self.refill_own(id, 1);
                }
            }
        }
    }

    pub(super) fn refill_own(&mut self, id: LaneId, count: usize) {
        let lane = &mut self.lanes[id];
        let Some(own) = &mut lane.own else { return };
        let target = Receiver::Own(&lane.queue_pair);
        if let Err(error) = own.refill(&mut self.fabric, target, Home::Own(id), count) {
            self.suspect(id, error.into());
        }
    }
}

//! One poll: completions to their endpoints, and then one event at a time for the layer above.

use std::sync::Arc;

use super::DataPath;
use crate::protocol::endpoint::{Client, EndpointHandle, Outcome, Report};
use crate::protocol::fabric::{Completion, Cq, Fabric, POLL_FAILED};
use crate::protocol::fault::{Failure, Fault};
use crate::protocol::ids::{QpId, WorkId};
use crate::protocol::qp::{Arrival, Place, View};
use crate::protocol::wire::frame::Credits;

/// The most frames that one poll takes from a ring, so that every source gets its turn.
const FRAMES_PER_VISIT: usize = 64;

/// The most polls that it takes to empty a completion queue that others keep filling.
const MAX_DRAINING_POLLS: usize = 1 << 20;

pub enum Event<F: Fabric, C: Client> {
    Frame(Frame<F>),
    Sent(C::Message, Outcome),
    Rma(C::Cookie, Outcome),
    /// It comes before the outcomes that it causes.
    Failure(Box<Failure>),
    /// A registration of the transport's own has failed: idle cached ones should make way.
    MemoryWanted,
}

/// One message, or several that were coalesced. It must be given to `Transport::release`.
#[must_use]
pub struct Frame<F: Fabric> {
    /// The sender's, which lasts as long as the transport.
    pub endpoint: *const EndpointHandle<F>,
    pub tag: u8,
    /// Aligned to 8, and unchanged until the frame is released.
    pub payload: View<F>,
    pub(in crate::protocol) loan: u8,
}

/// The hot rings that a poll has yet to visit, and how many frames it has taken from the last.
#[derive(Clone, Copy)]
pub struct Cursor {
    rings: usize,
    frames: usize,
}

impl Cursor {
    #[inline(always)]
    pub fn is_done(self) -> bool {
        self.rings == 0
    }

    #[inline(always)]
    fn leave_ring(&mut self) {
        *self = Self { rings: self.rings - 1, frames: 0 };
    }
}

/// Completions.
impl<F: Fabric, C: Client> DataPath<F, C> {
    /// Catches up with what the layer above has done since the lock was let go.
    #[inline(always)]
    pub fn resume_poll(&mut self) {
        if self.context.coalescer.has_holders() {
            self.release_held();
        }
        self.take_back_loans();
    }

    #[inline(always)]
    pub(super) fn take_back_loans(&mut self) {
        if self.loans.has_any_to_take_back() {
            self.release_buffers();
        }
    }

    #[inline(never)]
    fn release_buffers(&mut self) {
        while let Some((id, place)) = self.loans.take_returned() {
            if let Place::Srq { rail, queue, index } = place {
                self.context.rails[usize::from(rail)].repost(queue.into(), index);
            } else {
                self.endpoints[id.endpoint()].with_qp(&mut self.context, id, |qp, context| {
                    qp.release(&mut context.rails[qp.rail()], place, true);
                });
            }
        }
        self.settle();
    }

    /// Polls each completion queue once.
    #[inline(always)]
    pub fn poll_cqs(&mut self) {
        self.poll_cq(0);
        if self.cqs.len() > 1 {
            self.poll_further_cqs();
        }
    }

    #[inline(never)]
    fn poll_further_cqs(&mut self) {
        (1..self.cqs.len()).for_each(|index| self.poll_cq(index));
    }

    #[inline(always)]
    fn poll_cq(&mut self, index: usize) {
        let (_, cq) = &mut self.cqs[index];
        match cq.poll() {
            Some(0) => {}
            // A lone put's completion touches nothing else.
            Some(1)
                if let Completion { id, result: Ok(_), .. } = cq.completion(0)
                    && let WorkId::Slot { slot, .. } = WorkId::decode(id)
                    && !self.context.is_closing =>
            {
                self.context.slots.complete(slot);
            }
            Some(count) => self.complete_and_settle(index, count),
            None => self.lose_cq(index),
        }
    }

    #[inline(never)]
    fn complete_and_settle(&mut self, cq: usize, count: usize) {
        self.complete_all(cq, count);
        self.settle();
    }

    #[cold]
    fn lose_cq(&mut self, cq: usize) {
        self.with_rail(self.cqs[cq].0, |rail| rail.lose(POLL_FAILED.into()));
    }

    /// Handles all the completions that a rail has now.
    pub(super) fn drain(&mut self, rail: usize) {
        for cq in 0..self.cqs.len() {
            for _ in 0..if self.cqs[cq].0 == rail { MAX_DRAINING_POLLS } else { 0 } {
                match self.cqs[cq].1.poll() {
                    Some(0) => break,
                    Some(count) => self.complete_all(cq, count),
                    None => return self.context.rails[rail].lose(POLL_FAILED.into()),
                }
            }
        }
    }

    #[inline(always)]
    fn complete_all(&mut self, cq: usize, count: usize) {
        let (context, &(rail, ref cq)) = (&mut self.context, &self.cqs[cq]);
        for index in 0..count {
            let Completion { id, queue_pair, result } = cq.completion(index);
            match WorkId::decode(id) {
                WorkId::Slot { qp, slot } => {
                    self.endpoints[qp.endpoint()].complete_slot(context, (qp, slot), result);
                }
                WorkId::Send { qp, unsignaled } => {
                    self.endpoints[qp.endpoint()].complete_send(context, (qp, unsignaled), result);
                }
                WorkId::Receive { qp, index } => {
                    let receive = (qp, Place::Own { index });
                    self.endpoints[qp.endpoint()].complete_receive(context, receive, result);
                }
                WorkId::SrqReceive { queue, index } => {
                    let place = Place::Srq { rail: rail as u8, queue: queue as u8, index };
                    let qp = context.rails[rail].complete_srq_receive(queue, queue_pair);
                    let is_taken = qp.is_some_and(|qp| {
                        self.endpoints[qp.endpoint()].complete_receive(context, (qp, place), result)
                    });
                    if !is_taken {
                        context.rails[rail].repost(queue, index);
                    }
                }
            }
        }
    }
}

/// Events. Those that are queued come first, since a ring's next record may not overtake them.
impl<F: Fabric, C: Client> DataPath<F, C> {
    #[inline(always)]
    pub fn queued_events(&self) -> usize {
        self.context.reports.len() + self.context.frames.len()
    }

    #[inline(always)]
    pub fn next_queued(&mut self) -> Option<Event<F, C>> {
        if let Some(cookie) = self.context.slots.take_finished() {
            return Some(Event::Rma(cookie, Outcome::Done));
        }
        Some(match self.context.reports.pop_front() {
            Some(Report::Rma(cookie, outcome)) => Event::Rma(cookie, outcome),
            Some(Report::Sent(message, outcome)) => Event::Sent(message, outcome),
            Some(Report::Failure(failure)) => Event::Failure(failure),
            Some(Report::MemoryWanted) => Event::MemoryWanted,
            None => Event::Frame(self.next_frame()?),
        })
    }

    #[inline(always)]
    pub fn next_frame(&mut self) -> Option<Frame<F>> {
        let is_alone = self.loans.is_empty();
        let arrival =
            (is_alone || self.loans.can_lend()).then(|| self.context.frames.pop_front())??;
        let endpoint = Arc::as_ptr(self.endpoints[arrival.qp.endpoint()].handle());
        Some(self.lend(is_alone, endpoint, arrival))
    }

    #[inline(always)]
    fn lend(
        &mut self,
        is_alone: bool,
        endpoint: *const EndpointHandle<F>,
        arrival: Arrival<View<F>>,
    ) -> Frame<F> {
        let Arrival { qp, place, tag, messages, payload } = arrival;
        self.context.counters.messages_received += u64::from(messages);
        Frame {
            endpoint,
            tag,
            payload,
            loan: self.loans.lend(is_alone, qp, place, messages.into()),
        }
    }

    #[inline(always)]
    pub fn visit_rings(&mut self) -> Cursor {
        self.context.rings.look_at_cold();
        Cursor { rings: self.context.rings.hot.len(), frames: 0 }
    }

    /// Only while no frame is queued.
    #[inline(always)]
    pub fn next_record(&mut self, cursor: &mut Cursor) -> Option<Frame<F>> {
        while let Some(ring) = self.context.rings.hot.get_mut(cursor.rings.wrapping_sub(1)) {
            let (id, reader) = (ring.qp, &mut ring.reader);
            if reader.is_empty() {
                if reader.has_unit_to_clear() {
                    self.clear_ring(id)?;
                } else {
                    self.context.rings.note_empty(cursor.rings - 1);
                }
                cursor.leave_ring();
                continue;
            }
            let is_alone = self.loans.is_empty();
            if !is_alone && !self.loans.can_lend() {
                return None;
            }
            if reader.is_filling() && (is_alone || !self.loans.has_frame_of(id)) {
                self.clear_ring(id)?;
                continue;
            }
            let Some((header, payload)) = reader.take() else {
                self.check_ring(id)?;
                cursor.leave_ring();
                continue;
            };
            let arrival = Arrival::new(id, Place::Ring, reader.buffer(), header.tag, payload);
            cursor.frames += 1;
            if reader.is_empty() || cursor.frames == FRAMES_PER_VISIT {
                cursor.leave_ring();
            }
            ring.empty_polls = 0;
            let endpoint = Arc::as_ptr(&ring.endpoint);
            self.context.counters.ring_arrivals += 1;
            let frame = self.lend(is_alone, endpoint, arrival);
            if header.credits != Credits::NONE {
                self.use_credits(id, header.credits);
            }
            return Some(frame);
        }
        None
    }

    #[cold]
    fn use_credits(&mut self, id: QpId, credits: Credits) {
        self.with_endpoint(id.endpoint(), |endpoint, context| {
            endpoint
                .with_qp(context, id, |qp, it| qp.add_credits(&mut it.rails[qp.rail()], credits));
            endpoint.unblock(context);
        });
    }

    /// This and the next give `None` if the visit must end, as when they have queued a frame.
    #[cold]
    fn check_ring(&mut self, id: QpId) -> Option<()> {
        self.context.rings.of(id)?.check().map_err(|error| self.fail_qp(id, error.into())).ok()
    }

    #[cold]
    fn clear_ring(&mut self, id: QpId) -> Option<()> {
        // Another queue's message may be waiting among the completions, and the credit would let
        // the ring overtake it further.
        if self.context.config.queues.len() > 1 {
            self.drain_all();
            self.settle();
        }
        if !self.has_frame_of(id) {
            let units = self.context.rings.of(id)?.clear();
            self.with_qp(id, |qp, _| qp.owe_ring_units(units));
        }
        self.context.frames.is_empty().then_some(())
    }

    pub(super) fn has_frame_of(&self, id: QpId) -> bool {
        self.loans.has_frame_of(id) || self.context.frames.iter().any(|frame| frame.qp == id)
    }

    #[cold]
    pub fn fail_qp(&mut self, id: QpId, fault: Fault) {
        self.with_endpoint(id.endpoint(), |endpoint, context| endpoint.fail_qp(context, id, fault));
    }

    /// Queues what the rings have, for the credits that it may bring.
    pub(super) fn take_all_records(&mut self) {
        for id in self.context.rings.open_ids() {
            self.endpoints[id.endpoint()].take_records(&mut self.context, id);
        }
    }
}

//! A queue pair's receiving half: frames in sequence, whether by SEND or by eager RDMA, and the
//! credits that are owed for them.

use std::ops::Range;

use super::credits::OwedCredits;
use super::eager_rdma::UNITS;
use crate::protocol::fabric::{Buffer, Fabric};
use crate::protocol::fault::DeviceError;
use crate::protocol::ids::{QpId, WorkId};
use crate::protocol::rail::{Rail, ReceiveBuffers};
use crate::protocol::wire::coalesced;
use crate::protocol::wire::frame::{Control, Credits};

/// Taking credits ends the peer's budget, so fewer ring units than this wait for more.
const MIN_PIGGYBACKED_UNITS: usize = UNITS / 8;

/// The memory that a frame has arrived in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Ring,
    Own { index: u32 },
    Srq { rail: u8, queue: u8, index: u32 },
}

/// A frame whose turn has come.
pub struct Arrival<V> {
    pub qp: QpId,
    pub place: Place,
    pub tag: u8,
    pub messages: u16,
    /// Aligned to 8.
    pub payload: V,
}

pub type View<F> = <<F as Fabric>::Buffer as Buffer>::View;

impl<V> Arrival<V> {
    #[inline(always)]
    pub fn new(
        qp: QpId,
        place: Place,
        buffer: &impl Buffer<View = V>,
        tag: u8,
        payload: Range<usize>,
    ) -> Self {
        let messages = coalesced::count(buffer, tag, payload.start);
        Self { qp, place, tag, messages, payload: buffer.view(payload) }
    }
}

pub struct Receiver<F: Fabric> {
    id: QpId,
    /// The frames that have come by SEND. Until there is a ring, it gives the next sequence number.
    sends: u32,
    /// Unless it uses a shared queue, or has no receives.
    own: Option<ReceiveBuffers<F::Buffer>>,
    /// For a per-peer queue, with its refill batch.
    owed: Option<(OwedCredits, usize)>,
    owed_ring_units: usize,
}

impl<F: Fabric> Receiver<F> {
    pub fn new(
        id: QpId,
        own: Option<ReceiveBuffers<F::Buffer>>,
        owed: Option<(OwedCredits, usize)>,
    ) -> Self {
        Self { id, sends: 0, own, owed, owed_ring_units: 0 }
    }

    pub fn sends(&self) -> u32 {
        self.sends
    }

    pub fn owe_ring_units(&mut self, units: usize) {
        self.owed_ring_units += units;
    }

    #[inline(always)]
    pub fn buffer<'a>(&'a self, rail: &'a mut Rail<F>, place: Place) -> &'a F::Buffer {
        match (place, &self.own) {
            (Place::Srq { queue, index, .. }, _) => rail.srq_buffer(queue.into(), index),
            (Place::Own { index }, Some(own)) => own.buffer(index),
            _ => unreachable!("a receive has its queue"),
        }
    }

    pub fn count_send(&mut self) {
        self.sends = self.sends.wrapping_add(1);
    }

    #[inline(always)]
    pub fn complete(&mut self, place: Place) {
        if let (Place::Own { .. }, Some(own)) = (place, &mut self.own) {
            own.complete();
        }
    }

    /// Takes back one of its own buffers, and says how many to post now. One that carried a frame
    /// becomes a credit when it is posted. One that carried a control message earns none.
    pub fn release_own(&mut self, index: u32, carried_frame: bool) -> usize {
        let own = self.own.as_mut().expect("a receive has its queue");
        own.release(index);
        let Some((owed, batch)) = self.owed.as_mut().filter(|_| carried_frame) else { return 1 };
        let count = if own.idle() >= *batch || owed.is_due(own.idle()) { own.idle() } else { 0 };
        owed.add(count);
        count
    }

    /// Posts that many idle buffers, or else all.
    pub fn post_own(&mut self, to: &F::QueuePair, count: Option<usize>) -> Result<(), DeviceError> {
        let Some(own) = self.own.as_mut().filter(|_| count != Some(0)) else { return Ok(()) };
        own.post(to, count.unwrap_or(own.idle()), |index| WorkId::Receive { qp: self.id, index })
    }

    pub fn buffers_in_use(&self) -> usize {
        self.own.as_ref().map_or(0, ReceiveBuffers::in_use)
    }

    /// Whether so much is owed that it should not wait for a frame to ride on.
    pub fn owes_update(&self) -> bool {
        self.owed.as_ref().is_some_and(|(owed, _)| owed.is_due(0))
            || self.owed_ring_units >= UNITS / 2
    }

    /// The credits for a frame to carry.
    pub fn pay_some(&mut self) -> Credits {
        let receives = self.owed.as_mut().map_or(0, |(owed, _)| owed.pay(Credits::MAX));
        if receives > 0 || self.owed_ring_units < MIN_PIGGYBACKED_UNITS {
            return Credits::receives(receives);
        }
        let units = self.owed_ring_units.min(Credits::MAX);
        self.owed_ring_units -= units;
        Credits::ring_units(units)
    }

    /// Pays all that is owed.
    pub fn update(&self) -> Control {
        let receives = self.owed.as_ref().map_or(0, |(owed, _)| owed.owed()) as u16;
        Control::Credits { receives, ring_units: self.owed_ring_units as u32 }
    }

    pub fn note_update(&mut self) {
        self.owed.iter_mut().for_each(|(owed, _)| _ = owed.pay(usize::MAX));
        self.owed_ring_units = 0;
    }
}

//! What waits for the layer above: frames, reports and losses.

use super::*;

/// The types that the layer above lends to the transport.
pub trait Client {
    type Message: Message;
    /// Names a put, a get or an atomic.
    type Cookie;
}

/// A message that can wait in ordinary memory.
pub trait Message {
    fn parts(&self) -> Parts<'_>;

    /// Whether it must come back from a poll, even if it goes at once.
    fn always_calls_back(&self) -> bool {
        false
    }
}

impl Message for Vec<u8> {
    fn parts(&self) -> Parts<'_> {
        [self, &[]]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A message has been copied; a put is placed; a get or an atomic has its result.
    Done,
    Unreachable,
}

/// News for the layer above, other than a frame.
pub enum Report<C: Client> {
    Sent(C::Message, Outcome),
    Rma(C::Cookie, Outcome),
    /// It comes before the outcomes that it causes.
    Failure(Box<Failure>),
    /// A peer's connection is being made again. It must be answered with `Transport::recover`.
    Recovering(EndpointId, Name),
    /// A registration of the transport's own has failed: idle cached ones should make way.
    MemoryWanted,
}

impl<F: Fabric, C: Client> Btl<F, C> {
    pub fn report(&mut self, report: Report<C>) {
        self.reports.push_back(report);
    }

    pub fn ask_for_memory(&mut self) {
        if !matches!(self.reports.back(), Some(Report::MemoryWanted)) {
            self.report(Report::MemoryWanted);
        }
    }

    /// Finished slots come first.
    pub fn next_report(&mut self) -> Option<Report<C>> {
        let finished = self.slots.take_finished().map(|it| Report::Rma(it, Outcome::Done));
        finished.or_else(|| self.reports.pop_front())
    }

    pub fn has_report(&self) -> bool {
        self.slots.has_finished() || !self.reports.is_empty()
    }

    /// Reports and frames, without finished slots.
    pub fn queued_events(&self) -> usize {
        self.reports.len() + self.frames.len()
    }

    /// Queues the frame that a receive has brought, behind the records that were sent before it.
    #[inline(always)]
    pub fn receive(
        &mut self,
        qp: &mut Qp<F>,
        place: Place,
        result: Result<u32, Status>,
    ) -> Receipt {
        let Self { rails, frames, rings, .. } = self;
        qp.receive(&mut rails[qp.id().rail()], (place, result), rings.of(qp.id()), frames)
    }

    /// Queues the records of a ring, and says whether the queue pair has one.
    pub fn take_records(&mut self, qp: &mut Qp<F>) -> bool {
        let Some(ring) = self.rings.of(qp.id()) else { return false };
        qp.take_records(&mut self.rails[qp.id().rail()], ring, None, &mut self.frames);
        true
    }

    #[inline(always)]
    pub fn next_frame_if(&mut self, has_room: impl FnOnce() -> bool) -> Option<Arrival<F::Buffer>> {
        self.frames.pop_front_if(|_| has_room())
    }

    pub fn has_frames(&self) -> bool {
        !self.frames.is_empty()
    }

    pub fn has_frame_of(&self, id: QpId) -> bool {
        self.frames.iter().any(|frame| frame.qp == id)
    }

    pub fn note_loss(&mut self, peer: Name, fault: Fault) {
        self.losses.push(Loss { peer, fault });
        self.wake_helper();
    }

    pub fn take_losses(&mut self) -> Vec<Loss> {
        mem::take(&mut self.losses)
    }
}

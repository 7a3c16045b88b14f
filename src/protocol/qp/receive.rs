//! What a queue pair receives: frames in sequence, whether by SEND or by eager RDMA.

use super::*;

/// The memory that a frame has arrived in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Ring,
    Own { index: u32 },
    Srq { queue: u8, index: u32 },
}

/// A frame whose turn has come.
pub struct Arrival<B: Buffer> {
    pub qp: QpId,
    pub place: Place,
    pub tag: u8,
    pub messages: u16,
    /// Aligned to 8.
    pub payload: B::View,
}

impl<B: Buffer> Arrival<B> {
    pub fn new(qp: QpId, place: Place, buffer: &B, tag: u8, payload: Range<usize>) -> Self {
        let messages = coalesced::count(buffer, tag, payload.start);
        Self { qp, place, tag, messages, payload: buffer.view(payload) }
    }
}

/// What a receive has brought, if that is no frame.
pub type Receipt = Result<Option<Control>>;

impl<F: Fabric> Qp<F> {
    pub fn sends_received(&self) -> u32 {
        self.health.sends_received
    }

    /// Takes a receive's completion. A frame goes to `frames`, behind the records that precede it.
    /// The buffer of a control message or of a fault is the caller's to [`release`](Self::release).
    #[inline(always)]
    pub fn receive(
        &mut self,
        rail: &mut Rail<F>,
        (place, result): (Place, Result<u32, Status>),
        ring: Option<&mut RingReader<F::Buffer>>,
        frames: &mut VecDeque<Arrival<F::Buffer>>,
    ) -> Receipt {
        let buffer = match place {
            Place::Srq { queue, index } => &rail.srq(queue).expect("it exists").1[index as usize],
            Place::Own { index } => {
                self.receives.complete();
                &self.receives.all()[index as usize]
            }
            Place::Ring => unreachable!("a record has no completion"),
        };
        let received = Received::parse(buffer, buffer.capacity(), result? as usize)?;
        self.health.was_heard = true;
        let (header, payload) = match received {
            Received::Frame(header, payload) => (header, payload),
            Received::Control(control) => {
                self.health.was_answered |= matches!(control, Control::AtomicReply(_));
                return Ok(Some(control));
            }
        };
        let arrival = Arrival::new(self.id, place, buffer, header.tag, payload);
        let count = match ring {
            Some(ring) => {
                // A SEND completes only once the writes before it are placed.
                if ring.count.frames() != header.sequence {
                    self.take_records(rail, ring, Some(header.sequence), frames);
                }
                &mut ring.count
            }
            None => self.count.as_mut().expect("it has no ring"),
        };
        if count.frames() != header.sequence || self.id.is_rma() {
            return Err(WireError::Bad("sequence number").into());
        }
        count.add_frame();
        self.health.sends_received = self.health.sends_received.wrapping_add(1);
        frames.push_back(arrival);
        if header.credits != Credits::NONE {
            self.add_credits(rail, header.credits.counts());
        }
        Ok(None)
    }

    /// Queues the ring's records whose turn has come, but none from the sequence number `until` on.
    #[inline(never)]
    pub fn take_records(
        &mut self,
        rail: &mut Rail<F>,
        ring: &mut RingReader<F::Buffer>,
        until: Option<u16>,
        frames: &mut VecDeque<Arrival<F::Buffer>>,
    ) {
        while until != Some(ring.count.frames())
            && let Some((Header { tag, credits, .. }, payload)) = ring.take()
        {
            rail.counters().ring_arrivals += 1;
            frames.push_back(Arrival::new(self.id, Place::Ring, ring.buffer(), tag, payload));
            self.add_credits(rail, credits.counts());
        }
    }

    /// Takes back a receive buffer. One of its own that carried a frame becomes a credit when it is
    /// posted. One that carried a control message earns none.
    pub fn release(&mut self, rail: &mut Rail<F>, place: Place, carried_frame: bool) {
        match place {
            Place::Srq { queue, index } => rail.repost(queue, index),
            Place::Own { index } if self.is_live() => {
                let idle = self.receives.release(index);
                if self.fault().is_none() {
                    let count = if carried_frame { self.credits.refill(idle) } else { 1 };
                    self.post_receives(rail, count);
                    self.return_credits_if_due();
                    if carried_frame && self.credits.is_due_to_grow() {
                        rail.notify(Notice::Busy(self.id));
                    }
                }
            }
            Place::Own { .. } | Place::Ring => {}
        }
    }

    /// Gives a per-peer queue the rest of its buffers.
    pub fn grow_receives(
        &mut self,
        rail: &mut Rail<F>,
        whole: &QueueSpec,
        buffers: Vec<F::Buffer>,
    ) {
        let count = buffers.len();
        self.receives.extend(buffers);
        self.post_receives(rail, count);
        self.credits.set_queue(whole);
        self.queue(Pending::Control(Control::MoreReceives(count as u16), Purpose::None));
    }

    pub fn add_receives(&mut self, count: u16) -> Result<(), WireError> {
        self.credits.raise_limit(count.into())
    }

    pub(super) fn post_receives(&mut self, rail: &mut Rail<F>, most: usize) {
        if most > 0 && !self.receives.all().is_empty() {
            let id = WorkId::Receive { qp: self.id, index: 0 };
            self.receives.post(&self.handle, most, id).unwrap_or_else(|it| self.fail(rail, it));
        }
    }

    /// Some of the ring that the peer writes to has been cleared.
    pub fn owe_ring_units(&mut self, units: usize) {
        self.health.was_heard = true;
        self.credits.owe_ring_units(units);
        self.return_credits_if_due();
    }

    fn return_credits_if_due(&mut self) {
        if self.credits.update().is_some() && !self.outgoing.pending.contains(&Pending::Credits) {
            self.queue(Pending::Credits);
        }
    }
}

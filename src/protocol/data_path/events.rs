//! Events for the layer above, one at a time. Those that are queued come first, since a ring's next
//! record may not overtake them.

use super::*;

/// The most frames that one poll takes from a ring, so that every source gets its turn.
const FRAMES_PER_VISIT: usize = 64;

pub enum Event<F: Fabric, C: Client> {
    Frame(Frame<F>),
    Report(Report<C>),
}

/// The endpoint that a frame is from, which lasts as long as the transport.
type Sender<F> = *const EndpointHandle<F>;

/// One message, several that were coalesced, or a piece of one. It must be given to `Transport::release`.
#[must_use]
pub struct Frame<F: Fabric> {
    pub endpoint: Sender<F>,
    pub tag: u8,
    /// Aligned to 8, and unchanged until the frame is released.
    pub payload: <F::Buffer as Buffer>::View,
    pub(in crate::protocol) index: u8,
}

/// The hot rings that a poll has yet to visit, and how many frames it has taken from the last.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub rings: usize,
    frames: usize,
}

impl<F: Fabric, C: Client> DataPath<F, C> {
    /// Catches up with what the layer above has done since the lock was let go.
    #[inline(always)]
    pub fn resume_poll(&mut self) {
        if self.btl.coalescer().holders() > 0 {
            self.release_held();
        }
        if self.in_use.has_any_to_take_back() {
            self.release_buffers();
        }
    }

    #[inline(never)]
    pub(super) fn release_buffers(&mut self) {
        while let Some((id, place)) = self.in_use.take_returned() {
            match place {
                Place::Srq { queue, index } => self.btl.rail(id).repost(queue, index),
                _ => self.release_to_qp(id, place),
            }
        }
        self.run_pending();
    }

    #[inline(never)]
    fn release_to_qp(&mut self, id: QpId, place: Place) {
        self.endpoints.of(id).with_qp(&mut self.btl, id, |qp, rail| qp.release(rail, place, true));
    }

    #[inline(always)]
    pub fn next_frame(&mut self) -> Option<Frame<F>> {
        let is_alone = self.in_use.is_empty();
        let arrival = self.btl.next_frame_if(|| is_alone || self.in_use.has_room())?;
        let endpoint = Arc::as_ptr(self.endpoints.handle(arrival.qp.endpoint()));
        Some(self.give_out(is_alone, endpoint, arrival))
    }

    fn give_out(
        &mut self,
        is_alone: bool,
        endpoint: Sender<F>,
        it: Arrival<F::Buffer>,
    ) -> Frame<F> {
        self.btl.counters().messages_received += u64::from(it.messages);
        let index = self.in_use.add(is_alone, it.qp, it.place, it.messages.into());
        Frame { endpoint, tag: it.tag, payload: it.payload, index }
    }

    pub fn visit_rings(&mut self) -> Cursor {
        self.btl.rings().look_at_cold();
        Cursor { rings: self.btl.rings().hot().len(), frames: 0 }
    }

    /// Only while no frame is queued.
    #[inline(always)]
    pub fn next_record(&mut self, cursor: &mut Cursor) -> Option<Frame<F>> {
        while let Some(ring) = self.btl.rings().hot().get_mut(cursor.rings.wrapping_sub(1)) {
            let (id, reader, next) =
                (ring.qp, &mut ring.reader, Cursor { rings: cursor.rings - 1, frames: 0 });
            if reader.is_empty() {
                match reader.has_unit_to_clear() {
                    true => self.clear_ring(id)?,
                    false => self.btl.rings().note_empty(next.rings),
                }
                *cursor = next;
                continue;
            }
            let is_alone = self.in_use.is_empty();
            if !is_alone && !self.in_use.has_room() {
                return None;
            }
            if reader.is_filling() && (is_alone || !self.in_use.has_frame_of(id)) {
                self.clear_ring(id)?;
                continue;
            }
            let Some((header, payload)) = reader.take() else {
                self.check_ring(id)?;
                *cursor = next;
                continue;
            };
            let arrival = Arrival::new(id, Place::Ring, reader.buffer(), header.tag, payload);
            (cursor.frames, ring.empty_polls) = (cursor.frames + 1, 0);
            if reader.is_empty() || cursor.frames == FRAMES_PER_VISIT {
                *cursor = next;
            }
            let endpoint = Arc::as_ptr(&ring.endpoint);
            self.btl.counters().ring_arrivals += 1;
            let frame = self.give_out(is_alone, endpoint, arrival);
            if header.credits != Credits::NONE {
                self.use_credits(id, header.credits);
            }
            return Some(frame);
        }
        None
    }

    #[cold]
    fn use_credits(&mut self, id: QpId, credits: Credits) {
        self.with_endpoint(id, |endpoint, btl| {
            endpoint.with_qp(btl, id, |qp, rail| qp.add_credits(rail, credits.counts()));
            endpoint.unblock(btl);
        });
    }

    /// This and the next give `None` if the visit must end, as when they have queued a frame.
    #[cold]
    fn check_ring(&mut self, id: QpId) -> Option<()> {
        self.btl.rings().of(id)?.check().map_err(|error| self.fail_qp(id, error.into())).ok()
    }

    #[cold]
    fn clear_ring(&mut self, id: QpId) -> Option<()> {
        // Another queue's message may be waiting among the completions, and the credit would let
        // the ring overtake it further.
        if self.btl.config().queues.len() > 1 {
            self.serve(None);
        }
        if !self.has_frame_of(id) {
            let units = self.btl.rings().of(id)?.clear();
            self.with_endpoint(id, |it, btl| it.with_qp(btl, id, |qp, _| qp.owe_ring_units(units)));
        }
        (!self.btl.has_frames()).then_some(())
    }

    pub(super) fn has_frame_of(&self, id: QpId) -> bool {
        self.in_use.has_frame_of(id) || self.btl.has_frame_of(id)
    }
}

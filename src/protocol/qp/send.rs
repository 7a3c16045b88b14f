//! What a queue pair sends: frames, by SEND or by eager RDMA, and the transport's own messages.

use super::*;

/// Past this, summing a record at both ends and clearing it cost more than a SEND does.
const MAX_CHECKSUM_BYTES: usize = 1024 + 96;

/// A frame's tag, the number of its messages, and its payload.
pub type Contents<'a> = (u8, usize, Parts<'a>);

/// A request of the transport's own that waits for room. These go ahead of all other work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pending {
    Control(Control, Purpose),
    /// Sends the credits that are owed by then.
    Credits,
    Read(Purpose),
}

type Filled<F> = Option<SendBuffer<<F as Fabric>::Buffer>>;

#[derive(Default)]
pub(super) struct Outgoing {
    pub ring: Option<RingWriter>,
    pub sequence: u16,
    pub messages: u64,
    /// The sends of the budget that the fast path has.
    pub granted: usize,
    pub pending: VecDeque<Pending>,
    has_said_disconnect: bool,
    /// Whether the rail lists it as having unsignaled requests, and as waiting for each resource.
    pub is_listed: bool,
    pub waits_for: [bool; CQES + 1],
}

/// Frames.
impl<F: Fabric> Qp<F> {
    /// A budget's sends count only once the budget has been taken back.
    pub fn messages_sent(&self) -> u64 {
        self.outgoing.messages
    }

    pub fn may_owe_messages(&self) -> bool {
        self.outgoing.messages > 0
            && (self.queue.in_flight > 0 || self.terms.link.completes_locally())
    }

    pub(super) fn framing_bytes(&self, by_ring: bool) -> usize {
        let ring = self.outgoing.ring.as_ref().filter(|_| by_ring);
        ring.map_or(frame::HEADER_BYTES, |ring| record::framing_bytes(ring.has_checksum()))
    }

    /// Only while the fast path has no budget.
    pub fn accept_ring(&mut self, offer: RingOffer, mode: EagerRdma) -> Result<(), WireError> {
        debug_assert_eq!(self.outgoing.granted, 0);
        let max_bytes = if mode == EagerRdma::On { usize::MAX } else { MAX_CHECKSUM_BYTES };
        let ring = Some(RingWriter::accept(offer, max_bytes)?).filter(|_| mode != EagerRdma::Off);
        let earlier = mem::replace(&mut self.outgoing.ring, ring);
        earlier.map_or(Ok(()), |_| Err(WireError::Bad("control frame")))
    }

    /// Whether the peer's ring has room for a frame, if it takes one of that size at all.
    pub fn ring_has_room(&mut self, rail: &mut Rail<F>, bytes: usize) -> Option<bool> {
        self.take_back_budget(rail);
        self.outgoing.ring.as_ref()?.has_room(bytes)
    }

    #[inline(never)]
    pub fn add_credits(&mut self, rail: &mut Rail<F>, (receives, ring_units): (usize, usize)) {
        self.take_back_budget(rail);
        let to_ring = match &mut self.outgoing.ring {
            _ if ring_units == 0 => Ok(()),
            Some(ring) => ring.credit(ring_units),
            None => Err(WireError::Bad("kind of credit")),
        };
        to_ring.and(self.credits.add(receives)).unwrap_or_else(|error| self.fail(rail, error));
    }

    #[inline(always)]
    pub fn send_frame(&mut self, rail: &mut Rail<F>, by_ring: bool, it: Contents<'_>) -> Posted {
        self.admit(rail, !by_ring)?;
        let ((tag, messages, parts), sequence) = (it, self.outgoing.sequence);
        if !by_ring && self.credits.available == 0 {
            return Err(Wait::Credit);
        }
        let buffer = self.fill(rail, by_ring, parts)?;
        let header = Header { sequence, tag, credits: self.credits.pay_some() };
        self.post_frame(rail, (buffer, bytes_in(parts)), (by_ring, header), Purpose::None);
        self.outgoing.sequence = sequence.wrapping_add(1);
        self.outgoing.messages += messages as u64;
        self.credits.available -= usize::from(!by_ring);
        let counters = rail.counters();
        counters.messages_sent += messages as u64;
        counters.header_bytes += self.framing_bytes(by_ring) as u64;
        *if by_ring { &mut counters.ring_writes } else { &mut counters.sends } += 1;
        Ok(())
    }

    /// Copies a payload to a send buffer, or with none to the rail's inline frame.
    #[inline(always)]
    fn fill(&mut self, rail: &mut Rail<F>, by_ring: bool, parts: Parts<'_>) -> Posted<Filled<F>> {
        if bytes_in(parts) + self.framing_bytes(by_ring) <= self.terms.inline_bytes {
            rail.inline_frame().write_parts(PAYLOAD_OFFSET, parts);
            return Ok(None);
        }
        let class = rail.class_for(bytes_in(parts));
        let share_bytes = rail.free_list(class).available_bytes().min(MAX_HELD_BYTES);
        let has_share = share_bytes > 0 && self.queue.held_bytes >= share_bytes;
        let buffer = if has_share { None } else { rail.take_buffer(class) };
        let mut buffer = buffer.ok_or_else(|| self.wait(rail, class, has_share))?;
        buffer.memory.write_parts(PAYLOAD_OFFSET, parts);
        Ok(Some(buffer))
    }

    #[inline(always)]
    fn post_frame(
        &mut self,
        rail: &mut Rail<F>,
        (buffer, bytes): (Filled<F>, usize),
        (by_ring, header): (bool, Header),
        purpose: Purpose,
    ) {
        let ring = self.outgoing.ring.as_mut().filter(|_| by_ring);
        let Some(mut buffer) = buffer else {
            let (operation, range) = seal(rail.inline_frame(), bytes, header, ring);
            return self.post(rail, (operation, Source::Inline(range), purpose));
        };
        let (operation, range) = seal(&mut *buffer.memory, bytes, header, ring);
        self.post(rail, (operation, Source::Buffer(buffer, range), purpose));
    }
}

/// Frames a payload as a record of the ring, or with none as a SEND.
#[inline(always)]
fn seal(
    memory: &mut (impl Bytes + ?Sized),
    bytes: usize,
    header: Header,
    ring: Option<&mut RingWriter>,
) -> (Operation, Range<usize>) {
    let Some(ring) = ring else { return (Operation::Send, header.seal(memory, bytes)) };
    if ring.has_checksum() {
        memory.zero(PAYLOAD_OFFSET + bytes..record::stride_bytes(bytes));
    }
    let range = record::seal(memory, bytes, header, ring.has_checksum());
    (Operation::Write(ring.advance(bytes).plus(range.start)), range)
}

/// The transport's own messages and reads.
impl<F: Fabric> Qp<F> {
    /// It takes a buffer from the peer's reserve, and so needs no receive credit.
    pub fn send_control(&mut self, rail: &mut Rail<F>, it: Control, purpose: Purpose) -> Posted {
        self.admit(rail, true)?;
        let header = Header { sequence: 0, tag: OWN_TAG, credits: Credits::NONE };
        let buffer = self.fill(rail, false, [&it.encode(), &[]])?;
        self.post_frame(rail, (buffer, CONTROL_BYTES), (false, header), purpose);
        Ok(())
    }

    pub fn queue(&mut self, request: Pending) {
        self.outgoing.pending.push_back(request);
    }

    /// Its last completion has [`Purpose::Disconnect`].
    pub fn queue_disconnect(&mut self) {
        self.outgoing.has_said_disconnect = true;
        let needs_read = self.terms.link.completes_locally();
        let purpose = if needs_read { Purpose::None } else { Purpose::Disconnect };
        self.queue(Pending::Control(Control::Disconnect, purpose));
        self.outgoing.pending.extend(needs_read.then_some(Pending::Read(Purpose::Disconnect)));
    }

    pub fn has_said_disconnect(&self) -> bool {
        self.outgoing.has_said_disconnect
    }

    /// Whether one has yet to complete.
    pub fn has_ordering_read(&self) -> bool {
        self.outgoing.pending.contains(&Pending::Read(Purpose::OrderingRead))
            || self.purposes().any(|purpose| purpose == Purpose::OrderingRead)
    }

    pub fn pending(&self) -> usize {
        self.outgoing.pending.len()
    }

    pub fn post_pending(&mut self, rail: &mut Rail<F>) -> Posted {
        while let Some(&next) = self.outgoing.pending.front() {
            match (next, self.credits.update()) {
                (Pending::Control(it, purpose), _) => self.send_control(rail, it, purpose)?,
                (Pending::Read(purpose), _) => self.post_read(rail, purpose)?,
                (Pending::Credits, Some(update)) => {
                    self.send_control(rail, update, Purpose::None)?;
                    self.credits.note_update();
                    rail.counters().credit_updates += 1;
                }
                // A frame has carried the credits meanwhile, and a small update would break the
                // bound on the peer's reserve.
                (Pending::Credits, None) => {}
            }
            self.outgoing.pending.pop_front();
        }
        Ok(())
    }
}

//! What a queue pair sends: frames, by SEND or by eager RDMA, and the transport's own messages.

use super::*;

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

/// How far the closing of a queue pair that has no fault has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    /// This end will announce it, once its own puts, gets and atomics have finished.
    Planned,
    /// With the count that it has stated.
    Announced(u16),
    /// The peer has announced it, and this end closes once its own have finished.
    Heard,
}

/// Frames.
impl<F: Fabric> Qp<F> {
    /// A budget's sends count only once the budget has been taken back.
    pub fn messages_sent(&self) -> u64 {
        self.outgoing.messages
    }

    pub fn may_owe_messages(&self) -> bool {
        self.has_uncounted() && (self.queue.in_flight() > 0 || self.params.link.completes_locally())
    }

    pub(super) fn framing_bytes(&self, by_ring: bool) -> usize {
        let ring = self.outgoing.ring.as_ref().filter(|_| by_ring);
        ring.map_or(frame::HEADER_BYTES, |ring| record::framing_bytes(ring.has_checksum()))
    }

    /// Only while the fast path has no budget.
    pub fn accept_ring(&mut self, offer: RingOffer, config: &Config) -> Result<(), WireError> {
        debug_assert_eq!(self.outgoing.granted, 0);
        let ring = RingWriter::accept(offer, config.max_checksum_bytes())?;
        let ring = (config.eager_rdma != EagerRdma::Off).then_some(ring);
        let earlier = mem::replace(&mut self.outgoing.ring, ring);
        earlier.map_or(Ok(()), |_| Err(WireError::Bad("control frame")))
    }

    /// Whether the peer's ring has room for a frame, if it takes one of that size at all.
    pub fn ring_has_room(&mut self, rail: &mut Rail<F>, bytes: usize) -> Option<bool> {
        self.take_back_budget(rail);
        self.outgoing.ring.as_ref()?.has_room(bytes)
    }

    /// They do not end a budget, since whatever needs them takes that back first.
    #[inline(never)]
    pub fn add_credits(&mut self, rail: &mut Rail<F>, (receives, ring_units): (usize, usize)) {
        if self.outgoing.granted > 0 && ring_units <= eager_rdma::UNITS {
            self.outgoing.deferred_credits.0 += receives;
            self.outgoing.deferred_credits.1 += ring_units;
            return;
        }
        // More than a whole ring is refused at once, so that the sum above stays small.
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
        self.admit_frame(rail, by_ring)?;
        let ((tag, messages, parts), bytes) = (it, bytes_in(it.2));
        if bytes + self.framing_bytes(by_ring) <= self.params.inline_bytes {
            let header = self.next_header(tag);
            self.post_inline(rail, (by_ring, header), parts);
        } else {
            let (mut buffer, header) = (self.take_buffer(rail, bytes)?, self.next_header(tag));
            buffer.memory.write_parts(PAYLOAD_OFFSET, parts);
            self.post_buffer(rail, buffer, (by_ring, header), bytes);
        }
        self.count_frame(rail, by_ring, messages);
        Ok(())
    }

    /// Checks that a frame has all that it needs, but for a send buffer.
    #[inline(always)]
    pub(super) fn admit_frame(&mut self, rail: &mut Rail<F>, by_ring: bool) -> Posted {
        self.admit(rail, !by_ring)?;
        if !by_ring && self.credits.available() == 0 {
            return Err(Wait::Credit);
        }
        if self.log.is_full(self.outgoing.sequence, rail.free_log_bytes()) {
            return self.wait_for_count(rail);
        }
        Ok(())
    }

    /// It pays credits, so the frame must be posted.
    #[inline(always)]
    pub(super) fn next_header(&mut self, tag: u8) -> Header {
        Header { sequence: self.outgoing.sequence, tag, credits: self.credits.pay_some() }
    }

    #[inline(always)]
    pub(super) fn count_frame(&mut self, rail: &mut Rail<F>, by_ring: bool, messages: usize) {
        self.outgoing.sequence = self.outgoing.sequence.wrapping_add(1);
        self.outgoing.messages += messages as u64;
        self.credits.spend(usize::from(!by_ring));
        let counters = rail.counters();
        counters.messages_sent += messages as u64;
        counters.header_bytes += self.framing_bytes(by_ring) as u64;
        *if by_ring { &mut counters.ring_writes } else { &mut counters.sends } += 1;
        if self.log.frames_until_read(self.outgoing.sequence) == 0 {
            self.outgoing.wants_buffers = self.log.has_many_buffers(self.outgoing.sequence);
            // If it cannot go now, it is still due after the next frame.
            _ = self.post_read(rail, Purpose::Count);
        }
    }

    #[cold]
    fn wait_for_count(&mut self, rail: &mut Rail<F>) -> Posted {
        if !self.has_read(Purpose::Count) && self.log.is_worth_reading(self.outgoing.sequence) {
            self.post_read(rail, Purpose::Count)?;
        }
        Err(Wait::Tick)
    }

    pub fn note_tick(&mut self) {
        self.log.note_tick();
    }

    #[inline(always)]
    fn take_buffer(&mut self, rail: &mut Rail<F>, bytes: usize) -> Posted<SendBuffer<F::Buffer>> {
        let class = rail.class_for(bytes);
        let share_bytes = rail.free_list(class).available_bytes().min(MAX_HELD_BYTES);
        let has_share = share_bytes > 0 && self.queue.held_bytes() >= share_bytes;
        let buffer = if has_share { None } else { rail.take_buffer(class) };
        buffer.ok_or_else(|| self.wait(rail, class, has_share))
    }

    /// Puts a frame together in the log's chunk.
    #[inline(always)]
    fn post_inline(&mut self, rail: &mut Rail<F>, (by_ring, header): (bool, Header), it: Parts) {
        let (ring, bytes) = (self.outgoing.ring.as_mut().filter(|_| by_ring), bytes_in(it));
        let stride_bytes = record::stride_bytes(bytes);
        let chunk = self.log.reserve(rail, header.sequence, stride_bytes);
        let start = chunk.filled_bytes();
        let memory = chunk.push(stride_bytes, bytes).expect("it has room");
        Chunk::label(memory, bytes, by_ring);
        memory.write_parts(PAYLOAD_OFFSET, it);
        let (operation, range) = seal(memory, bytes, header, ring);
        let source = Source::Chunk(start + range.start..start + range.end);
        self.post(rail, (operation, source, Purpose::None));
    }

    /// The buffer has a payload of `bytes`.
    #[inline(always)]
    pub(super) fn post_buffer(
        &mut self,
        rail: &mut Rail<F>,
        mut buffer: SendBuffer<F::Buffer>,
        (by_ring, header): (bool, Header),
        bytes: usize,
    ) {
        let ring = self.outgoing.ring.as_mut().filter(|_| by_ring);
        let (operation, range) = seal(&mut *buffer.memory, bytes, header, ring);
        self.log.note_buffer(&buffer);
        let sent = Sent::new(buffer, Some((header, bytes)));
        self.post(rail, (operation, Source::Buffer(sent, range), Purpose::None));
    }
}

/// Makes a frame or a record of the payload in `memory`, and says how to post it.
#[inline(always)]
pub(super) fn seal(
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
        let mut frame = [0; HEADER_BYTES + CONTROL_BYTES];
        let header = Header { sequence: 0, tag: OWN_TAG, credits: Credits::NONE };
        frame.write_parts(0, [&header.encode(), &it.encode()]);
        let source = self.source_of(rail, &frame)?;
        self.post(rail, (Operation::Send, source, purpose));
        Ok(())
    }

    /// For a few bytes of the transport's own, which no log keeps.
    pub(super) fn source_of<'a>(
        &mut self,
        rail: &mut Rail<F>,
        bytes: &'a [u8],
    ) -> Posted<Source<'a, F>> {
        if bytes.len() <= self.params.inline_bytes {
            return Ok(Source::Inline(bytes));
        }
        let mut buffer = self.take_buffer(rail, bytes.len())?;
        buffer.memory.write(0, bytes);
        Ok(Source::Buffer(Sent::new(buffer, None), 0..bytes.len()))
    }

    pub fn queue(&mut self, request: Pending) {
        self.outgoing.pending.push_back(request);
    }

    pub fn queue_disconnect(&mut self) {
        self.outgoing.has_said_disconnect = true;
        self.queue_last(Control::Disconnect);
    }

    /// Its last completion has [`Purpose::Disconnect`].
    pub fn queue_last(&mut self, message: Control) {
        let needs_read = self.params.link.completes_locally();
        let purpose = if needs_read { Purpose::None } else { Purpose::Disconnect };
        self.queue(Pending::Control(message, purpose));
        self.outgoing.pending.extend(needs_read.then_some(Pending::Read(Purpose::Disconnect)));
    }

    pub fn eviction(&self) -> Option<(Eviction, u64)> {
        self.outgoing.eviction
    }

    /// The fast path stops using it.
    pub fn set_eviction(&mut self, rail: &mut Rail<F>, eviction: Eviction, now_ns: u64) {
        self.outgoing.eviction = Some((eviction, now_ns));
        self.enter(rail, self.state);
    }

    pub fn has_said_disconnect(&self) -> bool {
        self.outgoing.has_said_disconnect
    }

    /// Whether one has yet to complete.
    pub fn has_read(&self, purpose: Purpose) -> bool {
        self.outgoing.pending.contains(&Pending::Read(purpose))
            || self.purposes().any(|it| it == purpose)
    }

    pub fn has_ordering_read(&self) -> bool {
        self.has_read(Purpose::OrderingRead)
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

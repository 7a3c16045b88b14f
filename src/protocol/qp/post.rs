//! A queue pair's requests. Every one is admitted, posted and entered in the accounts here.

use super::*;

/// Soft-iWARP hands TCP the very pages of an unsignaled request this long, and TCP may still read
/// them after a later request has completed. It copies a signaled one.
const UNCOPIED_BYTES: usize = 4096;
/// Where the link has no retry limit, a put's request this long is signaled, to show that the port
/// still works.
const WATCHED_BYTES: usize = 256 << 10;

/// Why a request cannot be posted now. What it waits for is sure to come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Completion,
    Credit,
    /// Nothing will announce it, so it is looked for at every tick.
    Tick,
    Connection(Role),
}

pub type Posted<T = ()> = Result<T, Wait>;

/// The local side of a request.
pub enum Source<'a, F: Fabric> {
    Inline(&'a [u8]),
    /// An inline frame, in the log's chunk.
    Chunk(Range<usize>),
    Buffer(Sent<F::Buffer>, Range<usize>),
    /// For a count, and for a result that nobody wants.
    Scratch,
    Memory(&'a F::Memory, Range<usize>),
}

type Request<'a, F> = (Operation, Source<'a, F>, Purpose);

pub(super) fn is_uncopied(link: Link, bytes: usize) -> bool {
    bytes >= UNCOPIED_BYTES && link.completes_locally()
}

impl<F: Fabric> Qp<F> {
    /// Posts a write, a read or an atomic.
    pub fn post_rma(&mut self, rail: &mut Rail<F>, request: Request<'_, F>) -> Posted {
        self.admit(rail, false).map(|()| self.post(rail, request))
    }

    /// Tells the peer's memory that a device atomic follows, so that after a break its absence shows
    /// that the atomic did not run.
    pub fn post_atomic_number(&mut self, rail: &mut Rail<F>, number: u8) -> Posted {
        self.admit(rail, false)?;
        let (write, bytes) = (Operation::Write(atomic_number_at(self.params.peer_line)), [number]);
        self.source_of(rail, &bytes).map(|source| self.post(rail, (write, source, Purpose::None)))
    }

    /// A read is answered by the peer's device, and only after all earlier requests have arrived.
    pub fn post_read(&mut self, rail: &mut Rail<F>, purpose: Purpose) -> Posted {
        self.admit(rail, false).map(|()| self.read_count(rail, purpose))
    }

    #[inline(never)]
    fn read_count(&mut self, rail: &mut Rail<F>, purpose: Purpose) {
        rail.counters().count_reads += u64::from(purpose == Purpose::Count);
        self.log.note_read(rail, self.outgoing.sequence);
        self.post(rail, (Operation::Read(self.params.peer_line), Source::Scratch, purpose));
    }

    /// Has the unsignaled requests, if any, get a completion. The WQE and the CQE for this are
    /// always there.
    #[cold]
    fn post_no_op(&mut self, rail: &mut Rail<F>) {
        self.take_back_budget(rail);
        if self.queue.unsignaled() > 0 && self.can_send() {
            rail.counters().flushes += 1;
            self.read_count(rail, Purpose::NoOp);
        }
    }

    /// Checks that one more request can be posted.
    #[inline(always)]
    pub(super) fn admit(&mut self, rail: &mut Rail<F>, is_send: bool) -> Posted {
        self.take_back_budget(rail);
        if !self.can_send() || self.queue.is_full() {
            Err(Wait::Completion)
        } else if is_send && self.queue.srq_credits() == 0 {
            Err(Wait::Credit)
        } else if self.queue.in_flight() < rail.free_cqes() {
            Ok(())
        } else {
            Err(self.wait(rail, CQES, rail.free_cqes() > 0))
        }
    }

    /// One that has its share of a resource must get some of that back. Any other joins the queue.
    #[cold]
    pub(super) fn wait(&mut self, rail: &mut Rail<F>, resource: usize, has_share: bool) -> Wait {
        if has_share {
            self.post_no_op(rail);
        } else {
            let was_waiting = mem::replace(&mut self.outgoing.waits_for[resource], true);
            rail.wait_for(resource, (!was_waiting).then_some(self.id));
        }
        Wait::Completion
    }

    /// The rail has taken it off the list of those who wait for a resource.
    pub fn stop_waiting(&mut self, resource: usize) {
        self.outgoing.waits_for[resource] = false;
    }

    /// The rail has taken it off the list of those with unsignaled requests.
    pub fn unlist(&mut self, rail: &mut Rail<F>) {
        self.outgoing.is_listed = false;
        self.take_back_budget(rail);
        self.log.give_buffers(rail, self.queue.buffers().len());
        self.post_no_op(rail);
    }

    pub(super) fn list(&mut self, rail: &mut Rail<F>) {
        if !mem::replace(&mut self.outgoing.is_listed, true) {
            rail.unsignaled().push(self.id);
        }
    }

    /// Posts a request that was admitted.
    #[inline(always)]
    pub(super) fn post(&mut self, rail: &mut Rail<F>, (operation, source, purpose): Request<F>) {
        let (ConnectionParams { link, inline_bytes, .. }, queue) = (self.params, &mut self.queue);
        let (mut is_short, mut is_long) = (rail.spare_cqes() == 0, false);
        let is_write = matches!(operation, Operation::Write(_));
        let data = match &source {
            Source::Inline(bytes) => Data::Inline(bytes),
            Source::Chunk(range) => Data::Inline(&self.log.chunk().bytes()[range.clone()]),
            Source::Buffer(sent, range) => {
                let buffer = sent.buffer();
                is_short |= rail.free_list(buffer.class()).is_low();
                is_long = is_uncopied(link, range.len());
                Data::Buffer(&*buffer.memory, range.clone())
            }
            Source::Scratch => Data::Buffer(&self.scratch, 0..COUNT_BYTES),
            &Source::Memory(memory, ref range) => {
                is_long = range.len() >= WATCHED_BYTES && link.has_no_retry_limit();
                let inline = is_write && range.len() <= inline_bytes;
                Data::Memory { memory, range: range.clone(), inline }
            }
        };
        let (is_send, unsignaled) = (operation == Operation::Send, queue.unsignaled());
        let is_inline = data.is_inline();
        let signaled =
            purpose != Purpose::None || is_short || is_long || queue.room_unsignaled(is_send) == 0;
        let is_read = matches!(operation, Operation::Read(_));
        let id = WorkId::Send { qp: self.id, unsignaled, is_read }.encode();
        let request = WorkRequest { id, signaled, operation, data };
        let result = match self.outgoing.is_chaining {
            false => self.handle.post(request),
            true => self.handle.chain(request),
        };

        rail.counters().work_requests += 1;
        rail.counters().inline_requests += u64::from(is_inline);
        // A batch holds a CQE for its no-op, and hands it to the request that ends it.
        rail.take_cqes(usize::from(unsignaled == 0) + usize::from(!signaled));
        queue.add_requests(1, is_send.into());
        let has_buffer = matches!(source, Source::Buffer(..));
        if let Source::Buffer(sent, _) = source {
            queue.add_buffer(sent);
        }
        if signaled {
            queue.end_batch(purpose, is_read);
        }
        if has_buffer || !signaled {
            self.list(rail);
        }
        result.unwrap_or_else(|error| self.fail(rail, error));
        if is_short && purpose != Purpose::NoOp {
            rail.notify(Notice::Short);
        }
    }

    /// Requests now wait for [`end_chain`](Self::end_chain), to share one call of the driver.
    pub fn start_chain(&mut self) -> QpId {
        self.outgoing.is_chaining = true;
        self.id
    }

    pub fn end_chain(&mut self, rail: &mut Rail<F>) {
        self.outgoing.is_chaining = false;
        self.handle.post_chain().unwrap_or_else(|error| self.fail(rail, error));
    }

    /// Keeps a send's or a write's completion that has come before an earlier read's, and says whether
    /// it has.
    pub fn keep_if_early(&mut self) -> bool {
        self.params.overtakes_reads && self.queue.keep_if_early()
    }

    /// Gives up such a completion once its turn has come, with its number of unsignaled requests.
    pub fn take_early(&mut self) -> Option<u16> {
        self.queue.take_early()
    }

    /// Takes the completion of a request that had `unsignaled` ones before it.
    pub fn complete_send(&mut self, rail: &mut Rail<F>, unsignaled: u16) -> Purpose {
        rail.counters().send_completions += 1;
        let Batch { requests, buffers, purpose, .. } = self.queue.complete();
        if purpose != Purpose::None && !self.id.is_rma() {
            load_count(&self.scratch).into_iter().for_each(|count| self.collect(rail, count));
        }
        (0..buffers).for_each(|_| self.log.keep(rail, self.queue.take_buffer()));
        self.health.was_answered |=
            purpose != Purpose::None || !self.params.link.completes_locally();
        rail.give_cqes(usize::from(requests));
        // The oldest batch is done even so, but the newest would now wait for ever. cxgb4 does this.
        if requests != unsignaled + 1 {
            self.fail(rail, Status::Other("the driver lost a completion"));
        }
        match purpose {
            Purpose::Stripe | Purpose::None => self.health.was_heard |= self.id.is_rma(),
            Purpose::Keepalive => {
                self.health.keepalive = None;
                self.log.free_spare_chunks();
            }
            _ => {}
        }
        purpose
    }

    /// Takes the peer's count.
    pub fn collect(&mut self, rail: &mut Rail<F>, count: u16) {
        // The peer may have counted frames of a budget that the accounts do not have yet.
        let next = self.outgoing.sequence.wrapping_add(self.outgoing.granted as u16);
        self.log.collect(rail, next, count).unwrap_or_else(|error| self.fail(rail, error));
    }

    /// Those of the signaled requests in flight.
    pub fn purposes(&self) -> impl Iterator<Item = Purpose> {
        self.queue.purposes()
    }
}

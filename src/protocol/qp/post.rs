//! A queue pair's requests. Every one is admitted, posted and entered in the accounts here.

use super::*;

/// Where results that nobody wants land in the rail's scratch memory.
pub const SINK: Range<usize> = 8..16;
/// What a no-op writes over the first word of the peer's scratch memory. Nothing ever changes it.
const ZERO: Range<usize> = 16..24;
/// A batch ends once it holds this many, so that the few buffers in use stay in the CPU's cache.
const SIGNAL_BYTES: usize = 48 << 10;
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
    Connection(Role),
}

pub type Posted<T = ()> = Result<T, Wait>;

/// The local side of a request.
pub enum Source<'a, F: Fabric> {
    /// In the rail's inline frame.
    Inline(Range<usize>),
    Buffer(SendBuffer<F::Buffer>, Range<usize>),
    Scratch(Range<usize>),
    Memory(&'a F::Memory, Range<usize>),
}

type Request<'a, F> = (Operation, Source<'a, F>, Purpose);

impl<F: Fabric> Qp<F> {
    /// Posts a write, a read or an atomic.
    pub fn post_rma(&mut self, rail: &mut Rail<F>, request: Request<'_, F>) -> Posted {
        self.admit(rail, false).map(|()| self.post(rail, request))
    }

    /// A read is answered by the peer's device, and only after all earlier requests have arrived.
    pub fn post_read(&mut self, rail: &mut Rail<F>, purpose: Purpose) -> Posted {
        let read = Operation::Read(self.terms.peer_scratch);
        self.post_rma(rail, (read, Source::Scratch(SINK), purpose))
    }

    /// Has the unsignaled requests, if any, get a completion. The WQE and the CQE for this are
    /// always there. An empty write would do, but bnxt_re gives one the length of the request
    /// before it.
    #[cold]
    fn post_no_op(&mut self, rail: &mut Rail<F>) {
        self.take_back_budget(rail);
        if self.queue.unsignaled.requests > 0 && self.can_send() {
            rail.counters().flushes += 1;
            let write = Operation::Write(self.terms.peer_scratch);
            self.post(rail, (write, Source::Scratch(ZERO), Purpose::NoOp));
        }
    }

    /// Checks that one more request can be posted.
    #[inline(always)]
    pub(super) fn admit(&mut self, rail: &mut Rail<F>, is_send: bool) -> Posted {
        self.take_back_budget(rail);
        if !self.can_send() || self.queue.in_flight >= self.queue.depth {
            Err(Wait::Completion)
        } else if is_send && self.queue.srq_credits == 0 {
            Err(Wait::Credit)
        } else if self.queue.in_flight < rail.free_cqes() {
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
        let (Terms { link, inline_bytes, .. }, queue) = (self.terms, &mut self.queue);
        let (mut is_short, mut is_long) = (rail.spare_cqes() == 0, false);
        let is_write = matches!(operation, Operation::Write(_));
        let data = match &source {
            Source::Inline(range) => Data::Inline(&rail.inline_frame()[range.clone()]),
            Source::Buffer(SendBuffer { memory, class, .. }, range) => {
                is_short |= rail.free_list(*class).is_low();
                is_long = queue.unsignaled_bytes + memory.capacity() >= SIGNAL_BYTES
                    || (range.len() >= UNCOPIED_BYTES && link.completes_locally());
                Data::Buffer(&**memory, range.clone())
            }
            Source::Scratch(range) => Data::Buffer(rail.scratch(), range.clone()),
            &Source::Memory(memory, ref range) => {
                is_long = range.len() >= WATCHED_BYTES && link.has_no_retry_limit();
                let inline = is_write && range.len() <= inline_bytes;
                Data::Memory { memory, range: range.clone(), inline }
            }
        };
        let (is_send, unsignaled) = (operation == Operation::Send, queue.unsignaled.requests);
        let is_inline = matches!(data, Data::Inline(_) | Data::Memory { inline: true, .. });
        let signaled =
            purpose != Purpose::None || is_short || is_long || queue.room_unsignaled(is_send) == 0;
        let id = WorkId::Send { qp: self.id, unsignaled: unsignaled.into() }.encode();
        let result = self.handle.post(WorkRequest { id, signaled, operation, data });

        rail.counters().work_requests += 1;
        rail.counters().inline_requests += u64::from(is_inline);
        // A batch holds a CQE for its no-op, and hands it to the request that ends it.
        rail.take_cqes(usize::from(unsignaled == 0) + usize::from(!signaled));
        queue.add_requests(1, is_send);
        if let Source::Buffer(buffer, _) = source {
            queue.add_buffer(buffer);
        }
        match signaled {
            true => queue.end_batch(purpose),
            false => self.list(rail),
        }
        result.unwrap_or_else(|error| self.fail(rail, error));
        if is_short && purpose != Purpose::NoOp {
            rail.notify(Notice::Short);
        }
    }

    /// Takes the completion of a request that had `unsignaled` ones before it.
    pub fn complete_send(&mut self, rail: &mut Rail<F>, unsignaled: u32) -> Purpose {
        rail.counters().send_completions += 1;
        let Batch { requests, purpose, .. } = self.queue.complete(|it| rail.give_buffer(it));
        rail.give_cqes(usize::from(requests));
        // The oldest batch is done even so, but the newest would now wait for ever. cxgb4 does this.
        if u32::from(requests) != unsignaled + 1 {
            self.fail(rail, Status::Other("the driver lost a completion"));
        }
        match purpose {
            Purpose::Stripe(_) | Purpose::None => self.health.was_heard |= self.id.is_rma(),
            Purpose::Keepalive => self.health.keepalive = None,
            _ => {}
        }
        purpose
    }

    /// Those of the signaled requests in flight.
    pub fn purposes(&self) -> impl Iterator<Item = Purpose> {
        self.queue.signaled.iter().map(|batch| batch.purpose)
    }
}

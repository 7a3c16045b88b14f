//! A queue pair's sending half. Every request is admitted, posted, and entered in the accounts here.

use std::ops::Range;
use std::sync::Arc;

use super::credits::SendCredits;
use super::eager_rdma::RingWriter;
use super::fast_path::{Budget, FastPath, MAX_BUDGET_BYTES};
use super::send_queue::{Batch, MAX_HELD_BYTES, Purpose, SendQueue};
use crate::lock::Lock;
use crate::protocol::counters::Counters;
use crate::protocol::fabric::{Data, Fabric, Operation, QueuePair, Remote, WorkRequest};
use crate::protocol::fault::{Fault, Status};
use crate::protocol::ids::{QpId, WorkId};
use crate::protocol::rail::{CQES, Notice, Rail, SendBuffer};
use crate::protocol::wire::frame::{
    Control, Credits, HEADER_BYTES, Header, OWN_TAG, PAYLOAD_OFFSET,
};
use crate::protocol::wire::{Bytes, Parts, WireError, record};

/// Where results that nobody wants land in the rail's scratch memory.
const SINK: Range<usize> = 8..16;

/// What a no-op writes over the first word of the peer's scratch memory. Nothing ever changes it.
const ZERO: Range<usize> = 16..24;

/// Soft-iWARP hands TCP the very pages of an unsignaled request this long, and TCP may still read
/// them after a later request has completed. It copies a signaled one.
const UNCOPIED_BYTES: usize = 4096;

/// Where the link has no retry limit, a put's request this long is signaled, to show that the port
/// still works.
const WATCHED_BYTES: usize = 256 << 10;

/// One budget takes at most this part of the rail's spare CQEs, so that many peers can have one.
const BUDGETS_PER_RAIL: usize = 32;

/// Why a request cannot be posted now. What it waits for is sure to come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    Completion,
    Credit,
}

/// A frame's payload.
pub enum Payload<'a, B> {
    Parts(Parts<'a>),
    /// This many bytes that are in a send buffer already. It is taken if the frame goes.
    Buffer(&'a mut Option<SendBuffer<B>>, usize),
}

impl<B> Payload<'_, B> {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Parts([header, data]) => header.len() + data.len(),
            Self::Buffer(_, bytes) => *bytes,
        }
    }
}

/// The local side of a request.
enum Source<'a, F: Fabric> {
    /// In the rail's inline frame.
    Inline(Range<usize>),
    Buffer(SendBuffer<F::Buffer>, Range<usize>),
    Scratch(Range<usize>),
    Memory(&'a F::Memory, Range<usize>),
}

/// The endpoint's fast path, while this queue pair serves it.
struct Served<F: Fabric> {
    fast_path: Arc<Lock<FastPath<F>>>,
}

impl<F: Fabric> Drop for Served<F> {
    fn drop(&mut self) {
        self.fast_path.lock().queue_pair = None;
    }
}

/// How the peer receives SENDs.
pub enum PeerQueue {
    /// In a shared queue, so that they take the send queue's SRQ credits.
    Shared,
    PerPeer(SendCredits),
    /// Only control messages are sent.
    Service,
}

pub struct Sender<F: Fabric> {
    /// These two come first, so that the queue pair is destroyed before the buffers that it uses.
    handle: F::QueuePair,
    served: Option<Served<F>>,
    id: QpId,
    queue: SendQueue<F::Buffer>,
    peer_queue: PeerQueue,
    peer_scratch: Remote,
    ring: Option<RingWriter>,
    sequence: u16,
    messages: u64,
    /// The sends of the budget that the fast path has.
    granted: usize,
    is_open: bool,
    /// Whether the rail lists it as having unsignaled requests.
    is_listed: bool,
    /// One bit for each resource that it is queued for.
    waits: u8,
    fault: Option<Fault>,
}

impl<F: Fabric> Sender<F> {
    pub fn new(
        (handle, id): (F::QueuePair, QpId),
        queue: SendQueue<F::Buffer>,
        peer_queue: PeerQueue,
        peer_scratch: Remote,
    ) -> Self {
        Self {
            handle,
            served: None,
            id,
            queue,
            peer_queue,
            peer_scratch,
            ring: None,
            sequence: 0,
            messages: 0,
            granted: 0,
            is_open: false,
            is_listed: false,
            waits: 0,
            fault: None,
        }
    }

    pub fn handle(&self) -> &F::QueuePair {
        &self.handle
    }

    /// A budget's sends are in it only once the budget has been taken back.
    pub fn queue(&self) -> &SendQueue<F::Buffer> {
        &self.queue
    }

    pub fn messages(&self) -> u64 {
        self.messages
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn open(&mut self) {
        self.is_open = self.fault.is_none();
    }

    pub fn close(&mut self, rail: &mut Rail<F>) {
        self.take_back_budget(rail);
        (self.is_open, self.served) = (false, None);
    }

    /// Notes a fault. A cause replaces the flushes and the disconnection that it brought about.
    #[cold]
    pub fn fail(&mut self, rail: &mut Rail<F>, fault: Fault) {
        let fault = match fault {
            Fault::Device(error) if error.is_refused_post() => Status::Flushed.into(),
            fault => fault,
        };
        let vagueness = |fault: &Fault| match fault {
            Fault::Completion(Status::Flushed) => 2,
            Fault::Disconnected => 1,
            _ => 0,
        };
        match &self.fault {
            None => rail.notify(Notice::Broken(self.id)),
            Some(known) if vagueness(&fault) < vagueness(known) => {}
            Some(_) => return,
        }
        self.fault = Some(fault);
        self.close(rail);
    }

    /// Gives the rail all that was still held, once the queue pair has been destroyed.
    pub fn into_remains(self) -> impl FnOnce(&mut Rail<F>) + use<F> {
        let queue = self.queue;
        |rail| {
            rail.give_cqes(queue.in_flight() + usize::from(queue.unsignaled() > 0));
            queue.into_buffers().for_each(|buffer| rail.free_lists().give(buffer));
        }
    }

    pub fn describe(&self) -> String {
        let mut line = format!("{} requests in flight", self.queue.in_flight());
        match &self.peer_queue {
            PeerQueue::Shared => line += &format!(", {} send credits", self.queue.srq_credits()),
            PeerQueue::PerPeer(it) => line += &format!(", {} receive credits", it.available()),
            PeerQueue::Service => {}
        }
        line.extend(self.ring.map(|it| format!(", {} bytes free in its ring", it.free_bytes())));
        line
    }
}

/// The budget.
impl<F: Fabric> Sender<F> {
    pub fn serve(&mut self, fast_path: Arc<Lock<FastPath<F>>>) {
        let id = WorkId::Send { qp: self.id, unsignaled: 0 }.encode();
        fast_path.lock().queue_pair = Some((self.handle.clone(), id));
        self.served = Some(Served { fast_path });
    }

    /// Lets the fast path send messages of up to `max_bytes` until one must be signaled.
    pub fn grant_budget(&mut self, rail: &mut Rail<F>, max_bytes: usize, max_burst: u64) {
        let Some(Served { fast_path }) = self.served.as_ref().filter(|_| self.granted == 0) else {
            return;
        };
        let framing_bytes = self.framing_bytes(self.ring.is_some());
        let Some(inline_bytes) = rail.inline_bytes().checked_sub(framing_bytes) else { return };
        let max_bytes = max_bytes.min(inline_bytes).min(MAX_BUDGET_BYTES) as u8;
        let credits = match (&self.ring, &self.peer_queue) {
            (Some(ring), _) => ring.free_bytes() / record::stride_bytes(MAX_BUDGET_BYTES),
            (None, PeerQueue::PerPeer(credits)) => credits.available(),
            (None, _) => usize::MAX,
        };
        let wqes = self.queue.room_unsignaled(self.ring.is_none() && self.sends_to_srq());
        let cqes = rail.spare_cqes().saturating_sub(self.queue.in_flight()) / BUDGETS_PER_RAIL;
        self.granted = wqes.min(credits).min(cqes);
        if self.granted > 0 {
            let (sends, sequence, ring) = (self.granted as u32, self.sequence, self.ring);
            fast_path.lock().budget =
                Budget { sends, max_bytes, max_burst, sequence, ring, error: None };
            // One more is for the no-op that may have to follow them.
            rail.take_cqes(self.granted + 1);
            self.list(rail);
        }
    }

    #[inline(always)]
    pub fn take_back_budget(&mut self, rail: &mut Rail<F>) {
        if self.granted > 0 {
            self.enter_budget(rail);
        }
    }

    #[inline(never)]
    fn enter_budget(&mut self, rail: &mut Rail<F>) {
        let Served { fast_path } = self.served.as_ref().expect("a budget has its fast path");
        let budget = std::mem::take(&mut fast_path.lock().budget);
        let granted = std::mem::take(&mut self.granted);
        let sends = granted - budget.sends as usize;
        let starts_batch = sends > 0 && self.queue.unsignaled() == 0;
        rail.give_cqes(granted + 1 - sends - usize::from(starts_batch));
        (self.sequence, self.ring) = (budget.sequence, budget.ring);
        self.queue.add_requests(sends, self.ring.is_none() && self.sends_to_srq());
        if let (None, PeerQueue::PerPeer(credits)) = (self.ring, &mut self.peer_queue) {
            credits.spend(sends);
        }
        self.messages += sends as u64;
        self.count_budget_sends(rail.counters(), sends as u64);
        if let Some(error) = budget.error {
            self.fail(rail, error.into());
        }
    }

    /// Adds the sends of a budget that has not been taken back.
    pub fn add_counts(&self, counters: &mut Counters) {
        if let Some(Served { fast_path }) = self.served.as_ref().filter(|_| self.granted > 0) {
            let left = fast_path.lock().budget.sends;
            self.count_budget_sends(counters, self.granted as u64 - u64::from(left));
        }
    }

    fn count_budget_sends(&self, counters: &mut Counters, sends: u64) {
        counters.messages_sent += sends;
        counters.work_requests += sends;
        counters.inline_requests += sends;
        counters.header_bytes += sends * self.framing_bytes(self.ring.is_some()) as u64;
        *if self.ring.is_some() { &mut counters.ring_writes } else { &mut counters.sends } += sends;
    }
}

/// Frames.
impl<F: Fabric> Sender<F> {
    fn sends_to_srq(&self) -> bool {
        matches!(self.peer_queue, PeerQueue::Shared)
    }

    fn framing_bytes(&self, by_ring: bool) -> usize {
        match &self.ring {
            Some(ring) if by_ring => record::framing_bytes(ring.has_checksum()),
            _ => HEADER_BYTES,
        }
    }

    pub fn set_ring(&mut self, rail: &mut Rail<F>, ring: RingWriter) -> Result<(), WireError> {
        self.take_back_budget(rail);
        self.ring.replace(ring).map_or(Ok(()), |_| Err(WireError::Bad("control frame")))
    }

    /// Whether the peer's ring has room for a frame, if it takes one of that size at all.
    #[inline(always)]
    pub fn ring_has_room(&mut self, rail: &mut Rail<F>, bytes: usize) -> Option<bool> {
        self.take_back_budget(rail);
        let ring = self.ring.as_ref().filter(|ring| ring.suits(bytes))?;
        Some(record::stride_bytes(bytes) <= ring.free_bytes())
    }

    #[inline(never)]
    pub fn add_credits(
        &mut self,
        rail: &mut Rail<F>,
        (receives, ring_units): (usize, usize),
    ) -> Result<(), WireError> {
        const BAD: WireError = WireError::Bad("kind of credit");
        self.take_back_budget(rail);
        match &mut self.peer_queue {
            PeerQueue::PerPeer(credits) => credits.add(receives)?,
            _ if receives > 0 => return Err(BAD),
            _ => {}
        }
        if ring_units > 0 { self.ring.as_mut().ok_or(BAD)?.credit(ring_units) } else { Ok(()) }
    }

    /// Posts a frame of `messages`. `credits` is called only if the frame goes.
    #[inline(always)]
    pub fn send_frame(
        &mut self,
        rail: &mut Rail<F>,
        by_ring: bool,
        (tag, messages): (u8, usize),
        payload: Payload<'_, F::Buffer>,
        credits: impl FnOnce() -> Credits,
    ) -> Result<(), Blocked> {
        self.admit(rail, !by_ring)?;
        if !by_ring && matches!(&self.peer_queue, PeerQueue::PerPeer(it) if it.available() == 0) {
            return Err(Blocked::Credit);
        }
        let framing_bytes = self.framing_bytes(by_ring);
        let sequence = self.sequence;
        self.post_frame(rail, by_ring, payload, Purpose::None, || Header {
            sequence,
            tag,
            credits: credits(),
        })?;
        self.sequence = self.sequence.wrapping_add(1);
        self.messages += messages as u64;
        if let (false, PeerQueue::PerPeer(credits)) = (by_ring, &mut self.peer_queue) {
            credits.spend(1);
        }
        let counters = rail.counters();
        counters.messages_sent += messages as u64;
        counters.header_bytes += framing_bytes as u64;
        *if by_ring { &mut counters.ring_writes } else { &mut counters.sends } += 1;
        Ok(())
    }

    /// It takes a buffer from the peer's reserve, and so needs no receive credit.
    pub fn send_control(
        &mut self,
        rail: &mut Rail<F>,
        purpose: Purpose,
        control: Control,
    ) -> Result<(), Blocked> {
        self.admit(rail, true)?;
        let header = Header { sequence: 0, tag: OWN_TAG, credits: Credits::NONE };
        self.post_frame(rail, false, Payload::Parts([&control.encode(), &[]]), purpose, || header)
    }

    #[inline(always)]
    fn post_frame(
        &mut self,
        rail: &mut Rail<F>,
        by_ring: bool,
        payload: Payload<'_, F::Buffer>,
        purpose: Purpose,
        header: impl FnOnce() -> Header,
    ) -> Result<(), Blocked> {
        let bytes = payload.bytes();
        let mut buffer = match payload {
            Payload::Parts(parts) if bytes + self.framing_bytes(by_ring) <= rail.inline_bytes() => {
                rail.inline_frame().write_parts(PAYLOAD_OFFSET, parts);
                let (range, operation) = self.seal(rail.inline_frame(), by_ring, bytes, header());
                self.post(rail, operation, Source::Inline(range), purpose);
                return Ok(());
            }
            Payload::Parts(parts) => {
                let mut buffer = self.take_buffer(rail, bytes)?;
                buffer.memory().write_parts(PAYLOAD_OFFSET, parts);
                buffer
            }
            Payload::Buffer(buffer, _) => buffer.take().expect("the payload is in it"),
        };
        let (range, operation) = self.seal(buffer.memory(), by_ring, bytes, header());
        self.post(rail, operation, Source::Buffer(buffer, range), purpose);
        Ok(())
    }

    #[inline(always)]
    fn seal(
        &mut self,
        memory: &mut (impl Bytes + ?Sized),
        by_ring: bool,
        bytes: usize,
        header: Header,
    ) -> (Range<usize>, Operation) {
        let Some(ring) = self.ring.as_mut().filter(|_| by_ring) else {
            return (header.seal(memory, bytes), Operation::Send);
        };
        if ring.has_checksum() {
            memory.zero(PAYLOAD_OFFSET + bytes..record::stride_bytes(bytes));
        }
        let range = record::seal(memory, bytes, header, ring.has_checksum());
        let to = ring.advance(bytes).plus(range.start);
        (range, Operation::Write(to))
    }

    #[inline(always)]
    pub fn take_buffer(
        &mut self,
        rail: &mut Rail<F>,
        payload_bytes: usize,
    ) -> Result<SendBuffer<F::Buffer>, Blocked> {
        let free_lists = rail.free_lists();
        let class = free_lists.class_for(payload_bytes);
        let available_bytes = free_lists.available_bytes(class);
        if available_bytes > 0 && self.queue.held_bytes() >= available_bytes.min(MAX_HELD_BYTES) {
            return Err(self.wait_for_own_share(rail));
        }
        free_lists.take(class).ok_or_else(|| self.wait_for(rail, class))
    }
}

/// Requests.
impl<F: Fabric> Sender<F> {
    /// Posts a write, a read or an atomic. With no memory, an atomic's result is dropped.
    #[inline(always)]
    pub fn post_rma(
        &mut self,
        rail: &mut Rail<F>,
        operation: Operation,
        memory: Option<&F::Memory>,
        range: Range<usize>,
        purpose: Purpose,
    ) -> Result<(), Blocked> {
        self.admit(rail, false)?;
        match memory {
            Some(memory) => self.post(rail, operation, Source::Memory(memory, range), purpose),
            None => self.post_scratch(rail, operation, SINK, purpose),
        }
        Ok(())
    }

    /// A read is answered by the peer's device, and only after all earlier requests have arrived.
    pub fn post_read(&mut self, rail: &mut Rail<F>, purpose: Purpose) -> Result<(), Blocked> {
        self.admit(rail, false)?;
        self.post_scratch(rail, Operation::Read(self.peer_scratch), SINK, purpose);
        Ok(())
    }

    /// Has the unsignaled requests, if any, get a completion. The WQE and the CQE for this are
    /// always there. An empty write would do, but bnxt_re gives one the length of the request
    /// before it.
    pub fn post_no_op(&mut self, rail: &mut Rail<F>) {
        self.take_back_budget(rail);
        if self.queue.unsignaled() > 0 && self.is_open {
            rail.counters().flushes += 1;
            self.post_scratch(rail, Operation::Write(self.peer_scratch), ZERO, Purpose::NoOp);
        }
    }

    #[inline(never)]
    fn post_scratch(
        &mut self,
        rail: &mut Rail<F>,
        operation: Operation,
        range: Range<usize>,
        purpose: Purpose,
    ) {
        self.post(rail, operation, Source::Scratch(range), purpose);
    }

    /// Checks that one more request can be posted, which is a SEND if `is_send`.
    #[inline(always)]
    pub fn admit(&mut self, rail: &mut Rail<F>, is_send: bool) -> Result<(), Blocked> {
        self.take_back_budget(rail);
        if !self.is_open || !self.queue.has_room() {
            Err(Blocked::Completion)
        } else if is_send && self.sends_to_srq() && self.queue.srq_credits() == 0 {
            Err(Blocked::Credit)
        } else if self.queue.in_flight() < rail.free_cqes() {
            Ok(())
        } else if rail.free_cqes() == 0 {
            Err(self.wait_for(rail, CQES))
        } else {
            Err(self.wait_for_own_share(rail))
        }
    }

    /// It has its share of a resource, and must get some of that back.
    #[cold]
    fn wait_for_own_share(&mut self, rail: &mut Rail<F>) -> Blocked {
        self.post_no_op(rail);
        Blocked::Completion
    }

    #[cold]
    fn wait_for(&mut self, rail: &mut Rail<F>, resource: usize) -> Blocked {
        if self.waits & 1 << resource == 0 {
            self.waits |= 1 << resource;
            rail.add_waiter(resource, self.id);
        }
        if resource != CQES && rail.free_lists().start_growing(resource) {
            rail.notify(Notice::Empty(resource));
        }
        rail.notify(Notice::Short);
        Blocked::Completion
    }

    /// The rail has taken it off the list of those who wait for a resource.
    pub fn stop_waiting(&mut self, resource: usize) {
        self.waits &= !(1 << resource);
    }

    /// The rail has taken it off the list of those with unsignaled requests.
    pub fn unlist(&mut self, rail: &mut Rail<F>) {
        self.is_listed = false;
        self.post_no_op(rail);
    }

    fn list(&mut self, rail: &mut Rail<F>) {
        if !std::mem::replace(&mut self.is_listed, true) {
            rail.list_unsignaled(self.id);
        }
    }

    /// Posts a request that was admitted.
    #[inline(always)]
    fn post(
        &mut self,
        rail: &mut Rail<F>,
        operation: Operation,
        mut source: Source<'_, F>,
        purpose: Purpose,
    ) {
        let takes_srq_credit = matches!(operation, Operation::Send) && self.sends_to_srq();
        let (mut is_short, mut is_long) = (rail.spare_cqes() == 0, false);
        match &source {
            Source::Buffer(buffer, range) => {
                is_short |= rail.free_lists().is_low(buffer.class());
                is_long = self.queue.has_bytes_to_return(buffer.capacity())
                    || (range.len() >= UNCOPIED_BYTES && rail.link().completes_locally());
            }
            Source::Memory(_, range) => {
                is_long = range.len() >= WATCHED_BYTES && rail.link().has_no_retry_limit();
            }
            Source::Inline(_) | Source::Scratch(_) => {}
        }
        let signaled = purpose != Purpose::None
            || is_short
            || is_long
            || self.queue.room_unsignaled(takes_srq_credit) == 0;
        let inline_bytes = rail.inline_bytes();
        let data = match &mut source {
            Source::Inline(range) => Data::Inline(&rail.inline_frame()[range.clone()]),
            Source::Buffer(buffer, range) => Data::Buffer(&*buffer.memory(), range.clone()),
            Source::Scratch(range) => Data::Buffer(rail.scratch(), range.clone()),
            Source::Memory(memory, range) => Data::Memory {
                memory: *memory,
                inline: matches!(operation, Operation::Write(_)) && range.len() <= inline_bytes,
                range: range.clone(),
            },
        };
        let is_inline = matches!(data, Data::Inline(_) | Data::Memory { inline: true, .. });
        let unsignaled = self.queue.unsignaled();
        let id = WorkId::Send { qp: self.id, unsignaled: unsignaled as u32 }.encode();
        let result = self.handle.post(WorkRequest { id, signaled, operation, data });

        rail.counters().work_requests += 1;
        rail.counters().inline_requests += u64::from(is_inline);
        // A batch holds a CQE for its no-op, and hands it to the request that ends it.
        rail.take_cqes(usize::from(unsignaled == 0) + usize::from(!signaled));
        self.queue.add_requests(1, takes_srq_credit);
        if let Source::Buffer(buffer, _) = source {
            self.queue.add_buffer(buffer);
        }
        if signaled {
            self.queue.end_batch(purpose);
        } else {
            self.list(rail);
        }
        if let Err(error) = result {
            self.fail(rail, error.into());
        }
        if is_short && purpose != Purpose::NoOp {
            rail.notify(Notice::Short);
        }
    }

    /// Takes the completion of a signaled request that had `unsignaled` ones before it.
    #[inline(always)]
    pub fn complete(&mut self, rail: &mut Rail<F>, unsignaled: u32) -> Purpose {
        rail.counters().send_completions += 1;
        let Batch { requests, purpose, .. } =
            self.queue.complete(|buffer| rail.free_lists().give(buffer));
        rail.give_cqes(requests.into());
        // The oldest batch is done even so, but the newest would now wait for ever. cxgb4 does this.
        if u32::from(requests) != unsignaled + 1 {
            self.fail(rail, Status::Other("the driver lost a completion").into());
        }
        purpose
    }
}

//! The send queue: checks requests, cuts them into packets and completes them in order.
//!
//! Requests are numbered from zero, and `freed <= completed <= sent <= posted`.

use std::collections::VecDeque;
use std::io::Read;

use crate::engine::Engine;
use crate::queue_pair::{PSN_MASK, QueuePair};
use crate::queues::{Entry, SgeList, measure};
use crate::wire::Kind;
use crate::{
    Access, Atomic, Completion, Error, Event, Header, Memory, Opcode, Operation, Payload, Profile,
    QpState, SendRequest, Service, Status, Violation, Wire,
};

const TIMEOUT_UNIT_NS: u64 = 4096;
const RNR_DELAY_NS: u64 = 1_000_000;

struct Request {
    id: u64,
    operation: Operation,
    /// Empty if the bytes are inline.
    sges: SgeList,
    length: u32,
    signaled: bool,
    solicited: bool,
    fenced: bool,
    /// Whether it has completed ahead of an earlier read.
    is_reported: bool,
    digest: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Requester {
    /// Posted and not completed, oldest first.
    requests: VecDeque<Request>,
    /// The inline payloads not yet transmitted, end to end.
    inline: VecDeque<u8>,
    pub(crate) freed: u64,
    completed: u64,
    acknowledged: u64,
    sent: u64,
    /// Bytes of request number `sent` that have left.
    offset: u32,
    pub(crate) psn: u32,
    reads_in_flight: u8,
    /// Request number `sent` has a bad buffer, and fails once those before it complete.
    faulted: bool,
    /// How the requests in flight will fail if the peer stays as it is.
    stall: Option<Status>,
    deadline_ns: Option<u64>,
}

impl Operation {
    #[inline]
    fn fetches(&self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..))
    }

    fn opcode(&self) -> Opcode {
        match self {
            Self::Send | Self::SendWithImmediate(_) | Self::SendTo(_) => Opcode::Send,
            Self::Write(_) => Opcode::Write,
            Self::Read(_) => Opcode::Read,
            Self::Atomic(_, Atomic::FetchAdd(_)) => Opcode::FetchAdd,
            Self::Atomic(..) => Opcode::CompareSwap,
        }
    }

    #[inline]
    fn local_access(&self, profile: &Profile) -> Access {
        match self {
            Self::Read(_) if profile.iwarp => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            Self::Read(_) | Self::Atomic(..) => Access::LOCAL_WRITE,
            _ => Access::LOCAL_READ,
        }
    }
}

impl Request {
    /// Fills in what this request's packet says, `offset` bytes in. Returns an atomic's operands.
    #[inline(always)]
    fn describe(&self, header: &mut Header, offset: u32) -> Option<[u64; 2]> {
        let left = self.length - offset;
        header.total = self.length;
        header.solicited = self.solicited;
        header.wants_ack = self.signaled;
        header.length = left.min(header.mtu_bytes.into()) as u16;
        header.last = self.operation.fetches() || left == u32::from(header.length);
        match self.operation {
            Operation::Send => {}
            Operation::SendWithImmediate(word) => {
                (header.kind, header.key) = (Kind::SendWithImmediate, word)
            }
            Operation::SendTo(to) => {
                header.kind = Kind::Datagram;
                (header.destination, header.destination_qp, header.key) = (to.lid, to.qp, to.qkey);
            }
            Operation::Write(remote) => {
                (header.kind, header.address, header.key) =
                    (Kind::Write, remote.address, remote.key);
            }
            Operation::Read(remote) => {
                (header.kind, header.address, header.key) =
                    (Kind::Read, remote.address, remote.key);
                header.length = 0;
            }
            Operation::Atomic(remote, atomic) => {
                let (kind, operands) = match atomic {
                    Atomic::FetchAdd(addend) => (Kind::FetchAdd, [addend, 0]),
                    Atomic::CompareSwap { expected, new } => (Kind::CompareSwap, [expected, new]),
                };
                (header.kind, header.address, header.key) = (kind, remote.address, remote.key);
                header.length = size_of_val(&operands) as u16;
                return Some(operands);
            }
        }
        None
    }
}

impl QueuePair {
    /// Checks every rule that can be checked at the post, and returns the request's length.
    #[inline(always)]
    fn admit(&self, profile: &Profile, request: &SendRequest) -> Result<u32, Violation> {
        let require = |holds: bool, violation| if holds { Ok(()) } else { Err(violation) };
        let (id, operation) = (self.id, &request.operation);
        let ready = matches!(self.state, QpState::ReadyToSend | QpState::Error);
        require(ready, Violation::SendBeforeReady(id))?;
        let posted = self.requester.completed + self.requester.requests.len() as u64;
        let has_slot = posted - self.requester.freed < self.spec.send_depth.into();
        require(has_slot, Violation::SendQueueOverflow(id))?;
        let length = match request.payload {
            Payload::Registered(sges) => measure(sges, self.spec.send_sges)?,
            Payload::Inline(pieces) => {
                let length = pieces.iter().map(|piece| piece.len() as u64).sum();
                require(pieces.len() <= self.spec.send_sges as usize, Violation::TooManySges)?;
                let fits = length <= self.spec.inline_bytes.into();
                require(fits && !operation.fetches(), Violation::BadInline(id))?;
                length
            }
        };
        let datagram = self.spec.service == Service::Datagram;
        let addressed = matches!(operation, Operation::SendTo(_));
        require(datagram == addressed, Violation::UnsupportedOperation(id))?;
        let limit =
            if datagram { self.attributes.mtu_bytes.into() } else { profile.max_message_bytes };
        require(length <= limit.into(), Violation::MessageTooLong(id))?;
        let immediate = matches!(operation, Operation::SendWithImmediate(_));
        require(!(immediate && profile.iwarp), Violation::UnsupportedOperation(id))?;
        if let Operation::Atomic(remote, _) = operation {
            require(profile.atomics, Violation::UnsupportedOperation(id))?;
            require(length == 8 && remote.address % 8 == 0, Violation::MalformedAtomic(id))?;
        }
        require(
            !operation.fetches() || self.attributes.max_reads > 0,
            Violation::TooManyReads(id),
        )?;
        let must_listen = profile.iwarp && self.attributes.passive && !self.responder.has_heard;
        require(!must_listen || self.state == QpState::Error, Violation::PassiveSentFirst(id))?;
        Ok(length as u32)
    }

    pub(crate) fn post_send(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
        request: &SendRequest,
    ) -> Result<(), Error> {
        let length = self.admit(&engine.profile, request).map_err(|rule| engine.violate(rule))?;
        let counters = &mut engine.counters;
        counters.work_requests += 1;
        counters.bytes += u64::from(length);
        match request.operation {
            Operation::Write(_) => counters.writes += 1,
            Operation::Read(_) => counters.reads += 1,
            Operation::Atomic(..) => counters.atomics += 1,
            _ => counters.sends += 1,
        }
        let sges = match request.payload {
            Payload::Registered(sges) => sges,
            Payload::Inline(pieces) => {
                counters.inline_requests += 1;
                pieces.iter().for_each(|piece| self.requester.inline.extend(*piece));
                &[]
            }
        };
        let watched = engine.profile.watches_buffers && !request.operation.fetches();
        self.requester.requests.push_back(Request {
            id: request.id,
            operation: request.operation,
            sges: sges.iter().copied().collect(),
            length,
            signaled: request.signaled,
            solicited: request.solicited,
            fenced: request.fenced,
            is_reported: false,
            digest: if watched { engine.digest(self.spec.domain, sges) } else { None },
        });
        if self.state == QpState::Error {
            self.flush_sends(engine);
        } else if engine.profile.defers_sends {
            self.schedule(engine);
        } else {
            self.transmit_requests(engine);
        }
        Ok(())
    }

    /// Whether request number `sent` exists and waits for nothing but the wire.
    #[inline]
    fn can_transmit(&self) -> bool {
        let queue = &self.requester;
        queue.requests.get((queue.sent - queue.completed) as usize).is_some_and(|next| {
            let at_read_limit = queue.reads_in_flight >= self.attributes.max_reads;
            !(queue.faulted
                || next.fenced && queue.reads_in_flight > 0
                || next.operation.fetches() && at_read_limit)
        })
    }

    pub(crate) fn transmit_requests(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        let mut budget = engine.profile.packets_per_step;
        while self.can_transmit() {
            if budget == 0 || !self.transmit_packet(engine) {
                self.schedule(engine);
                break;
            }
            budget -= 1;
        }
        self.settle(engine);
    }

    /// Returns false if the wire is full.
    fn transmit_packet(&mut self, engine: &mut Engine<impl Memory, impl Wire>) -> bool {
        let mut header = self.header(engine, Kind::Send);
        let (queue, domain) = (&mut self.requester, self.spec.domain);
        let request = &queue.requests[(queue.sent - queue.completed) as usize];
        let needed = request.operation.local_access(&engine.profile);
        if request.sges.iter().any(|&sge| engine.regions.translate(domain, sge, needed).is_none()) {
            engine.violate(Violation::BadLocalBuffer(self.id));
            queue.faulted = true;
            return true;
        }
        header.psn = queue.psn;
        header.rnr_retry = self.attributes.rnr_retry;
        header.reads_in_flight = queue.reads_in_flight;
        let operands = request.describe(&mut header, queue.offset);
        let transmitted = engine.wire.transmit(&header, |room| {
            if let Some(operands) = operands {
                room.copy_from_slice(operands.map(u64::to_ne_bytes).as_flattened());
            } else if request.sges.is_empty() {
                queue.inline.read_exact(room).expect("inline bytes are kept from the post");
            } else {
                let span = queue.offset as usize..queue.offset as usize + room.len();
                engine.regions.walk(domain, &request.sges, needed, span, |address, part| {
                    engine.memory.read(address, &mut room[part]);
                });
            }
        });
        if transmitted {
            queue.psn = (queue.psn + 1) & PSN_MASK;
            queue.offset += u32::from(header.length);
            if header.last {
                queue.offset = 0;
                queue.sent += 1;
                queue.reads_in_flight += u8::from(request.operation.fetches());
            }
        }
        transmitted
    }

    /// Completes every request that is done.
    fn settle(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        let done_on_leaving = engine.profile.iwarp || self.spec.service == Service::Datagram;
        while let Some(oldest) = self.requester.requests.front() {
            let queue = &self.requester;
            if queue.completed == queue.sent {
                if queue.faulted {
                    self.fail(engine, Status::LocalProtection);
                }
                return;
            }
            let needs_ack = !done_on_leaving || oldest.operation.fetches();
            if needs_ack && queue.completed >= queue.acknowledged {
                if done_on_leaving && engine.profile.overtakes_reads {
                    self.complete_ahead(engine);
                }
                return;
            }
            if oldest.digest.is_some()
                && oldest.digest != engine.digest(self.spec.domain, &oldest.sges)
            {
                engine.violate(Violation::BufferChanged(self.id));
            }
            self.complete_oldest(engine, Status::Success);
        }
    }

    /// Reports the sends and writes that have left behind a read. They keep their WQEs.
    fn complete_ahead(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        let queue = &mut self.requester;
        let sent = queue.requests.iter_mut().take((queue.sent - queue.completed) as usize);
        for request in sent.filter(|request| request.signaled && !request.operation.fetches()) {
            (request.signaled, request.is_reported) = (false, true);
            let mut completion = Completion::bare(request.id, self.id, Status::Success);
            completion.opcode = Some(request.operation.opcode());
            engine.complete(self.spec.send_cq, Entry { completion, frees_up_to: None }, false);
        }
    }

    fn complete_oldest(&mut self, engine: &mut Engine<impl Memory, impl Wire>, status: Status) {
        let Some(request) = self.requester.requests.pop_front() else { return };
        self.requester.completed += 1;
        if request.is_reported {
            self.requester.freed = self.requester.completed;
            return;
        }
        let mut completion = Completion::bare(request.id, self.id, status);
        if status == Status::Success {
            if !request.signaled {
                return;
            }
            completion.opcode = Some(request.operation.opcode());
            completion.length = if request.operation.fetches() { request.length } else { 0 };
        }
        let entry = Entry { completion, frees_up_to: Some(self.requester.completed) };
        engine.complete(self.spec.send_cq, entry, false);
    }

    /// Fails the oldest unacknowledged request, and with it the queue pair.
    #[cold]
    fn fail(&mut self, engine: &mut Engine<impl Memory, impl Wire>, status: Status) {
        let queue = &self.requester;
        if queue.completed > queue.acknowledged && status != Status::LocalProtection {
            // iWARP has already reported that request a success.
            engine.events.push_back(Event::QpFatal(self.id));
        } else {
            self.complete_oldest(engine, status);
        }
        self.shut_down(engine);
    }

    pub(crate) fn lose_path(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        self.complete_oldest(engine, Status::RetryExceeded);
        self.shut_down(engine);
    }

    pub(crate) fn flush_sends(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        while !self.requester.requests.is_empty() {
            self.complete_oldest(engine, Status::Flushed);
        }
        self.requester.inline.clear();
        self.requester.sent = self.requester.completed;
    }

    pub(crate) fn handle_reply(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
        header: &Header,
        payload: &[u8],
    ) {
        if matches!(header.kind, Kind::Stalled | Kind::Resumed) {
            if self.requester.stall != header.status {
                (self.requester.stall, self.requester.deadline_ns) = (header.status, None);
            }
            return;
        }
        self.requester.acknowledged = self.requester.acknowledged.max(header.address);
        self.settle(engine);
        match header.status {
            _ if self.state == QpState::Error => {}
            Some(status) => self.fail(engine, status),
            None if header.kind == Kind::Response => self.handle_response(engine, header, payload),
            None => {}
        }
    }

    fn handle_response(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
        header: &Header,
        payload: &[u8],
    ) {
        let Some(request) = self.requester.requests.front() else { return };
        let needed = request.operation.local_access(&engine.profile);
        let offset = header.total as usize;
        if engine.scatter(self.spec.domain, &request.sges, needed, offset, payload).is_none() {
            engine.violate(Violation::BadLocalBuffer(self.id));
            self.fail(engine, Status::LocalProtection);
        } else if header.last {
            self.requester.acknowledged += 1;
            self.requester.reads_in_flight -= 1;
            self.settle(engine);
            if self.can_transmit() {
                self.schedule(engine);
            }
        }
    }

    /// Gives up on a peer that has not answered in time. Returns when it will, if it is counting.
    pub(crate) fn watch_peer(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
        now_ns: u64,
    ) -> Option<u64> {
        let (queue, attributes) = (&mut self.requester, &self.attributes);
        let waiting = self.state == QpState::ReadyToSend
            && self.spec.service == Service::Reliable
            && queue.acknowledged < queue.completed + queue.requests.len() as u64;
        if !waiting {
            return None;
        }
        let reachable = engine.wire.is_reachable(attributes.remote_lid);
        let status = if reachable { queue.stall } else { Some(Status::RetryExceeded) };
        let patience_ns = match status {
            Some(Status::RnrRetryExceeded) => RNR_DELAY_NS * u64::from(attributes.rnr_retry),
            Some(_) if attributes.timeout > 0 => {
                (TIMEOUT_UNIT_NS << attributes.timeout) * (u64::from(attributes.retry_count) + 1)
            }
            _ => {
                queue.deadline_ns = None;
                return None;
            }
        };
        let deadline_ns = *queue.deadline_ns.get_or_insert(now_ns + patience_ns);
        if now_ns < deadline_ns {
            return Some(deadline_ns);
        }
        self.fail(engine, status?);
        None
    }
}

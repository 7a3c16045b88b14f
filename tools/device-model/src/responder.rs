//! The receive side: runs a peer's requests in order, and answers them in order.
//!
//! A packet that cannot run yet is parked on its queue pair with all that follow it. That stands
//! for the peer's retries, and keeps one queue pair from blocking the wire for another.

use std::collections::VecDeque;

use crate::engine::{Engine, next_random};
use crate::queue_pair::{PSN_MASK, QueuePair, ignore};
use crate::queues::{Entry, Receive, ReceiveQueue};
use crate::wire::Kind;
use crate::{
    Access, Atomic, Completion, Error, Event, GRH_BYTES, Header, Memory, Opcode, Packet, QpSpec,
    QpState, RNR_RETRY_FOREVER, Service, Sge, Status, Violation, Wire,
};

/// The top bit of a P_Key marks full membership; the rest name the partition.
const PARTITION_MASK: u16 = 0x7fff;

/// What is owed for request number `request`.
struct Reply {
    request: u64,
    answer: Answer,
}

enum Answer {
    /// Memory is read as the response leaves, so later writes can pass an unfenced read.
    Read {
        source: Sge,
        offset: u32,
    },
    Word(u64),
    Nak(Status),
}

/// Why a packet did not run to its end.
enum Halt {
    /// It runs again when a receive is posted.
    NoReceive,
    /// It runs again in the next step.
    Landing,
    Failed(Status),
}

pub(crate) struct Responder {
    queue: ReceiveQueue,
    /// The receive that the current message is filling.
    filling: Option<Receive>,
    /// Bytes of the current message that have landed.
    offset: u32,
    /// A bit for each piece of the current packet that has yet to land; zero before it starts.
    unlanded: u32,
    parked: VecDeque<Packet>,
    replies: VecDeque<Reply>,
    psn: u32,
    executed: u64,
    acknowledged: u64,
    ack_wanted: bool,
    /// Whether the oldest parked packet has found no receive.
    starved: bool,
    /// Whether the peer has been told of a stall that may end.
    stall_reported: bool,
    pub(crate) has_heard: bool,
}

impl Responder {
    pub(crate) fn new(spec: &QpSpec) -> Self {
        Self {
            queue: ReceiveQueue::new(spec.receive_depth, spec.receive_sges),
            filling: None,
            offset: 0,
            unlanded: 0,
            parked: VecDeque::new(),
            replies: VecDeque::new(),
            psn: 0,
            executed: 0,
            acknowledged: 0,
            ack_wanted: false,
            starved: false,
            stall_reported: false,
            has_heard: false,
        }
    }

    pub(crate) fn start(&mut self, psn: u32) {
        self.psn = psn & PSN_MASK;
    }
}

impl QueuePair {
    fn is_listening(&self) -> bool {
        matches!(self.state, QpState::ReadyToReceive | QpState::ReadyToSend)
    }

    pub(crate) fn post_receive(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
        id: u64,
        sges: &[Sge],
    ) -> Result<(), Error> {
        if self.state == QpState::Reset || self.spec.srq.is_some() {
            return Err(engine.violate(Violation::ReceiveNotAccepted(self.id)));
        }
        self.responder.queue.post(id, sges).map_err(|rule| engine.violate(rule))?;
        if self.state == QpState::Error {
            self.flush_receives(engine);
        } else if self.responder.starved {
            self.schedule(engine);
        }
        Ok(())
    }

    pub(crate) fn handle_datagram(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
        header: &Header,
        payload: &[u8],
    ) {
        let accepted = self.spec.service == Service::Datagram
            && self.is_listening()
            && header.destination == engine.lid + u16::from(self.attributes.port_index)
            && header.key == self.attributes.qkey
            && (header.pkey ^ self.attributes.pkey) & PARTITION_MASK == 0;
        if accepted {
            self.responder.offset = GRH_BYTES;
            if let Err(Halt::Failed(_)) = self.run_send(engine, header, payload) {
                self.enter_error(engine);
            }
            self.responder.offset = 0;
        }
    }

    pub(crate) fn handle_request(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
        header: &Header,
        payload: &[u8],
    ) {
        if self.state == QpState::Error {
            return ignore(engine, header);
        }
        if !self.is_listening() {
            self.responder.stall_reported = true;
            ignore(engine, header);
        } else if self.responder.parked.is_empty() && self.run(engine, header, payload) {
            return;
        }
        self.responder.parked.push_back(Packet { header: *header, payload: payload.to_vec() });
    }

    pub(crate) fn run_parked(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        while self.is_listening()
            && let Some(packet) = self.responder.parked.pop_front()
        {
            if !self.run(engine, &packet.header, &packet.payload) {
                return self.responder.parked.push_front(packet);
            }
        }
    }

    /// Returns false if the packet must run again.
    fn run(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        if !self.is_from_peer(engine, header) || header.psn != self.responder.psn {
            ignore(engine, header);
            return true;
        }
        if (header.pkey ^ self.attributes.pkey) & PARTITION_MASK != 0 {
            engine.violate(Violation::UnequalPkey(self.id));
            ignore(engine, header);
            return true;
        }
        self.responder.has_heard = true;
        if std::mem::take(&mut self.responder.stall_reported) {
            self.responder.starved = false;
            engine.notify(header.answer(Kind::Resumed, None));
        }
        let outcome = match header.kind {
            _ if header.mtu_bytes != self.attributes.mtu_bytes => {
                engine.violate(Violation::UnequalMtu(self.id));
                Err(Halt::Failed(Status::RemoteInvalidRequest))
            }
            Kind::Send | Kind::SendWithImmediate => self.run_send(engine, header, payload),
            Kind::Write => self.run_write(engine, header, payload),
            _ => self.run_fetch(engine, header, payload),
        };
        match outcome {
            Ok(()) => self.advance(engine, header),
            Err(Halt::Failed(status)) => self.refuse(engine, status),
            Err(Halt::NoReceive) => return self.starve(engine, header),
            Err(Halt::Landing) => {
                self.schedule(engine);
                return false;
            }
        }
        true
    }

    #[inline(always)]
    fn advance(&mut self, engine: &mut Engine<impl Memory, impl Wire>, header: &Header) {
        let responder = &mut self.responder;
        responder.psn = (responder.psn + 1) & PSN_MASK;
        responder.starved = false;
        responder.offset += u32::from(header.length);
        if header.last {
            responder.offset = 0;
            responder.executed += 1;
            responder.ack_wanted |= header.wants_ack || !engine.profile.delays_acks;
            if responder.ack_wanted || !responder.replies.is_empty() {
                self.schedule(engine);
            }
        }
    }

    /// Deals with a send that found no receive. Returns false if it waits for one.
    #[cold]
    fn starve(&mut self, engine: &mut Engine<impl Memory, impl Wire>, header: &Header) -> bool {
        if !std::mem::replace(&mut self.responder.starved, true) {
            engine.counters.receiver_not_ready += 1;
        }
        if engine.profile.iwarp {
            self.refuse(engine, Status::RemoteOperation);
            return true;
        }
        if header.rnr_retry == 0 {
            // Only the requester fails; what it sent after this packet is out of sequence.
            self.reply(engine, Answer::Nak(Status::RnrRetryExceeded));
            return true;
        }
        if header.rnr_retry != RNR_RETRY_FOREVER {
            self.responder.stall_reported = true;
            engine.notify(header.answer(Kind::Stalled, Some(Status::RnrRetryExceeded)));
        }
        if let Some(srq) = self.spec.srq.and_then(|id| engine.srqs.get_mut(id.0))
            && !srq.starved.contains(&self.id)
        {
            srq.starved.push(self.id);
        }
        false
    }

    /// Fails the current request at both ends. Replies to earlier ones still go out.
    #[cold]
    fn refuse(&mut self, engine: &mut Engine<impl Memory, impl Wire>, status: Status) {
        engine.events.push_back(match status {
            Status::RemoteAccess => Event::QpAccessError(self.id),
            _ => Event::QpFatal(self.id),
        });
        self.reply(engine, Answer::Nak(status));
        self.responder.parked.clear();
        self.enter_error(engine);
    }

    fn reply(&mut self, engine: &mut Engine<impl Memory, impl Wire>, answer: Answer) {
        self.responder.replies.push_back(Reply { request: self.responder.executed, answer });
        self.schedule(engine);
    }

    /// Takes the next receive, and says which protection domain its buffers are in.
    #[inline(always)]
    fn take_receive(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
    ) -> Option<(Receive, u32)> {
        let filling = self.responder.filling.take();
        let Some(id) = self.spec.srq else {
            let receive = filling.or_else(|| self.responder.queue.receives.pop_front())?;
            return Some((receive, self.spec.domain));
        };
        let srq = engine.srqs.get_mut(id.0)?;
        let receive = filling.or_else(|| srq.queue.receives.pop_front())?;
        if srq.queue.receives.len() < srq.limit as usize {
            srq.limit = 0;
            engine.events.push_back(Event::SrqLimitReached(id));
        }
        Some((receive, srq.domain))
    }

    fn run_send(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Halt> {
        let (receive, domain) = self.take_receive(engine).ok_or(Halt::NoReceive)?;
        let offset = self.responder.offset as usize;
        let end = offset + payload.len();
        if end as u64 > receive.capacity_bytes {
            self.fail_receive(engine, &receive, Status::LocalLength);
            return Err(Halt::Failed(Status::RemoteInvalidRequest));
        }
        if engine.scatter(domain, &receive.sges, Access::LOCAL_WRITE, offset, payload).is_none() {
            engine.violate(Violation::BadLocalBuffer(self.id));
            self.fail_receive(engine, &receive, Status::LocalProtection);
            return Err(Halt::Failed(Status::RemoteOperation));
        }
        if header.last {
            let completion = Completion {
                opcode: Some(Opcode::Receive),
                length: end as u32,
                source_lid: header.source,
                source_qp: header.source_qp,
                immediate: (header.kind == Kind::SendWithImmediate).then_some(header.key),
                ..Completion::bare(receive.id, self.id, Status::Success)
            };
            let entry = Entry { completion, frees_up_to: None };
            engine.complete(self.spec.receive_cq, entry, header.solicited);
        } else {
            self.responder.filling = Some(receive);
        }
        Ok(())
    }

    fn fail_receive(
        &self,
        engine: &mut Engine<impl Memory, impl Wire>,
        receive: &Receive,
        status: Status,
    ) {
        let completion = Completion::bare(receive.id, self.id, status);
        engine.complete(self.spec.receive_cq, Entry { completion, frees_up_to: None }, false);
    }

    pub(crate) fn flush_receives(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        while let Some(receive) =
            self.responder.filling.take().or_else(|| self.responder.queue.receives.pop_front())
        {
            self.fail_receive(engine, &receive, Status::Flushed);
        }
    }

    /// Where a request's target lies in the memory. One of no bytes needs no key.
    fn locate<M, W>(
        &self,
        engine: &Engine<M, W>,
        target: Sge,
        needed: Access,
    ) -> Result<u64, Halt> {
        let address = match target.length {
            _ if !self.attributes.access.allows(needed) => None,
            0 => Some(0),
            _ => engine.regions.translate(self.spec.domain, target, needed),
        };
        address.ok_or(Halt::Failed(Status::RemoteAccess))
    }

    fn run_write(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Halt> {
        let target = Sge { address: header.address, length: header.total, key: header.key };
        let offset = self.responder.offset;
        let address = self.locate(engine, target, Access::REMOTE_WRITE)? + u64::from(offset);
        if payload.is_empty() {
            return Ok(());
        }
        if engine.profile.writes_in_order || (offset > 0 && !header.last) {
            engine.memory.write(address, payload);
            return Ok(());
        }
        let pieces = payload.chunks(payload.len().div_ceil(u32::BITS as usize));
        let unlanded = &mut self.responder.unlanded;
        if *unlanded == 0 {
            *unlanded = u32::MAX >> (u32::BITS - pieces.len() as u32);
        }
        // Three quarters land in each step, so a packet takes about three.
        let random = next_random(&mut engine.random_state);
        let landing = *unlanded & (random as u32 | (random >> 32) as u32);
        let mut address = address;
        for (index, piece) in pieces.enumerate() {
            if landing >> index & 1 == 1 {
                engine.memory.write(address, piece);
            }
            address += piece.len() as u64;
        }
        *unlanded &= !landing;
        if *unlanded == 0 { Ok(()) } else { Err(Halt::Landing) }
    }

    fn run_fetch(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Halt> {
        if header.reads_in_flight >= self.attributes.max_remote_reads {
            engine.violate(Violation::TooManyReads(self.id));
            return Err(Halt::Failed(Status::RemoteInvalidRequest));
        }
        let source = Sge { address: header.address, length: header.total, key: header.key };
        let answer = match (header.kind, payload.as_chunks().0) {
            (Kind::Read, _) => {
                self.locate(engine, source, Access::REMOTE_READ)?;
                Answer::Read { source, offset: 0 }
            }
            (kind, &[first, second]) if engine.profile.atomics => {
                let (first, second) = (u64::from_ne_bytes(first), u64::from_ne_bytes(second));
                let atomic = match kind {
                    Kind::FetchAdd => Atomic::FetchAdd(first),
                    _ => Atomic::CompareSwap { expected: first, new: second },
                };
                let address = self.locate(engine, source, Access::REMOTE_ATOMIC)?;
                Answer::Word(engine.memory.atomic(address, atomic))
            }
            _ => return Err(Halt::Failed(Status::RemoteInvalidRequest)),
        };
        self.reply(engine, answer);
        Ok(())
    }

    pub(crate) fn transmit_replies(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        let mut budget = engine.profile.packets_per_step;
        while !self.responder.replies.is_empty() {
            if budget == 0 || !self.transmit_reply(engine) {
                return self.schedule(engine);
            }
            budget -= 1;
        }
        if self.responder.ack_wanted {
            self.acknowledge(engine);
        }
    }

    /// Sends one packet of the oldest reply. Returns false if the wire is full.
    fn transmit_reply(&mut self, engine: &mut Engine<impl Memory, impl Wire>) -> bool {
        let mut header = self.header(engine, Kind::Response);
        let reply = &self.responder.replies[0];
        (header.address, header.last) = (reply.request, true);
        let transmitted = match reply.answer {
            Answer::Nak(status) => {
                (header.kind, header.status) = (Kind::Nak, Some(status));
                engine.wire.transmit(&header, |_| ())
            }
            Answer::Word(word) => {
                header.length = size_of_val(&word) as u16;
                engine.wire.transmit(&header, |room| room.copy_from_slice(&word.to_ne_bytes()))
            }
            Answer::Read { source, offset } => {
                let Ok(address) = self.locate(engine, source, Access::REMOTE_READ) else {
                    // The region went away under the read.
                    self.responder.executed = reply.request;
                    self.responder.replies.clear();
                    self.refuse(engine, Status::RemoteAccess);
                    return true;
                };
                header.total = offset;
                header.length = (source.length - offset).min(header.mtu_bytes.into()) as u16;
                header.last = offset + u32::from(header.length) == source.length;
                engine.wire.transmit(&header, |room| {
                    if !room.is_empty() {
                        engine.memory.read(address + u64::from(offset), room);
                    }
                })
            }
        };
        let responder = &mut self.responder;
        if transmitted && header.last {
            responder.replies.pop_front();
            responder.acknowledged = header.address + u64::from(header.kind == Kind::Response);
        } else if transmitted && let Answer::Read { offset, .. } = &mut responder.replies[0].answer
        {
            *offset += u32::from(header.length);
        }
        transmitted
    }

    /// Acknowledges every request that has run, up to the first whose reply has yet to leave.
    pub(crate) fn acknowledge(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        let responder = &mut self.responder;
        let done = responder.replies.front().map_or(responder.executed, |reply| reply.request);
        responder.ack_wanted &= !responder.replies.is_empty();
        if done > responder.acknowledged {
            responder.acknowledged = done;
            engine.notify(Header { address: done, ..self.header(engine, Kind::Ack) });
        }
    }

    /// Stops answering: acknowledges what has run, and leaves the rest to time out.
    pub(crate) fn hang_up(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        self.acknowledge(engine);
        let responder = &mut self.responder;
        let abandons = !responder.replies.is_empty() || !responder.parked.is_empty();
        responder.executed = responder.acknowledged;
        responder.replies.clear();
        responder.parked.clear();
        if abandons && responder.has_heard {
            let status = Some(Status::RetryExceeded);
            engine.notify(Header { status, ..self.header(engine, Kind::Stalled) });
        }
    }
}

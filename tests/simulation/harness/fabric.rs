//! `Fabric` on the device model. It counts calls, fails the chosen one, and tracks every buffer.

use std::cell::Cell;
use std::rc::Rc;

use device_model::{self as model, Memory, QpAttributes, QpId, QpState, Sge};
use mca_btl_verbs::protocol::card::Port;
use mca_btl_verbs::protocol::fabric::{
    Access, Atomic, Buffer, Capabilities, Channel, Completion, Data, Fabric, HandshakeBytes,
    MAX_RAILS, Operation, QueuePairSpec, Receiver, Receives, Remote, Request, Signal, Terms,
};
use mca_btl_verbs::protocol::fault::{DeviceError, Status};

use super::Kind;
use super::connect::{Caller, Message};
use super::heap::Scope;
use super::host::{Host, Loans, Rail, refusal};
use super::memory::{Area, Lease, Piece};
use super::network::Actor;
use super::queues::{Handshake, Queue, QueueId, QueuePair};

const LIST_LENGTH: usize = 16;
const COMPLETIONS_PER_POLL: usize = 16;

/// A request that has not been submitted.
struct Listed {
    queue_pair: QpId,
    id: u64,
    signaled: bool,
    operation: Operation,
    inline: Option<Vec<u8>>,
    entry: Option<(Sge, Lease)>,
}

pub struct Simulated {
    host: Rc<Host>,
    capabilities: Vec<Capabilities>,
    channels: [[Option<Rc<Queue>>; 2]; MAX_RAILS],
    list: Vec<Listed>,
    polled: Vec<Completion>,
    /// Whether every post of a receive fails.
    pub refuses_receives: Cell<bool>,
    /// Whether the next completion is lost.
    pub loses_a_completion: Cell<bool>,
    /// iWARP connections that were closed in order, which waits for the peer's TCP.
    pub orderly_closes: usize,
}

impl Simulated {
    pub fn new(host: &Rc<Host>) -> Self {
        host.is_listening.set(true);
        let describe = |rail| host.rail(rail).setup.capabilities(host.rank, rail);
        Self {
            host: Rc::clone(host),
            capabilities: (0..host.rails.len()).map(describe).collect(),
            channels: Default::default(),
            list: Vec::new(),
            polled: Vec::new(),
            refuses_receives: Cell::new(false),
            loses_a_completion: Cell::new(false),
            orderly_closes: 0,
        }
    }

    fn enter(&self) -> Scope {
        self.host.count(|work| work.calls += 1);
        Scope::simulator()
    }

    fn may_fail(&self, call: &'static str) -> Result<(), DeviceError> {
        self.host.count(|work| work.fallible_calls += 1);
        let fails = self.host.failing_call.get() == Some(self.host.work.get().fallible_calls);
        if fails { Err(DeviceError { call, errno: libc::EINVAL }) } else { Ok(()) }
    }

    /// How much of a list a call posts: all of it, or any part if it fails.
    fn posted_part(&self, outcome: Result<(), DeviceError>, length: usize) -> usize {
        outcome
            .map_or_else(|_| self.host.network.borrow_mut().random.within(0..=length), |()| length)
    }

    fn channel(&self, rail: usize, channel: Channel) -> &Rc<Queue> {
        self.channels[rail][channel as usize].as_ref().expect("the channel is open")
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        self.host.signals.take();
    }
}

fn model_atomic(atomic: Atomic) -> model::Atomic {
    match atomic {
        Atomic::FetchAdd(addend) => model::Atomic::FetchAdd(addend),
        Atomic::CompareSwap { compare, swap } => {
            model::Atomic::CompareSwap { expected: compare, new: swap }
        }
    }
}

impl Rail {
    fn post(&mut self, listed: Listed) {
        let place = |Remote { address, key }| model::Remote { address, key };
        let operation = match listed.operation {
            Operation::Send => model::Operation::Send,
            Operation::Write(at) => model::Operation::Write(place(at)),
            Operation::Read(at) => model::Operation::Read(place(at)),
            Operation::Atomic(at, how) => model::Operation::Atomic(place(at), model_atomic(how)),
        };
        let (sge, lease) = listed.entry.unzip();
        let inline = listed.inline.as_deref();
        let payload = match inline {
            Some(_) => model::Payload::Inline(inline.as_slice()),
            None => model::Payload::Registered(sge.as_slice()),
        };
        let request = model::SendRequest::new(listed.id, operation, payload);
        let request = model::SendRequest { signaled: listed.signaled, ..request };
        self.device.post_send(listed.queue_pair, &request).unwrap();
        let loans = self.queue_pairs.get_mut(&listed.queue_pair).unwrap();
        if !loans.is_halted {
            loans.sends.push_back((listed.signaled, lease));
        }
    }

    /// Ends the loans that a completion covers.
    fn take_completion(&mut self, done: model::Completion) -> Completion {
        if self.shared_receives.remove(&done.id).is_none()
            && let Some(loans) = self.queue_pairs.get_mut(&done.qp)
            && loans.receives.pop_front_if(|(id, _)| *id == done.id).is_none()
            && done.status == model::Status::Success
        {
            while let Some((false, _)) = loans.sends.pop_front() {}
        }
        let result = match done.status {
            model::Status::Success => Ok(done.length),
            model::Status::Flushed => Err(Status::Flushed),
            model::Status::RetryExceeded => Err(Status::RetriesExceeded),
            model::Status::RemoteAccess => Err(Status::RemoteAccess),
            model::Status::RnrRetryExceeded => Err(Status::ReceiverNotReady),
            _ => Err(Status::Other("invalid request")),
        };
        Completion { id: done.id, queue_pair: done.qp.0, result }
    }
}

impl Fabric for Simulated {
    type Buffer = Piece;
    type Memory = Rc<Piece>;
    type QueuePair = QueuePair;
    type SharedQueue = Rc<Queue>;
    type Caller = Caller;

    fn rails(&self) -> &[Capabilities] {
        &self.capabilities
    }

    fn allocate(
        &mut self,
        rail: usize,
        count: usize,
        bytes: usize,
        access: Access,
    ) -> Result<Vec<Piece>, DeviceError> {
        let mut pieces = Vec::with_capacity(count);
        let _scope = self.enter();
        self.may_fail("ibv_reg_mr")?;
        if self.host.refuses_memory.get() {
            return Err(DeviceError { call: "ibv_reg_mr", errno: libc::ENOMEM });
        }
        assert!(count > 0 && bytes > 0 && bytes.is_multiple_of(64));
        let remote = model::Access::REMOTE_READ | model::Access::REMOTE_WRITE;
        let rights = model::Access::LOCAL_WRITE
            | if access == Access::Remote { remote } else { model::Access::LOCAL_READ };
        let area = Rc::new(Area::new(&self.host, rail..rail + 1, count * bytes, rights)?);
        pieces.extend((0..count).map(|i| Piece::new(&area, i * bytes..(i + 1) * bytes)));
        Ok(pieces)
    }

    fn open_channel(
        &mut self,
        rail: usize,
        channel: Channel,
        entries: usize,
    ) -> Result<(), DeviceError> {
        let _scope = self.enter();
        self.may_fail("ibv_create_cq")?;
        let id = self.host.rail(rail).device.create_cq(entries as u32).unwrap();
        if channel == Channel::Service {
            self.host.rail(rail).arm(id);
        }
        let queue = Queue::new(&self.host, rail, QueueId::Completions(id));
        assert!(self.channels[rail][channel as usize].replace(queue).is_none());
        Ok(())
    }

    fn create_shared_queue(&mut self, rail: usize, depth: usize) -> Result<Rc<Queue>, DeviceError> {
        let _scope = self.enter();
        self.may_fail("ibv_create_srq")?;
        assert!(depth <= self.capabilities[rail].max_shared_depth);
        let id = self.host.rail(rail).device.create_srq(0, depth as u32, 1).unwrap();
        Ok(Queue::new(&self.host, rail, QueueId::Receives(id)))
    }

    fn create_queue_pair(
        &mut self,
        spec: QueuePairSpec<'_, Self>,
    ) -> Result<QueuePair, DeviceError> {
        let _scope = self.enter();
        self.may_fail("ibv_create_qp")?;
        let (shared, receive_depth, channel) = match spec.receives {
            Receives::Shared(queue) => (Some(queue), 0, Channel::Main),
            Receives::Own { depth, channel } => (None, depth, channel),
        };
        let [sends, receives] = [Channel::Main, channel].map(|c| self.channel(spec.rail, c));
        let rail = &mut *self.host.rail(spec.rail);
        let created = rail.device.create_qp(model::QpSpec {
            send_cq: sends.cq(),
            receive_cq: receives.cq(),
            srq: shared.map(|queue| queue.srq()),
            send_depth: spec.send_depth as u32,
            receive_depth: receive_depth as u32,
            send_sges: 1,
            receive_sges: 1,
            inline_bytes: spec.inline_bytes as u32,
            ..Default::default()
        });
        assert_ne!(created, Err(model::Error::TooLarge));
        let id = created.map_err(refusal("ibv_create_qp"))?;
        rail.device.modify_qp(id, QpState::Init, &QpAttributes::default()).unwrap();
        rail.queue_pairs.insert(id, Loans { tag: spec.tag, ..Loans::default() });
        if shared.is_some() {
            self.host.network.borrow_mut().sharers.insert((rail.lid, id));
        }
        Ok(QueuePair {
            host: Rc::clone(&self.host),
            rail: spec.rail,
            id,
            tag: spec.tag,
            handshake: None,
            _queues: [sends, receives].into_iter().chain(shared).cloned().collect(),
        })
    }

    fn number(&self, queue_pair: &QueuePair) -> u32 {
        queue_pair.id.0
    }

    fn places_in_order(&self, queue_pair: &QueuePair) -> bool {
        self.host.rail(queue_pair.rail).setup.profile.writes_in_order
    }

    fn post(
        &mut self,
        queue_pair: &QueuePair,
        request: Request<'_, Self>,
    ) -> Result<(), DeviceError> {
        let _scope = self.enter();
        let Request { id, signaled, operation, data } = request;
        let is_borrowed = matches!(data, Data::Inline(_));
        let (mut inline, entry) = match data {
            Data::Inline(bytes) => (Some(bytes.to_vec()), None),
            Data::Memory { memory, range, inline: true } => (Some(memory.copy(range)), None),
            Data::Memory { memory, range, .. } => (None, Some(memory.post(queue_pair.rail, range))),
            Data::Buffer(buffer, range) => (None, Some(buffer.post(queue_pair.rail, range))),
        };
        if let (Some(forge), Some(bytes)) = (&mut *self.host.forger.borrow_mut(), &mut inline) {
            forge(operation, bytes);
        }
        self.list.push(Listed {
            queue_pair: queue_pair.id,
            id,
            signaled,
            operation,
            inline,
            entry,
        });
        self.host.has_unsubmitted.set(true);
        if is_borrowed || self.list.len() == LIST_LENGTH { self.submit(queue_pair) } else { Ok(()) }
    }

    fn submit(&mut self, queue_pair: &QueuePair) -> Result<(), DeviceError> {
        let _scope = self.enter();
        if self.list.is_empty() {
            return Ok(());
        }
        self.host.has_unsubmitted.set(false);
        self.host.count(|work| work.doorbells += 1);
        let outcome = self.may_fail("ibv_post_send");
        let count = self.posted_part(outcome, self.list.len());
        for listed in self.list.drain(..).take(count) {
            assert_eq!(listed.queue_pair, queue_pair.id, "a list has two queue pairs' requests");
            self.host.rail(queue_pair.rail).post(listed);
        }
        self.host.wake(Actor::RetryTimers);
        outcome
    }

    fn post_receives<'a>(
        &mut self,
        target: Receiver<'_, Self>,
        offset: usize,
        receives: impl Iterator<Item = (u64, &'a Piece)>,
    ) -> Result<(), DeviceError> {
        let _scope = self.enter();
        if self.refuses_receives.get() {
            return Err(DeviceError { call: "ibv_post_recv", errno: libc::EINVAL });
        }
        let receives: Vec<_> = receives.collect();
        let outcome = self.may_fail("ibv_post_recv");
        let index = match target {
            Receiver::Shared(queue) => queue.rail,
            Receiver::Own(queue_pair) => queue_pair.rail,
        };
        for &(id, buffer) in &receives[..self.posted_part(outcome, receives.len())] {
            assert!(!buffer.is_posted(), "a receive was posted twice");
            let (sge, lease) = buffer.post(index, offset..buffer.capacity());
            let rail = &mut *self.host.rail(index);
            match target {
                Receiver::Shared(queue) => {
                    rail.device.post_srq_receive(queue.srq(), id, &[sge]).unwrap();
                    rail.shared_receives.insert(id, (queue.srq(), lease));
                }
                Receiver::Own(queue_pair) => {
                    rail.device.post_receive(queue_pair.id, id, &[sge]).unwrap();
                    rail.queue_pairs
                        .get_mut(&queue_pair.id)
                        .unwrap()
                        .receives
                        .push_back((id, lease));
                }
            }
        }
        outcome
    }

    fn poll(&mut self, rail: usize, channel: Channel) -> Result<usize, DeviceError> {
        let _scope = self.enter();
        self.polled.clear();
        let queue = self.channel(rail, channel).cq();
        if self.host.rail(rail).device.cq_len(queue) > 0 {
            self.may_fail("ibv_poll_cq")?;
            // The application polls again, since there may be more.
            self.host.wake(Actor::Application);
        }
        let rail = &mut *self.host.rail(rail);
        while self.polled.len() < COMPLETIONS_PER_POLL
            && let Some(done) = rail.device.poll_cq(queue)
        {
            let completion = rail.take_completion(done);
            self.polled.extend((!self.loses_a_completion.take()).then_some(completion));
        }
        Ok(self.polled.len())
    }

    fn completion(&self, index: usize) -> Completion {
        self.polled[index]
    }

    fn dial(
        &mut self,
        queue_pair: &mut QueuePair,
        to: &Port,
        request: &HandshakeBytes,
    ) -> Result<(), DeviceError> {
        let _scope = self.enter();
        self.may_fail("dial")?;
        if self.host.rail(queue_pair.rail).setup.kind == Kind::InfiniBand {
            queue_pair.send_step(to.lid.get(), request);
        } else {
            let number = self.host.network.borrow_mut().next_serial();
            queue_pair.open_end(to.lid.get(), (number, true), Message::Request(*request));
        }
        Ok(())
    }

    fn answer(
        &mut self,
        queue_pair: &mut QueuePair,
        mut caller: Caller,
        terms: &Terms,
        accept: &HandshakeBytes,
    ) -> Result<(), DeviceError> {
        let _scope = self.enter();
        self.may_fail("answer")?;
        queue_pair.connect(caller.from, terms, true);
        match caller.take_end() {
            Some(end) => queue_pair.open_end(caller.from, end, Message::Accept(*accept)),
            None => queue_pair.send_step(caller.from, accept),
        }
        if self.host.rail(queue_pair.rail).setup.kind == Kind::Iwarp {
            self.host.raise(Signal::Established { tag: queue_pair.tag });
        }
        Ok(())
    }

    fn confirm(
        &mut self,
        queue_pair: &mut QueuePair,
        terms: &Terms,
        confirm: &HandshakeBytes,
    ) -> Result<(), DeviceError> {
        let _scope = self.enter();
        self.may_fail("confirm")?;
        let (to, handshake) = queue_pair.handshake.expect("the queue pair has dialed");
        queue_pair.connect(to, terms, false);
        let kind = self.host.rail(queue_pair.rail).setup.kind;
        match handshake {
            Handshake::Datagrams(_) => queue_pair.send_step(to, confirm),
            Handshake::Managed(_) if kind == Kind::Iwarp => {}
            Handshake::Managed(end) => {
                self.host.tell(queue_pair.rail, to, end, Message::Established)
            }
        }
        Ok(())
    }

    fn repeat(&mut self, queue_pair: &mut QueuePair) {
        let _scope = self.enter();
        if let Some((to, Handshake::Datagrams(step))) = queue_pair.handshake {
            queue_pair.send_step(to, &step);
        }
    }

    fn refuse(&mut self, caller: Caller, reply: &HandshakeBytes) {
        let _scope = self.enter();
        caller.refuse(reply);
    }

    fn halt(&mut self, queue_pair: &mut QueuePair, hang_up: &HandshakeBytes) {
        let is_iwarp = self.host.rail(queue_pair.rail).setup.kind == Kind::Iwarp;
        self.orderly_closes += usize::from(is_iwarp);
        self.abort(queue_pair, hang_up);
    }

    fn abort(&mut self, queue_pair: &mut QueuePair, hang_up: &HandshakeBytes) {
        let _scope = self.enter();
        let mut rail = self.host.rail(queue_pair.rail);
        rail.device.modify_qp(queue_pair.id, QpState::Error, &QpAttributes::default()).unwrap();
        let halted = Loans { tag: queue_pair.tag, is_halted: true, ..Loans::default() };
        rail.queue_pairs.insert(queue_pair.id, halted);
        drop(rail);
        match queue_pair.handshake {
            None => {}
            Some((to, Handshake::Datagrams(_))) => queue_pair.send_step(to, hang_up),
            Some((to, Handshake::Managed(end))) => self.host.disconnect(queue_pair.rail, to, end),
        }
    }

    fn next_signal(&mut self) -> Option<Signal<Self>> {
        let _scope = self.enter();
        self.host.signals.borrow_mut().pop_front()
    }

    fn wake_helper(&mut self) {
        let _scope = self.enter();
        self.host.count(|work| work.helper_wakes += 1);
        self.host.wake(Actor::Helper);
    }

    fn apply_atomic(&mut self, rail: usize, at: Remote, operation: Atomic) -> Option<u64> {
        let _scope = self.enter();
        let words = self.host.atomic_words.borrow();
        words.iter().find(|(address, keys)| (*address, keys[rail]) == (at.address, at.key))?;
        Some(self.host.space.clone().atomic(at.address, model_atomic(operation)))
    }

    fn store_result(&mut self, memory: &Rc<Piece>, value: u64) {
        memory.area.write(0, &value.to_ne_bytes());
    }
}

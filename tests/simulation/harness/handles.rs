//! What the data path holds of the fabric: its host, and queues to post to and poll.

use std::rc::Rc;

use device_model::{self as model, Memory};
use mca_btl_verbs::protocol::fabric::{
    self, Atomic, Buffer, Completion, Data, Operation, ReceiveQueue, Remote, WorkRequest,
};
use mca_btl_verbs::protocol::fault::{DeviceError, Status};

use super::fabric::Simulated;
use super::host::{Health, Host, Rail};
use super::memory::{Lease, Piece};
use super::network::Actor;
use super::queues::{Queue, QueuePair};

/// Gives the fabric's traits a type of this crate to be implemented for.
pub struct Handle<T>(pub Rc<T>);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        Self(Rc::clone(&self.0))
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

impl fabric::Host for Handle<Host> {
    fn wake_helper(&self) {
        let _scope = self.0.enter();
        self.0.wake(Actor::Helper);
    }

    fn now_ns(&self) -> u64 {
        self.0.network.borrow().now_ns + self.0.posting_ns.get()
    }

    fn apply_atomic(&self, rail: usize, at: Remote, operation: Atomic) -> Option<u64> {
        let _scope = self.0.enter();
        let words = self.0.atomic_words.borrow();
        words.iter().find(|(address, keys)| (*address, keys[rail]) == (at.address, at.key))?;
        Some(self.0.space.clone().atomic(at.address, model_atomic(operation)))
    }
}

impl Host {
    /// How much of a list a call posts: all of it, or any part if it fails.
    fn posted_part(&self, outcome: Result<(), DeviceError>, length: usize) -> usize {
        outcome.map_or_else(|_| self.network.borrow_mut().random.within(0..=length), |()| length)
    }

    fn post_receives<'a>(
        &self,
        (rail, offset): (usize, usize),
        receives: impl Iterator<Item = (u64, &'a Piece)>,
        post: impl Fn(&mut Rail, u64, (model::Sge, Lease)),
    ) -> Result<(), DeviceError> {
        let _scope = self.enter();
        if self.refuses_receives.get() {
            return Err(DeviceError { call: "ibv_post_recv", errno: libc::EINVAL });
        }
        let receives: Vec<_> = receives.collect();
        let outcome = self.may_fail("ibv_post_recv");
        for &(id, buffer) in &receives[..self.posted_part(outcome, receives.len())] {
            assert!(!buffer.is_posted(), "a receive was posted twice");
            post(&mut self.rail(rail), id, buffer.post(rail, offset..buffer.capacity()));
        }
        outcome
    }
}

impl ReceiveQueue<Piece> for Handle<Queue> {
    fn post_receives<'a>(
        &self,
        offset: usize,
        receives: impl Iterator<Item = (u64, &'a Piece)>,
    ) -> Result<(), DeviceError> {
        self.0.host.post_receives((self.0.rail, offset), receives, |rail, id, (sge, lease)| {
            rail.device.post_srq_receive(self.0.srq(), id, &[sge]).unwrap();
            rail.shared_receives.insert(id, (self.0.srq(), lease));
        })
    }
}

impl ReceiveQueue<Piece> for Handle<QueuePair> {
    fn post_receives<'a>(
        &self,
        offset: usize,
        receives: impl Iterator<Item = (u64, &'a Piece)>,
    ) -> Result<(), DeviceError> {
        self.0.host.post_receives((self.0.rail, offset), receives, |rail, id, (sge, lease)| {
            rail.device.post_receive(self.0.id, id, &[sge]).unwrap();
            rail.queue_pairs.get_mut(&self.0.id).unwrap().receives.push_back((id, lease));
        })
    }
}

impl fabric::QueuePair<Simulated> for Handle<QueuePair> {
    fn number(&self) -> u32 {
        self.0.id.0
    }

    fn post(&self, request: WorkRequest<'_, Simulated>) -> Result<(), DeviceError> {
        let QueuePair { ref host, rail, id: queue_pair, .. } = *self.0;
        let _scope = host.enter();
        let WorkRequest { id, signaled, operation, data } = request;
        let (mut inline, entry) = match data {
            Data::Inline(bytes) => (Some(bytes.to_vec()), None),
            Data::Memory { memory, range, inline: true } => (Some(memory.0.copy(range)), None),
            Data::Memory { memory, range, .. } => (None, Some(memory.0.post(rail, range))),
            Data::Buffer(buffer, range) => (None, Some(buffer.post(rail, range))),
        };
        if let (Some(forge), Some(bytes)) = (&mut *host.forger.borrow_mut(), &mut inline) {
            forge(operation, bytes);
        }
        host.count(|work| work.posts += 1);
        host.wake(Actor::RetryTimers);
        let outcome = host.may_fail("ibv_post_send");
        if host.posted_part(outcome, 1) == 0 {
            return outcome;
        }
        let place = |Remote { address, key }| model::Remote { address, key };
        let operation = match operation {
            Operation::Send => model::Operation::Send,
            Operation::Write(at) => model::Operation::Write(place(at)),
            Operation::Read(at) => model::Operation::Read(place(at)),
            Operation::Atomic(at, how) => model::Operation::Atomic(place(at), model_atomic(how)),
        };
        let ((sge, lease), inline) = (entry.unzip(), inline.as_deref());
        let payload = match inline {
            Some(_) => model::Payload::Inline(inline.as_slice()),
            None => model::Payload::Registered(sge.as_slice()),
        };
        let request =
            model::SendRequest { signaled, ..model::SendRequest::new(id, operation, payload) };
        host.posting_ns.update(|ns| ns + host.network.borrow().weather.post_ns);
        let rail = &mut *host.rail(rail);
        rail.device.post_send(queue_pair, &request).unwrap();
        let loans = rail.queue_pairs.get_mut(&queue_pair).unwrap();
        assert!(!loans.is_stopped, "a request was posted to a queue pair that was stopped");
        loans.sends.push_back((signaled, lease));
        outcome
    }

    /// The model takes each request at once. The host checks that the chain is posted.
    fn chain(&mut self, request: WorkRequest<'_, Simulated>) -> Result<(), DeviceError> {
        self.0.host.is_chaining.set(true);
        self.post(request)
    }

    fn post_chain(&mut self) -> Result<(), DeviceError> {
        self.0.host.is_chaining.set(false);
        Ok(())
    }
}

pub struct Cq {
    pub queue: Rc<Queue>,
    pub polled: Vec<Completion>,
}

impl fabric::Cq for Cq {
    fn poll(&mut self) -> Option<usize> {
        let (host, rail, queue) = (&self.queue.host, self.queue.rail, self.queue.cq());
        let _scope = host.enter();
        self.polled.clear();
        if host.rail(rail).health.get() != Health::Good {
            return Some(0);
        }
        if host.rail(rail).device.cq_len(queue) > 0 {
            host.may_fail("ibv_poll_cq").ok()?;
            // The application polls again, since there may be more.
            host.wake(Actor::Application);
        }
        let rail = &mut *host.rail(rail);
        while self.polled.len() < fabric::POLL_BATCH
            && let Some(done) = rail.device.poll_cq(queue)
        {
            let completion = rail.take_completion(done);
            self.polled.extend((!host.loses_a_completion.take()).then_some(completion));
        }
        Some(self.polled.len())
    }

    fn completion(&self, index: usize) -> Completion {
        self.polled[index]
    }
}

impl Rail {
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
            _ => Err(Status::Invalid("invalid request")),
        };
        Completion { id: done.id, queue_pair: done.qp.0, result }
    }
}

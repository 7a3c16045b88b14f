//! One reliable connected queue pair, with the state of both its directions.
//!
//! A fault is only noted here, and its rail told. The endpoint decides later what it means, so no
//! queue pair disappears under the code that is using it.

mod credits;
pub mod eager_rdma;
mod fast_path;
mod post;
mod receive;
mod send;
mod send_queue;

use std::{collections::VecDeque, hint::cold_path, mem, ops::Range, sync::Arc, time::Duration};

use derive_where::derive_where;

use self::eager_rdma::{RingReader, RingWriter, UNITS};
pub use self::{credits::*, fast_path::*, post::*, receive::*, send::*, send_queue::*};
use super::{rail::*, wire::*, *};
use crate::lock::Lock;

/// The longest request where only completions tell a slow transfer from a dead port.
const MAX_WATCHED_REQUEST_BYTES: u32 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It receives, but the other end may not be ready to.
    Connecting,
    Open,
    /// Nothing more is posted or taken, and the device has yet to be told. With whether it was open.
    Closing(bool),
    /// It touches no memory, and waits to be destroyed.
    Stopped,
}

/// A queue pair as the device has made it, before its peer is known.
pub struct Unconnected<F: Fabric> {
    pub handle: F::QueuePair,
    pub link: Link,
    pub send_depth: usize,
    pub inline_bytes: usize,
    /// Its own receive buffers, unless it uses a shared queue.
    pub receives: Vec<F::Buffer>,
}

/// What never changes once the two ends have met.
#[derive(Clone, Copy)]
pub struct Terms {
    pub link: Link,
    pub inline_bytes: usize,
    pub max_request_bytes: u32,
    peer_scratch: Remote,
}

pub struct Qp<F: Fabric> {
    /// These two come first, so that the queue pair is destroyed before the buffers that it uses.
    handle: F::QueuePair,
    served: Option<Served<F>>,
    queue: SendQueue<F::Buffer>,
    receives: ReceiveBuffers<F::Buffer>,
    credits: CreditAccount,
    id: QpId,
    terms: Terms,
    state: State,
    outgoing: Outgoing,
    health: Health,
}

#[derive(Default)]
struct Health {
    fault: Option<Fault>,
    /// Whether it is open and has no fault.
    can_send: bool,
    /// The frames that have come by SEND. Until there is a ring, it gives the next sequence number.
    sends_received: u32,
    /// Whether frames have arrived or a stripe has moved on since the last keepalive round.
    was_heard: bool,
    /// How long the keepalive in flight has gone unanswered.
    keepalive: Option<Duration>,
}

impl<F: Fabric> Qp<F> {
    /// Sets up the flow control of both directions, and posts the receives.
    pub fn new(
        (id, made): (QpId, Unconnected<F>),
        (ours, theirs): (&QpInfo, &QpInfo),
        config: &Config,
        rail: &mut Rail<F>,
    ) -> Self {
        let Unconnected { handle, link, send_depth, inline_bytes, .. } = made;
        let spec = config.queue_of(id.role());
        let srq_credits = match spec.map(|spec| spec.sharing) {
            Some(Sharing::Shared { max_sends, .. }) if theirs.credits == 0 => max_sends,
            _ => send_depth,
        };
        let most = if link.has_no_retry_limit() { MAX_WATCHED_REQUEST_BYTES } else { u32::MAX };
        let max_request_bytes = most.min(1 << ours.max_request_log2.min(theirs.max_request_log2));
        let terms = Terms { link, inline_bytes, max_request_bytes, peer_scratch: theirs.scratch() };
        let queue = SendQueue::new(send_depth, config.signal_batch, srq_credits);
        let (credits, state) = (CreditAccount::new(spec, theirs), State::Connecting);
        let (served, receives, outgoing, health) = Default::default();
        rail.add_qp(handle.number(), id);
        let mut qp =
            Self { handle, served, queue, receives, credits, id, terms, state, outgoing, health };
        qp.receives.extend(made.receives);
        qp.post_receives(rail, usize::MAX);
        qp
    }

    pub fn handle(&self) -> &F::QueuePair {
        &self.handle
    }

    pub fn id(&self) -> QpId {
        self.id
    }

    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.health.fault.as_ref()
    }

    pub fn is_connecting(&self) -> bool {
        self.state == State::Connecting
    }

    pub fn is_live(&self) -> bool {
        matches!(self.state, State::Connecting | State::Open)
    }

    pub fn can_send(&self) -> bool {
        self.health.can_send
    }

    /// Moves it on to a later state.
    pub fn enter(&mut self, rail: &mut Rail<F>, state: State) {
        self.take_back_budget(rail);
        (self.state, self.served) = (state, None);
        self.health.can_send = state == State::Open && self.fault().is_none();
    }

    /// Notes a fault. A cause replaces the flushes and the disconnection that it brought about.
    #[cold]
    pub fn fail(&mut self, rail: &mut Rail<F>, fault: impl Into<Fault>) {
        let fault = match fault.into() {
            Fault::Device(error) if error.is_refused_post() => Status::Flushed.into(),
            fault => fault,
        };
        let vagueness = |fault: &Fault| match fault {
            Fault::Completion(Status::Flushed) => 2,
            fault => u8::from(*fault == Fault::Disconnected),
        };
        if self.is_live() && self.fault().is_none_or(|known| vagueness(&fault) < vagueness(known)) {
            if self.health.fault.replace(fault).is_none() {
                rail.notify(Notice::Broken(self.id));
            }
            self.enter(rail, self.state);
        }
    }

    /// Drops the queue pair, and then its receive buffers. The result settles up with the rail.
    pub fn destroy(self) -> impl FnOnce(&mut Rail<F>) + use<F> {
        let queue = self.queue;
        move |rail| {
            rail.give_cqes(queue.in_flight + usize::from(queue.unsignaled.requests > 0));
            queue.buffers.into_iter().for_each(|buffer| rail.give_buffer(buffer));
        }
    }

    /// Tests a queue pair that has been silent for `interval`, which is the time since the last
    /// call. A read is answered by the peer's device, so a peer that is computing or stopped passes.
    /// `timeout` is for a link with no retry limit.
    pub fn keep_alive(&mut self, rail: &mut Rail<F>, interval: Duration, timeout: Duration) {
        let was_heard = mem::take(&mut self.health.was_heard);
        // With no completion owed, the keepalive is only waiting for a CQE that others hold.
        let is_timed = self.terms.link.has_no_retry_limit() && self.purposes().next().is_some();
        match &mut self.health.keepalive {
            Some(waited) if was_heard => *waited = Duration::ZERO,
            Some(waited) if is_timed && *waited + interval < timeout => *waited += interval,
            Some(_) if is_timed => self.fail(rail, Fault::Silent),
            None if !was_heard => {
                self.health.keepalive = Some(Duration::ZERO);
                rail.counters().probes += 1;
                self.queue(Pending::Read(Purpose::Keepalive));
            }
            _ => {}
        }
    }

    pub fn has_keepalive(&self) -> bool {
        self.health.keepalive.is_some()
    }

    pub fn describe(&self) -> String {
        let role = match self.id.role() {
            Role::Messages { queue } => format!("queue {queue}"),
            Role::Rma { rail } => format!("puts, gets and atomics on rail {rail}"),
        };
        let (state, pending, receives) = (self.state, self.pending(), self.receives.in_use());
        let SendQueue { in_flight, srq_credits, .. } = self.queue;
        let credits = match self.credits.limit {
            0 => format!("{srq_credits} send credits"),
            _ => format!("{} receive credits", self.credits.available),
        };
        let ring_bytes = self.outgoing.ring.map_or(0, |ring| ring.free_bytes());
        format!(
            "  {role}: {state:?}, {in_flight} requests in flight, {pending} pending, \
             {receives} receives in use, {credits}, {ring_bytes} bytes free in its ring"
        )
    }
}

//! One reliable connected queue pair, with the state of both its directions.
//!
//! A fault is only noted here, and its rail told. The endpoint decides later what it means, so no
//! queue pair disappears under the code that is using it.

mod chunk;
mod count;
mod credits;
pub mod eager_rdma;
mod fast_path;
mod log;
mod post;
mod receive;
mod send;
mod send_queue;

use std::{collections::VecDeque, hint::cold_path, iter, mem};
use std::{ops::Range, sync::Arc, time::Duration};

use derive_where::derive_where;

use self::{chunk::Chunk, eager_rdma::RingReader, eager_rdma::RingWriter, eager_rdma::UNITS};
pub use self::{
    count::*, credits::*, fast_path::*, log::*, post::*, receive::*, send::*, send_queue::*,
};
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
    pub overtakes_reads: bool,
    pub send_depth: usize,
    pub inline_bytes: usize,
    /// Its own receive buffers, unless it uses a shared queue.
    pub receives: Vec<F::Buffer>,
    /// Its entry of `receive_queues`, cut to the depth that it starts with.
    pub spec: Option<QueueSpec>,
    /// Two cache lines: one for its count, and one where the peer's count and other results land.
    pub lines: [F::Buffer; 2],
}

/// What never changes once the two ends have met.
#[derive(Clone, Copy)]
pub struct ConnectionParams {
    pub link: Link,
    overtakes_reads: bool,
    pub inline_bytes: usize,
    pub max_request_bytes: u32,
    /// Whether this end asked for the connection.
    pub is_active: bool,
    /// The peer's.
    pub incarnation: u32,
    /// The two counts that the handshake has stated.
    pub own_count: u16,
    pub peer_count: u16,
    pub is_peers_recovery: bool,
    peer_line: Remote,
}

pub struct Qp<F: Fabric> {
    /// These two come first, so that the queue pair is destroyed before the buffers that it uses.
    handle: F::QueuePair,
    served: Option<Served<F>>,
    queue: SendQueue<F::Buffer>,
    log: Log<F::Buffer>,
    scratch: F::Buffer,
    /// Until a ring takes it over.
    count: Option<Count<F::Buffer>>,
    receives: ReceiveBuffers<F::Buffer>,
    credits: CreditAccount,
    id: QpId,
    params: ConnectionParams,
    state: State,
    outgoing: Outgoing,
    health: Health,
}

#[derive(Default)]
struct Outgoing {
    ring: Option<RingWriter>,
    sequence: u16,
    messages: u64,
    /// The sends of the budget that the fast path has.
    granted: usize,
    /// The receives and ring units that the peer has credited meanwhile.
    deferred_credits: (usize, usize),
    /// Whether the next budget should have send buffers. Each read that falls due decides that anew.
    /// A budget that ends early clears it.
    wants_buffers: bool,
    pending: VecDeque<Pending>,
    is_chaining: bool,
    has_said_disconnect: bool,
    /// With when it came to that.
    eviction: Option<(Eviction, u64)>,
    /// Whether the rail lists it as having unsignaled requests, and as waiting for each resource.
    is_listed: bool,
    waits_for: [bool; CQES + 1],
}

#[derive(Default)]
struct Health {
    fault: Option<Fault>,
    /// Whether it is open and has no fault.
    can_send: bool,
    /// The frames that have come by SEND.
    sends_received: u32,
    /// Whether the peer or its device has answered a request.
    was_answered: bool,
    /// Whether frames have arrived or a stripe has moved on since the last keepalive round.
    was_heard: bool,
    /// How long the keepalive in flight has gone unanswered.
    keepalive: Option<Duration>,
}

impl<F: Fabric> Qp<F> {
    /// Sets up the flow control of both directions, and posts the receives.
    pub fn new(
        (id, made): (QpId, Unconnected<F>),
        (ours, peer): (&QpInfo, &CmMessage),
        config: &Config,
        rail: &mut Rail<F>,
    ) -> Self {
        let Unconnected { handle, link, send_depth, inline_bytes, spec, .. } = made;
        let ([line, mut scratch], theirs) = (made.lines, &peer.qp);
        let srq_credits = match spec.map(|spec| spec.sharing) {
            Some(Sharing::Shared { max_sends, .. }) if theirs.credits == 0 => max_sends,
            _ => send_depth,
        };
        let most = if link.has_no_retry_limit() { MAX_WATCHED_REQUEST_BYTES } else { u32::MAX };
        let max_request_bytes = most.min(ours.max_request_bytes()).min(theirs.max_request_bytes());
        let params = ConnectionParams {
            link,
            overtakes_reads: made.overtakes_reads,
            inline_bytes,
            max_request_bytes,
            is_active: peer.kind == CmKind::Reply,
            incarnation: peer.incarnation.get(),
            own_count: ours.count.get(),
            peer_count: theirs.count.get(),
            is_peers_recovery: theirs.is_recovery,
            peer_line: theirs.line(),
        };
        store_count(&mut scratch, params.peer_count);
        let (count, log) = (Some(Count::new(line, params.own_count)), Log::new(params.peer_count));
        let queue = SendQueue::new(send_depth, config.signal_batch, srq_credits);
        let (credits, state) = (CreditAccount::new(spec.as_ref(), theirs), State::Connecting);
        let outgoing = Outgoing { sequence: params.peer_count, ..Outgoing::default() };
        let (served, receives, health) = Default::default();
        rail.add_qp(handle.number(), id);
        let mut qp = Self {
            handle,
            served,
            queue,
            log,
            scratch,
            count,
            receives,
            credits,
            id,
            params,
            state,
            outgoing,
            health,
        };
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

    pub fn params(&self) -> &ConnectionParams {
        &self.params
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
        self.stop_serving(rail);
        self.state = state;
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

    /// What it has received does not count, since a path can drop large packets one way.
    pub fn has_worked(&self) -> bool {
        self.health.was_answered
    }

    /// The fast path must have no budget.
    pub fn has_uncounted(&self) -> bool {
        self.log.uncounted(self.outgoing.sequence) > 0 && !self.id.is_rma()
    }

    /// Only once it has stopped.
    pub fn take_uncounted(&mut self, rail: &mut Rail<F>) -> Uncounted {
        self.log.take_frames(rail, self.queue.buffers())
    }

    pub fn count(&mut self) -> &mut Option<Count<F::Buffer>> {
        &mut self.count
    }

    /// Drops the queue pair, and then its receive buffers. The result updates the rail, and
    /// gives back the lines that no ring has.
    pub fn destroy(self) -> impl FnOnce(&mut Rail<F>) -> Vec<F::Buffer> + use<F> {
        let Self { queue, scratch, count, .. } = self;
        move |rail| {
            queue.give_back(rail);
            count.map(Count::into_line).into_iter().chain([scratch]).collect()
        }
    }

    /// Tests a queue pair that has been silent for `interval`, which is the time since the last
    /// call. A read is answered by the peer's device, so a peer that is computing or stopped passes.
    /// `timeout` is for a link with no retry limit.
    pub fn keep_alive(&mut self, rail: &mut Rail<F>, interval: Duration, timeout: Duration) {
        self.take_back_budget(rail);
        let was_heard = mem::take(&mut self.health.was_heard);
        let has_uncounted = self.has_uncounted() && self.purposes().next().is_none();
        // With no completion owed, the keepalive is only waiting for a CQE that others hold.
        let is_timed = self.params.link.has_no_retry_limit() && self.purposes().next().is_some();
        match &mut self.health.keepalive {
            Some(waited) if was_heard => *waited = Duration::ZERO,
            Some(waited) if is_timed && *waited + interval < timeout => *waited += interval,
            Some(_) if is_timed => self.fail(rail, Fault::Silent),
            None if !was_heard => {
                self.health.keepalive = Some(Duration::ZERO);
                rail.counters().probes += 1;
                self.queue(Pending::Read(Purpose::Keepalive));
            }
            // The last frames to a peer would otherwise stay in the log until there were more.
            None if has_uncounted => {
                self.queue(Pending::Read(Purpose::Count));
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
            _ => format!("puts, gets and atomics on rail {}", self.id.rail()),
        };
        let (state, pending, receives) = (self.state, self.pending(), self.receives.in_use());
        let in_flight = self.queue.in_flight();
        let credits = match self.credits.is_limited() {
            false => format!("{} send credits", self.queue.srq_credits()),
            true => format!("{} receive credits", self.credits.available()),
        };
        let ring_bytes = self.outgoing.ring.map_or(0, |ring| ring.free_bytes());
        format!(
            "  {role}: {state:?}, {in_flight} requests in flight, {pending} pending, \
             {receives} receives in use, {credits}, {ring_bytes} bytes free in its ring"
        )
    }
}

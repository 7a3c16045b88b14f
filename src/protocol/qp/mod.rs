//! One reliable connected queue pair, with the state of both its directions.
//!
//! A fault is only noted here, and its rail told. The endpoint decides later what it means, so no
//! queue pair disappears under the code that is using it.

mod credits;
pub mod eager_rdma;
mod fast_path;
mod receiver;
mod send_queue;
mod sender;

use std::collections::VecDeque;
use std::time::Duration;

pub use self::credits::{ATOMIC_WINDOW, CONTROL_RESERVE, SERVICE_DEPTH, update_reserve};
use self::credits::{OwedCredits, SendCredits};
use self::eager_rdma::{RingReader, RingWriter};
pub use self::fast_path::{FastPath, MAX_BUDGET_BYTES};
use self::receiver::Receiver;
pub use self::receiver::{Arrival, Place, View};
use self::send_queue::SendQueue;
pub use self::send_queue::{MAX_HELD_BYTES, Purpose, depth_for};
use self::sender::PeerQueue;
pub use self::sender::{Blocked, Payload, Sender};
use super::config::{Config, EagerRdma, Sharing};
use super::fabric::{Buffer, Fabric, QueuePair};
use super::fault::{Fault, Status};
use super::ids::QpId;
use super::rail::{Rail, ReceiveBuffers, Slab};
use super::wire::WireError;
use super::wire::frame::{Control, Credits, Received, RingOffer};
use super::wire::handshake::QpInfo;

/// Past this, summing a record at both ends and clearing it cost more than a SEND does.
const MAX_CHECKSUM_BYTES: usize = 1024 + 96;

/// The longest request where only completions tell a slow transfer from a dead port.
const MAX_WATCHED_REQUEST_BYTES: usize = 1 << 20;

/// What a queue pair carries. An endpoint sends on at most one in each role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// The messages of one entry of `receive_queues`.
    Messages { queue: u8 },
    /// Puts, gets and atomics, which must never wait behind a message that nobody has taken.
    Rma { rail: u8 },
}

impl Role {
    /// The one that has the eager RDMA rings, and serves the fast path.
    pub const FIRST: Self = Self::Messages { queue: 0 };

    pub fn is_messages(self) -> bool {
        matches!(self, Self::Messages { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It receives, but the other end may not be ready to.
    Connecting,
    Open,
    /// Nothing more is posted or taken. The device has yet to be told.
    Closing {
        was_open: bool,
    },
    /// It touches no memory, and waits to be destroyed.
    Stopped,
}

/// A request of the transport's own that waits for room. These go ahead of all other work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pending {
    Control(Control, Purpose),
    /// Sends the credits that are owed by then.
    Credits,
    Read(Purpose),
}

/// A queue pair as the device has made it, before its peer is known.
pub struct Unconnected<F: Fabric> {
    pub handle: F::QueuePair,
    pub id: QpId,
    pub rail: usize,
    pub role: Role,
    pub send_depth: usize,
    /// Its own receive buffers, unless it uses a shared queue or has none.
    pub receives: Option<Slab<F::Buffer>>,
}

pub struct Qp<F: Fabric> {
    /// First, so that the queue pair is destroyed before the buffers that it uses.
    sender: Sender<F>,
    receiver: Receiver<F>,
    id: QpId,
    rail: usize,
    role: Role,
    state: State,
    max_request_bytes: usize,
    pending: VecDeque<Pending>,
    has_said_disconnect: bool,
    /// Whether frames have arrived or a stripe has moved on since the last keepalive round.
    was_heard: bool,
    /// How long the keepalive in flight has gone unanswered.
    keepalive: Option<Duration>,
}

impl<F: Fabric> Qp<F> {
    /// Sets up the flow control of both directions, and posts the receives.
    pub fn new(
        parts: Unconnected<F>,
        (ours, theirs): (&QpInfo, &QpInfo),
        config: &Config,
        rail: &mut Rail<F>,
    ) -> Self {
        let Unconnected { handle, id, role, send_depth, .. } = parts;
        let (mut peer_queue, mut srq_credits, mut owed) = (PeerQueue::Service, send_depth, None);
        if let Role::Messages { queue } = role {
            let spec = &config.queues[usize::from(queue)];
            let peer_reserve = Some(theirs.reserve.get().into()).filter(|&reserve| reserve > 0);
            peer_queue = match theirs.credits.get() {
                0 => PeerQueue::Shared,
                credits => PeerQueue::PerPeer(SendCredits::new(credits.into())),
            };
            match spec.sharing {
                Sharing::Shared { max_sends, .. } => srq_credits = max_sends,
                Sharing::PerPeer { window, .. } => {
                    let credits = OwedCredits::new(spec.depth, window, peer_reserve);
                    owed = Some((credits, spec.refill_batch));
                }
            }
        }
        let mut max_request_bytes = 1 << ours.max_request_log2.min(theirs.max_request_log2);
        if rail.link().has_no_retry_limit() {
            max_request_bytes = MAX_WATCHED_REQUEST_BYTES.min(max_request_bytes);
        }
        rail.add_qp(handle.number(), id);
        let queue = SendQueue::new(send_depth, config.signal_batch, srq_credits);
        let mut qp = Self {
            sender: Sender::new((handle, id), queue, peer_queue, theirs.scratch()),
            receiver: Receiver::new(id, parts.receives.map(ReceiveBuffers::new), owed),
            id,
            rail: parts.rail,
            role,
            state: State::Connecting,
            max_request_bytes,
            pending: VecDeque::new(),
            has_said_disconnect: false,
            was_heard: false,
            keepalive: None,
        };
        qp.post_receives(rail, None);
        qp
    }

    pub fn id(&self) -> QpId {
        self.id
    }

    pub fn rail(&self) -> usize {
        self.rail
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn is_live(&self) -> bool {
        matches!(self.state, State::Connecting | State::Open)
    }

    pub fn can_send(&self) -> bool {
        self.sender.is_open()
    }

    pub fn max_request_bytes(&self) -> usize {
        self.max_request_bytes
    }

    pub fn sender(&self) -> &Sender<F> {
        &self.sender
    }

    pub fn sender_mut(&mut self) -> &mut Sender<F> {
        &mut self.sender
    }

    pub fn open(&mut self) {
        self.state = State::Open;
        self.sender.open();
    }

    pub fn fail(&mut self, rail: &mut Rail<F>, fault: Fault) {
        if self.is_live() {
            self.sender.fail(rail, fault);
        }
    }

    pub fn close(&mut self, rail: &mut Rail<F>) {
        self.state = State::Closing { was_open: self.state == State::Open };
        self.sender.close(rail);
    }

    pub fn note_stopped(&mut self) {
        self.state = State::Stopped;
    }

    /// Drops the queue pair, and then its receive buffers. The result settles up with the rail.
    pub fn destroy(self) -> impl FnOnce(&mut Rail<F>) + use<F> {
        self.sender.into_remains()
    }

    pub fn describe(&self) -> String {
        let role = match self.role {
            Role::Messages { queue } => format!("queue {queue}"),
            Role::Rma { rail } => format!("puts, gets and atomics on rail {rail}"),
        };
        format!("  {role}: {:?}, {}", self.state, self.sender.describe())
    }

    /// The counts of what is taken and has not come back.
    pub fn leftovers(&self) -> [(usize, &'static str); 4] {
        [
            (self.sender.queue().in_flight(), "requests in flight"),
            (self.sender.queue().spent_srq_credits(), "SRQ credits"),
            (self.pending.len(), "pending control messages"),
            (self.receiver.buffers_in_use(), "receive buffers"),
        ]
    }
}

/// Sending.
impl<F: Fabric> Qp<F> {
    /// Posts a frame with a tag and a number of messages.
    #[inline(always)]
    pub fn send_frame(
        &mut self,
        rail: &mut Rail<F>,
        by_ring: bool,
        contents: (u8, usize),
        payload: Payload<'_, F::Buffer>,
    ) -> Result<(), Blocked> {
        self.sender.send_frame(rail, by_ring, contents, payload, || self.receiver.pay_some())
    }

    pub fn queue_control(&mut self, control: Control) {
        self.pending.push_back(Pending::Control(control, Purpose::None));
    }

    pub fn queue_ordering_read(&mut self) {
        self.pending.push_back(Pending::Read(Purpose::OrderingRead));
    }

    /// Those that have yet to complete.
    pub fn ordering_reads(&self) -> usize {
        let queued = self.pending.iter().filter(|&&it| it == Pending::Read(Purpose::OrderingRead));
        let posted = self.sender.queue().purposes().filter(|&it| it == Purpose::OrderingRead);
        queued.count() + posted.count()
    }

    /// Its last completion has [`Purpose::Disconnect`].
    pub fn queue_disconnect(&mut self, rail: &Rail<F>) {
        self.has_said_disconnect = true;
        if rail.link().completes_locally() {
            self.queue_control(Control::Disconnect);
            self.pending.push_back(Pending::Read(Purpose::Disconnect));
        } else {
            self.pending.push_back(Pending::Control(Control::Disconnect, Purpose::Disconnect));
        }
    }

    pub fn has_said_disconnect(&self) -> bool {
        self.has_said_disconnect
    }

    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    pub fn post_pending(&mut self, rail: &mut Rail<F>) -> Result<(), Blocked> {
        while let Some(&next) = self.pending.front() {
            match next {
                Pending::Control(it, purpose) => self.sender.send_control(rail, purpose, it)?,
                // A frame may have carried the credits meanwhile, and a small update would break
                // the bound on the peer's reserve.
                Pending::Credits if !self.receiver.owes_update() => {}
                Pending::Credits => {
                    self.sender.send_control(rail, Purpose::None, self.receiver.update())?;
                    self.receiver.note_update();
                    rail.counters().credit_updates += 1;
                }
                Pending::Read(purpose) => self.sender.post_read(rail, purpose)?,
            }
            self.pending.pop_front();
        }
        Ok(())
    }

    /// Takes a send queue's completion, and says what it was for.
    #[inline(always)]
    pub fn complete_send(&mut self, rail: &mut Rail<F>, unsignaled: u32) -> Purpose {
        let purpose = self.sender.complete(rail, unsignaled);
        match purpose {
            Purpose::Stripe(_) => self.was_heard = true,
            Purpose::None => self.was_heard |= !self.role.is_messages(),
            Purpose::Keepalive => self.keepalive = None,
            _ => {}
        }
        purpose
    }

    /// Whether a signaled request is in flight.
    pub fn is_owed_a_completion(&self) -> bool {
        self.sender.queue().purposes().next().is_some()
    }

    pub fn has_keepalive(&self) -> bool {
        self.keepalive.is_some()
    }

    /// A read is answered by the peer's device, so a peer that is computing or stopped passes.
    /// `interval` has gone by since the last call. `timeout` is for a link with no retry limit.
    pub fn keep_alive(&mut self, rail: &mut Rail<F>, interval: Duration, timeout: Duration) {
        let was_heard = std::mem::take(&mut self.was_heard);
        // With no completion owed, the keepalive is only waiting for a CQE that others hold.
        let is_timed = rail.link().has_no_retry_limit() && self.is_owed_a_completion();
        match &mut self.keepalive {
            Some(waited) if was_heard => *waited = Duration::ZERO,
            Some(waited) if is_timed => {
                *waited += interval;
                if *waited >= timeout {
                    self.fail(rail, Fault::Silent);
                }
            }
            None if !was_heard => {
                self.keepalive = Some(Duration::ZERO);
                rail.counters().probes += 1;
                self.pending.push_back(Pending::Read(Purpose::Keepalive));
            }
            _ => {}
        }
    }
}

/// Receiving.
impl<F: Fabric> Qp<F> {
    pub fn sends_received(&self) -> u32 {
        self.receiver.sends()
    }

    pub fn accept_ring(
        &mut self,
        rail: &mut Rail<F>,
        offer: RingOffer,
        mode: EagerRdma,
    ) -> Result<(), WireError> {
        let max_bytes = if mode == EagerRdma::On { usize::MAX } else { MAX_CHECKSUM_BYTES };
        let ring = RingWriter::accept(offer, max_bytes)?;
        if mode == EagerRdma::Off { Ok(()) } else { self.sender.set_ring(rail, ring) }
    }

    /// Some of the ring that the peer writes to has been cleared.
    pub fn owe_ring_units(&mut self, units: usize) {
        self.was_heard = true;
        self.receiver.owe_ring_units(units);
        self.return_credits_if_due();
    }

    fn return_credits_if_due(&mut self) {
        if self.receiver.owes_update() && !self.pending.contains(&Pending::Credits) {
            self.pending.push_back(Pending::Credits);
        }
    }

    /// The next frame of the queue pair's ring, if its turn has come.
    pub fn take_record(
        &mut self,
        rail: &mut Rail<F>,
        ring: &mut RingReader<F::Buffer>,
    ) -> Option<Arrival<View<F>>> {
        let (header, payload) = ring.take()?;
        rail.counters().ring_arrivals += 1;
        self.add_credits(rail, header.credits);
        Some(Arrival::new(self.id, Place::Ring, ring.buffer(), header.tag, payload))
    }

    #[inline(always)]
    pub fn add_credits(&mut self, rail: &mut Rail<F>, credits: Credits) {
        if credits != Credits::NONE
            && let Err(error) = self.sender.add_credits(rail, credits.counts())
        {
            self.fail(rail, error.into());
        }
    }

    /// Takes a receive's completion, and says whether it has brought a frame. That goes to `frames`,
    /// behind the records that precede it. Otherwise the buffer is the caller's to
    /// [`release`](Self::release), and it has either a control message or a fault.
    #[inline(always)]
    pub fn receive(
        &mut self,
        rail: &mut Rail<F>,
        (place, result): (Place, Result<u32, Status>),
        ring: Option<&mut RingReader<F::Buffer>>,
        frames: &mut VecDeque<Arrival<View<F>>>,
    ) -> Result<(), Option<Control>> {
        const OUT_OF_SEQUENCE: WireError = WireError::Bad("sequence number");
        let bytes = result.map_err(|status| self.refuse(rail, place, status.into()))?;
        let buffer = self.receiver.buffer(rail, place);
        let (header, payload) = match Received::parse(buffer, buffer.capacity(), bytes as usize) {
            Ok(Received::Frame(header, payload)) if self.role.is_messages() => (header, payload),
            Ok(Received::Frame(..)) => {
                return Err(self.refuse(rail, place, OUT_OF_SEQUENCE.into()));
            }
            Ok(Received::Control(control)) => {
                self.receiver.complete(place);
                self.was_heard = true;
                return Err(Some(control));
            }
            Err(error) => return Err(self.refuse(rail, place, error.into())),
        };
        let arrival = Arrival::new(self.id, place, buffer, header.tag, payload);
        let is_next = match ring {
            Some(ring) => {
                // A SEND completes only once the writes before it are placed.
                let is_next = ring.sequence == header.sequence
                    || self.catch_up(rail, ring, header.sequence, frames);
                ring.sequence = ring.sequence.wrapping_add(is_next.into());
                is_next
            }
            None => header.sequence == self.receiver.sends() as u16,
        };
        if !is_next {
            return Err(self.refuse(rail, place, OUT_OF_SEQUENCE.into()));
        }
        self.was_heard = true;
        self.receiver.complete(place);
        self.receiver.count_send();
        frames.push_back(arrival);
        self.add_credits(rail, header.credits);
        Ok(())
    }

    /// Queues the records before `sequence`, and says whether they were all there.
    #[inline(never)]
    fn catch_up(
        &mut self,
        rail: &mut Rail<F>,
        ring: &mut RingReader<F::Buffer>,
        sequence: u16,
        frames: &mut VecDeque<Arrival<View<F>>>,
    ) -> bool {
        while ring.sequence != sequence
            && let Some(record) = self.take_record(rail, ring)
        {
            frames.push_back(record);
        }
        ring.sequence == sequence
    }

    #[cold]
    fn refuse(&mut self, rail: &mut Rail<F>, place: Place, fault: Fault) -> Option<Control> {
        self.receiver.complete(place);
        self.fail(rail, fault);
        None
    }

    /// Takes back a receive buffer.
    pub fn release(&mut self, rail: &mut Rail<F>, place: Place, carried_frame: bool) {
        match place {
            Place::Srq { queue, index, .. } => rail.repost(queue.into(), index),
            Place::Own { index } if self.is_live() => {
                let count = self.receiver.release_own(index, carried_frame);
                if self.sender.fault().is_none() {
                    self.post_receives(rail, Some(count));
                    self.return_credits_if_due();
                }
            }
            Place::Own { .. } | Place::Ring => {}
        }
    }

    fn post_receives(&mut self, rail: &mut Rail<F>, count: Option<usize>) {
        if let Err(error) = self.receiver.post_own(self.sender.handle(), count) {
            self.fail(rail, error.into());
        }
    }
}

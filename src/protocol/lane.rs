//! A lane is one queue pair to one peer, with the state of both its directions.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut, Range};
use std::time::Duration;

use slab::Slab;

use super::batch::Place;
use super::config::MAX_QUEUES;
use super::credits::{OwedCredits, SendCredits};
use super::fabric::{Fabric, MAX_RAILS, Remote};
use super::fault::{Fault, WireError};
use super::frame::{Control, Grant, Header};
use super::peer::PeerId;
use super::receive_queue::ReceiveQueue;
use super::ring::{self, RingReader, RingWriter};
use super::send_queue::{Purpose, SendQueue};

const INDEX_BITS: u32 = 18;
pub const MAX_LANES: usize = 1 << INDEX_BITS;

/// A place in the table, and enough of a serial to tell the lanes that have had it apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LaneId(pub u32);

impl LaneId {
    #[inline]
    fn index(self) -> usize {
        self.0 as usize & (MAX_LANES - 1)
    }
}

/// What a lane carries. A peer has at most one lane in each role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// The messages of one entry of `receive_queues`.
    Messages { queue: usize },
    /// Puts, gets and atomics, which must never wait behind a message that nobody has taken.
    Transfers { rail: usize },
}

impl Role {
    pub const COUNT: usize = MAX_QUEUES + MAX_RAILS;
    /// The lane that has the eager rings.
    pub const FIRST: Self = Self::Messages { queue: 0 };

    #[inline]
    pub fn index(self) -> usize {
        match self {
            Self::Messages { queue } => queue,
            Self::Transfers { rail } => MAX_QUEUES + rail,
        }
    }

    pub fn is_messages(self) -> bool {
        matches!(self, Self::Messages { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// A request has gone out.
    Dialing,
    /// A request has been accepted. The lane receives, but the other end may not be ready to.
    Answering,
    Open,
    /// Halted, and waiting for the device to let go of shared receives.
    Halted,
    /// Waiting for the layer above to hand back what it is reading.
    Drained,
}

/// Work of the transport's own that waits for room on a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    Send(Control, Purpose),
    /// Sends the credits owed by then.
    ReturnCredits,
    /// Reads the peer's beacon, which completes only once all earlier requests have arrived.
    Read(Purpose),
}

/// A frame that came by SEND before the ring records ahead of it were read.
pub struct Parked {
    pub header: Header,
    pub place: Place,
    pub payload: Range<usize>,
}

/// The receiving end of an eager ring, with the frames that wait their turn beside it.
pub struct Inbound<F: Fabric> {
    pub reader: RingReader<F::Buffer>,
    pub parked: VecDeque<Parked>,
    /// Batches that still point into the ring.
    pub loans: usize,
}

pub struct Lane<F: Fabric> {
    /// First, so that it is destroyed before the buffers that it uses.
    pub queue_pair: F::QueuePair,
    pub id: LaneId,
    pub peer: PeerId,
    pub rail: usize,
    pub role: Role,
    pub state: State,
    /// Set when something goes wrong; judged once the completion queue has been read.
    pub fault: Option<Fault>,

    pub serial: u32,
    pub peer_serial: u32,
    /// How long the handshake, or a probe, has gone unanswered.
    pub waited: Duration,
    pub beacon: Remote,
    pub max_request_bytes: usize,

    pub sends: SendQueue<F::Buffer>,
    /// Whether the rail's list of tails has this lane.
    pub is_listed: bool,
    pub next_sequence: u16,
    /// For a peer with a per-peer queue.
    pub credits: Option<SendCredits>,
    /// Whether the peer has a shared queue, so that SENDs take the send queue's credits.
    pub sends_to_shared: bool,
    pub outbound: Option<RingWriter>,
    pub chores: VecDeque<Chore>,
    /// The transfers whose software atomics await replies, oldest first.
    pub awaited: VecDeque<u32>,
    pub is_probing: bool,
    pub said_goodbye: bool,

    /// The lane's own receives, unless it uses a shared queue or has none.
    pub own: Option<ReceiveQueue<F>>,
    pub owed: Option<OwedCredits>,
    pub expected_sequence: u16,
    /// Frames still to arrive before the peer is considered for a ring.
    pub frames_until_ring: Option<u32>,
    pub inbound: Option<Inbound<F>>,
    /// Whether a frame has arrived, or a transfer has moved on, since the last round of probes.
    pub was_heard: bool,
    /// What the lane's own receives and its ring have pinned.
    pub pinned_bytes: usize,
}

impl<F: Fabric> Lane<F> {
    /// A lane that can receive, and learns the rest from the peer's offer.
    pub fn new(
        queue_pair: F::QueuePair,
        (id, serial): (LaneId, u32),
        peer: PeerId,
        rail: usize,
        role: Role,
    ) -> Self {
        Self {
            queue_pair,
            id,
            peer,
            rail,
            role,
            state: State::Dialing,
            fault: None,
            serial,
            peer_serial: 0,
            waited: Duration::ZERO,
            beacon: Remote::default(),
            max_request_bytes: 0,
            sends: SendQueue::new(0, 1, 0),
            is_listed: false,
            next_sequence: 0,
            credits: None,
            sends_to_shared: false,
            outbound: None,
            chores: VecDeque::new(),
            awaited: VecDeque::new(),
            is_probing: false,
            said_goodbye: false,
            own: None,
            owed: None,
            expected_sequence: 0,
            frames_until_ring: None,
            inbound: None,
            was_heard: false,
            pinned_bytes: 0,
        }
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        self.state == State::Open && self.fault.is_none()
    }

    #[inline]
    pub fn is_retired(&self) -> bool {
        matches!(self.state, State::Halted | State::Drained)
    }

    /// Whether a signaled request is in flight.
    pub fn is_owed_a_completion(&self) -> bool {
        self.sends.in_flight() > self.sends.tail()
    }

    pub fn is_on_loan(&self) -> bool {
        self.own.as_ref().is_some_and(|own| own.in_use() > 0)
            || self.inbound.as_ref().is_some_and(|inbound| inbound.loans > 0)
    }

    /// The header of the next message or pack, with any credits that can ride along.
    #[inline(always)]
    pub fn next_header(&mut self, tag: u8) -> Header {
        let sequence = self.next_sequence;
        self.next_sequence = sequence.wrapping_add(1);
        let grant = match self.pay_receives(Grant::MAX) {
            0 => Grant::RingUnits(self.pay_ring_units(Grant::MAX) as u8),
            count => Grant::Receives(count as u8),
        };
        Header { sequence, tag, grant }
    }

    /// Whether so much is owed that it should not wait for a frame to ride on.
    #[inline]
    pub fn owes_update(&self) -> bool {
        self.owed.as_ref().is_some_and(OwedCredits::is_due)
            || self.inbound.as_ref().is_some_and(|ring| ring.reader.owed_units() >= ring::UNITS / 2)
    }

    pub fn pay_all(&mut self) -> Control {
        Control::Credits {
            receives: self.pay_receives(usize::MAX) as u16,
            ring_units: self.pay_ring_units(usize::MAX) as u32,
        }
    }

    #[inline]
    fn pay_receives(&mut self, most: usize) -> usize {
        self.owed.as_mut().map_or(0, |credits| {
            let count = credits.owed.min(most);
            credits.owed -= count;
            count
        })
    }

    #[inline]
    fn pay_ring_units(&mut self, most: usize) -> usize {
        self.inbound.as_mut().map_or(0, |inbound| {
            let units = inbound.reader.owed_units().min(most);
            inbound.reader.pay(units);
            units
        })
    }

    /// Takes credits from the peer.
    pub fn take_credits(&mut self, receives: usize, ring_units: u32) -> Result<(), WireError> {
        const BAD: WireError = WireError::Bad("kind of credit");
        if receives > 0 {
            self.credits.as_mut().ok_or(BAD)?.grant(receives)?;
        }
        if ring_units > 0 {
            self.outbound.as_mut().ok_or(BAD)?.credit(ring_units)?;
        }
        Ok(())
    }
}

/// Every lane of the process. Indexing is for identifiers known to be live.
pub struct Lanes<F: Fabric> {
    table: Slab<Lane<F>>,
    serial: u32,
}

impl<F: Fabric> Lanes<F> {
    pub fn new() -> Self {
        Self { table: Slab::new(), serial: 0 }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// The identifier and serial of the lane that is inserted next.
    pub fn reserve(&mut self) -> Result<(LaneId, u32), Fault> {
        if self.table.len() == MAX_LANES {
            return Err(Fault::TooManyQueuePairs { limit: MAX_LANES });
        }
        self.serial += 1;
        Ok((LaneId(self.serial << INDEX_BITS | self.table.vacant_key() as u32), self.serial))
    }

    pub fn insert(&mut self, lane: Lane<F>) {
        assert_eq!(lane.id.index(), self.table.vacant_key());
        self.table.insert(lane);
    }

    pub fn remove(&mut self, id: LaneId) -> Lane<F> {
        self.table.remove(id.index())
    }

    #[inline]
    pub fn get(&self, id: LaneId) -> Option<&Lane<F>> {
        self.table.get(id.index()).filter(|lane| lane.id == id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: LaneId) -> Option<&mut Lane<F>> {
        self.table.get_mut(id.index()).filter(|lane| lane.id == id)
    }

    /// The lane, unless it is retired or gone.
    #[inline]
    pub fn live(&mut self, id: LaneId) -> Option<&mut Lane<F>> {
        self.get_mut(id).filter(|lane| !lane.is_retired())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Lane<F>> {
        self.table.iter().map(|(_, lane)| lane)
    }
}

impl<F: Fabric> Index<LaneId> for Lanes<F> {
    type Output = Lane<F>;

    #[inline]
    fn index(&self, id: LaneId) -> &Lane<F> {
        &self.table[id.index()]
    }
}

impl<F: Fabric> IndexMut<LaneId> for Lanes<F> {
    #[inline]
    fn index_mut(&mut self, id: LaneId) -> &mut Lane<F> {
        &mut self.table[id.index()]
    }
}

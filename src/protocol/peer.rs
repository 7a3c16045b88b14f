//! The processes that the transport knows. One that is never used costs only its name.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut, Range};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::card::{Name, Port};
use super::fault::Fault;
use super::lane::{LaneId, Role};

/// A peer's place in the table, which it keeps until the transport ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Alive,
    /// It has said goodbye. It may come back with a new token, as MPI Sessions allows.
    Departed,
    Failed,
}

pub struct Peer<M> {
    pub name: Name,
    /// The lower half of its token, once known.
    pub incarnation: Option<u32>,
    pub health: Health,
    /// Open MPI is done with it, so that losing it is no error.
    pub is_released: bool,
    pub ever_connected: bool,
    /// Whether it failed before all that was accepted for it was known to have arrived.
    pub may_lack_messages: bool,
    pub link: Option<Box<Link<M>>>,
}

/// A local rail, the peer's port that it is paired with, and the transfers waiting for the pair.
pub struct Route {
    pub rail: usize,
    /// The port's place on the peer's card, and so the place of its key in a registration handle.
    pub remote: usize,
    pub port: Port,
    pub parts: VecDeque<Part>,
}

/// One rail's share of a transfer. `range` shrinks as it is posted.
#[derive(Clone)]
pub struct Part {
    pub transfer: u32,
    pub range: Range<usize>,
}

/// What the peer's card says.
pub struct Contact {
    pub token: u64,
    /// Whether the peer has started again since, so that its card must be read again.
    pub is_stale: bool,
    pub software_atomics: bool,
    /// The first carries the messages.
    pub routes: Vec<Route>,
    /// The route that atomics take. None if the peer's device does them and no port here can ask.
    pub atomic_route: Option<usize>,
}

/// The wish for a lane, which outlasts failed attempts.
pub struct Dial {
    pub role: Role,
    /// When to give up. Unset while the dial waits its turn.
    pub deadline: Option<Duration>,
    /// Whether it has outlived a deadline because the peer may only be stopped.
    pub is_extended: bool,
    pub failures: u32,
    pub last_fault: Fault,
}

pub struct Queued<M> {
    pub tag: u8,
    /// Its length, at hand for sizing a pack.
    pub bytes: u32,
    pub message: M,
}

/// Everything about a peer that is in use.
pub struct Link<M> {
    pub by_role: [Option<LaneId>; Role::COUNT],
    /// Those lanes, and the passive ends of a process's connections to itself.
    pub lanes: Vec<LaneId>,
    pub contact: Option<Contact>,
    pub dials: Vec<Dial>,

    /// Messages that wait, in ordinary memory. Nothing overtakes them.
    pub backlog: VecDeque<Queued<M>>,
    /// Their size, as a pack.
    pub backlog_bytes: usize,
    /// Whether they wait only for company.
    pub is_holding: bool,
    /// Messages accepted since progress call number `burst_epoch`.
    pub burst: usize,
    pub burst_epoch: u64,

    /// With several queues: messages since the last fences, and fences not yet complete.
    pub unfenced: usize,
    pub fences: usize,
    /// Whether closing has put fences behind the last messages.
    pub has_last_fences: bool,
    pub unfinished_transfers: usize,

    pub is_runnable: bool,
    /// Whether anything waits for a completion, a credit or a connection.
    pub is_stalled: bool,
    /// One bit for each list of waiters that has this peer.
    pub waits: u16,
}

impl<M> Link<M> {
    fn new() -> Self {
        Self {
            by_role: [None; Role::COUNT],
            lanes: Vec::new(),
            contact: None,
            dials: Vec::new(),
            backlog: VecDeque::new(),
            backlog_bytes: 0,
            is_holding: false,
            burst: 0,
            burst_epoch: 0,
            unfenced: 0,
            fences: 0,
            has_last_fences: false,
            unfinished_transfers: 0,
            is_runnable: false,
            is_stalled: false,
            waits: 0,
        }
    }

    #[inline]
    pub fn lane(&self, role: Role) -> Option<LaneId> {
        self.by_role[role.index()]
    }

    pub fn dial(&mut self, role: Role) -> Option<&mut Dial> {
        self.dials.iter_mut().find(|dial| dial.role == role)
    }

    pub fn routes(&self) -> &[Route] {
        self.contact.as_ref().map_or(&[], |contact| &contact.routes)
    }

    /// The route that a lane in this role takes.
    pub fn route(&self, role: Role) -> Option<&Route> {
        match role {
            Role::Messages { .. } => self.routes().first(),
            Role::Transfers { rail } => self.routes().iter().find(|route| route.rail == rail),
        }
    }

    /// Whether work that was accepted for the peer has yet to be posted or to finish.
    pub fn has_work(&self) -> bool {
        !self.backlog.is_empty() || self.unfinished_transfers > 0
    }

    /// Whether any message was ever accepted for the peer: a burst starts again from 1.
    pub fn has_sent(&self) -> bool {
        self.burst > 0
    }

    pub fn is_busy(&self) -> bool {
        self.has_work() || !self.dials.is_empty()
    }
}

pub struct Peers<M> {
    table: Vec<Peer<M>>,
    by_name: FxHashMap<Name, PeerId>,
}

impl<M> Peers<M> {
    pub fn new() -> Self {
        Self { table: Vec::new(), by_name: FxHashMap::default() }
    }

    pub fn find(&self, name: Name) -> Option<PeerId> {
        self.by_name.get(&name).copied()
    }

    pub fn find_or_add(&mut self, name: Name) -> PeerId {
        *self.by_name.entry(name).or_insert_with(|| {
            self.table.push(Peer {
                name,
                incarnation: None,
                health: Health::Alive,
                is_released: false,
                ever_connected: false,
                may_lack_messages: false,
                link: None,
            });
            PeerId(self.table.len() as u32 - 1)
        })
    }

    pub fn ids(&self) -> impl Iterator<Item = PeerId> + use<M> {
        (0..self.table.len() as u32).map(PeerId)
    }

    #[inline]
    pub fn link(&self, peer: PeerId) -> Option<&Link<M>> {
        self[peer].link.as_deref()
    }

    #[inline]
    pub fn link_mut(&mut self, peer: PeerId) -> Option<&mut Link<M>> {
        self[peer].link.as_deref_mut()
    }

    /// The link of a peer that is known to be in use.
    #[inline(always)]
    pub fn active(&mut self, peer: PeerId) -> &mut Link<M> {
        self.link_mut(peer).expect("the peer is in use")
    }

    pub fn activate(&mut self, peer: PeerId) -> &mut Link<M> {
        self[peer].link.get_or_insert_with(|| Box::new(Link::new()))
    }
}

impl<M> Index<PeerId> for Peers<M> {
    type Output = Peer<M>;

    #[inline]
    fn index(&self, peer: PeerId) -> &Peer<M> {
        &self.table[peer.0 as usize]
    }
}

impl<M> IndexMut<PeerId> for Peers<M> {
    #[inline]
    fn index_mut(&mut self, peer: PeerId) -> &mut Peer<M> {
        &mut self.table[peer.0 as usize]
    }
}

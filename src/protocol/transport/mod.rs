//! The transport: the mechanisms of this module's parent, joined into one state machine.
//!
//! One lock guards it. Its methods are of four kinds:
//!
//! - *Peers*: [`add_peer`](Transport::add_peer), and [`introduce`](Transport::introduce) whenever
//!   [`needs_card`](Transport::needs_card) says so before work is queued.
//! - *Work*: [`send_now`](Transport::send_now) or [`send_staged`](Transport::send_staged), and
//!   failing those [`enqueue`](Transport::enqueue); [`transfer`](Transport::transfer).
//! - *Progress*, by the application: [`progress`](Transport::progress), then
//!   [`recycle`](Transport::recycle). Any method may be called between the two.
//! - *Service*, by the helper thread: [`serve`](Transport::serve), which alone knows the time.
//!
//! A failure is first noted on its lane and acted on later, in `settle`, so no peer or lane
//! disappears under the code that is using it.

mod chore;
mod dial;
mod eager;
mod handshake;
mod inspect;
mod post;
mod provision;
mod receive;
mod schedule;
mod send;
mod serve;
mod teardown;
mod transfer;

use std::collections::VecDeque;

use slab::Slab;

pub use self::send::Staged;
pub use self::transfer::{Action, Transfer};
use self::{dial::Dialer, eager::Rings, serve::Helper, transfer::Unfinished};
use super::batch::{Batch, Client};
use super::budget::Plan;
use super::card::{Card, Name, Port};
use super::config::Config;
use super::counters::Counters;
use super::fabric::{Capabilities, Channel, Fabric};
use super::fault::{Fault, Loss};
use super::lane::{LaneId, Lanes};
use super::peer::{Contact, Health, PeerId, Peers, Route};
use super::rail::Rail;
use super::{frame, pairing};

/// How many messages may be delivered past one that another thread has yet to deliver. ob1's
/// sequence numbers wrap at 65,536.
const MAX_LENT_ARRIVALS: usize = 16384;

pub struct Transport<F: Fabric, C: Client> {
    // Queue pairs are destroyed first, then shared queues, then the device.
    lanes: Lanes<F>,
    rails: Vec<Rail<F>>,
    fabric: F,

    plan: Plan,
    max_pack_bytes: usize,
    name: Name,
    card: Card,
    peers: Peers<C::Message>,
    transfers: Slab<Unfinished<F, C>>,
    rings: Rings,
    dialer: Dialer,
    helper: Helper,
    counters: Counters,

    /// Where an inline frame is put together.
    scratch: Box<[u8]>,
    /// The lane whose list of requests has not been submitted.
    unsubmitted: Option<LaneId>,
    /// Peers that may be able to post something.
    runnable: VecDeque<PeerId>,
    stalled_peers: usize,
    /// Lanes with a fault that has not been judged.
    suspects: Vec<LaneId>,
    live_lanes: usize,
    is_closing: bool,
    losses: Vec<Loss>,

    /// Counts progress calls.
    epoch: u64,
    ready: Box<Batch<F, C>>,
    #[expect(clippy::vec_box, reason = "batches change hands as pointers")]
    spare_batches: Vec<Box<Batch<F, C>>>,
    /// Batches with arrivals that have not come back, and the arrivals lent since there were none.
    lent_batches: usize,
    lent_arrivals: usize,
}

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Sets up the first rail, so that a host that cannot work fails here. `token` is random.
    pub fn new(fabric: F, config: &Config, name: Name, token: u64) -> Result<Self, Fault> {
        let capabilities = fabric.rails();
        let plan = Plan::fit(config, capabilities)?;
        let ports: Vec<Port> = capabilities.iter().map(|rail| rail.port).collect();
        // Two devices' atomics are not atomic with each other, and not every peer may reach any one.
        let has_atomics = |rail: &Capabilities| rail.atomics && rail.port.device == ports[0].device;
        let card = Card {
            token,
            software_atomics: config.software_atomics || !capabilities.iter().all(has_atomics),
            queue_bytes: config.queues.iter().map(|queue| queue.message_bytes as u32).collect(),
            ports,
        };
        let rails: Vec<Rail<F>> = capabilities.iter().map(|rail| Rail::new(rail, &plan)).collect();
        let inline_bytes = rails.iter().map(|rail| rail.inline_bytes).max().unwrap_or(0);
        let mut transport = Self {
            lanes: Lanes::new(),
            rails,
            fabric,
            helper: Helper::new(config),
            max_pack_bytes: plan.config.max_message_bytes().min(send::MAX_PACK_BYTES),
            plan,
            name,
            card,
            peers: Peers::new(),
            transfers: Slab::new(),
            rings: Rings::default(),
            dialer: Dialer::default(),
            counters: Counters::default(),
            scratch: vec![0; frame::buffer_bytes(inline_bytes)].into(),
            unsubmitted: None,
            runnable: VecDeque::new(),
            stalled_peers: 0,
            suspects: Vec::new(),
            live_lanes: 0,
            is_closing: false,
            losses: Vec::new(),
            epoch: 1,
            ready: Batch::new(),
            spare_batches: Vec::new(),
            lent_batches: 0,
            lent_arrivals: 0,
        };
        transport.open_first_rail()?;
        Ok(transport)
    }

    /// What to publish in the modex.
    pub fn card(&self) -> &Card {
        &self.card
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn fabric(&self) -> &F {
        &self.fabric
    }

    /// Checks that a process can be reached, and names it. Connects nothing, and keeps the card
    /// only in place of an older one. A lost peer gets another chance if it was released or has
    /// started again.
    pub fn add_peer(&mut self, name: Name, card: &Card) -> Result<PeerId, Fault> {
        pairing::pair((self.name, &self.card), (name, card))?;
        let peer = self.peers.find_or_add(name);
        let incarnation = card.token as u32;
        let is_new = self.peers[peer].incarnation != Some(incarnation);
        let contact = self.peers.link(peer).and_then(|link| link.contact.as_ref());
        let has_older_card = contact.is_some_and(|contact| contact.token != card.token);
        if has_older_card && is_new {
            // The old transport's hang-ups were lost, or have yet to be read.
            for id in self.peers.active(peer).lanes.clone() {
                self.suspect(id, Fault::Disconnected);
            }
            self.settle();
        }
        let starts_afresh = match self.peers[peer].health {
            Health::Alive => has_older_card,
            Health::Departed => false,
            Health::Failed => is_new || self.peers[peer].is_released,
        };
        if starts_afresh {
            self.revive(peer, incarnation);
        }
        self.peers[peer].is_released = false;
        if starts_afresh && self.peers.link(peer).is_some() {
            self.read_card(peer, card)?;
        }
        Ok(peer)
    }

    /// This process, which reaches itself as it does any other.
    pub fn own_peer(&mut self) -> PeerId {
        self.peers.find_or_add(self.name)
    }

    /// From now on, losing the peer is no error. Accepted sends still go.
    pub fn release_peer(&mut self, peer: PeerId) {
        self.peers[peer].is_released = true;
    }

    pub fn name_of(&self, peer: PeerId) -> Name {
        self.peers[peer].name
    }

    /// Whether the peer must be introduced before a message or a transfer is queued for it.
    #[inline]
    pub fn needs_card(&self, peer: PeerId) -> bool {
        match self.peers[peer].health {
            Health::Alive => {
                let contact = self.peers.link(peer).and_then(|link| link.contact.as_ref());
                contact.is_none_or(|contact| contact.is_stale)
            }
            Health::Departed => true,
            Health::Failed => false,
        }
    }

    /// Gives the transport a peer's card, or the reason why there is none, which fails the peer.
    pub fn introduce(&mut self, peer: PeerId, card: Result<Card, Fault>) {
        if self.needs_card(peer)
            && let Err(fault) = card.and_then(|card| self.read_card(peer, &card))
        {
            // A card is read only for work that is about to be queued.
            self.lose_peer(peer, fault, 0, true);
        }
    }

    fn read_card(&mut self, peer: PeerId, card: &Card) -> Result<(), Fault> {
        let incarnation = card.token as u32;
        if self.peers[peer].health == Health::Departed {
            if self.peers[peer].incarnation == Some(incarnation) {
                return Err(Fault::Departed);
            }
            self.revive(peer, incarnation);
        }
        let pairs = pairing::pair((self.name, &self.card), (self.peers[peer].name, card))?;
        let mut routes: Vec<Route> = pairs
            .iter()
            .map(|pair| Route {
                rail: pair.local,
                remote: pair.remote,
                port: card.ports[pair.remote],
                parts: VecDeque::new(),
            })
            .collect();
        let atomic_route = (routes.iter())
            .position(|route| card.software_atomics || self.fabric.rails()[route.rail].atomics);
        let (token, software_atomics) = (card.token, card.software_atomics);
        if self.peers.link(peer).is_none() {
            self.peers[peer].incarnation = Some(incarnation);
        }
        let link = self.peers.activate(peer);
        for old in link.contact.iter_mut().flat_map(|contact| contact.routes.drain(..)) {
            let index = routes.iter().position(|route| route.rail == old.rail).unwrap_or(0);
            routes[index].parts.extend(old.parts);
        }
        link.contact =
            Some(Contact { token, is_stale: false, software_atomics, routes, atomic_route });
        Ok(())
    }

    /// Sends what was held, polls each channel once, and returns what there is to report.
    #[inline(always)]
    pub fn progress(&mut self) -> Option<Box<Batch<F, C>>> {
        self.epoch += 1;
        self.advance();
        if self.ready.events() == 0 { None } else { self.lend_batch() }
    }

    #[inline(always)]
    fn advance(&mut self) {
        if !self.runnable.is_empty() {
            self.settle();
        }
        let mut completions = 0;
        for rail in 0..self.rails.len() {
            if self.rails[rail].beacon.is_some() {
                completions += self.poll(rail, Channel::Main);
            }
            if self.rails[rail].service.is_some() {
                completions += self.poll(rail, Channel::Service);
            }
        }
        self.poll_rings();
        let may_serve_waiters = completions > 0 && self.stalled_peers > 0;
        if may_serve_waiters || !self.runnable.is_empty() || !self.suspects.is_empty() {
            self.settle();
        }
    }

    #[inline(always)]
    fn lend_batch(&mut self) -> Option<Box<Batch<F, C>>> {
        let arrivals = self.ready.arrivals.len();
        if arrivals > 0 {
            if self.lent_batches > 0 && self.lent_arrivals + arrivals > MAX_LENT_ARRIVALS {
                return self.lend_outcomes();
            }
            self.lent_batches += 1;
            self.lent_arrivals += arrivals;
            self.counters.messages_received += arrivals as u64;
        }
        let empty = self.spare_batches.pop().unwrap_or_else(Batch::new);
        Some(std::mem::replace(&mut self.ready, empty))
    }

    /// Everything but the arrivals, since an up-call may be waiting for an outcome.
    #[cold]
    fn lend_outcomes(&mut self) -> Option<Box<Batch<F, C>>> {
        if self.ready.events() == self.ready.loans.len() {
            return None;
        }
        let mut batch = self.spare_batches.pop().unwrap_or_else(Batch::new);
        std::mem::swap(&mut batch, &mut self.ready);
        std::mem::swap(&mut batch.arrivals, &mut self.ready.arrivals);
        std::mem::swap(&mut batch.loans, &mut self.ready.loans);
        Some(batch)
    }

    /// Takes a batch back, in any order, with its arrivals still in it. Sends whatever was held
    /// while it was out.
    #[inline(always)]
    pub fn recycle(&mut self, mut batch: Box<Batch<F, C>>) {
        if !batch.arrivals.is_empty() {
            batch.arrivals.clear();
            self.lent_batches -= 1;
            if self.lent_batches == 0 {
                self.lent_arrivals = 0;
            }
        }
        for index in 0..batch.loans.len() {
            self.end_loan(batch.loans[index]);
        }
        batch.loans.clear();
        if batch.events() > 0 {
            batch.clear_outcomes();
        }
        self.spare_batches.push(batch);
        if !self.runnable.is_empty() || !self.suspects.is_empty() {
            self.settle();
        }
    }
}

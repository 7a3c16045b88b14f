//! Puts, gets and atomics, straight between the application's buffers.
//!
//! A transfer is cut into one part for each paired rail, and a part into requests that both ports
//! allow. Only a part's last request is signaled.

use super::Transport;
use super::post::Source;
use super::schedule::Wait;
use crate::protocol::batch::{Client, Outcome};
use crate::protocol::budget::{ATOMIC_WINDOW, SERVICE_DEPTH};
use crate::protocol::fabric::{Atomic, Fabric, MAX_RAILS, Operation, Remote};
use crate::protocol::fault::{Fault, Status, WireError};
use crate::protocol::frame::Control;
use crate::protocol::lane::{Chore, LaneId, Role};
use crate::protocol::peer::{Contact, Health, Part, PeerId};
use crate::protocol::send_queue::{Held, Purpose};

/// Below this much for each rail, another rail costs more than it carries.
const MIN_STRIPE_BYTES: usize = 32 << 10;
const STRIPE_ALIGNMENT: usize = 4096;
const WORD_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Put {
        bytes: usize,
    },
    Get {
        bytes: usize,
    },
    /// The old value goes to the first 8 bytes of the local memory.
    Atomic(Atomic),
}

pub struct Transfer<F: Fabric> {
    pub action: Action,
    pub memory: F::Memory,
    pub remote_address: u64,
    /// One for each port on the peer's card.
    pub remote_keys: [u32; MAX_RAILS],
}

pub(super) struct Unfinished<F: Fabric, C: Client> {
    pub transfer: Transfer<F>,
    cookie: C::Cookie,
    peer: PeerId,
    parts: usize,
    outcome: Outcome,
}

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Starts a transfer. Its cookie comes back in a batch, exactly once.
    pub fn transfer(&mut self, peer: PeerId, transfer: Transfer<F>, cookie: C::Cookie) {
        debug_assert!(!self.needs_card(peer));
        let is_atomic = matches!(transfer.action, Action::Atomic(_));
        if is_atomic && self.contact(peer).is_some_and(|contact| contact.atomic_route.is_none()) {
            self.fail_peer(peer, Fault::NoAtomicRoute, 0);
        }
        let Some(contact) = self.contact(peer) else {
            return self.ready.transfers.push((cookie, Outcome::Unreachable));
        };
        let (first_route, routes) =
            (contact.atomic_route.filter(|_| is_atomic), contact.routes.len());
        let (counter, bytes) = match (transfer.action, contact.software_atomics) {
            (Action::Put { bytes }, _) => (&mut self.counters.puts, bytes),
            (Action::Get { bytes }, _) => (&mut self.counters.gets, bytes),
            (Action::Atomic(_), true) => (&mut self.counters.software_atomics, WORD_BYTES),
            (Action::Atomic(_), false) => (&mut self.counters.device_atomics, WORD_BYTES),
        };
        *counter += 1;
        self.counters.loopback_operations += u64::from(self.peers[peer].name == self.name);
        if bytes == 0 {
            return self.ready.transfers.push((cookie, Outcome::Done));
        }

        let parts = (bytes / MIN_STRIPE_BYTES).clamp(1, routes);
        let stripe_bytes = match parts {
            1 => bytes,
            _ => bytes.div_ceil(parts).next_multiple_of(STRIPE_ALIGNMENT),
        };
        let unfinished = Unfinished { transfer, cookie, peer, parts, outcome: Outcome::Done };
        let key = self.transfers.insert(unfinished) as u32;
        self.peers.active(peer).unfinished_transfers += 1;
        let routes = &mut self.contact(peer).expect("the peer was introduced").routes;
        for (index, route) in routes[first_route.unwrap_or(0)..][..parts].iter_mut().enumerate() {
            let range = index * stripe_bytes..bytes.min((index + 1) * stripe_bytes);
            route.parts.push_back(Part { transfer: key, range });
        }
        self.run(peer);
    }

    fn contact(&mut self, peer: PeerId) -> Option<&mut Contact> {
        let peer = &mut self.peers[peer];
        peer.link.as_mut().filter(|_| peer.health == Health::Alive)?.contact.as_mut()
    }

    pub(super) fn post_parts(&mut self, peer: PeerId, route: usize) -> Result<(), Wait> {
        loop {
            let link = self.peers.link(peer).expect("the peer is in use");
            let contact = link.contact.as_ref().expect("the peer was introduced");
            let pair = &contact.routes[route];
            let Some(&Part { transfer: key, ref range }) = pair.parts.front() else {
                return Ok(());
            };
            let id = self.open_lane(link, Role::Transfers { rail: pair.rail })?;
            let transfer = &self.transfers[key as usize].transfer;
            let at =
                Remote { address: transfer.remote_address, key: transfer.remote_keys[pair.remote] };
            // A write's completion is only local on iWARP, and with several rails the news of it
            // can reach the peer's CPU by another device before the data does.
            let needs_read = matches!(transfer.action, Action::Put { .. })
                && (self.rails[pair.rail].is_iwarp || contact.routes.len() > 1);
            let piece = range.start..range.end.min(range.start + self.lanes[id].max_request_bytes);
            let is_last = piece.is_empty() || (piece.end == range.end && !needs_read);

            match transfer.action {
                _ if piece.is_empty() => self.read_beacon(id, Purpose::Part(key))?,
                Action::Atomic(atomic) if contact.software_atomics => {
                    self.request_atomic(id, key, Control::Atomic(at, atomic))?;
                }
                action => {
                    self.admit(id, false)?;
                    let operation = match action {
                        Action::Put { .. } => Operation::Write(at.plus(piece.start)),
                        Action::Get { .. } => Operation::Read(at.plus(piece.start)),
                        Action::Atomic(atomic) => Operation::Atomic(at, atomic),
                    };
                    self.rails[self.lanes[id].rail].transferred_bytes += piece.len() as u64;
                    let held = Held::bare(if is_last { Purpose::Part(key) } else { Purpose::None });
                    self.post(id, operation, Source::Transfer { key, range: piece.clone() }, held);
                }
            }
            let contact =
                self.peers.active(peer).contact.as_mut().expect("the peer was introduced");
            let parts = &mut contact.routes[route].parts;
            parts[0].range.start = piece.end;
            if is_last {
                parts.pop_front();
            }
        }
    }

    /// The window of unanswered requests is what the two ends keep receives for.
    fn request_atomic(&mut self, id: LaneId, key: u32, request: Control) -> Result<(), Wait> {
        if self.lanes[id].awaited.len() == ATOMIC_WINDOW {
            return Err(Wait::Credit);
        }
        self.send_control(id, Purpose::None, |_| request)?;
        self.lanes[id].awaited.push_back(key);
        Ok(())
    }

    pub(super) fn serve_atomic(
        &mut self,
        id: LaneId,
        at: Remote,
        atomic: Atomic,
    ) -> Result<(), WireError> {
        if !self.card.software_atomics || self.lanes[id].chores.len() > SERVICE_DEPTH {
            return Err(WireError::Bad("atomic request"));
        }
        self.counters.atomics_served += 1;
        let old = self.fabric.apply_atomic(self.lanes[id].rail, at, atomic);
        self.add_chore(id, Chore::Send(Control::AtomicReply(old), Purpose::None));
        Ok(())
    }

    pub(super) fn finish_atomic(&mut self, id: LaneId, old: Option<u64>) -> Result<(), Fault> {
        let lane = &mut self.lanes[id];
        let &key = lane.awaited.front().ok_or(WireError::Bad("atomic reply"))?;
        // After a refusal, later replies would be taken for the wrong requests.
        if lane.fault.is_some() {
            return Ok(());
        }
        let old = old.ok_or(Status::RemoteAccess)?;
        lane.awaited.pop_front();
        self.fabric.store_result(&self.transfers[key as usize].transfer.memory, old);
        self.finish_part(key, Outcome::Done);
        self.unblock(self.lanes[id].peer);
        Ok(())
    }

    pub(super) fn finish_part(&mut self, key: u32, outcome: Outcome) {
        let unfinished = &mut self.transfers[key as usize];
        unfinished.parts -= 1;
        if outcome != Outcome::Done {
            unfinished.outcome = outcome;
        }
        if unfinished.parts == 0 {
            let Unfinished { cookie, peer, outcome, .. } = self.transfers.remove(key as usize);
            self.peers.active(peer).unfinished_transfers -= 1;
            self.ready.transfers.push((cookie, outcome));
        }
    }
}

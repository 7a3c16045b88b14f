//! Puts, gets and atomics, straight between the application's buffers.
//!
//! A transfer is cut into one part for each paired rail, and a part into requests that both ports
//! allow. Only a part's last request is signaled.

use std::collections::VecDeque;
use std::ops::Range;

use super::Transport;
use super::post::{Posting, Source};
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

impl Action {
    #[inline]
    pub fn bytes(self) -> usize {
        match self {
            Self::Put { bytes } | Self::Get { bytes } => bytes,
            Self::Atomic(_) => size_of::<u64>(),
        }
    }
}

#[derive(Clone)]
pub struct Transfer<M> {
    pub action: Action,
    pub memory: M,
    pub remote_address: u64,
    /// One for each port on the peer's card.
    pub remote_keys: [u32; MAX_RAILS],
}

pub(super) struct Unfinished<F: Fabric, C: Client> {
    transfer: Transfer<F::Memory>,
    cookie: C::Cookie,
    peer: PeerId,
    parts: usize,
    outcome: Outcome,
}

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Starts a transfer. Its cookie comes back in a batch, exactly once.
    #[inline(always)]
    pub fn transfer(&mut self, peer: PeerId, transfer: Transfer<F::Memory>, cookie: C::Cookie) {
        debug_assert!(!self.needs_card(peer));
        let (action, bytes) = (transfer.action, transfer.action.bytes());
        let Some(routes) = self.routes_for(peer, action) else {
            return self.ready.transfers.push((cookie, Outcome::Unreachable));
        };
        if bytes == 0 {
            self.count_transfer(peer, action);
            return self.ready.transfers.push((cookie, Outcome::Done));
        }

        // The device starts first, and the books are kept while it works.
        let mut whole = Part { transfer: self.transfers.vacant_key() as u32, range: 0..bytes };
        let (parts, link) = (routes.len(), self.peers.active(peer));
        let goes_at_once = parts == 1 && !link.is_stalled && !link.is_runnable;
        let is_posted =
            goes_at_once && self.post_piece(peer, routes.start, &transfer, &mut whole) == Ok(true);
        if is_posted {
            self.submit();
        }
        self.transfers.insert(Unfinished { transfer, cookie, peer, parts, outcome: Outcome::Done });
        self.peers.active(peer).unfinished_transfers += 1;
        self.count_transfer(peer, action);
        if !is_posted {
            self.queue_parts(peer, whole, routes);
        }
    }

    /// Fails a transfer that was never started. Its cookie comes back in a batch, like any other.
    pub fn fail_transfer(&mut self, cookie: C::Cookie) {
        self.ready.transfers.push((cookie, Outcome::Unreachable));
    }

    /// The routes that a transfer is shared among, or none if the peer is lost.
    #[inline(always)]
    fn routes_for(&mut self, peer: PeerId, action: Action) -> Option<Range<usize>> {
        let contact = self.contact(peer)?;
        match (action, contact.atomic_route) {
            (Action::Atomic(_), Some(route)) => Some(route..route + 1),
            (Action::Atomic(_), None) => {
                self.fail_peer(peer, Fault::NoAtomicRoute, 0);
                None
            }
            _ => Some(0..(action.bytes() / MIN_STRIPE_BYTES).min(contact.routes.len()).max(1)),
        }
    }

    #[inline(always)]
    fn count_transfer(&mut self, peer: PeerId, action: Action) {
        *match action {
            Action::Put { .. } => &mut self.counters.puts,
            Action::Get { .. } => &mut self.counters.gets,
            _ if self.contact(peer).is_some_and(|contact| contact.software_atomics) => {
                &mut self.counters.software_atomics
            }
            Action::Atomic(_) => &mut self.counters.device_atomics,
        } += 1;
        self.counters.loopback_operations += u64::from(self.peers[peer].name == self.name);
    }

    /// Shares what is left of a transfer among some routes.
    #[inline(never)]
    fn queue_parts(&mut self, peer: PeerId, whole: Part, routes: Range<usize>) {
        let Part { transfer, range: Range { mut start, end } } = whole;
        let stripe_bytes = (end - start).div_ceil(routes.len()).next_multiple_of(STRIPE_ALIGNMENT);
        for route in &mut self.contact(peer).expect("the peer was introduced").routes[routes] {
            let stripe = start..end.min(start + stripe_bytes);
            start = stripe.end;
            route.parts.push_back(Part { transfer, range: stripe });
        }
        self.run(peer);
    }

    #[inline(always)]
    fn contact(&mut self, peer: PeerId) -> Option<&mut Contact> {
        let peer = &mut self.peers[peer];
        peer.link.as_mut().filter(|_| peer.health == Health::Alive)?.contact.as_mut()
    }

    pub(super) fn post_parts(&mut self, peer: PeerId, route: usize) -> Result<(), Wait> {
        while let Some(mut part) = self.queued_parts(peer, route).front().cloned() {
            let transfer = self.transfers[part.transfer as usize].transfer.clone();
            if self.post_piece(peer, route, &transfer, &mut part)? {
                self.queued_parts(peer, route).pop_front();
            } else {
                self.queued_parts(peer, route)[0] = part;
            }
        }
        Ok(())
    }

    fn queued_parts(&mut self, peer: PeerId, route: usize) -> &mut VecDeque<Part> {
        let contact = self.peers.active(peer).contact.as_mut();
        &mut contact.expect("the peer was introduced").routes[route].parts
    }

    /// Posts a part's next request and takes it off the part. Says whether it was the last.
    #[inline(always)]
    fn post_piece(
        &mut self,
        peer: PeerId,
        route: usize,
        transfer: &Transfer<F::Memory>,
        part: &mut Part,
    ) -> Result<bool, Wait> {
        let Part { transfer: key, ref mut range } = *part;
        let link = self.peers.link(peer).expect("the peer is in use");
        let contact = link.contact.as_ref().expect("the peer was introduced");
        let pair = &contact.routes[route];
        let id = self.open_lane(link, Role::Transfers { rail: pair.rail })?;
        let at =
            Remote { address: transfer.remote_address, key: transfer.remote_keys[pair.remote] };
        let piece = range.start..range.end.min(range.start + self.lanes[id].max_request_bytes);
        let operation = match transfer.action {
            _ if piece.is_empty() => {
                return self.read_beacon(id, Purpose::Part(key)).map(|()| true);
            }
            Action::Atomic(atomic) if contact.software_atomics => {
                return self.request_atomic(id, key, Control::Atomic(at, atomic)).map(|()| true);
            }
            Action::Atomic(atomic) => Operation::Atomic(at, atomic),
            Action::Put { .. } => Operation::Write(at.plus(piece.start)),
            Action::Get { .. } => Operation::Read(at.plus(piece.start)),
        };
        // A write's completion is only local on iWARP, and with several rails the news of it can
        // reach the peer's CPU by another device before the data does.
        let needs_read = matches!(operation, Operation::Write(_))
            && (self.rails[pair.rail].is_iwarp || contact.routes.len() > 1);
        let (rail, is_last) = (pair.rail, piece.end == range.end && !needs_read);
        self.admit(id, false)?;
        range.start = piece.end;
        self.rails[rail].transferred_bytes += piece.len() as u64;
        let held = Held::bare(if is_last { Purpose::Part(key) } else { Purpose::None });
        let source = Source::Memory(&transfer.memory, piece);
        self.post_with(id, |_, _, _| Posting { operation, source, held });
        Ok(is_last)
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

    #[inline]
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

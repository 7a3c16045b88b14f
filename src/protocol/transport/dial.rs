//! Asking for connections: a few at a time, again after a pause, and not for ever.

use std::collections::VecDeque;
use std::time::Duration;

use super::Transport;
use super::serve::Timer;
use crate::protocol::batch::Client;
use crate::protocol::fabric::Fabric;
use crate::protocol::fault::Fault;
use crate::protocol::hello::Step;
use crate::protocol::lane::Role;
use crate::protocol::peer::{Dial, Health, PeerId};

/// Dials under way at once, so that a first all-to-all floods nobody.
const MAX_ACTIVE_DIALS: usize = 32;

/// The pause doubles with each failure, so these attempts take about 10 s.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_FAILURES: u32 = 10;
const MAX_PATIENT_PAUSE: Duration = Duration::from_secs(1);

/// How long to leave the field to a peer whose own request has won.
const CROSSED_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Dialer {
    waiting: VecDeque<(PeerId, Role)>,
    active: usize,
    /// Waiting or active.
    pub wanted: usize,
}

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Has the helper thread connect a lane, unless that is in hand.
    pub(super) fn want_lane(&mut self, peer: PeerId, role: Role) {
        let is_alive = self.peers[peer].health == Health::Alive;
        let link = self.peers.active(peer);
        let is_suspect = link.lane(role).is_some_and(|lane| self.lanes[lane].fault.is_some());
        if is_alive && !is_suspect && link.dial(role).is_none() {
            link.dials.push(Dial {
                role,
                deadline: None,
                failures: 0,
                last_fault: Fault::Unanswered,
            });
            self.dialer.wanted += 1;
            self.dialer.waiting.push_back((peer, role));
            self.wake_helper();
        }
    }

    pub(super) fn end_dial(&mut self, peer: PeerId, role: Role) {
        let dials = &mut self.peers.active(peer).dials;
        if let Some(index) = dials.iter().position(|dial| dial.role == role) {
            let was_active = dials.swap_remove(index).deadline.is_some();
            self.dialer.active -= usize::from(was_active);
            self.dialer.wanted -= 1;
            if was_active && !self.dialer.waiting.is_empty() {
                self.wake_helper();
            }
        }
    }

    fn dial_of(&mut self, peer: PeerId, role: Role) -> Option<&mut Dial> {
        self.peers.link_mut(peer)?.dial(role)
    }

    /// Starts one dial if its turn has come, and says whether there may be more.
    pub(super) fn start_next_dial(&mut self, now: Duration) -> bool {
        if self.dialer.active == MAX_ACTIVE_DIALS {
            return false;
        }
        let Some((peer, role)) = self.dialer.waiting.pop_front() else { return false };
        let timeout = self.plan.config.connect_timeout;
        if let Some(dial) = self.dial_of(peer, role).filter(|dial| dial.deadline.is_none()) {
            dial.deadline = Some(now + timeout);
            self.dialer.active += 1;
            self.after(timeout, Timer::GiveUp(peer, role));
            self.attempt(peer, role);
        }
        true
    }

    /// Sends a request, unless the lane is already on its way.
    pub(super) fn attempt(&mut self, peer: PeerId, role: Role) {
        let is_active = self.dial_of(peer, role).is_some_and(|dial| dial.deadline.is_some());
        if is_active
            && self.peers.active(peer).lane(role).is_none()
            && let Err(fault) = self.request(peer, role)
        {
            self.attempt_failed(peer, role, Some(fault));
        }
    }

    fn request(&mut self, peer: PeerId, role: Role) -> Result<(), Fault> {
        let link = self.peers.link(peer).expect("the peer is in use");
        let (Some(contact), Some(route)) = (&link.contact, link.route(role)) else {
            return Err(Fault::NoRoute);
        };
        let (rail, port) = (route.rail, route.port);
        let served =
            self.rails[rail].is_iwarp || contact.software_atomics || self.card.software_atomics;
        let id = self.create_lane(peer, rail, role, served)?;
        self.peers.active(peer).by_role[role.index()] = Some(id);
        let request = self.hello(id, Step::Request);
        if let Err(error) = self.fabric.dial(&mut self.lanes[id].queue_pair, &port, &request) {
            self.suspect(id, error.into());
        }
        self.await_answer(id);
        Ok(())
    }

    /// Plans the next attempt. With no fault, the request only lost to the peer's own.
    pub(super) fn attempt_failed(&mut self, peer: PeerId, role: Role, fault: Option<Fault>) {
        let Some(dial) = self.dial_of(peer, role).filter(|dial| dial.deadline.is_some()) else {
            // What waits may have been counting on the peer's request.
            return self.unblock(peer);
        };
        let Some(fault) = fault else {
            return self.after(CROSSED_PAUSE, Timer::Redial(peer, role));
        };
        let pause = FIRST_PAUSE * (1 << dial.failures);
        // A full peer makes room at its next MPI call, so it has until the deadline.
        let is_patient = fault == Fault::PeerFull && pause >= MAX_PATIENT_PAUSE;
        dial.failures += u32::from(!is_patient);
        let is_hopeless = dial.failures == MAX_FAILURES || fault.is_lasting();
        dial.last_fault = fault;
        if is_hopeless {
            self.give_up(peer, role, Duration::MAX);
        } else {
            self.after(pause, Timer::Redial(peer, role));
        }
    }

    /// Fails the peer, if its dial is still under way and has had its time.
    pub(super) fn give_up(&mut self, peer: PeerId, role: Role, now: Duration) {
        let is_overdue = |dial: &&mut Dial| dial.deadline.is_some_and(|deadline| deadline <= now);
        if let Some(dial) = self.dial_of(peer, role).filter(is_overdue) {
            let fault = dial.last_fault.clone();
            let rail = self.peers.active(peer).route(role).map_or(0, |route| route.rail);
            if !self.drop_extra_route(peer, role) {
                self.fail_peer(peer, fault, rail);
            }
        }
    }

    /// Addresses can promise a path that is not there. If the route only adds bandwidth, the first
    /// takes over its transfers, none of which has been posted.
    fn drop_extra_route(&mut self, peer: PeerId, role: Role) -> bool {
        let link = self.peers.active(peer);
        let (Role::Transfers { rail }, Some(contact)) = (role, &mut link.contact) else {
            return false;
        };
        let index = contact.routes.iter().position(|route| route.rail == rail);
        let Some(index) = index.filter(|&index| index > contact.atomic_route.unwrap_or(0)) else {
            return false;
        };
        let parts = contact.routes.remove(index).parts;
        contact.routes[0].parts.extend(parts);
        if let Some(lane) = link.lane(role) {
            self.retire(lane);
        }
        self.end_dial(peer, role);
        self.make_runnable(peer);
        true
    }
}

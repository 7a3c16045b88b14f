//! Asking for connections: a few at a time, again after a pause, and not for ever.
//!
//! Only the peer's process answers a request, so one that is stopped is as silent as a dead host.
//! The deadline is extended while the peer's device or kernel shows that it is there.

use std::collections::VecDeque;
use std::time::Duration;

use super::Transport;
use super::serve::Timer;
use crate::protocol::batch::Client;
use crate::protocol::card::Method;
use crate::protocol::fabric::Fabric;
use crate::protocol::fault::Fault;
use crate::protocol::hello::Step;
use crate::protocol::lane::{LaneId, Role};
use crate::protocol::peer::{Dial, Health, PeerId};

/// Dials under way at once, so that a first all-to-all floods nobody.
const MAX_ACTIVE_DIALS: usize = 32;

/// The pause doubles with each failure, so a peer that rejects them all takes about 10 s.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_FAILURES: u32 = 10;
const MAX_PATIENT_PAUSE: Duration = Duration::from_secs(1);

/// More than rdma_cm allows any request. One that is still open will never end.
const MAX_RDMACM_WAIT: Duration = Duration::from_secs(20 * 60);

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
                is_extended: false,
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
        if self.dial_of(peer, role).is_some_and(|dial| dial.deadline.is_none()) {
            self.dialer.active += 1;
            self.set_deadline(peer, role, now);
            self.attempt(peer, role);
        }
        true
    }

    pub(super) fn dial_timeout(&self) -> Duration {
        let (connect, close) = (self.plan.config.connect_timeout, self.plan.config.close_timeout);
        if self.is_closing { connect.min(close) } else { connect }
    }

    fn set_deadline(&mut self, peer: PeerId, role: Role, now: Duration) {
        let timeout = self.dial_timeout();
        self.dial_of(peer, role).expect("the lane is wanted").deadline = Some(now + timeout);
        self.after(timeout, Timer::GiveUp(peer, role));
    }

    /// Brings forward the deadlines that were set before closing began.
    pub(super) fn shorten_deadlines(&mut self, now: Duration) {
        let latest = Some(now + self.dial_timeout());
        for peer in self.peers.ids() {
            let dials = self.peers.link(peer).into_iter().flat_map(|link| &link.dials);
            let late: Vec<Role> = dials.filter(|d| d.deadline > latest).map(|d| d.role).collect();
            late.into_iter().for_each(|role| self.set_deadline(peer, role, now));
        }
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
        let is_connected = self.open_lane_beside(peer, role).is_some();
        let Some(dial) = self.dial_of(peer, role).filter(|dial| dial.deadline.is_some()) else {
            // What waits may have been counting on the peer's request.
            return self.unblock(peer);
        };
        let Some(fault) = fault else {
            return self.after(CROSSED_PAUSE, Timer::Redial(peer, role));
        };
        let pause = FIRST_PAUSE * (1 << dial.failures);
        // A link comes back, and a full peer makes room at its next MPI call, so both have until
        // the deadline.
        let may_pass = fault.may_be_an_outage() || fault == Fault::PeerFull;
        let is_patient = may_pass && pause >= MAX_PATIENT_PAUSE;
        dial.failures += u32::from(!is_patient);
        let was_last_hope = dial.is_extended && fault.may_be_an_outage() && !is_connected;
        let is_hopeless = dial.failures == MAX_FAILURES || fault.is_lasting() || was_last_hope;
        dial.last_fault = fault;
        if is_hopeless {
            self.give_up(peer, role);
        } else {
            let pause = if is_patient { MAX_PATIENT_PAUSE } else { pause };
            self.after(pause, Timer::Redial(peer, role));
        }
    }

    /// Extends or ends a dial that is still under way and has had its time.
    pub(super) fn check_deadline(&mut self, peer: PeerId, role: Role, now: Duration) {
        let is_overdue = |dial: &mut Dial| dial.deadline.is_some_and(|deadline| deadline <= now);
        if !self.dial_of(peer, role).is_some_and(is_overdue) {
            return;
        }
        // A further port may have no path at all, so it waits only while the first does.
        let is_extra = |role| self.extra_route(peer, role).is_some();
        let counts = |other| if is_extra(role) { !is_extra(other) } else { other == role };
        let mut dials = self.peers.link(peer).into_iter().flat_map(|link| &link.dials);
        if !dials.any(|dial| counts(dial.role) && self.may_be_stopped(peer, dial)) {
            return self.give_up(peer, role);
        }
        let is_extended = !is_extra(role);
        self.dial_of(peer, role).expect("the lane is wanted").is_extended = is_extended;
        self.set_deadline(peer, role, now);
        if self.plan.config.probe_interval.is_none()
            && !self.is_closing
            && let Some(id) = self.open_lane_beside(peer, role)
        {
            self.probe_if_silent(id, self.plan.config.connect_timeout);
        }
    }

    /// Whether a dial meets with silence from a peer that is known to be there, or will soon be
    /// known not to be.
    fn may_be_stopped(&self, peer: PeerId, dial: &Dial) -> bool {
        let link = self.peers.link(peer).expect("the peer is in use");
        let (Some(contact), Some(route)) = (&link.contact, link.route(dial.role)) else {
            return false;
        };
        // A request with an old token is dropped in silence too.
        if self.peers[peer].incarnation != Some(contact.token as u32) {
            return false;
        }
        let waited = link.lane(dial.role).map(|id| self.lanes[id].waited);
        let has_long_waited = waited.is_some_and(|waited| waited >= self.dial_timeout() / 2);
        if self.open_lane_beside(peer, dial.role).is_some() {
            return has_long_waited || dial.last_fault.is_silence();
        }
        // On InfiniBand and RoCE, rdma_cm ends a request that nobody receives or listens for, and
        // the peer's kernel asks for more time for one that its process has yet to read.
        let is_timed = route.port.method == Method::Rdmacm && !self.rails[route.rail].is_iwarp;
        let has_timed_out = dial.last_fault.is_silence() && dial.last_fault != Fault::Unanswered;
        is_timed && !has_timed_out && has_long_waited && waited < Some(MAX_RDMACM_WAIT)
    }

    /// An open lane to the peer on the rail that `role` takes. While there is a dial it is probed.
    fn open_lane_beside(&self, peer: PeerId, role: Role) -> Option<LaneId> {
        let link = self.peers.link(peer)?;
        let rail = link.route(role)?.rail;
        link.lanes
            .iter()
            .copied()
            .find(|&id| self.lanes[id].rail == rail && self.lanes[id].can_send())
    }

    fn give_up(&mut self, peer: PeerId, role: Role) {
        let fault = self.dial_of(peer, role).expect("the lane is wanted").last_fault.clone();
        let rail = self.peers.active(peer).route(role).map_or(0, |route| route.rail);
        match self.extra_route(peer, role) {
            Some(index) => self.drop_extra_route(peer, role, index),
            None => self.fail_peer(peer, fault, rail),
        }
    }

    /// The place of the route that `role` takes, if that route only adds bandwidth.
    fn extra_route(&self, peer: PeerId, role: Role) -> Option<usize> {
        let (Role::Transfers { rail }, Some(contact)) = (role, &self.peers.link(peer)?.contact)
        else {
            return None;
        };
        let index = contact.routes.iter().position(|route| route.rail == rail);
        index.filter(|&index| index > contact.atomic_route.unwrap_or(0))
    }

    /// Addresses can promise a path that is not there. The first route takes over its transfers,
    /// none of which has been posted.
    fn drop_extra_route(&mut self, peer: PeerId, role: Role, index: usize) {
        let link = self.peers.active(peer);
        let routes = &mut link.contact.as_mut().expect("the peer has routes").routes;
        let parts = routes.remove(index).parts;
        routes[0].parts.extend(parts);
        if let Some(lane) = link.lane(role) {
            self.retire(lane);
        }
        self.end_dial(peer, role);
        self.make_runnable(peer);
    }
}

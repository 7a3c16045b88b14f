//! How lanes and peers end, in good order or not.
//!
//! A finalizing process makes sure that its messages have arrived, and then ends each message lane
//! with a goodbye. A lane that breaks without one is a failure, unless it is an idle transfer lane,
//! which is simply made again when it is next needed.
//! A lane is first *retired*, which halts it, and *buried* once nothing can touch its memory.

use std::time::Duration;

use super::Transport;
use super::serve::Timer;
use crate::protocol::batch::{Client, Outcome};
use crate::protocol::fabric::Fabric;
use crate::protocol::fault::{Failure, Fault, Loss, Status, WireError};
use crate::protocol::frame::Control;
use crate::protocol::hello::Step;
use crate::protocol::lane::{Chore, Lane, LaneId, Role, State};
use crate::protocol::peer::{Health, Link, PeerId};
use crate::protocol::send_queue::Purpose;

/// How long to wait for a device that never says that a halted queue pair has drained.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Starts to send what was accepted and to say goodbye. Nothing is reported as a failure now.
    /// A peer is waited for as long as its device answers, so the caller must go on making
    /// progress: that frees the buffers for which another closing process may be waiting.
    pub fn close(&mut self) {
        self.is_closing = true;
        let unreported =
            self.ready.failures.iter().filter(|it| self.peers[it.id].may_lack_messages);
        self.losses.extend(unreported.map(|it| Loss { peer: it.peer, fault: it.fault.clone() }));
        self.watch_closing();
        for peer in self.peers.ids() {
            self.make_runnable(peer);
        }
        self.settle();
    }

    /// Whether every peer has everything, or is gone.
    pub fn is_closed(&self) -> bool {
        self.live_lanes == 0 && self.dialer.wanted == 0
    }

    /// What the user must be told of. The helper is woken for each.
    pub fn take_losses(&mut self) -> Vec<Loss> {
        std::mem::take(&mut self.losses)
    }

    fn note_loss(&mut self, peer: PeerId, fault: Fault) {
        self.losses.push(Loss { peer: self.peers[peer].name, fault });
        self.wake_helper();
    }

    /// The lanes whose messages may not all have arrived. On iWARP a completion does not prove it.
    fn unconfirmed_lanes(&self, link: &Link<C::Message>) -> Vec<LaneId> {
        let is_unconfirmed = |&id: &LaneId| {
            let lane = &self.lanes[id];
            (lane.role.is_messages() && lane.state == State::Open && link.has_sent())
                && (lane.sends.in_flight() > 0 || self.rails[lane.rail].is_iwarp)
        };
        link.lanes.iter().copied().filter(is_unconfirmed).collect()
    }

    fn has_all_arrived(&self, link: &Link<C::Message>) -> bool {
        if link.has_last_fences {
            link.fences == 0
        } else {
            self.unconfirmed_lanes(link).is_empty()
        }
    }

    /// Fails a peer for sending a message that the layer above cannot take.
    pub fn reject(&mut self, peer: PeerId, error: WireError) {
        self.fail_peer(peer, error.into(), 0);
    }

    pub(super) fn take_leave(&mut self, peer: PeerId) {
        let link = self.peers.active(peer);
        if link.is_busy() {
            return;
        }
        if self.peers[peer].health == Health::Alive && !self.fence_last_messages(peer) {
            return;
        }
        for id in self.peers.active(peer).lanes.clone() {
            let lane = &mut self.lanes[id];
            if !lane.can_send() || lane.said_goodbye {
                continue;
            }
            if !lane.role.is_messages() {
                if lane.chores.is_empty() {
                    self.retire(id);
                }
                continue;
            }
            lane.said_goodbye = true;
            if self.rails[lane.rail].is_iwarp {
                self.add_chore(id, Chore::Send(Control::Goodbye, Purpose::None));
                self.add_chore(id, Chore::Read(Purpose::Farewell));
            } else {
                self.add_chore(id, Chore::Send(Control::Goodbye, Purpose::Farewell));
            }
        }
    }

    /// Says whether the fences are complete. The goodbye cannot serve as one, since the peer's
    /// hang-up may overtake its completion.
    fn fence_last_messages(&mut self, peer: PeerId) -> bool {
        if !std::mem::replace(&mut self.peers.active(peer).has_last_fences, true) {
            for id in self.unconfirmed_lanes(self.peers.link(peer).expect("the peer is in use")) {
                self.peers.active(peer).fences += 1;
                self.add_chore(id, Chore::Read(Purpose::Fence));
            }
        }
        self.peers.active(peer).fences == 0
    }

    pub(super) fn hear_goodbye(&mut self, id: LaneId) {
        self.retire(id);
        self.part_from(self.lanes[id].peer);
    }

    /// The peer has finalized. Nobody will read its backlog, but its other message lanes may still
    /// bring messages before their own goodbyes.
    pub(super) fn part_from(&mut self, peer: PeerId) {
        let Some(link) = self.peers.link(peer) else { return };
        if link.unfinished_transfers > 0 {
            return self.fail_peer(peer, Fault::Departed, 0);
        }
        if link.has_work() {
            self.note_loss(peer, Fault::Departed);
        }
        self.peers[peer].health = Health::Departed;
        let still_receives =
            |lane: &Lane<F>| lane.role.is_messages() && lane.state != State::Dialing;
        self.abandon(peer, Outcome::Done, still_receives);
        // Those lanes' goodbyes may have been waiting for a fence that is now gone.
        self.unblock(peer);
    }

    /// Reports the peer's end, once, and gives back all the work that it had.
    pub(super) fn fail_peer(&mut self, peer: PeerId, fault: Fault, rail: usize) {
        let had_work = self.peers.link(peer).is_some_and(Link::has_work);
        self.lose_peer(peer, fault, rail, had_work);
    }

    pub(super) fn lose_peer(&mut self, peer: PeerId, fault: Fault, rail: usize, had_work: bool) {
        let link = self.peers.link(peer).filter(|_| self.peers[peer].health == Health::Alive);
        let may_lack_messages = had_work || link.is_some_and(|link| !self.has_all_arrived(link));
        let record = &mut self.peers[peer];
        if record.health == Health::Failed {
            return;
        }
        record.may_lack_messages = may_lack_messages;
        if !record.is_released && !self.is_closing {
            let routes = record.link.as_ref().map_or(&[][..], |link| link.routes());
            let remote = routes.iter().find(|route| route.rail == rail).map(|route| route.port);
            self.ready.failures.push(Failure {
                id: peer,
                peer: record.name,
                fault,
                rail,
                remote,
                ever_connected: record.ever_connected,
                had_work,
            });
        } else if may_lack_messages {
            self.note_loss(peer, fault);
        }
        self.peers[peer].health = Health::Failed;
        self.abandon(peer, Outcome::Unreachable, |_| false);
    }

    /// Starts afresh with a peer whose transport has been started again.
    pub(super) fn revive(&mut self, peer: PeerId, incarnation: u32) {
        if self.peers[peer].health == Health::Departed {
            self.abandon(peer, Outcome::Done, |_| false);
        }
        if let Some(link) = self.peers.link_mut(peer) {
            link.contact.iter_mut().for_each(|contact| contact.is_stale = true);
            // Requests with the old token will never be answered, and would win against the peer's.
            for id in link.lanes.clone() {
                if self.lanes[id].state == State::Dialing {
                    self.retire(id);
                    self.attempt_failed(peer, self.lanes[id].role, None);
                }
            }
        }
        self.peers[peer].health = Health::Alive;
        self.peers[peer].incarnation = Some(incarnation);
    }

    fn abandon(&mut self, peer: PeerId, outcome: Outcome, keep: impl Fn(&Lane<F>) -> bool) {
        let Some(link) = self.peers.link(peer) else { return };
        for id in link.lanes.clone() {
            if !keep(&self.lanes[id]) {
                self.retire(id);
            }
        }
        while let Some(role) = self.peers.active(peer).dials.last().map(|dial| dial.role) {
            self.end_dial(peer, role);
        }
        let link = self.peers.active(peer);
        (link.backlog_bytes, link.is_holding) = (0, false);
        self.ready.sent.extend(link.backlog.drain(..).map(|queued| (queued.message, outcome)));
        let routes = link.contact.take().into_iter().flat_map(|contact| contact.routes);
        for part in routes.flat_map(|route| route.parts) {
            self.finish_part(part.transfer, Outcome::Unreachable);
        }
        if let Some(link) = self.peers[peer].link.take_if(|link| link.lanes.is_empty()) {
            self.stalled_peers -= usize::from(link.is_stalled);
        }
    }

    /// Notes a fault. A cause replaces the flushes and the hang-up that it brought about.
    #[cold]
    pub(super) fn suspect(&mut self, id: LaneId, fault: Fault) {
        let Some(lane) = self.lanes.live(id) else { return };
        let fault = match fault {
            Fault::Device(error) if lane.state == State::Open && error.is_refused_post() => {
                Status::Flushed.into()
            }
            fault => fault,
        };
        let is_symptom = |fault: &Fault| match fault {
            Fault::Completion(Status::Flushed) => 2,
            Fault::Disconnected => 1,
            _ => 0,
        };
        match &lane.fault {
            None => self.suspects.push(id),
            Some(known) if is_symptom(&fault) < is_symptom(known) => {}
            Some(_) => return,
        }
        lane.fault = Some(fault);
    }

    #[cold]
    pub(super) fn lose_rail(&mut self, rail: usize, fault: Fault) {
        if self.rails[rail].lost.is_none() {
            let lanes: Vec<LaneId> = self.rails[rail].by_number.values().copied().collect();
            lanes.into_iter().for_each(|id| self.suspect(id, fault.clone()));
            self.rails[rail].lost = Some(fault);
        }
    }

    /// Decides what a fault means, after reading all that arrived before it, such as a goodbye.
    pub(super) fn judge(&mut self, id: LaneId) {
        let Some(rail) = self.lanes.live(id).map(|lane| lane.rail) else { return };
        self.drain(rail);
        let Some(lane) = self.lanes.live(id) else { return };
        let (peer, role, state) = (lane.peer, lane.role, lane.state);
        let fault = lane.fault.clone().expect("a suspect has a fault");
        // When a hang-up is lost, a later flush finds nobody there.
        let is_orderly = matches!(
            fault,
            Fault::Disconnected | Fault::Completion(Status::Flushed | Status::RetriesExceeded)
        );
        let link = self.peers.link(peer).expect("a live lane has a link");
        let lane = &self.lanes[id];
        let is_idle = lane.awaited.is_empty()
            && lane.sends.parts().next().is_none()
            && link.route(role).is_none_or(|route| route.parts.is_empty());
        if self.peers[peer].health == Health::Departed {
            self.hear_goodbye(id);
        } else if lane.said_goodbye {
            // The peer hangs up on hearing it, while other lanes may still have messages to carry.
            self.retire(id);
        } else if state != State::Open {
            self.retire(id);
            self.attempt_failed(peer, role, Some(fault));
        } else if !role.is_messages() && is_orderly && is_idle {
            self.retire(id);
            self.unblock(peer);
            self.forget_if_unused(peer);
        } else {
            self.fail_peer(peer, fault, rail);
        }
    }

    /// A peer that had only transfer lanes finalizes without a goodbye. If it starts again, its new
    /// card must be read.
    fn forget_if_unused(&mut self, peer: PeerId) {
        let link = self.peers.active(peer);
        if link.lanes.is_empty() && !link.is_busy() {
            self.abandon(peer, Outcome::Done, |_| false);
        }
    }

    /// Halts a lane. What it has received is still delivered, and its transfers fail.
    pub(super) fn retire(&mut self, id: LaneId) {
        self.submit();
        while self.read_ring(id) {}
        let hang_up = self.hello(id, Step::HangUp);
        let lane = &mut self.lanes[id];
        let may_not_answer = self.peers[lane.peer].health == Health::Failed
            || matches!(lane.fault, Some(Fault::Silent | Fault::Unanswered));
        if may_not_answer {
            self.fabric.abort(&mut lane.queue_pair, &hang_up);
        } else {
            self.fabric.halt(&mut lane.queue_pair, &hang_up);
        }
        lane.state = State::Halted;
        self.live_lanes -= 1;

        let link = self.peers.active(lane.peer);
        link.lanes.retain(|&other| other != id);
        link.by_role[lane.role.index()].take_if(|other| *other == id);
        let parts: Vec<u32> = lane.sends.parts().chain(lane.awaited.drain(..)).collect();
        let parked = lane.inbound.as_mut().map(|inbound| std::mem::take(&mut inbound.parked));
        let uses_shared = lane.role.is_messages() && lane.own.is_none();
        if let Some(parked) = parked {
            self.rings.remove(id);
            parked.into_iter().for_each(|frame| self.discard(frame.place));
        }
        for key in parts {
            self.finish_part(key, Outcome::Unreachable);
        }
        self.after(if uses_shared { DRAIN_TIMEOUT } else { Duration::ZERO }, Timer::Bury(id));
    }

    /// For a queue pair that the device has stopped, this may be the only news.
    pub(super) fn hear_drained(&mut self, id: LaneId) {
        self.suspect(id, Status::Flushed.into());
        self.bury(id);
    }

    pub(super) fn bury_when_returned(&mut self, id: LaneId) {
        if self.lanes[id].state == State::Drained && !self.lanes[id].is_on_loan() {
            self.after(Duration::ZERO, Timer::Bury(id));
        }
    }

    /// Destroys a retired lane's queue pair and gives back all that it held.
    pub(super) fn bury(&mut self, id: LaneId) {
        let Some(lane) = self.lanes.get_mut(id).filter(|lane| lane.is_retired()) else { return };
        lane.state = State::Drained;
        if lane.is_on_loan() {
            return;
        }
        // Some drivers drop a destroyed queue pair's completions, and with them shared buffers.
        let rail = lane.rail;
        self.drain(rail);
        let Lane { queue_pair, sends, own, role, pinned_bytes, .. } = self.lanes.remove(id);
        self.rails[rail].by_number.remove(&self.fabric.number(&queue_pair));
        drop(queue_pair);
        self.drain(rail);

        self.counters.open_queue_pairs -= 1;
        self.counters.pinned_bytes -= pinned_bytes as u64;
        match (own, role) {
            (Some(own), _) => self.room(rail, role).expect("open").free += own.buffers().len(),
            (None, Role::Messages { queue }) => self.rails[rail].shared(queue).lanes -= 1,
            (None, Role::Transfers { .. }) => {}
        }
        let rail = &mut self.rails[rail];
        rail.free_slots += sends.in_flight() + usize::from(sends.tail() > 0);
        sends.into_fragments().for_each(|fragment| rail.pool.give(fragment));
        if rail.tails.len() > 2 * self.lanes.len() {
            rail.tails.retain(|&id| self.lanes.get(id).is_some());
        }
    }
}

//! The handshake for one lane: request, accept, confirm.
//!
//! Any step may be lost, repeated or late. Each names the queue pairs that it is about by their
//! serials, so a stale one changes nothing. When two requests cross, the lower name's wins. The
//! passive side sends nothing until the active side is known to be ready.

use std::time::Duration;

use super::Transport;
use super::serve::Timer;
use crate::protocol::batch::Client;
use crate::protocol::card::WIRE_VERSION;
use crate::protocol::config::Sharing;
use crate::protocol::credits::{OwedCredits, SendCredits, update_reserve};
use crate::protocol::fabric::{Buffer, Fabric, HandshakeBytes, Terms};
use crate::protocol::fault::{Fault, WireError};
use crate::protocol::frame::Control;
use crate::protocol::hello::{Hello, Offer, Step, TRANSFER_LANE};
use crate::protocol::lane::{Chore, LaneId, Role, State};
use crate::protocol::peer::{Health, PeerId};
use crate::protocol::send_queue::{Purpose, SendQueue};

/// A step is repeated after as long again as it has waited, within these bounds.
const MIN_REPEAT: Duration = Duration::from_millis(100);
const MAX_REPEAT: Duration = Duration::from_secs(2);

/// The longest request on iWARP, where only completions tell a slow transfer from a dead port.
const MAX_IWARP_REQUEST_BYTES: usize = 1 << 20;

const PSN_MASK: u32 = (1 << 24) - 1;

impl<F: Fabric, C: Client> Transport<F, C> {
    pub(super) fn hear(&mut self, rail: usize, caller: Option<F::Caller>, bytes: &HandshakeBytes) {
        let is_for_us = |hello: &Hello| match hello.step {
            Step::Request => hello.token.get() == self.card.token,
            _ => hello.token.get() as u32 == self.card.token as u32,
        };
        let heard = match (Hello::decode(bytes).ok().filter(is_for_us), caller) {
            (Some(hello), Some(caller)) if hello.step == Step::Request => {
                self.hear_request(rail, caller, &hello)
            }
            (Some(hello), caller) if hello.step != Step::Request => {
                self.hear_reply(caller, &hello);
                Ok(())
            }
            _ => Err(WireError::Bad("handshake")),
        };
        self.counters.dropped_handshakes += u64::from(heard.is_err());
    }

    fn hear_request(
        &mut self,
        rail: usize,
        caller: F::Caller,
        hello: &Hello,
    ) -> Result<(), WireError> {
        let role = match usize::from(hello.lane) {
            _ if hello.lane == TRANSFER_LANE => Role::Transfers { rail },
            queue if queue < self.plan.config.queues.len() => Role::Messages { queue },
            _ => return Err(WireError::Bad("handshake")),
        };
        let peer = self.peers.find_or_add(hello.from());
        let refusal = match self.make_way(peer, role, hello) {
            Ok(Verdict::Answer) => match self.create_lane(peer, rail, role, hello.offer.served) {
                Ok(id) => {
                    self.accept(id, caller, hello);
                    return Ok(());
                }
                Err(Fault::DeviceLost(_)) => Step::HangUp,
                Err(fault) if fault.is_lasting() => Step::AtLimit,
                Err(_) => Step::Full,
            },
            Ok(Verdict::Repeat(id)) => {
                self.fabric.repeat(&mut self.lanes[id].queue_pair);
                return Ok(());
            }
            Err(step) => step,
        };
        self.refuse(caller, hello, refusal);
        Ok(())
    }

    /// Decides between a request and the lane that already has its role, if one does.
    fn make_way(&mut self, peer: PeerId, role: Role, hello: &Hello) -> Result<Verdict, Step> {
        self.recognize(peer, hello.incarnation.get())?;
        let (serial, name) = (hello.serial.get(), self.peers[peer].name);
        let Some(link) = self.peers.link(peer) else {
            return if self.is_closing { Err(Step::Closing) } else { Ok(Verdict::Answer) };
        };
        let lanes = &self.lanes;
        if let Some(&id) = link.lanes.iter().find(|&&id| lanes[id].peer_serial == serial) {
            return Ok(Verdict::Repeat(id));
        }
        if self.is_closing && !link.is_busy() {
            return Err(Step::Closing);
        }
        // A process's request to itself meets its own dialing lane, which is the other end.
        let Some(id) = link.lane(role).filter(|_| name != self.name) else {
            return Ok(Verdict::Answer);
        };
        if serial > self.lanes[id].peer_serial && self.lanes[id].state == State::Answering {
            // The first frames of the older request may be here already.
            self.drain(self.lanes[id].rail);
        }
        let Some(lane) = self.lanes.live(id) else { return Err(Step::Crossed) };
        match lane.state {
            State::Dialing if name < self.name => {}
            State::Answering if serial > lane.peer_serial => {}
            State::Open if serial > lane.peer_serial => {
                // The peer has made a newer queue pair for this role, so it has lost this one.
                self.suspect(id, Fault::Disconnected);
                return Err(Step::Crossed);
            }
            _ => return Err(Step::Crossed),
        }
        self.retire(id);
        self.attempt_failed(peer, role, None);
        Ok(Verdict::Answer)
    }

    /// Checks a request against what is known of the process that made it.
    fn recognize(&mut self, peer: PeerId, incarnation: u32) -> Result<(), Step> {
        let known = *self.peers[peer].incarnation.get_or_insert(incarnation);
        match self.peers[peer].health {
            Health::Failed | Health::Departed if known == incarnation => Err(Step::HangUp),
            Health::Alive if known == incarnation => Ok(()),
            _ => {
                // The old transport's last messages come first.
                let mut lanes = self.peers.link(peer).into_iter().flat_map(|link| &link.lanes);
                if let Some(&id) = lanes.find(|&&id| self.lanes[id].state != State::Dialing) {
                    self.suspect(id, Fault::Disconnected);
                    return Err(Step::Crossed);
                }
                self.revive(peer, incarnation);
                Ok(())
            }
        }
    }

    fn accept(&mut self, id: LaneId, caller: F::Caller, request: &Hello) {
        let (peer, role) = (self.lanes[id].peer, self.lanes[id].role);
        if self.peers[peer].name != self.name {
            self.peers.active(peer).by_role[role.index()] = Some(id);
        }
        self.lanes[id].state = State::Answering;
        let terms = self.agree(id, request);
        let accept = self.hello(id, Step::Accept);
        let queue_pair = &mut self.lanes[id].queue_pair;
        if let Err(error) = self.fabric.answer(queue_pair, caller, &terms, &accept) {
            self.suspect(id, error.into());
        }
        self.await_answer(id);
    }

    fn hear_reply(&mut self, caller: Option<F::Caller>, hello: &Hello) {
        let is_meant = |&id: &LaneId| match hello.answers.get() {
            0 => self.lanes[id].peer_serial == hello.serial.get() && hello.serial != 0,
            serial => self.lanes[id].serial == serial,
        };
        let peer = self.peers.find(hello.from());
        let peer =
            peer.filter(|&peer| self.peers[peer].incarnation == Some(hello.incarnation.get()));
        let link = peer.and_then(|peer| self.peers.link(peer));
        let Some(id) = link.and_then(|link| link.lanes.iter().copied().find(is_meant)) else {
            if let (Step::Accept, Some(caller)) = (hello.step, caller) {
                self.refuse(caller, hello, Step::HangUp);
            }
            return;
        };
        let lane = &mut self.lanes[id];
        let (peer, role, is_partner) =
            (lane.peer, lane.role, lane.peer_serial == hello.serial.get());
        match (hello.step, lane.state) {
            (Step::Accept, State::Dialing) if lane.fault.is_none() => self.confirm(id, hello),
            (Step::Accept, State::Open) if is_partner => self.fabric.repeat(&mut lane.queue_pair),
            (Step::Accept, _) => {
                caller.into_iter().for_each(|c| self.refuse(c, hello, Step::HangUp))
            }
            (Step::Confirm, _) if is_partner => self.hear_confirmation(id),
            (Step::Crossed, State::Dialing) => {
                self.retire(id);
                self.attempt_failed(peer, role, None);
            }
            (Step::Full, State::Dialing) => self.suspect(id, Fault::PeerFull),
            (Step::AtLimit, State::Dialing) => self.suspect(id, Fault::PeerAtLimit),
            (Step::Closing, State::Dialing) => self.part_from(peer),
            (Step::HangUp, state)
                if is_partner
                    || state == State::Dialing
                    || (state == State::Answering && hello.serial == 0) =>
            {
                self.suspect(id, Fault::Disconnected);
            }
            _ => {}
        }
    }

    fn confirm(&mut self, id: LaneId, accept: &Hello) {
        let terms = self.agree(id, accept);
        let confirm = self.hello(id, Step::Confirm);
        if let Err(error) = self.fabric.confirm(&mut self.lanes[id].queue_pair, &terms, &confirm) {
            return self.suspect(id, error.into());
        }
        if self.rails[self.lanes[id].rail].is_iwarp {
            self.add_chore(id, Chore::Send(Control::Greeting, Purpose::None));
        }
        self.open(id);
    }

    /// On iWARP this is not enough: the passive side must wait for a frame.
    pub(super) fn hear_confirmation(&mut self, id: LaneId) {
        if let Some(lane) = self.lanes.live(id)
            && lane.state == State::Answering
            && !self.rails[lane.rail].is_iwarp
        {
            self.open(id);
        }
    }

    pub(super) fn open(&mut self, id: LaneId) {
        let lane = &mut self.lanes[id];
        lane.state = State::Open;
        let (peer, role) = (lane.peer, lane.role);
        if role == Role::FIRST && self.peers[peer].name != self.name {
            lane.frames_until_ring = Some(self.plan.config.eager_rdma_threshold);
        }
        self.counters.connections += 1;
        self.peers[peer].ever_connected = true;
        if self.peers.active(peer).lane(role) == Some(id) {
            self.end_dial(peer, role);
        }
        self.unblock(peer);
    }

    pub(super) fn await_answer(&mut self, id: LaneId) {
        let lane = &mut self.lanes[id];
        let pause = lane.waited.clamp(MIN_REPEAT, MAX_REPEAT);
        lane.waited += pause;
        self.after(pause, Timer::Repeat(id));
    }

    pub(super) fn repeat_step(&mut self, id: LaneId) {
        let timeout = self.dial_timeout();
        let Some(lane) = self.lanes.live(id).filter(|lane| lane.state != State::Open) else {
            return;
        };
        let link = self.peers.active(lane.peer);
        let is_wanted = link.lane(lane.role) == Some(id) && link.dial(lane.role).is_some();
        if lane.state == State::Dialing || is_wanted || lane.waited <= timeout {
            self.fabric.repeat(&mut lane.queue_pair);
        } else if self.is_closing {
            let rail = lane.rail;
            self.drain(rail);
            if self.lanes[id].state == State::Answering {
                self.suspect(id, Fault::Unanswered);
            }
            return;
        }
        // An accept is never withdrawn: a peer that was stopped will find it, and send at once.
        self.await_answer(id);
    }

    /// Takes the smaller of each limit, and sets up the flow control of both directions.
    fn agree(&mut self, id: LaneId, hello: &Hello) -> Terms {
        let (ours, theirs) = (self.offer(id), &hello.offer);
        let (config, lane) = (&self.plan.config, &mut self.lanes[id]);
        lane.peer_serial = hello.serial.get();
        lane.beacon = theirs.beacon();
        lane.max_request_bytes = 1 << ours.max_request_log2.min(theirs.max_request_log2);
        if self.rails[lane.rail].is_iwarp {
            lane.max_request_bytes = lane.max_request_bytes.min(MAX_IWARP_REQUEST_BYTES);
        }
        let depth = self.rails[lane.rail].send_depth;
        let mut send_credits = depth;
        if let Role::Messages { queue } = lane.role {
            let peer_reserve = Some(theirs.reserve.get().into()).filter(|&reserve| reserve > 0);
            lane.sends_to_shared = theirs.credits == 0;
            lane.credits = peer_reserve.map(|_| SendCredits::new(theirs.credits.get().into()));
            match config.queues[queue].sharing {
                Sharing::Shared { max_sends, .. } => send_credits = max_sends,
                Sharing::PerPeer { window, .. } => {
                    lane.owed =
                        Some(OwedCredits::new(config.queues[queue].depth, window, peer_reserve));
                }
            }
        }
        lane.sends = SendQueue::new(depth, config.signal_batch, send_credits);
        Terms {
            remote_number: theirs.number.get(),
            local_psn: (self.card.token as u32).wrapping_add(lane.serial << 12) & PSN_MASK,
            remote_psn: hello.incarnation.get().wrapping_add(lane.peer_serial << 12) & PSN_MASK,
            mtu_bytes: 1 << ours.mtu_log2.min(theirs.mtu_log2),
            read_depth: ours.read_depth.min(theirs.read_depth),
        }
    }

    fn offer(&self, id: LaneId) -> Offer {
        let (config, lane) = (&self.plan.config, &self.lanes[id]);
        let capabilities = &self.fabric.rails()[lane.rail];
        let beacon = self.rails[lane.rail].beacon.as_ref().expect("the rail is open").remote();
        let queue = lane.role.is_messages().then(|| config.queues[lane.role.index()]);
        let (credits, reserve) = match queue.map(|queue| (queue.depth, queue.sharing)) {
            Some((depth, Sharing::PerPeer { window, reserve })) => {
                (depth, update_reserve(depth, window, reserve))
            }
            _ => (0, 0),
        };
        let max_request_bytes = capabilities.max_request_bytes.min(config.max_request_bytes);
        Offer {
            number: self.fabric.number(&lane.queue_pair).into(),
            beacon_address: beacon.address.into(),
            beacon_key: beacon.key.into(),
            credits: (credits as u16).into(),
            reserve: (reserve as u16).into(),
            mtu_log2: capabilities.port.mtu_bytes.get().ilog2() as u8,
            max_request_log2: max_request_bytes.ilog2().min(31) as u8,
            read_depth: capabilities.read_depth,
            served: !lane.role.is_messages() && lane.own.is_some(),
            unused: 0,
        }
    }

    /// A step about one of our lanes.
    pub(super) fn hello(&self, id: LaneId, step: Step) -> HandshakeBytes {
        let lane = &self.lanes[id];
        let peer = &self.peers[lane.peer];
        let token = match peer.link.as_ref().and_then(|link| link.contact.as_ref()) {
            Some(contact) if step == Step::Request => contact.token,
            _ => peer.incarnation.unwrap_or(0).into(),
        };
        Hello {
            lane: if lane.role.is_messages() { lane.role.index() as u8 } else { TRANSFER_LANE },
            serial: lane.serial.into(),
            answers: lane.peer_serial.into(),
            offer: self.offer(id),
            ..self.bare_hello(step, token)
        }
        .encode()
    }

    /// Answers a step without a lane of ours.
    fn refuse(&mut self, caller: F::Caller, heard: &Hello, step: Step) {
        let token = heard.incarnation.get().into();
        let reply =
            Hello { lane: heard.lane, answers: heard.serial, ..self.bare_hello(step, token) };
        self.fabric.refuse(caller, &reply.encode());
    }

    fn bare_hello(&self, step: Step, token: u64) -> Hello {
        Hello {
            version: WIRE_VERSION,
            step,
            lane: 0,
            token: token.into(),
            job: self.name.job.into(),
            rank: self.name.rank.into(),
            incarnation: (self.card.token as u32).into(),
            serial: 0.into(),
            answers: 0.into(),
            offer: Offer::default(),
        }
    }
}

/// What to do with a request that is not refused.
enum Verdict {
    Answer,
    /// This lane has answered it before.
    Repeat(LaneId),
}

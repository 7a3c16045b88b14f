//! The two ways to connect: datagrams, which may do anything, and a model of rdma_cm.

use std::rc::Rc;

use device_model::{Lid, QpId, QpState};
use mca_btl_verbs::protocol::fabric::{AsyncEvent, PrivateData};
use mca_btl_verbs::protocol::fault::Fault;

use super::Kind;
use super::heap::Scope;
use super::host::Host;
use super::network::{Event, Flow, place_of};

/// How long rdma_cm tries a host that does not answer.
const UNREACHABLE_AFTER_NS: u64 = 2_000_000_000;
/// How long an iWARP device waits for the reply to a request. On RoCE the peer's kernel asks for
/// more time than any test takes.
const MPA_TIMEOUT_NS: u64 = 10_000_000_000;

#[derive(Clone, Copy)]
pub enum Notice {
    Datagram(PrivateData),
    /// For one end of an rdma_cm connection.
    Managed {
        end: End,
        message: Message,
    },
}

/// A connection's number, and whether this is its active end.
pub type End = (u64, bool);

#[derive(Clone, Copy)]
pub enum Message {
    Request(PrivateData),
    Accept(PrivateData),
    Established,
    Reject(Option<PrivateData>),
    NotListening,
    Unreachable,
    Disconnect,
}

/// An end that still wants its events.
#[derive(Clone, Copy)]
pub struct Connection {
    pub context: u64,
    pub queue_pair: QpId,
    pub is_joined: bool,
}

pub struct ReplyTo {
    host: Rc<Host>,
    rail: usize,
    pub from: Lid,
    /// The passive end of a request by rdma_cm, until it is answered.
    end: Option<End>,
}

impl ReplyTo {
    pub fn take_end(&mut self) -> Option<End> {
        self.end.take().inspect(|_| self.host.requests.set(self.host.requests.get() - 1))
    }

    pub fn reject(mut self, reply: &PrivateData) {
        match self.take_end() {
            Some(end) => self.host.tell(self.rail, self.from, end, Message::Reject(Some(*reply))),
            None => self.host.send_datagram(self.rail, self.from, reply),
        }
    }
}

impl Drop for ReplyTo {
    fn drop(&mut self) {
        let _scope = Scope::simulator();
        if let Some(end) = self.take_end() {
            self.host.tell(self.rail, self.from, end, Message::Reject(None));
        }
    }
}

impl Host {
    pub fn send_datagram(&self, rail: usize, to: Lid, bytes: &PrivateData) {
        let (from, network) = (self.rail(rail).lid, &mut *self.network.borrow_mut());
        let weather = network.weather;
        let copies = 1 + usize::from(network.random.percent(weather.datagram_repeat_percent));
        for _ in 0..copies {
            if network.has_route(from, to)
                && network.now_ns >= network.outage_until_ns
                && !network.random.percent(weather.datagram_loss_percent)
            {
                let at_ns = network.soon(weather.handshake_delay_ns);
                network
                    .schedule(at_ns, Event::Notice { from, to, notice: Notice::Datagram(*bytes) });
            }
        }
    }

    /// Sends a message from `end` to the other end of its connection.
    pub fn tell(&self, rail: usize, to: Lid, end: End, message: Message) {
        let (from, network) = (self.rail(rail).lid, &mut *self.network.borrow_mut());
        let is_awaited = match message {
            Message::Request(_) => false,
            Message::Accept(_) => {
                let has_third_step = self.rail(rail).setup.kind == Kind::Roce;
                network.unconfirmed.extend(has_third_step.then_some(end.0));
                true
            }
            Message::Disconnect => network.unconfirmed.remove(&end.0),
            Message::Established
            | Message::Reject(_)
            | Message::NotListening
            | Message::Unreachable => {
                network.unconfirmed.remove(&end.0);
                true
            }
        };
        // TCP brings the news of its end, or a reset, once the link is back.
        let is_tcp =
            matches!(message, Message::Disconnect) && self.rail(rail).setup.kind == Kind::Iwarp;
        let mended_ns =
            network.cut_until_ns(from, to).filter(|_| is_tcp && network.is_intact(from, to));
        if network.has_route(from, to) || mended_ns.is_some() {
            let at_ns =
                network.soon(network.weather.handshake_delay_ns).max(mended_ns.unwrap_or(0));
            let at_ns = network.in_turn(Flow::Notices(from, end.0), at_ns);
            let notice = Notice::Managed { end: (end.0, !end.1), message };
            network.schedule(at_ns, Event::Notice { from, to, notice });
            return;
        }
        // Each end that waits for a step of the handshake is told that it did not come.
        let at_ns = network.now_ns + UNREACHABLE_AFTER_NS;
        if matches!(message, Message::Request(_) | Message::Accept(_)) {
            let notice = Notice::Managed { end, message: Message::Unreachable };
            network.schedule(at_ns, Event::Notice { from: to, to: from, notice });
        }
        if is_awaited {
            let notice = Notice::Managed { end: (end.0, !end.1), message: Message::Unreachable };
            network.schedule(at_ns, Event::Notice { from, to, notice });
        }
    }

    /// Gives up an end. On iWARP the news travels behind the connection's data.
    pub fn disconnect(&self, rail: usize, to: Lid, end: End) {
        let Some(connection) = self.connections.borrow_mut().remove(&end) else { return };
        if !connection.is_joined {
            return;
        }
        let (lid, kind) = { (self.rails[rail].borrow().lid, self.rails[rail].borrow().setup.kind) };
        if kind == Kind::Iwarp {
            let network = &mut *self.network.borrow_mut();
            let last_ns = network.in_turn(Flow::Packets(lid, connection.queue_pair), 0);
            network.in_turn(Flow::Notices(lid, end.0), last_ns);
        }
        self.tell(rail, to, end, Message::Disconnect);
    }

    pub fn hear(self: &Rc<Self>, from: Lid, to: Lid, notice: Notice) {
        let rail = place_of(to).1;
        let reply_to = |end| Some(ReplyTo { host: Rc::clone(self), rail, from, end });
        match notice {
            Notice::Datagram(bytes) => {
                self.raise(AsyncEvent::Handshake { rail, reply_to: reply_to(None), data: bytes });
            }
            Notice::Managed { end, message: Message::Request(_) } if !self.is_listening.get() => {
                self.tell(rail, from, end, Message::NotListening);
            }
            Notice::Managed { end, message: Message::Request(bytes) } => {
                self.time_out_if_stopped(from, to, end);
                self.requests.set(self.requests.get() + 1);
                let reply_to = reply_to(Some(end));
                let backlog = self.network.borrow().weather.backlog;
                if self.requests.get() <= backlog {
                    self.raise(AsyncEvent::Handshake { rail, reply_to, data: bytes });
                }
            }
            Notice::Managed { end, message } => self.hear_managed(rail, from, end, message),
        }
    }

    fn time_out_if_stopped(&self, from: Lid, to: Lid, end: End) {
        let network = &mut *self.network.borrow_mut();
        let at_ns = network.now_ns + MPA_TIMEOUT_NS;
        let is_iwarp = self.rail(place_of(to).1).setup.kind == Kind::Iwarp;
        if is_iwarp && at_ns < self.stopped_until_ns.get() {
            let notice = Notice::Managed { end: (end.0, true), message: Message::Unreachable };
            network.schedule(at_ns, Event::Notice { from: to, to: from, notice });
        }
    }

    fn hear_managed(&self, rail: usize, from: Lid, end: End, message: Message) {
        let is_iwarp = self.rail(rail).setup.kind == Kind::Iwarp;
        let connection = self.connections.borrow().get(&end).copied();
        let Some(connection @ Connection { context, queue_pair, .. }) = connection else {
            if let Message::Accept(_) = message {
                let reply = if is_iwarp { Message::Disconnect } else { Message::Reject(None) };
                self.tell(rail, from, end, reply);
            }
            return;
        };
        let broken =
            |event| AsyncEvent::Broken { context, fault: Fault::Event { event, status: 0 } };
        if matches!(message, Message::Reject(_) | Message::NotListening | Message::Unreachable) {
            self.connections.borrow_mut().remove(&end);
        }
        self.raise(match message {
            Message::Accept(bytes) => {
                let joined = Connection { is_joined: true, ..connection };
                self.connections.borrow_mut().insert(end, joined);
                AsyncEvent::Handshake { rail, reply_to: None, data: bytes }
            }
            Message::Established => AsyncEvent::Established { context },
            Message::Reject(Some(bytes)) => {
                AsyncEvent::Handshake { rail, reply_to: None, data: bytes }
            }
            Message::Reject(None) => broken("RDMA_CM_EVENT_REJECTED"),
            Message::NotListening => AsyncEvent::Broken { context, fault: Fault::NotListening },
            Message::Unreachable => broken("RDMA_CM_EVENT_UNREACHABLE"),
            Message::Disconnect => {
                if is_iwarp {
                    let device = &mut self.rail(rail).device;
                    device.modify_qp(queue_pair, QpState::Error, &Default::default()).unwrap();
                }
                AsyncEvent::Disconnected { context }
            }
            Message::Request(_) => unreachable!("a request has no connection yet"),
        });
    }
}

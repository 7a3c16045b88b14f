//! The handshake for one queue pair: request, reply, ready to use.
//!
//! Any step may be lost, repeated or late. Each names the queue pairs that it is about by their
//! serials, so a stale one changes nothing. When two requests cross, the lower name's wins. The
//! passive side sends nothing until the active side is known to be ready.

use super::backoff::Target;
use super::connection::{Connection, Stage};
use super::{ConnectionManager, Timer};
use crate::protocol::endpoint::Client;
use crate::protocol::fabric::{Fabric, PrivateData, QpAttributes};
use crate::protocol::fault::Fault;
use crate::protocol::ids::{EndpointId, QpId};
use crate::protocol::qp::{Qp, Role, State};
use crate::protocol::wire::handshake::{CmKind, CmMessage, RMA_ROLE};

/// What to do with a request.
enum Answer {
    /// With the endpoint's count of revivals.
    Accept(u32),
    /// This queue pair has accepted it before.
    Resend(QpId),
    Reject(CmKind),
}

impl<F: Fabric, C: Client> ConnectionManager<F, C> {
    pub(super) fn request(&mut self, (endpoint, role): Target) -> Result<(), Fault> {
        let known = self.with_endpoint(endpoint, |it, context| {
            let routes = it.routes().filter(|_| it.wanted().contains(&role))?;
            let has_receives =
                routes.has_software_atomics() || context.modex_entry.software_atomics;
            Some((routes.of(role).copied(), routes.token(), it.revivals(), has_receives))
        });
        // The endpoint has changed its mind, and asked for a review.
        let Some((route, token, revivals, has_receives)) = known else { return Ok(()) };
        let route = route.ok_or(Fault::NoRoute)?;
        let has_receives = has_receives || route.port.link.active_side_sends_first();
        let (id, serial) = self.connections.reserve(endpoint);
        let made = self.provisioner.create_qp(id, (route.rail, role), has_receives)?;
        let connection = self.connections.insert(Connection::new(made, serial, token, revivals));
        let request = connection.message(self.identity, CmKind::Request);
        self.timers.after(connection.next_pause(), Timer::Resend(id));
        let sent = self.provisioner.fabric().connect(&mut connection.handle, &route.port, &request);
        sent.unwrap_or_else(|error| self.fail(id, error.into()));
        Ok(())
    }

    pub(super) fn hear(&mut self, rail: usize, from: Option<F::ReplyTo>, data: &PrivateData) {
        let message = CmMessage::decode(data).ok().filter(|it| self.identity.is_addressed_by(it));
        let role = message.and_then(|message| match message.role {
            RMA_ROLE => Some(Role::Rma { rail: rail as u8 }),
            queue => {
                (usize::from(queue) < self.config.queues.len()).then_some(Role::Messages { queue })
            }
        });
        match (message, role, from) {
            (Some(message), _, from) if message.kind != CmKind::Request => {
                self.hear_answer(from, &message);
            }
            (Some(request), Some(role), Some(from)) => {
                self.hear_request((rail, role), from, &request)
            }
            _ => self.data.lock().context().counters.dropped_handshakes += 1,
        }
    }

    fn hear_request(&mut self, (rail, role): (usize, Role), from: F::ReplyTo, request: &CmMessage) {
        let endpoint = self.data.lock().handle_of(request.from()).id();
        let kind = match self.judge_request((endpoint, role), request) {
            Answer::Reject(kind) => kind,
            Answer::Resend(id) => {
                return self.provisioner.fabric().resend(&mut self.connections[id].handle);
            }
            Answer::Accept(revivals) => {
                let (id, serial) = self.connections.reserve(endpoint);
                match self.provisioner.create_qp(id, (rail, role), request.qp.has_receives) {
                    Ok(made) => {
                        let mut connection = Connection::new(made, serial, 0, revivals);
                        connection.is_for_sending = request.from() != self.identity.name;
                        self.connections.insert(connection);
                        match self.hand_over(id, request) {
                            Some(attributes) => return self.accept(id, from, &attributes),
                            None => CmKind::Full,
                        }
                    }
                    Err(Fault::DeviceLost(_)) => CmKind::Disconnect,
                    Err(fault) if fault.is_lasting() => CmKind::AtLimit,
                    Err(_) => CmKind::Full,
                }
            }
        };
        self.provisioner.fabric().reject(from, &self.identity.rejection(request, kind));
    }

    /// Decides between a request and the queue pair that already has its role, if one does.
    fn judge_request(&mut self, target @ (endpoint, _): Target, request: &CmMessage) -> Answer {
        let (serial, incarnation) = (request.serial.get(), request.incarnation.get());
        let known = self.with_endpoint(endpoint, |it, context| {
            it.recognize(context, incarnation)?;
            Ok((it.revivals(), context.is_closing && !it.is_busy(context)))
        });
        self.review(endpoint);
        let (revivals, is_leaving) = match known {
            Ok(known) => known,
            Err(kind) => return Answer::Reject(kind),
        };
        if let Some(it) = self.connections.of(endpoint).find(|it| it.peer_serial() == serial) {
            return Answer::Resend(it.id);
        }
        if is_leaving {
            return Answer::Reject(CmKind::Closing);
        }
        // A process's request to itself meets its own queue pair, which is the other end.
        let rival = self.connection_for(target).filter(|_| request.from() != self.identity.name);
        let makes_way = match rival.map(|it| (it.id, it.is_unconnected(), it.peer_serial())) {
            None => true,
            Some((id, true, _)) if request.from() < self.identity.name => {
                self.withdraw(id, None);
                true
            }
            Some((id, false, older)) if serial > older => self.supersede(endpoint, id),
            Some(_) => false,
        };
        if makes_way { Answer::Accept(revivals) } else { Answer::Reject(CmKind::Crossed) }
    }

    /// The peer has made a newer queue pair for this one's role, so it has given up or lost this
    /// one. Says whether that did no harm.
    fn supersede(&mut self, endpoint: EndpointId, id: QpId) -> bool {
        // The first frames of the older request may be here already.
        self.data.lock().serve_rail(self.connections[id].rail);
        let was_unused = self.with_endpoint(endpoint, |it, context| {
            let was_unused = it.qp(id).is_some_and(|qp| qp.state() == State::Connecting);
            if was_unused {
                it.close_qp(context, id);
            }
            was_unused
        });
        self.fail(id, Fault::Disconnected);
        self.review(endpoint);
        was_unused
    }

    /// Completes a queue pair from the peer's request or reply, and gives it to its endpoint, unless
    /// that has no use for it.
    fn hand_over(&mut self, id: QpId, peer: &CmMessage) -> Option<QpAttributes> {
        let connection = &mut self.connections[id];
        let (parts, attributes) = connection.agree(self.identity, peer);
        let Connection { info, rail, revivals, .. } = *connection;
        self.with_endpoint(id.endpoint(), |endpoint, context| {
            let qp = Qp::new(parts, (&info, &peer.qp), &context.config, &mut context.rails[rail]);
            endpoint.add_qp(context, qp, peer.kind == CmKind::Reply, revivals);
        });
        (self.state_of(id) == Some(State::Connecting)).then_some(attributes)
    }

    fn accept(&mut self, id: QpId, requester: F::ReplyTo, attributes: &QpAttributes) {
        let (connection, fabric) = (&mut self.connections[id], self.provisioner.fabric());
        let reply = connection.message(self.identity, CmKind::Reply);
        self.timers.after(connection.next_pause(), Timer::Resend(id));
        let sent = fabric.accept(&mut connection.handle, requester, attributes, &reply);
        sent.unwrap_or_else(|error| self.fail(id, error.into()));
    }

    fn establish(&mut self, id: QpId, reply: &CmMessage) {
        let Some(attributes) = self.hand_over(id, reply) else { return };
        let (connection, fabric) = (&mut self.connections[id], self.provisioner.fabric());
        let ready = connection.message(self.identity, CmKind::ReadyToUse);
        match fabric.establish(&mut connection.handle, &attributes, &ready) {
            Ok(()) => self.with_endpoint(id.endpoint(), |it, context| it.open_qp(context, id)),
            Err(error) => self.fail(id, error.into()),
        }
    }

    /// The connection that a step other than a request is about.
    fn find_meant(&mut self, message: &CmMessage) -> Option<QpId> {
        let endpoint = (self.data.lock().find(message.from()))
            .filter(|endpoint| endpoint.incarnation() == Some(message.incarnation.get()))
            .map(|endpoint| endpoint.handle().id())?;
        self.review(endpoint);
        self.connections.of(endpoint).find(|it| it.is_meant_by(message)).map(|it| it.id)
    }

    fn hear_answer(&mut self, from: Option<F::ReplyTo>, message: &CmMessage) {
        let meant = self.find_meant(message);
        let is_partner = |id| self.connections[id].peer_serial() == message.serial.get();
        // There is no state before the reply.
        match (message.kind, meant.map(|id| (id, self.state_of(id), is_partner(id)))) {
            (CmKind::Reply, Some((id, None, _))) => self.establish(id, message),
            (CmKind::Reply, Some((id, Some(State::Open), true))) => {
                self.provisioner.fabric().resend(&mut self.connections[id].handle);
            }
            (CmKind::Reply, _) => {
                let rejection = self.identity.rejection(message, CmKind::Disconnect);
                from.into_iter()
                    .for_each(|from| self.provisioner.fabric().reject(from, &rejection));
            }
            (CmKind::ReadyToUse, Some((id, _, true))) => self.hear_ready_to_use(id),
            (CmKind::Crossed, Some((id, None, _))) => self.withdraw(id, None),
            (CmKind::Full, Some((id, None, _))) => self.fail(id, Fault::PeerFull),
            (CmKind::AtLimit, Some((id, None, _))) => self.fail(id, Fault::PeerAtLimit),
            (CmKind::Closing, Some((id, None, _))) => {
                self.with_endpoint(id.endpoint(), |it, context| it.on_departure(context));
            }
            (CmKind::Disconnect, Some((id, _, true) | (id, None, _))) => {
                self.fail(id, Fault::Disconnected);
            }
            (CmKind::Disconnect, Some((id, Some(State::Connecting), _))) if message.serial == 0 => {
                self.fail(id, Fault::Disconnected);
            }
            _ => {}
        }
    }

    pub(super) fn hear_ready_to_use(&mut self, id: QpId) {
        let Some(&mut Connection { stage: Stage::Connected, rail, .. }) = self.connections.get(id)
        else {
            return;
        };
        self.with_endpoint(id.endpoint(), |endpoint, context| {
            if !context.rails[rail].link().active_side_sends_first() {
                endpoint.open_qp(context, id);
            }
        });
    }

    pub(super) fn resend(&mut self, id: QpId) {
        let Some(&mut Connection { rail, role, .. }) = self.connections.get(id) else { return };
        if self.state_of(id).is_some_and(|state| state != State::Connecting) {
            return;
        }
        let is_wanted = self.with_endpoint(id.endpoint(), |it, _| it.wanted().contains(&role));
        let (timeout, connection) = (self.timeout(), &mut self.connections[id]);
        if (is_wanted && connection.is_for_sending) || connection.waited() <= timeout {
            self.provisioner.fabric().resend(&mut connection.handle);
        } else if self.is_closing {
            self.data.lock().serve_rail(rail);
            if self.state_of(id) == Some(State::Connecting) {
                self.fail(id, Fault::Unanswered);
            }
            return;
        }
        // A reply is never withdrawn: a peer that was stopped will find it, and send at once.
        self.timers.after(connection.next_pause(), Timer::Resend(id));
    }
}

//! The handshake for one queue pair: request, reply, ready to use.
//!
//! Any step may be lost, repeated or late. Each names the queue pairs that it is about by their
//! serials, so a stale one changes nothing. When two requests cross, the lower name's wins. The
//! passive side sends nothing until the active side is known to be ready.

use super::*;
use CmKind::*;

/// The queue pair that accepts a request, with no attributes if it has done so before.
type Admitted = (QpId, Option<QpAttributes>);

impl<F: Fabric, C: Client> ConnectionManager<F, C> {
    pub(super) fn request(&mut self, wish @ (endpoint, role): Wish) -> Result<()> {
        let Needs { wanted, routes, revivals, .. } = self.needs_of(endpoint);
        // The endpoint may have changed its mind, and asked for a review.
        let Some(routes) = routes.filter(|_| wanted.contains(&role)) else { return Ok(()) };
        let Route { rail, port, .. } = *routes.of(role).ok_or(Fault::NoRoute)?;
        let serves = self.data.lock().btl.modex_entry.software_atomics;
        let receives = serves || routes.software_atomics || port.link.active_side_sends_first();
        let id = self.create_qp((wish, rail), receives, revivals)?;
        self.connection(id).0.message.token = routes.token.into();
        self.send_step(id, Request, |fabric, it, step| fabric.connect(it, &port, step));
        Ok(())
    }

    /// Sends a step that is sent again until it is answered.
    fn send_step(
        &mut self,
        id: QpId,
        kind: CmKind,
        send: impl FnOnce(&mut F, &mut F::Connection, &PrivateData) -> DeviceResult,
    ) {
        let (connection, fabric) = self.connection(id);
        let (pause, step) = (connection.next_pause(), connection.step(kind));
        let sent = send(fabric, &mut connection.handle, &step);
        self.timers.after(pause, Timer::Resend(id));
        sent.unwrap_or_else(|error| self.fail(id, error.into()));
    }

    fn send_again(&mut self, id: QpId) {
        let (connection, fabric) = self.connection(id);
        fabric.resend(&mut connection.handle);
    }

    /// Answers with no queue pair of ours.
    fn reject(&mut self, to: F::ReplyTo, step: &CmMessage, kind: CmKind) {
        let rejection = CmMessage { kind, serial: 0.into(), ..self.own.in_answer_to(step) };
        self.fabric.reject(to, &rejection.encode());
    }

    pub(super) fn hear(&mut self, rail: usize, from: Option<F::ReplyTo>, data: &PrivateData) {
        let queues = self.plan.config.queues.len() as u8;
        let has_role = |it: &CmMessage| it.role == RMA_ROLE || it.role < queues;
        match (CmMessage::decode(data).ok().filter(|it| it.is_for(self.own.token.get())), from) {
            (Some(step), from) if step.kind != Request => self.hear_answer(from, &step),
            (Some(request), Some(from)) if has_role(&request) => match self.admit(rail, &request) {
                Ok((id, Some(terms))) => {
                    self.send_step(id, Reply, |f, it, step| f.accept(it, from, &terms, step));
                }
                Ok((id, None)) => self.send_again(id),
                Err(kind) => self.reject(from, &request, kind),
            },
            _ => self.data.lock().btl.counters.dropped_handshakes += 1,
        }
    }

    /// Fails with how to reject the request.
    fn admit(&mut self, rail: usize, request: &CmMessage) -> Result<Admitted, CmKind> {
        let endpoint = self.data.lock().handle_of(request.from()).id;
        let role = match request.role {
            RMA_ROLE => Role::Rma { rail: rail as u8 },
            queue => Role::Messages { queue },
        };
        let known = self.with_endpoint(endpoint, |it, btl| {
            it.recognize(btl, request.incarnation.get())?;
            Ok((it.needs().revivals, btl.is_closing && !it.is_busy(btl)))
        });
        self.review(endpoint);
        let (revivals, is_leaving) = known?;
        let is_partner = |it: &&Connection<F>| it.message.answers == request.serial;
        if let Some(it) = self.connections_of(endpoint).find(is_partner) {
            return Ok((it.id, None));
        }
        // A process's request to itself meets its own queue pair, which is the other end.
        let (wish, peer, own) = ((endpoint, role), request.from(), self.own.from());
        let rival = self.connection_for(wish).filter(|_| peer != own);
        match rival.map(|it| (it.id, it.qp.is_some(), it.message.answers)) {
            _ if is_leaving => return Err(Closing),
            None => {}
            Some((id, true, _)) if peer < own => self.withdraw(id, None),
            Some((id, false, older)) if request.serial > older && self.supersede(id) => {}
            Some(_) => return Err(Crossed),
        }
        match self.create_qp((wish, rail), request.qp.has_receives, revivals) {
            Ok(id) => Ok((id, Some(self.hand_over(id, request).ok_or(Full)?))),
            Err(Fault::DeviceLost(_)) => Err(Disconnect),
            Err(fault) => Err(if fault.is_lasting() { AtLimit } else { Full }),
        }
    }

    /// The peer has made a newer queue pair for this one's role, so it has given up or lost this
    /// one. Says whether that did no harm.
    fn supersede(&mut self, id: QpId) -> bool {
        // The first frames of the older request may be here already.
        self.data.lock().serve(Some(id.rail()));
        let was_unused = self.with_endpoint(id, |it, btl| {
            let was_unused = it.qp(id).is_some_and(|qp| qp.is_connecting());
            was_unused.then(|| it.close_qp(btl, id)).is_some()
        });
        self.fail(id, Fault::Disconnected);
        self.review(id.endpoint());
        was_unused
    }

    /// Completes a queue pair from the peer's request or reply, and gives it to its endpoint, unless
    /// that has no use for it.
    fn hand_over(&mut self, id: QpId, peer: &CmMessage) -> Option<QpAttributes> {
        let (connection, _) = self.connection(id);
        let (made, attributes) = connection.agree(peer);
        let Connection { message, revivals, .. } = *connection;
        self.with_endpoint(id, |endpoint, btl| {
            let qp = Qp::new((id, made), (&message.qp, &peer.qp), &self.plan.config, btl.rail(id));
            endpoint.add_qp(btl, qp, peer.kind == Reply, revivals);
        });
        (self.state_of(id) == Some(State::Connecting)).then_some(attributes)
    }

    fn establish(&mut self, id: QpId, reply: &CmMessage) {
        let Some(attributes) = self.hand_over(id, reply) else { return };
        let (connection, fabric) = self.connection(id);
        let ready = connection.step(ReadyToUse);
        match fabric.establish(&mut connection.handle, &attributes, &ready) {
            Ok(()) => self.with_endpoint(id, |it, btl| it.open_qp(btl, id)),
            Err(error) => self.fail(id, error.into()),
        }
    }

    /// The queue pair that a step other than a request is about, its state, which it has only after
    /// the reply, and whether the step is from its partner.
    fn find_meant(&mut self, step: &CmMessage) -> Option<(QpId, Option<State>, bool)> {
        let endpoint = self.data.lock().handle_of(step.from()).id;
        self.needs_of(endpoint).incarnation.filter(|&known| step.incarnation == known)?;
        self.review(endpoint);
        let meant = self.connections_of(endpoint).find(|it| it.is_meant_by(step))?;
        Some((meant.id, self.state_of(meant.id), meant.message.answers == step.serial))
    }

    fn hear_answer(&mut self, from: Option<F::ReplyTo>, step: &CmMessage) {
        match (step.kind, self.find_meant(step)) {
            (Reply, Some((id, None, _))) => self.establish(id, step),
            (Reply, Some((id, Some(State::Open), true))) => self.send_again(id),
            (Reply, _) => from.into_iter().for_each(|from| self.reject(from, step, Disconnect)),
            (ReadyToUse, Some((id, _, true))) => self.hear_ready_to_use(id),
            (Crossed, Some((id, None, _))) => self.withdraw(id, None),
            (Full, Some((id, None, _))) => self.fail(id, Fault::PeerFull),
            (AtLimit, Some((id, None, _))) => self.fail(id, Fault::PeerAtLimit),
            (Closing, Some((id, None, _))) => self.with_endpoint(id, Endpoint::on_departure),
            (Disconnect, Some((id, _, true) | (id, None, _))) => self.fail(id, Fault::Disconnected),
            (Disconnect, Some((id, Some(State::Connecting), _))) if step.serial == 0 => {
                self.fail(id, Fault::Disconnected);
            }
            _ => {}
        }
    }

    pub(super) fn hear_ready_to_use(&mut self, id: QpId) {
        let link = self.fabric.rails()[id.rail()].port.link;
        if self.connections.contains_key(&id) && !link.active_side_sends_first() {
            self.with_endpoint(id, |endpoint, btl| endpoint.open_qp(btl, id));
        }
    }

    pub(super) fn resend(&mut self, id: QpId) {
        let Some(connection) = self.connections.get(&id) else { return };
        if self.state_of(id).is_some_and(|state| state != State::Connecting) {
            return;
        }
        let is_wanted = self.needs_of(id.endpoint()).wanted.contains(&id.role())
            && self.connection_for((id.endpoint(), id.role())).is_some_and(|it| it.id == id);
        if is_wanted || connection.waited <= self.timeout() {
            self.send_again(id);
        } else if self.backoffs.is_closing {
            self.data.lock().serve(Some(id.rail()));
            if self.state_of(id) == Some(State::Connecting) {
                self.fail(id, Fault::Unanswered);
            }
            return;
        }
        // A reply is never withdrawn: a peer that was stopped will find it, and send at once.
        let pause = self.connection(id).0.next_pause();
        self.timers.after(pause, Timer::Resend(id));
    }
}

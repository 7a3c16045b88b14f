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
        let needs = self.needs_of(endpoint);
        // The endpoint may have changed its mind, and asked for a review. Or it may soon again.
        let Some(routes) = needs.routes.as_ref().filter(|_| needs.wants(role)) else {
            self.timers.after(CROSSED_PAUSE, Timer::Retry(wish));
            return Ok(());
        };
        let route = self.choose_route(wish, &routes.all)?;
        self.send_request(wish, (routes.token, route), needs.revivals)
    }

    pub(super) fn send_request(
        &mut self,
        wish: Wish,
        (token, route): (u64, Route),
        revivals: u32,
    ) -> Result<()> {
        let id = self.create_qp(wish, route.rail, revivals)?;
        self.connection(id).0.message.token = token.into();
        self.backoffs.requests.insert(id);
        self.backoffs.fresh.insert(id);
        self.send_step(id, Request, |fabric, it, step| fabric.connect(it, &route.port, step));
        self.keep_room();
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
        let queues = self.plan.config.queues.len()..MAX_QUEUES;
        let has_role = |it: &CmMessage| {
            !queues.contains(&it.role.into()) && it.role <= Role::Failback.encode()
        };
        match (CmMessage::decode(data).ok().filter(|it| it.is_for(self.own.token.get())), from) {
            (Some(step), from) if step.kind != Request => self.hear_answer(from, &step),
            (Some(request), Some(from)) if has_role(&request) => match self.admit(rail, &request) {
                Ok((id, Some(attributes))) => {
                    self.send_step(id, Reply, |f, it, step| f.accept(it, from, &attributes, step));
                    self.keep_room();
                }
                Ok((id, None)) => self.send_again(id),
                Err(kind) => self.reject(from, &request, kind),
            },
            _ => self.data.lock().btl().counters().dropped_handshakes += 1,
        }
    }

    /// Fails with how to reject the request.
    fn admit(&mut self, rail: usize, request: &CmMessage) -> Result<Admitted, CmKind> {
        let (endpoint, role) =
            (self.data.lock().handle_of(request.from()).id, Role::decode(request.role));
        // The requester then tries its other routes.
        self.data.lock().btl().check_not_lost(rail).map_err(|_| AtLimit)?;
        if role == Role::Failback {
            return Err(Reachable);
        }
        let recognize = |it: &mut Endpoint<F, C>, btl: &mut Btl<F, C>| {
            it.recognize(btl, request.incarnation.get())?;
            Ok((it.needs().revivals, it.rejection_while_closing(btl, role)))
        };
        let known = self.with_endpoint(endpoint, recognize);
        self.review(endpoint);
        let (revivals, rejection) = known?;
        let is_partner = |it: &&Connection<F>| it.message.answers == request.serial;
        if let Some(it) = self.connections_of(endpoint).find(is_partner) {
            return Ok((it.id, None));
        }
        // A process's request to itself meets its own queue pair, which is the other end.
        let (wish, peer, own) = ((endpoint, role), request.from(), self.own.from());
        let is_rival =
            |it: &&Connection<F>| it.id.role() == role && it.is_own_passive_end == (peer == own);
        let rival = self.connections_of(endpoint).find(is_rival);
        match rival.map(|it| (it.id, it.qp.is_some(), it.message.answers)) {
            _ if let Some(kind) = rejection => return Err(kind),
            _ if peer != own && self.avoids(wish, rail) => return Err(Full),
            None => {}
            Some((id, true, _)) if peer < own => self.withdraw(id, Ok(CROSSED_PAUSE)),
            Some((id, true, _)) => return Err(self.follow(id, rail)),
            Some((id, false, older)) if request.serial > older => {
                self.supersede(id);
                self.with_endpoint(endpoint, recognize)?;
            }
            Some(_) => return Err(Crossed),
        }
        self.find_room_to_accept().then_some(()).ok_or(Evicting)?;
        let id = self
            .create_qp(wish, rail, revivals)
            .map_err(|it| if it.is_lasting() { AtLimit } else { Full })?;
        self.connection(id).0.is_own_passive_end = peer == own;
        Ok((id, Some(self.hand_over(id, request).ok_or(Full)?)))
    }

    /// This process's request has won, but only the loser's route is known to work.
    fn follow(&mut self, id: QpId, rail: usize) -> CmKind {
        if rail != id.rail() && !self.backoffs.fresh.contains(&id) {
            self.withdraw(id, Ok(Duration::ZERO));
            self.take_route_on((id.endpoint(), id.role()), rail);
        }
        Crossed
    }

    /// The peer has made a newer queue pair for this one's role, so it has given up or lost this one,
    /// which must stop before the request is answered.
    fn supersede(&mut self, id: QpId) {
        self.fail(id, Fault::Disconnected);
        self.review(id.endpoint());
    }

    /// Completes a queue pair from the peer's request or reply, and gives it to its endpoint, unless
    /// that has no use for it.
    fn hand_over(&mut self, id: QpId, peer: &CmMessage) -> Option<QpAttributes> {
        self.backoffs.end_request(id);
        let (connection, _) = self.connection(id);
        let (made, attributes) = connection.agree(peer);
        let Connection { message, revivals, .. } = *connection;
        self.with_endpoint(id, |endpoint, btl| {
            let qp = Qp::new((id, made), (&message.qp, peer), &self.plan.config, btl.rail(id));
            endpoint.add_qp(btl, qp, revivals);
        });
        (self.state_of(id) == Some(State::Connecting)).then_some(attributes)
    }

    fn establish(&mut self, id: QpId, reply: &CmMessage) {
        let Some(attributes) = self.hand_over(id, reply) else { return };
        let (connection, fabric) = self.connection(id);
        let ready = connection.step(ReadyToUse);
        match fabric.establish(&mut connection.handle, &attributes, &ready) {
            Ok(()) => self.with_endpoint(id, |it, btl| it.on_ready(btl, id)),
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
            (Reply, Some((id, None, _))) if id.role() != Role::Failback => self.establish(id, step),
            (Reply, Some((id, Some(State::Open), true))) => self.send_again(id),
            (Reply, _) => from.into_iter().for_each(|from| self.reject(from, step, Disconnect)),
            (ReadyToUse, Some((id, _, true))) => self.hear_ready_to_use(id),
            (Crossed, Some((id, None, _))) => self.withdraw(id, Ok(CROSSED_PAUSE)),
            (Reachable, Some((id, None, _))) if id.role() == Role::Failback => {
                self.remove_request(id, None);
                self.end_test((id.endpoint(), id.rail()), true);
            }
            (Evicting, Some((id, None, _))) => self.fail(id, Fault::PeerEvicting),
            (Full, Some((id, None, _))) => self.fail(id, Fault::PeerFull),
            (AtLimit, Some((id, None, _))) => self.fail(id, Fault::PeerAtLimit),
            (Closing, Some((id, None, _))) => self.with_endpoint(id, Endpoint::on_departure),
            (Disconnect, Some((id, None, _))) if step.serial == 0 => self.fail(id, Fault::GivenUp),
            (Disconnect, Some((id, _, true) | (id, None, _))) => {
                // It has had our reply, so it may have sent frames.
                if step.answers != 0 {
                    self.hear_ready_to_use(id);
                }
                self.fail(id, Fault::Disconnected);
            }
            (Disconnect, Some((id, Some(State::Connecting), _))) if step.serial == 0 => {
                self.fail(id, Fault::Disconnected);
            }
            _ => {}
        }
    }

    pub(super) fn hear_ready_to_use(&mut self, id: QpId) {
        let link = self.fabric.rails()[id.rail()].port.link;
        if self.connections.contains_key(&id) && !link.active_side_sends_first() {
            self.with_endpoint(id, |endpoint, btl| endpoint.on_ready(btl, id));
        }
    }

    pub(super) fn resend(&mut self, id: QpId) {
        let Some(&Connection { waited, .. }) = self.connections.get(&id) else { return };
        if self.state_of(id) == Some(State::Connecting) {
            // On iWARP only its first frame opens it, and the application may be computing.
            self.data.lock().serve(Some(id.rail()));
        }
        let (wish, state) = ((id.endpoint(), id.role()), self.state_of(id));
        self.backoffs.fresh.remove(&id);
        if state.is_some_and(|state| state != State::Connecting) {
            return;
        }
        self.with_endpoint(id, Endpoint::report_recovery);
        let is_wanted = self.needs_of(id.endpoint()).wants(id.role())
            && self.connection_for(wish).is_some_and(|it| it.id == id);
        let may_end = state.is_none() || self.data.lock().btl().may_drop_reply(id);
        let is_failed_test = id.role() == Role::Failback && waited > FIRST_ATTEMPT_TIME;
        let is_in_the_way = !may_end && waited > self.timeout() && self.is_crowded();
        if is_failed_test
            || is_in_the_way
            || (is_wanted && may_end && self.is_overdue(wish, waited))
        {
            return self.fail(id, Fault::Unanswered);
        } else if is_wanted || waited <= self.timeout() {
            self.send_again(id);
        } else if self.backoffs.is_closing {
            return state.into_iter().for_each(|_| self.fail(id, Fault::Unanswered));
        }
        // A reply that blocks nothing is not withdrawn: a peer that was stopped will find it, and send at once.
        let pause = self.connection(id).0.next_pause();
        self.timers.after(pause, Timer::Resend(id));
    }
}

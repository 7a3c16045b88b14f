//! How an endpoint's connections end, in good order or not.
//!
//! A finalizing process makes sure that its messages have arrived, and then ends each message queue
//! pair with a disconnect message. One that breaks without that gets a successor, and if none can be
//! had the peer has failed. An idle RMA queue pair is simply made again when it is next needed.

use super::*;

impl<F: Fabric, C: Client> Endpoint<F, C> {
    /// From now on, losing the peer is no error. Accepted sends still go.
    pub fn release(&mut self) {
        self.is_released = true;
    }

    /// Decides what a queue pair's fault means. Call it after reading all that arrived before the
    /// fault, such as a disconnect message.
    pub fn on_broken(&mut self, btl: &mut Btl<F, C>, id: QpId) {
        let Some(qp) = self.qps.get_live(id) else { return };
        let fault = qp.fault().expect("a broken queue pair has a fault").clone();
        let recovers = btl.config().recovery_timeout.is_some();
        // When a disconnection is lost, a later request finds nobody there.
        let is_harmless = fault.is_disconnection()
            || matches!(fault, Fault::Restarted | Fault::Completion(Status::RetriesExceeded))
            || (recovers && fault.is_recoverable());
        // A lost rail may have acknowledged the peer's messages, and taken them with it.
        let may_have_lost = !id.is_rma() && btl.rail(id).check_not_lost().is_err();
        let (is_connecting, has_said_disconnect) = (qp.is_connecting(), qp.has_said_disconnect());
        // An eviction is announced behind a read, if there is a frame for that to prove.
        let has_read_count = !qp.has_read(Purpose::Count);
        let is_evicted = matches!(qp.eviction(), Some((Eviction::Announced(_), _)));
        // The peer may be using it, and only a successor tells it soon that this port is out.
        let is_of_the_port = matches!(fault, Fault::PortDown | Fault::DeviceLost(_));
        let is_unused = id.is_rma() && self.is_idle(btl, id) && !is_of_the_port;
        if !fault.is_disconnection() && !is_evicted {
            self.suspect(id.rail(), true);
        }
        if self.health == Health::Departed && may_have_lost {
            self.fail(btl, fault, id.rail());
        } else if self.health == Health::Departed {
            self.close_qp(btl, id);
            self.on_departure(btl);
        } else if is_connecting && !may_have_lost {
            // The connection manager tries again, or the peer does.
            self.close_qp(btl, id);
        } else if has_said_disconnect || (is_evicted && is_harmless) {
            let has_arrived = has_said_disconnect || has_read_count;
            self.interrupt(btl, id, Ending::Planned { has_arrived })
        } else if is_harmless && (self.is_own_passive_end(btl, id) || is_unused) {
            self.interrupt(btl, id, Ending::Planned { has_arrived: false });
        } else if self.can_recover(btl, id, &fault) {
            self.interrupt(btl, id, Ending::Broken(fault));
        } else {
            self.fail(btl, fault, id.rail());
        }
    }

    /// Whether no put, get or atomic of this process's needs an RMA queue pair.
    pub(super) fn is_idle(&mut self, btl: &mut Btl<F, C>, id: QpId) -> bool {
        let has_work =
            self.rma.has_work_in(id.role()) || btl.slots().in_flight().any(|it| it == id);
        !has_work || self.is_own_passive_end(btl, id)
    }

    /// The peer has finalized. Nobody will read its backlog, but its other queue pairs may still
    /// bring messages before their own disconnect messages.
    pub fn on_departure(&mut self, btl: &mut Btl<F, C>) {
        if self.health == Health::Failed || self.unfinished_rma(btl) > 0 {
            return self.fail(btl, Fault::Departed, 0);
        }
        // One queue's disconnect message says nothing of what another has lost.
        if let Some(role) = self.role_on_a_lost_rail(btl) {
            return self.on_unreachable(btl, role, Fault::Departed);
        }
        if self.has_work(btl) {
            btl.note_loss(self.name, Fault::Departed);
        }
        self.health = Health::Departed;
        self.abandon(btl, Outcome::Done, |qp| !qp.id().is_rma());
    }

    /// Reports the peer's end, once, and gives back all the work that it had.
    pub fn fail(&mut self, btl: &mut Btl<F, C>, fault: Fault, rail: usize) {
        let had_work = self.has_work(btl);
        self.lose(btl, (fault, rail), had_work, None);
    }

    pub(super) fn lose(
        &mut self,
        btl: &mut Btl<F, C>,
        (fault, rail): (Fault, usize),
        had_work: bool,
        recovery: Option<(Duration, Fault)>,
    ) {
        if self.health == Health::Failed {
            return;
        }
        let is_loss = had_work || (self.health == Health::Alive && !self.has_all_arrived(btl));
        if !self.is_released && !btl.is_closing() {
            let (id, peer, ever_connected) = (self.id, self.name, self.was_ever_connected);
            let remote = self.routes.as_ref().and_then(|routes| Some(routes.on_rail(rail)?.port));
            let loss = is_loss.then(|| Loss { peer, fault: fault.clone() });
            let failure =
                Failure { id, peer, fault, rail, remote, recovery, ever_connected, had_work, loss };
            btl.report(Report::Failure(Box::new(failure)));
        } else if is_loss {
            btl.note_loss(self.name, fault);
        }
        self.health = Health::Failed;
        self.abandon(btl, Outcome::Unreachable, |_| false);
    }

    pub fn abandon(&mut self, btl: &mut Btl<F, C>, outcome: Outcome, keep: fn(&Qp<F>) -> bool) {
        self.qps.live_ids(|qp| !keep(qp)).into_iter().for_each(|id| self.close_qp(btl, id));
        self.qps.live().for_each(|qp| qp.stop_serving(btl.rail(qp.id())));
        self.wanted.clone().into_iter().for_each(|role| self.stop_wanting(btl, role));
        self.stream.abandon(btl, outcome);
        self.rma.abandon();
        self.abandon_recovery();
        (self.routes, self.is_resolved) = (None, self.health == Health::Failed);
        self.report_abandoned(btl);
        self.schedule(btl);
    }

    /// Has a queue pair stopped. What it has received is still delivered.
    pub fn close_qp(&mut self, btl: &mut Btl<F, C>, id: QpId) {
        self.take_records(btl, id);
        self.qps.leave_role(id);
        let Some(qp) = self.qps.get_live(id) else { return };
        qp.enter(btl.rail(id), State::Closing(qp.state() == State::Open));
        self.rma.take_slots(btl, id);
        self.target.take_if(|target| target.id == id);
        btl.rings().close(id);
        btl.add_task(Task::Review(self.id));
    }

    /// The device has stopped a queue pair that was closing.
    pub fn on_stopped(&mut self, btl: &mut Btl<F, C>, id: QpId) {
        let qp = self.qps.get(id).expect("it is closing");
        let was_open = qp.state() == State::Closing(true);
        qp.enter(btl.rail(id), State::Stopped);
        self.inherit(btl, id, was_open);
        btl.remove_connection();
        self.report_abandoned(btl);
        self.unblock(btl);
    }

    fn report_abandoned(&mut self, btl: &mut Btl<F, C>) {
        if !self.qps.iter().any(|qp| matches!(qp.state(), State::Closing(_))) {
            self.rma.report_abandoned(btl);
        }
    }

    pub fn remove_qp(&mut self, id: QpId) -> Option<Qp<F>> {
        self.qps.remove(id)
    }

    fn has_all_arrived(&mut self, btl: &mut Btl<F, C>) -> bool {
        self.qps.take_back_budgets(btl.rails());
        let doubt = if self.has_last_reads { Qp::has_ordering_read } else { Qp::may_owe_messages };
        self.qps.live_ids(doubt).is_empty() && !self.may_have_lost_frames()
    }

    /// Takes the next step of finalizing. Ordering reads come first: the disconnect message cannot
    /// serve as one, since the peer's answer to it may overtake its completion.
    pub(super) fn continue_closing(&mut self, btl: &mut Btl<F, C>) {
        // Nothing can read a modex entry now, and a count no longer frees anything.
        for role in self.wanted.clone() {
            if self.routes.is_none() || (self.lacks_only_count(role) && !self.has_work(btl)) {
                self.stop_wanting(btl, role);
            }
        }
        if self.is_busy(btl) {
            return;
        }
        if self.health == Health::Alive && !mem::replace(&mut self.has_last_reads, true) {
            self.qps.take_back_budgets(btl.rails());
            for id in self.qps.live_ids(Qp::may_owe_messages) {
                self.with_qp(btl, id, |qp, _| qp.queue(Pending::Read(Purpose::OrderingRead)));
            }
        }
        if self.health == Health::Alive && !self.has_all_arrived(btl) {
            return;
        }
        for id in self.qps.live_ids(|qp| qp.can_send() && !qp.has_said_disconnect()) {
            let qp = self.qps.get(id).expect("it is live");
            if !id.is_rma() && qp.eviction().is_none() {
                self.has_said_disconnect = true;
                self.with_qp(btl, id, |qp, _| qp.queue_disconnect());
            } else if id.is_rma() && qp.pending() == 0 {
                self.close_qp(btl, id);
            }
        }
    }
}

//! How an endpoint's connections end, in good order or not.
//!
//! A finalizing process makes sure that its messages have arrived, and then ends each message queue
//! pair with a disconnect message. One that breaks without that is a failure, unless it is an idle
//! RMA queue pair, which is simply made again when it is next needed.

use super::*;

impl<F: Fabric, C: Client> Endpoint<F, C> {
    /// From now on, losing the peer is no error. Accepted sends still go.
    pub fn release(&mut self) {
        self.is_released = true;
    }

    /// Decides what a queue pair's fault means. Call it after reading all that arrived before the
    /// fault, such as a disconnect message.
    pub fn on_broken(&mut self, btl: &mut Btl<F, C>, id: QpId) {
        use Status::{Flushed, RetriesExceeded};
        let Some(qp) = self.qps.get_live(id) else { return };
        let fault = qp.fault().expect("a broken queue pair has a fault").clone();
        // When a disconnection is lost, a later request finds nobody there.
        let is_orderly =
            matches!(fault, Fault::Disconnected | Fault::Completion(Flushed | RetriesExceeded));
        let is_idle = !self.rma.depends_on(qp) && btl.slots.in_flight().all(|it| it.0 != id);
        // A lost rail may have taken the completions of the peer's first messages with it.
        let may_have_lost = !id.is_rma() && btl.rail(id).check_not_lost().is_err();
        if self.health == Health::Departed {
            self.close_qp(btl, id);
            self.on_departure(btl);
        } else if qp.has_said_disconnect() || (qp.is_connecting() && !may_have_lost) {
            // The first is the peer's answer. After the second the connection manager tries again.
            self.close_qp(btl, id);
        } else if id.is_rma() && is_orderly && is_idle {
            self.close_qp(btl, id);
            // A peer with only RMA queue pairs finalizes without a word. If it starts again, its
            // new modex entry must be read.
            if self.qps.live().next().is_none() && !self.is_busy(btl) {
                self.abandon(btl, Outcome::Done, |_| false);
            }
        } else {
            self.fail(btl, fault, id.rail());
        }
    }

    /// The peer has finalized. Nobody will read its backlog, but its other queue pairs may still
    /// bring messages before their own disconnect messages.
    pub fn on_departure(&mut self, btl: &mut Btl<F, C>) {
        if self.health == Health::Failed || self.unfinished_rma(btl) > 0 {
            return self.fail(btl, Fault::Departed, 0);
        }
        if self.has_work(btl) {
            self.note_loss(btl, Fault::Departed);
        }
        self.health = Health::Departed;
        self.abandon(btl, Outcome::Done, |qp| !qp.id().is_rma());
    }

    /// Reports the peer's end, once, and gives back all the work that it had.
    pub fn fail(&mut self, btl: &mut Btl<F, C>, fault: Fault, rail: usize) {
        let had_work = self.has_work(btl);
        self.lose(btl, fault, rail, had_work);
    }

    pub(super) fn lose(&mut self, btl: &mut Btl<F, C>, fault: Fault, rail: usize, had_work: bool) {
        if self.health == Health::Failed {
            return;
        }
        let is_loss = had_work || (self.health == Health::Alive && !self.has_all_arrived(btl));
        if !self.is_released && !btl.is_closing {
            let (id, peer, ever_connected) = (self.id, self.name, self.was_ever_connected);
            let remote = self.routes.as_ref().and_then(|routes| Some(routes.on_rail(rail)?.port));
            let loss = is_loss.then(|| Loss { peer, fault: fault.clone() });
            let failure = Failure { id, peer, fault, rail, remote, ever_connected, had_work, loss };
            btl.reports.push_back(Report::Failure(Box::new(failure)));
        } else if is_loss {
            self.note_loss(btl, fault);
        }
        self.health = Health::Failed;
        self.abandon(btl, Outcome::Unreachable, |_| false);
    }

    fn note_loss(&self, btl: &mut Btl<F, C>, fault: Fault) {
        btl.losses.push(Loss { peer: self.name, fault });
        btl.wake_helper();
    }

    pub fn abandon(&mut self, btl: &mut Btl<F, C>, outcome: Outcome, keep: fn(&Qp<F>) -> bool) {
        self.qps.live_ids(|qp| !keep(qp)).into_iter().for_each(|id| self.close_qp(btl, id));
        self.qps.take_back_budgets(&mut btl.rails);
        self.wanted.clone().into_iter().for_each(|role| self.stop_wanting(btl, role));
        self.stream.abandon(btl, outcome);
        self.rma.abandon_queued();
        (self.routes, self.is_resolved) = (None, self.health == Health::Failed);
        self.report_abandoned(btl);
        self.schedule(btl);
    }

    /// Has a queue pair stopped. What it has received is still delivered.
    pub fn close_qp(&mut self, btl: &mut Btl<F, C>, id: QpId) {
        self.take_records(btl, id);
        let mut live = self.qps.0.iter_mut().filter(|(_, qp)| qp.is_live());
        let Some((role, qp)) = live.find(|(_, qp)| qp.id() == id) else { return };
        *role = None;
        qp.enter(btl.rail(id), State::Closing(qp.state() == State::Open));
        self.rma.abandon_posted(btl, qp);
        self.target.take_if(|target| target.id == id);
        btl.rings.close(id);
        btl.add_task(Task::Review(self.id));
    }

    /// The device has stopped a queue pair that was closing.
    pub fn on_stopped(&mut self, btl: &mut Btl<F, C>, id: QpId) {
        self.qps.get(id).expect("it is closing").enter(btl.rail(id), State::Stopped);
        btl.connections -= 1;
        self.report_abandoned(btl);
        self.unblock(btl);
    }

    fn report_abandoned(&mut self, btl: &mut Btl<F, C>) {
        if !self.qps.iter().any(|qp| matches!(qp.state(), State::Closing(_))) {
            self.rma.report_abandoned(btl);
        }
    }

    pub fn remove_qp(&mut self, id: QpId) -> Option<Qp<F>> {
        Some(self.qps.0.extract_if(.., |(_, qp)| qp.id() == id).next()?.1)
    }

    fn has_all_arrived(&mut self, btl: &mut Btl<F, C>) -> bool {
        self.qps.take_back_budgets(&mut btl.rails);
        let doubt = if self.has_last_reads { Qp::has_ordering_read } else { Qp::may_owe_messages };
        self.qps.live_ids(doubt).is_empty()
    }

    /// Takes the next step of finalizing. Ordering reads come first: the disconnect message cannot
    /// serve as one, since the peer's answer to it may overtake its completion.
    pub(super) fn continue_closing(&mut self, btl: &mut Btl<F, C>) {
        if self.is_busy(btl) {
            return;
        }
        if self.health == Health::Alive && !mem::replace(&mut self.has_last_reads, true) {
            self.qps.take_back_budgets(&mut btl.rails);
            for id in self.qps.live_ids(Qp::may_owe_messages) {
                self.with_qp(btl, id, |qp, _| qp.queue(Pending::Read(Purpose::OrderingRead)));
            }
        }
        if self.health == Health::Alive && !self.has_all_arrived(btl) {
            return;
        }
        for id in self.qps.live_ids(|qp| qp.can_send() && !qp.has_said_disconnect()) {
            if !id.is_rma() {
                self.with_qp(btl, id, |qp, _| qp.queue_disconnect());
            } else if self.qps.get(id).is_some_and(|qp| qp.pending() == 0) {
                self.close_qp(btl, id);
            }
        }
    }
}

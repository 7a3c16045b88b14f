//! How an endpoint gets its connections, and how they end, in good order or not.
//!
//! A finalizing process makes sure that its messages have arrived, and then ends each message queue
//! pair with a disconnect message. One that breaks without that is a failure, unless it is an idle
//! RMA queue pair, which is simply made again when it is next needed.

use std::time::Duration;

use super::Endpoint;
use super::context::{Client, Context, Outcome, Report, Task};
use super::routes::Routes;
use crate::protocol::fabric::Fabric;
use crate::protocol::fault::{Failure, Fault, Loss, Status};
use crate::protocol::ids::QpId;
use crate::protocol::qp::{Qp, Role, State};
use crate::protocol::wire::frame::Control;
use crate::protocol::wire::handshake::CmKind;
use crate::protocol::wire::modex::ModexEntry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Alive,
    /// It has finalized. It may come back with a new token, as MPI Sessions allows.
    Departed,
    Failed,
}

/// Who the peer is.
impl<F: Fabric, C: Client> Endpoint<F, C> {
    pub fn routes(&self) -> Option<&Routes> {
        self.routes.as_ref()
    }

    pub fn incarnation(&self) -> Option<u32> {
        self.incarnation
    }

    pub fn revivals(&self) -> u32 {
        self.revivals
    }

    pub fn has_failed(&self) -> bool {
        self.health == Health::Failed
    }

    pub fn is_resolved(&self) -> bool {
        self.is_resolved
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.routes.is_some() || self.qps.live().next().is_some()
    }

    /// Gives the endpoint its modex entry, or the reason why there is none, which fails it.
    pub fn resolve(&mut self, context: &mut Context<F, C>, entry: Result<ModexEntry, Fault>) {
        if !self.is_resolved
            && let Err(fault) = entry.and_then(|entry| self.read_entry(context, &entry))
        {
            // An entry is read only for work that is about to be queued.
            self.lose(context, fault, 0, true);
        }
    }

    fn read_entry(&mut self, context: &mut Context<F, C>, entry: &ModexEntry) -> Result<(), Fault> {
        let incarnation = entry.token as u32;
        if self.health == Health::Departed {
            if self.incarnation == Some(incarnation) {
                return Err(Fault::Departed);
            }
            self.revive(context, incarnation);
        }
        let routes = Routes::new(context, self.handle.name, entry)?;
        if !self.is_in_use() {
            self.incarnation = Some(incarnation);
        }
        self.rma.reroute(&routes);
        (self.routes, self.is_resolved, self.target) = (Some(routes), true, None);
        Ok(())
    }

    fn has_older_entry(&self, entry: &ModexEntry) -> bool {
        self.routes.as_ref().is_some_and(|routes| routes.token() != entry.token)
    }

    /// Breaks the connections to a process that `entry` shows to have started again. Their
    /// disconnections were lost, or have yet to be read.
    pub fn break_outdated(&mut self, context: &mut Context<F, C>, entry: &ModexEntry) {
        if self.has_older_entry(entry) && self.incarnation != Some(entry.token as u32) {
            for qp in self.qps.iter_mut() {
                qp.fail(&mut context.rails[qp.rail()], Fault::Disconnected);
            }
        }
    }

    /// A lost peer gets another chance if it was released or has started again.
    pub fn add_again(
        &mut self,
        context: &mut Context<F, C>,
        entry: &ModexEntry,
    ) -> Result<(), Fault> {
        let was_released = std::mem::take(&mut self.is_released);
        let starts_afresh = match self.health {
            Health::Alive => self.has_older_entry(entry),
            Health::Departed => false,
            Health::Failed => was_released || self.incarnation != Some(entry.token as u32),
        };
        if starts_afresh {
            self.revive(context, entry.token as u32);
        }
        if starts_afresh && self.is_in_use() { self.read_entry(context, entry) } else { Ok(()) }
    }

    /// From now on, losing the peer is no error. Accepted sends still go.
    pub fn release(&mut self) {
        self.is_released = true;
    }

    /// Checks a request against what is known of the process that made it, or says how to reject it.
    pub fn recognize(
        &mut self,
        context: &mut Context<F, C>,
        incarnation: u32,
    ) -> Result<(), CmKind> {
        if *self.incarnation.get_or_insert(incarnation) == incarnation {
            return if self.health == Health::Alive { Ok(()) } else { Err(CmKind::Disconnect) };
        }
        // The old transport's last messages come first.
        if let Some(qp) = self.qps.iter_mut().find(|qp| qp.is_live()) {
            qp.fail(&mut context.rails[qp.rail()], Fault::Disconnected);
            return Err(CmKind::Crossed);
        }
        self.revive(context, incarnation);
        Ok(())
    }

    fn revive(&mut self, context: &mut Context<F, C>, incarnation: u32) {
        if self.health == Health::Departed {
            self.abandon(context, Outcome::Done, |_| false);
        }
        (self.health, self.incarnation) = (Health::Alive, Some(incarnation));
        (self.revivals, self.is_resolved, self.has_last_reads) = (self.revivals + 1, false, false);
        self.target = None;
        // Requests with the old token will never be answered, and would win against the peer's.
        self.ask_for_review(context);
    }
}

/// Connecting.
impl<F: Fabric, C: Client> Endpoint<F, C> {
    pub fn wanted(&self) -> &[Role] {
        &self.wanted
    }

    pub fn is_busy(&self, context: &Context<F, C>) -> bool {
        self.has_work(context) || !self.wanted.is_empty()
    }

    fn ask_for_review(&self, context: &mut Context<F, C>) {
        context.tasks.push(Task::Review(self.handle.id));
    }

    pub(super) fn want(&mut self, context: &mut Context<F, C>, role: Role) {
        let is_broken = self.qps.in_role(role).is_some_and(|qp| qp.sender().fault().is_some());
        if self.health == Health::Alive && !is_broken && !self.wanted.contains(&role) {
            debug_assert!(self.routes.is_some());
            self.wanted.push(role);
            context.connections += 1;
            self.ask_for_review(context);
        }
    }

    fn stop_wanting(&mut self, context: &mut Context<F, C>, is_chosen: impl Fn(&Role) -> bool) {
        let count = self.wanted.extract_if(.., |role| is_chosen(role)).count();
        if count > 0 {
            context.connections -= count;
            self.ask_for_review(context);
        }
    }

    /// Takes a queue pair whose handshake began after `revivals`. It is closed at once if the peer
    /// that it was made for has gone meanwhile.
    pub fn add_qp(
        &mut self,
        context: &mut Context<F, C>,
        mut qp: Qp<F>,
        active: bool,
        revivals: u32,
    ) {
        let id = qp.id();
        if active && context.rails[qp.rail()].link().active_side_sends_first() {
            qp.queue_control(Control::ReadyToReceive);
        }
        if let Err(fault) = context.rails[qp.rail()].check_not_lost() {
            qp.fail(&mut context.rails[qp.rail()], fault);
        }
        self.qps.add(qp, active || self.handle.name != context.name);
        context.connections += 1;
        if (self.health, self.revivals) != (Health::Alive, revivals) {
            self.close_qp(context, id);
        }
    }

    /// The other end is known to be ready.
    pub fn open_qp(&mut self, context: &mut Context<F, C>, id: QpId) {
        let Some(qp) = self.qps.get(id).filter(|qp| qp.state() == State::Connecting) else {
            return;
        };
        qp.open();
        let role = qp.role();
        context.counters.connections += 1;
        self.was_ever_connected = true;
        if let Some(qp) = self.qps.in_role(role).filter(|qp| qp.id() == id) {
            if let (Role::FIRST, true, Some(it)) = (role, qp.can_send(), self.handle.fast_path()) {
                qp.sender_mut().serve(it.clone());
            }
            self.stop_wanting(context, |&other| other == role);
        }
        self.schedule(context);
    }

    /// An open queue pair on the rail that `role` takes.
    pub fn open_qp_beside(&self, role: Role) -> Option<QpId> {
        let rail = self.routes.as_ref()?.of(role)?.rail;
        self.qps.iter().find(|qp| qp.rail() == rail && qp.can_send()).map(Qp::id)
    }

    /// No connection can be made in this role.
    pub fn on_unreachable(&mut self, context: &mut Context<F, C>, role: Role, fault: Fault) {
        let Some(routes) = self.routes.as_mut().filter(|_| self.wanted.contains(&role)) else {
            return;
        };
        let Some(index) = routes.extra(role) else {
            let rail = routes.of(role).map_or(0, |route| route.rail);
            return self.fail(context, fault, rail);
        };
        // Addresses can promise a path that is not there, and then the first route takes over.
        routes.remove_extra(index);
        self.rma.reroute(routes);
        if let Some(id) = self.qps.in_role(role).map(|qp| qp.id()) {
            self.close_qp(context, id);
        }
        self.stop_wanting(context, |&other| other == role);
        self.schedule(context);
    }

    /// Tests the queue pairs that have been silent for `interval`.
    pub fn keep_alive(&mut self, context: &mut Context<F, C>, interval: Duration) {
        // A keepalive waits behind its queue pair's transfers, so one for messages tells sooner. But
        // that may be waiting for a CQE.
        let can_tell = |qp: &Qp<F>| qp.role().is_messages() && qp.can_send() && !qp.has_keepalive();
        let is_unwatched = self.is_busy(context) && !self.qps.iter().any(can_tell);
        let needs_test = |qp: &Qp<F>| {
            let has_work = qp.is_owed_a_completion() || self.rma.awaits_reply_on(qp.id());
            let may_hang = has_work && context.rails[qp.rail()].link().has_no_retry_limit();
            qp.role().is_messages() || context.is_closing || may_hang || is_unwatched
        };
        for id in self.qps.live_ids(|qp| qp.can_send() && needs_test(qp)) {
            self.keep_qp_alive(context, id, interval);
        }
    }

    pub fn keep_qp_alive(&mut self, context: &mut Context<F, C>, id: QpId, interval: Duration) {
        let config = &context.config;
        let timeout =
            if context.is_closing { config.close_timeout } else { config.connect_timeout };
        self.with_qp(context, id, |qp, context| {
            qp.keep_alive(&mut context.rails[qp.rail()], interval, timeout);
        });
    }
}

/// Ending.
impl<F: Fabric, C: Client> Endpoint<F, C> {
    /// Decides what a queue pair's fault means. Call it after reading all that arrived before the
    /// fault, such as a disconnect message.
    pub fn on_broken(&mut self, context: &mut Context<F, C>, id: QpId) {
        let Some(qp) = self.qps.get_live(id) else { return };
        let fault = qp.sender().fault().expect("a broken queue pair has a fault").clone();
        // When a disconnection is lost, a later request finds nobody there.
        let is_orderly = matches!(
            fault,
            Fault::Disconnected | Fault::Completion(Status::Flushed | Status::RetriesExceeded)
        );
        // A lost rail may have taken the completions of the peer's first messages with it.
        let may_have_lost =
            qp.role().is_messages() && context.rails[qp.rail()].check_not_lost().is_err();
        let is_unused = qp.state() == State::Connecting && !may_have_lost;
        if self.health == Health::Departed {
            self.close_qp(context, id);
            self.on_departure(context);
        } else if qp.has_said_disconnect() || is_unused {
            // The first is the peer's answer. After the second the connection manager tries again.
            self.close_qp(context, id);
        } else if !qp.role().is_messages()
            && is_orderly
            && !self.rma.depends_on(qp)
            && context.slots.qps().all(|other| other != id)
        {
            self.close_qp(context, id);
            // A peer with only RMA queue pairs finalizes without a word. If it starts again, its
            // new modex entry must be read.
            if self.qps.live().next().is_none() && !self.is_busy(context) {
                self.abandon(context, Outcome::Done, |_| false);
            }
        } else {
            let rail = qp.rail();
            self.fail(context, fault, rail);
        }
    }

    /// The peer has finalized. Nobody will read its backlog, but its other queue pairs may still
    /// bring messages before their own disconnect messages.
    pub fn on_departure(&mut self, context: &mut Context<F, C>) {
        if self.health == Health::Failed {
            return;
        }
        if self.unfinished_rma(context) > 0 {
            return self.fail(context, Fault::Departed, 0);
        }
        if self.has_work(context) {
            self.note_loss(context, Fault::Departed);
        }
        self.health = Health::Departed;
        self.abandon(context, Outcome::Done, |qp| qp.role().is_messages());
    }

    /// Reports the peer's end, once, and gives back all the work that it had.
    pub fn fail(&mut self, context: &mut Context<F, C>, fault: Fault, rail: usize) {
        self.lose(context, fault, rail, self.has_work(context));
    }

    fn lose(&mut self, context: &mut Context<F, C>, fault: Fault, rail: usize, had_work: bool) {
        if self.health == Health::Failed {
            return;
        }
        let is_alive = self.health == Health::Alive;
        let may_lack_messages = had_work || (is_alive && !self.has_all_arrived(context));
        if !self.is_released && !context.is_closing {
            let route = self.routes.as_ref().and_then(|routes| routes.on_rail(rail));
            context.reports.push_back(Report::Failure(Box::new(Failure {
                id: self.handle.id,
                peer: self.handle.name,
                fault,
                rail,
                remote: route.map(|route| route.port),
                ever_connected: self.was_ever_connected,
                had_work,
                may_lack_messages,
            })));
        } else if may_lack_messages {
            self.note_loss(context, fault);
        }
        self.health = Health::Failed;
        self.abandon(context, Outcome::Unreachable, |_| false);
    }

    fn note_loss(&self, context: &mut Context<F, C>, fault: Fault) {
        context.losses.push(Loss { peer: self.handle.name, fault });
        context.tasks.wake_helper();
    }

    fn abandon(&mut self, context: &mut Context<F, C>, outcome: Outcome, keep: fn(&Qp<F>) -> bool) {
        for id in self.qps.live_ids(|qp| !keep(qp)) {
            self.close_qp(context, id);
        }
        self.take_back_budgets(context);
        self.stop_wanting(context, |_| true);
        self.stream.abandon(context, outcome);
        self.rma.abandon_queued();
        (self.routes, self.is_resolved) = (None, self.health == Health::Failed);
        self.report_abandoned(context);
        self.schedule(context);
    }

    fn take_back_budgets(&mut self, context: &mut Context<F, C>) {
        for qp in self.qps.iter_mut() {
            let rail = &mut context.rails[qp.rail()];
            qp.sender_mut().take_back_budget(rail);
        }
    }

    /// Has a queue pair stopped. What it has received is still delivered.
    pub fn close_qp(&mut self, context: &mut Context<F, C>, id: QpId) {
        self.take_records(context, id);
        let Some(qp) = self.qps.get_live(id) else { return };
        qp.close(&mut context.rails[qp.rail()]);
        self.rma.abandon_posted(qp, context.slots.abandon(id));
        self.target.take_if(|target| target.id == id);
        self.qps.stop_sending_on(id);
        context.rings.close(id);
        self.ask_for_review(context);
    }

    /// The device has stopped a queue pair that was closing.
    pub fn on_stopped(&mut self, context: &mut Context<F, C>, id: QpId) {
        self.qps.get(id).expect("it is closing").note_stopped();
        context.connections -= 1;
        self.report_abandoned(context);
        self.unblock(context);
    }

    fn report_abandoned(&mut self, context: &mut Context<F, C>) {
        if !self.qps.iter().any(|qp| matches!(qp.state(), State::Closing { .. })) {
            self.rma.report_abandoned(context);
        }
    }

    pub fn remove_qp(&mut self, id: QpId) -> Option<Qp<F>> {
        self.qps.remove(id)
    }

    /// The queue pairs whose messages may not all have arrived.
    fn unconfirmed(&mut self, context: &mut Context<F, C>) -> Vec<QpId> {
        self.take_back_budgets(context);
        self.qps.live_ids(|qp| {
            let is_unproven = context.rails[qp.rail()].link().completes_locally();
            qp.sender().messages() > 0 && (qp.sender().queue().in_flight() > 0 || is_unproven)
        })
    }

    fn has_all_arrived(&mut self, context: &mut Context<F, C>) -> bool {
        if self.has_last_reads {
            self.qps.live().all(|qp| qp.ordering_reads() == 0)
        } else {
            self.unconfirmed(context).is_empty()
        }
    }

    /// Takes the next step of finalizing. Ordering reads come first: the disconnect message cannot
    /// serve as one, since the peer's answer to it may overtake its completion.
    pub(super) fn continue_closing(&mut self, context: &mut Context<F, C>) {
        if self.is_busy(context) {
            return;
        }
        if self.health == Health::Alive && !std::mem::replace(&mut self.has_last_reads, true) {
            for id in self.unconfirmed(context) {
                self.with_qp(context, id, |qp, _| qp.queue_ordering_read());
            }
        }
        if self.health == Health::Alive && !self.has_all_arrived(context) {
            return;
        }
        for id in self.qps.live_ids(|qp| qp.can_send() && !qp.has_said_disconnect()) {
            match self.qps.get(id).map(|qp| (qp.role(), qp.pending())) {
                Some((Role::Rma { .. }, 0)) => self.close_qp(context, id),
                Some((Role::Messages { .. }, _)) => {
                    self.with_qp(context, id, |qp, it| qp.queue_disconnect(&it.rails[qp.rail()]));
                }
                _ => {}
            }
        }
    }
}

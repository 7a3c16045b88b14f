//! The connection manager. It runs on the helper thread, and takes the data path's lock only between
//! verbs, so one that blocks holds up no traffic.
//!
//! An endpoint says which connections it wants and which it has closed, and `review` makes that so.
//! Any of it may change whenever the lock is not held, and each change asks for another review.

mod backoff;
mod connection;
mod handshake;
mod provision;
mod timers;

use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::{cmp::Reverse, iter, sync::Arc, time::Duration};

use derive_where::derive_where;

use self::{backoff::Backoffs, connection::*, provision::*};
pub use self::{provision::Need, timers::Timers};
use super::{data_path::DataPath, endpoint::*, plan::Plan, qp::*, rail::CLASSES, wire::*, *};
use crate::lock::Lock;

/// How long to wait for a device that never says that a stopped queue pair has done with its shared
/// queue, or for the application to read the queue pair's last frames.
const DESTROY_PAUSE: Duration = Duration::from_secs(1);

/// A connection that an endpoint wants.
type Wish = (EndpointId, Role);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Resend(QpId),
    Destroy(QpId),
    Retry(Wish),
    Deadline(Wish),
}

pub struct ConnectionManager<F: Fabric, C: Client> {
    /// These go first, then the data path's queue pairs and queues, then the fabric. An endpoint's
    /// are together.
    connections: BTreeMap<QpId, Connection<F>>,
    data: Arc<Lock<DataPath<F, C>>>,
    fabric: F,
    plan: Plan,
    /// A step of this process's, addressed to itself, with the last serial that it has used.
    own: CmMessage,
    rails: [Vacancies; MAX_RAILS],
    backoffs: Backoffs,
    pub timers: Timers<Timer>,
}

impl<F: Fabric, C: Client> ConnectionManager<F, C> {
    /// Sets up the first rail.
    pub fn new(fabric: F, plan: &Plan, data: &Arc<Lock<DataPath<F, C>>>) -> Result<Self> {
        let name = data.lock().btl.name;
        let own = CmMessage::new(name, data.lock().btl.modex_entry.token);
        let (data, plan) = (Arc::clone(data), plan.clone());
        let (connections, rails, backoffs, timers) = Default::default();
        let mut cm = Self { connections, data, fabric, plan, own, rails, backoffs, timers };
        cm.set_up_first_rail().map(|()| cm)
    }

    /// How long a connection may take.
    pub fn timeout(&self) -> Duration {
        let Config { connect_timeout, close_timeout, .. } = self.plan.config;
        if self.backoffs.is_closing { connect_timeout.min(close_timeout) } else { connect_timeout }
    }

    fn with_endpoint<T>(
        &self,
        id: impl Into<EndpointId>,
        action: impl FnOnce(&mut Endpoint<F, C>, &mut Btl<F, C>) -> T,
    ) -> T {
        self.data.lock().with_endpoint(id, action)
    }

    fn needs_of(&self, endpoint: EndpointId) -> Needs {
        self.data.lock().endpoint(endpoint).needs()
    }

    /// The state of a queue pair that its endpoint has.
    fn state_of(&self, id: QpId) -> Option<State> {
        Some(self.data.lock().endpoint(id.endpoint()).qp(id)?.state())
    }

    fn connection(&mut self, id: QpId) -> (&mut Connection<F>, &mut F) {
        (self.connections.get_mut(&id).expect("the connection exists"), &mut self.fabric)
    }

    /// Those that have not stopped.
    fn connections_of(&self, endpoint: EndpointId) -> impl Iterator<Item = &Connection<F>> {
        let later = self.connections.range(QpId::new(endpoint, 0, 0, Role::FIRST)..).map(|it| it.1);
        let own = later.take_while(move |connection| connection.id.endpoint() == endpoint);
        own.filter(|connection| !connection.is_stopped)
    }

    /// Handles a connection or device event, and says whether there was one.
    pub fn handle_next_event(&mut self) -> bool {
        use AsyncEvent::*;
        let Some(event) = self.fabric.next_event() else { return false };
        match event {
            Handshake { rail, reply_to, data } => self.hear(rail, reply_to, &data),
            Established { context } => self.hear_ready_to_use(QpId(context)),
            Disconnected { context } => self.fail(QpId(context), Fault::Disconnected),
            Broken { context, fault } => self.fail(QpId(context), fault),
            LastWqeReached { context } => {
                // For a queue pair that the device has stopped, this may be the only news.
                self.fail(QpId(context), Status::Flushed.into());
                self.destroy(QpId(context));
            }
            Service { rail } => self.data.lock().serve(Some(rail)),
            RailLost { rail, fault } => self.data.lock().with_rail(rail, |rail| rail.lose(fault)),
        }
        true
    }

    /// Fires a timer, and says whether one was due.
    pub fn handle_timeout(&mut self) -> bool {
        let Some(timer) = self.timers.pop_due() else { return false };
        match timer {
            Timer::Resend(id) => self.resend(id),
            Timer::Destroy(id) => self.destroy(id),
            Timer::Retry(wish) => self.attempt(wish),
            Timer::Deadline(wish) => self.check_deadline(wish),
        }
        true
    }

    pub fn lose_rail(&mut self, rail: usize, fault: &Fault) {
        let is_lost = |it: &&Connection<F>| it.id.rail() == rail && it.qp.is_some();
        let lost: Vec<QpId> = self.connections.values().filter(is_lost).map(|it| it.id).collect();
        lost.into_iter().for_each(|id| self.fail(id, fault.clone()));
    }

    /// Makes an endpoint's connections what it wants them to be.
    pub fn review(&mut self, endpoint: EndpointId) {
        let Needs { wanted, revivals, .. } = self.needs_of(endpoint);
        self.backoffs.set_wanted(endpoint, &wanted);
        for id in self.connections_of(endpoint).map(|it| it.id).collect::<Vec<_>>() {
            // Giving up on one may have ended the others.
            let Some(connection) = self.connections.get(&id) else { continue };
            if connection.qp.is_none() {
                self.stop_if_closing(id);
            } else if !wanted.contains(&id.role()) || connection.revivals != revivals {
                self.withdraw(id, None);
            }
        }
    }

    fn fail(&mut self, id: QpId, fault: Fault) {
        match self.connections.get(&id) {
            Some(connection) if connection.qp.is_some() => self.withdraw(id, Some(fault)),
            Some(_) => self.data.lock().fail_qp(id, fault),
            None => {}
        }
    }

    fn disconnect(&mut self, id: QpId, fault: Option<&Fault>) {
        let has_failed = self.needs_of(id.endpoint()).has_failed;
        let may_not_answer = has_failed || matches!(fault, Some(Fault::Silent | Fault::Unanswered));
        let (connection, fabric) = self.connection(id);
        let notice = connection.step(CmKind::Disconnect);
        let stop = if may_not_answer { F::abort } else { F::disconnect };
        stop(fabric, &mut connection.handle, &notice);
    }

    /// Ends a request that has not been answered. Its queue pair has never touched a buffer.
    fn withdraw(&mut self, id: QpId, fault: Option<Fault>) {
        self.disconnect(id, fault.as_ref());
        let claim = self.connections.remove(&id).expect("the connection exists").claim;
        self.give_back(id, claim);
        self.attempt_failed((id.endpoint(), id.role()), fault);
    }

    fn stop_if_closing(&mut self, id: QpId) {
        let state_and_fault = |qp: &mut Qp<F>| (qp.state(), qp.fault().cloned());
        let known = self.data.lock().endpoint(id.endpoint()).qp(id).map(state_and_fault);
        let Some((State::Closing(was_open), fault)) = known else { return };
        self.disconnect(id, fault.as_ref());
        self.with_endpoint(id, |endpoint, btl| endpoint.on_stopped(btl, id));
        let (connection, _) = self.connection(id);
        connection.is_stopped = true;
        let pause = if connection.claim.srq.is_some() { DESTROY_PAUSE } else { Duration::ZERO };
        self.timers.after(pause, Timer::Destroy(id));
        // A request may have been counting on this queue pair, even if that was open for a moment.
        self.attempt_failed((id.endpoint(), id.role()), fault.filter(|_| !was_open));
    }

    /// Destroys a queue pair that has stopped, and gives back all that it held.
    fn destroy(&mut self, id: QpId) {
        let connection = self.connections.get(&id).filter(|connection| connection.is_stopped);
        let Some(&Connection { claim, .. }) = connection else { return };
        let Some((qp, _ring)) = self.data.lock().remove_qp(id) else {
            return self.timers.after(DESTROY_PAUSE, Timer::Destroy(id));
        };
        self.connections.remove(&id);
        let give_back = qp.destroy();
        // Its last completions leave the queue before their CQEs are promised to others.
        self.data.lock().serve(Some(id.rail()));
        self.data.lock().with_rail(id.rail(), give_back);
        self.data.lock().btl.slots.give_back(id);
        self.give_back(id, claim);
    }
}

//! The connection manager. It runs on the helper thread, and takes the data path's lock only between
//! verbs, so one that blocks holds up no traffic.
//!
//! An endpoint says which connections it wants and which it has closed, and `review` makes that so.
//! Any of it may change whenever the lock is not held, and each change asks for another review.

mod backoff;
mod connection;
mod failback;
mod handshake;
mod provision;
mod rails;
mod room;
mod service;
mod timers;

use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque, btree_map::Entry};
use std::{cmp::Reverse, mem, sync::Arc, time::Duration};

use derive_where::derive_where;

use self::{backoff::*, connection::*, failback::*, provision::*, room::Room, service::Service};
pub use self::{provision::Need, timers::Timers};
use super::{data_path::DataPath, endpoint::*, plan::Plan, qp::*, rail::CLASSES, wire::*, *};
use crate::lock::Lock;

/// How long to wait for a device that never says that a stopped queue pair has done with its shared
/// queue, or for the application to read the queue pair's last frames.
const DESTROY_PAUSE: Duration = Duration::from_secs(1);

/// A connection that an endpoint wants.
type Wish = (EndpointId, Role);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Resend(QpId),
    Destroy(QpId),
    Retry(Wish),
    Deadline(Wish),
    Failback(Home),
    Port(usize),
    Room,
    Service,
}

pub struct ConnectionManager<F: Fabric, C: Client> {
    /// These go first, then the data path's queue pairs and queues, then the fabric. An endpoint's
    /// are together.
    connections: BTreeMap<QpId, Connection<F>>,
    data: Arc<Lock<DataPath<F, C>>>,
    rails: [Stock<F>; MAX_RAILS],
    fabric: F,
    plan: Plan,
    /// A step of this process's, addressed to itself, with the last serial that it has used.
    own: CmMessage,
    backoffs: Backoffs,
    failbacks: BTreeMap<Home, Failback>,
    room: Room,
    service: Service,
    /// Grows with every poll of the application's.
    polls: u64,
    /// What per-peer queues have grown by.
    grown_bytes: usize,
    timers: Timers<Timer>,
}

impl<F: Fabric, C: Client> ConnectionManager<F, C> {
    /// Sets up the first rail.
    pub fn new(fabric: F, plan: &Plan, data: &Arc<Lock<DataPath<F, C>>>) -> Result<Self> {
        let name = data.lock().btl().name();
        let own = CmMessage::new(name, data.lock().btl().modex_entry().token);
        let (data, plan) = (Arc::clone(data), plan.clone());
        let (connections, rails, backoffs, failbacks, room, service, polls, grown_bytes, timers) =
            Default::default();
        let mut cm = Self {
            connections,
            data,
            fabric,
            plan,
            own,
            rails,
            backoffs,
            failbacks,
            room,
            service,
            polls,
            grown_bytes,
            timers,
        };
        cm.set_up_first_rail().map(|()| cm)
    }

    pub fn advance(&mut self, now: Duration, polls: u64) {
        (self.timers.now, self.polls) = (now, polls);
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.next_deadline()
    }

    /// How long a connection may take.
    pub fn timeout(&self) -> Duration {
        self.within_closing(self.plan.config.connect_timeout)
    }

    fn within_closing(&self, time: Duration) -> Duration {
        if self.backoffs.is_closing { time.min(self.plan.config.close_timeout) } else { time }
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
            AsyncEvent::Service { rail } => self.serve_rail(rail),
            PortChanged { rail } => self.note_port_change(rail),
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
            Timer::Retry(wish) => self.backoffs.join_line(wish),
            Timer::Deadline(wish) => self.check_deadline(wish),
            Timer::Failback(home) => self.test_home(home),
            Timer::Port(rail) => self.check_port(rail),
            Timer::Service => self.end_service_period(),
            Timer::Room => self.end_room_pause(),
        }
        true
    }

    /// Makes an endpoint's connections what it wants them to be.
    pub fn review(&mut self, endpoint: EndpointId) {
        let needs = self.needs_of(endpoint);
        self.set_wanted(endpoint, &needs.wanted);
        needs.homes.iter().for_each(|&rail| self.watch_home((endpoint, rail)));
        for id in self.connections_of(endpoint).map(|it| it.id).collect::<Vec<_>>() {
            // Giving up on one may have ended the others.
            let Some(connection) = self.connections.get(&id) else { continue };
            let is_test = id.role() == Role::Failback && needs.homes.contains(&id.rail());
            if connection.qp.is_none() {
                self.stop_if_closing(id);
            } else if !(needs.wants(id.role()) || is_test) || connection.revivals != needs.revivals
            {
                self.withdraw(id, Ok(CROSSED_PAUSE));
            }
        }
    }

    fn fail(&mut self, id: QpId, fault: Fault) {
        match self.connections.get(&id) {
            Some(connection) if connection.qp.is_some() => self.withdraw(id, Err(fault)),
            Some(_) => self.data.lock().fail_qp(id, fault),
            None => {}
        }
    }

    fn disconnect(&mut self, id: QpId, fault: Option<&Fault>) {
        let has_failed = self.needs_of(id.endpoint()).has_failed;
        let may_not_answer =
            has_failed || fault.is_some_and(|it| *it == Fault::Silent || it.may_be_an_outage());
        let (connection, fabric) = self.connection(id);
        let notice = connection.step(CmKind::Disconnect);
        let stop = if may_not_answer { F::abort } else { F::disconnect };
        stop(fabric, &mut connection.handle, &notice);
    }

    /// Ends a request that has not been answered, for a fault or else to try again after a pause. Its
    /// queue pair has never touched a buffer.
    fn withdraw(&mut self, id: QpId, outcome: Result<Duration>) {
        self.remove_request(id, outcome.as_ref().err());
        match id.role() {
            Role::Failback => self.end_test((id.endpoint(), id.rail()), false),
            _ => self.connection_failed(id, outcome),
        }
    }

    fn remove_request(&mut self, id: QpId, fault: Option<&Fault>) {
        self.disconnect(id, fault);
        self.backoffs.end_request(id);
        let Connection { claim, qp, handle, .. } = self.connections.remove(&id).expect("it exists");
        drop(handle);
        let lines = qp.expect("it has not been handed over").lines;
        self.give_back(id, claim, lines.into());
    }

    fn stop_if_closing(&mut self, id: QpId) {
        let state_and_fault = |qp: &mut Qp<F>| (qp.state(), qp.fault().cloned());
        let known = self.data.lock().endpoint(id.endpoint()).qp(id).map(state_and_fault);
        let Some((State::Closing(was_open), fault)) = known else { return };
        self.disconnect(id, fault.as_ref());
        self.with_endpoint(id, |endpoint, btl| endpoint.on_stopped(btl, id));
        let (connection, _) = self.connection(id);
        connection.is_stopped = true;
        match connection.claim.srq {
            Some(_) => self.timers.after(DESTROY_PAUSE, Timer::Destroy(id)),
            // A driver may fail to stop a queue pair, so only this is sure to fence off late writes.
            None => self.destroy(id),
        }
        // A request may have been counting on this queue pair, even if that was open for a moment.
        match was_open {
            true => self.backoffs.join_line((id.endpoint(), id.role())),
            false => self.connection_failed(id, fault.map_or(Ok(CROSSED_PAUSE), Err)),
        }
    }

    /// Destroys a queue pair that has stopped, and gives back all that it held.
    fn destroy(&mut self, id: QpId) {
        let connection = self.connections.get(&id).filter(|connection| connection.is_stopped);
        let Some(&Connection { claim, .. }) = connection else { return };
        let Some((qp, ring)) = self.data.lock().remove_qp(id) else {
            return self.timers.after(DESTROY_PAUSE, Timer::Destroy(id));
        };
        self.connections.remove(&id);
        let give_back = qp.destroy();
        // Its last completions leave the queue before their CQEs are promised to others.
        self.data.lock().serve(Some(id.rail()));
        let mut lines = self.data.lock().with_rail(id.rail(), give_back);
        lines.extend(ring.map(|ring| ring.reader.count.into_line()));
        self.data.lock().btl().slots().give_back(id);
        self.give_back(id, claim, lines);
    }
}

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

use std::sync::Arc;
use std::time::Duration;

use self::backoff::{Backoffs, Target};
use self::connection::{Connection, Connections, Identity, Stage};
use self::provision::Claim;
pub use self::provision::Provisioner;
pub use self::timers::Timers;
use super::config::Config;
use super::data_path::DataPath;
use super::endpoint::{Client, Context, Endpoint};
use super::fabric::{AsyncEvent, Fabric};
use super::fault::{Fault, Status};
use super::ids::{EndpointId, QpId};
use super::qp::{Role, State};
use super::wire::handshake::CmKind;
use super::wire::modex::Method;
use crate::lock::Lock;

/// How long to leave the field to a peer whose own request has won.
const CROSSED_PAUSE: Duration = Duration::from_millis(250);

/// More than rdma_cm allows any request. One that is still open will never end.
const MAX_RDMACM_WAIT: Duration = Duration::from_secs(20 * 60);

/// How long to wait for a device that never says that a stopped queue pair has done with its shared
/// queue, or for the application to read the queue pair's last frames.
const DESTROY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Resend(QpId),
    Destroy(QpId),
    Retry(Target),
    Deadline(Target),
}

pub struct ConnectionManager<F: Fabric, C: Client> {
    /// Connections go first, then the data path's queue pairs and queues, then the fabric.
    connections: Connections<F>,
    data: Arc<Lock<DataPath<F, C>>>,
    provisioner: Provisioner<F, C>,
    identity: Identity,
    config: Config,
    backoffs: Backoffs,
    timers: Timers<Timer>,
    is_closing: bool,
}

impl<F: Fabric, C: Client> ConnectionManager<F, C> {
    pub fn new(provisioner: Provisioner<F, C>, data: &Arc<Lock<DataPath<F, C>>>) -> Self {
        let mut locked = data.lock();
        let Context { name, modex_entry, config, .. } = locked.context();
        Self {
            connections: Connections::new(),
            data: Arc::clone(data),
            provisioner,
            identity: Identity { name: *name, token: modex_entry.token },
            config: config.clone(),
            backoffs: Backoffs::default(),
            timers: Timers::new(),
            is_closing: false,
        }
    }

    pub fn provisioner(&mut self) -> &mut Provisioner<F, C> {
        &mut self.provisioner
    }

    pub fn set_time(&mut self, now: Duration) {
        self.timers.set_time(now);
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.next_deadline()
    }

    /// How long a connection may take.
    pub fn timeout(&self) -> Duration {
        let Config { connect_timeout, close_timeout, .. } = self.config;
        if self.is_closing { connect_timeout.min(close_timeout) } else { connect_timeout }
    }

    fn with_endpoint<T>(
        &self,
        id: EndpointId,
        action: impl FnOnce(&mut Endpoint<F, C>, &mut Context<F, C>) -> T,
    ) -> T {
        self.data.lock().with_endpoint(id, action)
    }

    /// The state of a queue pair that its endpoint has.
    fn state_of(&self, id: QpId) -> Option<State> {
        self.with_endpoint(id.endpoint(), |endpoint, _| Some(endpoint.qp(id)?.state()))
    }

    /// Handles a connection or device event, and says whether there was one.
    pub fn handle_next_event(&mut self) -> bool {
        let Some(event) = self.provisioner.fabric().next_event() else { return false };
        match event {
            AsyncEvent::Handshake { rail, reply_to, data } => self.hear(rail, reply_to, &data),
            AsyncEvent::Established { context } => self.hear_ready_to_use(QpId(context)),
            AsyncEvent::Disconnected { context } => self.fail(QpId(context), Fault::Disconnected),
            AsyncEvent::Broken { context, fault } => self.fail(QpId(context), fault),
            AsyncEvent::LastWqeReached { context } => {
                // For a queue pair that the device has stopped, this may be the only news.
                self.fail(QpId(context), Status::Flushed.into());
                self.destroy(QpId(context));
            }
            AsyncEvent::Service { rail } => self.data.lock().serve_rail(rail),
            AsyncEvent::RailLost { rail, fault } => {
                self.data.lock().with_rail(rail, |rail| rail.lose(fault));
            }
        }
        true
    }

    /// Fires a timer, and says whether one was due.
    pub fn handle_timeout(&mut self) -> bool {
        let Some(timer) = self.timers.pop_due() else { return false };
        match timer {
            Timer::Resend(id) => self.resend(id),
            Timer::Destroy(id) => self.destroy(id),
            Timer::Retry(target) => self.attempt(target),
            Timer::Deadline(target) => self.check_deadline(target),
        }
        true
    }

    /// Starts on a connection, and says whether any one's turn had come.
    pub fn start_next(&mut self) -> bool {
        let Some(target) = self.backoffs.start_next() else { return false };
        self.set_deadline(target);
        self.attempt(target);
        true
    }

    /// Brings forward the deadlines that were set before closing began.
    pub fn close(&mut self) {
        self.is_closing = true;
        let late = self.backoffs.later_than(self.timers.now() + self.timeout());
        late.into_iter().for_each(|target| self.set_deadline(target));
    }

    pub fn lose_rail(&mut self, rail: usize, fault: &Fault) {
        self.connections
            .unconnected_on(rail)
            .into_iter()
            .for_each(|id| self.fail(id, fault.clone()));
    }

    pub fn offer_ring(&mut self, id: QpId) {
        let has_room = self.data.lock().has_room_for_ring(id);
        if has_room && let Ok(slab) = self.provisioner.allocate_ring(self.connections[id].rail) {
            let is_ordered =
                self.provisioner.fabric().places_in_order(&self.connections[id].handle);
            self.data.lock().offer_ring(id, slab, !is_ordered);
        }
    }

    /// Makes an endpoint's connections what it wants them to be.
    pub fn review(&mut self, endpoint: EndpointId) {
        let (wanted, revivals) =
            self.with_endpoint(endpoint, |it, _| (it.wanted().to_vec(), it.revivals()));
        self.backoffs.set_wanted(endpoint, &wanted);
        let ids: Vec<QpId> = self.connections.of(endpoint).map(|it| it.id).collect();
        for id in ids {
            // Giving up on one may have ended the others.
            let Some(connection) = self.connections.get(id) else { continue };
            if !connection.is_unconnected() {
                self.stop_if_closing(id);
            } else if !wanted.contains(&connection.role) || connection.revivals != revivals {
                self.withdraw(id, None);
            }
        }
    }

    fn fail(&mut self, id: QpId, fault: Fault) {
        match self.connections.get(id).map(|connection| &connection.stage) {
            Some(Stage::Unconnected(_)) => self.withdraw(id, Some(fault)),
            Some(Stage::Connected) => self.data.lock().fail_qp(id, fault),
            Some(Stage::Stopped) | None => {}
        }
    }

    fn disconnect(&mut self, id: QpId, fault: Option<&Fault>) {
        let may_not_answer = matches!(fault, Some(Fault::Silent | Fault::Unanswered))
            || self.with_endpoint(id.endpoint(), |endpoint, _| endpoint.has_failed());
        let (connection, fabric) = (&mut self.connections[id], self.provisioner.fabric());
        let notice = connection.message(self.identity, CmKind::Disconnect);
        if may_not_answer {
            fabric.abort(&mut connection.handle, &notice);
        } else {
            fabric.disconnect(&mut connection.handle, &notice);
        }
    }

    /// Ends a request that has not been answered. Its queue pair has never touched a buffer.
    fn withdraw(&mut self, id: QpId, fault: Option<Fault>) {
        self.disconnect(id, fault.as_ref());
        let Connection { rail, role, claim, .. } = self.connections.remove(id);
        self.provisioner.give_back(rail, claim);
        self.attempt_failed((id.endpoint(), role), fault);
    }

    fn stop_if_closing(&mut self, id: QpId) {
        let closing = self.with_endpoint(id.endpoint(), |endpoint, _| {
            let qp = endpoint.qp(id)?;
            let State::Closing { was_open } = qp.state() else { return None };
            Some((was_open, qp.sender().fault().cloned()))
        });
        let Some((was_open, fault)) = closing else { return };
        self.disconnect(id, fault.as_ref());
        self.with_endpoint(id.endpoint(), |endpoint, context| endpoint.on_stopped(context, id));
        let connection = &mut self.connections[id];
        connection.stage = Stage::Stopped;
        let (role, uses_srq) = (connection.role, matches!(connection.claim, Claim::Srq { .. }));
        self.timers
            .after(if uses_srq { DESTROY_PAUSE } else { Duration::ZERO }, Timer::Destroy(id));
        // A request may have been counting on this queue pair, even if that was open for a moment.
        self.attempt_failed((id.endpoint(), role), fault.filter(|_| !was_open));
    }

    /// Destroys a queue pair that has stopped, and gives back all that it held.
    fn destroy(&mut self, id: QpId) {
        let Some(&mut Connection { stage: Stage::Stopped, rail, claim, .. }) =
            self.connections.get(id)
        else {
            return;
        };
        let Some((qp, _ring)) = self.data.lock().remove_qp(id, rail) else {
            return self.timers.after(DESTROY_PAUSE, Timer::Destroy(id));
        };
        drop(self.connections.remove(id));
        let give_back = qp.destroy();
        // Its last completions leave the queue before their CQEs are promised to others.
        self.data.lock().serve_rail(rail);
        self.data.lock().with_rail(rail, give_back);
        self.data.lock().context().slots.give_back(id);
        self.provisioner.give_back(rail, claim);
    }
}

/// Trying again, and giving up.
///
/// Only the peer's process answers a request, so one that is stopped is as silent as a dead host.
/// The deadline is extended while the peer's device or kernel shows that it is there.
impl<F: Fabric, C: Client> ConnectionManager<F, C> {
    /// The one in a role, whichever side asked for it.
    fn connection_for(&self, (endpoint, role): Target) -> Option<&Connection<F>> {
        self.connections.of(endpoint).find(|it| it.role == role && it.is_for_sending)
    }

    /// Sends a request, unless the connection is already on its way.
    fn attempt(&mut self, target: Target) {
        if self.backoffs.get(target).is_some()
            && self.connection_for(target).is_none()
            && let Err(fault) = self.request(target)
        {
            self.attempt_failed(target, Some(fault));
        }
    }

    /// Plans the next attempt. With no fault, the request only lost to the peer's own.
    fn attempt_failed(&mut self, target @ (endpoint, role): Target, fault: Option<Fault>) {
        let is_connected = self.with_endpoint(endpoint, |it, _| it.open_qp_beside(role).is_some());
        let Some(backoff) = self.backoffs.get(target) else { return };
        match fault.map_or(Some(CROSSED_PAUSE), |fault| backoff.fail(fault, is_connected)) {
            Some(pause) => self.timers.after(pause, Timer::Retry(target)),
            None => self.give_up(target),
        }
    }

    fn give_up(&mut self, target @ (endpoint, role): Target) {
        let fault = self.backoffs.get(target).expect("it is under way").last_fault().clone();
        self.with_endpoint(endpoint, |it, context| it.on_unreachable(context, role, fault));
        // If the endpoint wants it again by the next review, that is a fresh start.
        self.backoffs.remove(target);
    }

    fn set_deadline(&mut self, target: Target) {
        let (now, timeout) = (self.timers.now(), self.timeout());
        self.backoffs.get(target).expect("it is under way").deadline = now + timeout;
        self.timers.after(timeout, Timer::Deadline(target));
    }

    fn check_deadline(&mut self, target @ (endpoint, role): Target) {
        if self.backoffs.get(target).is_none_or(|it| it.deadline > self.timers.now()) {
            return;
        }
        // A further port may have no path at all, so it waits only while the first does.
        let (is_extra, deciding) = self.with_endpoint(endpoint, |it, _| {
            let is_extra = |&role: &Role| it.routes().is_some_and(|it| it.extra(role).is_some());
            let others = it.wanted().iter().copied().filter(|other| !is_extra(other));
            (is_extra(&role), if is_extra(&role) { others.collect() } else { vec![role] })
        });
        if !deciding.into_iter().any(|role| self.may_be_stopped((endpoint, role))) {
            return self.give_up(target);
        }
        self.backoffs.get(target).expect("it is under way").is_extended = !is_extra;
        self.set_deadline(target);
        if self.config.probe_interval.is_none() && !self.is_closing {
            self.with_endpoint(endpoint, |it, context| {
                if let Some(id) = it.open_qp_beside(role) {
                    it.keep_qp_alive(context, id, self.config.connect_timeout);
                }
            });
        }
    }

    /// Whether a request meets with silence from a peer that is known to be there, or will soon be
    /// known not to be.
    fn may_be_stopped(&mut self, target @ (endpoint, role): Target) -> bool {
        let known = self.with_endpoint(endpoint, |it, _| {
            // A request with an old token is dropped in silence too.
            let routes = it.routes().filter(|all| it.incarnation() == Some(all.token() as u32))?;
            Some((routes.of(role)?.port, it.open_qp_beside(role).is_some()))
        });
        let Some((port, is_connected)) = known else { return false };
        let waited = self.connection_for(target).map(Connection::waited);
        let has_long_waited = waited.is_some_and(|waited| waited >= self.timeout() / 2);
        let fault = self.backoffs.get(target).map_or(&Fault::Unanswered, |it| it.last_fault());
        if is_connected {
            return has_long_waited || fault.is_silence();
        }
        // On InfiniBand and RoCE, rdma_cm ends a request that nobody receives or listens for, and
        // the peer's kernel asks for more time for one that its process has yet to read.
        let is_timed = port.method == Method::Rdmacm && !port.link.has_no_retry_limit();
        let has_timed_out = fault.is_silence() && *fault != Fault::Unanswered;
        is_timed && !has_timed_out && has_long_waited && waited < Some(MAX_RDMACM_WAIT)
    }
}

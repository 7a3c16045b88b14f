//! The `Fabric` itself. It holds the rails, and hands each call to the file that does the work.

use std::collections::VecDeque;
use std::sync::Arc;

use rdma_sys::ibv_qp_type;

use super::events::Source;
use super::fallback::{Fallback, Gid};
use super::memory::{Buffer, Memory};
use super::parking::Parked;
use super::post::QueuePair;
use super::queue_pair::{OwnedQp, Parts, Tuning};
use super::queues::{CompletionQueue, Cq, Srq};
use super::rail::Rail;
use super::registrar::{Registrar, Rights};
use super::removals::Removals;
use super::waiter::Waiter;
use super::{rdmacm, udcm};
use crate::protocol::fabric::{
    self, Access, AsyncEvent, Atomic, Capabilities, CqKind, Fabric, MAX_RAILS, PrivateData,
    QpAttributes, QpSpec, Receives, Remote,
};
use crate::protocol::fault::DeviceError;
use crate::protocol::wire::modex::{Method, Port};

/// A process's open RDMA ports.
pub struct Verbs {
    /// By rail and kind.
    pub(super) cqs: [[Option<Arc<CompletionQueue>>; 2]; MAX_RAILS],
    pub(super) events: VecDeque<AsyncEvent<Self>>,
    pub(super) rdmacm: Option<rdmacm::Manager>,
    pub(super) removals: Option<Removals>,
    pub(super) parked: Parked,
    pub(super) udcm: [Option<udcm::Manager>; MAX_RAILS],
    pub(super) fallbacks: [Fallback; MAX_RAILS],
    pub(super) rails: Vec<Arc<Rail>>,
    pub(super) capabilities: Vec<Capabilities>,
    pub(super) lost: [bool; MAX_RAILS],
    pub(super) is_service_muted: bool,
    pub(super) released: [bool; MAX_RAILS],
    pub(super) speed: Speed,
    pub(super) registrar: Registrar,
    pub(super) waiter: Waiter,
}

/// Of all rails together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Speed {
    /// The data rate, each second.
    pub megabits: u32,
    /// Whether that is so on every one.
    pub posts_by_system_call: bool,
}

/// A queue pair, as the connection manager uses it.
pub struct Connection {
    rail: usize,
    context: u64,
    handshake: Handshake,
    /// The port that it has sent a request to, if that takes requests both ways.
    asked: Option<Gid>,
    owned: Arc<OwnedQp>,
    /// Only on a rail that parks queue pairs.
    parked: Option<Parked>,
}

/// What a queue pair's connection method keeps for it.
enum Handshake {
    NotBegun,
    Rdmacm(Arc<rdmacm::Id>),
    Udcm { peer: udcm::Address, last_step: PrivateData },
}

/// The sender of a handshake step.
pub struct ReplyTo(pub(super) Origin);

pub(super) enum Origin {
    Rdmacm(rdmacm::Id),
    Udcm { rail: usize, address: udcm::Address },
}

#[derive(Clone)]
pub struct Host {
    waiter: Waiter,
    registrar: Registrar,
}

static_assertions::assert_impl_all!(Verbs: Send);
static_assertions::assert_impl_all!(AsyncEvent<Verbs>: Send);

impl fabric::Host for Host {
    fn wake_helper(&self) {
        self.waiter.wake();
    }

    /// `Instant` takes several times as many instructions as the clock itself.
    fn now_ns(&self) -> u64 {
        let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the result is writable.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
        now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
    }

    fn apply_atomic(&self, rail: usize, at: Remote, operation: Atomic) -> Option<u64> {
        self.registrar.apply_atomic(rail, at, operation)
    }
}

impl Connection {
    /// Asks the device what the connection really uses.
    pub fn tuning(&self) -> Result<Tuning, DeviceError> {
        self.owned.tuning()
    }

    fn parking(&self) -> Option<&Parked> {
        self.parked.as_ref().filter(|_| !self.owned.was_used())
    }

    /// After this it touches no memory. One that is to be parked has none to touch.
    fn stop(&self) {
        if self.parking().is_none() {
            self.owned.stop();
        }
    }
}

impl Drop for Connection {
    /// A request may outlive its owner and keep the device's queue pair, which must then be harmless.
    fn drop(&mut self) {
        if let Handshake::Rdmacm(id) = &self.handshake
            && Arc::strong_count(id) > 1
        {
            id.disconnect();
            self.stop();
        }
        self.parking().inspect(|parked| parked.park(&self.owned));
    }
}

impl Verbs {
    pub fn waiter(&self) -> Waiter {
        self.waiter.clone()
    }

    pub fn registrar(&self) -> Registrar {
        self.registrar.clone()
    }

    pub fn speed(&self) -> Speed {
        self.speed
    }

    /// How many queue pairs that never connected are being kept.
    pub fn parked_queue_pairs(&self) -> usize {
        self.parked.len()
    }

    fn save_completions(&self, rail: usize) {
        self.cqs[rail].iter().flatten().for_each(|cq| cq.save_completions());
    }

    pub(super) fn cq(&self, rail: usize, kind: CqKind) -> &Arc<CompletionQueue> {
        self.cqs[rail][kind as usize].as_ref().expect("a queue is created before its use")
    }

    fn udcm(&mut self, rail: usize) -> &mut udcm::Manager {
        self.udcm[rail].as_mut().expect("a rail that uses udcm has its manager")
    }

    /// Sends a step by datagram, and keeps it for sending again.
    fn send_step(
        &mut self,
        connection: &mut Connection,
        peer: udcm::Address,
        step: &PrivateData,
    ) -> Result<(), DeviceError> {
        connection.handshake = Handshake::Udcm { peer, last_step: *step };
        self.udcm(connection.rail).send(peer, step)
    }
}

impl Fabric for Verbs {
    type Host = Host;
    type Buffer = Buffer;
    type Memory = Memory;
    type Cq = Cq;
    type Srq = Srq;
    type QueuePair = QueuePair;
    type Connection = Connection;
    type ReplyTo = ReplyTo;

    fn rails(&self) -> &[Capabilities] {
        &self.capabilities
    }

    fn host(&self) -> Host {
        Host { waiter: self.waiter(), registrar: self.registrar() }
    }

    fn is_port_active(&mut self, rail: usize) -> bool {
        self.rails[rail].is_active()
    }

    fn release_rail(&mut self, rail: usize) {
        self.release(rail);
    }

    fn allocate(
        &mut self,
        rail: usize,
        count: usize,
        bytes: usize,
        access: Access,
    ) -> Result<Vec<Buffer>, DeviceError> {
        let remote = access == Access::Remote;
        let rights = Rights {
            local_write: true,
            remote_read: remote,
            remote_write: remote,
            remote_atomic: false,
        };
        Buffer::allocate(&self.rails[rail].device, count, bytes, rights)
    }

    fn create_cq(&mut self, rail: usize, kind: CqKind, entries: usize) -> Result<Cq, DeviceError> {
        let on = &self.rails[rail];
        let queue = Arc::new(match kind {
            CqKind::Main => CompletionQueue::polled(on, entries.max(on.corrected.min_completions))?,
            CqKind::Service => CompletionQueue::armed(on, entries)?,
        });
        if let Some(fd) = queue.channel_fd() {
            self.waiter.watch(fd, Source::Service(rail).token())?;
        }
        self.cqs[rail][kind as usize] = Some(Arc::clone(&queue));
        Ok(Cq::new(queue))
    }

    fn create_srq(&mut self, rail: usize, depth: usize) -> Result<Srq, DeviceError> {
        Srq::new(&self.rails[rail].device, rail, depth)
    }

    fn create_qp(
        &mut self,
        spec: QpSpec<'_, Self>,
    ) -> Result<(QueuePair, Connection), DeviceError> {
        let QpSpec { rail, context, send_depth, inline_bytes, receives } = spec;
        let (shared, receive_depth, cq) = match receives {
            Receives::Shared(queue) => (Some(queue.clone()), 0, CqKind::Main),
            Receives::Own { depth, cq } => (None, depth, cq),
        };
        let parts = Parts {
            kind: ibv_qp_type::IBV_QPT_RC,
            context: Some(context),
            sends: Arc::clone(self.cq(rail, CqKind::Main)),
            receives: Arc::clone(self.cq(rail, cq)),
            shared,
            send_depth,
            receive_depth,
            inline_bytes,
        };
        let owned = loop {
            match OwnedQp::new(&self.rails[rail].device, parts.clone()) {
                // Parked queue pairs may hold what the device has run out of.
                Err(_) if self.parked.len() > 0 => {
                    (0..self.rails.len()).for_each(|rail| self.save_completions(rail));
                    self.parked.release_oldest();
                }
                made => break Arc::new(made?),
            }
        };
        owned.apply(self.rails[rail].initialize())?;
        let parks = self.rails[rail].corrected.flush_loses_completions;
        let (handshake, parked) = (Handshake::NotBegun, parks.then(|| self.parked.clone()));
        let raises_sigpipe = self.rails[rail].corrected.raises_sigpipe;
        let queue_pair = QueuePair::new(Arc::clone(&owned), rail, raises_sigpipe);
        Ok((queue_pair, Connection { rail, context, handshake, asked: None, owned, parked }))
    }

    fn places_in_order(&self, connection: &Connection) -> bool {
        connection.owned.places_in_order()
    }

    fn connect(
        &mut self,
        connection: &mut Connection,
        to: &Port,
        request: &PrivateData,
    ) -> Result<(), DeviceError> {
        let rail = &self.rails[connection.rail];
        connection.asked = (to.fallback != 0 && self.udcm[rail.index].is_some()).then_some(to.gid);
        let falls_back =
            connection.asked.is_some_and(|gid| self.fallbacks[rail.index].is_needed(&gid));
        if rail.port.method == Method::Udcm || falls_back {
            return self.send_step(connection, to.into(), request);
        }
        let manager = self.rdmacm.as_mut().expect("a rail that uses rdmacm has a listener");
        let id = manager.connect(rail, &connection.owned, connection.context, to, request)?;
        connection.handshake = Handshake::Rdmacm(id);
        Ok(())
    }

    fn accept(
        &mut self,
        connection: &mut Connection,
        requester: ReplyTo,
        attributes: &QpAttributes,
        reply: &PrivateData,
    ) -> Result<(), DeviceError> {
        connection.owned.note_use();
        match requester.0 {
            Origin::Rdmacm(mut id) => {
                id.accept(&connection.owned, connection.context, attributes, reply)?;
                connection.handshake = Handshake::Rdmacm(Arc::new(id));
                Ok(())
            }
            Origin::Udcm { address, rail } => {
                if self.rails[rail].port.method == Method::Rdmacm {
                    self.fallbacks[rail].set_needed(address.gid, true);
                }
                udcm::connect(
                    &self.rails[connection.rail],
                    &connection.owned,
                    address,
                    attributes,
                )?;
                self.send_step(connection, address, reply)
            }
        }
    }

    fn establish(
        &mut self,
        connection: &mut Connection,
        attributes: &QpAttributes,
        ready: &PrivateData,
    ) -> Result<(), DeviceError> {
        connection.owned.note_use();
        match connection.handshake {
            Handshake::NotBegun => Err(DeviceError { call: "establish", errno: libc::ENOTCONN }),
            Handshake::Rdmacm(ref id) => id.establish(&connection.owned, attributes),
            Handshake::Udcm { peer, .. } => {
                udcm::connect(&self.rails[connection.rail], &connection.owned, peer, attributes)?;
                self.send_step(connection, peer, ready)
            }
        }
    }

    fn method_of(&self, connection: &Connection) -> Method {
        match connection.handshake {
            Handshake::NotBegun => self.rails[connection.rail].port.method,
            Handshake::Rdmacm(_) => Method::Rdmacm,
            Handshake::Udcm { .. } => Method::Udcm,
        }
    }

    fn resend(&mut self, connection: &mut Connection) {
        if let Handshake::Udcm { peer, last_step } = connection.handshake {
            // A failure is one more loss.
            let _ = self.udcm(connection.rail).send(peer, &last_step);
        }
    }

    fn reject(&mut self, to: ReplyTo, rejection: &PrivateData) {
        match to.0 {
            Origin::Rdmacm(id) => id.reject(rejection),
            // It may be lost.
            Origin::Udcm { rail, address } => _ = self.udcm(rail).send(address, rejection),
        }
    }

    fn disconnect(&mut self, connection: &mut Connection, notice: &PrivateData) {
        self.save_completions(connection.rail);
        // The notice goes first, since on iWARP the error state would reset the connection.
        match connection.handshake {
            Handshake::NotBegun => {}
            Handshake::Rdmacm(ref id) => id.disconnect(),
            Handshake::Udcm { peer, .. } => _ = self.send_step(connection, peer, notice),
        }
        connection.stop();
    }

    fn abort(&mut self, connection: &mut Connection, notice: &PrivateData) {
        if let Some(gid) = connection.asked.filter(|_| !connection.owned.was_used()) {
            let was_rdmacm = matches!(connection.handshake, Handshake::Rdmacm(_));
            self.fallbacks[connection.rail].set_needed(gid, was_rdmacm);
        }
        match &connection.handshake {
            Handshake::Rdmacm(id) if self.rails[connection.rail].device.iwarp => {
                id.ignore_events();
                self.save_completions(connection.rail);
                connection.stop();
            }
            _ => self.disconnect(connection, notice),
        }
    }

    fn mute_service(&mut self, is_muted: bool) {
        self.set_service_muted(is_muted);
    }

    fn next_event(&mut self) -> Option<AsyncEvent<Self>> {
        self.take_event()
    }
}

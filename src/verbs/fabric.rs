//! The `Fabric` itself. It holds the rails, and hands each call to the file that does the work.

use std::collections::VecDeque;
use std::sync::Arc;

use rdma_sys::{ibv_qp, ibv_qp_type, ibv_wc};

use super::events::Source;
use super::lists::{self, ReceiveList, SendList, Target};
use super::memory::{Buffer, Memory};
use super::parking::{Parked, Unconnected};
use super::queue_pair::{OwnedQp, Parts, Tuning};
use super::queues::{Batch, CompletionQueue, SharedQueue};
use super::rail::Rail;
use super::registrar::{Registrar, Rights};
use super::waiter::Waiter;
use super::{rdmacm, udcm};
use crate::protocol::card::{Method, Port};
use crate::protocol::fabric::{
    Access, Atomic, Capabilities, Channel, Completion, Fabric, HandshakeBytes, MAX_RAILS,
    QueuePairSpec, Receiver, Receives, Remote, Request, Signal, Terms,
};
use crate::protocol::fault::DeviceError;

/// A process's open RDMA ports.
pub struct Verbs {
    pub(super) channels: [[Option<Arc<CompletionQueue>>; 2]; MAX_RAILS],
    /// Completions that were taken off each channel before a flush, and are yet to be reported.
    pub(super) taken: [[VecDeque<ibv_wc>; 2]; MAX_RAILS],
    pub(super) sends: SendList,
    pub(super) receives: ReceiveList,
    pub(super) batch: Box<Batch>,
    pub(super) signals: VecDeque<Signal<Self>>,
    pub(super) rdmacm: Option<rdmacm::Manager>,
    pub(super) parked: Parked,
    pub(super) endpoints: [Option<udcm::Endpoint>; MAX_RAILS],
    pub(super) rails: Vec<Arc<Rail>>,
    pub(super) capabilities: Vec<Capabilities>,
    pub(super) lost: [bool; MAX_RAILS],
    pub(super) link_megabits: u32,
    pub(super) registrar: Registrar,
    pub(super) waiter: Waiter,
}

/// A reliable connected queue pair.
pub struct QueuePair {
    /// That of `owned`, kept here to save the data path a load.
    raw: *mut ibv_qp,
    rail: usize,
    tag: u32,
    handshake: Handshake,
    owned: Arc<OwnedQp>,
    /// Only on a rail that parks queue pairs.
    unconnected: Option<Box<Unconnected>>,
}

// SAFETY: `owned` is `Send`, and keeps `raw` alive.
unsafe impl Send for QueuePair {}

/// What a queue pair's connection method keeps for it.
enum Handshake {
    NotBegun,
    Rdmacm(Arc<rdmacm::Id>),
    Udcm { peer: udcm::Address, last_step: HandshakeBytes },
}

/// The sender of a handshake step.
pub struct Caller(pub(super) Origin);

pub(super) enum Origin {
    Rdmacm(rdmacm::Id),
    Udcm { rail: usize, address: udcm::Address },
}

static_assertions::assert_impl_all!(Verbs: Send);
static_assertions::assert_impl_all!(Signal<Verbs>: Send);

impl QueuePair {
    /// Asks the device what the connection really uses.
    pub fn tuning(&self) -> Result<Tuning, DeviceError> {
        self.owned.tuning()
    }

    /// After this it touches no memory. One that is to be parked has none to touch.
    fn stop(&self) {
        if self.unconnected.is_none() {
            self.owned.stop();
        }
    }
}

impl Drop for QueuePair {
    /// A dial may outlive its owner and keep the device's queue pair, which must then be harmless.
    fn drop(&mut self) {
        if let Handshake::Rdmacm(id) = &self.handshake
            && Arc::strong_count(id) > 1
        {
            id.disconnect();
            self.stop();
        }
        if let Some(unconnected) = &self.unconnected {
            unconnected.park(&self.owned);
        }
    }
}

impl Verbs {
    pub fn waiter(&self) -> Waiter {
        self.waiter.clone()
    }

    pub fn registrar(&self) -> Registrar {
        self.registrar.clone()
    }

    /// The data rate of all rails together, in megabits a second.
    pub fn link_megabits(&self) -> u32 {
        self.link_megabits
    }

    /// How many queue pairs that never connected are being kept.
    pub fn parked_queue_pairs(&self) -> usize {
        self.parked.len()
    }

    /// Where a flush can lose the completions that wait, leaves it as few as possible.
    fn save_completions(&mut self, rail: usize) {
        if self.rails[rail].corrected.flush_loses_completions {
            for (queue, taken) in self.channels[rail].iter().zip(&mut self.taken[rail]) {
                queue.iter().for_each(|queue| queue.empty_into(taken));
            }
        }
    }

    /// Posts the receives that were held back, just before a queue pair connects.
    fn put_to_use(&mut self, queue_pair: &mut QueuePair) -> Result<(), DeviceError> {
        let Some(unconnected) = queue_pair.unconnected.take() else { return Ok(()) };
        let receives = unconnected.receives.take().into_iter();
        // SAFETY: the queue pair is live, and the trait has the transport keep the buffers.
        unsafe { self.receives.post_entries(Target::Own(queue_pair.raw), receives) }
    }

    #[inline]
    pub(super) fn channel(&self, rail: usize, channel: Channel) -> &Arc<CompletionQueue> {
        self.channels[rail][channel as usize].as_ref().expect("a channel is opened before its use")
    }

    fn endpoint(&mut self, rail: usize) -> &mut udcm::Endpoint {
        self.endpoints[rail].as_mut().expect("a rail that uses udcm has an endpoint")
    }

    /// Sends a step by datagram, and keeps it for repeating.
    fn send_step(
        &mut self,
        queue_pair: &mut QueuePair,
        peer: udcm::Address,
        step: &HandshakeBytes,
    ) -> Result<(), DeviceError> {
        queue_pair.handshake = Handshake::Udcm { peer, last_step: *step };
        self.endpoint(queue_pair.rail).send(peer, step)
    }
}

impl Fabric for Verbs {
    type Buffer = Buffer;
    type Memory = Memory;
    type QueuePair = QueuePair;
    type SharedQueue = SharedQueue;
    type Caller = Caller;

    #[inline]
    fn rails(&self) -> &[Capabilities] {
        &self.capabilities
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

    fn open_channel(
        &mut self,
        rail: usize,
        channel: Channel,
        entries: usize,
    ) -> Result<(), DeviceError> {
        let Rail { device, corrected, .. } = &*self.rails[rail];
        let queue = match channel {
            Channel::Main => {
                CompletionQueue::polled(device, rail, entries.max(corrected.min_completions))?
            }
            Channel::Service => CompletionQueue::armed(device, rail, entries)?,
        };
        if let Some(fd) = queue.bell_fd() {
            self.waiter.watch(fd, Source::Service(rail).token())?;
        }
        self.channels[rail][channel as usize] = Some(Arc::new(queue));
        Ok(())
    }

    fn create_shared_queue(
        &mut self,
        rail: usize,
        depth: usize,
    ) -> Result<SharedQueue, DeviceError> {
        SharedQueue::new(&self.rails[rail].device, rail, depth)
    }

    fn create_queue_pair(
        &mut self,
        spec: QueuePairSpec<'_, Self>,
    ) -> Result<QueuePair, DeviceError> {
        let (shared, receive_depth, channel) = match spec.receives {
            Receives::Shared(queue) => (Some(queue.clone()), 0, Channel::Main),
            Receives::Own { depth, channel } => (None, depth, channel),
        };
        let parts = Parts {
            kind: ibv_qp_type::IBV_QPT_RC,
            tag: Some(spec.tag),
            sends: Arc::clone(self.channel(spec.rail, Channel::Main)),
            receives: Arc::clone(self.channel(spec.rail, channel)),
            shared,
            send_depth: spec.send_depth,
            receive_depth,
            inline_bytes: spec.inline_bytes,
        };
        let owned = loop {
            match OwnedQp::new(&self.rails[spec.rail].device, parts.clone()) {
                // Parked queue pairs may hold what the device has run out of.
                Err(_) if self.parked.len() > 0 => {
                    (0..self.rails.len()).for_each(|rail| self.save_completions(rail));
                    self.parked.release_oldest();
                }
                made => break Arc::new(made?),
            }
        };
        let rail = &self.rails[spec.rail];
        owned.apply(rail.initialize())?;
        let handshake = Handshake::NotBegun;
        Ok(QueuePair {
            raw: owned.raw(),
            rail: spec.rail,
            tag: spec.tag,
            handshake,
            owned,
            unconnected: (rail.corrected.flush_loses_completions)
                .then(|| Box::new(Unconnected::new(&self.parked))),
        })
    }

    #[inline]
    fn number(&self, queue_pair: &QueuePair) -> u32 {
        queue_pair.owned.number()
    }

    fn places_in_order(&self, queue_pair: &QueuePair) -> bool {
        queue_pair.owned.places_in_order()
    }

    #[inline(always)]
    fn post(
        &mut self,
        queue_pair: &QueuePair,
        request: Request<'_, Self>,
    ) -> Result<(), DeviceError> {
        if self.sends.push(queue_pair.rail, request) { self.submit(queue_pair) } else { Ok(()) }
    }

    #[inline(always)]
    fn submit(&mut self, queue_pair: &QueuePair) -> Result<(), DeviceError> {
        // SAFETY: the queue pair is live. Borrowed bytes are submitted within their `post`, and
        // the trait has the transport keep all other memory while a queue may touch it.
        unsafe { self.sends.submit(queue_pair.raw) }
    }

    #[inline]
    fn post_receives<'a>(
        &mut self,
        target: Receiver<'_, Self>,
        offset: usize,
        receives: impl Iterator<Item = (u64, &'a Buffer)>,
    ) -> Result<(), DeviceError> {
        let target = match target {
            Receiver::Shared(queue) => Target::Shared(queue.raw()),
            Receiver::Own(QueuePair { unconnected: Some(unconnected), .. }) => {
                unconnected.receives.borrow_mut().extend(lists::entries(offset, receives));
                return Ok(());
            }
            Receiver::Own(queue_pair) => Target::Own(queue_pair.raw),
        };
        // SAFETY: the target is borrowed, and the trait has the transport keep the buffers.
        unsafe { self.receives.post(target, offset, receives) }
    }

    #[inline]
    fn poll(&mut self, rail: usize, channel: Channel) -> Result<usize, DeviceError> {
        let taken = &mut self.taken[rail][channel as usize];
        if !taken.is_empty() {
            return Ok(self.batch.fill_from(taken));
        }
        let queue = self.channels[rail][channel as usize].as_ref();
        queue.expect("a channel is opened before its use").poll(&mut self.batch)
    }

    #[inline]
    fn completion(&self, index: usize) -> Completion {
        self.batch.get(index)
    }

    fn dial(
        &mut self,
        queue_pair: &mut QueuePair,
        to: &Port,
        request: &HandshakeBytes,
    ) -> Result<(), DeviceError> {
        let rail = &self.rails[queue_pair.rail];
        if rail.port.method == Method::Udcm {
            return self.send_step(queue_pair, to.into(), request);
        }
        let manager = self.rdmacm.as_mut().expect("a rail that uses rdmacm has a listener");
        let id = manager.dial(rail, &queue_pair.owned, queue_pair.tag, to, request)?;
        queue_pair.handshake = Handshake::Rdmacm(id);
        Ok(())
    }

    fn answer(
        &mut self,
        queue_pair: &mut QueuePair,
        caller: Caller,
        terms: &Terms,
        accept: &HandshakeBytes,
    ) -> Result<(), DeviceError> {
        self.put_to_use(queue_pair)?;
        match caller.0 {
            Origin::Rdmacm(mut id) => {
                id.accept(&queue_pair.owned, queue_pair.tag, terms, accept)?;
                queue_pair.handshake = Handshake::Rdmacm(Arc::new(id));
                Ok(())
            }
            Origin::Udcm { address, .. } => {
                udcm::connect(&self.rails[queue_pair.rail], &queue_pair.owned, address, terms)?;
                self.send_step(queue_pair, address, accept)
            }
        }
    }

    fn confirm(
        &mut self,
        queue_pair: &mut QueuePair,
        terms: &Terms,
        confirm: &HandshakeBytes,
    ) -> Result<(), DeviceError> {
        self.put_to_use(queue_pair)?;
        match queue_pair.handshake {
            Handshake::NotBegun => Err(DeviceError { call: "confirm", errno: libc::ENOTCONN }),
            Handshake::Rdmacm(ref id) => id.establish(&queue_pair.owned, terms),
            Handshake::Udcm { peer, .. } => {
                udcm::connect(&self.rails[queue_pair.rail], &queue_pair.owned, peer, terms)?;
                self.send_step(queue_pair, peer, confirm)
            }
        }
    }

    fn repeat(&mut self, queue_pair: &mut QueuePair) {
        if let Handshake::Udcm { peer, last_step } = queue_pair.handshake {
            // A failure is one more loss.
            let _ = self.endpoint(queue_pair.rail).send(peer, &last_step);
        }
    }

    fn refuse(&mut self, caller: Caller, reply: &HandshakeBytes) {
        match caller.0 {
            Origin::Rdmacm(id) => id.reject(reply),
            // The reply may be lost.
            Origin::Udcm { rail, address } => _ = self.endpoint(rail).send(address, reply),
        }
    }

    fn halt(&mut self, queue_pair: &mut QueuePair, hang_up: &HandshakeBytes) {
        self.save_completions(queue_pair.rail);
        // The hang-up goes first, since on iWARP the error state would reset the connection.
        match queue_pair.handshake {
            Handshake::NotBegun => {}
            Handshake::Rdmacm(ref id) => id.disconnect(),
            Handshake::Udcm { peer, .. } => _ = self.send_step(queue_pair, peer, hang_up),
        }
        queue_pair.stop();
    }

    fn abort(&mut self, queue_pair: &mut QueuePair, hang_up: &HandshakeBytes) {
        match &queue_pair.handshake {
            Handshake::Rdmacm(id) if self.rails[queue_pair.rail].device.iwarp => {
                id.ignore_events();
                self.save_completions(queue_pair.rail);
                queue_pair.stop();
            }
            _ => self.halt(queue_pair, hang_up),
        }
    }

    fn next_signal(&mut self) -> Option<Signal<Self>> {
        self.take_signal()
    }

    fn wake_helper(&mut self) {
        self.waiter.wake();
    }

    fn apply_atomic(&mut self, rail: usize, at: Remote, operation: Atomic) -> Option<u64> {
        self.registrar.apply_atomic(rail, at, operation)
    }

    #[inline]
    fn store_result(&mut self, memory: &Memory, value: u64) {
        memory.store(value);
    }
}

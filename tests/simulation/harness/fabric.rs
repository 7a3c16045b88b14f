//! `Fabric` on the device model. It counts calls, fails the chosen one, and lets the rest of the
//! world run on while the helper thread is in one.

use std::cell::Cell;
use std::rc::Rc;

use device_model::{self as model, QpState};
use mca_btl_verbs::protocol::fabric::{
    Access, AsyncEvent, Capabilities, CqKind, Fabric, MAX_RAILS, PrivateData, QpAttributes, QpSpec,
    Receives,
};
use mca_btl_verbs::protocol::fault::DeviceError;
use mca_btl_verbs::protocol::wire::modex::{Method, Port};

use super::Kind;
use super::connect::{Message, ReplyTo};
use super::handles::{Cq, Handle};
use super::heap::Scope;
use super::host::{Host, Loans, refusal};
use super::memory::{Area, Piece, Registered};
use super::queues::{Handshake, Queue, QueueId, QueuePair};

pub struct Simulated {
    host: Rc<Host>,
    capabilities: Vec<Capabilities>,
    cqs: [[Option<Rc<Queue>>; 2]; MAX_RAILS],
}

/// Lets other threads and hosts run both before a verb takes effect and after.
struct Verb {
    host: Rc<Host>,
    _scope: Scope,
}

impl Verb {
    fn pause(&self) {
        if let Some(world) = self.host.serving.get().filter(|_| !std::thread::panicking()) {
            // SAFETY: `World::serve` does not touch the world while this is set.
            unsafe { (*world).run_during_verb() };
        }
    }
}

impl Drop for Verb {
    fn drop(&mut self) {
        self.pause();
    }
}

impl Simulated {
    pub fn new(host: &Rc<Host>) -> Self {
        host.is_listening.set(true);
        for mut rail in host.rails.iter().map(|rail| rail.borrow_mut()) {
            (rail.is_released, rail.is_service_muted) = (false, false);
        }
        let describe = |rail| host.rail(rail).setup.capabilities(host.rank, rail);
        let capabilities = (0..host.rails.len()).map(describe).collect();
        Self { host: Rc::clone(host), capabilities, cqs: Default::default() }
    }

    fn enter(&self) -> Verb {
        let verb = Verb { host: Rc::clone(&self.host), _scope: self.host.enter() };
        verb.pause();
        verb
    }

    fn cq(&self, rail: usize, kind: CqKind) -> &Rc<Queue> {
        self.cqs[rail][kind as usize].as_ref().expect("the queue has been created")
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        self.host.events.take();
    }
}

impl Fabric for Simulated {
    type Host = Handle<Host>;
    type Buffer = Piece;
    type Memory = Registered;
    type Cq = Cq;
    type Srq = Handle<Queue>;
    type QueuePair = Handle<QueuePair>;
    type Connection = Rc<QueuePair>;
    type ReplyTo = ReplyTo;

    fn host(&self) -> Handle<Host> {
        Handle(Rc::clone(&self.host))
    }

    fn rails(&self) -> &[Capabilities] {
        &self.capabilities
    }

    fn is_port_active(&mut self, rail: usize) -> bool {
        let _verb = self.enter();
        assert!(!self.host.rail(rail).is_released);
        !self.host.network.borrow().is_port_down(self.host.rail(rail).lid)
    }

    fn release_rail(&mut self, rail: usize) {
        let _verb = self.enter();
        self.cqs[rail] = Default::default();
        let rail = &mut *self.host.rail(rail);
        assert_eq!((rail.queue_pairs.len(), rail.queues), (0, 0), "a rail was let go in use");
        rail.is_released = true;
    }

    fn allocate(
        &mut self,
        rail: usize,
        count: usize,
        bytes: usize,
        access: Access,
    ) -> Result<Vec<Piece>, DeviceError> {
        let mut pieces = Vec::with_capacity(count);
        let _verb = self.enter();
        self.host.may_fail("ibv_reg_mr")?;
        if self.host.refuses_memory.get() {
            return Err(DeviceError { call: "ibv_reg_mr", errno: libc::ENOMEM });
        }
        assert!(count > 0 && bytes > 0 && bytes.is_multiple_of(64));
        let remote = model::Access::REMOTE_READ | model::Access::REMOTE_WRITE;
        let rights = model::Access::LOCAL_WRITE
            | if access == Access::Remote { remote } else { model::Access::LOCAL_READ };
        let area = Rc::new(Area::new(&self.host, rail..rail + 1, count * bytes, rights)?);
        pieces.extend((0..count).map(|i| Piece::new(&area, i * bytes..(i + 1) * bytes)));
        Ok(pieces)
    }

    fn create_cq(&mut self, rail: usize, kind: CqKind, entries: usize) -> Result<Cq, DeviceError> {
        let _verb = self.enter();
        self.host.may_fail("ibv_create_cq")?;
        let id = self.host.rail(rail).device.create_cq(entries as u32).unwrap();
        if kind == CqKind::Service {
            self.host.rail(rail).arm(id);
        }
        let queue = Queue::new(&self.host, rail, QueueId::Completions(id));
        assert!(self.cqs[rail][kind as usize].replace(Rc::clone(&queue)).is_none());
        Ok(Cq { queue, polled: Vec::new() })
    }

    fn create_srq(&mut self, rail: usize, depth: usize) -> Result<Handle<Queue>, DeviceError> {
        let _verb = self.enter();
        self.host.may_fail("ibv_create_srq")?;
        assert!(depth <= self.capabilities[rail].max_shared_depth);
        let id = self.host.rail(rail).device.create_srq(0, depth as u32, 1).unwrap();
        Ok(Handle(Queue::new(&self.host, rail, QueueId::Receives(id))))
    }

    fn create_qp(
        &mut self,
        spec: QpSpec<'_, Self>,
    ) -> Result<(Handle<QueuePair>, Rc<QueuePair>), DeviceError> {
        let _verb = self.enter();
        self.host.may_fail("ibv_create_qp")?;
        let queue_pairs: usize =
            self.host.rails.iter().map(|it| it.borrow().queue_pairs.len()).sum();
        assert!(queue_pairs < self.host.max_queue_pairs.get(), "too many queue pairs");
        let (shared, receive_depth, cq) = match spec.receives {
            Receives::Shared(queue) => (Some(&queue.0), 0, CqKind::Main),
            Receives::Own { depth, cq } => (None, depth, cq),
        };
        let [sends, receives] = [CqKind::Main, cq].map(|c| self.cq(spec.rail, c));
        let rail = &mut *self.host.rail(spec.rail);
        let created = rail.device.create_qp(model::QpSpec {
            send_cq: sends.cq(),
            receive_cq: receives.cq(),
            srq: shared.map(|queue| queue.srq()),
            send_depth: spec.send_depth as u32,
            receive_depth: receive_depth as u32,
            send_sges: 1,
            receive_sges: 1,
            inline_bytes: spec.inline_bytes as u32,
            ..Default::default()
        });
        assert_ne!(created, Err(model::Error::TooLarge));
        let id = created.map_err(refusal("ibv_create_qp"))?;
        rail.device.modify_qp(id, QpState::Init, &Default::default()).unwrap();
        rail.queue_pairs.insert(id, Loans { context: spec.context, ..Loans::default() });
        if shared.is_some() {
            self.host.network.borrow_mut().sharers.insert((rail.lid, id));
        }
        let queue_pair = Rc::new(QueuePair {
            host: Rc::clone(&self.host),
            rail: spec.rail,
            id,
            context: spec.context,
            handshake: Cell::new(None),
            _queues: [sends, receives].into_iter().chain(shared).cloned().collect(),
        });
        Ok((Handle(Rc::clone(&queue_pair)), queue_pair))
    }

    fn places_in_order(&self, queue_pair: &Rc<QueuePair>) -> bool {
        self.host.rail(queue_pair.rail).setup.profile.writes_in_order
    }

    fn connect(
        &mut self,
        queue_pair: &mut Rc<QueuePair>,
        to: &Port,
        request: &PrivateData,
    ) -> Result<(), DeviceError> {
        let _verb = self.enter();
        self.host.may_fail("rdma_connect")?;
        if self.host.rail(queue_pair.rail).setup.kind == Kind::InfiniBand {
            queue_pair.send_step(to.lid.get(), request);
        } else {
            let number = self.host.network.borrow_mut().next_serial();
            queue_pair.open_end(to.lid.get(), (number, true), Message::Request(*request));
        }
        Ok(())
    }

    fn accept(
        &mut self,
        queue_pair: &mut Rc<QueuePair>,
        mut requester: ReplyTo,
        attributes: &QpAttributes,
        accept: &PrivateData,
    ) -> Result<(), DeviceError> {
        let _verb = self.enter();
        self.host.may_fail("rdma_accept")?;
        queue_pair.connect(requester.from, attributes, true);
        match requester.take_end() {
            Some(end) => queue_pair.open_end(requester.from, end, Message::Accept(*accept)),
            None => queue_pair.send_step(requester.from, accept),
        }
        if self.host.rail(queue_pair.rail).setup.kind == Kind::Iwarp {
            self.host.raise(AsyncEvent::Established { context: queue_pair.context });
        }
        Ok(())
    }

    fn establish(
        &mut self,
        queue_pair: &mut Rc<QueuePair>,
        attributes: &QpAttributes,
        ready: &PrivateData,
    ) -> Result<(), DeviceError> {
        let _verb = self.enter();
        self.host.may_fail("rdma_establish")?;
        let (to, handshake) =
            queue_pair.handshake.get().expect("the queue pair has sent its request");
        queue_pair.connect(to, attributes, false);
        let kind = self.host.rail(queue_pair.rail).setup.kind;
        match handshake {
            Handshake::Datagrams(_) => queue_pair.send_step(to, ready),
            Handshake::Managed(_) if kind == Kind::Iwarp => {}
            Handshake::Managed(end) => {
                self.host.tell(queue_pair.rail, to, end, Message::Established)
            }
        }
        Ok(())
    }

    fn method_of(&self, queue_pair: &Rc<QueuePair>) -> Method {
        self.host.rail(queue_pair.rail).setup.port(self.host.rank, queue_pair.rail).method
    }

    fn resend(&mut self, queue_pair: &mut Rc<QueuePair>) {
        let _verb = self.enter();
        if let Some((to, Handshake::Datagrams(step))) = queue_pair.handshake.get() {
            queue_pair.send_step(to, &step);
        }
    }

    fn reject(&mut self, requester: ReplyTo, reply: &PrivateData) {
        let _verb = self.enter();
        requester.reject(reply);
    }

    fn disconnect(&mut self, queue_pair: &mut Rc<QueuePair>, disconnection: &PrivateData) {
        let is_iwarp = self.host.rail(queue_pair.rail).setup.kind == Kind::Iwarp;
        self.host.orderly_closes.update(|count| count + usize::from(is_iwarp));
        self.abort(queue_pair, disconnection);
    }

    fn abort(&mut self, queue_pair: &mut Rc<QueuePair>, disconnection: &PrivateData) {
        let _verb = self.enter();
        let mut rail = self.host.rail(queue_pair.rail);
        rail.device.modify_qp(queue_pair.id, QpState::Error, &Default::default()).unwrap();
        let stopped = Loans { context: queue_pair.context, is_stopped: true, ..Loans::default() };
        rail.queue_pairs.insert(queue_pair.id, stopped);
        drop(rail);
        match queue_pair.handshake.get() {
            None => {}
            Some((to, Handshake::Datagrams(_))) => queue_pair.send_step(to, disconnection),
            Some((to, Handshake::Managed(end))) => self.host.disconnect(queue_pair.rail, to, end),
        }
    }

    fn mute_service(&mut self, is_muted: bool) {
        let _verb = self.enter();
        for (index, rail) in self.host.rails.iter().enumerate() {
            rail.borrow_mut().is_service_muted = is_muted;
            let cq = self.cqs[index][CqKind::Service as usize].as_ref().filter(|_| !is_muted);
            cq.inspect(|queue| rail.borrow_mut().arm(queue.cq()));
        }
    }

    fn next_event(&mut self) -> Option<AsyncEvent<Self>> {
        let _verb = self.enter();
        self.host.events.borrow_mut().pop_front()
    }
}

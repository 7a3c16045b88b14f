//! Handles to queues and queue pairs, which free themselves in any order.

use std::cell::Cell;
use std::rc::Rc;

use device_model::{self as model, CqId, Lid, QpAttributes, QpId, QpState, SrqId};
use mca_btl_verbs::protocol::fabric::{self, PrivateData};

use super::Kind;
use super::connect::{Connection, End, Message};
use super::heap::Scope;
use super::host::Host;

/// A queue on a device, destroyed with the last queue pair that uses it.
pub struct Queue {
    pub host: Rc<Host>,
    pub rail: usize,
    id: QueueId,
}

pub enum QueueId {
    Completions(CqId),
    Receives(SrqId),
}

impl Queue {
    pub fn new(host: &Rc<Host>, rail: usize, id: QueueId) -> Rc<Self> {
        host.rail(rail).queues += 1;
        Rc::new(Self { host: Rc::clone(host), rail, id })
    }

    pub fn cq(&self) -> CqId {
        let QueueId::Completions(id) = self.id else { unreachable!("it takes completions") };
        id
    }

    pub fn srq(&self) -> SrqId {
        let QueueId::Receives(id) = self.id else { unreachable!("it takes receives") };
        id
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let rail = &mut *self.host.rail(self.rail);
        rail.queues -= 1;
        _ = match self.id {
            QueueId::Completions(id) => rail.device.destroy_cq(id),
            QueueId::Receives(id) => {
                rail.shared_receives.retain(|_, (queue, _)| *queue != id);
                rail.device.destroy_srq(id)
            }
        };
    }
}

pub struct QueuePair {
    pub host: Rc<Host>,
    pub rail: usize,
    pub id: QpId,
    pub context: u64,
    pub handshake: Cell<Option<(Lid, Handshake)>>,
    pub _queues: Vec<Rc<Queue>>,
}

#[derive(Clone, Copy)]
pub enum Handshake {
    /// The last step that was sent.
    Datagrams(PrivateData),
    Managed(End),
}

impl QueuePair {
    pub fn send_step(&self, to: Lid, step: &PrivateData) {
        self.handshake.set(Some((to, Handshake::Datagrams(*step))));
        self.host.send_datagram(self.rail, to, step);
    }

    pub fn open_end(&self, to: Lid, end: End, message: Message) {
        self.handshake.set(Some((to, Handshake::Managed(end))));
        let connection =
            Connection { context: self.context, queue_pair: self.id, is_joined: !end.1 };
        self.host.connections.borrow_mut().insert(end, connection);
        self.host.tell(self.rail, to, end, message);
    }

    /// A send that finds a per-peer queue empty fails at once, so that the test does.
    pub fn connect(&self, to: Lid, agreed: &fabric::QpAttributes, passive: bool) {
        let rail = &mut *self.host.rail(self.rail);
        let remote_qp = QpId(agreed.remote_number);
        let may_wait = self.host.network.borrow().sharers.contains(&(to, remote_qp));
        assert!(agreed.mtu_bytes <= rail.setup.mtu_bytes.into(), "the MTU is more than the port's");
        let attributes = QpAttributes {
            remote_lid: to,
            remote_qp,
            mtu_bytes: agreed.mtu_bytes as u16,
            send_psn: agreed.local_psn,
            receive_psn: agreed.remote_psn,
            max_reads: agreed.read_depth,
            max_remote_reads: agreed.read_depth,
            rnr_retry: if may_wait { model::RNR_RETRY_FOREVER } else { 0 },
            // iWARP leaves a silent peer to TCP, which waits longer than any test.
            timeout: if rail.setup.kind == Kind::Iwarp { 0 } else { 14 },
            passive,
            ..QpAttributes::default()
        };
        // On iWARP the other end may have closed the connection already.
        if rail.device.qp_state(self.id) != Some(QpState::Error) {
            rail.device.connect_qp(self.id, &attributes).unwrap();
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let _scope = Scope::simulator();
        if let Some((to, Handshake::Managed(end))) = self.handshake.get() {
            self.host.disconnect(self.rail, to, end);
        }
        let rail = &mut *self.host.rail(self.rail);
        _ = rail.device.destroy_qp(self.id);
        rail.queue_pairs.remove(&self.id);
        self.host.network.borrow_mut().sharers.remove(&(rail.lid, self.id));
    }
}

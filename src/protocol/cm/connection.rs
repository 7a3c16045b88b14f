//! The connection manager's record of one queue pair, and the handshake's words about it.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use super::provision::{Claim, Made};
use crate::protocol::fabric::{Fabric, PrivateData, QpAttributes};
use crate::protocol::ids::{EndpointId, QpId};
use crate::protocol::qp::{Role, Unconnected};
use crate::protocol::wire::VERSION;
use crate::protocol::wire::handshake::{CmKind, CmMessage, QpInfo, RMA_ROLE};
use crate::protocol::wire::modex::Name;

/// A step is resent after as long again as it has waited, within these bounds.
const MIN_RESEND: Duration = Duration::from_millis(100);
const MAX_RESEND: Duration = Duration::from_secs(2);

const PSN_MASK: u32 = (1 << 24) - 1;

/// This process, as its handshakes name it.
#[derive(Clone, Copy)]
pub struct Identity {
    pub name: Name,
    pub token: u64,
}

impl Identity {
    /// Whether a step is for this start of this process. Only a request has the whole token.
    pub fn is_addressed_by(self, message: &CmMessage) -> bool {
        match message.kind {
            CmKind::Request => message.token.get() == self.token,
            _ => message.token.get() as u32 == self.token as u32,
        }
    }

    /// An answer that comes with no queue pair of ours.
    pub fn rejection(self, of: &CmMessage, kind: CmKind) -> PrivateData {
        let token = of.incarnation.get().into();
        CmMessage { role: of.role, answers: of.serial, ..self.message(kind, token) }.encode()
    }

    fn message(self, kind: CmKind, token: u64) -> CmMessage {
        CmMessage {
            version: VERSION,
            kind,
            role: 0,
            token: token.into(),
            job: self.name.job.into(),
            rank: self.name.rank.into(),
            incarnation: (self.token as u32).into(),
            serial: 0.into(),
            answers: 0.into(),
            qp: QpInfo::default(),
        }
    }
}

pub enum Stage<F: Fabric> {
    /// The peer has yet to answer, so the queue pair is still here.
    Unconnected(Unconnected<F>),
    /// Its endpoint has it.
    Connected,
    Stopped,
}

pub struct Connection<F: Fabric> {
    pub handle: F::Connection,
    pub stage: Stage<F>,
    pub id: QpId,
    pub rail: usize,
    pub role: Role,
    pub claim: Claim,
    pub info: QpInfo,
    /// False for the passive end of a process's connection to itself.
    pub is_for_sending: bool,
    /// What its endpoint's count was when it was made.
    pub revivals: u32,
    /// The peer's token, or just the lower half.
    token: u64,
    serial: u32,
    /// 0 until the peer has named its queue pair.
    peer_serial: u32,
    /// How long the handshake has gone unanswered.
    waited: Duration,
}

impl<F: Fabric> Connection<F> {
    pub fn new(made: Made<F>, serial: u32, token: u64, revivals: u32) -> Self {
        let Made { connection: handle, qp, info, claim } = made;
        let (id, rail, role, stage) = (qp.id, qp.rail, qp.role, Stage::Unconnected(qp));
        let (peer_serial, waited) = (0, Duration::ZERO);
        Self {
            handle,
            stage,
            id,
            rail,
            role,
            claim,
            info,
            is_for_sending: true,
            revivals,
            token,
            serial,
            peer_serial,
            waited,
        }
    }

    pub fn is_unconnected(&self) -> bool {
        matches!(self.stage, Stage::Unconnected(_))
    }

    pub fn peer_serial(&self) -> u32 {
        self.peer_serial
    }

    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Whether a step other than a request is about this queue pair.
    pub fn is_meant_by(&self, message: &CmMessage) -> bool {
        match message.answers.get() {
            0 => self.peer_serial == message.serial.get() && message.serial != 0,
            serial => self.serial == serial,
        }
    }

    /// How long to wait before the last step is sent again.
    pub fn next_pause(&mut self) -> Duration {
        let pause = self.waited.clamp(MIN_RESEND, MAX_RESEND);
        self.waited += pause;
        pause
    }

    pub fn message(&self, from: Identity, kind: CmKind) -> PrivateData {
        CmMessage {
            role: if let Role::Messages { queue } = self.role { queue } else { RMA_ROLE },
            serial: self.serial.into(),
            answers: self.peer_serial.into(),
            qp: self.info,
            ..from.message(kind, self.token)
        }
        .encode()
    }

    /// Takes the peer's request or reply, and the smaller of each limit.
    pub fn agree(&mut self, own: Identity, peer: &CmMessage) -> (Unconnected<F>, QpAttributes) {
        let Stage::Unconnected(qp) = std::mem::replace(&mut self.stage, Stage::Connected) else {
            unreachable!("a queue pair is connected once");
        };
        (self.peer_serial, self.token) = (peer.serial.get(), peer.incarnation.get().into());
        let first_psn =
            |incarnation: u32, serial| incarnation.wrapping_add(serial << 12) & PSN_MASK;
        let attributes = QpAttributes {
            remote_number: peer.qp.number.get(),
            local_psn: first_psn(own.token as u32, self.serial),
            remote_psn: first_psn(peer.incarnation.get(), self.peer_serial),
            mtu_bytes: 1 << self.info.mtu_log2.min(peer.qp.mtu_log2),
            read_depth: self.info.read_depth.min(peer.qp.read_depth),
        };
        (qp, attributes)
    }
}

/// Every connection of the process, by its queue pair.
pub struct Connections<F: Fabric> {
    /// Ordered, so that an endpoint's are together.
    table: BTreeMap<QpId, Connection<F>>,
    serial: u32,
}

impl<F: Fabric> Connections<F> {
    pub fn new() -> Self {
        Self { table: Default::default(), serial: 0 }
    }

    /// The identifier and the serial for a new one.
    pub fn reserve(&mut self, endpoint: EndpointId) -> (QpId, u32) {
        loop {
            self.serial += 1;
            let id = QpId::new(endpoint, self.serial);
            if !self.table.contains_key(&id) {
                return (id, self.serial);
            }
        }
    }

    pub fn insert(&mut self, connection: Connection<F>) -> &mut Connection<F> {
        self.table.entry(connection.id).or_insert(connection)
    }

    pub fn remove(&mut self, id: QpId) -> Connection<F> {
        self.table.remove(&id).expect("the connection exists")
    }

    /// In any stage.
    pub fn get(&mut self, id: QpId) -> Option<&mut Connection<F>> {
        self.table.get_mut(&id)
    }

    /// Those of an endpoint that have not stopped.
    pub fn of(&self, endpoint: EndpointId) -> impl Iterator<Item = &Connection<F>> {
        let later = self.table.range(QpId::new(endpoint, 0)..).map(|(_, connection)| connection);
        let own = later.take_while(move |connection| connection.id.endpoint() == endpoint);
        own.filter(|connection| !matches!(connection.stage, Stage::Stopped))
    }

    pub fn unconnected_on(&self, rail: usize) -> Vec<QpId> {
        let is_chosen = |it: &&Connection<F>| it.rail == rail && it.is_unconnected();
        self.table.values().filter(is_chosen).map(|it| it.id).collect()
    }
}

impl<F: Fabric> Index<QpId> for Connections<F> {
    type Output = Connection<F>;

    fn index(&self, id: QpId) -> &Connection<F> {
        &self.table[&id]
    }
}

impl<F: Fabric> IndexMut<QpId> for Connections<F> {
    fn index_mut(&mut self, id: QpId) -> &mut Connection<F> {
        self.get(id).expect("the connection exists")
    }
}

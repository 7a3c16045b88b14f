//! Packets, and the wire that carries them.

use std::collections::{BTreeSet, VecDeque};

use crate::{Lid, QpId, Status};

/// The longest payload of a packet.
pub const MAX_MTU_BYTES: usize = 4096;

/// Carries packets between devices.
///
/// Packets from one reliable queue pair must arrive once and in order, unless their destination
/// is unreachable from then on: the model does not retransmit. Those of different queue pairs may
/// pass each other. Datagrams may be dropped, repeated and reordered.
pub trait Wire {
    /// Sends a packet, calling `fill` on room for its `header.length` bytes of payload.
    /// Returns false, without calling `fill`, if there is no room now.
    fn transmit(&mut self, header: &Header, fill: impl FnOnce(&mut [u8])) -> bool;

    /// Whether a device at `lid` will answer in the end. Slowness alone never fails a request.
    fn is_reachable(&mut self, lid: Lid) -> bool;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Kind {
    #[default]
    Datagram,
    Send,
    /// A send whose `key` is its immediate data.
    SendWithImmediate,
    Write,
    Read,
    FetchAdd,
    CompareSwap,
    /// Part of what request number `address` fetched, `total` bytes in.
    Response,
    /// The first `address` requests are done.
    Ack,
    /// Request number `address` failed with `status`.
    Nak,
    /// Stands for a run of fruitless retries, which ends in `status` unless `Resumed` follows.
    Stalled,
    Resumed,
}

/// A packet's header: plain data that can be copied between processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Header {
    /// The port that it comes from.
    pub source: Lid,
    /// The port that it goes to.
    pub destination: Lid,
    /// The queue pair that it comes from.
    pub source_qp: QpId,
    /// The queue pair that it goes to.
    pub destination_qp: QpId,
    /// Bytes of payload.
    pub length: u16,
    pub(crate) mtu_bytes: u16,
    pub(crate) address: u64,
    pub(crate) key: u32,
    /// The length of the whole message.
    pub(crate) total: u32,
    pub(crate) psn: u32,
    pub(crate) pkey: u16,
    pub(crate) kind: Kind,
    pub(crate) status: Option<Status>,
    pub(crate) last: bool,
    pub(crate) wants_ack: bool,
    pub(crate) solicited: bool,
    pub(crate) rnr_retry: u8,
    /// Reads and atomics that the requester had in flight before this packet.
    pub(crate) reads_in_flight: u8,
}

impl Header {
    /// Whether the wire may drop, repeat or reorder this packet.
    pub fn is_datagram(&self) -> bool {
        self.kind == Kind::Datagram
    }

    /// Whether it comes from a send queue, and is no answer.
    pub fn is_request(&self) -> bool {
        (self.kind as u8) < Kind::Response as u8
    }

    /// A notice to this packet's sender.
    pub(crate) fn answer(&self, kind: Kind, status: Option<Status>) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_qp: self.destination_qp,
            destination_qp: self.source_qp,
            kind,
            status,
            ..Self::default()
        }
    }
}

/// A packet that owns its payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    /// Its header.
    pub header: Header,
    /// Its payload.
    pub payload: Vec<u8>,
}

/// A wire for a simulation, which takes the packets out and delivers them as it likes.
#[derive(Debug, Default)]
pub struct Outbox {
    /// What the device has transmitted, oldest first.
    pub packets: VecDeque<Packet>,
    /// Ports that are dead or cut off. Packets to them vanish.
    pub unreachable: BTreeSet<Lid>,
}

impl Wire for Outbox {
    fn transmit(&mut self, header: &Header, fill: impl FnOnce(&mut [u8])) -> bool {
        let mut payload = vec![0; header.length.into()];
        fill(&mut payload);
        if self.is_reachable(header.destination) {
            self.packets.push_back(Packet { header: *header, payload });
        }
        true
    }

    fn is_reachable(&mut self, lid: Lid) -> bool {
        !self.unreachable.contains(&lid)
    }
}

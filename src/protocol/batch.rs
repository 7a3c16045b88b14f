//! What progress hands to the layer above, which makes its calls without the lock and then hands the
//! batch back.

use std::ops::Range;

use super::fabric::{Buffer, Fabric};
use super::fault::{Failure, WireError};
use super::frame::OWN_TAG;
use super::lane::LaneId;
use super::pack;
use super::peer::PeerId;
use super::work_id::Home;

/// The types that the layer above lends to the transport.
pub trait Client {
    /// A message that waits in ordinary memory. Its bytes do not change meanwhile.
    type Message: AsRef<[u8]>;
    /// Names a put, a get or an atomic.
    type Cookie;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A message is with the device; a put is placed; a get or an atomic has its result.
    Done,
    Unreachable,
}

pub struct Arrival<V> {
    pub peer: PeerId,
    pub tag: u8,
    /// Aligned to 8, and good until the batch is recycled.
    pub view: V,
}

/// A receive buffer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub rail: usize,
    pub home: Home,
    pub slot: u32,
}

/// Memory that a batch's arrivals point into.
#[derive(Clone, Copy)]
pub(super) enum Loan {
    Buffer(Place),
    Ring(LaneId),
}

pub struct Batch<F: Fabric, C: Client> {
    /// To be reported before the outcomes that they caused.
    pub failures: Vec<Failure>,
    pub arrivals: Vec<Arrival<<F::Buffer as Buffer>::View>>,
    pub sent: Vec<(C::Message, Outcome)>,
    pub transfers: Vec<(C::Cookie, Outcome)>,
    /// A registration of the transport's own has failed: idle cached ones should make way.
    pub wants_memory: bool,
    pub(super) loans: Vec<Loan>,
}

impl<F: Fabric, C: Client> Batch<F, C> {
    pub(super) fn new() -> Box<Self> {
        Box::new(Self {
            failures: Vec::new(),
            arrivals: Vec::new(),
            sent: Vec::new(),
            transfers: Vec::new(),
            wants_memory: false,
            loans: Vec::new(),
        })
    }

    /// How much there is to report.
    #[inline]
    pub fn events(&self) -> usize {
        self.loans.len()
            + self.sent.len()
            + self.transfers.len()
            + self.failures.len()
            + usize::from(self.wants_memory)
    }

    #[cold]
    pub(super) fn clear_outcomes(&mut self) {
        self.failures.clear();
        self.sent.clear();
        self.transfers.clear();
        self.wants_memory = false;
    }

    /// Adds the message or the pack at `payload`. The caller adds the loan.
    #[inline(always)]
    pub(super) fn add_frame(
        &mut self,
        peer: PeerId,
        tag: u8,
        buffer: &F::Buffer,
        payload: Range<usize>,
    ) -> Result<(), WireError> {
        if tag == OWN_TAG {
            return self.add_pack(peer, buffer, payload);
        }
        self.arrivals.push(Arrival { peer, tag, view: buffer.view(payload) });
        Ok(())
    }

    #[inline(never)]
    fn add_pack(
        &mut self,
        peer: PeerId,
        buffer: &F::Buffer,
        pack: Range<usize>,
    ) -> Result<(), WireError> {
        pack::read(buffer, pack, |tag, range| {
            self.arrivals.push(Arrival { peer, tag, view: buffer.view(range) });
        })
    }
}

//! A model of a verbs device: a requester and a responder that exchange packets.
//!
//! A [`Device`] does no I/O and reads no clock. It reaches bytes through a [`Memory`] and other
//! devices through a [`Wire`]; [`HeapMemory`] and [`Outbox`] serve a simulation. Its owner drives it:
//!
//! 1. The verbs: [`Device::register`], [`Device::create_qp`], [`Device::post_send`],
//!    [`Device::poll_cq`] and their kin.
//! 2. [`Device::receive`], for each packet that the wire delivers.
//! 3. [`Device::step`], while [`Device::has_work`]: it transmits, answers and places data.
//! 4. [`Device::tick`], now and then, with the time: it gives up on peers that do not answer.
//! 5. [`Device::next_event`] and [`Device::take_violations`], for what the device has to say.
//!
//! The model is strict where software devices are lenient. A broken rule of verbs is a
//! [`Violation`], kept apart from the failures that a correct program may meet. A [`Profile`] says
//! what the device can do and how awkwardly it does it.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod device;
mod engine;
mod memory;
mod profile;
mod queue_pair;
mod queues;
mod report;
mod requester;
mod responder;
mod table;
mod verbs;
mod wire;

pub use device::Device;
pub use memory::{Access, HeapMemory, Memory, Region};
pub use profile::Profile;
pub use report::{Counters, Error, Event, Violation};
pub use verbs::{
    Atomic, Completion, CqId, Destination, GRH_BYTES, Lid, Opcode, Operation, Payload,
    QpAttributes, QpId, QpSpec, QpState, RNR_RETRY_FOREVER, Remote, SendRequest, Service, Sge,
    SrqId, Status,
};
pub use wire::{Header, MAX_MTU_BYTES, Outbox, Packet, Wire};

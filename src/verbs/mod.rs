//! `Fabric` on libibverbs and librdmacm. Every handle frees itself, and keeps its parents alive.
//!
//! `open` gathers `facts` about each port, lets `choice` judge them, and makes a `rail` of each
//! port that passes, with the corrections in `quirks`. `fabric` then hands each call to the file
//! that owns the mechanism.

mod choice;
mod connector;
mod context;
mod device;
mod events;
mod fabric;
mod facts;
mod fallback;
mod host;
mod memory;
mod open;
mod options;
mod parking;
mod post;
mod queue_pair;
mod queues;
mod quirks;
mod rail;
mod rdmacm;
mod registrar;
mod removals;
mod sigpipe;
mod survey;
mod sys;
mod udcm;
mod waiter;

pub use fabric::{Connection, Host, ReplyTo, Speed, Verbs};
pub use host::{memlock_limit_bytes, page_bytes, pci_driver, ulimit_bytes};
pub use memory::{Buffer, Memory, View};
pub use open::survey;
pub use options::{BadSubnet, Filter, Options, Subnet};
pub use post::QueuePair;
pub use queue_pair::Tuning;
pub use queues::{Cq, Srq};
pub use quirks::{ATOMICS_QUIRK, Correction, INLINE_QUIRK, PortQuirk, QUIRKS, Quirk};
pub use registrar::{Registrar, Registration, Rights};
pub use sigpipe::without_sigpipe;
pub use survey::{Finding, Survey, Unusable};
pub use waiter::Waiter;

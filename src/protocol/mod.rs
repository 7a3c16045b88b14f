//! The transport's logic. It knows neither verbs nor Open MPI, and reads no clock.
//!
//! Each mechanism is a small state machine in a file of its own, and [`Transport`] joins them.

#![forbid(unsafe_code)]

pub mod budget;
pub mod card;
pub mod config;
pub mod counters;
pub mod fabric;
pub mod fault;
pub mod frame;
pub mod hello;
pub mod pack;
pub mod pairing;
pub mod ring;

mod batch;
mod credits;
mod lane;
mod peer;
mod pool;
mod rail;
mod receive_queue;
mod send_queue;
mod transport;
mod work_id;

pub use batch::{Arrival, Batch, Client, Outcome};
pub use lane::MAX_LANES;
pub use peer::PeerId;
pub use transport::{Action, Staged, Transfer, Transport};

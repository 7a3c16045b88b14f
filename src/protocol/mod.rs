//! The transport's logic. It knows neither verbs nor Open MPI, and reaches both through traits.
//!
//! Calls go down this list, and never up:
//!
//! | Module | Owns |
//! |---|---|
//! | `transport` | The entry points, and the locks |
//! | `helper`, `cm` | Timers and handshakes, and every verb that can block |
//! | `data_path` | All that the lock guards. It hands each completion to its endpoint |
//! | `endpoint` | One peer: its queue pairs, its messages in order, its puts, gets and atomics |
//! | `qp` | One queue pair: its WQEs, credits and eager RDMA rings |
//! | `rail` | One port: its CQEs, free lists and shared receive queues |
//! | `reassembly` | Messages that arrive in pieces |
//! | `wire` | Byte layouts |

#![forbid(unsafe_code)]

pub mod config;
pub mod counters;
pub mod fabric;
pub mod fault;
pub mod pairing;
pub mod plan;
pub mod wire;

mod cm;
mod data_path;
mod endpoint;
mod helper;
mod ids;
mod qp;
mod rail;
mod reassembly;
mod transport;

// The vocabulary that every module has in common.
pub use self::{config::*, counters::*, fabric::*, fault::*, ids::*, wire::modex::*};
pub use data_path::{Event, Frame};
pub use endpoint::{Action, Client, EndpointHandle, Message, Outcome, Report, RmaOperation};
pub use qp::{Count, eager_rdma};
pub use reassembly::Reassembly;
pub use transport::Transport;

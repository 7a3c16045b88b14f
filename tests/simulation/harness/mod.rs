//! The simulator: real transports on modelled devices, in one thread, on a virtual clock.
//!
//! A [`World`] is a pure function of its [`Setup`]. From the bottom up: `network` carries packets
//! and keeps time; `host`, `memory`, `queues`, `connect`, `handles` and `fabric` put the `Fabric`
//! on the device model; `application` uses a transport as ob1 does; `ledger` checks what comes out.

mod application;
mod breaks;
mod connect;
mod fabric;
mod handles;
pub mod heap;
mod host;
mod ledger;
mod memory;
mod network;
mod queues;
mod random;
pub mod scenario;
mod setup;
mod world;

pub use application::{Habits, Step, tag};
pub use breaks::Break;
pub use network::{Cut, Weather};
pub use random::Random;
pub use setup::{Kind, RailSetup, RankSetup, Setup};
pub use world::{World, name_of};

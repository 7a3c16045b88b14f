//! The transport's logic. It knows neither verbs nor Open MPI, and reads no clock.

#![forbid(unsafe_code)]

pub mod card;
pub mod config;
pub mod counters;
pub mod fabric;
pub mod fault;

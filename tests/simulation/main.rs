//! The transport's core on a simulated fabric: seeded, strict, and with a virtual clock.

mod harness;

mod closing;
mod connecting;
mod costs;
mod drivers;
mod eviction;
mod failures;
mod flow_control;
mod hostile;
mod limits;
mod pairing;
mod parsers;
mod patience;
mod recovery;
mod rings;
mod scale;
mod seeds;
mod send_buffers;
mod signaling;
mod transfers;

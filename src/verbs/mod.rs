//! `Fabric` on libibverbs and librdmacm. Every handle frees itself, and keeps its parents alive.

mod options;

pub use options::{BadSubnet, Filter, Options, Subnet};

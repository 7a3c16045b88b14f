//! An RDMA transport for Open MPI on plain verbs.

pub mod protocol;
pub mod settings;
pub mod verbs;

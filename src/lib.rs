//! An RDMA transport for Open MPI on plain verbs.

mod ompi;
pub mod protocol;
pub mod settings;
pub mod verbs;

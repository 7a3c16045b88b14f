//! An RDMA transport for Open MPI on plain verbs.

mod ompi;
pub mod protocol;
pub mod rcache;
pub mod settings;
mod thread;
pub mod verbs;

//! An RDMA transport for Open MPI on plain verbs.

mod lock;
mod ompi;
pub mod protocol;
pub mod rcache;
pub mod selection;
pub mod settings;
mod simd;
mod thread;
pub mod verbs;

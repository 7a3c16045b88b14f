//! An RDMA transport for Open MPI on plain verbs.

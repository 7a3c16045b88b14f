//! Places to run commands and MPI jobs where a verbs device exists.
//!
//! ```text
//! let bed = Bed::guests(&Guests::one())?;
//! let mpi = OpenMpi::host()?;
//! let program = mpi.compile(&[workspace().join("tests/jobs/ring.c")])?;
//! let output = Job::new(&mpi, program).ranks(3).summary().run(&bed)?.checked()?;
//! assert!(output.summary()?.total("messages_sent") > 0);
//! ```
//!
//! A bed starts once and serves many commands, from any number of threads. Whatever it started
//! ends with this process, however this process ends.

mod bed;
mod cache;
mod command;
mod guest;
pub mod instructions;
mod job;
mod launch;
mod open_mpi;
pub mod outside;
mod running;
mod scratch;
mod summary;

pub use anyhow::{Error, Result};
pub use bed::{Adapter, Bed};
pub use cache::{build_release, cached, workspace};
pub use command::{Command, Host};
pub use guest::{Driver, Guests};
pub use job::Job;
pub use open_mpi::OpenMpi;
pub use running::{Output, Running};
pub use summary::{Port, Rank, Summary};

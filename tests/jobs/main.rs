//! Real MPI jobs over the plug-in, through `mpirun`. The programs are in `tests/programs`.
//!
//! The wide matrix of settings runs on the software adapter, and a share of it in guests, where
//! everything is a thousand times slower. Ignored tests are the rest: `make test-full` runs them.

mod adapters;
mod adoption;
mod applications;
mod building;
mod bursts;
mod check;
mod costs;
mod deaths;
mod diagnosis;
mod doctor;
mod exits;
mod fast_paths;
mod gpu;
mod heap;
mod instructions;
mod iwarp;
mod loading;
mod memlock;
mod memory;
mod messages;
mod mpi4py;
mod network;
mod one_sided;
mod outages;
mod packaging;
mod patience;
mod ports;
mod processes;
mod recovery;
mod selection;
mod series;
mod settings;
mod slurm;
mod stage;
mod threads;
mod trial;
mod truncation;
mod tuning_files;
mod valgrind;

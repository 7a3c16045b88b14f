//! The administrator's command. It shares the plug-in's settings, port choice and transport, and
//! runs without an MPI job.

#![deny(unsafe_code)]

mod check;
mod doctor;
mod migrate;
mod open_mpi;
mod reference;
mod sources;
mod tune_file;

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Set up and test btl-verbs, the RDMA transport for Open MPI
#[derive(Parser)]
#[command(name = "btl-verbs", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Say whether a job on this host would run over RDMA, and if not, why
    Doctor(doctor::Arguments),
    /// Test the path between two hosts with the plug-in's own transport, without MPI
    Check(check::Arguments),
    /// Print an MCA parameter file with openib's settings translated
    Migrate {
        /// A file of `name = value` lines, or one for `mpirun --tune`
        file: PathBuf,
    },
    /// Print the reference of parameters and counters, in Markdown
    Parameters,
}

fn main() -> ExitCode {
    // mpirun also takes these with one dash, and job scripts are full of them.
    let words = env::args_os().map(|word| match word.to_str() {
        Some(option @ ("-mca" | "-tune")) => format!("-{option}").into(),
        _ => word,
    });
    let passed = match Arguments::parse_from(words).command {
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Check(arguments) => check::run(&arguments).map(|()| true),
        Command::Migrate { file } => migrate::run(&file),
        Command::Parameters => print(&reference::markdown()).map(|()| true),
    };
    match passed {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("btl-verbs: error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// As `print!`, but a reader that has seen enough, such as `head`, is no failure.
fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

//! The administrator's command. It shares the plug-in's settings, port choice and transport, and
//! runs without an MPI job.

#![deny(unsafe_code)]

mod check;
mod doctor;
mod installation;
mod migrate;
mod open_mpi;
mod plugin;
mod reference;
mod trial;

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Set up and test btl-verbs, the RDMA transport for Open MPI
///
/// The plug-in mca_btl_verbs.so carries Open MPI's messages over InfiniBand, RoCE and iWARP. This
/// command has its settings, port choice and transport, and takes MCA parameters from where a job would.
///
/// The exit status is 0 for success, 1 for a failure that the output explains, and 2 for a wrong
/// command line.
#[derive(Parser)]
#[command(name = "btl-verbs", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Say whether a job on this host would run over RDMA, and if not, why
    ///
    /// It checks the Open MPI on the path, the plug-in, the settings, every RDMA port, the locked-memory
    /// limit and the PML that would win. Each problem comes with a remedy. If there is none, it prints
    /// the mpirun line to use. Run it as the job would run: as the same user, under the batch system.
    Doctor(doctor::Arguments),
    /// Test the path between two hosts with the plug-in's own transport, without MPI
    ///
    /// Start it with --listen on one host, then with that host's name on the other. The two meet over
    /// TCP, connect over RDMA as two ranks would, and verify messages, a put and a get. The listener
    /// serves one caller, whom it does not authenticate.
    Check(check::Arguments),
    /// Run checked MPI jobs and a benchmark between two hosts, and write a report
    ///
    /// It needs mpicc and mpirun on the path, and a current directory that both hosts see.
    Test(trial::Arguments),
    /// Print a parameter file, job script or module file with openib's names replaced
    ///
    /// All else stays as it stands, and so does FILE. Standard error names each line that needs a look.
    Migrate {
        /// By default, or as `-`, standard input
        file: Option<PathBuf>,
    },
    /// Print the reference of parameters and counters, in Markdown
    Parameters,
    /// Write the manual pages
    #[command(hide = true)]
    Man { directory: PathBuf },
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
        Command::Test(arguments) => trial::run(&arguments),
        Command::Migrate { file } => migrate::run(file.as_deref().filter(|file| *file != "-")),
        Command::Parameters => print(reference::markdown()).map(|()| true),
        Command::Man { directory } => clap_mangen::generate_to(Arguments::command(), directory)
            .map(|()| true)
            .map_err(Into::into),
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
fn print(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

//! The beds, for people: run a command in a guest, or show the plug-in at work.

mod demo;

use std::io::{self, Write};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use bed::{Bed, Driver, Guests, OpenMpi, Running};
use clap::Parser;

#[derive(Parser)]
enum Arguments {
    /// Time an MPI job over the plug-in, then pull the link under another
    Demo,
    /// Boot a guest with an RDMA device, run a command there as root, and return its status
    Run(Run),
}

#[derive(clap::Args)]
struct Run {
    /// Soft-RoCE or Soft-iWARP
    #[arg(long, value_enum, default_value = "rxe")]
    driver: Driver,
    /// The devices in each guest
    #[arg(long, default_value_t = 1)]
    devices: usize,
    /// The MTU of their links
    #[arg(long, value_name = "BYTES", default_value_t = 9000)]
    mtu: u32,
    /// Two guests, for mpirun --host guest-a,guest-b
    #[arg(long)]
    two: bool,
    /// With Debian 13's programs, and so Open MPI 5.0
    #[arg(long)]
    debian13: bool,
    /// With the programs of Debian's testing, and so Open MPI 6.0
    #[arg(long, conflicts_with = "debian13")]
    debian14: bool,
    /// Build the plug-in and let Open MPI find it
    #[arg(long)]
    plugin: bool,
    /// When the command is ended
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    time_limit: u64,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

fn main() -> ExitCode {
    let status = match Arguments::parse() {
        Arguments::Demo => demo::run().map(|()| ExitCode::SUCCESS),
        Arguments::Run(arguments) => run(arguments),
    };
    status.unwrap_or_else(|error| {
        eprintln!("bed: {error:#}");
        ExitCode::from(125)
    })
}

fn run(it: Run) -> Result<ExitCode> {
    let mpi = match (it.debian13, it.debian14) {
        (true, _) => OpenMpi::debian13()?,
        (_, true) => OpenMpi::debian14()?,
        _ => OpenMpi::host()?,
    };
    let mut command = mpi.command(&it.command[0]).args(&it.command[1..]);
    if it.plugin {
        let path = format!("{}:SYSTEM_DEFAULT", mpi.plugin()?.with_file_name("").display());
        command = command.env("OMPI_MCA_mca_base_component_path", path);
    }
    let guests = if it.two { Guests::two() } else { Guests::one() };
    let bed = Bed::guests(&Guests {
        driver: it.driver,
        devices: it.devices,
        mtu_bytes: it.mtu,
        ..guests
    })?;
    let command = mpi.prepare_launch(command, &bed)?.time_limit(Duration::from_secs(it.time_limit));
    relay(bed.start(&command)?)
}

/// Passes on a command's output as it comes, and then its status.
fn relay(running: Running) -> Result<ExitCode> {
    let mut shown_bytes = [0, 0];
    loop {
        let is_last = running.is_finished();
        let streams: [(_, &mut dyn Write); 2] =
            [(running.stdout(), &mut io::stdout()), (running.stderr(), &mut io::stderr())];
        for ((text, stream), shown) in streams.into_iter().zip(&mut shown_bytes) {
            stream.write_all(&text.as_bytes()[*shown..])?;
            *shown = text.len();
        }
        if is_last {
            break;
        }
        running.check_bed()?;
        thread::sleep(Duration::from_millis(200));
    }
    let output = running.wait()?;
    if output.timed_out {
        eprintln!("bed: the command reached its time limit");
    }
    Ok(ExitCode::from(u8::try_from(output.status)?))
}

//! The beds, for people: run a command in a guest, or show the plug-in at work.

mod demo;

use std::io::{self, Write};
use std::process::ExitCode;
use std::str::FromStr;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail};
use bed::{Bed, Driver, Guests, OpenMpi, Running};
use lexopt::prelude::*;

const USAGE: &str = "\
Usage: bed demo
       bed run [OPTION...] -- COMMAND...

demo  Times an MPI job over the plug-in, on the host's RDMA device or else in a guest.
      Then pulls the link under a job between two guests.
run   Boots a guest with an RDMA device, runs COMMAND there as root, and returns its status.

  --driver rxe|siw   Soft-RoCE (the default) or Soft-iWARP
  --devices N        devices in each guest (1)
  --mtu BYTES        MTU of their links (9000)
  --two              two guests, for mpirun --host guest-a,guest-b
  --debian13         with Debian 13's programs, and so Open MPI 5.0
  --plugin           builds the plug-in and lets Open MPI find it
  --time-limit S     seconds until COMMAND is ended (600)";

fn main() -> ExitCode {
    dispatch().unwrap_or_else(|error| {
        eprintln!("bed: {error:#}");
        ExitCode::from(125)
    })
}

fn dispatch() -> Result<ExitCode> {
    let args: Vec<_> = env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--help" | "-h"] | [_, "--help" | "-h"] => println!("{USAGE}"),
        ["run", ..] => return run(lexopt::Parser::from_args(&args[1..])),
        ["demo"] => demo::run()?,
        _ => bail!("expected `demo` or `run`\n{USAGE}"),
    }
    Ok(ExitCode::SUCCESS)
}

fn run(mut parser: lexopt::Parser) -> Result<ExitCode> {
    let mut guests = Guests::one();
    let (mut debian13, mut with_plugin, mut limit_seconds) = (false, false, 600);
    let program = loop {
        match parser.next()?.context("no command to run")? {
            Long("driver") => guests.driver = driver(&parser.value()?.string()?)?,
            Long("devices") => guests.devices = number(&mut parser)?,
            Long("mtu") => guests.mtu_bytes = number(&mut parser)?,
            Long("two") => guests = Guests { two: true, cpus: Guests::two().cpus, ..guests },
            Long("debian13") => debian13 = true,
            Long("plugin") => with_plugin = true,
            Long("time-limit") => limit_seconds = number(&mut parser)?,
            Value(program) => break program,
            other => bail!("{}\n{USAGE}", other.unexpected()),
        }
    };

    let mpi = if debian13 { OpenMpi::debian13()? } else { OpenMpi::host()? };
    let mut command = mpi.command(program).args(parser.raw_args()?);
    if with_plugin {
        let path = format!("{}:SYSTEM_DEFAULT", mpi.plugin()?.with_file_name("").display());
        command = command.env("OMPI_MCA_mca_base_component_path", path);
    }
    let bed = Bed::guests(&guests)?;
    let command = mpi.prepare_launch(command, &bed)?.time_limit(Duration::from_secs(limit_seconds));
    relay(bed.start(&command)?)
}

fn number<T: FromStr>(parser: &mut lexopt::Parser) -> Result<T> {
    let value = parser.value()?.string()?;
    value.parse().ok().with_context(|| format!("{value:?} is not a whole number"))
}

fn driver(name: &str) -> Result<Driver> {
    let known = [Driver::Rxe, Driver::Siw].into_iter().find(|driver| driver.name() == name);
    known.with_context(|| format!("the driver is rxe or siw, not {name:?}"))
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

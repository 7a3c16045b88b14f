//! `btl-verbs doctor`: everything on one host that decides whether a job runs over RDMA.

mod cache;
mod device;
mod estimate;
mod host;
mod quirks;
mod report;
mod selection;
mod slurm;

use anyhow::{Result, ensure};
use clap::value_parser;
use mca_btl_verbs::settings::{self, Settings};

use crate::installation::{self, Installation};
use estimate::JobSize;
use report::Report;

#[derive(clap::Args)]
pub struct Arguments {
    /// Estimate queue pairs and pinned memory for a job of this many ranks
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 24))]
    ranks: Option<u32>,
    /// The ranks on each host, which reach each other through shared memory
    #[arg(long, value_name = "N", default_value_t = 1, requires = "ranks")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    per_node: u32,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sources: installation::Arguments,
}

/// Returns whether RDMA would work.
pub fn run(arguments: &Arguments) -> Result<bool> {
    let (ranks, per_node) = (arguments.ranks.unwrap_or(2), arguments.per_node);
    ensure!(per_node <= ranks, "--per-node {per_node} is more than --ranks {ranks}");

    let mut report = Report::default();
    let installation = Installation::examine(&arguments.sources)?;
    report.ok("host", host::describe());
    match &installation.open_mpi {
        Ok(open_mpi) => report.ok("Open MPI", open_mpi.version()),
        Err(error) => {
            let remedy = "Install Open MPI, or put its bin directory on PATH.";
            report.problem("Open MPI", format!("{error:#}"), remedy);
        }
    }
    examine_plugin(&installation, &mut report);
    if let Some(settings) = examine_settings(&installation, &mut report) {
        let job = JobSize { ranks: ranks as usize, per_node: per_node as usize };
        let rails = device::examine_ports(&settings, &mut report);
        let plan = device::examine_memory(&settings, &rails, job, &mut report);
        if let Some(plan) = plan {
            let estimate = job.estimate(&plan, rails.len());
            estimate.examine(&mut report);
            report.estimate = arguments.ranks.and(Some(estimate));
        }
    }
    slurm::examine(&mut report);
    if let Ok(open_mpi) = &installation.open_mpi {
        cache::examine(open_mpi, &mut report);
        let needed = selection::examine(open_mpi, &installation, &mut report);
        let mpirun = || format!("{} ./app", shell_words::join(installation.mpirun(&[], &needed)));
        report.mpirun = report.is_ready().then(mpirun);
    }
    crate::print(if arguments.json { report.json() } else { report.to_string() })?;
    Ok(report.is_ready())
}

fn examine_plugin(installation: &Installation, report: &mut Report) {
    const TOPIC: &str = "plug-in";
    match &installation.plugin {
        Some(Ok(plugin)) => {
            report.ok(TOPIC, &plugin.description);
            if plugin.needed_path.is_some() {
                let remedy = "Load the module file in share/modulefiles, or use the line below.";
                report.warning(TOPIC, "it is not on the component path of a job's ranks", remedy);
            }
        }
        Some(Err(reason)) => {
            report.problem(
                TOPIC,
                reason,
                "Run `make install MPICC=PATH` with this Open MPI's mpicc.",
            );
        }
        None => {}
    }
}

fn examine_settings(installation: &Installation, report: &mut Report) -> Option<Settings> {
    const TOPIC: &str = "settings";
    for file in installation.open_mpi.iter().flat_map(|open_mpi| open_mpi.unparsed_files()) {
        let remedy = "Write `name = value`. The rest of that file may be skipped.";
        report.warning(TOPIC, format!("Open MPI cannot parse a line of {file}"), remedy);
    }
    if let Some(complaint) = &installation.mpirun_complaint {
        let remedy = "In a file for --tune, start each line with `--mca name value`, with single \
                      spaces and no name twice, and end it with a line feed alone.";
        report.problem(TOPIC, format!("mpirun starts no job: {complaint}"), remedy);
    }
    for (name, given) in &installation.given {
        if let Some(reason) = settings::why_ignored(name) {
            let text = format!("{name} ({}) is ignored: {reason}", given.origin);
            report.warning(TOPIC, text, "Correct or delete it.");
        }
    }
    let settings = installation
        .resolve()
        .map_err(|error| report.problem(TOPIC, error, "Correct it, or unset it for the default."))
        .ok()?;
    for warning in &settings.warnings {
        report.warning(TOPIC, warning, "Unset it for the default.");
    }
    let mut changed = settings.effective.iter().filter(|it| it.origin.is_some()).peekable();
    if changed.peek().is_none() {
        report.ok(TOPIC, "all at their defaults");
    }
    changed.for_each(|line| report.ok(TOPIC, line));
    Some(settings)
}

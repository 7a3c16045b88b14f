//! `btl-verbs doctor`: everything on one host that decides whether a job runs over RDMA.

mod cache;
mod device;
mod estimate;
mod plugin;
mod quirks;
mod report;
mod selection;

use anyhow::{Result, ensure};
use clap::value_parser;
use mca_btl_verbs::settings::{self, Settings};

use crate::open_mpi::OpenMpi;
use crate::sources::{self, Sources};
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
    sources: sources::Arguments,
}

/// Returns whether RDMA would work.
pub fn run(arguments: &Arguments) -> Result<bool> {
    let (ranks, per_node) = (arguments.ranks.unwrap_or(2), arguments.per_node);
    ensure!(per_node <= ranks, "--per-node {per_node} is more than --ranks {ranks}");

    let mut report = Report::default();
    let open_mpi = OpenMpi::query(arguments.sources.parameters());
    let sources = Sources::gather(&arguments.sources, open_mpi.as_ref().ok())?;
    let mut plugin = None;
    match &open_mpi {
        Ok(open_mpi) => {
            report.ok("Open MPI", open_mpi.version());
            plugin = plugin::find(open_mpi, &mut report);
        }
        Err(error) => {
            let remedy = "Install Open MPI, or put its bin directory on PATH.";
            report.problem("Open MPI", format!("{error:#}"), remedy);
        }
    }
    if let Some(settings) = examine_settings(&sources, &mut report) {
        let job = JobSize { ranks: ranks as usize, per_node: per_node as usize };
        let rails = device::examine_ports(&settings, &mut report);
        let plan = device::examine_memory(&settings, &rails, job, &mut report);
        if let Some(plan) = plan {
            let estimate = job.estimate(&plan, rails.len());
            estimate.examine(&mut report);
            report.estimate = arguments.ranks.and(Some(estimate));
        }
    }
    if let Ok(open_mpi) = &open_mpi {
        cache::examine(open_mpi, &sources, &mut report);
        selection::examine_choice(open_mpi, &sources, &mut report);
        if let (Some(plugin), true) = (plugin, report.is_ready()) {
            report.mpirun = Some(selection::mpirun_line(open_mpi, &plugin, &arguments.sources));
        }
    }
    crate::print(&if arguments.json { report.json() } else { report.to_string() })?;
    Ok(report.is_ready())
}

fn examine_settings(sources: &Sources, report: &mut Report) -> Option<Settings> {
    const TOPIC: &str = "settings";
    for place in &sources.unreadable {
        let text = format!("Open MPI cannot parse {place}, and may skip the rest of that file");
        report.warning(
            TOPIC,
            text,
            "Write `name = value`, or in a --tune file `--mca name value`.",
        );
    }
    let tune_remedy = "Start each line with `--mca name value`, with single spaces and no name \
                       twice, and end it with a line feed alone.";
    for place in &sources.misread {
        report.warning(TOPIC, format!("Open MPI 5 would skip or misread {place}"), tune_remedy);
    }
    for reason in &sources.refusals {
        report.problem(TOPIC, format!("Open MPI 5 would refuse --tune: {reason}"), tune_remedy);
    }
    for (name, given) in sources.all() {
        if let Some(reason) = settings::why_ignored(name) {
            let text = format!("{name} ({}) is ignored: {reason}", given.origin);
            report.warning(TOPIC, text, "Correct or delete it.");
        }
    }
    let settings = sources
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

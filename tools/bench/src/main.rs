//! `make bench`: times the plug-in beside its peers, and writes tables, a CSV and plots.
//!
//! A `campaign` runs each `contender` at each `measure` on a `site`. `results` reduces the runs to
//! medians and ratios, which `report` and `plot` show and `targets` judges.

mod campaign;
mod contender;
mod counts;
mod measure;
mod method;
mod options;
mod parse;
mod plot;
mod probe;
mod programs;
mod report;
mod results;
mod site;
mod targets;
mod validation;

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use bed::OpenMpi;
use clap::Parser;

use crate::campaign::Campaign;
use crate::contender::Lineup;
use crate::counts::Counts;
use crate::measure::{Kind, Measure, Pace};
use crate::options::{Arguments, Options};
use crate::programs::Programs;
use crate::report::Report;
use crate::results::Row;
use crate::site::{Place, Site, Stack};

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("bench: {error:#}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let options = Options::new(Arguments::parse())?;
    let out = &options.out;
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let mut own_failures = Vec::new();
    for &stack in &options.stacks {
        own_failures.extend(run_stack(stack, &options)?);
    }
    ensure!(!own_failures.is_empty(), "what ONLY names needs OSU, or another BED or STACK");
    let own_failures: usize = own_failures.iter().sum();
    ensure!(own_failures == 0, "{own_failures} of the plug-in's jobs failed: see *-failures.log");
    Ok(())
}

/// Returns how many of the plug-in's jobs failed at each site that had any work.
fn run_stack(stack: Stack, options: &Options) -> Result<Vec<usize>> {
    let (mpi, variable, osu) = match stack {
        Stack::Host => (OpenMpi::host()?, "OSU", &options.osu),
        Stack::Debian13 => (OpenMpi::debian13()?, "OSU5", &options.osu5),
    };
    let programs = Programs::find(variable, osu.as_deref(), &mpi)?;
    let run_at = |place| {
        let (start, out) = (Instant::now(), &options.out);
        let lineup = Lineup::new(options, &mpi)?;
        let site = Site::open(stack, place, &lineup, &mpi)?;
        eprintln!("{} starting", site.name());
        let mut report = time(&site, options, &programs)?;
        save(&report, out)?;
        if wants_counts(options, stack, place) {
            report.counts = Some(Counts::run(&site, &out.join("instructions"))?);
            save(&report, out)?;
        }
        print!("\n{}", report.results());
        let (file, seconds) = (out.join(site.name()), start.elapsed().as_secs());
        println!("That took {seconds} s. The report is {}.md\n", file.display());
        Ok(report.failures().filter(|&(_, is_own)| is_own).count())
    };
    let has_work = |place: &&Place| {
        let pace = if **place == Place::SoftRoce { Pace::Emulated } else { Pace::Native };
        wants_validation(options, &programs)
            || wants_counts(options, stack, place)
            || !measures(options, &programs, place, pace).is_empty()
    };
    options.places.iter().filter(has_work).map(run_at).collect()
}

fn wants_validation(options: &Options, programs: &Programs) -> bool {
    programs.has_osu() && options.wants("validation")
}

/// Only on the adapter does a rank know that its data has arrived. Debian 13's tree has no valgrind.
fn wants_counts(options: &Options, stack: Stack, place: &Place) -> bool {
    (stack, place) == (Stack::Host, &Place::Adapter)
        && (options.wants("instructions") || options.wants("idle"))
}

fn measures(options: &Options, programs: &Programs, place: &Place, pace: Pace) -> Vec<Measure> {
    let shares_a_clock = !matches!(place, Place::Hosts(_));
    let mut measures = Measure::all(pace, programs.has_osu());
    measures.retain(|m| options.wants(m.kind.group()) && (shares_a_clock || !m.kind.is_overlap()));
    measures
}

fn time<'a>(site: &'a Site, options: &Options, programs: &'a Programs) -> Result<Report<'a>> {
    let measures = measures(options, programs, site.place, site.pace());
    measures.iter().try_for_each(|measure| programs.of(measure).map(drop))?;
    let checks = match wants_validation(options, programs) {
        true => validation::run(site, programs)?,
        false => Vec::new(),
    };
    let rounds = options.rounds.unwrap_or(if site.pace() == Pace::Native { 11 } else { 5 });
    let campaign = Campaign::run(site, programs, measures, rounds)?;
    let rows = Row::all(&campaign.measures, &campaign.runs);
    Ok(Report { checks, campaign, rows, counts: None })
}

/// Replaces all of a site's files, so that none is left from an earlier run.
fn save(report: &Report, out: &Path) -> Result<()> {
    let (rows, site) = (&report.rows, report.campaign.site);
    let bed = site.label();
    let transcripts = report.failures().map(|(failure, _)| failure.transcript.clone());
    let uncounted = report.counts.iter().flat_map(Counts::failures);
    let failures: String = transcripts.chain(uncounted).map(|text| text + "\n").collect();
    for (ending, content) in [
        (".md", Some(report.to_string())),
        (".csv", Some(report.csv()?)),
        ("-headline.svg", plot::headline(rows, &bed)?),
        ("-latency.svg", plot::against_size(rows, Kind::Latency, "Latency", &bed)?),
        ("-bandwidth.svg", plot::against_size(rows, Kind::Bandwidth, "Bandwidth", &bed)?),
        ("-failures.log", Some(failures).filter(|log| !log.is_empty())),
    ] {
        let file = out.join(format!("{}{ending}", site.name()));
        match content.map_or_else(|| fs::remove_file(&file), |content| fs::write(&file, content)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && out.is_dir() => {}
            result => result.with_context(|| format!("cannot replace {}", file.display()))?,
        }
    }
    Ok(())
}

//! `make bench`: times the plug-in beside its peers, and writes tables, a CSV and plots.
//!
//! A `campaign` runs each `contender` at each `measure` on a `site`. `results` reduces the runs to
//! medians and ratios, which `report` and `plot` show.

mod campaign;
mod contender;
mod idle;
mod measure;
mod options;
mod parse;
mod plot;
mod probe;
mod programs;
mod report;
mod results;
mod site;
mod validation;

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use bed::OpenMpi;

use crate::campaign::Campaign;
use crate::contender::Lineup;
use crate::measure::{Kind, Measure, Pace};
use crate::options::{Options, USAGE};
use crate::programs::Programs;
use crate::report::Report;
use crate::results::Row;
use crate::site::{Place, Site};

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("bench: {error:#}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let Some(options) = Options::parse(lexopt::Parser::from_env())? else {
        println!("{USAGE}");
        return Ok(());
    };
    let out = &options.out;
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let mpi = OpenMpi::host()?;
    let programs = Programs::find(options.osu.as_deref(), &mpi)?;
    let places: Vec<&Place> =
        options.places.iter().filter(|place| has_work(&options, &programs, place)).collect();
    ensure!(!places.is_empty(), "what ONLY names needs OSU, or for idle, the adapter");
    let lineup = Lineup::new(&options, &mpi)?;

    let mut own_failures = 0;
    for place in places {
        let start = Instant::now();
        eprintln!("{} starting", place.name());
        let site = Site::open(place, &lineup, &mpi)?;
        let mut report = time(&site, &options, &programs)?;
        save(&report, out)?;
        if wants_idle(&options, place) {
            report.idle = Some(idle::run(&site)?);
            save(&report, out)?;
        }
        own_failures += report.failures().filter(|&(_, is_own)| is_own).count();
        print!("\n{}", report.results());
        let (file, seconds) = (out.join(place.name()), start.elapsed().as_secs());
        println!("That took {seconds} s. The report is {}.md\n", file.display());
    }
    ensure!(own_failures == 0, "{own_failures} of the plug-in's jobs failed: see *-failures.log");
    Ok(())
}

fn wants_validation(options: &Options, programs: &Programs) -> bool {
    programs.has_osu() && options.wants("validation")
}

/// Only the adapter has eager rings by default, and makes a thousand connections in seconds.
fn wants_idle(options: &Options, place: &Place) -> bool {
    *place == Place::Adapter && options.wants("idle")
}

fn measures(options: &Options, programs: &Programs, pace: Pace) -> Vec<Measure> {
    let mut measures = Measure::all(pace, programs.has_osu());
    measures.retain(|measure| options.wants(measure.kind.name()));
    measures
}

fn has_work(options: &Options, programs: &Programs, place: &Place) -> bool {
    wants_validation(options, programs)
        || wants_idle(options, place)
        || !measures(options, programs, Pace::Native).is_empty()
}

fn time<'a>(site: &'a Site, options: &Options, programs: &'a Programs) -> Result<Report<'a>> {
    let measures = measures(options, programs, site.pace());
    measures.iter().try_for_each(|measure| programs.of(measure).map(drop))?;
    let checks = match wants_validation(options, programs) {
        true => validation::run(site, programs)?,
        false => Vec::new(),
    };
    let rounds = options.rounds.unwrap_or(if site.pace() == Pace::Native { 11 } else { 5 });
    let campaign = Campaign::run(site, programs, measures, rounds)?;
    let rows = Row::all(&campaign.measures, &campaign.runs);
    Ok(Report { checks, campaign, rows, idle: None })
}

/// Replaces all of a site's files, so that none is left from an earlier run.
fn save(report: &Report, out: &Path) -> Result<()> {
    let (rows, site) = (&report.rows, report.campaign.site);
    let bed = site.label();
    let failures: String = report.failures().map(|(f, _)| format!("{}\n", f.transcript)).collect();
    for (ending, content) in [
        (".md", Some(report.to_string())),
        (".csv", Some(report.csv().to_string())),
        ("-headline.svg", plot::headline(rows, &bed)),
        ("-latency.svg", plot::against_size(rows, Kind::Latency, "Latency", &bed)),
        ("-bandwidth.svg", plot::against_size(rows, Kind::Bandwidth, "Bandwidth", &bed)),
        ("-failures.log", Some(failures).filter(|log| !log.is_empty())),
    ] {
        let file = out.join(format!("{}{ending}", site.place.name()));
        match content.map_or_else(|| fs::remove_file(&file), |content| fs::write(&file, content)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && out.is_dir() => {}
            result => result.with_context(|| format!("cannot replace {}", file.display()))?,
        }
    }
    Ok(())
}

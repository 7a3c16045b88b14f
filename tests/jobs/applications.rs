//! Debian's builds of real MPI programs, unchanged.

use std::fs;
use std::time::Duration;

use bed::{Job, Output, Summary};

use crate::recovery::breaking;
use crate::stage::{HOST_MPI, On, assert_used, on_beds};

const MELT: &str = "/usr/share/lammps/examples/melt/in.melt";
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// The table of temperature, energy and pressure at each step that LAMMPS reported.
fn thermodynamics(output: &Output) -> Vec<&str> {
    let lines = output.stdout.lines().skip_while(|line| !line.trim_start().starts_with("Step"));
    lines.skip(1).take_while(|line| !line.starts_with("Loop time")).collect()
}

on_beds!(lammps_melts_as_it_does_over_tcp: adapter; full soft_roce two_guests);
fn lammps_melts_as_it_does_over_tcp(on: On) {
    melt(on, 0);
}

#[test]
fn lammps_melts_the_same_through_broken_connections() {
    assert!(melt(On::Adapter, 500).total("reconnects") > 4);
}

fn melt(on: On, requests_per_break: u32) -> Summary {
    let job = Job::new(&HOST_MPI, "lmp").args(["-in", MELT, "-log", "none"]).time_limit(TIME_LIMIT);
    let over_tcp = On::Host.run(&job.clone().mca("btl", "self,tcp").without_plugin());
    let over_tcp = over_tcp.checked().unwrap();
    let over_verbs = on.run(&breaking(job, requests_per_break).summary()).checked().unwrap();

    assert_eq!(thermodynamics(&over_tcp).len(), 6, "{over_tcp}");
    assert_eq!(thermodynamics(&over_verbs), thermodynamics(&over_tcp));
    let summary = over_verbs.summary().unwrap();
    assert!(summary.ranks.iter().all(|rank| rank.counter("messages_received") > 250));
    assert_used(&summary, "gets");
    summary
}

/// One problem of order 100 in blocks of 20, on a grid of 2 by 2. hpcc reads a value from each
/// line by its position, and sizes its other tests from the order.
fn hpcc_input() -> String {
    let (order, block, side) = (100, 20, 2);
    let problem = format!("HPL.out 8 1 {order} 1 {block} 0 1 {side} {side} 16.0");
    let algorithm = "1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8";
    let no_more_transposes = "# 0 0 0 0";
    format!("# # {problem} {algorithm} {no_more_transposes} ").replace(' ', "\n")
}

// Its rings move gigabytes, whatever the input.
on_beds!(hpcc_passes_its_checks: adapter; full soft_roce);
fn hpcc_passes_its_checks(on: On) {
    challenge(on, 0);
}

#[test]
fn hpcc_passes_its_checks_through_broken_connections() {
    assert!(challenge(On::Adapter, 2000).total("reconnects") > 20);
}

fn challenge(on: On, requests_per_break: u32) -> Summary {
    let directory = on.bed().fresh_directory().unwrap();
    fs::write(directory.join("hpccinf.txt"), hpcc_input()).unwrap();
    let job = Job::new(&HOST_MPI, "hpcc").ranks(4).current_dir(&directory).time_limit(TIME_LIMIT);
    let job = breaking(job, requests_per_break).env("OPENBLAS_NUM_THREADS", "1");
    let summary = on.run(&job.summary()).checked().unwrap().summary().unwrap();

    let report = fs::read_to_string(directory.join("hpccoutf.txt")).unwrap();
    for verdict in
        ["Success=1", "HPL_N=100", "MPIRandomAccess_Errors=0", "MPIRandomAccess_LCG_Errors=0"]
    {
        assert!(report.lines().any(|line| line == verdict), "no {verdict} in {report}");
    }
    assert!(report.contains("PASSED") && !report.contains("FAILED"), "{report}");
    assert_eq!(summary.ranks.len(), 4);
    assert!(summary.ranks.iter().all(|rank| rank.counter("gets") > 0), "{summary:?}");
    summary
}

//! Runs the plug-in under OSU's own checks of the data, before anything is timed.

use anyhow::Result;

use crate::campaign::{Failure, check_job};
use crate::contender::Contender;
use crate::measure::{KIB, Kind, MIB, Pace};
use crate::parse;
use crate::programs::Programs;
use crate::site::Site;

/// `MOST` stands for the largest size. OSU cannot check its puts and gets.
///
/// Sums are of ints because Open MPI's own vector sums of chars fail the check on any transport.
/// osu_fop_latency's target checks for one addition while the origin goes on, so it gets only one.
const CHECKS: [(&str, Kind, &str); 10] = [
    ("osu_latency", Kind::Latency, "-m 1:MOST -i 2 -x 1 -u 1"),
    ("osu_bw", Kind::Bandwidth, "-m 1:MOST -i 1 -x 1 -u 0 -W 2"),
    ("osu_bibw", Kind::Bibw, "-m 1:MOST -i 1 -x 1 -u 0 -W 2"),
    ("osu_mbw_mr", Kind::Rate, "-m 1:4096 -i 2 -x 1 -u 0"),
    ("osu_allreduce", Kind::Allreduce, "-m 4:MOST -i 2 -x 1 -u 1 -T mpi_int"),
    ("osu_alltoall", Kind::Alltoall, "-m 1:MOST -i 2 -x 1 -u 1"),
    ("osu_latency_mt", Kind::LatencyMt, "-m 1:MOST -i 2 -x 0 -u 0 -t 2:2"),
    ("osu_acc_latency", Kind::Put, "-m 4:4096 -i 1 -x 0 -T mpi_int -w create"),
    ("osu_fop_latency", Kind::FetchAndOp, "-i 1 -x 0 -T mpi_int -w create"),
    ("osu_cas_latency", Kind::FetchAndOp, "-i 1 -x 0 -T mpi_int -w create"),
];

pub struct Check {
    pub program: &'static str,
    pub arguments: String,
    pub failure: Option<Failure>,
}

pub fn run(site: &Site, programs: &Programs) -> Result<Vec<Check>> {
    let most_bytes = if site.pace() == Pace::Native { MIB } else { 64 * KIB };
    let check = |(program, kind, arguments): (&'static str, Kind, &str)| {
        let arguments = format!("-c {}", arguments.replace("MOST", &most_bytes.to_string()));
        let words: Vec<String> = arguments.split(' ').map(Into::into).collect();
        let output = site.run(Contender::Verbs, kind, programs.osu(program)?, &words)?;
        let failure = check_job(&output, 1).err().or_else(|| {
            let is_valid = parse::is_validated(&output.stdout);
            (!is_valid).then(|| Failure::new("its check did not pass", &output))
        });
        let verdict = failure.as_ref().map_or("passed", |failure| &failure.reason);
        let (place, seconds) = (site.name(), output.elapsed.as_secs_f64());
        eprintln!("{place} validation  {program:<16} {seconds:4.1} s  {verdict}");
        Ok(Check { program, arguments, failure })
    };
    CHECKS.into_iter().map(check).collect()
}

//! Where a Slurm job's locked-memory limit comes from, and whether `srun` starts MPI programs.

use std::env;
use std::process::Command;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::report::{Report, size};

const TOPIC: &str = "Slurm";
const STOP_PASSING_IT_ON: &str = "Set PropagateResourceLimitsExcept=MEMLOCK in slurm.conf, or run \
                                  `ulimit -l unlimited` before submitting.";

pub fn examine(report: &mut Report) {
    let (soft, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).expect("Linux has this limit");
    let limit = (soft != RLIM_INFINITY).then(|| size(soft as usize));
    // slurmd gives a task its own hard limit, and the submitter's as the soft one if that is lower.
    match (limit, env::var_os("SLURMD_NODENAME")) {
        (Some(limit), Some(_)) if soft < hard => {
            let text = format!(
                "this job has the locked-memory limit of the shell that submitted it, {limit}"
            );
            report.warning(TOPIC, text, STOP_PASSING_IT_ON);
        }
        (Some(limit), Some(_)) => report.warning(
            TOPIC,
            format!("this job has slurmd's own locked-memory limit, {limit}"),
            "Set LimitMEMLOCK=infinity in slurmd's systemd unit, and restart it.",
        ),
        (None, Some(_)) => {}
        (limit, None) => examine_configuration(limit, report),
    }
}

fn examine_configuration(limit: Option<String>, report: &mut Report) {
    let Ok(output) = Command::new("scontrol").args(["show", "config"]).output() else { return };
    let text = String::from_utf8_lossy(&output.stdout);
    let setting = |wanted: &str| {
        let mut settings = text.lines().filter_map(|line| line.split_once('='));
        settings.find(|(name, _)| name.trim() == wanted).map(|(_, value)| value.trim())
    };
    let Some(mpi) = setting("MpiDefault") else { return };
    if !mpi.starts_with("pmix") {
        let remedy = "Run `srun --mpi=pmix`, or set MpiDefault=pmix in slurm.conf.";
        report.warning(TOPIC, "plain srun does not start Open MPI's ranks as one job", remedy);
    }
    let [passed, kept] = ["PropagateResourceLimits", "PropagateResourceLimitsExcept"]
        .map(|it| setting(it).unwrap_or_default());
    let is_passed_on = passed == "ALL"
        || passed.contains("MEMLOCK")
        || (passed == "(null)" && !kept.contains("MEMLOCK"));
    if let Some(limit) = limit.filter(|_| is_passed_on) {
        let text = format!("a job from this shell would inherit its locked-memory limit, {limit}");
        report.warning(TOPIC, text, STOP_PASSING_IT_ON);
    }
}

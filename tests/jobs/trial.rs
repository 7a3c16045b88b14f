//! `btl-verbs test`, from an installation.

use std::fs;
use std::time::Duration;

use bed::{OpenMpi, Output};

use crate::packaging::{install, with_module};
use crate::stage::{HOST_MPI, On, later_series, take_turn};

/// Returns the report too.
fn trial(mpi: &OpenMpi, on: On, arguments: &str) -> (Output, String) {
    let _turn = take_turn();
    let bed = on.bed();
    let [prefix, directory] = [(); 2].map(|()| bed.fresh_directory().unwrap());
    install(mpi, &prefix, "add");
    let command = mpi.prepare_launch(with_module(mpi, &prefix), bed).unwrap();
    let command = command.args(["btl-verbs", "test"]).args(arguments.split(' '));
    // Both of the adapter's nodes would bind their ranks to the first core.
    let command = command.env("OMPI_MCA_hwloc_base_binding_policy", "none");
    let output =
        bed.run(&command.current_dir(&directory).time_limit(Duration::from_secs(900))).unwrap();
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1, "{output}");
    (output, fs::read_to_string(directory.join("btl-verbs-report.md")).unwrap())
}

#[track_caller]
fn assert_passes(mpi: &OpenMpi, (output, report): (Output, String), words: &[&str]) {
    assert!(
        output.success() && output.stdout.matches("passed  ").count() == 8,
        "{output}\n{report}"
    );
    for text in [mpi.version(), "rdma-core", "usable: ", "passed compare_and_swap", "msg/s |"]
        .iter()
        .chain(words)
    {
        assert!(report.contains(text), "no {text} in {report}");
    }
}

#[test]
fn the_report_has_versions_devices_and_results() {
    assert_passes(
        &HOST_MPI,
        trial(&HOST_MPI, On::TwoNodeAdapter, "--quick 127.0.0.2 127.0.0.3"),
        &[],
    );
}

#[test]
#[ignore = "does all of the work"]
fn the_whole_run_passes() {
    assert_passes(&HOST_MPI, trial(&HOST_MPI, On::TwoNodeAdapter, "127.0.0.2 127.0.0.3"), &[]);
}

#[test]
#[ignore = "slow in guests"]
fn the_report_between_two_guests_has_their_quirks() {
    let mpi = later_series()[0];
    assert_passes(
        mpi,
        trial(mpi, On::TwoGuests, "--quick guest-a,guest-b"),
        &["quirk rdmacm", "guest-b, Linux"],
    );
}

#[test]
#[ignore = "compiles the programs again"]
fn jobs_that_cannot_use_rdma_fail_the_run_and_leave_their_errors_in_the_report() {
    let (output, report) = trial(
        &HOST_MPI,
        On::TwoNodeAdapter,
        "--quick 127.0.0.2 127.0.0.3 --mca btl_verbs_if_include x9",
    );
    assert_eq!((output.status, output.stdout.matches("FAILED  ").count()), (1, 8), "{output}");
    assert!(report.contains("btl_verbs_require is set, but"), "{report}");
}

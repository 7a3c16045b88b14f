//! A process's death is told to those who depend on it, and harms nobody else.

use bed::OpenMpi;

use crate::network::assert_stopped_saying;
use crate::outages::within;
use crate::stage::{Cases, DEBIAN_13_MPI, On, every_series, later_series, on_beds, take_turn};

const IMPATIENT: &str = "ib_timeout=12 probe_interval=0.1 connect_timeout=1.5";

fn survive(on: On, line: &str) {
    later_series().into_iter().for_each(|mpi| survive_under(mpi, on, line));
}

fn survive_under(mpi: &OpenMpi, on: On, line: &str) {
    let cases = within(40, Cases::under(mpi, line)).ranks(3).set(IMPATIENT);
    let job = cases.job.mpirun_args(["--with-ft", "ulfm"]);
    let _turn = take_turn();
    // The launcher's fence in MPI_Finalize sometimes waits for the dead rank, so that is not awaited.
    let running = job.start(on.bed()).unwrap();
    running.wait_for("survived").unwrap();
    let stderr = running.stderr();
    let mut errors = stderr.lines().filter(|line| line.contains("btl_verbs:"));
    assert!(
        errors.all(|line| line.contains(" rank 2 on ")) && !stderr.contains("FAILED"),
        "{stderr}"
    );
}

#[test]
#[ignore = "slow"]
fn a_send_that_fails_after_open_mpi_gave_it_up_harms_no_survivor() {
    survive(On::Adapter, "count=200 die_during_first_send");
    survive(On::Adapter, "count=200 die_during_first_isend");
}

#[test]
fn locking_a_dead_rank_fails_and_leaves_the_other_locks_sound() {
    survive(On::TwoNodeAdapter, "count=5 lock_a_dead_rank");
}

on_beds!(a_transfer_to_a_dead_rank_fails_its_flush_and_spares_the_living:; full two_node_adapter adapter);
fn a_transfer_to_a_dead_rank_fails_its_flush_and_spares_the_living(on: On) {
    for case in [
        "largest=8 die_under_a_put",
        "die_under_a_put",
        "largest=8 die_under_a_get",
        "die_under_a_get",
        "largest=8 die_under_an_atomic",
    ] {
        survive(on, &format!("count=5 {case}"));
    }
}

/// The launchers would otherwise end the parents themselves.
fn with_a_child_that_exits(mpi: &OpenMpi, line: &str) -> Cases {
    let cases = within(60, Cases::under(mpi, line))
        .set("ib_timeout=12 probe_interval=0.1 recovery_timeout=0.1");
    cases.mca("mpi_yield_when_idle", 1).with(|job| match mpi.is_5_or_later() {
        true => job.mpirun_env("PRTE_MCA_prte_allowed_exit_without_sync", "1"),
        false => job.mca("orte_allowed_exit_without_sync", 1).mpirun_env("EVENT_NOEPOLL", "1"),
    })
}

#[test]
#[ignore = "slow"]
fn the_death_of_a_disconnected_job_does_not_end_this_one() {
    for mpi in every_series() {
        let line = "counters count=2 alltoall count=350 outlive_a_disconnected_child";
        let report = with_a_child_that_exits(mpi, line).pass(On::Adapter);
        let open = report.history(0, "open_queue_pairs");
        assert_eq!(open[0].1, open[1].1, "its death was not noticed");
    }
}

#[test]
fn the_death_of_a_connected_job_is_an_error() {
    for mpi in every_series() {
        let cases = with_a_child_that_exits(mpi, "count=1000 outlive_a_connected_child");
        let output = On::Adapter.run(&cases.job);
        assert_stopped_saying(&output, &["lost rank 0 of another job"]);
    }
}

#[test]
fn finalize_is_orderly_with_mpi_t_open() {
    for mpi in every_series() {
        let cases = Cases::under(mpi, "tools largest=100000 alltoall staggered_exits").ranks(3);
        let summary = cases.set(IMPATIENT).mca("async_mpi_finalize", 1).summary(On::Adapter);
        assert_eq!(summary.ranks.len(), 3);
    }
}

#[test]
fn a_session_ends_in_order_with_mpi_t_open() {
    let summary = Cases::under(&DEBIAN_13_MPI, "tools count=1 sessions").summary(On::Adapter);
    assert_eq!(summary.total("gets"), 2 * 3);
}

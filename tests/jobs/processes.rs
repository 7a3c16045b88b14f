//! Spawned and connecting jobs, which must leave nothing behind.

use std::time::Duration;

use crate::stage::{Cases, On, on_beds};

/// The child of one round may still be closing during the next, so the counts may be a round or
/// two above their floor. A leak in every round ends far above that.
fn assert_nothing_accumulates(case: &str, rounds: usize, on: On) {
    let cases = Cases::new(&format!("counters alltoall {}", [case].repeat(rounds).join(" ")));
    let patient = Duration::from_secs(300);
    // With epoll, the launcher can miss a new child's first message, before any BTL is loaded.
    let cases = cases.with(|job| job.mpirun_env("EVENT_NOEPOLL", "1"));
    let report = cases.with(|job| job.mca("mpi_yield_when_idle", 1).time_limit(patient)).pass(on);
    for rank in 0..2 {
        let values = |counter| -> Vec<u64> {
            report.history(rank, counter).iter().map(|&(_, value)| value).collect()
        };
        let connections = values("connections");
        let each_round = (connections[rounds] - connections[0]) / rounds as u64;
        assert!(each_round > 0, "the children were not reached by verbs: {connections:?}");
        let open = values("open_queue_pairs");
        assert!(open[rounds] <= open[0] + 2 * each_round, "queue pairs on {rank}: {open:?}");
        let open = values("open_registrations");
        assert!(open[rounds] <= open[1], "registrations on {rank}: {open:?}");
    }
}

fn rounds(on: On) -> usize {
    if on.is_emulated() { 4 } else { 20 }
}

on_beds!(spawned_jobs_leave_nothing_behind: adapter; full soft_roce);
fn spawned_jobs_leave_nothing_behind(on: On) {
    assert_nothing_accumulates("spawn", rounds(on), on);
}

on_beds!(connecting_jobs_leave_nothing_behind: adapter; full soft_roce);
fn connecting_jobs_leave_nothing_behind(on: On) {
    assert_nothing_accumulates("accept", rounds(on), on);
}

on_beds!(twenty_rounds_leave_nothing_behind_in_a_guest: ; full soft_roce);
fn twenty_rounds_leave_nothing_behind_in_a_guest(on: On) {
    assert_nothing_accumulates("spawn", 20, on);
    assert_nothing_accumulates("accept", 20, on);
}

//! Open MPI 5.0 and 6.0 from the same source, and a plug-in that was built for another series.

use bed::Job;

use crate::messages::every_case;
use crate::one_sided::{ATOMICS, WINDOWS, scale};
use crate::stage::{
    Cases, DEBIAN_13_MPI, DEBIAN_14_MPI, HOST_MPI, On, assert_used, later_series, on_beds,
    take_turn,
};

fn on_5_and_later(line: &str) -> Vec<Cases> {
    later_series().into_iter().map(|mpi| Cases::under(mpi, line)).collect()
}

on_beds!(later_series_carry_messages: adapter soft_roce; full unordered_adapter two_guests soft_iwarp);
fn later_series_carry_messages(on: On) {
    for cases in on_5_and_later(&every_case(on)) {
        let summary = cases.ranks(3).set("use_eager_rdma=1").summary(on);
        assert_eq!(summary.total("messages_sent"), summary.total("messages_received"));
        assert_used(&summary, "ring_arrivals packs gets");
    }
}

on_beds!(later_series_carry_windows_and_atomics: two_node_adapter soft_roce; full two_guests);
fn later_series_carry_windows_and_atomics(on: On) {
    for cases in on_5_and_later(&format!("{} {WINDOWS} {ATOMICS} target_computes", scale(on))) {
        assert_used(&cases.ranks(3).summary(on), "puts gets atomics_served");
    }
}

on_beds!(later_series_carry_threads_and_spawned_jobs: adapter; full soft_roce);
fn later_series_carry_threads_and_spawned_jobs(on: On) {
    let line = "threads counters count=20 largest=65536 threads_exchange threads_churn_memory \
        isend_burst_then_sleep spawn accept spawn";
    for cases in on_5_and_later(line) {
        let report = cases.mca("mpi_yield_when_idle", 1).pass(on);
        assert!(report.during("threads_exchange", 0, "gets") > 0);
        assert!(report.during("spawn", 0, "connections") > 0);
    }
}

on_beds!(sessions_can_be_opened_again: adapter; full soft_roce);
fn sessions_can_be_opened_again(on: On) {
    for cases in on_5_and_later("count=3 sessions") {
        let summary = cases.summary(on);
        assert_eq!(summary.ranks.len(), 2 * 3, "{summary:?}");
        assert!(summary.ranks.iter().all(|rank| rank.counter("messages_sent") > 0), "{summary:?}");
    }
}

on_beds!(a_session_may_begin_before_a_peers_has_ended: adapter two_node_adapter; full two_guests);
fn a_session_may_begin_before_a_peers_has_ended(on: On) {
    for cases in on_5_and_later("count=3 sessions_with_a_late_rank") {
        let summary = cases.ranks(3).summary(on);
        assert_eq!(summary.total("gets"), 3 * (3 * 2) * 3, "{summary:?}");
    }
}

#[test]
fn a_session_that_begins_with_no_fence_waits_for_nobody() {
    let settings =
        [("pmix_base_async_modex", "1"), ("pmix_base_collect_data", "0"), ("async_mpi_init", "1")];
    // On the command line, the launcher would take the first two for PMIx's own.
    let set = |job: Job, (name, value)| job.env(&format!("OMPI_MCA_{name}"), value);
    let cases = Cases::under(&DEBIAN_13_MPI, "one_rank_opens_a_second_session");
    let summary = cases.with(|job| settings.into_iter().fold(job, set)).summary(On::Adapter);
    assert_eq!(summary.ranks.len(), 1 + 2);
}

#[test]
fn a_rank_may_wait_for_a_child_that_is_an_mpi_program() {
    let summary = Cases::under(&DEBIAN_13_MPI, "run_an_mpi_program").summary(On::Adapter);
    assert_eq!(summary.ranks.len(), 2 + 2);
}

#[test]
fn a_queued_first_fragment_on_a_new_communicator_loses_no_bytes() {
    for cases in on_5_and_later("sessions_begin_with_a_packed_rendezvous") {
        let summary = cases.ranks(4).set("eager_limit=12400").summary(On::Adapter);
        assert!(summary.total("queued_messages") >= 5);
    }
}

#[test]
fn open_mpi_6_carries_messages_windows_and_atomics() {
    let line = format!("{} count=30 {WINDOWS} {ATOMICS}", every_case(On::SoftRoce));
    let summary = Cases::under(&DEBIAN_14_MPI, &line).ranks(3).summary(On::TwoNodeAdapter);
    assert_used(&summary, "ring_arrivals puts gets atomics_served");
}

/// With MPI_T open, 6.0 keeps its modules from one session to the next, and adds the processes again.
#[test]
fn sessions_can_be_opened_again_on_6_while_mpi_t_is_open() {
    let summary = Cases::under(&DEBIAN_14_MPI, "tools count=3 sessions").summary(On::Adapter);
    assert_eq!(summary.total("gets"), 3 * 2 * 3, "{summary:?}");
}

#[test]
fn a_build_for_another_series_is_refused_if_asked_for_naming_both_versions() {
    assert!(!HOST_MPI.is_5_or_later(), "this needs Open MPI 4.1 on the host");
    for (running, built_for) in [(&HOST_MPI, &DEBIAN_13_MPI), (&DEBIAN_13_MPI, &HOST_MPI)] {
        let plugin = {
            let _turn = take_turn();
            built_for.plugin().unwrap()
        };
        let job = Cases::under(running, "ping_pong").job.components_in(plugin.parent().unwrap());
        let output = On::Adapter.run(&job);
        let names_both = |line: &str| {
            line.starts_with("btl_verbs: ")
                && line.contains(running.version())
                && line.contains(built_for.version())
        };
        assert!(output.stderr.lines().any(names_both), "{output}");
        assert!(!output.success() && !output.timed_out, "{output}");
        assert!(!output.stderr.contains("Segmentation fault"), "{output}");
    }
}

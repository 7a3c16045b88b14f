//! A stopped rank, a link that is down for a while and a slow receiver cost a job only time.

use std::thread::sleep;
use std::time::Duration;

use bed::{Bed, Host, OpenMpi, Output};

use crate::exits::methods;
use crate::network::{Held, Network, complaints};
use crate::outages::within;
use crate::stage::{Cases, DEBIAN_13_MPI, HOST_MPI, On, every_series, on_beds, take_turn};

/// The cases that survive on any device. Only rdma_cm on RoCE adds [`FIRST_REQUEST_WAITS`].
const STOPS: [&str; 3] = ["sender_is_stopped", "asking_rank_is_stopped", "both_ranks_are_stopped"];
const FIRST_REQUEST_WAITS: &str = "answering_rank_is_stopped";

/// These jobs mostly sleep, so they share a turn.
fn run_together(jobs: &[Cases], bed: &Bed) -> Vec<Output> {
    let _turn = take_turn();
    let start = |cases: &Cases| {
        let job = cases.job.clone().mca("mpi_yield_when_idle", 1).start(bed).unwrap();
        // Launchers that start at the same moment race for their session directory.
        job.wait_for("started").unwrap();
        job
    };
    let running: Vec<_> = jobs.iter().map(start).collect();
    running.into_iter().map(|job| job.wait().unwrap()).collect()
}

fn pass_together(jobs: &[Cases], bed: &Bed) {
    for (cases, output) in jobs.iter().zip(run_together(jobs, bed)) {
        let output = cases.verify(output);
        assert!(output.stderr.is_empty(), "a healthy job is silent: {output}");
    }
}

fn stops(mpi: &OpenMpi, on: On, seconds: u64, settings: &str) -> Vec<Cases> {
    let mut jobs = Vec::new();
    for &method in methods(on) {
        let first_request = (method == "cpc_include=rdmacm").then_some(FIRST_REQUEST_WAITS);
        for case in STOPS.into_iter().chain(first_request) {
            let cases = Cases::under(mpi, &format!("count={seconds} largest=100000 {case}"));
            jobs.push(within(seconds + 120, cases.set(method).set(settings)));
        }
    }
    jobs
}

on_beds!(stopped_ranks_are_waited_for:; full adapter soft_roce soft_iwarp);
fn stopped_ranks_are_waited_for(on: On) {
    pass_together(&stops(&HOST_MPI, on, 8, "connect_timeout=4"), on.bed());
}

on_beds!(open_mpi_5_waits_for_stopped_ranks:; full adapter soft_roce soft_iwarp);
fn open_mpi_5_waits_for_stopped_ranks(on: On) {
    pass_together(&stops(&DEBIAN_13_MPI, on, 8, "connect_timeout=4"), on.bed());
}

on_beds!(stopped_ranks_are_waited_for_by_default: ; full adapter soft_roce soft_iwarp);
fn stopped_ranks_are_waited_for_by_default(on: On) {
    pass_together(&stops(&HOST_MPI, on, 75, ""), on.bed());
}

/// The commands that begin and end an outage on the first host.
type Outage = [&'static str; 2];
const LINK_DOWN: Outage = ["ip link set net0 down", "ip link set net0 up"];
/// For rdma_cm on Soft-RoCE, whose kernel leaves queue pair 1 in error once its link was set down.
const ADDRESS_GONE: Outage =
    ["ip address delete 198.18.0.1/24 dev net0", "ip address add 198.18.0.1/24 dev net0"];

fn connect_during(outage: Outage, seconds: u64, network: &Network, jobs: &[Cases]) {
    let _turn = take_turn();
    let jobs: Vec<_> = jobs.iter().map(|cases| Held::start(cases, network.bed)).collect();
    network.on(Host::First, outage[0]);
    jobs.iter().for_each(Held::release);
    sleep(Duration::from_secs(seconds));
    network.on(Host::First, outage[1]);
    for job in jobs {
        assert_eq!(job.finish().rank(0).counter("connections"), 1);
    }
}

fn connecting(mpi: &OpenMpi, settings: &str) -> Cases {
    let cases = Cases::under(mpi, "connect_when_released").set(settings);
    // A job is held while the next one is built and started.
    within(400, cases.with(|job| job.mca("mpi_yield_when_idle", 1)))
}

/// For longer than the ten attempts that a peer gets if it rejects them.
#[test]
#[ignore = "slow"]
fn a_link_may_be_down_while_a_pair_connects() {
    connect_during(LINK_DOWN, 13, &Network::iwarp(), &[connecting(&HOST_MPI, "")]);
}

fn connect_during_half_a_minute_of(outage: Outage, network: fn() -> Network, settings: &str) {
    let jobs = every_series().into_iter().map(|mpi| connecting(mpi, settings)).collect::<Vec<_>>();
    connect_during(outage, 30, &network(), &jobs);
}

#[test]
#[ignore = "waits out half of the default connect_timeout"]
fn a_link_may_be_down_for_half_a_minute_on_iwarp() {
    connect_during_half_a_minute_of(LINK_DOWN, Network::iwarp, "");
}

#[test]
#[ignore = "waits out half of the default connect_timeout"]
fn a_link_may_be_down_for_half_a_minute_with_udcm() {
    connect_during_half_a_minute_of(LINK_DOWN, Network::roce, "cpc_include=udcm");
}

#[test]
#[ignore = "waits out half of the default connect_timeout"]
fn an_address_may_be_gone_for_half_a_minute_with_rdmacm() {
    connect_during_half_a_minute_of(ADDRESS_GONE, Network::roce, "cpc_include=rdmacm");
}

fn without_a_fence(mpi: &OpenMpi, line: &str) -> Cases {
    within(90, Cases::under(mpi, line).with(|job| job.mca("async_mpi_finalize", 1)))
}

fn outwait_the_receiver(on: On, seconds: u64, settings: &str) {
    let line = format!("count={seconds} receiver_computes_past_finalize");
    let mut jobs =
        every_series().into_iter().map(|mpi| without_a_fence(mpi, &line)).collect::<Vec<_>>();
    let line = format!("count={seconds} receiver_computes_past_the_session");
    jobs.push(within(90, Cases::under(&DEBIAN_13_MPI, &line)));
    let jobs: Vec<_> = jobs.into_iter().map(|cases| cases.set(settings)).collect();
    pass_together(&jobs, on.bed());
}

on_beds!(finalize_waits_for_a_receiver_that_computes: adapter; full soft_roce soft_iwarp);
fn finalize_waits_for_a_receiver_that_computes(on: On) {
    outwait_the_receiver(on, 4, "close_timeout=1");
}

on_beds!(finalize_waits_for_a_receiver_that_computes_by_default: ; full adapter);
fn finalize_waits_for_a_receiver_that_computes_by_default(on: On) {
    outwait_the_receiver(on, 25, "");
}

on_beds!(finalize_warns_of_messages_for_a_receiver_that_exits:; full adapter soft_roce soft_iwarp);
fn finalize_warns_of_messages_for_a_receiver_that_exits(on: On) {
    let jobs = every_series().into_iter().map(|mpi| {
        let cases = without_a_fence(mpi, "count=2 receiver_exits_without_receiving");
        cases.set("ib_timeout=15").with(|job| match mpi.is_5_or_later() {
            true => job.mpirun_args(["--prtemca", "prte_allowed_exit_without_sync", "1"]),
            false => job.mca("orte_allowed_exit_without_sync", 1),
        })
    });
    for output in run_together(&jobs.collect::<Vec<_>>(), on.bed()) {
        let [warning] = complaints(&output)[..] else { panic!("{output}") };
        let words = ["warning: rank 1 on", "messages to rank 0", "may not have arrived"];
        assert!(words.iter().all(|word| warning.contains(word)) && !output.timed_out, "{output}");
    }
}

on_beds!(two_finalizing_ranks_do_not_wait_for_each_other: adapter; full soft_roce soft_iwarp);
fn two_finalizing_ranks_do_not_wait_for_each_other(on: On) {
    let jobs = every_series()
        .into_iter()
        .map(|mpi| without_a_fence(mpi, "both_finalize_with_sends_queued"));
    let jobs: Vec<_> = jobs.collect();
    for (cases, output) in jobs.iter().zip(run_together(&jobs, on.bed())) {
        crate::exits::assert_only_warns_of_a_finalized_peer(&cases.verify(output));
    }
}

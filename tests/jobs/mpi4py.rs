//! mpi4py's own tests, from its source package, on every series.

use std::time::Duration;

use bed::{Job, OpenMpi, Summary, outside};

use crate::recovery::breaking;
use crate::stage::{DEBIAN_13_MPI, DEBIAN_14_MPI, HOST_MPI, On, assert_used, take_turn};

/// Messages, collectives and windows, in as many tests as an emulated guest has time for.
const SHARE: &str = "test_p2p_buf.TestP2PBufWorld test_p2p_obj.TestP2PObjWorld \
    test_cco_obj.TestCCOObjWorld test_cco_buf.TestCCOBufWorld.testAlltoall \
    test_cco_vec.TestCCOVecWorld.testGatherv test_rma.TestRMAWorld.testPutGet \
    test_rma.TestRMAWorld.testFetchAndOp test_rma.TestRMAWorld.testCompareAndSwap";

/// What fails on 5.0 between two daemons, over TCP too. It is run under one daemon instead.
const ONE_DAEMON_ON_5: [&str; 3] = [
    // Two ranks that spawn at once fail in Open MPI's own start-up of the children.
    "test_spawn",
    // It looks up the host's name, and the two daemons' names are made up.
    "test_dynproc.TestDPM.testJoin",
    // At 3 ranks, splitting an intercommunicator by node hangs.
    "test_comm_inter",
];

/// Debian 13's `mpirun` crashes in PMIx on any `MPI_Comm_spawn_multiple`, over shared memory too.
const NEVER_ON_5: [&str; 2] = ["-x", "TestSpawnMultiple"];

/// Runs what `selection` picks as arguments of mpi4py's `test/main.py`: by default, everything.
fn job(mpi: &OpenMpi, selection: &[&str]) -> Job {
    let _turn = take_turn();
    Job::new(mpi, "/usr/bin/python3")
        .arg(outside::mpi4py(mpi).unwrap().join("test/main.py"))
        .args(["--inplace", "--no-numpy", "--failfast", "--verbose"])
        .args(selection)
        .time_limit(Duration::from_secs(1800))
}

fn pass(job: Job, on: On, ranks: usize) -> Summary {
    let output = on.run(&job.ranks(ranks).summary()).checked().unwrap();
    // The mpirun of 5.0 can succeed although it has lost a daemon.
    assert_eq!(output.stderr.matches("Ran ").count(), ranks, "{output}");
    assert!(!output.stderr.contains("software-adapter: violation"), "{output}");
    output.summary().unwrap()
}

fn whole_suite(mpi: &OpenMpi, ranks: usize) {
    let mut selection = Vec::new();
    if mpi.is_5_or_later() {
        let on_one_node = job(mpi, &ONE_DAEMON_ON_5).args(NEVER_ON_5);
        assert_used(&pass(on_one_node, On::Adapter, ranks), "messages_received");
        selection.extend(ONE_DAEMON_ON_5.iter().flat_map(|name| ["-x", name]));
    }
    let summary = pass(job(mpi, &selection), On::TwoNodeAdapter, ranks);
    assert_used(&summary, "messages_received puts gets atomics_served");
}

fn share_on_soft_roce(mpi: &OpenMpi, ranks: usize) {
    let share: Vec<_> = SHARE.split_whitespace().collect();
    let summary = pass(job(mpi, &share), On::SoftRoce, ranks);
    assert_used(&summary, "messages_received puts gets atomics_served");
}

/// osc/rdma unlocks from the callback of a put that still holds a share of its buffer, so unlocking
/// must need no room there.
fn accumulate_in_small_buffer(mpi: &OpenMpi, ranks: usize) {
    let job = job(mpi, &["test_rma.TestRMAWorld.testAccumulate"]).mca("osc_rdma_buffer_size", 512);
    assert_used(&pass(job, On::TwoNodeAdapter, ranks), "puts atomics_served");
}

fn windows_through_breaks(mpi: &OpenMpi, ranks: usize) {
    let job = breaking(job(mpi, &["test_rma", "test_rma_nb", "test_win"]), 2003);
    let summary = pass(job, On::TwoNodeAdapter, ranks);
    assert!(summary.total("reconnects") > 10, "{summary:?}");
}

macro_rules! tests {
    ($($name:ident: $check:ident($mpi:ident, $ranks:literal);)+) => {
        $(#[test]
        #[ignore = "downloads and builds mpi4py"]
        fn $name() {
            $check(&$mpi, $ranks);
        })+
    };
}

tests! {
    accumulates_finish_in_a_full_buffer_on_4: accumulate_in_small_buffer(HOST_MPI, 3);
    accumulates_finish_in_a_full_buffer_on_5: accumulate_in_small_buffer(DEBIAN_13_MPI, 3);
    windows_outlive_broken_connections_on_4: windows_through_breaks(HOST_MPI, 3);
    windows_outlive_broken_connections_on_5: windows_through_breaks(DEBIAN_13_MPI, 3);
    the_whole_suite_passes_on_4_at_2_ranks: whole_suite(HOST_MPI, 2);
    the_whole_suite_passes_on_4_at_3_ranks: whole_suite(HOST_MPI, 3);
    the_whole_suite_passes_on_5_at_2_ranks: whole_suite(DEBIAN_13_MPI, 2);
    the_whole_suite_passes_on_5_at_3_ranks: whole_suite(DEBIAN_13_MPI, 3);
    the_whole_suite_passes_on_6_at_2_ranks: whole_suite(DEBIAN_14_MPI, 2);
    the_whole_suite_passes_on_6_at_3_ranks: whole_suite(DEBIAN_14_MPI, 3);
    a_share_passes_on_soft_roce_on_4_at_2_ranks: share_on_soft_roce(HOST_MPI, 2);
    a_share_passes_on_soft_roce_on_4_at_3_ranks: share_on_soft_roce(HOST_MPI, 3);
    a_share_passes_on_soft_roce_on_5_at_2_ranks: share_on_soft_roce(DEBIAN_13_MPI, 2);
    a_share_passes_on_soft_roce_on_5_at_3_ranks: share_on_soft_roce(DEBIAN_13_MPI, 3);
}

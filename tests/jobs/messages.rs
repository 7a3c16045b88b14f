//! Point-to-point messages and collectives, with no setting.

use bed::Job;

use crate::outages::within;
use crate::stage::{Cases, HOST_MPI, MIB, On, assert_unused, assert_used, every_series, on_beds};

const MATCHING: &str = "synchronous_sends buffered_sends persistent_requests to_self wildcards \
    unexpected probe matched_probe cancel truncation";
const COLLECTIVES: &str =
    "broadcast allgather scatter_and_gather reductions overlapping_collectives";

/// The whole list, at a scale that suits the bed. It opens with every pair connecting at once.
pub fn every_case(on: On) -> String {
    let scale =
        if on.is_emulated() { "count=150 largest=140000" } else { "count=2000 largest=3000000" };
    format!(
        "{scale} alltoall sizes non_contiguous read_only_source {MATCHING} {COLLECTIVES} \
         ping_pong stream bursts all_flood_all remap_by_munmap"
    )
}

fn every_case_passes_at(ranks: usize, on: On) {
    let summary = Cases::new(&every_case(on)).ranks(ranks).summary(on);
    assert_eq!(summary.ranks.len(), ranks);
    assert_eq!(summary.total("messages_sent"), summary.total("messages_received"));
    assert_used(&summary, "messages_sent gets");
}

on_beds!(two_ranks_exchange_every_kind_of_message: adapter soft_iwarp; full soft_roce two_guests);
fn two_ranks_exchange_every_kind_of_message(on: On) {
    every_case_passes_at(2, on);
}

on_beds!(four_ranks_exchange_every_kind_of_message: adapter two_guests; full soft_roce soft_iwarp);
fn four_ranks_exchange_every_kind_of_message(on: On) {
    every_case_passes_at(4, on);
}

on_beds!(sixteen_ranks_exchange_every_kind_of_message: adapter unordered_adapter);
fn sixteen_ranks_exchange_every_kind_of_message(on: On) {
    let line = every_case(on).replace("count=2000 largest=3000000", "count=200 largest=600000");
    let summary = Cases::new(&line).ranks(16).set("use_eager_rdma=1").summary(on);
    assert_eq!(summary.total("messages_sent"), summary.total("messages_received"));
    assert_used(&summary, "ring_arrivals packs gets");
}

on_beds!(sizes_up_to_16_mib_arrive_intact: adapter; full soft_roce two_guests soft_iwarp);
fn sizes_up_to_16_mib_arrive_intact(on: On) {
    let summary = Cases::new(&format!("largest={} sizes", 16 * MIB)).summary(on);
    for rank in &summary.ranks {
        assert!(rank.ports.iter().map(|port| port.rdma_bytes).sum::<u64>() >= 16 * MIB, "{rank:?}");
    }
}

on_beds!(every_size_near_a_limit_arrives_intact: adapter unordered_adapter; full soft_roce soft_iwarp);
fn every_size_near_a_limit_arrives_intact(on: On) {
    for eager_rdma in ["use_eager_rdma=0", "use_eager_rdma=1"] {
        Cases::new("sizes_near_limits").set(eager_rdma).pass(on);
    }
}

on_beds!(a_flood_waits_for_a_sleeping_rank: adapter soft_iwarp; full soft_roce);
fn a_flood_waits_for_a_sleeping_rank(on: On) {
    // Past 65,536, ob1's sequence numbers wrap and cannot put overtaken messages back in order.
    let count = if on.is_emulated() { 5_000 } else { 100_000 };
    let line = format!("count={count} flood_a_sleeper count=1000 sleeper_blocks_nobody");
    let summary = Cases::new(&line).ranks(3).summary(on);
    assert!(summary.rank(0).counter("messages_received") >= 2 * count);
    assert_used(&summary, "queued_messages");
}

on_beds!(a_flood_of_unpacked_sends_waits_for_a_sleeping_rank: adapter; full soft_roce);
fn a_flood_of_unpacked_sends_waits_for_a_sleeping_rank(on: On) {
    let cases = Cases::new("ping_pong count=100000 flood_a_sleeper");
    assert_used(&cases.set("use_message_coalescing=0").summary(on), "queued_messages");
}

on_beds!(sends_with_gaps_arrive_whether_taken_at_once_or_refused: adapter; full soft_roce);
fn sends_with_gaps_arrive_whether_taken_at_once_or_refused(on: On) {
    let summary = Cases::new("ping_pong count=5000 flood_a_sleeper_with_gaps").summary(on);
    let queued = summary.rank(1).counter("queued_messages");
    assert!((1..5000).contains(&queued), "{queued}");
}

on_beds!(a_message_is_split_at_the_hardware_limit: adapter; full soft_roce);
fn a_message_is_split_at_the_hardware_limit(on: On) {
    let cases = Cases::new(&format!("largest={} one_large_message", MIB + 1));
    for (flags, initiator) in [("send,put,get", 1), ("send,put", 0)] {
        let summary =
            cases.clone().set(&format!("max_hw_msg_size=65536 flags={flags}")).summary(on);
        let rank = summary.rank(initiator);
        assert!(rank.ports[0].rdma_bytes >= MIB, "{rank:?}");
        assert!(rank.counter("work_requests") >= rank.ports[0].rdma_bytes / 65536, "{rank:?}");
    }
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn messages_beyond_2_and_4_gib_arrive_intact() {
    let (two_gib, largest) = (2048 * MIB, 4097 * MIB);
    let line = format!(
        "largest={} one_large_message largest={two_gib} one_huge_message \
         largest={largest} one_huge_message",
        two_gib - 1
    );
    let summary = Cases::new(&line).summary(On::Adapter);
    assert_eq!(summary.rank(1).ports[0].rdma_bytes, two_gib - 1 + two_gib + largest);
}

on_beds!(netpipe_finds_no_wrong_byte: adapter; full soft_roce);
fn netpipe_finds_no_wrong_byte(on: On) {
    let job = Job::new(&HOST_MPI, "NPopenmpi").args("-i -n 5 -u 1048576 -o /dev/null".split(' '));
    let output = on.run(&job.summary()).checked().unwrap();
    let checks: Vec<_> = output.stderr.lines().filter(|line| line.contains("Integrity")).collect();
    assert!(checks.len() > 30 && checks.iter().all(|line| line.contains("passed")), "{output}");
    assert_used(&output.summary().unwrap(), "messages_sent gets");
}

#[test]
fn a_rank_sends_to_itself_between_any_layouts_without_the_plugin() {
    for mpi in every_series() {
        let cases = within(20, Cases::under(mpi, "every_layout_to_oneself"));
        assert_unused(
            &cases.summary(On::Adapter),
            "messages_sent puts gets registrations connections",
        );
    }
}

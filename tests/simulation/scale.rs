//! Many peers and long backlogs.

use std::time::Duration;

use crate::harness::{Kind, Setup, Step, World, heap, name_of, tag};

fn small(kind: Kind, ranks: usize) -> Setup {
    Setup::new(kind, ranks).queues("S,256,8").config(|config| config.send_pool_bytes = 1024)
}

/// Rank 0 has had an answer from each of the others.
fn star(peers: usize) -> World {
    star_of(small(Kind::InfiniBand, peers + 1), Setup::new(Kind::InfiniBand, 2))
}

fn star_of(mut setup: Setup, centre: Setup) -> World {
    let peers = setup.ranks.len() - 1;
    setup.ranks[0] = centre.queues("S,256,1024").ranks.remove(0);
    (setup.ranks[0].config.expected_peers, setup.ranks[0].config.max_eager_rdma) = (peers, 0);
    let mut world = World::new(&setup);
    world.plan(0, (1..=peers).map(|to| Step::Send { to, bytes: 8, tag: tag::ECHO }));
    world.run();
    assert_eq!(world.counters(0).messages_received, peers as u64);
    world
}

/// Rank 0's fabric calls, and the allocations and heap bytes of all ranks.
fn cost(run: impl FnOnce() -> World) -> [u64; 3] {
    let before = heap::usage();
    let world = run();
    let (after, calls) = (heap::usage(), world.ranks[0].host.work.get().calls);
    [calls, after.allocations - before.allocations, (after.bytes - before.bytes) as u64]
}

fn assert_linear(once: [u64; 3], tenfold: [u64; 3]) {
    // Tables grow by doubling, so memory may be up to twice its due.
    let is_linear = (0..3).all(|index| tenfold[index] <= once[index] * [12, 12, 20][index]);
    assert!(is_linear, "{once:?} grew to {tenfold:?}");
}

#[test]
fn one_rank_talks_to_ten_thousand_with_little_more_pinned_than_for_a_hundred() {
    let world = star(10_000);
    assert_eq!(world.counters(0).open_queue_pairs, 10_000);
    assert!(world.counters(0).pinned_bytes - star(100).counters(0).pinned_bytes < 10_000 * 140);
    world.finish();
}

#[test]
fn an_all_to_all_of_256_ranks_can_be_the_first_call() {
    let mut world = World::new(&small(Kind::Roce, 256));
    for rank in 0..256 {
        world.plan(rank, (1..256).map(|offset| Step::send((rank + offset) % 256, 8)));
    }
    world.run();
    assert!((0..256).all(|rank| world.counters(rank).messages_received == 255));
    world.finish();
}

#[test]
fn ten_times_the_peers_cost_ten_times_the_work_and_memory() {
    assert_linear(cost(|| star(100)), cost(|| star(1000)));
}

#[test]
fn ten_times_the_backlog_costs_ten_times_the_work_and_memory() {
    let flood = |count| {
        let mut world = World::new(&small(Kind::Roce, 2).plain());
        world.plan(0, Step::burst(1, 100, count));
        world.run();
        world
    };
    assert_linear(cost(|| flood(2000)), cost(|| flood(20_000)));
}

#[test]
fn a_peer_that_is_never_used_costs_under_256_bytes_and_nothing_on_the_device() {
    for peers in [100, 1025, 10_000] {
        let mut world = World::new(&small(Kind::Roce, 2));
        let modex_entry = world.ranks[1].modex_entry.clone();
        let (bytes, calls) = (heap::usage().bytes, world.ranks[0].host.work.get().calls);
        for rank in 1..=peers {
            world.call(0, |transport| transport.add_endpoint(name_of(rank), &modex_entry)).unwrap();
        }
        assert!((1..256).contains(&((heap::usage().bytes - bytes) / peers as i64)));
        assert_eq!(world.ranks[0].host.work.get().calls, calls);
    }
}

#[test]
fn with_the_default_queues_pinned_memory_stays_within_a_bound_that_peers_hardly_raise() {
    let pinned_bytes = |peers| {
        let setup = Setup::new(Kind::InfiniBand, peers + 1);
        let mut world = World::new(&setup.config(|config| config.eager_rdma_threshold = 1));
        (1..=peers).for_each(|rank| world.plan(rank, [Step::send(0, 8)]));
        world.run();
        world.counters(0).pinned_bytes
    };
    let (some, many) = (pinned_bytes(40), pinned_bytes(160));
    // Each has two cache lines for its count.
    assert!(many - some <= 120 * 256 && many < 24 << 20, "{some} and {many}");
}

#[test]
fn ten_thousand_peers_that_fall_silent_at_once_are_each_reported_in_time() {
    for kind in [Kind::InfiniBand, Kind::Roce] {
        let mut world = star_of(small(kind, 10_001), Setup::new(kind, 2).probing());
        world.cut_off(0);
        // Two rounds of probes, the device's retries and `recovery_timeout`.
        world.run_for(Duration::from_secs(20 + 5 + 60));
        assert_eq!(world.ranks[0].failures.len(), 10_000, "{kind:?}");
    }
}

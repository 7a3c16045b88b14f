//! Eager rings, beside the sends that they fall back to.

use std::time::Duration;

use mca_btl_verbs::protocol::config::EagerRdma;

use crate::harness::{Habits, Kind, Setup, Step, World};

fn mixed_sizes(to: usize, count: usize) -> impl Iterator<Item = Step> {
    (0..count).map(move |index| Step::send(to, index * index % 1100))
}

fn small_rings(kind: Kind) -> Setup {
    Setup::new(kind, 2).config(|config| (config.ring_bytes, config.coalescing) = (4096, false))
}

#[test]
fn credits_return_when_a_ring_exists_in_one_direction_only() {
    for kind in Kind::ALL {
        for flooder in [0, 1] {
            let mut setup = small_rings(kind).queues("P,2048,1");
            setup.ranks[0].config.max_eager_rdma = 0;
            let mut world = World::new(&setup);
            world.plan(flooder, mixed_sizes(1 - flooder, 1000));
            world.run();
            assert_eq!(world.counters(flooder).ring_writes > 0, flooder == 0);
            let device = *world.ranks[1 - flooder].host.rail(0).device.counters();
            assert_eq!(device.receiver_not_ready, 0);
            world.finish();
        }
    }
}

#[test]
fn where_writes_may_land_out_of_order_small_frames_take_the_ring_and_long_ones_a_send() {
    for (posts_by_system_call, small, long) in [(false, 2100, 2200), (true, 240, 260)] {
        let setup = Setup::new(Kind::Roce, 2).profile(|device| device.writes_in_order = false);
        let mut world =
            World::new(&setup.config(|it| it.posts_by_system_call = posts_by_system_call));
        world.plan(0, Step::paced(1, 8, 40));
        world.assert_whole();
        let before = world.counters(0);
        world.plan(0, [Step::paced(1, small, 100), Step::paced(1, long, 10)].concat());
        world.run();
        let after = world.counters(0);
        assert_eq!((after.ring_writes - before.ring_writes, after.sends - before.sends), (100, 10));
        world.finish();
    }
}

#[test]
fn a_forced_ring_delivers_intact_messages_when_writes_land_out_of_order() {
    for (seed, kind) in (0..6).zip(Kind::ALL.into_iter().cycle()) {
        let setup = small_rings(kind).profile(|device| device.writes_in_order = false);
        let mut world = World::new(&setup.eager_rdma(EagerRdma::On).queues("P,2048,4").seed(seed));
        world.plan(0, mixed_sizes(1, 1500));
        world.run();
        assert!(world.counters(1).ring_arrivals > 200);
        world.finish();
    }
}

/// The ring holds about twenty of the first messages. It takes more as its frames are handed back.
#[test]
fn a_full_ring_falls_back_to_sends_in_order() {
    let ring_writes = |keep_percent, seed| {
        let habits = Habits { keep_percent, ..Habits::default() };
        let mut world = World::new(&small_rings(Kind::InfiniBand).habits(habits).seed(seed));
        world.plan(0, Step::burst(1, 8, 20));
        world.settle();
        world.plan(1, [Step::Compute(Duration::from_millis(1))]);
        world.plan(0, mixed_sizes(1, 2000));
        world.run();
        let sent = world.counters(0);
        assert!(sent.ring_fallbacks > 1000, "{sent:?}");
        world.finish();
        sent.ring_writes
    };
    assert!((0..4).all(|seed| ring_writes(0, seed) > 150));
    // A receiver that keeps frames may by chance never be without one.
    assert!((0..4).map(|seed| ring_writes(50, seed)).sum::<u64>() > 4 * 30);
}

#[test]
fn only_so_many_peers_get_a_ring_and_a_cold_one_still_delivers() {
    let mut world = World::new(&Setup::new(Kind::Roce, 7).config(|config| {
        (config.max_eager_rdma, config.eager_rdma_threshold) = (4, 1);
    }));
    (1..7).for_each(|rank| world.connect(rank, 0));
    world.plan(0, [Step::Progress; 5000]);
    world.settle();
    (1..7).for_each(|rank| world.plan(rank, [Step::send(0, 8)]));
    world.run();
    assert_eq!(world.counters(0).ring_arrivals, 4);
    world.finish();
}

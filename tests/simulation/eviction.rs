//! More peers than connections, and per-peer queues that start small.

use std::time::Duration;

use crate::harness::{Break, Cut, Kind, Setup, Step, World, tag};

fn limited(kind: Kind, ranks: usize, max_connections: usize) -> Setup {
    let setup = Setup::new(kind, ranks).queues("S,256,8").probing();
    setup.config(|config| config.max_connections = Some(max_connections))
}

fn run_within_limit(world: &mut World, max_connections: usize) {
    world.ranks.iter().for_each(|rank| rank.host.max_queue_pairs.set(max_connections));
    world.run();
    assert!(world.ranks.iter().all(|rank| rank.news.is_empty()));
}

#[test]
fn sixty_four_ranks_go_all_to_all_on_eight_connections_each() {
    for kind in Kind::ALL {
        let mut world = World::new(&limited(kind, 64, 8));
        for rank in 0..64 {
            let peers = (1..128).map(|offset| (rank + offset) % 64).filter(|&to| to != rank);
            world.plan(
                rank,
                peers.flat_map(|to| [Step::send(to, 200), Step::Get { to, bytes: 100 }]),
            );
        }
        run_within_limit(&mut world, 8);
        assert!((0..64).all(|rank| world.counters(rank).messages_received == 126));
        assert!(world.counters(0).evictions > 20 && world.counters(0).reconnects == 0);
        world.finish();
    }
}

#[test]
fn the_least_recently_used_connection_goes_first() {
    let mut world = World::new(&limited(Kind::Roce, 30, 8));
    for to in 2..30 {
        world.plan(0, [Step::send(1, 8), Step::send(to, 8)]);
        world.run_for(Duration::from_millis(20));
    }
    assert!(world.counters(0).evictions >= 21);
    // Use is looked at only once there has been no room.
    assert!(world.counters(1).connections <= 2);
    world.finish();
}

#[test]
fn replies_to_a_peer_that_has_gone_make_room_in_the_end_with_recovery_off() {
    let setup = limited(Kind::InfiniBand, 5, 4).config(|config| config.recovery_timeout = None);
    let mut world = World::new(&setup);
    world.break_rail(0, 0, Break::Cut(Cut::Outbound, Duration::from_secs(1)));
    (1..4).for_each(|rank| world.plan(rank, [Step::send(0, 8)]));
    world.run_for(Duration::from_millis(500));
    (1..4).for_each(|rank| world.kill(rank));
    assert_eq!(world.queue_pairs(0).len(), 3);
    world.plan(0, [Step::send(4, 8)]);
    world.run();
    assert_eq!(world.ledger.arrived((0, 4)), 1);
}

#[test]
fn peers_that_compute_do_not_keep_a_rank_from_its_others() {
    for kind in Kind::ALL {
        let mut world = World::new(&limited(kind, 8, 4).plain());
        for to in 1..7 {
            world.act(to, Step::Compute(Duration::from_secs(200)));
            world.plan(0, Step::burst(to, 8, 50));
        }
        world.run_for(Duration::from_secs(1));
        world.plan(0, [Step::send(7, 8)]);
        world.run_for(Duration::from_secs(60));
        assert_eq!(world.ledger.arrived((0, 7)), 1, "{kind:?}");
        world.finish();
    }
}

#[test]
fn eviction_puts_no_devices_atomic_in_doubt() {
    let mut world = World::new(&limited(Kind::Roce, 12, 4).device_atomics());
    for rank in 0..12 {
        for to in (0..36).map(|offset| (rank + offset) % 12) {
            world.plan(
                rank,
                [Step::Add { to }, Step::Compute(Duration::from_millis(1)), Step::Progress],
            );
        }
    }
    run_within_limit(&mut world, 4);
    assert!(world.ranks.iter().all(|rank| rank.window().word(0) == 36));
    assert!(world.counters(0).device_atomics == 36 && world.counters(0).evictions > 0);
    world.finish();
}

#[test]
fn a_peer_that_was_evicted_may_finalize_without_a_word() {
    for kind in Kind::ALL {
        let mut world = World::new(&limited(kind, 8, 4));
        (1..8).for_each(|to| world.connect(0, to));
        (1..8).for_each(|rank| world.plan(rank, [Step::Close]));
        world.run_for(Duration::from_secs(100));
        assert!(world.counters(0).evictions > 0 && world.queue_pairs(0).is_empty());
        world.finish();
    }
}

#[test]
fn the_default_limit_follows_the_device_the_hosts_ranks_and_locked_memory() {
    let limit = |kind, ranks_on_host, memlock_bytes| {
        let setup = Setup::new(kind, 2)
            .config(|it| (it.ranks_on_host, it.memlock_bytes) = (ranks_on_host, memlock_bytes));
        World::new(&setup).transport(0).plan().max_connections
    };
    assert_eq!([1, 128].map(|ranks| limit(Kind::Roce, ranks, None)), [98_304, 768]);
    assert_eq!([8 << 20, 1 << 19].map(|bytes| limit(Kind::Roce, 1, Some(bytes))), [64, 8]);
    assert_eq!(limit(Kind::Iwarp, 1, None), 184);
}

#[test]
fn on_iwarp_a_peers_receives_start_small_and_grow_with_use() {
    let mut world = World::new(&Setup::new(Kind::Iwarp, 2).plain());
    let idle_bytes = world.counters(1).pinned_bytes;
    world.connect(0, 1);
    assert!(world.counters(1).pinned_bytes - idle_bytes < 200_000);
    world.plan(0, Step::burst(1, 8, 20));
    world.run_for(Duration::from_millis(10));
    assert!(world.counters(1).pinned_bytes - idle_bytes > 1_100_000);
    let stalls = world.counters(0).credit_stalls;
    world.plan(1, [Step::Compute(Duration::from_millis(10))]);
    world.plan(0, Step::burst(1, 8, 30));
    world.run();
    assert_eq!(world.counters(0).credit_stalls, stalls);
    world.finish();
}

#[test]
fn ten_thousand_peers_take_under_64_mib_with_the_default_settings() {
    for kind in [Kind::Roce, Kind::Iwarp] {
        let mut setup = Setup::new(kind, 10_001);
        // The peers only have to be cheap to simulate.
        for peer in &mut setup.ranks[1..] {
            peer.config.queues[0] =
                Setup::new(kind, 2).queues("P,16496,1").ranks[0].config.queues[0];
            (peer.config.expected_peers, peer.config.send_cqes) = (1, 8);
        }
        let mut world = World::new(&setup);
        for to in 1..=10_000 {
            let count = if to % 100 == 0 { 30 } else { 1 };
            world.plan(0, vec![Step::Send { to, bytes: 3000, tag: tag::ECHO }; count]);
        }
        world.run();
        let counters = world.counters(0);
        assert_eq!(counters.messages_received, 12_900);
        assert!(counters.peak_pinned_bytes < 64 << 20, "{kind:?}: {}", counters.peak_pinned_bytes);
    }
}

//! Handshakes that cross, get lost, come from strangers, or come in storms.

use std::time::Duration;

use mca_btl_verbs::protocol::fault::Fault;

use crate::harness::{Kind, Random, Setup, Step, Weather, World, scenario};

fn small(kind: Kind, ranks: usize) -> Setup {
    Setup::new(kind, ranks).queues("S,256,16")
}

#[test]
fn simultaneous_connects_leave_one_connection_and_lose_nothing() {
    for (seed, kind) in (0..300).zip(Kind::ALL.into_iter().cycle()) {
        let weather = scenario::draw_weather(&mut Random::new(seed));
        let weather = Weather { datagram_loss_percent: 0, ..weather };
        let mut world = World::new(&small(kind, 2).weather(weather).seed(seed));
        world.plan(0, Step::burst(1, 8, 3));
        world.run_events(seed as usize % 8);
        world.plan(1, Step::burst(0, 8, 3));
        world.assert_whole();
        world.run_for(Duration::from_secs(3));
        assert_eq!([0, 1].map(|rank| world.queue_pairs(rank).len()), [1, 1], "seed {seed}");
        world.finish();
    }
}

#[test]
fn any_handshake_step_may_be_dropped_repeated_delayed_or_overtaken() {
    let weather = Weather {
        datagram_loss_percent: 40,
        datagram_repeat_percent: 60,
        handshake_delay_ns: 1_500_000_000,
        ..Weather::default()
    };
    for seed in 0..150 {
        let mut world = World::new(&small(Kind::InfiniBand, 2).weather(weather).seed(seed));
        for (rank, to) in [(0, 1), (1, 0), (1, 1)] {
            world.plan(rank, [Step::send(to, 8), Step::Add { to }]);
        }
        world.run();
        assert_eq!(world.ranks[1].window().word(0), 2, "seed {seed}");
        world.finish();
    }
}

#[test]
fn a_rank_that_computes_for_an_hour_accepts_a_peer_that_it_has_never_heard_of() {
    for kind in Kind::ALL {
        let mut world = World::new(&small(kind, 2).probing());
        world.plan(1, [Step::Compute(Duration::from_secs(3600))]);
        world.plan(0, [Step::send(1, 8), Step::Put { to: 1, bytes: 64 }, Step::Add { to: 1 }]);
        world.run_for(Duration::from_secs(1));
        assert_eq!((world.ranks[0].queued, world.ranks[0].transfers), (0, 0));
        world.run_for(Duration::from_secs(3600));
        assert_eq!(world.counters(1).messages_received, 1);
        world.finish();
    }
}

#[test]
fn a_storm_of_requests_gets_through_a_small_backlog() {
    let weather = Weather { backlog: 8, helper_delay_ns: 2_000_000, ..Weather::default() };
    let mut world = World::new(&small(Kind::Roce, 1001).weather(weather));
    world.plan(0, [Step::Compute(Duration::from_secs(1))]);
    (1..1001).for_each(|rank| world.plan(rank, [Step::send(0, 8)]));
    world.run();
    assert_eq!(world.counters(0).connections, 1000);
    world.finish();
}

#[test]
fn a_rank_connects_to_only_a_few_peers_at_once() {
    let mut world = World::new(&small(Kind::InfiniBand, 201));
    world.plan(0, (1..201).map(|to| Step::send(to, 8)));
    let mut most = 0;
    world.run_until(|world| {
        let counters = world.counters(0);
        most = most.max(counters.open_queue_pairs - counters.connections);
        counters.connections == 200
    });
    assert_eq!(most, 32);
    world.finish();
}

#[test]
fn a_listener_that_always_rejects_is_retried_a_few_times_and_then_reported() {
    let weather = Weather { backlog: 0, ..Weather::default() };
    let mut world = World::new(&small(Kind::Roce, 2).weather(weather));
    world.victims.insert(1);
    world.plan(0, [Step::send(1, 8)]);
    world.run();
    let failure = &world.ranks[0].failures[0];
    assert!(matches!(failure.fault, Fault::Event { event: "RDMA_CM_EVENT_REJECTED", .. }));
    assert!(!failure.ever_connected);
    assert_eq!(world.ranks[0].host.rail(0).device.counters().qps_created, 10);
    world.finish();
}

#[test]
fn on_iwarp_the_accepting_side_may_have_data_first() {
    for seed in 0..20 {
        let mut world = World::new(&small(Kind::Iwarp, 2).seed(seed));
        world.plan(0, [Step::send(1, 8), Step::Get { to: 1, bytes: 8 }]);
        world.run_until(|world| world.counters(1).open_queue_pairs == 2);
        world.act(1, Step::send(0, 8));
        world.act(1, Step::Put { to: 0, bytes: 8 });
        world.run();
        assert_eq!(world.counters(1).connections, 2);
        world.finish();
    }
}

#[test]
fn a_request_with_an_old_jobs_token_is_dropped_and_counted() {
    for kind in Kind::ALL {
        let setup = small(kind, 3).config(|config| config.connect_timeout = Duration::from_secs(2));
        let mut world = World::new(&setup);
        let modex_entry = world.ranks[0].modex_entry.clone();
        std::rc::Rc::make_mut(&mut world.ranks[0].modex_entry).token ^= 1 << 63;
        world.victims.insert(1);
        world.plan(1, [Step::send(0, 8)]);
        world.run();
        let target = world.counters(0);
        assert!(target.dropped_handshakes > 0);
        assert_eq!((target.open_queue_pairs, target.messages_received), (0, 0));
        assert!(world.ranks[0].failures.is_empty() && world.ranks[1].has_lost(0));
        world.ranks[0].modex_entry = modex_entry;
        world.connect(2, 0);
        world.finish();
    }
}

#[test]
fn a_strangers_bytes_are_dropped_and_counted() {
    let mut world = World::new(&small(Kind::InfiniBand, 2));
    let (random, to) = (&mut Random::new(0), world.ranks[0].host.rail(0).lid);
    for index in 0..100 {
        let mut bytes = std::array::from_fn(|_| random.word() as u8);
        bytes[..2].copy_from_slice(&[index % 2, index % 9]);
        world.ranks[1].host.send_datagram(0, to, &bytes);
    }
    world.run_for(Duration::from_secs(1));
    assert_eq!(world.counters(0).dropped_handshakes, 100);
    assert_eq!(world.transport(0).describe().len(), 2, "no peer is described");
    world.finish();
}

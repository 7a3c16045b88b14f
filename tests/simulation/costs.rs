//! What a message costs, in counts.

use std::time::Duration;

use mca_btl_verbs::protocol::config::EagerRdma;

use crate::harness::{Kind, Setup, Step, Weather, World, heap, tag};

/// ob1's header and one `double`.
const SMALL_BYTES: usize = 22;
const HOUR: Duration = Duration::from_secs(3600);

/// Two ranks that have exchanged enough for their rings, and whose helpers have gone to sleep.
fn warm(setup: Setup) -> World {
    let weather = Weather { packet_delay_ns: 0, helper_delay_ns: 0, ..Weather::default() };
    let mut world = World::new(&setup.weather(weather));
    world.connect(0, 1);
    world.plan(0, Step::paced(1, SMALL_BYTES, 20));
    world.plan(1, Step::paced(0, SMALL_BYTES, 20));
    world.assert_whole();
    world.run_for(Duration::from_secs(1));
    world
}

#[test]
fn a_small_message_is_one_inline_request_with_a_few_bytes_of_header() {
    for (mode, header_bytes) in [(EagerRdma::Automatic, 6), (EagerRdma::Off, 4)] {
        let mut world = warm(Setup::new(Kind::Roce, 2).eager_rdma(mode));
        let before = [0, 1].map(|rank| world.counters(rank));
        for _ in 0..6400 {
            world.plan(0, [Step::Send { to: 1, bytes: SMALL_BYTES, tag: tag::ECHO }]);
            world.run();
        }
        world.settle();
        for (rank, before) in before.iter().enumerate() {
            let after = world.counters(rank);
            assert_eq!(after.work_requests - before.work_requests, 6400);
            assert_eq!(after.inline_requests - before.inline_requests, 6400);
            assert_eq!(after.send_completions - before.send_completions, 100);
            assert_eq!(after.header_bytes - before.header_bytes, 6400 * header_bytes);
            assert_eq!(after.queued_messages, before.queued_messages);
        }
        world.finish();
    }
}

#[test]
fn the_core_allocates_nothing_in_steady_state() {
    for kind in Kind::ALL {
        let mut world = warm(Setup::new(kind, 2));
        let transfers = vec![Step::Put { to: 1, bytes: 5000 }, Step::Add { to: 1 }];
        let (small, long) = (Step::paced(1, SMALL_BYTES, 64), Step::paced(1, 9000, 64));
        let round = [small, long, Step::burst(1, SMALL_BYTES, 256), transfers].concat();
        let mut allocations_in = |rounds| {
            let before = heap::usage().allocations;
            for _ in 0..rounds {
                world.plan(0, round.iter().copied());
                world.run();
            }
            heap::usage().allocations - before
        };
        assert!(allocations_in(20) > 0, "the allocator counts");
        // A list may still grow now and then, to a length that it has never had.
        assert!((0..5).any(|_| allocations_in(20) == 0), "{kind:?}");
        world.finish();
    }
}

#[test]
fn the_first_few_of_a_burst_go_at_once_and_the_rest_share_a_request() {
    let mut world = warm(Setup::new(Kind::Roce, 2));
    let before = world.counters(0);
    (0..32).for_each(|_| world.act(0, Step::send(1, SMALL_BYTES)));
    assert_eq!(world.counters(0).work_requests - before.work_requests, 3);
    world.act(0, Step::Progress);
    let after = world.counters(0);
    assert_eq!(after.work_requests - before.work_requests, 4);
    assert_eq!(
        (after.packs - before.packs, after.packed_messages - before.packed_messages),
        (1, 29)
    );
    assert!(after.header_bytes - before.header_bytes <= 3 * 32);
    world.finish();
}

#[test]
fn a_long_burst_takes_a_request_for_many_messages() {
    let mut world = warm(Setup::new(Kind::Roce, 2));
    let before = world.counters(0).work_requests;
    world.plan(0, Step::burst(1, SMALL_BYTES, 6400));
    world.run();
    assert!(world.counters(0).work_requests - before <= 6400 / 200);
    world.finish();
}

#[test]
fn sends_with_progress_between_them_are_never_held() {
    let mut world = warm(Setup::new(Kind::Roce, 2));
    let held = world.counters(0).held_messages;
    world.plan(0, [Step::send(1, SMALL_BYTES), Step::Progress].repeat(100));
    world.run();
    assert_eq!(world.counters(0).held_messages, held);
    world.finish();
}

#[test]
fn a_held_message_leaves_within_milliseconds_though_the_program_computes_for_an_hour() {
    for (kind, count) in Kind::ALL.into_iter().flat_map(|kind| [(kind, 4), (kind, 5000)]) {
        let mut world = warm(Setup::new(kind, 2));
        let (calls, arrived) = (world.transport(0).progress_calls(), world.ledger.arrived((0, 1)));
        world.act(0, Step::Compute(HOUR));
        (0..count).for_each(|_| world.act(0, Step::send(1, SMALL_BYTES)));
        assert!(world.ranks[0].queued > 0);
        world.run_for(Duration::from_millis(3));
        assert_eq!(world.ledger.arrived((0, 1)), arrived + count);
        assert_eq!(world.transport(0).progress_calls(), calls);
        world.run_for(HOUR);
        world.finish();
    }
}

#[test]
fn holding_wakes_the_helper_once_for_each_quiet_spell() {
    let mut world = warm(Setup::new(Kind::Roce, 2));
    let wakes = |world: &World| world.ranks[0].host.work.get().helper_wakes;
    let before = wakes(&world);
    let pause = vec![Step::Progress, Step::Compute(Duration::from_millis(10))];
    for spell in 1..=3 {
        world.plan(0, [Step::burst(1, SMALL_BYTES, 16), pause.clone()].concat().repeat(100));
        world.run_for(Duration::from_secs(5));
        assert_eq!(wakes(&world) - before, spell);
    }
    world.finish();
}

#[test]
fn requests_that_waited_go_to_the_device_in_lists() {
    let mut world = World::new(&Setup::new(Kind::Roce, 2).plain());
    world.plan(0, Step::burst(1, 1000, 64));
    world.run();
    assert_eq!(world.ranks[0].host.work.get().doorbells, 4);
    world.finish();
}

#[test]
fn an_idle_progress_call_costs_the_same_with_a_thousand_peers_as_with_one() {
    let idle_cost = |peers: usize| {
        let setup = Setup::new(Kind::Roce, peers + 1).queues("S,256,64");
        let mut world = World::new(&setup.config(|config| config.eager_rdma_threshold = 1));
        (1..=peers).for_each(|rank| world.plan(rank, [Step::send(0, 8)]));
        world.settle();
        assert_eq!(world.counters(0).connections, peers as u64);
        (0..5000).for_each(|_| world.act(0, Step::Progress));
        let before = world.ranks[0].host.work.get();
        world.act(0, Step::Progress);
        let after = world.ranks[0].host.work.get();
        (after.calls - before.calls, after.buffer_reads - before.buffer_reads)
    };
    assert_eq!([1, 1000].map(idle_cost), [(1, 1); 2]);
}

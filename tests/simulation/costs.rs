//! What a message costs, in counts.

use std::time::Duration;

use mca_btl_verbs::protocol::config::EagerRdma;

use crate::harness::{Kind, Setup, Step, Weather, World, heap, tag};

/// ob1's header and one `double`.
const SMALL_BYTES: usize = 22;
const HOUR: Duration = Duration::from_secs(3600);

/// Two ranks that have exchanged enough for their rings, and whose helpers have gone to sleep.
fn warm(setup: Setup) -> World {
    warm_with_posts_of(0, setup)
}

fn warm_with_posts_of(post_ns: u64, setup: Setup) -> World {
    let weather = Weather { packet_delay_ns: 0, helper_delay_ns: 0, post_ns, ..Weather::default() };
    let mut world = World::new(&setup.weather(weather));
    world.connect(0, 1);
    world.plan(0, Step::paced(1, SMALL_BYTES, 20));
    world.plan(1, Step::paced(0, SMALL_BYTES, 20));
    world.assert_whole();
    world.run_for(Duration::from_secs(1));
    world
}

fn frames(world: &World) -> u64 {
    let counters = world.counters(0);
    counters.work_requests - counters.count_reads
}

#[test]
fn a_small_message_is_one_inline_request_with_a_few_bytes_of_header() {
    for (mode, header_bytes) in [(EagerRdma::Automatic, 6), (EagerRdma::Off, 4)] {
        let mut world = warm(Setup::new(Kind::Roce, 2).eager_rdma(mode));
        let before = [0, 1].map(|rank| world.counters(rank));
        for _ in 0..6200 {
            world.plan(0, [Step::Send { to: 1, bytes: SMALL_BYTES, tag: tag::ECHO }]);
            world.run();
        }
        world.settle();
        for (rank, before) in before.iter().enumerate() {
            let after = world.counters(rank);
            let reads = after.count_reads - before.count_reads;
            assert_eq!((after.work_requests - before.work_requests, reads), (6200 + 100, 100));
            assert_eq!(after.inline_requests - before.inline_requests, 6200);
            assert_eq!(after.send_completions - before.send_completions, 100);
            assert_eq!(after.header_bytes - before.header_bytes, 6200 * header_bytes);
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
        let in_pieces = Step::paced(1, 32_880, 16);
        let round = [small, long, in_pieces, Step::burst(1, SMALL_BYTES, 256), transfers].concat();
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
fn the_first_of_a_burst_goes_at_once_and_the_rest_share_a_request() {
    let mut world = warm(Setup::new(Kind::Roce, 2));
    let before = world.counters(0);
    (0..32).for_each(|_| world.act(0, Step::send(1, SMALL_BYTES)));
    assert_eq!(frames(&world) - before.work_requests, 1);
    world.act(0, Step::Progress);
    let after = world.counters(0);
    assert_eq!(after.work_requests - before.work_requests, 2);
    let coalesced = (after.packs - before.packs, after.packed_messages - before.packed_messages);
    assert_eq!(coalesced, (1, 31));
    assert!(after.header_bytes - before.header_bytes <= 3 * 32);
    world.finish();
}

#[test]
fn a_long_burst_takes_a_request_for_many_messages() {
    let mut world = warm(Setup::new(Kind::Roce, 2));
    let before = frames(&world);
    world.plan(0, Step::burst(1, SMALL_BYTES, 6400));
    world.run();
    assert!(frames(&world) - before <= 6400 / 200);
    world.finish();
}

/// The requests of each of 50 bursts of 64. A pair of messages, as of two barriers, precedes each.
fn requests_of_bursts_after_pairs(world: &mut World) -> Vec<u64> {
    let mut burst = |messages: usize| {
        let before = frames(world);
        (0..messages).for_each(|_| world.act(0, Step::send(1, SMALL_BYTES)));
        world.act(0, Step::Progress);
        let requests = frames(world) - before;
        world.run();
        requests
    };
    burst(64);
    (0..50).map(|_| [burst(2), burst(64)][1]).collect()
}

#[test]
fn a_message_that_leaves_alone_between_long_bursts_does_not_pause_coalescing() {
    let mut world = warm_with_posts_of(200, Setup::new(Kind::Roce, 2));
    world.plan(0, Step::paced(1, SMALL_BYTES, 200));
    world.run();
    assert_eq!(requests_of_bursts_after_pairs(&mut world).into_iter().max(), Some(3));
    world.finish();
}

#[test]
fn where_posts_are_slow_the_rest_of_a_burst_is_one_request() {
    let mut world = warm_with_posts_of(30_000, Setup::new(Kind::Roce, 2));
    world.plan(0, Step::paced(1, SMALL_BYTES, 200));
    world.run();
    assert_eq!(requests_of_bursts_after_pairs(&mut world).into_iter().max(), Some(2));
    world.finish();
}

#[test]
fn a_rare_interrupt_does_not_pause_coalescing() {
    let mut world = warm_with_posts_of(30_000, Setup::new(Kind::Roce, 2));
    world.plan(0, Step::paced(1, SMALL_BYTES, 200));
    world.run();
    let before = frames(&world);
    for burst in 1..=500 {
        (0..8).for_each(|_| world.act(0, Step::send(1, SMALL_BYTES)));
        if burst % 20 == 0 {
            world.act(0, Step::Compute(Duration::from_micros(400)));
            world.run_for(Duration::from_micros(401));
        }
        world.act(0, Step::Progress);
        world.run();
    }
    assert_eq!(frames(&world) - before, 2 * 500);
    world.finish();
}

/// How many of 500 bursts of 15 are coalesced. After a burst's first message, seven fill a frame. One
/// burst in `period` stops for 400 µs after `messages`, and then takes a `step`.
fn coalesced_bursts(is_by_call: bool, period: usize, messages: usize, step: Option<Step>) -> usize {
    let setup = Setup::new(Kind::Roce, 2).config(|it| it.posts_by_system_call = is_by_call);
    let mut world = warm_with_posts_of(5000, setup);
    world.plan(0, Step::paced(1, 2048, 200));
    world.run();
    let is_coalesced = |burst: &usize| {
        let before = world.counters(0).held_messages;
        for sent in 1..=15 {
            world.act(0, Step::send(1, 2048));
            if burst.is_multiple_of(period) && sent == messages {
                world.act(0, Step::Compute(Duration::from_micros(401)));
                world.run_for(Duration::from_micros(400));
                step.into_iter().for_each(|step| world.act(0, step));
            }
        }
        world.act(0, Step::Progress);
        world.run();
        world.counters(0).held_messages - before >= 14
    };
    // The first few wait for send buffers.
    let bursts = (1..=510).filter(is_coalesced).filter(|&burst| burst > 10).count();
    world.finish();
    bursts
}

#[test]
fn where_the_device_takes_the_senders_cpu_a_rare_delay_of_a_full_frame_does_not_pause_coalescing() {
    assert_eq!(coalesced_bursts(true, 20, 4, None), 500);
    let other_tag = Step::Send { to: 1, bytes: 2048, tag: tag::OTHER };
    for (is_by_call, period, messages, step) in [
        (false, 20, 4, None),
        (true, 1, 4, None),
        (true, 20, 15, None),
        (true, 20, 15, Some(other_tag)),
        (true, 20, 15, Some(Step::send(1, 4096))),
    ] {
        let bursts = coalesced_bursts(is_by_call, period, messages, step);
        assert!(bursts < 250, "{bursts} for {is_by_call}, {period}, {messages}");
    }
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
        let (calls, arrived) = (world.transport(0).epoch(), world.ledger.arrived((0, 1)));
        world.act(0, Step::Compute(HOUR));
        (0..count).for_each(|_| world.act(0, Step::send(1, SMALL_BYTES)));
        assert!(world.counters(0).messages_sent < (arrived + count) as u64);
        world.run_for(Duration::from_millis(3));
        assert_eq!(world.ledger.arrived((0, 1)), arrived + count);
        assert_eq!(world.transport(0).epoch(), calls);
        world.run_for(HOUR);
        world.finish();
    }
}

#[test]
fn where_the_kernel_runs_the_device_the_helper_wakes_less_often_while_the_program_polls() {
    for (posts_by_system_call, interval_ms) in [(false, 2), (true, 8)] {
        let setup =
            Setup::new(Kind::Roce, 2).config(|it| it.posts_by_system_call = posts_by_system_call);
        let mut world = warm(setup);
        let serves = |world: &World| world.ranks[0].host.work.get().serves;
        let before = serves(&world);
        for _ in 0..800 {
            (0..12).for_each(|_| world.act(0, Step::send(1, SMALL_BYTES)));
            world.act(0, Step::Progress);
            world.run_for(Duration::from_micros(500));
        }
        let (wakes, ticks) = (serves(&world) - before, 400 / interval_ms);
        assert!((ticks - 1..ticks + 10).contains(&wakes), "{wakes} for {ticks}");

        let arrived = world.ledger.arrived((0, 1));
        world.act(0, Step::Compute(HOUR));
        (0..12).for_each(|_| world.act(0, Step::send(1, SMALL_BYTES)));
        assert!(world.counters(0).messages_sent < arrived as u64 + 12);
        world.run_for(Duration::from_millis(interval_ms + 1));
        assert_eq!(world.ledger.arrived((0, 1)), arrived + 12);
        world.run_for(HOUR);
        world.finish();
    }
}

#[test]
fn a_program_that_keeps_stalling_keeps_the_helpers_short_interval() {
    let setup = Setup::new(Kind::Roce, 2).plain().config(|it| it.posts_by_system_call = true);
    let mut world = World::new(&setup);
    world.plan(0, Step::paced(1, SMALL_BYTES, 10));
    world.assert_whole();
    let serves = |world: &World| world.ranks[0].host.work.get().serves;
    let (before, start_ns) = (serves(&world), world.now_ns());
    for _ in 0..100 {
        (0..200).for_each(|_| world.act(0, Step::send(1, SMALL_BYTES)));
        world.act(0, Step::Progress);
        world.run_for(Duration::from_micros(1900));
    }
    let (wakes, ticks) = (serves(&world) - before, (world.now_ns() - start_ns) / 2_000_000);
    assert!(world.counters(0).credit_stalls >= 100 && wakes >= ticks * 9 / 10, "{wakes} {ticks}");
    world.finish();
}

#[test]
fn a_frame_that_stalls_in_a_tick_is_tried_again_after_the_short_interval() {
    let stalls = |world: &World| world.counters(0).credit_stalls;
    // Stops at the first stall, or with the frame of the last burst still held.
    let send_bursts = |most: usize| {
        let setup = Setup::new(Kind::Iwarp, 2).config(|it| it.posts_by_system_call = true);
        let mut world = warm(setup.eager_rdma(EagerRdma::Off));
        world.act(1, Step::Compute(Duration::from_secs(2)));
        let (before, mut bursts) = (stalls(&world), 0);
        // A burst takes two credits. This leaves the last one to a burst's first message.
        world.act(0, Step::send(1, SMALL_BYTES));
        while bursts < most && stalls(&world) == before {
            world.act(0, Step::Progress);
            world.run_for(Duration::from_micros(1500));
            (0..12).for_each(|_| world.act(0, Step::send(1, SMALL_BYTES)));
            bursts += 1;
        }
        (world, bursts)
    };
    let (mut world, _) = send_bursts(send_bursts(1000).1 - 1);
    world.act(0, Step::Compute(Duration::from_secs(1)));
    let before = stalls(&world);
    assert!(world.run_within(Duration::from_millis(9), |world| stalls(world) > before));
    let serves = |world: &World| world.ranks[0].host.work.get().serves;
    let before = serves(&world);
    world.run_for(Duration::from_millis(3));
    assert_eq!(serves(&world) - before, 1);
    world.finish();
}

/// How many of these bursts of 12 had a message that waited for the computing after it.
fn stranded_bursts(world: &mut World, bursts: usize, between: &[Step]) -> usize {
    let is_stranded = |_: &usize| {
        between.iter().for_each(|&step| world.act(0, step));
        let sent = world.counters(0).messages_sent;
        (0..12).for_each(|_| world.act(0, Step::send(1, SMALL_BYTES)));
        let is_stranded = world.counters(0).messages_sent < sent + 12;
        world.act(0, Step::Compute(Duration::from_micros(400)));
        world.run_for(Duration::from_micros(401));
        world.act(0, Step::Progress);
        is_stranded
    };
    (0..bursts).filter(is_stranded).count()
}

#[test]
fn a_program_that_computes_after_its_bursts_soon_has_none_held() {
    let waited = [Step::burst(1, SMALL_BYTES, 12), vec![Step::Progress]].concat();
    for (post_ns, between) in
        [0, 30, 200, 5_000, 30_000].into_iter().flat_map(|ns| [(ns, &[][..]), (ns, &waited)])
    {
        for is_by_call in [false, true] {
            let setup = Setup::new(Kind::Roce, 2).config(|it| it.posts_by_system_call = is_by_call);
            let mut world = warm_with_posts_of(post_ns, setup);
            let [early, late] =
                [500, 2000].map(|count| stranded_bursts(&mut world, count, between));
            assert!((1..=12).contains(&early) && late <= 6, "{early}, then {late}");
            world.finish();
        }
    }
}

#[test]
fn a_frame_that_the_helper_had_to_send_pauses_coalescing_however_slow_posts_are() {
    let mut world = warm_with_posts_of(100_000, Setup::new(Kind::Roce, 2));
    let held = world.counters(0).held_messages;
    for _ in 0..200 {
        world.plan(0, Step::burst(1, SMALL_BYTES, 64));
        world.plan(0, [Step::Compute(Duration::from_millis(100)), Step::Progress]);
        world.run();
    }
    assert!(world.counters(0).held_messages - held <= 10 * 64);
    world.finish();
}

#[test]
fn a_flush_returns_every_srq_credit() {
    let mut world = warm(Setup::new(Kind::Roce, 2).eager_rdma(EagerRdma::Off));
    let has_all = |world: &World| world.transport(0).describe()[1].contains(" 96 send credits");
    world.plan(0, Step::paced(1, SMALL_BYTES, 1000));
    world.run();
    assert!(world.counters(0).sends > 1000 && !has_all(&world));
    world.assert_whole();
    assert!(has_all(&world));
    world.finish();
}

#[test]
fn coalescing_resumes_when_bursts_are_waited_for_again() {
    let mut world = warm(Setup::new(Kind::Roce, 2));
    stranded_bursts(&mut world, 3000, &[]);
    let mut requests_for_windows = |windows| {
        let before = frames(&world);
        let window = Step::burst(1, SMALL_BYTES, 64);
        for _ in 0..windows {
            world.plan(0, window.iter().copied().chain([Step::Progress]));
            world.run();
        }
        frames(&world) - before
    };
    requests_for_windows(400);
    assert_eq!(requests_for_windows(100), 300);
    world.finish();
}

#[test]
fn the_helper_sleeps_through_a_healthy_job_that_holds_nothing() {
    let mut world = warm(Setup::new(Kind::Roce, 2));
    let echo = Step::Send { to: 1, bytes: SMALL_BYTES, tag: tag::ECHO };
    let round = [
        echo,
        Step::Put { to: 1, bytes: 8 },
        Step::Compute(Duration::from_millis(1)),
        Step::Progress,
    ];
    world.plan(0, round);
    world.run_for(Duration::from_secs(5));
    let serves = |world: &World| [0, 1].map(|rank| world.ranks[rank].host.work.get().serves);
    let before = serves(&world);
    world.plan(0, round.repeat(2000));
    world.run();
    assert_eq!(serves(&world), before);
    world.finish();
}

#[test]
fn a_put_or_a_get_is_one_request_however_many_are_in_flight() {
    let mut world = warm(Setup::new(Kind::Roce, 2));
    let operations = [Step::Put { to: 1, bytes: 8 }, Step::Get { to: 1, bytes: 5000 }];
    world.plan(0, operations);
    world.assert_whole();
    let before = world.counters(0);
    world.plan(0, operations.repeat(150));
    world.run();
    let after = world.counters(0);
    assert_eq!((after.puts - before.puts, after.gets - before.gets), (150, 150));
    assert_eq!(after.work_requests - before.work_requests, 300);
    assert_eq!(after.inline_requests - before.inline_requests, 150);
    assert_eq!(after.send_completions - before.send_completions, 300);
    assert_eq!(world.transport(0).rma_bytes(0), 151 * 5008);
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

#[test]
fn a_target_that_polls_serves_atomics_without_its_helper_and_one_that_stops_is_served_all_the_same()
{
    let mut world = warm(
        Setup::new(Kind::Roce, 2).weather(Weather { helper_delay_ns: 1000, ..Weather::default() }),
    );
    let add = |world: &mut World, count: usize| {
        let serves = world.ranks[1].host.work.get().serves;
        for _ in 0..count {
            world.plan(0, [Step::Add { to: 1 }]);
            world.run();
        }
        world.ranks[1].host.work.get().serves - serves
    };
    add(&mut world, 2000);
    assert!(add(&mut world, 2000) < 20);
    world.act(1, Step::Compute(Duration::from_secs(1)));
    let start_ns = world.now_ns();
    assert!(add(&mut world, 100) > 50 && world.now_ns() - start_ns < 3_000_000);
    world.finish();
}

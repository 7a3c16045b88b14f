//! Credits, CQEs and buffers running out, and coming back.

use std::time::Duration;

use mca_btl_verbs::protocol::Event;
use mca_btl_verbs::protocol::config::EagerRdma;

use crate::harness::{Habits, Kind, Setup, Step, World, tag};

const NAP: Step = Step::Compute(Duration::from_millis(50));

#[test]
fn a_few_unanswered_sends_to_each_of_many_peers_never_empty_a_shared_pool() {
    for with_puts in [false, true] {
        let setup = Setup::new(Kind::InfiniBand, 17).queues("S,4096,64,32,8").plain();
        let mut world = World::new(&setup.config(|config| config.send_cqes = 8));
        for to in (1..=16).cycle().take(16 * 10) {
            world.plan(0, [Step::send(to, 8)]);
            world.plan(0, with_puts.then_some(Step::Put { to, bytes: 8 }));
            world.run();
        }
        assert_eq!(world.counters(0).messages_sent, 160);
        world.finish();
    }
}

#[test]
fn the_smallest_queues_are_slow_but_never_stuck() {
    let layouts = ["S,65536,8,4,2", "P,128,4:P,65536,4", "P,65536,1", "S,65536,1"];
    for (kind, queues) in Kind::ALL.into_iter().flat_map(|kind| layouts.map(|text| (kind, text))) {
        for ranks in [2, 5, 16] {
            let mut world = World::new(&Setup::new(kind, ranks).queues(queues));
            for rank in 0..ranks {
                let step = |index: usize| {
                    let bytes = [8, 128, 129, 8, 3000, 0, 8, 65_536][index % 8];
                    Step::Send { to: (rank + 1 + index / 16) % ranks, bytes, tag: tag::ECHO }
                };
                world.plan(rank, (0..48).map(step));
            }
            world.run();
            let received: u64 = (0..ranks).map(|rank| world.counters(rank).messages_received).sum();
            assert_eq!(received, 2 * 48 * ranks as u64);
            world.finish();
        }
    }
}

#[test]
fn every_fast_path_can_be_turned_off_alone_or_with_others() {
    for paths in 0..16 {
        let [ring, coalescing, inline, unsignaled] = [1, 2, 4, 8].map(|bit| paths & bit != 0);
        let mut world = World::new(&Setup::new(Kind::Roce, 2).config(|config| {
            config.eager_rdma = if ring { EagerRdma::Automatic } else { EagerRdma::Off };
            config.coalescing = coalescing;
            config.max_inline_bytes = if inline { 256 } else { 0 };
            config.signal_batch = if unsignaled { 64 } else { 1 };
        }));
        world.plan(0, [Step::paced(1, 8, 200), Step::burst(1, 8, 200)].concat());
        world.connect(1, 0);
        world.plan(0, Step::paced(1, 8, 200));
        world.settle();
        let sent = world.counters(0);
        assert_eq!(sent.ring_writes > 0, ring);
        assert_eq!(sent.packs > 0, coalescing);
        assert_eq!(sent.inline_requests > 0, inline);
        assert_eq!(sent.send_completions < sent.work_requests, unsignaled);
        world.finish();
    }
}

#[test]
fn a_hundred_thousand_messages_to_a_sleeping_rank_each_arrive_once() {
    for (kind, bytes) in [(Kind::InfiniBand, 0), (Kind::Iwarp, 22)] {
        let mut world = World::new(&Setup::new(kind, 2).queues("S,1024,16"));
        world.plan(1, [NAP]);
        world.plan(0, Step::burst(1, bytes, 100_000));
        world.run();
        assert_eq!(world.counters(1).messages_received, 100_000);
        world.finish();
    }
}

#[test]
fn each_resource_can_run_out_alone_or_with_others() {
    for scarce in 1..32 {
        let [cqes, buffers, wqes, credits, shared] = [1, 2, 4, 8, 16].map(|bit| scarce & bit != 0);
        let queues = match (shared, credits) {
            (true, true) => "S,4096,16,8,1",
            (true, false) => "S,4096,16,8,128",
            (false, true) => "P,4096,2",
            (false, false) => "P,4096,200",
        };
        let setup = Setup::new(Kind::InfiniBand, 3).queues(queues).plain();
        let setup = setup.profile(|device| device.max_queue_depth = if wqes { 16 } else { 4096 });
        let mut world = World::new(&setup.config(|config| {
            config.send_cqes = if cqes { 4 } else { 4096 };
            config.send_pool_bytes = if buffers { 0 } else { 1 << 20 };
        }));
        world.plan(0, (0..400).map(|index| Step::send(1 + index % 2, index * 37 % 4096)));
        world.run();
        assert_eq!(world.counters(0).messages_sent, 400);
        world.finish();
    }
}

#[test]
fn one_peers_completion_frees_what_another_peer_waits_for() {
    let setup = Setup::new(Kind::InfiniBand, 4).plain().config(|config| config.send_pool_bytes = 0);
    let mut world = World::new(&setup);
    (1..4).for_each(|to| world.connect(0, to));
    let queued = world.counters(0).queued_messages;
    (1..4).for_each(|to| world.act(0, Step::send(to, 9000)));
    assert_eq!(world.counters(0).queued_messages, queued + 1, "the pool has two buffers");
    world.finish();
}

#[test]
fn a_computing_peer_never_holds_a_whole_pool() {
    for (cqes, pool_bytes) in [(16, 8 << 20), (4096, 64 << 10)] {
        let setup = Setup::new(Kind::InfiniBand, 3).queues("S,4096,4,2,128").plain();
        let mut world = World::new(&setup.config(|config| {
            (config.send_cqes, config.send_pool_bytes) = (cqes, pool_bytes);
        }));
        world.plan(1, [Step::Compute(Duration::from_secs(1))]);
        world.plan(0, [Step::burst(1, 4000, 500), Step::burst(2, 4000, 500)].concat());
        world.run_for(Duration::from_millis(100));
        assert_eq!((world.ledger.arrived((0, 1)), world.ledger.arrived((0, 2))), (0, 500));
        world.finish();
    }
}

#[test]
fn many_computing_peers_delay_no_message_to_another() {
    let cases = [None, Some(64 << 20)].map(|limit| [280, 1500, 8000, 16_000].map(|it| (limit, it)));
    for (memlock_bytes, bytes) in cases.concat() {
        let setup = Setup::new(Kind::Roce, 9).eager_rdma(EagerRdma::Off);
        let mut world = World::new(&setup.config(|config| {
            (config.coalescing, config.memlock_bytes) = (false, memlock_bytes);
        }));
        (1..9).for_each(|peer| world.connect(0, peer));
        for sleeper in 1..8 {
            world.plan(sleeper, [Step::Compute(Duration::from_secs(1))]);
            world.plan(0, Step::paced(sleeper, bytes, 400));
        }
        world.run_for(Duration::from_millis(100));
        let arrived = world.ledger.arrived((0, 8));
        world.plan(0, Step::paced(8, bytes, 10));
        world.run_for(Duration::from_millis(100));
        assert_eq!(world.ledger.arrived((0, 8)), arrived + 10, "{bytes} bytes, {memlock_bytes:?}");
        world.finish();
    }
}

#[test]
fn credits_come_back_in_batches_when_both_ranks_flood() {
    let mut world = World::new(&Setup::new(Kind::Roce, 2).queues("P,1024,32,24,16").plain());
    world.plan(0, Step::burst(1, 500, 4000));
    world.plan(1, Step::burst(0, 500, 4000));
    world.run_until(|world| world.ledger.arrived((0, 1)) == 4000);
    assert!(world.ledger.arrived((1, 0)) > 2000, "one direction starved the other");
    world.run();
    assert!(world.counters(0).credit_updates <= 4000 / 16);
    world.finish();
}

#[test]
fn a_flood_through_one_ring_does_not_starve_a_peer_that_has_none() {
    let setup = Setup::new(Kind::Roce, 3).config(|config| {
        (config.max_eager_rdma, config.coalescing) = (1, false);
    });
    let mut world = World::new(&setup);
    world.plan(1, Step::burst(0, 8, 20));
    world.connect(2, 0);
    world.plan(1, Step::burst(0, 8, 5000));
    world.run_until(|world| world.ledger.arrived((1, 0)) > 500);
    world.plan(2, [Step::send(0, 8)]);
    world.run_until(|world| world.ledger.arrived((2, 0)) == 2);
    assert!(world.ledger.arrived((1, 0)) < 2500 && world.counters(0).ring_arrivals > 0);
    world.finish();
}

#[test]
fn a_shared_queue_that_runs_dry_recovers_and_counts_it() {
    let mut world = World::new(&Setup::new(Kind::InfiniBand, 33).queues("S,256,16").plain());
    world.plan(0, [NAP]);
    (1..33).for_each(|rank| world.plan(rank, Step::burst(0, 32, 20)));
    world.run();
    assert_eq!(world.counters(0).messages_received, 32 * 20);
    assert!(world.counters(0).shared_queue_lows > 0);
    world.finish();
}

#[test]
fn a_shared_queue_posts_more_until_a_burst_fits_though_it_takes_several_polls() {
    let mut world = World::new(&Setup::new(Kind::InfiniBand, 9).plain());
    (1..9).for_each(|rank| world.connect(rank, 0));
    let lows_after_burst = |()| {
        world.plan(0, [NAP]);
        (1..9).for_each(|rank| world.plan(rank, Step::burst(0, 32, 16)));
        world.run();
        world.counters(0).shared_queue_lows
    };
    // At first it keeps 57 posted, of which one poll takes too few to leave it low.
    assert_eq!([(); 4].map(lows_after_burst), [1; 4]);
    world.finish();
}

#[test]
fn a_delayed_queue_is_overtaken_by_far_less_than_a_sequence_wrap() {
    for (queues, mode) in [("S,128:S,4096", EagerRdma::Off), ("P,128:P,4096", EagerRdma::On)] {
        let setup = Setup::new(Kind::InfiniBand, 2).queues(queues).plain().eager_rdma(mode);
        let mut world = World::new(&setup.config(|config| config.ring_bytes = 8192));
        world.connect(0, 1);
        let first = world.queue_pairs(0);
        world.plan(0, [Step::send(1, 4000)]);
        world.settle();
        let second = *world.queue_pairs(0).difference(&first).next().unwrap();
        world.hold_back(0, second, Duration::from_secs(1));
        world.plan(0, [vec![Step::send(1, 4000)], Step::burst(1, 8, 70_000)].concat());
        world.run();
        assert!((1..=8192).contains(&world.ledger.most_overtaking));
        world.finish();
    }
}

#[test]
fn callbacks_may_send_connect_and_call_progress() {
    let habits = Habits { pause_percent: 10, nest_percent: 60, keep_percent: 40 };
    for (seed, kind) in (0..12).zip(Kind::ALL.into_iter().cycle()) {
        let mut world =
            World::new(&Setup::new(kind, 5).queues("P,4096,4").habits(habits).seed(seed));
        for to in [1, 3] {
            for tag in [tag::ECHO, tag::FORWARD] {
                world.plan(0, (0..60).map(|index| Step::Send { to, bytes: index * 64, tag }));
            }
        }
        world.run();
        assert_eq!([0, 2, 4].map(|rank| world.counters(rank).messages_received), [120, 60, 60]);
        world.finish();
    }
}

#[test]
fn a_callback_that_waits_for_a_transfer_gets_it_however_many_messages_are_held_back() {
    let mut world = World::new(&Setup::new(Kind::Roce, 2).eager_rdma(EagerRdma::Off));
    world.connect(1, 0);
    world.act(0, Step::Compute(Duration::from_secs(1)));
    let wait_in_a_callback = |world: &mut World| {
        for _ in 0..100 {
            world.run_for(Duration::from_millis(1));
            world.act(0, Step::Progress);
        }
    };
    let peer = world.peer(1, 0);
    assert!(world.call(1, |transport| transport.sendi(&peer, tag::PLAIN, [&[], &[]])));
    world.run_for(Duration::from_millis(1));
    let mut outer = None;
    world.call(0, |transport| transport.poll(|event| outer = Some(event)));
    let Some(Event::Frame(outer)) = outer else { panic!("the message has arrived") };

    world.plan(1, Step::burst(0, 22, 30_000));
    wait_in_a_callback(&mut world);
    world.act(0, Step::Put { to: 1, bytes: 8 });
    wait_in_a_callback(&mut world);
    assert!(world.counters(0).messages_received < 17_000);
    assert_eq!(world.ranks[0].transfers, 0);

    world.call(0, |transport| transport.release(outer));
    world.plan(0, []);
    world.run();
    world.finish();
}

#[test]
fn a_shared_queue_keeps_few_buffers_posted_until_it_runs_low() {
    let mut world = World::new(&Setup::new(Kind::Roce, 2).plain());
    let posted = |world: &World| {
        let lines = world.transport(1).describe().concat();
        let (before, _) = lines.split_once(" posted").unwrap();
        before.rsplit(' ').next().unwrap().parse::<usize>().unwrap()
    };
    world.connect(0, 1);
    world.plan(0, Step::paced(1, 8000, 200));
    world.settle();
    assert!((16..=32).contains(&posted(&world)));
    world.plan(1, [Step::Compute(Duration::from_millis(5))]);
    world.plan(0, Step::burst(1, 8000, 200));
    world.settle();
    assert!((81..=97).contains(&posted(&world)));
    world.finish();
}

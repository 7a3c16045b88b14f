//! Jobs that outlive a broken queue pair, link or device. The ledger checks every message.

use std::time::Duration;

use mca_btl_verbs::protocol::config::{Config, EagerRdma};
use mca_btl_verbs::protocol::fault::{Fault, RailNews, Status};

use crate::harness::{Break, Cut, Kind, Setup, Step, World, tag};

const SECOND: Duration = Duration::from_secs(1);
/// Longer than a device retries.
const OUTAGE: Duration = SECOND;
const BREAKS: [Break; 8] = [
    Break::QueuePair(0),
    Break::QueuePair(1),
    Break::Cut(Cut::Inbound, OUTAGE),
    Break::Cut(Cut::Outbound, OUTAGE),
    Break::Cut(Cut::PortDown, OUTAGE),
    Break::Cut(Cut::Delay, OUTAGE),
    Break::Device { bytes: 0 },
    Break::Device { bytes: 37 },
];

fn small(kind: Kind, rails: u8) -> Setup {
    Setup::new(kind, 2).rails(rails).queues("S,2048,8").probing().config(|config| {
        (config.eager_rdma_threshold, config.ring_bytes) = (1, 4096);
    })
}

fn assert_no_failure(world: &World) {
    assert!(world.ranks.iter().all(|rank| rank.failures.is_empty() && rank.losses.is_empty()));
}

/// Frames of every kind in both directions, and transfers, from before the first connection.
fn short_job(kind: Kind, rails: u8) -> World {
    let mut world = World::new(&small(kind, rails));
    let echo = |bytes| Step::Send { to: 1, bytes, tag: tag::ECHO };
    let pause = Step::Compute(Duration::from_micros(400));
    world.plan(0, [echo(8), Step::Add { to: 1 }, pause, Step::Progress, pause, Step::Progress]);
    world.plan(0, [echo(8), echo(2000), echo(600), Step::Put { to: 1, bytes: 5000 }]);
    world.plan(0, [Step::Add { to: 1 }, Step::Get { to: 1, bytes: 5000 }, echo(8), echo(8)]);
    world
}

/// Breaks the short job after each of these runs of events. False if it had ended before the last.
fn survives(kind: Kind, rails: u8, breaks: &[(usize, usize, Break)]) -> bool {
    let mut world = short_job(kind, rails);
    for &(events, rank, how) in breaks {
        let mut left = 0..events;
        let has_ended =
            |world: &World| world.ledger.arrived((1, 0)) == 6 && world.ranks[0].transfers == 0;
        world.run_until(|world| has_ended(world) || left.next().is_none());
        if has_ended(&world) {
            return false;
        }
        world.break_rail(rank, 0, how);
    }
    world.run();
    assert_no_failure(&world);
    assert_eq!((world.ledger.arrived((1, 0)), world.ranks[1].window().word(0)), (6, 2));
    world.finish();
    true
}

/// Each kind of link with one rail and with two, and each break that it can outlive at either rank.
pub fn every_break() -> impl Iterator<Item = (Kind, u8, usize, Break)> {
    let beds = Kind::ALL.into_iter().flat_map(|kind| [(kind, 1), (kind, 2)]);
    let all = beds.flat_map(|(kind, rails)| {
        BREAKS.into_iter().flat_map(move |how| [0, 1].map(|rank| (kind, rails, rank, how)))
    });
    all.filter(|(_, rails, _, how)| *rails > 1 || !matches!(how, Break::Device { .. }))
}

#[test]
fn a_short_job_may_be_broken_at_every_event() {
    for (kind, rails, rank, how) in every_break() {
        let events = (0..).take_while(|&at| survives(kind, rails, &[(at, rank, how)])).count();
        assert!(events > 60, "{kind:?} had only {events} events");
    }
}

/// The breaks fall before, within and after the budgets of send buffers that the run earns.
#[test]
fn a_run_of_long_messages_may_be_broken_anywhere() {
    let breaks = every_break().filter(|it| it.0 != Kind::InfiniBand).zip(0..);
    for ((kind, rails, rank, how), seed) in breaks {
        let mode = [EagerRdma::Off, EagerRdma::On][seed as usize / 2 % 2];
        let mut world = World::new(&Setup::new(kind, 2).rails(rails).probing().eager_rdma(mode));
        for _ in 0..6 {
            world.plan(0, Step::burst(1, 3000, 64));
            world.assert_whole();
        }
        world.plan(0, Step::paced(1, 3000, 100));
        let mut events = 0..seed;
        world.run_until(|world| {
            world.ledger.arrived((0, 1)) > 6 * 64 + 28 && events.next().is_none()
        });
        world.break_rail(rank, 0, how);
        world.run();
        assert_no_failure(&world);
        assert_eq!(world.ledger.arrived((0, 1)), 6 * 64 + 100);
        world.finish();
    }
}

/// A failing device can acknowledge a first message before its connection has opened at that end.
#[test]
fn a_device_that_is_lost_while_its_peer_connects_and_leaves_loses_no_message_in_silence() {
    for (seed, events) in (0..20).flat_map(|seed| (0..40).map(move |events| (seed, events))) {
        let mut world = World::new(&small(Kind::InfiniBand, 2).seed(seed));
        world.plan(0, [Step::send(1, 8), Step::Close]);
        world.run_events(events);
        world.break_rail(1, 0, Break::Device { bytes: 0 });
        world.blame(1);
        world.finish();
    }
}

/// One queue's disconnect message does not vouch for what the other has lost.
#[test]
fn messages_that_a_lost_device_took_from_a_closing_rank_arrive_or_are_missed_aloud() {
    for (seed, events) in (0..20).flat_map(|seed| (0..100).map(move |events| (seed, events))) {
        let setup = small(Kind::InfiniBand, 2).queues("P,256,4:P,2048,4").seed(seed);
        let mut world = World::new(&setup);
        world.plan(0, [Step::send(1, 8), Step::send(1, 1000)]);
        world.settle();
        world.plan(1, [Step::Compute(Duration::from_micros(50))]);
        world.plan(0, [Step::send(1, 8), Step::send(1, 1000), Step::Close]);
        world.run_events(events);
        world.break_rail(1, 0, Break::Device { bytes: 0 });
        world.blame(1);
        world.run_for(Duration::from_secs(100));
        assert!(world.ledger.arrived((0, 1)) == 4 || !world.ranks[1].failures.is_empty());
    }
}

/// Its peer asks for both queue pairs again, and either request may come first.
#[test]
fn a_rank_that_is_closing_still_delivers_what_a_port_that_went_down_has_lost() {
    for (kind, seed) in Kind::ALL.into_iter().flat_map(|kind| (0..20).map(move |seed| (kind, seed)))
    {
        let mut world = World::new(&small(kind, 2).seed(seed));
        world.plan(0, [Step::send(1, 8), Step::Put { to: 1, bytes: 8 }]);
        world.settle();
        world.break_rail(1, 0, Break::Cut(Cut::PortDown, OUTAGE));
        world.plan(0, [Step::send(1, 8), Step::Close]);
        world.run();
        assert_eq!(world.ledger.arrived((0, 1)), 2);
        world.finish();
    }
}

/// The second break is of another kind each time. It comes before the end of the first's recovery, or
/// in the rest of the job.
fn break_twice(stride: usize) {
    for (index, (kind, rails, rank, how)) in every_break().enumerate() {
        for first in (index % stride..).step_by(stride) {
            let second_break = |gap: usize| {
                let choices = if rails > 1 { BREAKS.len() } else { BREAKS.len() - 2 };
                (gap, (first + gap / choices) % 2, BREAKS[(first + gap) % choices])
            };
            let gaps = (0..200).step_by(stride);
            if gaps
                .take_while(|&gap| survives(kind, rails, &[(first, rank, how), second_break(gap)]))
                .count()
                == 0
            {
                break;
            }
        }
    }
}

#[test]
fn a_short_job_may_be_broken_at_some_pairs_of_events() {
    break_twice(23);
}

#[test]
#[ignore = "takes minutes"]
fn a_short_job_may_be_broken_at_every_pair_of_events() {
    break_twice(1);
}

fn connected(setup: &Setup) -> World {
    let mut world = World::new(setup);
    world.plan(0, [Step::send(1, 8), Step::Put { to: 1, bytes: 100_000 }, Step::Add { to: 1 }]);
    world.assert_whole();
    world
}

fn traffic() -> Vec<Step> {
    let mut steps: Vec<_> = (0..100).map(|index| Step::send(1, index * 20)).collect();
    steps.extend([Step::Put { to: 1, bytes: 100_000 }, Step::Get { to: 1, bytes: 100_000 }]);
    steps
}

#[test]
fn the_only_link_may_be_down_until_recovery_timeout_and_no_longer() {
    for kind in Kind::ALL {
        // TCP keeps an iWARP connection until that has been silent for `connect_timeout`.
        let silence = if kind == Kind::Iwarp { 70 } else { 0 };
        for (seconds, survives) in [(silence + 55, true), (silence + 75, false)] {
            let mut world = connected(&small(kind, 1));
            world.victims.extend((!survives).then_some(1));
            world.break_rail(1, 0, Break::Cut(Cut::PortDown, seconds * SECOND));
            world.plan(0, traffic());
            world.run();
            assert_eq!(world.ranks[0].failures.is_empty(), survives, "{kind:?}");
            if survives {
                let [RailNews::Reconnected { rail: 0, new_rail: 0, pause, .. }] =
                    world.ranks[0].news[..]
                else {
                    panic!("{:?}", world.ranks[0].news);
                };
                assert!(
                    (40..60).contains(&pause.as_secs()) && world.counters(0).replayed_frames > 0
                );
            }
            world.finish();
        }
    }
}

#[test]
fn with_recovery_off_a_break_loses_the_peer() {
    let mut world =
        connected(&small(Kind::Roce, 2).config(|config| config.recovery_timeout = None));
    world.blame(1);
    world.break_rail(1, 0, Break::Cut(Cut::Both, OUTAGE));
    world.plan(0, traffic());
    world.run();
    let failure = &world.ranks[0].failures[0];
    assert_eq!((&failure.fault, &failure.recovery), (&Status::RetriesExceeded.into(), &None));
    world.finish();
}

#[test]
fn ranks_that_compute_recover_too() {
    for kind in Kind::ALL {
        let mut world = connected(&small(kind, 1).plain());
        (0..2).for_each(|choice| world.break_rail(1, 0, Break::QueuePair(choice)));
        world.act(1, Step::Compute(100 * SECOND));
        for step in
            [Step::send(1, 8), Step::Put { to: 1, bytes: 9000 }, Step::Compute(100 * SECOND)]
        {
            world.act(0, step);
        }
        world.run_for(5 * SECOND);
        assert_eq!(
            (world.counters(0).reconnects, world.counters(1).reconnects),
            (2, 1),
            "{kind:?}"
        );
        world.finish();
    }
}

#[test]
fn a_devices_atomic_that_goes_into_an_outage_runs_once() {
    for kind in [Kind::InfiniBand, Kind::Roce] {
        let mut world = connected(&small(kind, 1).device_atomics());
        for _ in 0..5 {
            world.break_rail(1, 0, Break::Cut(Cut::Both, 5 * OUTAGE));
            world.plan(0, [Step::Add { to: 1 }; 70]);
            world.assert_whole();
        }
        assert_no_failure(&world);
        assert_eq!((world.counters(0).device_atomics, world.ranks[1].window().word(0)), (351, 351));
        world.finish();
    }
}

#[test]
fn an_atomic_whose_reply_is_lost_is_known_by_a_cpu_and_in_doubt_on_a_device() {
    for in_software in [false, true] {
        let mut world = connected(
            &small(Kind::Roce, 1).config(|config| config.software_atomics = Some(in_software)),
        );
        world.break_rail(1, 0, Break::Cut(Cut::Outbound, OUTAGE));
        world.plan(0, [Step::Add { to: 1 }]);
        world.run();
        let faults: Vec<_> = world.ranks[0].failures.iter().map(|it| it.fault.clone()).collect();
        assert_eq!(faults, Vec::from_iter((!in_software).then_some(Fault::AtomicInDoubt)));
        assert_eq!(
            (world.ranks[1].window().word(0), world.counters(1).atomics_served),
            (2, 2 * u64::from(in_software))
        );
        world.finish();
    }
}

#[test]
fn a_port_that_goes_down_is_left_at_once_and_used_again_when_it_has_been_good_a_while() {
    for (kind, rank) in Kind::ALL.into_iter().flat_map(|kind| [(kind, 0), (kind, 1)]) {
        let mut world = connected(&small(kind, 2));
        let start_ns = world.now_ns();
        world.break_rail(rank, 0, Break::Cut(Cut::PortDown, 30 * SECOND));
        world.plan(0, traffic());
        world.run();
        assert!(world.now_ns() - start_ns < 200_000_000, "{kind:?}");
        assert!(world.counters(0).failovers > 0);
        let failbacks = |world: &World| world.counters(0).failbacks + world.counters(1).failbacks;
        world.run_until(|world| failbacks(world) > 0);
        assert!((40..75).contains(&((world.now_ns() - start_ns) / 1_000_000_000)));
        world.run_for(60 * SECOND);
        let rail_0 = |world: &World| world.ranks[0].host.rail(0).device.counters().bytes;
        let before = rail_0(&world);
        world.plan(0, traffic());
        world.run();
        assert!(rail_0(&world) - before > 195_000, "{kind:?}");
        assert!(matches!(
            world.ranks[rank].news[0],
            RailNews::Reconnected { rail: 0, new_rail: 1, .. }
        ));
        assert!(world.ranks.iter().all(|rank| rank.news.len() <= 2));
        world.finish();
    }
}

#[test]
fn a_lost_device_is_let_go_while_the_job_runs_on() {
    for (kind, rail) in Kind::ALL.into_iter().flat_map(|kind| [(kind, 0), (kind, 1)]) {
        let mut world = connected(&small(kind, 2));
        world.plan(0, traffic());
        world.run_events(50);
        world.break_rail(1, rail, Break::Device { bytes: 1000 });
        world.run();
        world.run_for(2 * SECOND);
        assert!(world.ranks[1].host.rail(rail).is_released);
        world.plan(0, traffic());
        world.run();
        assert_no_failure(&world);
        world.finish();
    }
}

#[test]
fn twenty_flaps_leave_nothing_behind() {
    for kind in Kind::ALL {
        let mut world = connected(&small(kind, 1));
        let mut held = Vec::new();
        for flap in 0..20 {
            world.plan(0, traffic());
            world.run_events(5 * flap);
            (0..2).for_each(|choice| world.break_rail(flap % 2, 0, Break::QueuePair(choice)));
            world.assert_whole();
            world.plan(0, traffic());
            world.run_for(30 * SECOND);
            held.push(
                [0, 1]
                    .map(|rank| world.counters(rank))
                    .map(|it| (it.open_queue_pairs, it.pinned_bytes, it.replay_bytes)),
            );
        }
        assert!(world.counters(0).reconnects >= 20 && held[19] == held[5], "{held:?}");
        world.finish();
    }
}

#[test]
fn a_killed_process_on_a_live_host_is_reported_at_once() {
    for kind in [Kind::Roce, Kind::Iwarp] {
        for (victim, rails) in [(0, 1), (1, 1), (1, 2)] {
            let mut world = connected(&small(kind, rails));
            world.kill(victim);
            world.run_for(Duration::from_millis(2));
            let failure = &world.ranks[1 - victim].failures[0];
            assert!(matches!(failure.recovery, Some((_, Fault::NotListening))));
            world.finish();
        }
    }
}

#[test]
fn a_process_that_is_killed_during_an_outage_is_reported_when_that_ends() {
    let mut world = connected(&small(Kind::Roce, 1));
    world.break_rail(1, 0, Break::Cut(Cut::Both, 20 * SECOND));
    world.plan(0, traffic());
    world.run_for(5 * SECOND);
    world.kill(1);
    world.run_for(20 * SECOND);
    assert!(world.ranks[0].has_lost(1));
    world.finish();
}

#[test]
fn a_path_that_drops_large_packets_is_given_up_or_left() {
    for rails in [1, 2] {
        let mut world = connected(&small(Kind::Roce, rails));
        world.victims.extend((rails == 1).then_some(1));
        world.allows_news = true;
        world.network.borrow_mut().narrow_port = Some(world.ranks[1].host.rail(0).lid);
        world.plan(0, traffic());
        world.run();
        let faults: Vec<_> = world.ranks[0].failures.iter().map(|it| it.fault.clone()).collect();
        assert_eq!(faults, Vec::from_iter((rails == 1).then_some(Status::RetriesExceeded.into())));
        world.finish();
    }
}

#[test]
fn the_log_stays_within_replay_size_however_much_a_computing_peer_is_sent() {
    let limited = |config: &mut Config| config.replay_bytes = 256 << 10;
    let mut world = connected(
        &Setup::new(Kind::Roce, 2).queues("S,4096,1024,1000,128,1024").plain().config(limited),
    );
    world.plan(1, [Step::Compute(10 * SECOND)]);
    for _ in 0..50 {
        world.plan(0, Step::paced(1, 4000, 10));
        world.run_for(Duration::from_millis(5));
        assert!(world.counters(0).replay_bytes <= 256 << 10);
    }
    let reads = world.counters(0).count_reads;
    world.run_for(9 * SECOND);
    assert!(world.counters(0).replay_bytes > 100_000 && world.counters(0).count_reads - reads < 20);
    world.finish();
}

#[test]
fn a_frame_is_kept_until_it_is_counted_and_needs_no_copy_meanwhile() {
    let mut world = connected(&Setup::new(Kind::Roce, 2).plain());
    for _ in 0..5 {
        world.plan(0, Step::paced(1, 16_000, 100));
        world.settle();
    }
    let reads = |world: &World| world.ranks[0].host.work.get().buffer_reads;
    let (before, counts) = (reads(&world), world.counters(0).count_reads);
    world.plan(0, Step::paced(1, 16_000, 1600));
    world.settle();
    assert_eq!((reads(&world) - before, world.counters(0).count_reads - counts), (100, 100));
    world.finish();
}

#[test]
fn the_frames_of_a_budget_of_send_buffers_are_sent_again() {
    let modes = [EagerRdma::Off, EagerRdma::On];
    // Each run passes one read of the count.
    for (mode, (bytes, run)) in modes.into_iter().flat_map(|it| [(it, (8192, 33)), (it, (600, 63))])
    {
        let setup = Setup::new(Kind::Roce, 2).probing().eager_rdma(mode);
        let mut world = connected(&setup.config(|config| config.coalescing = false));
        for _ in 0..8 {
            world.plan(0, Step::burst(1, bytes, 100));
            world.assert_whole();
        }
        world.plan(0, Step::paced(1, bytes, run));
        world.settle();
        world.break_rail(1, 0, Break::Cut(Cut::Inbound, OUTAGE));
        world.plan(0, Step::paced(1, bytes, 5));
        world.run();
        assert_eq!(world.counters(0).replayed_frames, 5, "{mode:?}, {bytes}");
        world.finish();
    }
}

#[test]
fn a_reply_that_is_lost_with_the_news_of_its_connections_end_is_asked_for_again() {
    for kind in [Kind::InfiniBand, Kind::Roce] {
        let mut world = connected(&small(kind, 1));
        world.stop(1, SECOND);
        world.plan(0, [Step::Add { to: 1 }]);
        world.run_for(SECOND / 2);
        world.break_rail(1, 0, Break::Cut(Cut::Both, 2 * OUTAGE));
        world.run();
        assert_eq!((world.ranks[1].window().word(0), world.counters(0).reconnects), (2, 1));
        world.finish();
    }
}

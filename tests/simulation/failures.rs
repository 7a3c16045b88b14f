//! Dead peers, broken devices and failing calls: one report each, in bounded time, with no leak.

use std::time::Duration;

use mca_btl_verbs::protocol::fabric::AsyncEvent;
use mca_btl_verbs::protocol::fault::{Failure, Fault, Status};
use mca_btl_verbs::protocol::wire::WireError;

use crate::harness::{Break, Cut, Kind, RailSetup, Setup, Step, Weather, World, name_of};

fn small(kind: Kind, ranks: usize) -> Setup {
    Setup::new(kind, ranks).queues("S,128,8:P,4096,4").probing()
}

/// Fails rank 0's call with this number, and says whether it made that many.
fn survives_failing_call(kind: Kind, call: u64) -> bool {
    let mut setup = small(kind, 3).rails(2).config(|config| {
        (config.eager_rdma_threshold, config.ring_bytes) = (2, 4096);
        config.connect_timeout = Duration::from_secs(1);
    });
    setup.ranks[0].failing_call = Some(call);
    setup.ranks[0].config.software_atomics = Some(true);
    let mut world = match World::try_new(&setup) {
        Ok(world) => world,
        Err(fault) => {
            assert!(matches!(fault, Fault::Device(_)), "{fault}");
            return true;
        }
    };
    for (rank, to) in [(0, 1), (1, 0), (2, 0), (1, 2)] {
        world.plan(rank, (0..12).map(|index| Step::send(to, index * index * 30)));
        let bytes = 70_000;
        world.plan(rank, [Step::Put { to, bytes }, Step::Get { to, bytes }, Step::Add { to }]);
    }
    let host = world.ranks[0].host.clone();
    world.finish();
    host.work.get().fallible_calls >= call
}

#[test]
fn any_one_fabric_call_may_fail_with_no_hang_and_no_leak() {
    for kind in Kind::ALL {
        let calls = (1..).take_while(|&call| survives_failing_call(kind, call)).count();
        assert!(calls > 60, "{kind:?} made only {calls} calls");
    }
}

#[test]
fn a_refused_post_is_reported_as_a_stopped_queue_pair_and_not_retried() {
    let mut world =
        World::new(&small(Kind::Roce, 2).config(|config| config.recovery_timeout = None));
    world.connect(0, 1);
    world.victims.insert(0);
    world.fail_next_call(0);
    world.plan(0, Step::paced(1, 8, 10));
    let posts = world.ranks[0].host.work.get().posts;
    world.run();
    assert_eq!(world.ranks[0].failures[0].fault, Status::Flushed.into());
    assert_eq!(world.ranks[0].host.work.get().posts, posts + 1);
    world.finish();
}

#[test]
fn a_rank_that_only_receives_learns_of_a_dead_host_by_probing() {
    for kind in Kind::ALL {
        let mut world = World::new(&small(kind, 2));
        world.connect(0, 1);
        world.connect(1, 0);
        world.cut_off(1);
        world.kill(1);
        world.run_for(Duration::from_secs(if kind == Kind::Iwarp { 141 } else { 81 }));
        let fault =
            if kind == Kind::Iwarp { Fault::Silent } else { Status::RetriesExceeded.into() };
        let remote = Some(world.ranks[1].modex_entry.ports[0]);
        let (id, peer) = (world.peer(0, 1).id, name_of(1));
        let Failure { loss, recovery, .. } = world.ranks[0].failures[0].clone();
        assert_eq!(recovery.as_ref().unwrap().0.as_secs(), 60);
        let failure = Failure {
            id,
            peer,
            fault,
            rail: 0,
            remote,
            recovery,
            ever_connected: true,
            had_work: false,
            loss,
        };
        assert_eq!(world.ranks[0].failures, [failure]);
        world.finish();
    }
}

#[test]
fn a_computing_peer_is_never_taken_for_dead_even_with_its_queues_full() {
    for kind in Kind::ALL {
        let mut world = World::new(&small(kind, 2).plain());
        world.plan(1, [Step::Compute(Duration::from_secs(200))]);
        world.plan(0, [Step::burst(1, 8, 50), Step::burst(1, 4000, 50)].concat());
        world.run();
        assert!(world.counters(0).probes > 0 && world.counters(1).probes > 10);
        world.finish();
    }
}

#[test]
fn a_live_peer_is_not_taken_for_dead_while_dead_ones_hold_every_cqe() {
    let mut world = World::new(&small(Kind::Iwarp, 5).config(|config| config.send_cqes = 4));
    world.plan(0, (1..4).map(|to| Step::Get { to, bytes: 8 }));
    world.connect(0, 4);
    for to in 1..4 {
        world.cut_off(to);
        world.kill(to);
        world.plan(0, [Step::Get { to, bytes: 8 }; 2]);
    }
    world.run();
    assert_eq!([1, 2, 3, 4].map(|peer| world.ranks[0].has_lost(peer)), [true, true, true, false]);
    world.finish();
}

#[test]
fn brief_loss_is_survived() {
    for (events, kind) in (0..60).zip(Kind::ALL.into_iter().cycle()) {
        let mut world = World::new(&small(kind, 2));
        world.plan(0, (0..50).map(|index| Step::send(1, index * 80)));
        world.run_events(events * 3);
        world.network.borrow_mut().outage_until_ns = 3_000_000_000;
        world.run();
        assert_eq!(world.counters(1).messages_received, 50);
        world.finish();
    }
}

#[test]
fn a_killed_peer_is_reported_once_and_gives_back_what_the_survivors_need() {
    for kind in Kind::ALL {
        let setup = small(kind, 3).plain().config(|config| config.send_cqes = 8);
        let mut world = World::new(&setup);
        world.plan(
            0,
            [Step::burst(1, 4000, 500), vec![Step::Get { to: 1, bytes: 4 << 20 }]].concat(),
        );
        world.run_until(|world| world.ledger.arrived((0, 1)) > 10);
        world.kill(1);
        world.plan(0, Step::burst(2, 4000, 500));
        world.assert_whole();
        assert_eq!((world.ranks[0].failures.len(), world.ledger.arrived((0, 2))), (1, 500));
        assert_eq!(world.queue_pairs(0).len(), 1);
        world.finish();
    }
}

#[test]
fn a_peer_that_never_answers_is_reported_as_never_connected() {
    let mut world = World::new(&small(Kind::InfiniBand, 2));
    world.cut_off(1);
    world.plan(0, [Step::send(1, 8), Step::Add { to: 1 }]);
    world.run();
    let Failure { fault, ever_connected, had_work, .. } = &world.ranks[0].failures[0];
    assert_eq!((fault, ever_connected, had_work), (&Fault::Unanswered, &false, &true));
    assert_eq!(world.now_ns() / 1_000_000_000, 60);
    world.finish();
}

/// Only rdma_cm ends a request by itself, so a silent datagram is no sign of a stopped peer.
#[test]
fn a_peer_that_never_answers_is_reported_in_time_when_only_its_other_port_has_rdma_cm() {
    // The deadline falls within an attempt. Between two, the next port's would get its chance.
    let mut setup = small(Kind::Roce, 2).config(|it| it.connect_timeout = Duration::from_secs(59));
    let rails = [Kind::Roce, Kind::InfiniBand].map(RailSetup::new);
    setup.ranks.iter_mut().for_each(|rank| rank.rails = rails.into());
    let mut world = World::new(&setup);
    world.cut_off(1);
    world.break_rail(0, 0, Break::Cut(Cut::PortDown, Duration::from_secs(100)));
    world.plan(0, [Step::send(1, 8)]);
    world.run_for(Duration::from_secs(60));
    assert_eq!(world.ranks[0].failures.len(), 1);
    world.finish();
}

#[test]
fn a_lost_device_fails_each_peer_once_with_its_cause() {
    let mut world = World::new(&small(Kind::Roce, 4));
    (1..3).for_each(|to| world.connect(0, to));
    world.victims.insert(0);
    let fault = Fault::DeviceLost("removed");
    world.ranks[0].host.raise(AsyncEvent::RailLost { rail: 0, fault: fault.clone() });
    world.run_for(Duration::from_millis(1));
    world.connect(0, 3);
    let faults: Vec<_> = world.ranks[0].failures.iter().map(|failure| &failure.fault).collect();
    assert_eq!(faults, [&fault; 3]);
    world.finish();
}

#[test]
fn a_peer_that_dies_under_a_transfer_is_reported_though_it_has_no_message_queue_pair() {
    for kind in Kind::ALL {
        let mut world = World::new(&small(kind, 2));
        world.plan(0, [Step::Add { to: 1 }]);
        world.settle();
        world.cut_off(1);
        world.plan(0, [Step::Add { to: 1 }, Step::Put { to: 1, bytes: 9000 }]);
        world.run();
        assert_eq!(world.ranks[0].failures.len(), 1);
        world.finish();
    }
}

#[test]
fn puts_that_complete_after_their_peer_has_failed_are_reported_once() {
    let mut world = World::new(&Setup::new(Kind::Roce, 2));
    let put = Step::Put { to: 1, bytes: 8 };
    world.plan(0, [put]);
    world.settle();
    (0..3).for_each(|_| world.act(0, put));
    world.act(0, Step::Compute(Duration::from_millis(1)));
    world.run_for(Duration::from_micros(500));
    let peer = world.peer(0, 1);
    world.blame(0);
    world.call(0, |transport| transport.reject(peer.id, WireError::Bad("tag")));
    world.act(0, Step::Progress);
    world.run();
    assert_eq!(world.ranks[0].failures.len(), 1);
    world.finish();
}

#[test]
fn losing_a_released_peer_is_no_error() {
    let mut world = World::new(&small(Kind::Roce, 2));
    world.connect(0, 1);
    let peer = world.peer(0, 1);
    world.call(0, |transport| transport.release_endpoint(peer.id));
    world.kill(1);
    world.run_for(Duration::from_secs(30));
    assert_eq!((world.ranks[0].failures.len(), world.queue_pairs(0).len()), (0, 0));
    world.finish();
}

#[test]
fn a_refused_post_on_an_idle_rma_queue_pair_is_no_failure() {
    let mut world = World::new(&small(Kind::Iwarp, 2));
    world.plan(0, [Step::Add { to: 1 }]);
    world.settle();
    assert!(world.transport(1).describe().concat().contains("Open, 1 requests in flight"));
    world.fail_next_call(1);
    world.call(1, |transport| transport.flush());
    world.assert_whole();
    assert_eq!((world.ranks[1].failures.len(), world.queue_pairs(1).len()), (0, 0));
    world.finish();
}

/// Rank 0 loses rank 1 after releasing it, and has not yet added it again.
fn lose_a_released_peer(kind: Kind) -> World {
    let mut world = World::new(&small(kind, 2));
    world.connect(0, 1);
    let peer = world.peer(0, 1);
    world.call(0, |transport| transport.release_endpoint(peer.id));
    world.kill(1);
    world.run_for(Duration::from_secs(90));
    assert!(world.queue_pairs(0).is_empty());
    world
}

#[test]
fn a_released_peer_that_was_lost_works_when_it_has_started_again() {
    for kind in Kind::ALL {
        for first in [0, 1] {
            let mut world = lose_a_released_peer(kind);
            world.restart(1);
            world.plan(first, [Step::send(1 - first, 8)]);
            if first == 0 {
                world.add_again(0, 1);
            }
            world.run();
            assert_eq!(world.ledger.arrived((first, 1 - first)), 1);
            world.finish();
        }
    }
}

#[test]
fn a_released_peer_that_is_still_gone_is_reported_when_it_is_used_again() {
    for kind in Kind::ALL {
        let mut world = lose_a_released_peer(kind);
        world.add_again(0, 1);
        world.plan(0, [Step::send(1, 8)]);
        world.run();
        assert_eq!(world.ranks[0].failures.len(), 1);
        world.finish();
    }
}

#[test]
fn on_iwarp_a_second_port_that_dies_under_a_transfer_is_reported_if_recovery_is_off() {
    let bytes = 200_000;
    for step in [Step::Put { to: 1, bytes }, Step::Get { to: 1, bytes }] {
        let mut world =
            World::new(&small(Kind::Iwarp, 2).rails(2).config(|it| it.recovery_timeout = None));
        world.plan(0, [step]);
        world.connect(0, 1);
        world.victims.insert(1);
        let second_port = world.ranks[1].host.rail(1).lid;
        world.network.borrow_mut().cut_off.insert(second_port);
        world.plan(0, [step]);
        world.run_for(Duration::from_secs(81));
        let found: Vec<_> = world.ranks[0].failures.iter().map(|it| (&it.fault, it.rail)).collect();
        assert_eq!(found, [(&Fault::Silent, 1)]);
        world.finish();
    }
}

#[test]
fn on_iwarp_a_slow_transfer_is_not_taken_for_a_dead_port() {
    // Each port moves 4 MB in a second.
    let weather = Weather { packet_gap_ns: 1_000_000, ..Weather::default() };
    let setup = small(Kind::Iwarp, 2).rails(2).weather(weather).config(|config| {
        config.probe_interval = Some(Duration::from_millis(100));
        config.connect_timeout = Duration::from_millis(500);
    });
    let mut world = World::new(&setup);
    world.plan(0, [Step::Get { to: 1, bytes: 16 << 20 }]);
    world.run();
    assert!(world.now_ns() > 2_000_000_000 && world.counters(0).probes > 0);
    world.finish();
}

#[test]
fn with_recovery_off_a_peer_is_reported_when_a_lost_device_takes_its_first_messages() {
    for events in 0..40 {
        let mut world = World::new(&small(Kind::Iwarp, 2).config(|it| it.recovery_timeout = None));
        world.blame(1);
        world.plan(0, [Step::send(1, 8)]);
        world.run_events(events);
        world.break_rail(1, 0, Break::Device { bytes: usize::MAX });
        world.run();
        assert!(world.ledger.arrived((0, 1)) == 1 || world.ranks[0].has_lost(1));
        world.finish();
    }
}

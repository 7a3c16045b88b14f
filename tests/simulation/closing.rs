//! Finalizing, and starting again.

use std::time::Duration;

use mca_btl_verbs::protocol::fault::{Fault, Loss};

use crate::harness::{Kind, Random, Setup, Step, World, heap, name_of, scenario};

fn small(kind: Kind, ranks: usize) -> Setup {
    Setup::new(kind, ranks).queues("S,128,4:P,2048,4").probing()
}

/// Closes a rank, lets the news spread, and starts it again.
fn restart(world: &mut World, rank: usize) {
    world.plan(rank, [Step::Close]);
    world.run_until(|world| !world.ranks[rank].is_running());
    world.run_for(Duration::from_secs(2));
    world.restart(rank);
}

#[test]
fn closing_is_quiet_at_every_stage_of_a_handshake() {
    for kind in Kind::ALL {
        for events in 0..60 {
            let setup =
                small(kind, 2).config(|config| config.connect_timeout = Duration::from_secs(1));
            let mut world = World::new(&setup.seed(events));
            world.act(0, Step::send(1, 8));
            world.act(1, Step::send(0, 2000));
            world.run_events(events as usize);
            world.act(0, Step::Close);
            world.act(1, Step::Close);
            let have_left = |world: &mut World| world.ranks.iter().all(|rank| !rank.is_running());
            assert!(world.run_within(Duration::from_secs(2), have_left), "{kind:?}, {events}");
            world.finish();
        }
    }
}

#[test]
fn ranks_that_stay_say_nothing_of_one_that_has_finalized() {
    for (seed, kind) in (0..60).zip(Kind::ALL.into_iter().cycle()) {
        let weather = scenario::draw_weather(&mut Random::new(seed));
        let mut world = World::new(&small(kind, 3).weather(weather).seed(seed));
        for (rank, to) in [(0, 1), (1, 0), (2, 0)] {
            world.plan(rank, [Step::send(to, 8), Step::send(to, 2000), Step::Add { to }]);
        }
        world.run();
        world.plan(0, [Step::Close]);
        world.run_for(Duration::from_secs(100));
        assert!(!world.ranks[0].is_running(), "seed {seed}");
        world.finish();
    }
}

/// Rank 0 closes with `count` messages for rank 1, which computes and has buffers for 4.
fn close_on_a_computing_peer(setup: Setup, count: usize) -> World {
    let mut world = World::new(&setup.plain());
    world.connect(0, 1);
    world.plan(1, [Step::Compute(Duration::from_secs(100))]);
    world.run_for(Duration::from_millis(1));
    world.plan(0, Step::burst(1, 8, count).into_iter().chain([Step::Close]));
    world.run_for(Duration::from_secs(40));
    assert!(world.ranks[0].is_running());
    world
}

#[test]
fn closing_waits_for_a_live_peer_however_long_it_computes() {
    for kind in Kind::ALL {
        for queues in ["S,128,4", "P,128,4"] {
            let mut world = close_on_a_computing_peer(Setup::new(kind, 2).queues(queues), 300);
            world.run();
            assert_eq!(world.ledger.arrived((0, 1)), 301);
            world.finish();
        }
    }
}

#[test]
fn closing_gives_up_on_a_peer_that_is_gone_and_says_what_was_lost() {
    for kind in Kind::ALL {
        // With a shared queue the device has taken all of the few, and only some of the many.
        for (queues, count) in [("S,128,4", 8), ("S,128,4", 300), ("P,128,4", 300)] {
            for is_host_gone in [false, true] {
                let setup = Setup::new(kind, 2).queues(queues);
                let mut world = close_on_a_computing_peer(setup, count);
                if is_host_gone {
                    world.cut_off(1);
                }
                world.kill(1);
                world.run_for(Duration::from_secs(13));
                assert!(!world.ranks[0].is_running(), "{kind:?}, {queues}");
                let peers: Vec<_> = world.ranks[0].losses.iter().map(|loss| loss.peer).collect();
                assert_eq!(peers, [name_of(1)], "{kind:?}, {queues}");
                world.finish();
            }
        }
    }
}

#[test]
fn closing_waits_only_for_close_timeout_to_connect_to_a_silent_peer() {
    for kind in Kind::ALL {
        let mut world = World::new(&small(kind, 2));
        world.cut_off(1);
        world.act(0, Step::send(1, 8));
        world.run_for(Duration::from_secs(1));
        world.act(0, Step::Close);
        world.run_for(Duration::from_secs(12));
        assert_eq!((world.ranks[0].is_running(), world.ranks[0].losses.len()), (false, 1));
        world.finish();
    }
}

#[test]
fn a_failure_that_the_program_has_yet_to_hear_of_is_not_forgotten_by_closing() {
    let mut world = World::new(&small(Kind::Roce, 2));
    world.kill(1);
    world.plan(0, [Step::send(1, 8), Step::Compute(Duration::from_secs(20)), Step::Close]);
    world.run_until(|world| !world.ranks[0].is_running());
    assert_eq!(world.ranks[0].losses.len(), 1);
    world.finish();
}

#[test]
fn messages_that_wait_for_a_peer_when_it_finalizes_are_reported() {
    for kind in Kind::ALL {
        let mut world = World::new(&Setup::new(kind, 2).queues("P,128,4").plain());
        world.connect(0, 1);
        world.plan(1, [Step::Compute(Duration::from_secs(1)), Step::Close]);
        world.plan(0, Step::burst(1, 8, 300));
        world.run_for(Duration::from_secs(2));
        assert_eq!(world.ranks[0].losses, [Loss { peer: name_of(1), fault: Fault::Departed }]);
        world.finish();
    }
}

#[test]
fn two_closing_ranks_do_not_wait_for_each_others_buffers() {
    for kind in Kind::ALL {
        let mut world = World::new(&small(kind, 2).plain());
        for (rank, to) in [(0, 1), (1, 0)] {
            world.plan(rank, [Step::burst(to, 8, 300), Step::burst(to, 2000, 300)].concat());
            world.plan(rank, [Step::Close]);
        }
        world.run_until(|world| world.ranks.iter().all(|rank| !rank.is_running()));
        assert!(world.ledger.arrived((0, 1)).max(world.ledger.arrived((1, 0))) == 600);
        world.finish();
    }
}

#[test]
fn a_lost_disconnection_on_an_idle_rma_queue_pair_is_no_failure() {
    let setup = small(Kind::InfiniBand, 2).config(|config| config.software_atomics = Some(true));
    let mut world = World::new(&setup);
    world.plan(1, [Step::Add { to: 0 }]);
    world.settle();
    world.network.borrow_mut().weather.datagram_loss_percent = 100;
    world.plan(1, [Step::Close]);
    world.run_until(|world| !world.ranks[1].is_running());
    world.assert_whole();
    assert_eq!((world.ranks[0].failures.len(), world.queue_pairs(0).len()), (0, 0));
    world.finish();
}

#[test]
fn accepted_sends_arrive_though_the_sender_finalizes_at_once() {
    for (seed, kind) in (0..150).zip(Kind::ALL.into_iter().cycle()) {
        let random = &mut Random::new(seed);
        let mut world =
            World::new(&small(kind, 2).weather(scenario::draw_weather(random)).seed(seed));
        world.plan(1, [Step::Compute(Duration::from_millis(random.pick(&[0, 900])))]);
        let count = 1 + random.scaled(200);
        world.plan(0, (0..count).map(|_| Step::send(1, random.scaled(2048))));
        world.plan(0, [Step::Close]);
        world.run();
        assert_eq!(world.ledger.arrived((0, 1)), count, "seed {seed}");
        world.finish();
    }
}

#[test]
fn a_peer_that_starts_again_with_a_new_token_is_met_afresh() {
    let uses: [fn(usize) -> Step; 2] = [|to| Step::send(to, 8), |to| Step::Add { to }];
    for kind in Kind::ALL {
        for (before, after) in [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(a, b)| (uses[a], uses[b])) {
            for first in [0, 1] {
                let mut world = World::new(&small(kind, 2));
                world.plan(0, [before(1)]);
                world.run();
                restart(&mut world, 1);
                world.plan(first, [after(1 - first)]);
                world.run();
                world.plan(0, [Step::send(1, 2000), Step::Get { to: 1, bytes: 8 }]);
                world.run();
                assert!(world.counters(1).messages_received > 0);
                world.finish();
            }
        }
    }
}

#[test]
fn twenty_rounds_of_peers_coming_and_going_leak_nothing() {
    for kind in Kind::ALL {
        let mut world =
            World::new(&small(kind, 4).config(|config| config.eager_rdma_threshold = 1));
        let mut held = Vec::new();
        for _ in 0..20 {
            for rank in 1..4 {
                for (rank, to) in [(rank, 0), (0, rank)] {
                    world.plan(rank, [Step::send(to, 8), Step::send(to, 2000), Step::Add { to }]);
                }
            }
            world.assert_whole();
            (1..4).for_each(|rank| restart(&mut world, rank));
            assert_eq!(world.queue_pairs(0).len(), 0);
            let registered_bytes = world.ranks[0].host.rail(0).device.counters().registered_bytes;
            held.push((world.counters(0).pinned_bytes, registered_bytes, heap::usage().bytes));
        }
        let (early, late) = (held[9], held[19]);
        assert_eq!((early.0, early.1), (late.0, late.1));
        assert!(late.2 <= early.2 + 1024, "{held:?}");
        world.finish();
    }
}

#[test]
fn a_peer_that_starts_again_unnoticed_is_reached_with_its_new_modex_entry() {
    for is_added_again in [false, true] {
        let mut world = World::new(&small(Kind::InfiniBand, 2));
        world.plan(0, [Step::Add { to: 1 }]);
        world.settle();
        world.network.borrow_mut().weather.datagram_loss_percent = 100;
        restart(&mut world, 1);
        world.network.borrow_mut().weather.datagram_loss_percent = 0;
        if is_added_again {
            world.add_again(0, 1);
        } else {
            world.connect(1, 0);
        }
        world.plan(0, [Step::send(1, 2000), Step::Get { to: 1, bytes: 8 }]);
        world.run();
        assert_eq!(world.ledger.arrived((0, 1)), 1);
        world.finish();
    }
}

#[test]
fn a_peer_that_starts_again_while_it_is_being_called_is_reached_with_its_new_modex_entry() {
    for kind in Kind::ALL {
        let mut world = World::new(&small(kind, 2));
        let old_modex_entry = world.ranks[1].modex_entry.clone();
        restart(&mut world, 1);
        let new_modex_entry = std::mem::replace(&mut world.ranks[1].modex_entry, old_modex_entry);
        world.act(0, Step::send(1, 8));
        world.run_for(Duration::from_millis(50));
        world.ranks[1].modex_entry = new_modex_entry;
        world.connect(1, 0);
        world.plan(0, [Step::send(1, 2000), Step::Get { to: 1, bytes: 8 }]);
        world.run();
        assert_eq!(world.ledger.arrived((0, 1)), 2);
        world.finish();
    }
}

#[test]
fn calling_a_connected_peer_with_its_old_modex_entry_ends_in_an_error() {
    for kind in Kind::ALL {
        let mut world = World::new(&small(kind, 2));
        let old_modex_entry = world.ranks[1].modex_entry.clone();
        restart(&mut world, 1);
        world.connect(1, 0);
        world.ranks[1].modex_entry = old_modex_entry;
        world.victims.insert(1);
        world.plan(0, [Step::Get { to: 1, bytes: 8 }]);
        world.run();
        assert!(world.ranks[0].has_lost(1));
        world.finish();
    }
}

//! Little locked memory, small devices, and ranks that differ.

use std::time::Duration;

use device_model::Profile;
use mca_btl_verbs::protocol::fault::Fault;
use mca_btl_verbs::settings::parse_receive_queues;

use crate::harness::{Kind, Setup, Step, World, name_of};

fn limited(kind: Kind, ranks: usize, limit_bytes: usize) -> Setup {
    let setup = Setup::new(kind, ranks).config(|config| config.memlock_bytes = Some(limit_bytes));
    setup.profile(|device| device.max_registered_bytes = limit_bytes as u64)
}

/// Has every rank send every other many messages of all sizes.
fn exchange(world: &mut World) {
    let ranks = world.ranks.len();
    for rank in 0..ranks {
        for to in (0..ranks).filter(|&to| to != rank) {
            world.plan(rank, (0..200).map(|index| Step::send(to, [8, 2000, 16_384][index % 3])));
        }
    }
    world.settle();
}

fn faults(world: &World, rank: usize) -> Vec<&Fault> {
    world.ranks[rank].failures.iter().map(|failure| &failure.fault).collect()
}

#[test]
fn two_ranks_pin_no_more_than_four_mebibytes() {
    for kind in Kind::ALL {
        let mut world = World::new(&Setup::new(kind, 2));
        exchange(&mut world);
        for bytes in [1024, 4096, 8192, 16_384] {
            for _ in 0..20 {
                (0..2).for_each(|rank| world.plan(rank, Step::burst(1 - rank, bytes, 64)));
                world.settle();
            }
        }
        let peak_bytes = world.ranks[0].host.rail(0).device.counters().peak_registered_bytes;
        assert!(peak_bytes <= world.counters(0).pinned_bytes);
        assert!(world.counters(0).pinned_bytes <= 4 << 20, "{kind:?}: {peak_bytes}");
        world.finish();
    }
}

#[test]
fn a_sender_that_is_far_ahead_at_every_size_pins_no_more() {
    for kind in Kind::ALL {
        let mut world = World::new(&Setup::new(kind, 2));
        exchange(&mut world);
        for bytes in [200, 2000, 8192, 16_384].repeat(10) {
            world.plan(1, [Step::Compute(Duration::from_millis(20))]);
            world.plan(0, Step::paced(1, bytes, 400));
            world.run();
        }
        let pinned_bytes = world.counters(0).pinned_bytes;
        assert!(pinned_bytes <= 4 << 20, "{kind:?}: {pinned_bytes}");
        world.finish();
    }
}

#[test]
fn eight_mebibytes_of_memlock_keep_the_fast_path_and_leave_room_for_transfers() {
    for kind in Kind::ALL {
        let mut world = World::new(&limited(kind, 4, 8 << 20));
        exchange(&mut world);
        let before = world.counters(0);
        world.plan(0, Step::paced(1, 8, 128));
        world.plan(0, [Step::Put { to: 1, bytes: 2 << 20 }]);
        world.run();
        assert_eq!(world.counters(0).ring_writes - before.ring_writes, 128);
        // Three eighths of the limit, less what a driver may pin for eight queue pairs.
        assert!(world.transport(0).plan().cache_limit_bytes.unwrap() >= (3 << 20) - (512 << 10));
        world.finish();
    }
}

#[test]
fn one_mebibyte_of_memlock_is_enough_to_be_correct() {
    for kind in Kind::ALL {
        let mut world = World::new(&limited(kind, 4, 1 << 20));
        exchange(&mut world);
        assert_eq!(world.counters(0).messages_received, 600);
        assert!(world.counters(0).pinned_bytes < 1 << 20);
        world.finish();
    }
}

#[test]
fn too_little_memlock_is_refused_with_the_limit_the_need_and_the_remedy() {
    for kind in Kind::ALL {
        let fault = World::try_new(&limited(kind, 2, 64 << 10)).err().unwrap();
        let Fault::Memlock { need_bytes, limit_bytes: 65_536 } = fault else { panic!("{fault}") };
        assert!(fault.remedy().contains("ulimit -l"));

        let mut world = World::new(&limited(kind, 2, need_bytes));
        exchange(&mut world);
        world.finish();
    }
}

#[test]
fn with_memory_full_a_shared_queue_still_meets_new_peers_and_pools_make_do() {
    let world = World::new(&Setup::new(Kind::Roce, 4));
    let start_bytes = world.ranks[0].host.rail(0).device.counters().registered_bytes;
    let setup =
        Setup::new(Kind::Roce, 4).profile(|device| device.max_registered_bytes = start_bytes);
    let mut world = World::new(&setup);
    exchange(&mut world);
    assert_eq!(world.counters(0).messages_received, 600);
    world.finish();
}

#[test]
fn a_connection_that_finds_no_memory_asks_for_an_eviction_and_tries_again() {
    // The queue pair comes first, and then its buffers. A driver pins memory for both.
    for call in [1, 2] {
        let mut world = World::new(&Setup::new(Kind::Iwarp, 2));
        let host = world.ranks[1].host.clone();
        host.failing_call.set(Some(host.work.get().fallible_calls + call));
        world.connect(0, 1);
        assert!(world.ranks[1].wanted_memory);
        world.finish();
    }
}

#[test]
fn a_pool_that_once_failed_to_grow_grows_later() {
    let mut world = World::new(&Setup::new(Kind::Roce, 2).plain());
    world.connect(0, 1);
    let before = world.counters(0).pinned_bytes;
    let host = world.ranks[0].host.clone();
    host.refuses_memory.set(true);
    world.plan(0, Step::burst(1, 16_000, 50));
    world.run();
    assert_eq!(world.counters(0).pinned_bytes, before);
    host.refuses_memory.set(false);
    world.run_for(Duration::from_secs(6));
    world.plan(0, Step::burst(1, 16_000, 50));
    world.run();
    assert!(world.counters(0).pinned_bytes > before);
    world.finish();
}

#[test]
fn a_peer_whose_completion_queue_is_full_says_so_at_once() {
    let mut setup =
        Setup::new(Kind::Roce, 7).queues("P,256,32").config(|config| config.send_cqes = 64);
    setup.ranks[0].rails[0].profile.max_cq_depth = 256;
    let mut world = World::new(&setup);
    world.victims.extend([5, 6]);
    (1..7).for_each(|rank| world.connect(rank, 0));
    assert!(world.now_ns() < 1_000_000_000);
    assert_eq!([faults(&world, 5), faults(&world, 6)], [[&Fault::PeerAtLimit]; 2]);
    world.finish();
}

#[test]
fn a_connection_that_could_overrun_the_completion_queue_is_refused_at_once() {
    let mut setup =
        Setup::new(Kind::Roce, 9).queues("P,256,32").config(|config| config.send_cqes = 64);
    setup.ranks[0].rails[0].profile.max_cq_depth = 256;
    let mut world = World::new(&setup);
    world.victims.insert(0);
    world.plan(0, (1..9).map(|to| Step::send(to, 8)));
    world.run();
    assert!(world.now_ns() < 10_000_000);
    assert_eq!(faults(&world, 0), [&Fault::CompletionsFull { entries: 256 }; 4]);
    world.plan(0, [Step::Compute(Duration::from_millis(10))]);
    (1..5).for_each(|rank| world.plan(rank, Step::burst(0, 256, 500)));
    world.finish();
}

#[test]
fn a_device_that_runs_out_of_queue_pairs_refuses_only_the_later_peers() {
    let mut setup = Setup::new(Kind::InfiniBand, 7).queues("S,256,16");
    setup.ranks[0].rails[0].profile.max_qps = 4;
    let mut world = World::new(&setup);
    world.victims.extend([5, 6]);
    (1..7).for_each(|rank| world.connect(rank, 0));
    assert_eq!([faults(&world, 5), faults(&world, 6)], [[&Fault::PeerFull]; 2]);
    assert_eq!(world.counters(0).messages_received, 4);
    world.finish();
}

#[test]
fn the_defaults_work_on_a_device_with_nothing_optional() {
    let mut world =
        World::new(&Setup::new(Kind::Roce, 3).profile(|device| *device = Profile::minimal()));
    exchange(&mut world);
    world.plan(0, [Step::Get { to: 1, bytes: 1 << 20 }, Step::Add { to: 1 }]);
    world.run();
    let counters = world.counters(0);
    assert_eq!((counters.inline_requests, counters.software_atomics), (0, 1));
    world.finish();
}

#[test]
fn ports_with_different_mtus_use_the_smaller() {
    for (kind, smaller) in Kind::ALL.into_iter().flat_map(|kind| [(kind, 0), (kind, 1)]) {
        let mut setup = Setup::new(kind, 2);
        setup.ranks[smaller].rails[0].mtu_bytes = 1024;
        let mut world = World::new(&setup);
        world.connect(0, 1);
        exchange(&mut world);
        assert_eq!(world.counters(1).messages_received, 201);
        world.finish();
    }
}

#[test]
fn ranks_may_differ_in_all_of_their_queues_but_the_sizes() {
    let mut setup = Setup::new(Kind::InfiniBand, 3);
    let layouts = ["P,128,2:S,16384,4", "S,128,64:P,16384,16", "P,128,64,8,3:P,16384,1"];
    for (rank, text) in setup.ranks.iter_mut().zip(layouts) {
        rank.config.queues = parse_receive_queues(text).unwrap();
    }
    let mut world = World::new(&setup);
    exchange(&mut world);
    assert_eq!(world.counters(2).messages_received, 400);
    world.finish();
}

#[test]
fn ranks_whose_queue_sizes_differ_are_refused_with_both_values() {
    let mut setup = Setup::new(Kind::InfiniBand, 2).queues("S,128:S,4096");
    setup.ranks[1].config.queues = parse_receive_queues("S,8192").unwrap();
    let mut world = World::new(&setup);
    let modex_entry = world.ranks[1].modex_entry.clone();
    let refusal = world.call(0, |transport| transport.add_endpoint(name_of(1), &modex_entry));
    assert_eq!(
        refusal.err(),
        Some(Fault::QueuesDiffer { ours: vec![128, 4096], theirs: vec![8192] })
    );
    world.finish();
}

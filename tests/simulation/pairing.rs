//! Which ports talk to each other.

use device_model::Profile;
use mca_btl_verbs::protocol::fault::Fault;
use mca_btl_verbs::protocol::pairing::pair;
use mca_btl_verbs::protocol::wire::modex::ModexEntry;

use crate::harness::{Kind, RailSetup, Random, Setup, Step, World, name_of};

/// Ranks with a port on each of these subnets. A handshake to any other subnet is lost.
fn wired(kind: Kind, subnets: &[&[u8]]) -> Setup {
    let mut setup = Setup::new(kind, subnets.len());
    for (rank, subnets) in setup.ranks.iter_mut().zip(subnets) {
        let rail = |&subnet| RailSetup { subnet, ..RailSetup::new(kind) };
        rank.rails = subnets.iter().map(rail).collect();
    }
    setup
}

/// Has each rank reach the next by every means, and gives the bytes on each of rank 0's rails.
fn circulate(setup: &Setup) -> Vec<u64> {
    let mut world = World::new(setup);
    for rank in 0..setup.ranks.len() {
        let to = (rank + 1) % setup.ranks.len();
        world.plan(rank, [Step::send(to, 8), Step::Put { to, bytes: 1 << 17 }]);
    }
    world.run();
    let rails = 0..setup.ranks[0].rails.len();
    let moved = rails.map(|rail| world.transport(0).rma_bytes(rail)).collect();
    world.finish();
    moved
}

#[test]
fn isolated_subnets_pair_up_whatever_the_order_of_the_ports() {
    for kind in Kind::ALL {
        assert_eq!(circulate(&wired(kind, &[&[1, 2], &[2, 1]])), [1 << 16, 1 << 16]);
    }
}

#[test]
fn a_routed_peer_is_reached_by_one_port_with_no_setting() {
    for kind in [Kind::Roce, Kind::Iwarp] {
        let mut setup = wired(kind, &[&[200, 2], &[3, 100]]);
        setup.weather.is_routed = true;
        assert_eq!(circulate(&setup), [0, 1 << 17]);
    }
}

#[test]
fn in_a_ring_of_three_each_pair_uses_its_own_cable() {
    for kind in Kind::ALL {
        assert_eq!(circulate(&wired(kind, &[&[3, 1], &[1, 2], &[2, 3]])), [0, 1 << 17]);
    }
}

#[test]
fn atomics_work_in_a_ring_of_three_with_no_setting() {
    for kind in Kind::ALL {
        let mut world = World::new(&wired(kind, &[&[3, 1], &[1, 2], &[2, 3]]));
        (0..3).for_each(|rank| world.plan(rank, [Step::Add { to: 0 }]));
        world.run();
        assert_eq!(world.ranks[0].window().word(0), 3);
        world.finish();
    }
}

#[test]
fn a_second_rail_that_leads_nowhere_leaves_its_transfers_to_the_first() {
    let mut world = World::new(&wired(Kind::InfiniBand, &[&[1, 2], &[1, 2]]));
    let lid = world.ranks[1].modex_entry.ports[1].lid.get();
    world.network.borrow_mut().cut_off.insert(lid);
    world.plan(0, [Step::Put { to: 1, bytes: 1 << 17 }, Step::Get { to: 1, bytes: 1 << 17 }]);
    world.run();
    assert_eq!([0, 1].map(|rail| world.transport(0).rma_bytes(rail)), [1 << 18, 0]);
    world.finish();
}

#[test]
fn among_ports_that_seem_equally_reachable_those_of_one_name_pair_up() {
    let modex_entry = |rank, names: [u8; 2]| {
        let port = |rail: usize| {
            let mut port = RailSetup::new(Kind::InfiniBand).port(rank, rail);
            (port.device_name[0], port.near) = (names[rail], rail == 0);
            port
        };
        ModexEntry {
            token: 0,
            software_atomics: false,
            queue_bytes: vec![64],
            ports: vec![port(0), port(1)],
        }
    };
    let pairs =
        pair((name_of(0), &modex_entry(0, *b"ab")), (name_of(1), &modex_entry(1, *b"ba"))).unwrap();
    assert_eq!(pairs.iter().map(|p| (p.local, p.remote)).collect::<Vec<_>>(), [(0, 1), (1, 0)]);
}

#[test]
fn an_atomic_that_the_local_device_cannot_request_is_refused() {
    let mut setup = Setup::new(Kind::Roce, 2).device_atomics();
    setup.ranks[0].rails[0].profile = Profile::minimal();
    let mut world = World::new(&setup);
    world.victims.insert(1);
    world.plan(0, [Step::Add { to: 1 }]);
    world.run();
    assert_eq!(world.ranks[0].failures[0].fault, Fault::NoAtomicRoute);
    world.finish();
}

#[test]
fn separate_infiniband_subnets_have_no_route() {
    let mut world = World::new(&wired(Kind::InfiniBand, &[&[1], &[2]]));
    let modex_entry = world.ranks[1].modex_entry.clone();
    assert_eq!(
        world.call(0, |transport| transport.add_endpoint(name_of(1), &modex_entry)).err(),
        Some(Fault::NoRoute)
    );
}

#[test]
fn both_ends_choose_the_same_pairs_and_use_no_port_twice() {
    let draw_modex_entry = |random: &mut Random, rank| {
        let ports = (0..random.within(1..=4)).map(|rail| {
            let setup = RailSetup::new(random.pick(&Kind::ALL));
            let mut port = RailSetup { subnet: random.below(3) as u8, ..setup }.port(rank, rail);
            (port.near, port.subnet_bits) = (random.percent(50), random.pick(&[104, 111, 112]));
            port
        });
        ModexEntry {
            token: 0,
            software_atomics: false,
            queue_bytes: vec![64],
            ports: ports.collect(),
        }
    };
    let mut striped = 0;
    for seed in 0..5000 {
        let random = &mut Random::new(seed);
        let other_host = random.below(2);
        let (a, b) = (draw_modex_entry(random, 0), draw_modex_entry(random, other_host));
        let (a, b) = ((name_of(0), &a), (name_of(1), &b));
        let forth: Vec<_> = pair(a, b).iter().flatten().map(|p| (p.local, p.remote)).collect();
        let back: Vec<_> = pair(b, a).iter().flatten().map(|p| (p.remote, p.local)).collect();
        assert_eq!(forth, back, "seed {seed}");
        for (index, first) in forth.iter().enumerate() {
            assert!(forth[..index].iter().all(|p| p.0 != first.0 && p.1 != first.1), "seed {seed}");
        }
        striped += usize::from(forth.len() > 1);
    }
    assert!(striped > 200);
}

//! Puts, gets and atomics. The harness checks each one's bytes at the moment that it is reported.

use std::time::Duration;

use crate::harness::{Kind, Setup, Step, Weather, World};

#[test]
fn a_put_can_be_the_first_contact() {
    for kind in Kind::ALL {
        let mut world = World::new(&Setup::new(kind, 2));
        world.plan(0, [Step::Put { to: 1, bytes: 8 }]);
        world.run();
        let counters = world.counters(0);
        assert_eq!((counters.puts, counters.connections, counters.messages_sent), (1, 1, 0));
        world.finish();
    }
}

#[test]
fn a_put_is_placed_when_it_is_reported_however_slowly_its_bytes_land() {
    let weather = Weather { packet_delay_ns: 500_000, ..Weather::default() };
    for (kind, rails) in Kind::ALL.into_iter().flat_map(|kind| [(kind, 1), (kind, 2)]) {
        let setup = Setup::new(kind, 2).profile(|device| device.writes_in_order = false);
        let mut world = World::new(&setup.rails(rails).weather(weather));
        world.plan(0, (0..40).map(|index| Step::Put { to: 1, bytes: 1 + index * index * 60 }));
        world.run();
        let reads = world.ranks[0].host.rail(0).device.counters().reads;
        assert_eq!(reads, if kind == Kind::Iwarp || rails > 1 { 40 } else { 0 });
        world.finish();
    }
}

#[test]
fn closing_waits_for_transfers_and_atomics_that_are_under_way() {
    for kind in Kind::ALL {
        let mut world = World::new(&Setup::new(kind, 2));
        (0..30).for_each(|_| world.act(0, Step::Add { to: 1 }));
        world.act(0, Step::Get { to: 1, bytes: 100_000 });
        world.act(0, Step::Close);
        world.run_until(|world| !world.ranks[0].is_running());
        assert_eq!(world.ranks[1].window().word(0), 30);
        world.finish();
    }
}

#[test]
fn atomics_from_every_rank_and_the_owner_add_up_by_the_one_method_that_the_owner_names() {
    let cases = [
        (Kind::InfiniBand, 1, false, false),
        (Kind::InfiniBand, 2, false, true),
        (Kind::Roce, 1, true, true),
        (Kind::Iwarp, 1, false, true),
    ];
    for (kind, devices, is_asked, by_software) in cases {
        let mut setup = Setup::new(kind, 4).rails(devices);
        setup.ranks[0].config.software_atomics = Some(is_asked);
        let mut world = World::new(&setup);
        for rank in 0..4 {
            world.plan(rank, [Step::Add { to: 0 }, Step::Swap { to: 0 }].repeat(100));
        }
        world.run();
        assert_eq!(world.ranks[0].window().word(0), 400);
        assert_eq!(world.counters(0).atomics_served, if by_software { 800 } else { 0 });
        world.finish();
    }
}

#[test]
fn transfers_do_not_wait_behind_messages_that_a_computing_target_has_not_taken() {
    for kind in Kind::ALL {
        let mut world = World::new(&Setup::new(kind, 2).queues("S,4096,4").plain());
        world.plan(1, [Step::Compute(Duration::from_secs(1))]);
        world.plan(0, Step::burst(1, 4000, 50));
        world.plan(0, [Step::Put { to: 1, bytes: 9000 }, Step::Get { to: 1, bytes: 9000 }]);
        world.plan(0, [Step::Add { to: 1 }; 50]);
        world.run_for(Duration::from_millis(100));
        assert_eq!((world.ranks[0].transfers, world.ranks[1].window().word(0)), (0, 50));
        world.finish();
    }
}

#[test]
fn a_long_transfer_is_cut_to_the_smaller_of_the_two_ports_limits() {
    for limited in [0, 1] {
        let mut setup = Setup::new(Kind::Roce, 2);
        setup.ranks[limited].rails[0].profile.max_message_bytes = 64 << 10;
        let mut world = World::new(&setup);
        let bytes = (1 << 20) + 1;
        world.plan(0, [Step::Put { to: 1, bytes }, Step::Get { to: 1, bytes }]);
        world.run();
        let device = *world.ranks[0].host.rail(0).device.counters();
        assert_eq!((device.writes, device.reads), (17, 17));
        world.finish();
    }
}

#[test]
fn long_transfers_stripe_evenly_and_short_ones_take_one_rail() {
    let mut world = World::new(&Setup::new(Kind::InfiniBand, 2).rails(4));
    world.plan(0, [Step::Get { to: 1, bytes: 1 << 20 }, Step::Put { to: 1, bytes: 1000 }]);
    world.run();
    let moved = [0, 1, 2, 3].map(|rail| world.transport(0).rma_bytes(rail));
    assert_eq!(moved, [(1 << 18) + 1000, 1 << 18, 1 << 18, 1 << 18]);
    world.finish();
}
